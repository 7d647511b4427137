//! A daemon's own log. It goes to standard error, and is rotated if that is the log file in the daemon's home.

use super::start_report::ProgressLayer;
use crate::Context;
use muster_common::base::home::Daemon;
use muster_common::config::settings::{LogFormat, LogLevel};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::prelude::*;

pub(super) fn start(Context { home, settings, .. }: &Context, daemon: Daemon) {
    let level = match settings.log_level {
        LogLevel::Error => tracing::Level::ERROR,
        LogLevel::Warn => tracing::Level::WARN,
        LogLevel::Info => tracing::Level::INFO,
        LogLevel::Debug => tracing::Level::DEBUG,
    };
    let log = Log { path: home.log_file(daemon), max_bytes: settings.max_daemon_log_size };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::sync::Arc::new(log))
        .with_target(false)
        .log_internal_errors(false);
    let lines = match settings.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_current_span(false).boxed(),
    };
    let targets = Targets::new().with_default(tracing::Level::ERROR).with_target("muster", level);
    // An error names its job and its request even if the level leaves out all else.
    let wanted = filter_fn(move |line| {
        (line.is_span() && line.target().starts_with("muster"))
            || targets.would_enable(line.target(), line.level())
    });
    let progress = ProgressLayer { home: home.clone(), daemon };
    let progress =
        progress.with_filter(Targets::new().with_target(muster_node::PROGRESS, tracing::Level::INFO));
    tracing_subscriber::registry().with(lines.with_filter(wanted)).with(progress).init();
}

pub(super) fn open(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).read(true).mode(0o600).open(path)
}

struct Log {
    path: PathBuf,
    max_bytes: u64,
}

impl Log {
    /// Standard error itself is replaced, so that a panic's message is in the new file too.
    fn rotate_if_full(&self) -> io::Result<()> {
        let written = rustix::fs::fstat(io::stderr())?;
        if (written.st_size as u64) < self.max_bytes {
            return Ok(());
        }
        let file = rustix::fs::stat(&self.path)?;
        if (file.st_dev, file.st_ino) == (written.st_dev, written.st_ino) {
            std::fs::rename(&self.path, self.path.with_extension("log.1"))?;
            rustix::stdio::dup2_stderr(open(&self.path)?)?;
        }
        Ok(())
    }
}

impl Write for &Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut stderr = io::stderr().lock();
        // A log that cannot be rotated is still worth writing.
        let _ = self.rotate_if_full();
        stderr.write_all(line).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
