//! Job files that run for what happens on a forge. The hub polls, so no forge needs to reach it.

mod causes;
mod comment;
mod operations;
mod tending;
mod vetting;

pub(super) use vetting::Sighting;

use crate::repos::forge::Subject;
use muster_common::base::ids::BranchName;
use muster_common::base::text::quoted;
use muster_common::{Error, require};
use serde::{Deserialize, Serialize};

/// This and the other types here are stored formats: add fields, with defaults.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum On {
    Label(String),
    Mention,
    Red(BranchName),
}

/// What a run has that belongs to an issue or a pull request.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct TriggerRun {
    pub subject: Subject,
    /// The comment that mentioned the hub, as a message for a job that is under way already.
    mention: Option<(u64, String)>,
    /// The id of the hub's own comment, and the digest of what it last said.
    comment: Option<(u64, String)>,
    /// The job's open question, and the comments that were there before it.
    question: Option<(String, Vec<u64>)>,
}

impl std::str::FromStr for On {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (kind, value) = text.split_once(':').map_or((text, ""), |(kind, value)| (kind, value.trim()));
        require!(
            value.len() <= 255 && !value.contains(char::is_control),
            "a label or a branch is one short line"
        );
        match (kind.trim().to_lowercase().as_str(), value) {
            ("mention", "") => Ok(Self::Mention),
            ("label", label) if !label.is_empty() => Ok(Self::Label(label.to_owned())),
            ("red", branch) if !branch.is_empty() => branch.parse().map(Self::Red),
            _ => Err(Error::invalid(format!("{} is nothing to run on", quoted(text)))
                .hint("give label:LABEL, mention or red:BRANCH")),
        }
    }
}

impl std::fmt::Display for On {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Label(label) => write!(out, "label:{label}"),
            Self::Mention => write!(out, "mention"),
            Self::Red(branch) => write!(out, "red:{branch}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::On;

    #[test]
    fn what_a_trigger_runs_on_is_read_as_people_type_it() {
        for (typed, read) in [
            ("Label: kind::bug fix", "label:kind::bug fix"),
            ("MENTION", "mention"),
            ("red:release/1", "red:release/1"),
        ] {
            assert_eq!(typed.parse::<On>().unwrap().to_string(), read);
        }
        for bad in ["", "label", "label:", "mention:bot", "red", "red:a b", "push:main", "label:a\nb"] {
            assert!(bad.parse::<On>().is_err(), "{bad}");
        }
    }
}
