//! What the daemon and a supervisor say to each other. A newer daemon must go on understanding older supervisors.
//!
//! On every connection the supervisor first sends a [`Greeting`]. On the first one, the daemon then sends
//! [`Request`]s, the last of them a [`Start`]. From then on each byte from the supervisor means that the log has
//! grown, the end of the stream means that the step is over, and the daemon may send [`Control`] messages.
//! Each message is a frame of [`crate::base::ipc`].

use super::watch::{AgentState, Watch};
use crate::base::confine::Policy;
use crate::base::mask::Patterns;
use crate::supervisor::canary::Targets;
use anyhow::{Context, Result};
use jiff::Timestamp;
use muster_common::base::ids::CommitId;
use muster_common::fleet::lease::Lease;
use muster_common::job::report::Exit;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::time::Duration;

pub(super) const VERSION: u32 = 2;
/// A packet from the proxy that starts with this is not a note, but the reason to stop the step as over budget.
pub(crate) const OVER_BUDGET: u8 = 0;

#[derive(Serialize, Deserialize)]
pub(super) struct Greeting {
    pub version: u32,
    /// Why the sandbox could not be set up. The supervisor exits after saying so.
    pub failure: Option<String>,
    /// As seen from inside the sandbox, or why Landlock cannot be had there.
    pub landlock_abi: Result<u32, String>,
}

/// What the daemon tells the supervisor of a running step. A supervisor skips a message that it does not know.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Control {
    Say(super::Said),
    Stop(Stop),
    /// Freeze the step and its clocks, until `Resume` or a stop.
    Pause,
    Resume,
    /// The hub has renewed the step's lease, which was asked for at this time.
    Renew(muster_common::fleet::lease::Uptime),
}

