//! Sandboxes and trees that are made ahead, so that a job finds them ready, and other work that is kept off a job's
//! path. None of it is needed for a job to run, and none of it outlasts the daemon.

mod sandboxes;

pub(crate) use sandboxes::{Kind, SandboxProcesses, SpareSandbox, Started};

use crate::sandbox::Sandboxes;
use crate::workspace::pool::Pool;
use muster_common::config::settings::Settings;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::task::JoinHandle;

/// How long a spare waits for a job.
pub(crate) const LIFETIME: Duration = Duration::from_secs(30 * 60);
/// The longest that work is put off so that a job has the machine to itself.
const MAX_DELAY: Duration = Duration::from_millis(500);

pub(crate) struct Spares {
    sandboxes: Pool<Kind, SpareSandbox>,
    /// Each chore holds a receiver.
    is_closing: watch::Sender<bool>,
}

impl Spares {
    pub(crate) fn new(settings: &Settings) -> Self {
        let room = settings.spares as usize;
        Self { sandboxes: Pool::new(room), is_closing: watch::Sender::default() }
    }

    /// Work in the background, which a daemon that is stopping waits for.
    fn spawn_background<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let under_way = self.is_closing.subscribe();
        tokio::spawn(async move { (work.await, under_way).0 })
    }
}

impl Sandboxes {
    /// A chore that starts once `lull` has come, or after a moment.
    pub(crate) fn later(
        &self,
        lull: impl Future<Output = ()> + Send + 'static,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> JoinHandle<()> {
        self.spares.spawn_background(async {
            let _ = tokio::time::timeout(MAX_DELAY, lull).await;
            work.await;
        })
    }

    /// Those that have waited so long.
    pub(crate) fn drop_spares(self: &Arc<Self>, age: Duration) {
        self.dismantle(self.spares.sandboxes.take_older_than(age));
    }

    /// Returns once no container is left but those of running jobs.
    pub(crate) async fn close_spares(self: &Arc<Self>) {
        self.spares.is_closing.send_replace(true);
        self.drop_spares(Duration::ZERO);
        self.spares.is_closing.closed().await;
    }

    fn wants_spares(&self) -> bool {
        self.settings.spares > 0 && !*self.spares.is_closing.borrow() && self.disk.shortage.borrow().is_none()
    }
}
