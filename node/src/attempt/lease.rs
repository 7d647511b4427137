//! Keeps an attempt's lease renewed. Its supervisor, and not the daemon, stops a step whose lease has ended.
//!
//! No lease is kept on disk, so a new daemon asks the hub before it starts a step.

use super::run::Attempt;
use crate::base::clock::uptime;
use muster_common::base::backoff::Backoff;
use muster_common::fleet::lease::Lease;
use muster_proto::v1 as proto;
use tokio::task::JoinSet;

impl Attempt {
    /// Until the returned value is dropped. A task of its own, which no work of the attempt's can hold up.
    pub(super) fn keep_lease(&self) -> JoinSet<()> {
        let (mut task, node, lease) = (JoinSet::new(), self.node.clone(), self.lease.clone());
        let Some(length) = self.record.lease else { return task };
        let (attempt, interval) =
            (proto::Attempt::from(&self.record.attempt), Lease::renewal_interval(length));
        task.spawn(async move {
            let mut backoff = Backoff::default();
            loop {
                let asked_at = uptime();
                if node.hub().renew_lease(attempt.clone()).await.is_ok() {
                    lease.send_replace(Some(Lease { length, asked_at }));
                    backoff = Backoff::default();
                    tokio::time::sleep(interval).await;
                } else {
                    let _ = tokio::time::timeout(interval, backoff.pause()).await;
                }
            }
        });
        task
    }

    /// The lease for a step to start under. `None` if the attempt needs none, or is told to stop first.
    pub(super) async fn await_lease(&self) -> Option<Lease> {
        self.record.lease?;
        let holds = |lease: &Option<Lease>| lease.is_some_and(|lease| lease.holds(uptime()));
        let mut lease = self.lease.subscribe();
        if !holds(&lease.borrow()) {
            tracing::info!(attempt = %self.record.attempt, "its next step waits for the hub to renew its lease");
        }
        self.unless_stopped(async { *lease.wait_for(holds).await.ok()? }).await?
    }
}
