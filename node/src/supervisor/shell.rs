//! The helper process that starts one shell, and sees that nothing of it is left. It has one thread.
//!
//! In a sandbox, the supervisor takes this part.
//!
//! The daemon sends it a [`ShellPlan`] with the lock of the attempt's sessions, and gets the shell's streams and then an [`Outcome`].
//! When the daemon hangs up, or dies, the shell is ended.

use super::terminal::{self, Size};
use crate::base::{confine, ipc};
use crate::supervisor::{MemoryWatch, OUT_OF_MEMORY, ProcessTree};
use anyhow::{Context, Result};
use muster_common::base::text::quoted;
use muster_common::describe;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{self, Signal};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

/// Enough for an editor or git to put its files in order. The job's result waits for this.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub(crate) struct ShellPlan {
    /// Empty for the user's shell.
    pub command: Vec<String>,
    pub tree: PathBuf,
    pub env: BTreeMap<String, String>,
    pub terminal: Option<Size>,
    /// With a policy, `env` is the whole environment.
    pub policy: Option<confine::Policy>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Outcome {
    Exited(i32),
    CannotRun(i32, String),
    HungUp,
}

/// The helper's first message. With it come a terminal, or pipes for input, output and errors.
pub(crate) type Greeting = Result<(), String>;

pub(crate) fn serve() -> Result<()> {
    let daemon = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (plan, _lock): (ShellPlan, _) = ipc::receive(&daemon)?.context("the daemon sent no plan")?;
    process::setsid()?;
    keep(&plan, &daemon, None)
}

