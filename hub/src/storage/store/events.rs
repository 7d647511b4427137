//! Rows of events, and of the containers that some of them are about.

use super::engine::{Statement, Value, sql};
use super::{Store, StoreError, StoreResult};
use crate::access::ownership::Ownership;
use jiff::Timestamp;
use muster_common::base::ids::{JobId, Name};
use muster_proto::v1::{ContainerStatus, Event, EventPage, ListContainersResponse, event::Status};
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
    Some(insert.integer(count).integer(Timestamp::now().as_millisecond()).value(Value::Bytes(Some(page))))
}

fn decode<T: Message + Default>(bytes: &[u8]) -> StoreResult<T> {
    T::decode(bytes).map_err(StoreError::failed)
}

impl Store {
    /// Changes whenever this hub has written events.
    pub(crate) fn watch_events(&self) -> watch::Receiver<()> {
        self.events_written.subscribe()
    }

    /// 0 before the first.
    pub(crate) async fn newest_event(&self) -> StoreResult<u64> {
        let query = sql("SELECT COALESCE(MAX(last_id), 0) FROM events");
        Ok(self.readers.one(query, |row| row.number(0)).await?.unwrap_or(0))
    }

    /// The next few that are kept.
    pub(crate) async fn events_after(&self, id: u64, most: usize) -> StoreResult<Vec<Event>> {
        let query = sql("SELECT last_id, at, page FROM events WHERE last_id > $1 ORDER BY last_id LIMIT $2");
        let query = query.integer(id as i64).integer(most.min(100) as i64);
        let rows: Vec<(u64, i64, Vec<u8>)> =
            self.readers.all(query, |row| Ok((row.number(0)?, row.get(1)?, row.get(2)?))).await?;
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
    pub(crate) async fn blank_events_of(&self, jobs: &[(JobId, Ownership)]) -> StoreResult<Vec<Statement>> {
        let ids: HashSet<&str> = jobs.iter().map(|(id, _)| id.as_str()).collect();
        let since = jobs.iter().map(|(_, ownership)| ownership.since).min().unwrap_or(i64::MAX);
        let (mut statements, mut after) = (Vec::new(), 0);
        loop {
            let query = sql(
                "SELECT last_id, page FROM events WHERE last_id > $1 AND at >= $2 ORDER BY last_id LIMIT 1000",
            );
            let rows: Vec<(i64, Vec<u8>)> = self
                .readers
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
    pub(crate) async fn free_events(&self, before: Timestamp) -> StoreResult<()> {
        let delete = sql(
            "DELETE FROM events WHERE last_id < COALESCE(
                (SELECT last_id FROM events WHERE at >= $1 ORDER BY last_id LIMIT 1), (SELECT MAX(last_id) FROM events))",
        );
        self.writer.write(vec![delete.integer(before.as_millisecond())]).await
    }

    /// `kind` is `node` or `person`. With no owner, those of everybody who is not revoked.
    pub(crate) async fn containers(&self, owner: Option<(&str, &Name)>) -> StoreResult<Vec<ContainerStatus>> {
        let all = sql("SELECT list FROM containers JOIN principals USING (kind, name) WHERE NOT revoked");
        let query = match owner {
            Some((kind, name)) => all.then("AND kind = $1 AND name = $2").text(kind).text(name),
            None => all.then("ORDER BY kind, name"),
        };
        let lists =
            self.readers.all(query, |row| decode::<ListContainersResponse>(&row.get::<Vec<u8>>(0)?)).await?;
        Ok(lists.into_iter().flat_map(|list| list.containers).collect())
    }

    pub(crate) async fn save_containers(
        &self,
        (kind, name): (&str, &Name),
        containers: Vec<ContainerStatus>,
        news: Vec<Status>,
    ) -> StoreResult<()> {
        let upsert = sql("INSERT INTO containers (kind, name, list) VALUES ($1, $2, $3)
             ON CONFLICT (kind, name) DO UPDATE SET list = excluded.list");
        let list = ListContainersResponse { containers }.encode_to_vec();
        let upsert = upsert.text(kind).text(name).value(Value::Bytes(Some(list)));
        self.writer.write([upsert].into_iter().chain(insert(news)).collect()).await?;
        self.events_written.send_replace(());
        Ok(())
    }
}