impl Control {
    /// A step outlives an upgrade of the daemon, so its supervisor may still be of version 1, which reads single bytes.
    pub(super) fn encode(self, version: u32) -> Result<Vec<u8>> {
        Ok(match (version, &self) {
            (1, Self::Say(_)) => Vec::new(),
            (1, Self::Stop(Stop::Cancelled)) => b"S".into(),
            (1, Self::Stop(Stop::OverBudget)) => b"H".into(),
            (1, Self::Stop(Stop::Moved)) => b"M".into(),
            (1, Self::Stop(Stop::AtOnce)) => b"KS".into(),
            (1, Self::Pause) => b"P".into(),
            (1, Self::Resume) => b"G".into(),
            (1, Self::Renew(asked_at)) => [&b"R"[..], &asked_at.milliseconds.to_be_bytes()].concat(),
            _ => crate::base::ipc::frame(&self)?,
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Stop {
    Cancelled,
    OverBudget,
    Moved,
    /// It does harm for as long as it runs.
    AtOnce,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Try the canary's probes under this policy. The answer is a `Result<Probes, String>`.
    Probe(Policy, Targets),
    /// The answer is a `Result<(), String>`, with the [`super::Listeners`].
    Listen { at_proxy_address: bool },
    /// Comes with the [`Handles`].
    Start(Box<Start>),
    /// Keep a person's shell instead, as `supervisor::shell` describes.
    Shell(Box<crate::supervisor::shell::ShellPlan>),
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Start {
    pub mark: RunPosition,
    pub tree: PathBuf,
    pub env: BTreeMap<String, String>,
    /// Variables that it must not inherit.
    pub unset: Vec<String>,
    pub command: Vec<String>,
    pub timeout: Option<Timeout>,
    pub grace: Duration,
    /// With a policy, `env` is the whole environment. Without one it adds to the supervisor's own.
    pub policy: Option<Policy>,
    pub masks: Patterns,
    pub stdin: Option<String>,
    /// How long the step may print nothing.
    pub stall: Option<Duration>,
    /// Of the whole log, with what earlier runs wrote.
    pub max_log_size: Option<u64>,
    pub agent: Option<Watch>,
    pub lease: Option<Lease>,
    /// Whether to pause when the daemon goes, since nothing then watches for the machine's owner.
    pub pauses_unwatched: bool,
    /// Set for a service: the command that says when it is ready, which may be empty. Its `timeout` ends then.
    pub ready: Option<Vec<String>>,
}

/// Which run of the job this is. The supervisor only copies it to the journal.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct RunPosition {
    pub step: usize,
    pub round: u32,
    pub checked_commit: Option<CommitId>,
    /// Whether it is a setup step that runs on that commit, with only the rights of a check.
    #[serde(default)]
    pub is_on_result: bool,
    /// Whether its agent is told that its question got no answer.
    #[serde(default)]
    pub is_unanswered: bool,
    /// Where its output begins.
    pub log_offset: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Timeout {
    /// What earlier steps have left of `total`.
    pub left: Duration,
    pub total: Duration,
}

/// Handed over open, so that none of them has a path inside the sandbox.
pub(crate) struct Handles {
    /// Where a later daemon re-attaches.
    pub listener: UnixListener,
    pub log: File,
    pub journal: File,
    /// In a sandbox: where others ask for a socket in its network.
    pub sockets: Option<UnixListener>,
    pub proxy: Option<ProxyEnds>,
}

/// The supervisor's ends of its two connections to the egress proxy.
pub(crate) struct ProxyEnds {
    /// Each packet from the proxy is a note for the log. The proxy exits when this closes.
    pub notes: OwnedFd,
    /// For [`ConnectCall`]s.
    pub calls: OwnedFd,
}

/// What a supervisor tells the proxy when a program of its step connects to an address outside the sandbox.
#[derive(Serialize, Deserialize)]
pub(crate) enum ConnectCall {
    /// The answer is a `bool`.
    MayConnect(std::net::SocketAddr),
    /// It comes with the other end of the program's connection.
    Connected(std::net::SocketAddr),
}

impl Handles {
    pub(super) fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let always = [self.listener.as_fd(), self.log.as_fd(), self.journal.as_fd()];
        let of_proxy = self.proxy.iter().flat_map(|proxy| [proxy.notes.as_fd(), proxy.calls.as_fd()]);
        always.into_iter().chain(self.sockets.as_ref().map(AsFd::as_fd)).chain(of_proxy).collect()
    }

    pub(super) fn from_descriptors(descriptors: Vec<OwnedFd>) -> Result<Self> {
        let mut descriptors = descriptors.into_iter();
        let mut next = || {
            descriptors.next().context("the log and journal did not arrive; SELinux may have held them back")
        };
        Ok(Self {
            listener: next()?.into(),
            log: next()?.into(),
            journal: next()?.into(),
            sockets: next().ok().map(Into::into),
            proxy: next().ok().zip(next().ok()).map(|(notes, calls)| ProxyEnds { notes, calls }),
        })
    }
}

/// One line of a step's journal.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum JournalEntry {
    /// On disk before the step starts, so that no daemon starts it again.
    Started {
        mark: RunPosition,
        at: Timestamp,
    },
    /// Replaces the one before.
    Agent(Box<AgentState>),
    /// Likewise.
    Pauses(super::pause::Pauses),
    /// Of a service.
    Ready,
    Ended {
        exit: Exit,
        at: Timestamp,
    },
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ipc::{frame, take_frames};
    use muster_common::fleet::lease::Uptime;

    #[test]
    fn messages_survive_any_split_and_an_unknown_one_is_skipped() {
        let sent = [Control::Pause, Control::Renew(Uptime { milliseconds: 7 }), Control::Stop(Stop::Moved)];
        let mut bytes = frame(&"FromANewerDaemon").unwrap();
        bytes.extend(sent.iter().flat_map(|message| message.clone().encode(VERSION).unwrap()));
        for size in 1..=bytes.len() {
            let (mut buffer, mut read) = (Vec::new(), Vec::<Control>::new());
            for piece in bytes.chunks(size) {
                buffer.extend(piece);
                read.extend(take_frames::<Control>(&mut buffer));
            }
            assert_eq!((&read[..], &buffer[..]), (&sent[..], &[][..]));
        }
    }
}
