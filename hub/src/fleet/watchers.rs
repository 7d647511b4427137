//! Wakes the streams that follow a job, so that none of them polls.

use muster_common::base::ids::JobId;
use parking_lot::{Mutex, MutexGuard};
use std::collections::HashMap;
use std::sync::Arc;
use tokio::sync::watch;

#[derive(Clone, Default)]
pub(crate) struct Watchers(Arc<Mutex<HashMap<JobId, watch::Sender<()>>>>);

pub(crate) struct Watcher {
    job: JobId,
    receiver: watch::Receiver<()>,
    all: Watchers,
}

impl Watchers {
    fn lock(&self) -> MutexGuard<'_, HashMap<JobId, watch::Sender<()>>> {
        self.0.lock()
    }

    pub(crate) fn watch(&self, job: &JobId) -> Watcher {
        let receiver = self.lock().entry(job.clone()).or_default().subscribe();
        Watcher { job: job.clone(), receiver, all: self.clone() }
    }

    pub(crate) fn wake(&self, job: &JobId) {
        if let Some(sender) = self.lock().get(job) {
            sender.send_replace(());
        }
    }
}

impl Watcher {
    /// Returns once the job or its log has changed since the last call.
    pub(crate) async fn changed(&mut self) {
        // The sender stays in the map for as long as this receiver lives.
        let _ = self.receiver.changed().await;
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let mut senders = self.all.lock();
        if senders.get(&self.job).is_some_and(|sender| sender.receiver_count() == 1) {
            senders.remove(&self.job);
        }
        // Leaves the count while the lock is held, so that of two last watchers one sees itself alone.
        self.receiver = watch::channel(()).1;
    }
}
