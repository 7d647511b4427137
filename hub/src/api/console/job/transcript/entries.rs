//! What a job's agents said and did, and what its other steps printed, read from its log.

use crate::api::console::log::runs::{self, Runs};
use crate::api::console::log::terminal::Terminal;
use crate::api::console::log::window::line_address;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::markdown::markdown;
use crate::api::console::view::{self, sentence, visible};
use maud::{Markup, html};
use muster_common::agent::events::{Event, Format, Reader, changed_lines};
use muster_common::base::text::{one_line, shorten};
use muster_common::job::Job;
use muster_common::job::log::LogStream;
use muster_common::job::progress::{Heading, Run};
use muster_common::job::review::{Review, Verdict};
use muster_common::job::spec::StepKind;

const MAX_MESSAGE: usize = 16_000;
const MAX_DETAIL: usize = 3000;
const MAX_EDITED_LINES: usize = 40;
/// Of each end of what a step without events has printed.
const OUTPUT_END: usize = 3000;

/// Both ends of some output, since a compiler's first error matters and a test's verdict comes last.
#[derive(Default)]
struct Ends {
    kept: Vec<u8>,
    left_out: usize,
}

impl Ends {
    fn add(&mut self, bytes: &[u8], each: usize) {
        self.kept.extend(bytes);
        // A few bytes more take less room than the remark about them.
        if let Some(excess) =
            self.kept.len().checked_sub(2 * each).filter(|excess| self.left_out + excess > 100)
        {
            self.kept.drain(each..each + excess);
            self.left_out += excess;
        }
    }

    fn lines(&self) -> Markup {
        let (mut terminal, (start, end)) = (Terminal::default(), self.kept.split_at(self.kept.len() / 2));
        terminal.feed(0, false, start);
        if self.left_out > 0 {
            let remark = format!("\n\x1b[0;2m… {} more bytes, which the log has\x1b[0m\n", self.left_out);
            terminal.feed(0, false, remark.as_bytes());
        }
        terminal.feed(0, false, end);
        html! { div.lines { (terminal.take()) } }
    }
}

pub(super) struct Transcript<'a> {
    pub entries: Vec<Markup>,
    /// The failed steps of the last round again, if they are not an agent's.
    pub failures: Vec<Markup>,
    /// Of the step that is being read, if it is an agent's.
    pub format: Option<Format>,
    pub is_mid_line: bool,
    pub runs: Runs<'a>,
    job: &'a Job,
    attempt: u32,
    /// The run that is being read, and where its part of this page starts in the log.
    run: Option<&'a Run>,
    start: u64,
    reader: Option<Reader>,
    output: Ends,
    /// The last message or error, which agents repeat as they end.
    last_said: String,
}

impl<'a> Transcript<'a> {
    /// `format` is that of a step which began before `start`.
    pub(super) fn new(
        job: &'a Job,
        attempt: u32,
        runs: Runs<'a>,
        start: u64,
        format: Option<Format>,
    ) -> Self {
        Self {
            entries: Vec::new(),
            failures: Vec::new(),
            format,
            is_mid_line: false,
            run: runs.current(),
            runs,
            job,
            attempt,
            start,
            reader: format.map(Reader::new),
            output: Ends::default(),
            last_said: String::new(),
        }
    }

    /// An agent's standard output comes a line at a time.
    pub(super) fn read(&mut self, position: u64, stream: LogStream, bytes: &[u8]) {
        match (stream, &mut self.reader) {
            (LogStream::Step, _) => {
                serde_json::from_slice(bytes).into_iter().for_each(|step| self.begin(position, step))
            }
            (LogStream::Stdout, Some(reader)) => {
                self.is_mid_line = !bytes.ends_with(b"\n");
                if self.format == Some(Format::Text) {
                    self.entries.push(html! { li.raw { (printed(&String::from_utf8_lossy(bytes))) } });
                } else {
                    reader.feed(bytes).into_iter().for_each(|event| self.add(event));
                }
            }
            (LogStream::Stdout | LogStream::Stderr, _) => self.output.add(bytes, OUTPUT_END),
            _ => {}
        }
    }

    fn begin(&mut self, position: u64, heading: Heading) {
        self.end_step();
        (self.run, self.start) = (self.runs.of(&heading), position);
        (self.format, self.reader, self.is_mid_line) =
            (heading.events, heading.events.map(Reader::new), false);
        self.last_said.clear();
        self.entries.push(html! { li.step { (runs::label(self.job, &heading, self.run)) } });
    }

