//! What the formats have in common. A missing field reads as empty.

use super::{Event, RateLimit};
use crate::agent::usage::{Money, Tokens};
use crate::base::text::shorten;
use serde_json::Value;

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn name(value: &Value) -> Option<String> {
    value.as_str().map(|name| shorten(name, 200))
}

pub(super) fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

pub(super) fn dollars(value: &Value) -> Option<Money> {
    Money::from_dollars(value.as_f64()?)
}

pub(super) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The first of these fields that is text.
pub(super) fn first<'a>(value: &'a Value, fields: &[&str]) -> Option<&'a str> {
    fields.iter().find_map(|field| value[field].as_str())
}

/// Text, or a list of blocks with text.
pub(super) fn content(value: &Value) -> String {
    let blocks = items(value).filter_map(|block| block["text"].as_str());
    value.as_str().into_iter().chain(blocks).collect::<Vec<_>>().join("\n")
}

/// Reads the fields for input, cached input, cache writes and output. `None` if it has none of them.
pub(super) fn tokens(figures: &Value, fields: [&str; 4]) -> Option<Tokens> {
    let [input, cached_input, cache_write, output] = fields.map(|field| number(&figures[field]));
    fields.iter().any(|field| figures[field].is_u64()).then_some(Tokens {
        input,
        cached_input,
        cache_write,
        output,
    })
}

/// For figures whose input includes the cache's part.
pub(super) fn inclusive_tokens(figures: &Value, fields: [&str; 4]) -> Option<Tokens> {
    let Tokens { input, cached_input, cache_write, output } = tokens(figures, fields)?;
    Some(Tokens::from_inclusive(input, cached_input, cache_write, output))
}

/// Makes an event of text, unless there is none.
pub(super) fn said(kind: fn(String) -> Event, text: &str) -> Vec<Event> {
    if text.trim().is_empty() { Vec::new() } else { vec![kind(text.to_owned())] }
}

/// A call that has a path and new text is an edit, whatever the agent calls the tool.
pub(super) fn tool_call(tool: &str, input: &Value) -> Event {
    let path = first(input, &["file_path", "filePath", "path", "notebook_path"]);
    let new = ["new_string", "newString", "new_str", "new_source", "content", "file_text", "fileText"];
    if let (Some(path), Some(new)) = (path, first(input, &new)) {
        let old = first(input, &["old_string", "oldString", "old_str"]).unwrap_or_default();
        return Event::Edit { path: path.to_owned(), old: old.to_owned(), new: new.to_owned() };
    }
    let detail =
        first(input, &["command", "pattern", "query", "url"]).or(path).or(input["description"].as_str());
    let whole = || if input.is_null() { String::new() } else { input.to_string() };
    Event::ToolCall { tool: tool.to_owned(), detail: detail.map_or_else(whole, str::to_owned) }
}

/// For agents that tell of a rate limit only in the words of an error.
pub(super) fn rate_limit_in(error: &str, is_retrying: bool) -> Option<Event> {
    let error = error.to_lowercase().replace(['_', '-'], " ");
    let signs = ["too many requests", "rate limit", "usage limit", "resource exhausted", "exhausted your"];
    signs
        .iter()
        .any(|sign| error.contains(sign))
        .then_some(Event::RateLimit(RateLimit { until: None, is_retrying }))
}

/// The end of a run that failed with this error.
pub(super) fn failure(error: &str) -> Vec<Event> {
    rate_limit_in(error, false)
        .into_iter()
        .chain([Event::Result { is_error: true, text: error.to_owned() }])
        .collect()
}
