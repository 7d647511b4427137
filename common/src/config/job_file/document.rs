//! Reads TOML into entries, each of which knows its file and line.

use super::entry::{Content, Entry};
use crate::Error;
use crate::base::text::{one_line, shorten};
use crate::config::settings::invisible_character;
use std::ops::Range;
use std::sync::Arc;
use toml_edit::{ImDocument, Item, TableLike, Value};

/// No job's spec is larger.
pub const MAX_FILE: usize = 1024 * 1024;

struct Document {
    name: Arc<str>,
    text: String,
    /// The offset of each line break.
    breaks: Vec<usize>,
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

/// Returns the keys at the top of the file.
pub(super) fn parse(name: &str, bytes: &[u8]) -> Result<Vec<Entry>, Error> {
    let name = one_line(name);
    let text = crate::base::user_text::plain(&name, bytes)?;
    let toml = ImDocument::parse(text.clone()).map_err(|error| syntax_error(&name, &text, &error))?;
    let breaks = text.match_indices('\n').map(|(offset, _)| offset).collect();
    Ok(Document { name: name.into(), text, breaks }.entries(toml.as_table(), "", 0))
}

/// Where a value stands: its key, its path and its offset.
type Spot<'a> = (&'a str, &'a str, usize);

impl Document {
    fn entries(&self, table: &dyn TableLike, prefix: &str, offset: usize) -> Vec<Entry> {
        let entry = |(key, item): (&str, &Item)| {
            let span = table.key(key).and_then(toml_edit::Key::span).or_else(|| item.span());
            let path = shorten(&format!("{prefix}{key}"), 80);
            let spot = (key, path.as_str(), span.map_or(offset, |span| span.start));
            Some(match item {
                Item::None => return None,
                Item::Value(value) => self.value(spot, value),
                Item::Table(table) => self.table(spot, table, !table.is_dotted()),
                Item::ArrayOfTables(tables) => {
                    let item = |table: &toml_edit::Table| self.table(moved(spot, table.span()), table, true);
                    self.entry(spot, Content::List(tables.iter().map(item).collect()))
                }
            })
        };
        table.iter().filter_map(entry).collect()
    }

    fn table(&self, spot @ (_, path, offset): Spot, table: &dyn TableLike, has_heading: bool) -> Entry {
        self.entry(
            spot,
            Content::Table { entries: self.entries(table, &format!("{path}."), offset), has_heading },
        )
    }

    fn value(&self, spot: Spot, value: &Value) -> Entry {
        let content = match value {
            Value::InlineTable(table) => return self.table(spot, table, false),
            Value::Array(items) => {
                Content::List(items.iter().map(|item| self.value(moved(spot, item.span()), item)).collect())
            }
            Value::String(text) => Content::Text(text.value().clone()),
            Value::Integer(number) => Content::Text(number.value().to_string()),
            // It is kept as it was written, so that version 1.10 does not become 1.1.
            _ => Content::Text(
                value.span().and_then(|span| self.text.get(span)).unwrap_or_default().to_owned(),
            ),
        };
        self.entry(spot, content)
    }

    fn entry(&self, (key, path, offset): Spot, content: Content) -> Entry {
        let line = 1 + self.breaks.partition_point(|end| *end < offset);
        Entry { key: key.to_owned(), path: path.to_owned(), line: Some((self.name.clone(), line)), content }
    }
}

/// The spot of an item of a list. Each item repeats the key, so a very long one is left out.
fn moved((key, path, offset): Spot, span: Option<Range<usize>>) -> Spot {
    (if key.len() > path.len() { "" } else { key }, path, span.map_or(offset, |span| span.start))
}

fn syntax_error(name: &str, text: &str, error: &toml_edit::TomlError) -> Error {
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
    Error::invalid(format!("{name}:{number}: {key}this is not TOML ({fault}){hint}{unseen}"))
}
