//! Running the hub and the node: in the foreground, or in the background for `muster up`.

use crate::Context;
use anyhow::{Context as _, Result, bail};
use muster_common::base::files;
use muster_common::base::home::{Daemon, Home};
use muster_common::config::settings::LogLevel;
use rustix::process::{self, Pid, Signal};
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

const POLL: Duration = Duration::from_millis(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than any of the node's own deadlines, so that it gets to say what went wrong.
const MAX_SILENCE: Duration = Duration::from_secs(180);

/// Sets this process up as a daemon. The future completes when TERM or INT comes.
pub(crate) fn enter_foreground(context: &Context) -> Result<impl Future<Output = ()> + use<>> {
    let level = match context.settings.log_level {
        LogLevel::Error => tracing::Level::ERROR,
        LogLevel::Warn => tracing::Level::WARN,
        LogLevel::Info => tracing::Level::INFO,
        LogLevel::Debug => tracing::Level::DEBUG,
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let targets = Targets::new().with_default(tracing::Level::ERROR).with_target("muster", level);
    tracing_subscriber::registry().with(lines).with(targets).init();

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
    home: std::path::PathBuf,
    log: File,
    log_start: u64,
    /// The log's length, and since when it has had it.
    heard: (u64, Instant),
}

impl Started {
    pub(crate) fn spawn(home: &Home, daemon: Daemon, flags: &[String]) -> Result<Self> {
        let log =
            File::options().create(true).append(true).read(true).mode(0o600).open(home.log_file(daemon))?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args([&daemon.to_string(), "serve"])
            .args(flags)
            .env("MUSTER_HOME", home.path())
            .current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone()?);
        // SAFETY: setsid is async-signal-safe. It lets the daemon outlive this terminal.
        unsafe { command.pre_exec(|| Ok(process::setsid().map(drop)?)) };
        let log_start = log.metadata()?.len();
        let child = command.spawn().with_context(|| format!("cannot start the {daemon}"))?;
        Ok(Self {
            daemon,
            child,
            home: home.path().to_owned(),
            log,
            log_start,
            heard: (log_start, Instant::now()),
        })
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Waits a moment, and returns the daemon's latest words. Fails if it has died or hangs.
    pub(crate) async fn pause(&mut self) -> Result<String> {
        tokio::time::sleep(POLL).await;
        let has_died = self.child.try_wait()?.is_some();
        let length = self.log.metadata()?.len();
        let from = length.saturating_sub(4096).max(self.log_start);
        let mut tail = vec![0; length.saturating_sub(from) as usize];
        self.log.read_exact_at(&mut tail, from)?;
        let tail = String::from_utf8_lossy(&tail);
        let last_line = tail.lines().last().unwrap_or_default();
        if length != self.heard.0 {
            self.heard = (length, Instant::now());
        }
        if has_died && last_line.is_empty() {
            let free = bytesize::ByteSize(muster_common::base::disk::free_bytes(&self.home));
            bail!(
                "the {} did not start, and could not write why to its log; {free} is free for {}",
                self.daemon,
                self.home.display()
            );
        } else if has_died {
            bail!(
                "the {} did not start: {}",
                self.daemon,
                tail.rsplit_once("muster: error: ").map_or(last_line, |(_, why)| why).trim()
            );
        } else if self.heard.1.elapsed() > MAX_SILENCE {
            bail!("the {} is not getting ready; its last words were: {last_line}", self.daemon);
        }
        Ok(last_line.split_once("INFO ").map_or(last_line, |(_, message)| message).to_owned())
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

/// It is there from `muster down` until the hub runs again.
pub(crate) fn stop_mark(home: &Home) -> std::path::PathBuf {
    home.path().join("stopped")
}

/// Held while daemons are being started or stopped, so that two commands do not both try.
pub(crate) fn take_turn(home: &Home) -> Result<File> {
    files::create_private_folder(home.path())?;
    let lock = File::create(home.path().join("up.lock"))?;
    lock.lock()?;
    Ok(lock)
}
