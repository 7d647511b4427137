//! TOML in which every value knows its file, line and key.

use crate::base::text::{one_line, shorten};
use crate::base::wire::Invalid;
use crate::config::settings::invisible_character;
use std::fmt::Display;
use std::ops::Range;
use toml_edit::{ImDocument, Item, TableLike, Value};

/// No job's spec is larger.
pub const MAX_FILE: usize = 1024 * 1024;

pub(super) struct Document {
    name: String,
    toml: ImDocument<String>,
}

/// A value, under the key that it was given for.
#[derive(Clone)]
pub(super) struct Entry<'a> {
    document: &'a Document,
    pub key: &'a str,
    /// As in `steps.prompt`.
    path: String,
    offset: usize,
    content: Content<'a>,
}

#[derive(Clone, Copy)]
enum Content<'a> {
    Value(&'a Value),
    /// One with a `[heading]`.
    Table(&'a toml_edit::Table),
    Tables(&'a toml_edit::ArrayOfTables),
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

impl Document {
    pub(super) fn parse(name: &str, bytes: &[u8]) -> Result<Self, Invalid> {
        let name = one_line(name);
        let text = crate::base::user_text::plain(&name, bytes)?;
        match ImDocument::parse(text.clone()) {
            Ok(toml) => Ok(Self { name, toml }),
            Err(error) => Err(syntax_error(&name, &text, &error)),
        }
    }

    pub(super) fn entries(&self) -> Vec<Entry<'_>> {
        self.entries_of(self.toml.as_table(), "", 0)
    }

    fn entries_of<'a>(&'a self, table: &'a dyn TableLike, prefix: &str, offset: usize) -> Vec<Entry<'a>> {
        let entry = |(key, item): (&'a str, &'a Item)| {
            let content = match item {
                Item::None => return None,
                Item::Value(value) => Content::Value(value),
                Item::Table(table) => Content::Table(table),
                Item::ArrayOfTables(tables) => Content::Tables(tables),
            };
            let span = table.key(key).and_then(toml_edit::Key::span).or_else(|| item.span());
            let (path, offset) = (format!("{prefix}{key}"), span.map_or(offset, |span| span.start));
            Some(Entry { document: self, key, path, offset, content })
        };
        table.iter().filter_map(entry).collect()
    }
}

fn syntax_error(name: &str, text: &str, error: &toml_edit::TomlError) -> Invalid {
    let number = line_at(text.trim_end(), error.span().map_or(0, |span| span.start));
    let line = text.split('\n').nth(number - 1).unwrap_or_default();
    let is_key = |key: &&str| {
        !key.is_empty()
            && key.len() <= 64
            && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c))
    };
    let key = line.split(['=', ':']).next().map(str::trim).filter(is_key);
    let key = key.map(|key| format!("{key}: ")).unwrap_or_default();
    let fault = one_line(&shorten(&error.message().trim().replace('\n', "; "), 200));
    let hint = match line.split_once('=').map(|(_, value)| value.trim_start()) {
        Some(value) if value.starts_with(['“', '„', '‘']) => "; use straight quotes",
        Some(value) if value.starts_with('"') && fault.contains("escape") => {
            "; a backslash stands for itself only in 'single quotes'"
        }
        Some(value)
            if value.starts_with(|first: char| !"\"'[{".contains(first)) && !fault.contains("duplicate") =>
        {
            "; text goes in quotes"
        }
        _ => "",
    };
    let unseen = invisible_character(text).unwrap_or_default();
    Invalid(format!("{name}:{number}: {key}this is not TOML ({fault}){hint}{unseen}"))
}

impl<'a> Entry<'a> {
    /// As in `job.toml:3`.
    pub(super) fn place(&self) -> String {
        format!("{}:{}", self.document.name, line_at(self.document.toml.raw(), self.offset))
    }

    pub(super) fn mistake(&self, what: impl Display) -> Invalid {
        Invalid(format!("{}: {}: {what}", self.place(), one_line(&shorten(&self.path, 80))))
    }

    /// Reads one value as a flag would be read, whether it is in quotes or not.
    pub(super) fn one<T>(&self, parse: impl Fn(&str) -> Result<T, Invalid>) -> Result<T, Invalid> {
        let parsed = match self.content {
            Content::Value(Value::String(text)) => parse(text.value()),
            Content::Value(Value::Integer(number)) => parse(&number.value().to_string()),
            // As it was written, so that version 1.10 does not become 1.1.
            Content::Value(value @ (Value::Float(_) | Value::Boolean(_) | Value::Datetime(_))) => {
                parse(value.span().and_then(|span| self.document.toml.raw().get(span)).unwrap_or_default())
            }
            _ => Err(Invalid("give one value, not a list or a table".to_owned())),
        };
        parsed.map_err(|fault| self.mistake(fault))
    }

    pub(super) fn is_list(&self) -> bool {
        matches!(self.content, Content::Value(Value::Array(_)) | Content::Tables(_))
    }

    /// The items of a list. Anything else is a list of one.
    pub(super) fn items(&self) -> Vec<Self> {
        let item = |span: Option<Range<usize>>, content| Self {
            offset: span.map_or(self.offset, |span| span.start),
            content,
            ..self.clone()
        };
        match self.content {
            Content::Value(Value::Array(values)) => {
                values.iter().map(|value| item(value.span(), Content::Value(value))).collect()
            }
            Content::Tables(tables) => {
                tables.iter().map(|table| item(table.span(), Content::Table(table))).collect()
            }
            _ => vec![self.clone()],
        }
    }

    pub(super) fn list<T>(&self, parse: impl Fn(&str) -> Result<T, Invalid>) -> Result<Vec<T>, Invalid> {
        self.items().iter().map(|item| item.one(&parse)).collect()
    }

    /// `None` unless it is a table.
    pub(super) fn entries(&self) -> Option<Vec<Self>> {
        let table: &dyn TableLike = match self.content {
            Content::Table(table) => table,
            Content::Value(Value::InlineTable(table)) => table,
            _ => return None,
        };
        Some(self.document.entries_of(table, &format!("{}.", self.path), self.offset))
    }

    /// Whether it is a table that takes every key up to the next heading, meant for it or not.
    pub(super) fn has_heading(&self) -> bool {
        matches!(self.content, Content::Table(table) if !table.is_dotted())
    }
}
