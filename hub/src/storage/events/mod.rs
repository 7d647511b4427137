//! The events about jobs, nodes and containers, in the order in which they were written.

mod subscription;

pub(crate) use subscription::{Read, Subscription};

use super::db::engine::{Statement, Value, sql};
use super::db::{Db, StoreError, StoreResult};

use jiff::Timestamp;
use muster_proto::v1::event::Status;
use muster_proto::v1::{Event, EventPage};
use prost::Message;
use std::collections::HashSet;
use tokio::sync::watch;

/// One row, however many events there are. The database numbers them, so a write that fails leaves no gap.
pub(crate) fn insert(news: Vec<Status>) -> Option<Statement> {
    let count = i64::try_from(news.len()).ok().filter(|count| *count > 0)?;
    let events = news.into_iter().map(|status| Event { status: Some(status), ..Event::default() }).collect();
    let insert = sql(
        "INSERT INTO events (last_id, at, page) VALUES ((SELECT COALESCE(MAX(last_id), 0) FROM events) + $1, $2, $3)",
    );
    let page = EventPage { events, cursor: 0 }.encode_to_vec();
    Some(insert.integer(count).integer(crate::clock::now().as_millisecond()).value(Value::Bytes(Some(page))))
}

pub(crate) fn decode<T: Message + Default>(bytes: &[u8]) -> StoreResult<T> {
    T::decode(bytes).map_err(StoreError::failed)
}

#[derive(Clone)]
pub(crate) struct EventLog {
    db: Db,
    written: watch::Sender<()>,
}

impl EventLog {
    pub(crate) fn new(db: Db) -> Self {
        Self { db, written: watch::Sender::default() }
    }

    /// Commits the statements together with the events that tell of them, and with the audit entries that wait.
    pub(crate) async fn write(&self, mut statements: Vec<Statement>, events: Vec<Status>) -> StoreResult<()> {
        statements.extend(insert(events));
        if !statements.is_empty() {
            self.db.write_with_deferred(statements).await?;
            self.written.send_replace(());
        }
        Ok(())
    }

    /// It must follow a write that had an [`insert`] among its own statements.
    pub(crate) fn wake_readers(&self) {
        self.written.send_replace(());
    }

    /// Changes whenever this hub has written events.
    pub(crate) fn watch(&self) -> watch::Receiver<()> {
        self.written.subscribe()
    }

    /// 0 before the first.
    pub(crate) async fn newest(&self) -> StoreResult<u64> {
        let query = sql("SELECT COALESCE(MAX(last_id), 0) FROM events");
        Ok(self.db.one(query, |row| row.number(0)).await?.unwrap_or(0))
    }

    /// The next few that are kept.
    pub(crate) async fn after(&self, id: u64, most: usize) -> StoreResult<Vec<Event>> {
        let query = sql("SELECT last_id, at, page FROM events WHERE last_id > $1 ORDER BY last_id LIMIT $2");
        let query = query.integer(id as i64).integer(most.min(100) as i64);
        let rows: Vec<(u64, i64, Vec<u8>)> =
            self.db.all(query, |row| Ok((row.number(0)?, row.get(1)?, row.get(2)?))).await?;
        let mut found = Vec::new();
        for (last_id, at, page) in rows {
            let events = decode::<EventPage>(&page)?.events;
            let ids = (last_id + 1).saturating_sub(events.len() as u64)..;
            let numbered = ids.zip(events).map(|(id, event)| Event { id, at, ..event });
            found.extend(numbered.filter(|event| event.id > id).take(most - found.len()));
            if found.len() == most {
                break;
            }
        }
        Ok(found)
    }

    /// The statements that take these jobs' own words out of their events, which keep their numbers.
    /// None of the jobs is older than `since`.
    pub(crate) async fn blank(&self, ids: HashSet<&str>, since: i64) -> StoreResult<Vec<Statement>> {
        let (mut statements, mut after) = (Vec::new(), 0);
        loop {
            let query = sql(
                "SELECT last_id, page FROM events WHERE last_id > $1 AND at >= $2 ORDER BY last_id LIMIT 1000",
            );
            let rows: Vec<(i64, Vec<u8>)> = self
                .db
                .all(query.integer(after).integer(since), |row| Ok((row.get(0)?, row.get(1)?)))
                .await?;
            if rows.is_empty() {
                return Ok(statements);
            }
            for (last_id, bytes) in rows {
                let mut page: EventPage = decode(&bytes)?;
                for event in &mut page.events {
                    if let Some(Status::Job(job)) = &mut event.status
                        && ids.contains(job.id.as_str())
                    {
                        (job.reason, job.warnings) = (None, Vec::new());
                    }
                }
                if page.encoded_len() != bytes.len() {
                    let update = sql("UPDATE events SET page = $2 WHERE last_id = $1").integer(last_id);
                    statements.push(update.value(Value::Bytes(Some(page.encode_to_vec()))));
                }
                after = last_id;
            }
        }
    }

    /// Only from the old end, so that what stays has no gap whatever the clock has done.
    pub(crate) async fn free(&self, before: Timestamp) -> StoreResult<()> {
        let delete = sql(
            "DELETE FROM events WHERE last_id < COALESCE(
                (SELECT last_id FROM events WHERE at >= $1 ORDER BY last_id LIMIT 1), (SELECT MAX(last_id) FROM events))",
        );
        self.db.write(vec![delete.integer(before.as_millisecond())]).await
    }
}
