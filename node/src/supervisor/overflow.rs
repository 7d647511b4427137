//! Holds a log to its limit. The step runs on past it, and the end of what it prints is kept too.

use super::output::Appender;
use bytesize::ByteSize;
use muster_common::job::log::{self, LogStream};
use std::collections::VecDeque;

const MAX_TAIL: usize = 64 * 1024;

pub(super) struct Overflow {
    limit: u64,
    /// How long the log is, or would be with all that was left out.
    length: u64,
    tail: VecDeque<(LogStream, u8)>,
    /// How much output has come past the limit.
    excess: u64,
}

impl Overflow {
    pub(super) fn new(limit: Option<u64>, length: u64) -> Self {
        Self { limit: limit.unwrap_or(u64::MAX), length, tail: VecDeque::new(), excess: 0 }
    }

    pub(super) fn add(&mut self, log: &mut Appender, stream: LogStream, data: &[u8]) {
        // The proxy's notes are few, and say why a step fails.
        if data.is_empty() || stream == LogStream::Note {
            return log.add_output(stream, data);
        }
        self.length += (log::HEADER + data.len()) as u64;
        if self.length <= self.limit {
            return log.add_output(stream, data);
        } else if self.excess == 0 {
            let note = format!(
                "the log has reached the hub's `max_log_size` of {}; the job goes on, and only the last {} that each step prints is kept",
                ByteSize(self.limit),
                ByteSize(MAX_TAIL as u64)
            );
            log.add_output(LogStream::Note, note.as_bytes());
        }
        self.excess += data.len() as u64;
        self.tail.extend(data[data.len().saturating_sub(MAX_TAIL)..].iter().map(|byte| (stream, *byte)));
        self.tail.drain(..self.tail.len().saturating_sub(MAX_TAIL));
    }

    pub(super) fn finish(mut self, log: &mut Appender) {
        if let left_out @ 1.. = self.excess - self.tail.len() as u64 {
            log.add_output(
                LogStream::Note,
                format!("{left_out} bytes of output are left out here").as_bytes(),
            );
        }
        for run in self.tail.make_contiguous().chunk_by(|one, next| one.0 == next.0) {
            log.add_output(run[0].0, &run.iter().map(|(_, byte)| *byte).collect::<Vec<_>>());
        }
    }
}