    /// What a failed step printed stands open. An agent's standard error matters only then.
    pub(super) fn end_step(&mut self) {
        self.reader
            .take()
            .into_iter()
            .flat_map(|mut reader| reader.finish())
            .for_each(|event| self.add(event));
        let output = std::mem::take(&mut self.output);
        if output.kept.trim_ascii().is_empty() {
            return;
        }
        let address = format!("{}{1}#L{1}", line_address(&self.job.id, self.attempt), self.start);
        let shown = html! { (output.lines()) a.hint href=(address) { "Show it in the log" } };
        if let Some(run) = self.run.filter(|run| runs::has_failed(run)) {
            let entry = html! { li.result.output.failed { div { (shown) } } };
            let step = self.job.spec.steps.get(run.step).filter(|step| step.agent.is_none());
            if let Some(step) = step.filter(|_| run.round == self.job.round()) {
                self.failures.push(
                    html! { li.step { "The " (step.kind) " " (view::code(step.name())) " failed" } (entry) },
                );
            }
            self.entries.push(entry);
        } else if self.format.is_none() {
            self.entries.push(html! { li.result.output { (folded("Output", shown)) } });
        }
    }

    /// A reviewer ends with its verdict as JSON. The record has only the last round's, so each is read from here.
    fn verdict_in(&self, text: &str) -> Option<Review> {
        let step = self.job.spec.steps.get(self.run?.step).filter(|step| step.kind == StepKind::Review)?;
        let review = Review::read(&step.agent.as_ref()?.name, self.job.base()?, Ok(text));
        (review.verdict != Verdict::None).then_some(review)
    }

    fn add(&mut self, event: Event) {
        let entry = match &event {
            Event::Session(_) | Event::Usage(_) => return,
            Event::Result { text, .. } if text.trim().is_empty() || *text == self.last_said => return,
            Event::Message(text) | Event::Result { is_error: false, text } => {
                text.clone_into(&mut self.last_said);
                match self.verdict_in(text) {
                    Some(review) => {
                        html! { li.thought { (folded("The reviewer's words", prose(text))) } (verdict(&review)) }
                    }
                    None => html! { li.said { (Icon::Spark) (prose(text)) } },
                }
            }
            Event::Error(text) | Event::Result { is_error: true, text } => {
                text.clone_into(&mut self.last_said);
                html! { li.said.bad { (Icon::Alert) (prose(text)) } }
            }
            Event::Reasoning(text) => {
                html! { li.thought { (folded("Thinking", prose(text))) } }
            }
            Event::ToolCall { tool, detail } => html! {
                li.tool { (Icon::Terminal) div { strong { (one_line(&shorten(tool, 80))) } code { (visible(&shorten(detail.trim(), MAX_DETAIL))) } } }
            },
            Event::ToolResult { output, is_error: false } if output.trim().is_empty() => return,
            Event::ToolResult { output, is_error } => {
                let first = output.lines().map(str::trim).find(|line| !line.is_empty()).unwrap_or("failed");
                html! { li.result.bad[*is_error] { (folded(&one_line(&shorten(first, 140)), printed(output))) } }
            }
            Event::Edit { path, old, new } => edit(path, old, new),
            Event::RateLimit(limit) => html! { li.said.warn { (Icon::Pause) div.prose { (limit) } } },
            // The page shows a job's warnings above its transcript.
            Event::Streaming | Event::Idle | Event::Warning(_) => return,
            Event::Unknown(text) => html! { li.raw { (printed(text)) } },
        };
        self.entries.push(entry);
    }
}

fn folded(label: &str, content: Markup) -> Markup {
    html! { details { summary { (label) } (content) } }
}

fn printed(output: &str) -> Markup {
    let mut ends = Ends::default();
    ends.add(output.as_bytes(), MAX_DETAIL / 2);
    ends.lines()
}

pub(super) fn prose(text: &str) -> Markup {
    markdown(&shorten(text.trim(), MAX_MESSAGE))
}

pub(super) fn verdict(review: &Review) -> Markup {
    let passes = review.verdict == Verdict::Pass;
    html! {
        li.said.verdict.good[passes].warn[!passes] {
            (if passes { Icon::Check } else { Icon::Alert })
            div.markdown {
                p { strong { "Review by " (view::text(&review.agent)) ": " (review.outcome()) ". " } (sentence(&review.summary)) }
                @if !review.findings.is_empty() { ul { @for finding in &review.findings { li { (sentence(&finding.to_string())) } } } }
            }
        }
    }
}

fn edit(path: &str, old: &str, new: &str) -> Markup {
    let (old, new) = changed_lines(old, new);
    html! {
        li.tool {
            (Icon::File)
            div {
                strong { "Edit" } (view::code(shorten(path, 400)))
                div.diff.unnumbered {
                    @for (class, lines) in [("removed", old), ("added", new)] {
                        @for line in lines.iter().take(MAX_EDITED_LINES) { div class=(class) { code { (visible(&shorten(line, 400))) } } }
                        @if lines.len() > MAX_EDITED_LINES { div.hunk { (lines.len() - MAX_EDITED_LINES) " more lines" } }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_of_long_output_are_kept_however_it_comes() {
        let output = format!("first\n{}last", "x\n".repeat(500));
        for size in [1, 7, 2000] {
            let mut ends = Ends::default();
            output.as_bytes().chunks(size).for_each(|piece| ends.add(piece, 10));
            assert_eq!((&ends.kept[..], ends.left_out), (&b"first\nx\nx\nx\nx\nx\nlast"[..], 990));
        }
    }
}
