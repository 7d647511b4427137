//! The terminal. Results go to standard output, and Muster's own words to standard error.

pub(crate) use muster_common::base::text::span;

use anyhow::Result;
use indicatif::ProgressBar;
use jiff::Timestamp;
use muster_common::base::text::{one_line, plain_lines, safe_json};
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

/// Standard output was closed, as by `muster logs ID | head`.
#[derive(Debug)]
pub(crate) struct ReaderGone;

impl std::fmt::Display for ReaderGone {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("standard output was closed")
    }
}

impl std::error::Error for ReaderGone {}

pub(crate) fn bytes(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        written => Ok(written?),
    }
}

pub(crate) fn has_colour() -> bool {
    io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

pub(crate) fn line(text: &str) -> Result<()> {
    bytes(format!("{}\n", one_line(text)).as_bytes())
}

pub(crate) fn json(value: &serde_json::Value) -> Result<()> {
    bytes(safe_json(&format!("{value:#}\n")).as_bytes())
}

pub(crate) fn json_line(value: &serde_json::Value) -> Result<()> {
    bytes(safe_json(&format!("{value}\n")).as_bytes())
}

pub(crate) fn say(text: &str) {
    let _ = io::stderr().write_all(format!("muster: {}\n", plain_lines(text)).as_bytes());
}

/// Prints the JSON or the line, whichever was asked for.
pub(crate) fn either(as_json: bool, value: &serde_json::Value, text: &str) -> Result<u8> {
    if as_json { json(value) } else { line(text) }.map(|()| 0)
}

pub(crate) fn table(rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    bytes(in_columns(rows)?.as_bytes())
}

/// No cell can start a new column, or a new line.
fn in_columns(rows: impl IntoIterator<Item = Vec<String>>) -> Result<String> {
    let mut table = tabwriter::TabWriter::new(Vec::new());
    for row in rows {
        let cells: Vec<_> = row.iter().map(|cell| one_line(cell)).collect();
        writeln!(table, "{}", cells.join("\t"))?;
    }
    // A row that lacked its last tabs would end their columns, so lines are trimmed only now.
    let aligned =
        String::from_utf8(table.into_inner().map_err(|error| anyhow::anyhow!("{}", error.error()))?)?;
    Ok(aligned.lines().map(|line| format!("{}\n", line.trim_end())).collect())
}

/// A table under a heading, or a hint if it has no rows.
pub(crate) fn listing(heading: &str, rows: Vec<Vec<String>>, if_empty: &str) -> Result<()> {
    if rows.is_empty() {
        say(if_empty);
        return Ok(());
    }
    table([heading.split(' ').map(str::to_owned).collect()].into_iter().chain(rows))
}

/// Names beside their values. A field with no value is left out.
pub(crate) fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, Option<String>)>) -> Result<()> {
    table(
        fields.into_iter().filter_map(|(name, value)| {
            Some(vec![name.to_owned(), value.filter(|value| !value.is_empty())?])
        }),
    )
}

/// A JSON array that is printed as it is made, so that its length does not matter.
#[derive(Default)]
pub(crate) struct JsonArray {
    has_items: bool,
}

impl JsonArray {
    pub(crate) fn push(&mut self, item: &serde_json::Value) -> Result<()> {
        let separator = if std::mem::replace(&mut self.has_items, true) { ',' } else { '[' };
        bytes(safe_json(&format!("{separator}\n  {item}")).as_bytes())
    }

    pub(crate) fn finish(self) -> Result<()> {
        bytes(if self.has_items { b"\n]\n" } else { b"[]\n" })
    }
}

/// Shows on a terminal that something is under way, and vanishes when dropped. In a pipe it shows nothing.
pub(crate) struct Spinner(ProgressBar);

impl Spinner {
    pub(crate) fn new(message: &str) -> Self {
        let spinner = Self(ProgressBar::new_spinner());
        spinner.set(message);
        if !spinner.0.is_hidden() {
            spinner.0.enable_steady_tick(Duration::from_millis(100));
        }
        spinner
    }

    pub(crate) fn set(&self, message: &str) {
        self.0.set_message(one_line(message));
    }

    pub(crate) fn handle(&self) -> ProgressBar {
        self.0.clone()
    }
}

impl Drop for Spinner {
    fn drop(&mut self) {
        self.0.finish_and_clear();
    }
}

pub(crate) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub(crate) fn list_or(items: &[impl std::fmt::Display], if_empty: &str) -> String {
    if items.is_empty() { if_empty.to_owned() } else { muster_common::base::wire::strings(items).join(", ") }
}

pub(crate) fn moment(at: Timestamp) -> String {
    format!("{at:.0} ({} ago)", span(at, Timestamp::now()))
}

/// A command as one would type it.
pub(crate) fn command_line(words: &[String]) -> String {
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_else(|_| words.join(" "))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_row_with_empty_last_cells_keeps_the_columns_of_the_others() {
        let rows = [["a", "long cell", "x"], ["b", "", ""], ["c", "d\te", "y"]];
        let aligned = super::in_columns(rows.map(|row| row.map(String::from).to_vec())).unwrap();
        let lines = Vec::from_iter(aligned.lines());
        assert_eq!((lines[0].find('x'), lines[1]), (lines[2].find('y'), "b"));
    }
}
