//! The value of one key, whether it came from a file, a request or a flag.

use crate::base::text::{one_line, shorten};
use crate::{Error, Result};
use serde_json::Value;
use std::sync::Arc;

pub(super) struct Entry {
    pub key: String,
    /// As in `steps.prompt`. It is empty for a flag, whose parser names the flag itself.
    pub path: String,
    /// The file, and the number of the line in it.
    pub line: Option<(Arc<str>, usize)>,
    pub content: Content,
}

pub(super) enum Content {
    /// A number or a boolean is text too, so that it is read as a flag would be.
    Text(String),
    List(Vec<Entry>),
    /// One with a `[heading]` takes every key up to the next heading, meant for it or not.
    Table {
        entries: Vec<Entry>,
        has_heading: bool,
    },
}

impl Entry {
    /// A key whose value is null is unset.
    pub(super) fn all_in(object: &serde_json::Map<String, Value>, prefix: &str) -> Vec<Self> {
        let given = object.iter().filter(|(_, value)| !value.is_null());
        given
            .map(|(key, value)| Self::from_json(key, &format!("{prefix}{}", shorten(key, 80)), value))
            .collect()
    }

    fn from_json(key: &str, path: &str, value: &Value) -> Self {
        let table = |entries| Content::Table { entries, has_heading: false };
        let content = match value {
            Value::String(text) => Content::Text(text.clone()),
            Value::Bool(_) | Value::Number(_) => Content::Text(value.to_string()),
            Value::Array(items) => Content::List(
                items.iter().map(|item| Self::from_json(&shorten(key, 80), path, item)).collect(),
            ),
            Value::Object(object) => table(Self::all_in(object, &format!("{}.", shorten(path, 80)))),
            // It is an item of a list, and no reader takes an empty table for one.
            Value::Null => table(Vec::new()),
        };
        Self { key: key.to_owned(), path: path.to_owned(), line: None, content }
    }

    pub(super) fn of_flag(key: &str, content: Content) -> Self {
        Self { key: key.to_owned(), path: String::new(), line: None, content }
    }

    /// As in `job.toml:3`.
    pub(super) fn place(&self) -> Option<String> {
        self.line.as_ref().map(|(file, number)| format!("{file}:{number}"))
    }

    /// Says where the fault is.
    pub(super) fn locate(&self, fault: Error) -> Error {
        if self.path.is_empty() {
            return fault;
        }
        let path = one_line(&shorten(&self.path, 80));
        self.place().into_iter().fold(fault.about(&path).in_field(path), Error::about)
    }

    pub(super) fn mistake(&self, what: impl Into<crate::Wording>) -> Error {
        self.locate(Error::invalid(what))
    }

    pub(super) fn one<T>(&self, parse: impl Fn(&str) -> Result<T>) -> Result<T> {
        match &self.content {
            Content::Text(text) => parse(text).map_err(|fault| self.locate(fault)),
            _ => Err(self.mistake("give one value, not a list or a table")),
        }
    }

    pub(super) fn is_list(&self) -> bool {
        matches!(self.content, Content::List(_))
    }

    /// Anything but a list is a list of one.
    pub(super) fn items(&self) -> &[Self] {
        match &self.content {
            Content::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    pub(super) fn list<T>(&self, parse: impl Fn(&str) -> Result<T>) -> Result<Vec<T>> {
        self.items().iter().map(|item| item.one(&parse)).collect()
    }

    /// `None` unless it is a table.
    pub(super) fn entries(&self) -> Option<&[Self]> {
        match &self.content {
            Content::Table { entries, .. } => Some(entries),
            _ => None,
        }
    }

    pub(super) fn has_heading(&self) -> bool {
        matches!(self.content, Content::Table { has_heading: true, .. })
    }
}
