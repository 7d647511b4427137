//! Reading events as they come, and keeping them and the audit log within bounds.

use crate::Hub;
use crate::storage::store::{Store, StoreResult};
use jiff::Timestamp;
use muster_common::json::events::Topic;
use muster_proto::v1::EventPage;
use std::convert::Infallible;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::sleep;

const MAX_ON_A_PAGE: usize = 1000;
/// So a busy hub reads for each follower at most 40 times a second.
const GATHER: Duration = Duration::from_millis(25);
/// How long an audit entry waits for a write to take it along.
const AUDIT_DELAY: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(600);

/// One reader's place among the events. It holds none of them, so a slow reader costs nothing and misses nothing.
pub(crate) struct Subscription {
    store: Store,
    topics: Vec<Topic>,
    written: watch::Receiver<()>,
    pub cursor: u64,
}

pub(crate) enum Read {
    Page(EventPage),
    /// This many events after the cursor have been freed. The cursor has moved past them.
    Gap(u64),
    /// There is nothing after the cursor yet.
    End,
}

impl Subscription {
    /// No topics means every topic.
    pub(crate) fn new(store: &Store, after: u64, topics: Vec<Topic>) -> Self {
        Self { store: store.clone(), topics, written: store.watch_events(), cursor: after }
    }

    pub(crate) async fn read(&mut self) -> StoreResult<Read> {
        self.written.mark_unchanged();
        let mut events = self.store.events_after(self.cursor, MAX_ON_A_PAGE).await?;
        let (Some(first), Some(last)) = (events.first(), events.last()) else { return Ok(Read::End) };
        if let freed @ 1.. = first.id - self.cursor - 1 {
            self.cursor += freed;
            return Ok(Read::Gap(freed));
        }
        self.cursor = last.id;
        let is_wanted = |topic| self.topics.is_empty() || self.topics.contains(&topic);
        events.retain(|event| event.status.as_ref().map(Topic::of).is_some_and(is_wanted));
        Ok(Read::Page(EventPage { events, cursor: self.cursor }))
    }

    /// After [`Read::End`], returns once there may be more.
    pub(crate) async fn wait(&mut self) {
        // The sender lives in `self.store`.
        let _ = self.written.changed().await;
        sleep(GATHER).await;
    }
}

/// Writes the audit entries that no other write has taken along, and frees old events and entries.
pub(crate) async fn flush_and_prune(Hub { store, settings, folder, .. }: &Hub) -> Infallible {
    let write = async {
        loop {
            store.audit_queued().await;
            sleep(AUDIT_DELAY).await;
            while let Err(error) = store.flush_audit().await {
                tracing::error!("cannot write the audit log: {error}");
                sleep(Duration::from_secs(5)).await;
            }
        }
    };
    let free = async {
        loop {
            sleep(settings.keep_events.min(settings.keep_audit).clamp(Duration::from_secs(1), MAX_PAUSE))
                .await;
            let before = |age: Duration| Timestamp::now().checked_sub(age).unwrap_or(Timestamp::MIN);
            let (events, audit) = tokio::join!(
                store.free_events(before(settings.keep_events)),
                store.free_audit(before(settings.keep_audit))
            );
            if let Err(error) = events.and(audit) {
                tracing::warn!("cannot free old events and audit entries: {error}");
            }
        }
    };
    let reserve = async {
        loop {
            sleep(Duration::from_secs(10)).await;
            muster_common::base::disk::Reserve::in_folder(folder).take_back();
        }
    };
    tokio::select! {
        never = reserve => never,
        never = write => never,
        never = free => never,
    }
}
