//! A job's log in JSON.

use crate::job::Job;
use crate::job::progress::Heading;
use muster_proto::v1::{LogChunk, LogStream};
use std::collections::BTreeMap;

pub struct LogEntries {
    has_headings: bool,
    /// By attempt and stream: the start of a character that the next frame may complete.
    unfinished: BTreeMap<(u32, &'static str), Vec<u8>>,
}

#[derive(Debug, serde::Serialize, schemars::JsonSchema)]
pub struct LogEntry {
    attempt: u32,
    #[schemars(extend("enum" = ["stdout", "stderr", "muster", "step"]))]
    stream: &'static str,
    text: String,
    /// For a step's heading.
    #[serde(skip_serializing_if = "Option::is_none")]
    runs_in: Option<crate::job::step::Place>,
}

fn entry((attempt, stream): (u32, &'static str), bytes: &[u8]) -> Option<LogEntry> {
    let text = String::from_utf8_lossy(bytes).into_owned();
    (!bytes.is_empty()).then_some(LogEntry { attempt, stream, text, runs_in: None })
}

impl LogEntries {
    pub fn of(job: &Job) -> Self {
        Self { has_headings: job.needs_headings(), unfinished: BTreeMap::new() }
    }

    pub fn read(&mut self, chunk: &LogChunk) -> Vec<LogEntry> {
        let entries = chunk.frames.iter().filter_map(|frame| {
            let stream = match frame.stream() {
                LogStream::Stdout => "stdout",
                LogStream::Stderr => "stderr",
                LogStream::Note => "muster",
                LogStream::Step if self.has_headings => {
                    let Heading { title, place, .. } = serde_json::from_slice(&frame.data).ok()?;
                    return Some(LogEntry {
                        attempt: chunk.attempt,
                        stream: "step",
                        text: title,
                        runs_in: Some(place),
                    });
                }
                LogStream::Progress | LogStream::Step | LogStream::Unspecified => return None,
            };
            let bytes = self.unfinished.entry((chunk.attempt, stream)).or_default();
            bytes.extend(&frame.data);
            entry((chunk.attempt, stream), bytes.drain(..whole_characters(bytes)).as_slice())
        });
        entries.collect()
    }

    /// What is left at the end of the log.
    pub fn rest(self) -> Vec<LogEntry> {
        self.unfinished.iter().filter_map(|(place, bytes)| entry(*place, bytes)).collect()
    }
}

/// The length without a last character that the next frame may complete.
fn whole_characters(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_cut_short = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if is_cut_short { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_character_that_is_cut_short_waits_and_a_wrong_byte_does_not() {
        assert_eq!(super::whole_characters(&"a€".as_bytes()[..3]), 1);
        assert_eq!(super::whole_characters("a€".as_bytes()), 4);
        assert_eq!(super::whole_characters(b"a\xff"), 2);
    }
}
