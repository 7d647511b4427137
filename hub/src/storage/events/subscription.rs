//! Reading events as they come.

use super::EventLog;
use crate::storage::db::StoreResult;
use muster_common::json::events::Topic;
use muster_proto::v1::EventPage;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::sleep;

const MAX_ON_A_PAGE: usize = 1000;
/// So a busy hub reads for each follower at most 40 times a second.
const GATHER: Duration = Duration::from_millis(25);

/// One reader's place among the events. It holds none of them, so a slow reader costs nothing and misses nothing.
pub(crate) struct Subscription {
    log: EventLog,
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
    pub(crate) fn new(log: &EventLog, after: u64, topics: Vec<Topic>) -> Self {
        Self { log: log.clone(), topics, written: log.watch(), cursor: after }
    }

    pub(crate) async fn read(&mut self) -> StoreResult<Read> {
        self.written.mark_unchanged();
        let mut events = self.log.after(self.cursor, MAX_ON_A_PAGE).await?;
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
        // The sender lives in `self.log`.
        let _ = self.written.changed().await;
        sleep(GATHER).await;
    }
}
