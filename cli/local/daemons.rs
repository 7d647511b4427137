//! Running the hub and the node: in the foreground, or in the background for `muster up`.

use super::launch::{self, Launch};
use super::start_report::StartReport;
use crate::Context;
use anyhow::{Context as _, Result, bail};
use muster_common::base::files::{self, StateFile};
use muster_common::base::home::{Daemon, Home};
use rustix::process::{self, Pid, Signal};
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tokio::signal::unix::{SignalKind, signal};

const POLL: Duration = Duration::from_millis(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than any of the node's own deadlines, so that it gets to say what went wrong.
const MAX_SILENCE: Duration = Duration::from_secs(180);

// Who has started a daemon.
#[derive(clap::Args)]
pub(crate) struct Starter {
    #[arg(long, hide = true)]
    by_up: bool,
}

/// Sets this process up as a daemon. The future completes when TERM or INT comes.
pub(crate) fn enter_foreground(
    context: &Context,
    daemon: Daemon,
    Starter { by_up }: Starter,
) -> Result<impl Future<Output = ()> + use<>> {
    if !by_up && context.home.running(daemon).is_none() {
        let _ = std::fs::remove_file(launch::path(&context.home, daemon));
    }
    super::logging::start(context, daemon);

    // Each node, and each running job, takes a few descriptors.
    let limit = process::getrlimit(process::Resource::Nofile);
    let wanted = limit.current.map(|current| current.max(limit.maximum.unwrap_or(u64::MAX).min(65_536)));
    let _ = process::setrlimit(process::Resource::Nofile, process::Rlimit { current: wanted, ..limit });

    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
    })
}

/// A daemon that this command has started.
pub(crate) struct Started {
    daemon: Daemon,
    child: Child,
    home: Home,
    log: File,
    log_start: u64,
    /// The log's length, and since when it has had it.
    heard: (u64, Instant),
    /// Its flags, until it has been started a second time.
    retry: Option<Vec<String>>,
}

impl Started {
    pub(crate) fn spawn(home: &Home, daemon: Daemon, flags: &[String]) -> Result<Self> {
        let log = super::logging::open(&home.log_file(daemon))?;
        let launch = Launch::now(home, flags);
        if let Some(names) = Launch::of(home, daemon).and_then(|last| last.lost(&launch)) {
            crate::ui::output::say(&format!(
                "warning: the {daemon} now starts without {names}, which it last had"
            ));
        }
        // On a full disk the daemon must still start, so that room can be made.
        let _ = launch.save(&launch::path(home, daemon));
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args([&daemon.to_string(), "serve", "--by-up"])
            .args(flags)
            .env("MUSTER_HOME", home.path())
            .current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone()?);
        // SAFETY: setsid is async-signal-safe. It lets the daemon outlive this terminal.
        unsafe { command.pre_exec(|| Ok(process::setsid().map(drop)?)) };
        let log_start = log.metadata()?.len();
        let child = command.spawn().with_context(|| format!("cannot start the {daemon}"))?;
        let (heard, retry) = ((log_start, Instant::now()), Some(flags.to_vec()));
        Ok(Self { daemon, child, home: home.clone(), log, log_start, heard, retry })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits a moment, and returns what the daemon is busy with. Fails if it has died, or has long been silent.
    pub(crate) async fn pause(&mut self) -> Result<Option<String>> {
        tokio::time::sleep(POLL).await;
        let (ended, length, daemon) = (self.child.try_wait()?, self.log.metadata()?.len(), self.daemon);
        // An interrupted command may have left a daemon that took the lock only after this one had looked.
        if ended.is_some()
            && let Some(flags) = self.retry.take()
            && stop(&self.home, daemon).await?
        {
            *self = Self { retry: None, ..Self::spawn(&self.home, daemon, &flags)? };
            return Ok(None);
        }
        if length != self.heard.0 {
            self.heard = (length, Instant::now());
        }
        let log = self.home.log_file(daemon);
        match (StartReport::read(&self.home, daemon, self.pid()), ended) {
            (Some(StartReport::Failed(why)), Some(_)) => bail!("the {daemon} did not start: {why}"),
            (_, Some(_)) if length == self.log_start => {
                let free = bytesize::ByteSize(muster_common::base::disk::free_bytes(self.home.path()));
                let home = self.home.path().display();
                bail!(
                    "the {daemon} did not start, and could not write why to its log; {free} is free for {home}"
                )
            }
            (_, Some(status)) => bail!("the {daemon} did not start ({status}); {} says why", log.display()),
            _ if self.heard.1.elapsed() > MAX_SILENCE => {
                bail!("the {daemon} is not getting ready; see {}", log.display())
            }
            (Some(StartReport::Working(what)), None) => Ok(Some(what)),
            (_, None) => Ok(None),
        }
    }
}

/// Returns whether it was running.
pub(crate) async fn stop(home: &Home, daemon: Daemon) -> Result<bool> {
    let Some(number) = home.running(daemon) else { return Ok(false) };
    let pid = i32::try_from(number).ok().and_then(Pid::from_raw).with_context(|| {
        format!("the {daemon} runs outside this container or machine; stop it where it was started")
    })?;
    for signal in [Signal::TERM, Signal::KILL] {
        match process::kill_process(pid, signal) {
            Ok(()) | Err(rustix::io::Errno::SRCH) => {}
            Err(error) => bail!("cannot stop the {daemon}, process {number}: {error}"),
        }
        let asked = Instant::now();
        while asked.elapsed() < STOP_TIMEOUT {
            if home.running(daemon) != Some(number) {
                return Ok(true);
            }
            tokio::time::sleep(POLL).await;
        }
    }
    bail!("the {daemon}, process {number}, does not stop")
}

pub(super) fn turn_file(home: &Home) -> std::path::PathBuf {
    home.path().join("up.lock")
}

/// Held while daemons are being started or stopped, so that two commands do not both try.
pub(crate) fn take_turn(home: &Home) -> Result<File> {
    files::create_private_folder(home.path())?;
    let lock = File::create(turn_file(home))?;
    lock.lock()?;
    Ok(lock)
}
