//! When an attempt's tree may be entered, who is in it, and who has been.

use crate::base::sandbox_dir::SandboxDir;
use crate::sandbox::helper_job::SiblingSandbox;
use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use muster_common::base::files::StateFile;
use muster_common::base::ids::{AttemptId, Name};
use muster_common::job::receipt::ShellUse;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use tokio::sync::watch;

const BOOK: &str = "shells.json";
/// Each shell's helper holds a shared lock on this, so even a later daemon can tell when all have gone.
const LOCK: &str = "shells.lock";
/// Longer than a helper takes to give up on a process.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(30);

/// The shell sessions of each attempt on this node.
#[derive(Default)]
pub(crate) struct ShellRegistry(Mutex<BTreeMap<AttemptId, Weak<ShellSessions>>>);

impl ShellRegistry {
    /// A shell waits until the attempt opens its tree to shells, or ends. `folder` is the attempt's own.
    pub(crate) fn add(
        &self,
        attempt: &AttemptId,
        submitter: &Name,
        folder: &Path,
        sandbox: &SandboxDir,
    ) -> Arc<ShellSessions> {
        let sessions = Arc::new(ShellSessions {
            submitter: submitter.clone(),
            folder: folder.to_owned(),
            sandbox: sandbox.clone(),
            state: watch::Sender::new(State::NotReady),
            writing: Mutex::default(),
        });
        let mut shell_registry = self.0.lock();
        shell_registry.retain(|_, sessions| sessions.strong_count() > 0);
        shell_registry.insert(attempt.clone(), Arc::downgrade(&sessions));
        sessions
    }

    pub(super) fn of(&self, attempt: &AttemptId) -> Option<Arc<ShellSessions>> {
        self.0.lock().get(attempt)?.upgrade()
    }
}

#[derive(Clone, PartialEq)]
enum State {
    NotReady,
    Open(Arc<SiblingSandbox>),
    /// With words that follow "because".
    Closed(String),
}

pub(crate) struct ShellSessions {
    pub(super) submitter: Name,
    folder: PathBuf,
    pub(super) sandbox: SandboxDir,
    state: watch::Sender<State>,
    writing: Mutex<()>,
}

/// This is a stored format: add fields, with defaults.
#[derive(Default, Serialize, Deserialize)]
struct Book {
    shells: Vec<ShellUse>,
    /// How many of them the job's log tells of.
    noted: usize,
}

impl StateFile for Book {
    const FORMAT: u32 = 1;
}

impl ShellSessions {
    pub(crate) fn open(&self, sibling: SiblingSandbox) {
        self.state.send_replace(State::Open(sibling.into()));
    }

    /// Ends every shell, and returns once their processes are gone. `why` follows "because".
    pub(crate) async fn close(&self, why: String) {
        self.state.send_replace(State::Closed(why));
        let Ok(lock) = File::open(self.folder.join(LOCK)) else { return };
        let began = Instant::now();
        while lock.try_lock().is_err() && began.elapsed() < CLOSING_TIMEOUT {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        // For a shell that ended with an earlier daemon.
        self.hand_back().await;
    }

    /// Every shell that there has been.
    pub(crate) fn shells(&self) -> Result<Vec<ShellUse>> {
        Ok(self.book()?.shells)
    }

    /// The shells that this has not returned before.
    pub(crate) async fn take_unnoted(self: &Arc<Self>) -> Result<Vec<ShellUse>> {
        if !self.folder.join(BOOK).exists() {
            return Ok(Vec::new());
        }
        self.amend(|book| {
            let noted = std::mem::replace(&mut book.noted, book.shells.len());
            book.shells.iter().skip(noted).cloned().collect()
        })
        .await
    }

    pub(super) async fn enter(self: Arc<Self>) -> Result<SessionGuard> {
        self.state.subscribe().wait_for(|state| *state != State::NotReady).await?;
        let lock = File::create(self.folder.join(LOCK)).and_then(|lock| {
            lock.try_lock_shared()?;
            Ok(lock)
        });
        // Read only now: a `close` that this does not see will wait for the lock.
        let sibling = match self.state.borrow().clone() {
            State::Open(sibling) => sibling,
            State::Closed(why) => bail!("no shell can be opened, because {why}"),
            State::NotReady => bail!("the job has no worktree yet"),
        };
        Ok(SessionGuard { sibling, lock: lock.context("cannot lock the job's folder")?, sessions: self })
    }

    fn book(&self) -> Result<Book> {
        Ok(Book::load(&self.folder.join(BOOK))?.unwrap_or_default())
    }

    async fn amend<T: Send + 'static>(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Book) -> T + Send + 'static,
    ) -> Result<T> {
        let sessions = self.clone();
        crate::base::blocking(move || {
            let _alone = sessions.writing.lock();
            let mut book = sessions.book()?;
            let answer = change(&mut book);
            book.save(&sessions.folder.join(BOOK)).map(|()| answer)
        })
        .await
    }

    async fn hand_back(&self) {
        if let Err(error) = self.sandbox.hand_back().await {
            tracing::warn!("cannot give a shell's files to the job's user: {error:#}");
        }
    }
}

/// While this lives, the attempt's work is not collected.
pub(super) struct SessionGuard {
    sessions: Arc<ShellSessions>,
    lock: File,
    pub sibling: Arc<SiblingSandbox>,
}

impl SessionGuard {
    pub(super) fn sandbox(&self) -> &SandboxDir {
        &self.sessions.sandbox
    }

    /// It leads to the supervisor of the step that is running.
    pub(super) fn spool(&self) -> crate::supervisor::Spool {
        crate::supervisor::Spool::in_folder(&self.sessions.folder)
    }

    pub(super) fn lock(&self) -> BorrowedFd<'_> {
        self.lock.as_fd()
    }

    /// Returns once it is on disk.
    pub(super) async fn record(&self, person: &Name, confined: bool, port: Option<u16>) -> Result<()> {
        // A browser makes many connections to one port.
        if port.is_some()
            && self.sessions.shells()?.iter().any(|earlier| (&earlier.by, earlier.port) == (person, port))
        {
            return Ok(());
        }
        let shell = ShellUse { by: person.clone(), opened_at: Timestamp::now(), confined, port };
        self.sessions.amend(|book| book.shells.push(shell)).await
    }

    /// Waits until the attempt ends its shells, and returns the reason.
    pub(super) async fn closing(&self) -> String {
        let mut states = self.sessions.state.subscribe();
        loop {
            if let State::Closed(why) = &*states.borrow_and_update() {
                return why.clone();
            }
            // The sender lives as long as `ShellSessions`.
            let _ = states.changed().await;
        }
    }

    pub(super) async fn leave(self) {
        self.sessions.hand_back().await;
    }
}
