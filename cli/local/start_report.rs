//! What a daemon tells the command that has started it and waits for it.

use muster_common::base::home::{Daemon, Home};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

#[derive(Serialize, Deserialize)]
pub(crate) enum StartReport {
    /// It is at something that takes long, such as pulling an image.
    Working(String),
    Failed(String),
}

pub(super) fn path(home: &Home, daemon: Daemon) -> PathBuf {
    home.path().join(format!("{daemon}-start.json"))
}

impl StartReport {
    /// The log has the same words, so nothing is lost if this cannot be written.
    pub(crate) fn write(&self, home: &Home, daemon: Daemon) {
        let _ = std::fs::write(path(home, daemon), serde_json::json!((std::process::id(), self)).to_string());
    }

    /// `None` unless the process with that id has written it.
    pub(super) fn read(home: &Home, daemon: Daemon, pid: u32) -> Option<Self> {
        let (writer, report): (u32, _) =
            serde_json::from_slice(&std::fs::read(path(home, daemon)).ok()?).ok()?;
        (writer == pid).then_some(report)
    }
}

/// Reports each line of the log that it is given as progress.
pub(super) struct ProgressLayer {
    pub home: Home,
    pub daemon: Daemon,
}

impl<S: tracing::Subscriber> Layer<S> for ProgressLayer {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        event.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            if field.name() == "message" {
                StartReport::Working(format!("{value:?}")).write(&self.home, self.daemon);
            }
        });
    }
}
