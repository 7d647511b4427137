//! Starting a step, and finding, signalling and reaping every process that it led to.

use super::protocol::Start;
use crate::base::confine::{self, Ruleset};
use muster_common::base::text::quoted;
use muster_common::job::report::{Ending, Exit};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitOptions, WaitStatus};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// What a step's process fails with if it could not be confined. No `exec` gives this.
const NOT_CONFINED: Errno = Errno::NOTRECOVERABLE;
/// After this long, what has survived KILL is stuck in the kernel or is not ours to kill.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// A process that is not ours to stop may start others for ever.
const FREEZE_ROUNDS: usize = 10;

/// All the processes of one step, or of one shell.
pub(crate) struct ProcessTree {
    main: Pid,
    pub status: Option<WaitStatus>,
    pub is_extinct: bool,
    /// Only if the step has input.
    pub stdin: Option<OwnedFd>,
    /// A service's `ready` command while it runs, and then how it ended.
    side: Option<Pid>,
    pub(super) side_status: Option<WaitStatus>,
}

impl ProcessTree {
    /// Returns the process tree with its standard output and error, or how the job ends because it could not start.
    pub(super) fn spawn(start: &Start) -> Result<(Self, Vec<OwnedFd>), Exit> {
        let stdin = if start.stdin.is_some() { Stdio::piped() } else { Stdio::null() };
        let mut child = spawn_confined(start, &start.command, [stdin, Stdio::piped(), Stdio::piped()])?;
        let pipes =
            child.stdout.take().map(OwnedFd::from).into_iter().chain(child.stderr.take().map(OwnedFd::from));
        let stdin = child.stdin.take().map(OwnedFd::from);
        Ok((Self { stdin, ..Self::led_by(&child) }, pipes.collect()))
    }

    /// Whether any process is left after the main one. On a Mac, only the process group shows that.
    pub(super) fn has_more(&self) -> bool {
        !self.is_extinct || !cfg!(target_os = "linux") && process::test_kill_process_group(self.main).is_ok()
    }

    pub(super) fn spawn_side(&mut self, start: &Start, command: &[String]) -> Result<(), Exit> {
        self.is_extinct = false;
        self.side = Some(Pid::from_child(&spawn_confined(start, command, [(); 3].map(|()| Stdio::null()))?));
        Ok(())
    }

    /// Returns whether there was one.
    pub(super) fn kill_side(&self) -> bool {
        self.side.inspect(|side| _ = process::kill_process_group(*side, Signal::KILL)).is_some()
    }

    /// `main` must lead a process group, and be this process's only child.
    pub(crate) fn led_by(main: &Child) -> Self {
        Self {
            main: Pid::from_child(main),
            status: None,
            is_extinct: false,
            stdin: None,
            side: None,
            side_status: None,
        }
    }