pub(crate) fn keep(plan: &ShellPlan, daemon: &UnixStream, memory: Option<MemoryWatch>) -> Result<()> {
    let (command, streams, deaths) = match prepare(plan) {
        Ok(prepared) => prepared,
        Err(error) => return ipc::send(daemon, &Greeting::Err(describe(&error)), &[]),
    };
    ipc::send(daemon, &Greeting::Ok(()), &streams.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
    // The command sees the end of its input only if the daemon alone has the other end.
    drop(streams);
    let outcome = match spawn(command, plan) {
        Ok(mut processes) => {
            let outcome = watch(&mut processes, daemon, &deaths, memory);
            end(processes);
            outcome
        }
        Err(outcome) => outcome,
    };
    ipc::send(daemon, &outcome, &[])
}

/// Returns the command, the daemon's ends of its streams, and a socket that is readable once a child has died.
fn prepare(plan: &ShellPlan) -> Result<(Command, Vec<OwnedFd>, UnixStream)> {
    confine::become_supervisor()?;
    let (deaths, alarm) = UnixStream::pair()?;
    signal_hook::low_level::pipe::register(signal_hook::consts::SIGCHLD, alarm)?;
    // A job on a plain host can put a link where its tree was.
    let flags = rustix::fs::OFlags::DIRECTORY | rustix::fs::OFlags::NOFOLLOW;
    rustix::fs::open(&plan.tree, flags, rustix::fs::Mode::empty())
        .and_then(process::fchdir)
        .context("cannot enter the worktree")?;

    let ruleset = plan.policy.as_ref().map(confine::Ruleset::new).transpose()?;
    let shell = || {
        if ruleset.is_some() && Path::new("/bin/bash").is_file() {
            "/bin/bash".to_owned()
        } else {
            user_shell()
        }
    };
    let mut command = Command::new(plan.command.first().cloned().unwrap_or_else(shell));
    if ruleset.is_some() {
        command.env_clear();
    }
    command.args(plan.command.iter().skip(1)).envs(&plan.env).env("PWD", &plan.tree);
    let streams = if let Some(size) = plan.terminal {
        let (ours, theirs) = terminal::open(size).context("cannot make a terminal")?;
        command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
        vec![ours]
    } else {
        let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
        command.stdin(input.0).stdout(output.1).stderr(errors.1);
        vec![input.1.into(), output.0.into(), errors.0.into()]
    };
    let has_terminal = plan.terminal.is_some();
    let detach = move || {
        confine::reset_signals();
        process::setsid()?;
        if has_terminal {
            process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        ruleset.as_ref().map_or(Ok(()), |ruleset| {
            confine::prepare_step();
            ruleset.enforce()
        })
    };
    // SAFETY: the closure only makes system calls, and the helper has one thread.
    unsafe { command.pre_exec(detach) };
    Ok((command, streams, deaths))
}

/// Takes the command, since that holds the shell's ends of its streams open.
fn spawn(mut command: Command, plan: &ShellPlan) -> Result<ProcessTree, Outcome> {
    command.spawn().map(|child| ProcessTree::led_by(&child)).map_err(|error| {
        let name = quoted(&command.get_program().to_string_lossy());
        match error.kind() {
            io::ErrorKind::NotFound if plan.policy.is_some() => {
                Outcome::CannotRun(127, format!("{name}: command not found in the job's sandbox"))
            }
            io::ErrorKind::NotFound => Outcome::CannotRun(
                127,
                format!("{name}: command not found on the host; `muster doctor` shows the node's PATH"),
            ),
            _ => Outcome::CannotRun(126, format!("{name} cannot be run: {error}")),
        }
    })
}

fn watch(
    processes: &mut ProcessTree,
    daemon: &UnixStream,
    mut deaths: &UnixStream,
    mut memory: Option<MemoryWatch>,
) -> Outcome {
    loop {
        processes.reap();
        if let Some(status) = processes.status {
            let killed = || 128 + status.terminating_signal().unwrap_or_default();
            return Outcome::Exited(status.exit_status().unwrap_or_else(killed));
        }
        let mut watched = [PollFd::new(daemon, PollFlags::IN), PollFd::new(&deaths, PollFlags::IN)];
        if memory.as_mut().is_some_and(MemoryWatch::is_over_limit) {
            processes.kill_all();
            return Outcome::CannotRun(137, format!("the shell {OUT_OF_MEMORY}"));
        }
        let until_next_look = memory
            .as_ref()
            .and_then(|memory| memory.next_look.saturating_duration_since(Instant::now()).try_into().ok());
        let _ = poll(&mut watched, until_next_look.as_ref());
        let [has_hung_up, has_death] = watched.map(|one| !one.revents().is_empty());
        if has_hung_up {
            return Outcome::HungUp;
        } else if has_death {
            let _ = deaths.read(&mut [0; 64]);
        }
    }
}

fn end(mut processes: ProcessTree) {
    // An interactive shell ignores TERM, and what `nohup` started ignores HUP.
    [Signal::HUP, Signal::TERM, Signal::CONT].into_iter().for_each(|signal| processes.signal(signal));
    let began = Instant::now();
    while !processes.is_extinct && began.elapsed() < GRACE {
        std::thread::sleep(Duration::from_millis(5));
        processes.reap();
    }
    processes.kill_all();
}

/// A service account's own shell only turns people away.
fn user_shell() -> String {
    let is_usable = |shell: &String| {
        Path::new(shell).is_file() && !["/nologin", "/false"].iter().any(|name| shell.ends_with(name))
    };
    let mut named = std::env::var("SHELL").ok().into_iter().chain(account().map(|(_, shell)| shell));
    named.find(is_usable).unwrap_or_else(|| "/bin/sh".to_owned())
}

pub(crate) fn user_name() -> String {
    account().map_or_else(|| format!("user {}", process::geteuid().as_raw()), |(name, _)| name)
}

/// The name and the shell of this process's user.
fn account() -> Option<(String, String)> {
    let (mut entry, mut strings) = (std::mem::MaybeUninit::uninit(), vec![0; 16 * 1024]);
    let (uid, mut found) = (process::geteuid().as_raw(), std::ptr::null_mut());
    // SAFETY: the buffers outlive their use. `found` stays null, or points at an entry whose strings are in them.
    unsafe {
        libc::getpwuid_r(uid, entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found);
        let entry = found.as_ref()?;
        let text = |field: *const libc::c_char| {
            (!field.is_null()).then(|| CStr::from_ptr(field).to_string_lossy().into_owned())
        };
        text(entry.pw_name).zip(text(entry.pw_shell))
    }
}
