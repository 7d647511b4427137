//! A job's log on this program's own streams.

use crate::ui::output::{self, Spinner};
use crate::views::transcript::Transcript;
use anyhow::Result;
use muster_common::base::text::one_line;
use muster_common::job::Job;
use muster_common::job::log::LogStream;
use muster_common::job::progress::Heading;
use muster_proto::v1::{LogChunk, LogFrame};
use std::io::{IsTerminal, Write};

/// Passes output on byte for byte, but for an agent's events, which it makes readable unless it is raw.
#[derive(Default)]
pub(crate) struct Screen {
    shows_headings: bool,
    is_raw: bool,
    attempt: u32,
    transcript: Option<Transcript>,
    spinner: Option<Spinner>,
    is_mid_line: bool,
}

impl Screen {
    pub(crate) fn new(job: &Job, is_raw: bool) -> Self {
        Self { shows_headings: job.needs_headings(), is_raw, ..Self::default() }
    }

    pub(crate) fn show(&mut self, chunk: LogChunk) -> Result<()> {
        if std::mem::replace(&mut self.attempt, chunk.attempt) != chunk.attempt {
            self.end_step()?;
        }
        chunk.frames.iter().try_for_each(|frame| self.show_frame(frame))
    }

    fn show_frame(&mut self, frame: &LogFrame) -> Result<()> {
        let (data, text) = (&frame.data, || String::from_utf8_lossy(&frame.data));
        if frame.stream() != LogStream::Progress {
            self.spinner = None;
        }
        match frame.stream() {
            LogStream::Stdout => match self.transcript.as_mut().map(|transcript| transcript.feed(data)) {
                Some(lines) => self.print(lines.as_bytes())?,
                None => self.print(data)?,
            },
            LogStream::Stderr => {
                let _ = std::io::stderr().write_all(data);
                self.is_mid_line = !data.ends_with(b"\n");
            }
            LogStream::Note => self.say(&text()),
            LogStream::Progress => self.spinner.get_or_insert_with(|| Spinner::new("")).set(&text()),
            LogStream::Step => {
                self.end_step()?;
                match serde_json::from_slice(data) {
                    Ok(heading) => self.begin_step(heading),
                    Err(_) => self.say(&format!("a step begins that this version cannot read: {}", text())),
                }
            }
            LogStream::Unspecified => {}
        }
        Ok(())
    }

    fn begin_step(&mut self, Heading { title, place, events }: Heading) {
        if self.shows_headings {
            // The place comes first, where no title can stand in for it.
            self.say(&format!("[{}] {}", place.label(), one_line(&title)));
        }
        self.transcript =
            events.filter(|_| !self.is_raw).map(|format| Transcript::new(format, output::has_colour()));
    }

    /// Prints an agent's last line, if it had no end.
    pub(crate) fn end_step(&mut self) -> Result<()> {
        let rest = self.transcript.take().map(|mut transcript| transcript.finish());
        self.print(rest.unwrap_or_default().as_bytes())
    }

    fn print(&mut self, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() && std::io::stdout().is_terminal() {
            self.is_mid_line = !bytes.ends_with(b"\n");
        }
        output::bytes(bytes)
    }

    pub(crate) fn say(&mut self, text: &str) {
        self.start_line();
        output::say(text);
    }

    /// Makes room for words that are not the job's.
    pub(crate) fn start_line(&mut self) {
        self.spinner = None;
        if std::mem::take(&mut self.is_mid_line) {
            let _ = std::io::stderr().write_all(b"\n");
        }
    }
}
