//! An agent's output as a person wants to read it.

use muster_common::agent::events::{Event, Format, Lines, Reader, changed_lines};
use muster_common::base::text::{count, one_line, shorten};

const WIDEST_DETAIL: usize = 200;
const MAX_DETAIL_LINES: usize = 6;
const MAX_DIFF_LINES: usize = 10;

/// The codes of a terminal's styles.
#[derive(Clone, Copy)]
enum Style {
    Plain = 0,
    Bold = 1,
    Dim = 2,
    Red = 31,
    Green = 32,
    Yellow = 33,
}

/// Takes the agent's standard output. The only escape sequences in what it gives are its own.
pub(crate) struct Transcript {
    source: Source,
    page: Page,
}

enum Source {
    Text(Lines),
    Events(Box<Reader>),
}

struct Page {
    colour: bool,
    text: String,
    /// The last message or error, which agents repeat as they end.
    last_said: String,
}

impl Transcript {
    pub(crate) fn new(format: Format, colour: bool) -> Self {
        let source = match format {
            Format::Text => Source::Text(Lines::default()),
            _ => Source::Events(Box::new(Reader::new(format))),
        };
        Self { source, page: Page { colour, text: String::new(), last_said: String::new() } }
    }

    /// Whole lines, or nothing yet.
    pub(crate) fn feed(&mut self, bytes: &[u8]) -> String {
        match &mut self.source {
            Source::Text(lines) => lines.feed(bytes, |line| self.page.line(Style::Plain, "", line)),
            Source::Events(reader) => reader.feed(bytes).iter().for_each(|event| self.page.show(event)),
        }
        std::mem::take(&mut self.page.text)
    }

    pub(crate) fn finish(&mut self) -> String {
        match &mut self.source {
            Source::Text(lines) => lines.finish(|line| self.page.line(Style::Plain, "", line)),
            Source::Events(reader) => reader.finish().iter().for_each(|event| self.page.show(event)),
        }
        std::mem::take(&mut self.page.text)
    }
}

impl Page {
    fn show(&mut self, event: &Event) {
        match event {
            Event::Session(_) | Event::Usage(_) => {}
            Event::Result { text, .. } if text.trim().is_empty() || *text == self.last_said => {}
            Event::Message(text) | Event::Result { is_error: false, text } => {
                self.say(Style::Plain, "", text)
            }
            Event::Error(text) | Event::Result { is_error: true, text } => self.say(Style::Red, "! ", text),
            Event::Reasoning(text) => self.excerpt(Style::Dim, "~ ", text.trim().lines(), MAX_DETAIL_LINES),
            Event::ToolCall { tool, detail } => {
                let mut lines = detail.trim().lines();
                self.heading(tool, lines.next().unwrap_or_default());
                self.excerpt(Style::Bold, "    ", lines, MAX_DETAIL_LINES);
            }
            Event::ToolResult { output, is_error: false } => {
                self.excerpt(Style::Dim, "  | ", output.trim_end().lines(), MAX_DETAIL_LINES);
            }
            Event::ToolResult { output, is_error: true } => {
                let output = if output.trim().is_empty() { "failed" } else { output.trim_end() };
                self.excerpt(Style::Red, "  ! ", output.lines(), MAX_DETAIL_LINES);
            }
            Event::Edit { path, old, new } => self.edit(path, old, new),
            Event::RateLimit(limit) => self.line(Style::Yellow, "! ", &limit.to_string()),
            Event::Warning(warning) => self.say(Style::Red, "! ", &warning.message),
            Event::Streaming | Event::Idle => {}
            Event::Unknown(text) => self.line(Style::Dim, "? ", &shorten(text, 2 * WIDEST_DETAIL)),
        }
    }

    fn say(&mut self, style: Style, margin: &str, text: &str) {
        text.trim_end().lines().for_each(|line| self.line(style, margin, line));
        text.clone_into(&mut self.last_said);
    }

    fn heading(&mut self, tool: &str, detail: &str) {
        self.line(Style::Bold, "> ", shorten(&format!("{tool} {detail}"), WIDEST_DETAIL).trim_end());
    }

    fn edit(&mut self, path: &str, old: &str, new: &str) {
        let (old, new) = changed_lines(old, new);
        self.heading("edit", path);
        self.excerpt(Style::Red, "  - ", old.into_iter(), MAX_DIFF_LINES);
        self.excerpt(Style::Green, "  + ", new.into_iter(), MAX_DIFF_LINES);
    }

    /// Keeps both ends, since a command's verdict comes last.
    fn excerpt<'a>(
        &mut self,
        style: Style,
        margin: &str,
        lines: impl Iterator<Item = &'a str> + Clone,
        most: usize,
    ) {
        let total = lines.clone().count();
        let hidden = if total > most + 1 { most / 2..total - most / 2 } else { 0..0 };
        for (number, line) in lines.enumerate() {
            if !hidden.contains(&number) {
                self.line(style, margin, &shorten(line, WIDEST_DETAIL));
            } else if number == hidden.start {
                self.line(Style::Dim, margin, &format!("… {}", count(hidden.len(), "more line")));
            }
        }
    }

    fn line(&mut self, style: Style, margin: &str, text: &str) {
        let text = one_line(&text.replace('\t', "    "));
        self.text += &match style {
            style if self.colour && !matches!(style, Style::Plain) => {
                format!("\x1b[{}m{margin}{text}\x1b[0m\n", style as u8)
            }
            _ => format!("{margin}{text}\n"),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn shown(colour: bool, events: &[Value]) -> String {
        let output = events.iter().map(Value::to_string).collect::<Vec<_>>().join("\n");
        let mut transcript = Transcript::new(Format::Claude, colour);
        output.as_bytes().chunks(5).map(|chunk| transcript.feed(chunk)).collect::<String>()
            + &transcript.finish()
    }

    fn block(from: &str, block: Value) -> Value {
        json!({"type": from, "message": {"content": [block]}})
    }

    fn run(text: &str, output: &str) -> [Value; 6] {
        let edit = json!({"file_path": text, "old_string": "a\nb\nc", "new_string": format!("a\n{text}\nc")});
        [
            block("assistant", json!({"type": "tool_use", "name": "Bash", "input": {"command": text}})),
            block("user", json!({"type": "tool_result", "content": output})),
            block("assistant", json!({"type": "tool_use", "name": "Edit", "input": edit})),
            json!({"type": "novel"}),
            block("assistant", json!({"type": "text", "text": text})),
            json!({"type": "result", "result": text}),
        ]
    }

    #[test]
    fn a_run_reads_as_calls_excerpts_diffs_and_messages() {
        let expected = "> Bash x\n  | 1\n  | 2\n  | 3\n  | … 3 more lines\n  | 7\n  | 8\n  | 9\n\
                        > edit x\n  - b\n  + x\n? {\"type\":\"novel\"}\nx\n";
        assert_eq!(shown(false, &run("x", "1\n2\n3\n4\n5\n6\n7\n8\n9\n")), expected);
        assert!(shown(true, &run("x", "")).contains("\x1b[32m  + x\x1b[0m\n"));
    }

    #[test]
    fn no_control_character_of_the_jobs_gets_through() {
        let hostile = "\x1b]0;title\x07\u{9b}2J\rover";
        let mut plain = Transcript::new(Format::Text, false);
        for shown in [shown(false, &run(hostile, hostile)), plain.feed(hostile.as_bytes()) + &plain.finish()]
        {
            assert!(shown.contains("over"));
            assert!(shown.chars().all(|character| character == '\n' || !character.is_control()), "{shown:?}");
        }
    }
}
