//! What the audit log says of each request. A field that may hold a secret is never copied, and neither is a name
//! that is not valid, which may be a secret in the wrong place.

use muster_common::base::ids::{self, Name};
use muster_proto::v1::Words;
use std::fmt::Display;
use std::str::FromStr;

#[derive(Default)]
pub(crate) struct AuditTarget {
    pub(super) target: String,
    pub(super) detail: String,
}

impl AuditTarget {
    pub(crate) fn named(target: impl Display) -> Self {
        Self { target: target.to_string(), ..Self::default() }
    }

    pub(crate) fn valid<T: FromStr + Display>(text: &str) -> Self {
        text.parse::<T>().map(Self::named).unwrap_or_default()
    }

    /// Adds `name=value` to the detail, if there is a value.
    pub(crate) fn with(mut self, name: &str, value: Option<impl Display>) -> Self {
        if let Some(value) = value {
            self.detail += &format!("{}{name}={value}", if self.detail.is_empty() { "" } else { " " });
        }
        self
    }

    /// The same for a list that replaces another.
    pub(crate) fn with_new<T: FromStr + Display>(self, name: &str, list: &Option<Words>) -> Self {
        self.with(name, list.as_ref().map(|list| valid_list::<T>(&list.words).unwrap_or_default()))
    }
}

/// The text, if it is an id or the start of one.
pub(crate) fn valid_id(prefix: &str) -> Option<&str> {
    Some(prefix).filter(|prefix| prefix.len() <= 12 && ids::is_id_prefix(prefix))
}

pub(crate) fn valid_word(text: &str) -> Option<Name> {
    text.parse().ok()
}

pub(crate) fn valid_list<T: FromStr + Display>(words: &[String]) -> Option<String> {
    let valid: Vec<_> = words.iter().filter_map(|word| Some(word.parse::<T>().ok()?.to_string())).collect();
    (!valid.is_empty()).then(|| valid.join(","))
}
