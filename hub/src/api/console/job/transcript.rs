//! What a job's agents said and did, read from the events in its log.

use crate::api::console::form::Form;
use crate::api::console::log::terminal::Terminal;
use crate::api::console::log::{self, pieces};
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, badges, rows, sentence, visible};
use maud::{Markup, html};
use muster_common::agent::events::{Event, Format, Reader, changed_lines};
use muster_common::base::text::{one_line, shorten};
use muster_common::job::Job;
use muster_common::job::log::LogStream;
use muster_common::job::progress::Heading;

const STEP: u64 = 1 << 20;
/// A page ends at the first line break after either of these.
const MAX_BYTES: u64 = 4 << 20;
const MAX_ENTRIES: usize = 400;
const MAX_MESSAGE: usize = 16_000;
const MAX_DETAIL: usize = 3000;
const MAX_EDITED_LINES: usize = 40;

#[derive(Default)]
struct Transcript {
    entries: Vec<Markup>,
    /// Of the step that is being read, if it is an agent's.
    format: Option<Format>,
    reader: Option<Reader>,
    /// The last message or error, which agents repeat as they end.
    last_said: String,
    is_mid_line: bool,
}

impl Transcript {
    fn begin(&mut self, format: Option<Format>) {
        self.reader
            .take()
            .into_iter()
            .flat_map(|mut reader| reader.finish())
            .for_each(|event| self.add(event));
        (self.format, self.reader, self.is_mid_line) = (format, format.map(Reader::new), false);
    }

    fn step(&mut self, Heading { title, place, events }: Heading) {
        self.begin(events);
        self.entries.push(html! { li.step { (badges::place(place)) code { (one_line(&title)) } } });
    }

    fn output(&mut self, line: &[u8]) {
        let Some(reader) = &mut self.reader else { return };
        self.is_mid_line = !line.ends_with(b"\n");
        if self.format == Some(Format::Text) {
            self.entries.push(html! { li.raw { (printed(&String::from_utf8_lossy(line))) } });
        } else {
            reader.feed(line).into_iter().for_each(|event| self.add(event));
        }
    }

    fn add(&mut self, event: Event) {
        let entry = match &event {
            Event::Session(_) | Event::Usage(_) => return,
            Event::Result { text, .. } if text.trim().is_empty() || *text == self.last_said => return,
            Event::Message(text) | Event::Result { is_error: false, text } => {
                text.clone_into(&mut self.last_said);
                html! { li.said { (Icon::Spark) div.prose { (prose(text)) } } }
            }
            Event::Error(text) | Event::Result { is_error: true, text } => {
                text.clone_into(&mut self.last_said);
                html! { li.said.bad { (Icon::Alert) div.prose { (prose(text)) } } }
            }
            Event::Reasoning(text) => {
                html! { li.thought { (folded("Thinking", html! { div.prose { (prose(text)) } })) } }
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

/// Keeps both ends, since a command's verdict comes last.
fn printed(output: &str) -> Markup {
    let (mut terminal, half) = (Terminal::default(), MAX_DETAIL / 2);
    match output.len().checked_sub(MAX_DETAIL).filter(|hidden| *hidden > 100) {
        Some(hidden) => {
            terminal.feed(0, false, &output.as_bytes()[..half]);
            terminal.feed(
                0,
                false,
                format!("\n\x1b[0;2m… {hidden} more bytes, which the log has\x1b[0m\n").as_bytes(),
            );
            terminal.feed(0, false, &output.as_bytes()[half + hidden..]);
        }
        None => terminal.feed(0, false, output.as_bytes()),
    }
    html! { div.lines { (terminal.take()) } }
}

/// Of Markdown, only code is set apart. Links and images stay text.
fn prose(text: &str) -> Markup {
    let text = shorten(text.trim(), MAX_MESSAGE);
    html! {
        @for (index, part) in text.split("```").enumerate() {
            @if index.is_multiple_of(2) { (sentence(part.trim_matches('\n'))) } @else { pre { (visible(part.trim_matches('\n'))) } }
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

pub(super) async fn tab(session: &Session, job: &Job, query: &Form) -> Result<Markup, Problem> {
    let shown = log::chosen_log(session, job, query)?;
    if let Err(freed) = shown.check_kept().await {
        return Ok(view::empty(Icon::Scroll, "The transcript is gone", &freed.to_string(), None));
    }
    let from = query.number::<u64>("from").unwrap_or(0);
    let (length, mut transcript) = (shown.length().await?, Transcript::default());
    transcript.begin(query.number("format"));
    let (mut at, mut next) = (from, None);
    'page: while at < length {
        let end = (at + STEP).min(length);
        for piece in pieces::read(&shown, at..end).await? {
            let is_agents = piece.stream == LogStream::Stdout && transcript.reader.is_some();
            let mut position = piece.place.start;
            for part in piece.data.split_inclusive(|byte| is_agents && *byte == b'\n') {
                let (read, is_full) = (position - from, transcript.entries.len() >= MAX_ENTRIES);
                if ((is_full || read > MAX_BYTES) && !transcript.is_mid_line) || read > 2 * MAX_BYTES {
                    next = Some(position);
                    break 'page;
                }
                position += part.len() as u64;
                match piece.stream {
                    LogStream::Stdout => transcript.output(part),
                    LogStream::Step => {
                        serde_json::from_slice(part).into_iter().for_each(|heading| transcript.step(heading))
                    }
                    _ => {}
                }
            }
        }
        at = end;
    }
    let format = transcript.format.map(|format| format.to_string()).unwrap_or_default();
    if !transcript.is_mid_line || job.state.has_ended() {
        transcript.begin(None);
    }
    let path = format!("{}/transcript", rows::address(job));
    let later =
        next.map(|at| query.link(&path, &["attempt"], &[("from", &at.to_string()), ("format", &format)]));
    Ok(html! {
        (log::attempt_links(job, shown.attempt.number, "transcript"))
        ol.card.transcript {
            @for (_, task) in job.spec.tasks().filter(|_| from == 0) {
                li.said.prompt { (Icon::People) div.prose { (prose(&task.prompt)) } }
            }
            @for entry in &transcript.entries { (entry) }
            @if next.is_none() { (super::talk::messages(job)) }
            @if next.is_none() && !job.state.has_ended() { li.pending { (badges::mark(job.state)) "It " (muster_common::job::summary::status(job)) } }
        }
        (super::talk::message_box(session, job, query))
        @if let Some(said) = job.progress.summary.as_ref().filter(|_| next.is_some()) {
            (view::card("The agent's last words", html! { div.body.prose { (prose(said)) } }))
        }
        (view::pager([("Start", (from > 0).then(|| query.link(&path, &["attempt"], &[]))), ("Later", later)], ""))
    })
}