    /// Reaps whatever has exited, orphans too.
    pub(crate) fn reap(&mut self) {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.main => self.status = Some(status),
                Ok(Some((pid, status))) if Some(pid) == self.side => {
                    (self.side, self.side_status) = (None, Some(status))
                }
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Ok(None) => return,
                Err(_) => return self.is_extinct = true,
            }
        }
    }

    /// Asks the main process alone to end. It must not have been reaped.
    pub(super) fn terminate_main(&self) {
        let _ = process::kill_process(self.main, Signal::TERM);
        self.signal(Signal::CONT);
    }

    pub(crate) fn signal(&self, signal: Signal) {
        if process::getpid().is_init() {
            // For PID 1 this means every other process in the namespace.
            let _ = process::kill_process_group(Pid::INIT, signal);
            return;
        }
        if !cfg!(target_os = "linux") {
            // Orphans do not come to us there, so the process group is the only trace of them.
            let _ = process::kill_process_group(self.main, signal);
        }
        if !self.is_extinct {
            descendants().into_iter().for_each(|pid| _ = process::kill_process(pid, signal));
        }
    }

    /// Stops parents before their children, so that no shell sees its child stop and goes on without it.
    pub(super) fn freeze(&self) {
        if process::getpid().is_init() {
            return self.signal(Signal::STOP);
        }
        // Until it is stopped, a process can start another.
        let mut stopped = Vec::new();
        for _ in 0..FREEZE_ROUNDS {
            let new: Vec<_> = descendants().into_iter().filter(|pid| !stopped.contains(pid)).collect();
            if new.is_empty() {
                break;
            }
            new.iter().for_each(|pid| _ = process::kill_process(*pid, Signal::STOP));
            stopped.extend(new);
        }
        self.signal(Signal::STOP);
    }

    /// Children go on first, for the same reason.
    pub(super) fn thaw(&self) {
        descendants().into_iter().rev().for_each(|pid| _ = process::kill_process(pid, Signal::CONT));
        self.signal(Signal::CONT);
    }

    pub(crate) fn kill_all(&mut self) {
        let began = Instant::now();
        loop {
            self.signal(Signal::KILL);
            self.reap();
            if self.is_extinct || began.elapsed() > KILL_TIMEOUT {
                return;
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

fn spawn_confined(
    start: &Start,
    words: &[String],
    [stdin, stdout, stderr]: [Stdio; 3],
) -> Result<Child, Exit> {
    let ruleset = start.policy.as_ref().map(Ruleset::new).transpose();
    let ruleset = ruleset
        .map_err(|error| Exit::because(Ending::NotRun, format!("the job cannot be confined: {error:#}")))?;
    let (program, arguments) = words
        .split_first()
        .ok_or_else(|| Exit::because(Ending::NotRun, "its image names no command; give it a `command`"))?;
    let mut command = Command::new(program);
    if ruleset.is_some() {
        command.env_clear();
    }
    start.unset.iter().for_each(|name| _ = command.env_remove(name));
    command.args(arguments).envs(&start.env).current_dir(&start.tree);
    command.stdin(stdin).stdout(stdout).stderr(stderr).process_group(0);
    let confine = move || {
        confine::reset_signals();
        confine::prepare_step();
        ruleset.as_ref().map_or(Ok(()), |ruleset| ruleset.enforce().map_err(|_| NOT_CONFINED.into()))
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(confine) }.spawn().map_err(|error| cannot_start(start, program, &error))
}

fn descendants() -> Vec<Pid> {
    let mut system = sysinfo::System::new();
    let nothing = sysinfo::ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(sysinfo::ProcessesToUpdate::All, false, nothing);
    let mut found = Vec::new();
    let mut parents = vec![sysinfo::Pid::from_u32(std::process::id())];
    while let Some(parent) = parents.pop() {
        for (pid, _) in system.processes().iter().filter(|(_, process)| process.parent() == Some(parent)) {
            parents.push(*pid);
            found.extend(Pid::from_raw(pid.as_u32() as i32));
        }
    }
    found
}

/// Gives the codes that a shell gives.
fn cannot_start(start: &Start, program: &str, error: &io::Error) -> Exit {
    if Errno::from_io_error(error) == Some(NOT_CONFINED) {
        return Exit::because(Ending::NotRun, "Landlock could not be enforced, so the job was not started");
    }
    let path = start.env.get("PATH").cloned().or_else(|| std::env::var("PATH").ok()).unwrap_or_default();
    let exists = match program.contains('/') {
        true => start.tree.join(program).exists(),
        false => std::env::split_paths(&path).any(|folder| start.tree.join(folder).join(program).exists()),
    };
    let name = quoted(program);
    let (code, reason) = match error.kind() {
        _ if !start.tree.is_dir() => (
            126,
            format!(
                "it has no folder {} to start in; check its `workdir`",
                quoted(&start.tree.to_string_lossy())
            ),
        ),
        _ if !exists && program.contains(' ') => {
            (127, format!("{name}: command not found; for a shell line, write: muster run -- sh -c '…'"))
        }
        _ if !exists && program.contains('/') => {
            (127, format!("{name}: command not found; is the file committed?"))
        }
        _ if !exists => (127, format!("{name}: command not found in the job's PATH, {path}")),
        io::ErrorKind::NotFound => (127, format!("{name}: its interpreter or loader was not found")),
        _ => (126, format!("{name} cannot be run: {error}")),
    };
    Exit { ending: Ending::Exited, code, reason: Some(reason) }
}

/// How many processes the kernel has killed in this sandbox for lack of memory.
pub(super) fn out_of_memory_kills() -> u64 {
    if process::getpid().is_init() {
        crate::base::resources::out_of_memory_kills("/sys/fs/cgroup".as_ref())
    } else {
        0
    }
}
