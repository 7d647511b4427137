//! Why the hub started a job by itself, and the issue that a job is for. These are stored formats: add fields, with defaults.

use crate::base::ids::Name;
use crate::base::text::{one_line, quoted};
use crate::base::wire;
use crate::{Error, require};
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};

crate::string_enum! {
    pub enum CauseKind { Schedule, Label, Mention, Red, Campaign, Review, Ci, Conflict }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    pub kind: CauseKind,
    /// Of the schedule, the trigger or the campaign.
    pub name: Option<Name>,
    /// Whose act on the forge it was.
    pub by: Option<String>,
    pub url: Option<String>,
}

impl Cause {
    pub fn of(kind: CauseKind, name: &Name) -> Self {
        Self { kind, name: Some(name.clone()), by: None, url: None }
    }
}

impl std::fmt::Display for Cause {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let what = match self.kind {
            CauseKind::Schedule => "the schedule",
            CauseKind::Campaign => "the campaign",
            CauseKind::Label => "a label",
            CauseKind::Mention => "a mention",
            CauseKind::Red => "a branch's failed CI",
            CauseKind::Review => "a review",
            CauseKind::Ci => "a failed check",
            CauseKind::Conflict => "a conflict with the target",
        };
        out.write_str(what)?;
        self.by.iter().try_for_each(|by| write!(out, " by {}", one_line(by)))?;
        match (self.kind, &self.name) {
            (_, None) => Ok(()),
            (CauseKind::Schedule | CauseKind::Campaign, Some(name)) => write!(out, " {name}"),
            (_, Some(name)) => write!(out, " ({name})"),
        }
    }
}

impl From<Cause> for proto::Cause {
    fn from(Cause { kind, name, by, url }: Cause) -> Self {
        Self { kind: kind.to_string(), name: name.map(String::from), by, url }
    }
}

impl TryFrom<proto::Cause> for Cause {
    type Error = Error;
    fn try_from(proto::Cause { kind, name, by, url }: proto::Cause) -> Result<Self, Error> {
        Ok(Self { kind: wire::word(&kind, "cause")?, name: wire::parse_optional(name)?, by, url })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Issue {
    pub number: u64,
    pub url: Option<String>,
    /// It is set once the hub has added the issue to the prompt.
    pub title: Option<String>,
}

impl std::str::FromStr for Issue {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let page = text.split(['#', '?']).next().unwrap_or_default().trim_end_matches('/');
        let (number, url) = match ["/issues/", "/work_items/"].iter().find_map(|mark| page.rsplit_once(mark))
        {
            Some((_, number)) if page.contains("://") => (number, Some(page.to_owned())),
            _ => (text.trim_start_matches('#'), None),
        };
        let number = number.parse().unwrap_or(0);
        require!(
            number > 0 && text.len() <= 1024,
            "{} is not an issue; give its number or its URL",
            quoted(text)
        );
        Ok(Self { number, url, title: None })
    }
}

impl From<Issue> for proto::Issue {
    fn from(Issue { number, url, title }: Issue) -> Self {
        Self { number, url, title }
    }
}

impl From<proto::Issue> for Issue {
    fn from(proto::Issue { number, url, title }: proto::Issue) -> Self {
        Self { number, url, title }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_issue_is_named_as_people_copy_it() {
        let page = "https://example.com/team/app/issues/12";
        for (text, url) in [("12", None), (" #12", None), (&format!("{page}/#issuecomment-7"), Some(page))] {
            assert_eq!(text.parse(), Ok(Issue { number: 12, url: url.map(str::to_owned), title: None }));
        }
        for bad in ["", "0", "-1", "twelve", "https://example.com/team/app/pull/12", "team/app#12"] {
            assert!(bad.parse::<Issue>().is_err(), "{bad}");
        }
    }
}
