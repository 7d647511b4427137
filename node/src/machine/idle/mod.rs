//! `when = "idle"`: watches whether the machine is its owner's or free for work, and keeps it awake while it works.

mod awake;
mod detector;
mod devices;
mod logind;
mod macos;
mod power;
mod program;
mod terminals;

pub(crate) use awake::keep_awake;
pub(crate) use detector::IdleDetector;

use crate::base::clock::uptime;
use detector::Finding;
use muster_common::base::text::shorten;
use muster_common::config::settings::{Settings, When};
use muster_common::fleet::doctor::{Diagnosis, Row, Topic};
use muster_proto::v1::Presence;
use std::sync::Arc;
use std::time::Duration;

/// With the time that a look takes, this is how soon jobs are paused.
const POLL_WHEN_IDLE: Duration = Duration::from_secs(1);
const POLL_WHEN_IN_USE: Duration = Duration::from_secs(2);

/// Whether somebody is using the machine, for a node with `when = "idle"`.
pub(crate) struct IdleWatch {
    settings: Arc<Settings>,
    pub presence: tokio::sync::watch::Sender<Presence>,
    detector: tokio::sync::Mutex<IdleDetector>,
}

impl IdleWatch {
    pub(crate) fn new(settings: Arc<Settings>) -> Self {
        Self { settings, presence: Default::default(), detector: Default::default() }
    }

    /// Takes one look, and tells the attempts and the hub of any change.
    pub(crate) async fn look_for_owner(&self) {
        if self.settings.when == When::Always {
            return;
        }
        let mut detector = self.detector.lock().await;
        let in_use = match detector.look(&self.settings).await {
            Ok(Finding::Idle) => None,
            Ok(Finding::InUse(why)) => Some(why),
            Err(error) => Some(cannot_tell(&error)),
        };
        let now = uptime().milliseconds;
        detector.in_use_since = in_use.as_ref().map(|_| detector.in_use_since.unwrap_or(now));
        let has_lasted = |since: u64| Duration::from_millis(now - since) >= self.settings.idle_move_after;
        let found = Presence { in_use, is_time_to_move: detector.in_use_since.is_some_and(has_lasted) };
        self.presence.send_if_modified(|known| {
            match &found.in_use {
                _ if found.in_use == known.in_use => {}
                Some(why) => tracing::info!("this machine is in use, so its jobs are paused: {why}"),
                None => tracing::info!("this machine is idle, and takes work"),
            }
            std::mem::replace(known, found) != *known
        });
    }
}

fn cannot_tell(error: &anyhow::Error) -> String {
    format!("it cannot tell whether its owner is there: {}", shorten(&format!("{error:#}"), 400))
}

/// Runs for as long as the node does.
pub(crate) async fn keep_watch(watch: &IdleWatch) {
    if watch.settings.when != When::Idle {
        return std::future::pending().await;
    }
    loop {
        let is_idle = watch.presence.borrow().in_use.is_none();
        tokio::time::sleep(if is_idle { POLL_WHEN_IDLE } else { POLL_WHEN_IN_USE }).await;
        watch.look_for_owner().await;
    }
}

/// Adds what `muster doctor` says of all this.
pub(crate) async fn diagnose(watch: &IdleWatch, Diagnosis { rows, problems, .. }: &mut Diagnosis) {
    let mut add = |name: &str, found: String, next_step: Option<String>| {
        rows.push(Row { topic: Topic::Idle, name: name.into(), host: Some(found), sandbox: None, next_step });
    };
    if watch.settings.when == When::Idle {
        let mut detector = watch.detector.lock().await;
        match detector.look(&watch.settings).await {
            Ok(Finding::Idle) => add("state", "idle".to_owned(), None),
            Ok(Finding::InUse(why)) => add("state", format!("in use:\n{why}"), None),
            Err(error) => problems.push(format!("it takes no work, because {}", cannot_tell(&error))),
        }
        let (watched, next_step) = detector.watched(&watch.settings);
        add("watches", watched.to_owned(), next_step.map(str::to_owned));
    }
    if watch.settings.keeps_awake() {
        match awake::SleepInhibitor::take().await {
            Ok(inhibitor) => {
                add("kept awake by", inhibitor.means.to_owned(), inhibitor.shortfall.map(str::to_owned))
            }
            Err(error) => problems.push(format!(
                "it may fall asleep while it works ({error:#}); if it never sleeps, set `keep_awake = false`"
            )),
        }
    }
}
