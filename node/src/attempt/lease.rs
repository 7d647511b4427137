//! Keeps an attempt's lease renewed. Its supervisor, and not the daemon, stops a step whose lease has ended.
//!
//! No lease is kept on disk, so a new daemon asks the hub before it starts a step.

use crate::attempt::control::Control;
use crate::attempt::folder::AttemptFolder;
use crate::base::clock::uptime;
use crate::base::hub_client::HubClient;
use muster_common::base::backoff::Backoff;
use muster_common::fleet::lease::Lease;
use muster_proto::v1 as proto;
use tokio::sync::watch;
use tokio::task::JoinSet;

pub(super) struct LeaseKeeper<'a> {
    pub folder: &'a AttemptFolder,
    pub control: &'a Control<'a>,
    pub hub: &'a HubClient,
    /// `None` until the hub has granted this daemon one.
    pub current: watch::Sender<Option<Lease>>,
}

impl LeaseKeeper<'_> {
    /// Until the returned value is dropped. A task of its own, which no work of the attempt's can hold up.
    pub(super) fn keep_lease(&self) -> JoinSet<()> {
        let (mut task, hub, lease) = (JoinSet::new(), self.hub.clone(), self.current.clone());
        let Some(length) = self.folder.record.lease else { return task };
        let (attempt, interval) =
            (proto::Attempt::from(&self.folder.record.attempt), Lease::renewal_interval(length));
        task.spawn(async move {
            let mut backoff = Backoff::default();
            loop {
                let asked_at = uptime();
                if hub.link().renew_lease(attempt.clone()).await.is_ok() {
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
        self.folder.record.lease?;
        let is_valid = |lease: &Option<Lease>| lease.is_some_and(|lease| lease.is_valid(uptime()));
        let mut lease = self.current.subscribe();
        if !is_valid(&lease.borrow()) {
            tracing::info!("its next step waits for the hub to renew its lease");
        }
        self.control.unless_stopped(async { *lease.wait_for(is_valid).await.ok()? }).await?
    }
}
