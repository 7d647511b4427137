//! The folder that holds one job's log and control socket, and a journal for each run of a step. It is never mounted in a sandbox.

use super::protocol::{Handles, JournalEntry, RunPosition};
use super::watch::AgentState;
use anyhow::{Context, Result};
use jiff::Timestamp;
use muster_common::base::files;
use muster_common::job::log::{self, LogStream};
use muster_common::job::report::Exit;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

const CONTROL: &str = "control";
const SOCKETS: &str = "sockets";

#[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Spool {
    folder: PathBuf,
}

/// Of a run that has started.
#[derive(Default)]
pub(crate) struct Journal {
    pub mark: RunPosition,
    pub started_at: Timestamp,
    pub agent: AgentState,
    pub pauses: super::pause::Pauses,
    /// Of a service.
    pub was_ready: bool,
    /// `None` while the supervisor runs the step, or if it died doing so.
    pub end: Option<(Exit, Timestamp)>,
}

fn journal(run: usize) -> String {
    format!("journal-{run}")
}

impl Spool {
    pub(crate) fn in_folder(folder: &Path) -> Self {
        Self { folder: folder.to_owned() }
    }

    fn append_to(&self, name: &str) -> io::Result<File> {
        File::options().create(true).append(true).open(self.folder.join(name))
    }

    /// The files are there for good only once the folder has been synced.
    pub(crate) fn handles(&self, run: usize, is_confined: bool) -> Result<Handles> {
        let _ = fs::remove_file(self.folder.join(SOCKETS));
        let sockets = is_confined.then(|| bind_socket(&self.folder, SOCKETS)).transpose()?;
        let _ = fs::remove_file(self.folder.join(CONTROL));
        let listener = bind_socket(&self.folder, CONTROL)?;
        Ok(Handles {
            listener,
            log: self.append_to("log")?,
            journal: self.append_to(&journal(run))?,
            sockets,
            proxy: None,
        })
    }

    pub(super) fn connect(&self) -> io::Result<UnixStream> {
        with_short_path(&self.folder, CONTROL, UnixStream::connect)
    }

    pub(super) fn connect_for_sockets(&self) -> io::Result<UnixStream> {
        with_short_path(&self.folder, SOCKETS, UnixStream::connect)
    }

    /// `None` if that run has not started.
    pub(crate) fn journal(&self, run: usize) -> Result<Option<Journal>> {
        let bytes = files::read_if_present(&self.folder.join(journal(run)))?.unwrap_or_default();
        let entry = |line| serde_json::from_slice::<JournalEntry>(line).ok();
        let mut lines = bytes.split(|byte| *byte == b'\n');
        let mut journal = Journal::default();
        if let Some(JournalEntry::Started { mark, at }) = lines.next().and_then(entry) {
            (journal.mark, journal.started_at) = (mark, at);
        }
        if let Some(JournalEntry::Pauses(pauses)) =
            lines.clone().rfind(|line| line.starts_with(b"{\"pauses\"")).and_then(entry)
        {
            journal.pauses = pauses;
        }
        for entry in lines.rev().filter_map(entry) {
            match entry {
                JournalEntry::Ended { exit, at } => journal.end = Some((exit, at)),
                JournalEntry::Agent(state) => return Ok(Some(Journal { agent: *state, ..journal })),
                JournalEntry::Ready => journal.was_ready = true,
                JournalEntry::Started { .. } | JournalEntry::Pauses(_) => {}
            }
        }
        Ok((!bytes.is_empty()).then_some(journal))
    }

    pub(crate) fn started_runs(&self) -> usize {
        (0..).take_while(|run| self.has_started(*run)).count()
    }

    pub(crate) fn has_started(&self, run: usize) -> bool {
        self.folder.join(journal(run)).metadata().is_ok_and(|file| file.len() > 0)
    }

    pub(crate) fn log_length(&self) -> u64 {
        self.folder.join("log").metadata().map_or(0, |file| file.len())
    }

    /// Ends a step on behalf of a supervisor that died.
    pub(crate) fn close(&self, run: usize, exit: Exit) -> Result<()> {
        self.mend_log()?;
        let mut journal = self.append_to(&journal(run))?;
        // The supervisor may have left half a line.
        writeln!(
            journal,
            "\n{}",
            serde_json::to_string(&JournalEntry::Ended { exit, at: Timestamp::now() })?
        )?;
        Ok(journal.sync_data()?)
    }

    /// Gives `read` the log from `offset` on, in runs of whole frames. Returns where the last one ends.
    pub(crate) fn scan(&self, mut offset: u64, mut read: impl FnMut(&[u8])) -> io::Result<u64> {
        loop {
            let frames = self.read_frames(offset)?;
            if frames.is_empty() {
                return Ok(offset);
            }
            read(&frames);
            offset += frames.len() as u64;
        }
    }

    /// The last `length` bytes of those streams, as text, of the run whose output begins at `offset`.
    pub(crate) fn tail(&self, offset: u64, wanted: &[LogStream], length: usize) -> io::Result<String> {
        let (mut tail, mut is_over) = (Vec::new(), false);
        self.scan(offset, |frames| {
            for (stream, data) in log::decode(frames) {
                is_over |= stream == LogStream::Step;
                if !is_over && wanted.contains(&stream) {
                    tail.extend(data);
                }
            }
            tail.drain(..tail.len().saturating_sub(length));
        })?;
        Ok(String::from_utf8_lossy(&tail).into_owned())
    }

    /// Adds a line of Muster's own to the log. Only while no supervisor is writing to it.
    pub(crate) fn write(&self, stream: LogStream, line: &str) -> Result<()> {
        let mut log = self.append_to("log")?;
        let length = log.metadata()?.len();
        // Half a frame would hide everything after it.
        Ok(log.write_all(&log::encode(stream, line.as_bytes())).inspect_err(|_| _ = log.set_len(length))?)
    }

    /// The whole frames at `offset`, as many as one call to the hub carries.
    pub(crate) fn read_frames(&self, offset: u64) -> io::Result<Vec<u8>> {
        let file = match File::open(self.folder.join("log")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            opened => opened?,
        };
        let available = file.metadata()?.len().saturating_sub(offset);
        let mut frames = vec![0; available.min(log::MAX_CHUNK as u64) as usize];
        file.read_exact_at(&mut frames, offset)?;
        frames.truncate(log::whole_length(&frames));
        Ok(frames)
    }

    /// Drops the half-written frame that a killed supervisor may have left.
    fn mend_log(&self) -> io::Result<()> {
        self.append_to("log")?.set_len(self.scan(0, |_| ())?)
    }
}

pub(crate) fn bind_socket(folder: &Path, name: &str) -> Result<UnixListener> {
    with_short_path(folder, name, UnixListener::bind)
        .with_context(|| format!("cannot make a socket in {}", folder.display()))
}

/// A socket's path may have only about 100 bytes. Going through a descriptor, or else a link, makes any path that short.
fn with_short_path<T>(
    folder: &Path,
    name: &str,
    act: impl FnOnce(PathBuf) -> io::Result<T>,
) -> io::Result<T> {
    if !cfg!(target_os = "linux") {
        let private = tempfile::tempdir_in("/tmp")?;
        let link = private.path().join("link");
        std::os::unix::fs::symlink(folder, &link)?;
        return act(link.join(name));
    }
    let folder = File::open(folder)?;
    act(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into())
}
