//! The supervisor's end of the step's pipes, the log and the journal.

use super::protocol::{JournalEntry, OVER_BUDGET};
use crate::base::mask::Masker;
use muster_common::job::log::{self, LogStream};
use rustix::io::Errno;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

/// How long to wait before trying a full disk again.
pub(super) const DISK_RETRY: Duration = Duration::from_millis(200);

const DEFAULT_PIPE: usize = 64 * 1024;

/// A file that is only appended to, and that loses nothing when the disk is full.
pub(super) struct Appender {
    file: File,
    unwritten: Vec<u8>,
}

impl Appender {
    pub(super) fn new(file: File) -> Self {
        Self { file, unwritten: Vec::new() }
    }

    pub(super) fn add_output(&mut self, stream: LogStream, data: &[u8]) {
        log::append(&mut self.unwritten, stream, data);
    }

    pub(super) fn add_entry(&mut self, entry: &JournalEntry) -> io::Result<()> {
        serde_json::to_writer(&mut self.unwritten, entry)?;
        self.unwritten.push(b'\n');
        Ok(())
    }

    pub(super) fn is_behind(&self) -> bool {
        !self.unwritten.is_empty()
    }

    /// Writes as much as the disk takes. Returns whether that was anything.
    pub(super) fn write_some(&mut self) -> bool {
        let before = self.unwritten.len();
        while self.is_behind()
            && let Ok(written @ 1..) = self.file.write(&self.unwritten)
        {
            self.unwritten.drain(..written);
        }
        self.unwritten.len() < before
    }

    /// Waits for room if need be, and returns once everything is on disk.
    pub(super) fn commit(&mut self) -> io::Result<()> {
        self.write_some();
        while self.is_behind() {
            std::thread::sleep(DISK_RETRY);
            self.write_some();
        }
        self.file.sync_data()
    }
}

/// Something that the log is read from: one of the step's pipes, or the egress proxy's socket.
pub(super) struct Source {
    pub descriptor: OwnedFd,
    stream: LogStream,
    masker: Masker,
}

pub(super) enum Reading {
    Output,
    Note,
    /// The proxy's reason.
    OverBudget(String),
    Nothing,
    End,
}

impl Source {
    pub(super) fn new(descriptor: OwnedFd, stream: LogStream, masker: Masker) -> Self {
        let _ = rustix::io::ioctl_fionbio(&descriptor, true);
        Self { descriptor, stream, masker }
    }

    /// `keep` gets what is safe to pass on.
    pub(super) fn read(&mut self, buffer: &mut [u8], mut keep: impl FnMut(LogStream, &[u8])) -> Reading {
        let is_proxy = self.stream == LogStream::Note;
        match rustix::io::read(&self.descriptor, &mut *buffer) {
            Ok(length @ 1..) if is_proxy && buffer[0] == OVER_BUDGET => {
                Reading::OverBudget(String::from_utf8_lossy(&buffer[1..length]).into_owned())
            }
            Ok(length @ 1..) => {
                if length == DEFAULT_PIPE {
                    widen(&self.descriptor);
                }
                keep(self.stream, &self.masker.feed(&buffer[..length]));
                if is_proxy { Reading::Note } else { Reading::Output }
            }
            Err(Errno::AGAIN | Errno::INTR) => Reading::Nothing,
            Ok(0) | Err(_) => {
                if is_proxy {
                    keep(self.stream, b"the egress proxy has died, so this step has no network from here on");
                }
                self.flush(keep);
                Reading::End
            }
        }
    }

    pub(super) fn flush(&mut self, mut keep: impl FnMut(LogStream, &[u8])) {
        keep(self.stream, &self.masker.flush());
    }
}

/// Only for a pipe that has been full, since all of a user's pipes share one allowance.
#[cfg(target_os = "linux")]
fn widen(pipe: &OwnedFd) {
    let _ = rustix::pipe::fcntl_setpipe_size(pipe, log::MAX_FRAME);
}

#[cfg(not(target_os = "linux"))]
fn widen(_: &OwnedFd) {}

/// What the step has yet to be given on its standard input.
pub(super) struct Input {
    pub pipe: OwnedFd,
    pub rest: Vec<u8>,
    /// Whether more may be added.
    pub stays_open: bool,
}

impl Input {
    pub(super) fn new(pipe: OwnedFd, text: &str) -> Self {
        let _ = rustix::io::ioctl_fionbio(&pipe, true);
        Self { pipe, rest: text.into(), stays_open: false }
    }

    /// Writes as much as the pipe takes. Returns whether it is time to close it.
    pub(super) fn write_some(&mut self) -> bool {
        match rustix::io::write(&self.pipe, &self.rest) {
            Ok(written) => drop(self.rest.drain(..written)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => return true,
        }
        self.rest.is_empty() && !self.stays_open
    }
}
