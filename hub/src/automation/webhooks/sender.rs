//! Takes the events to each webhook, in order and at least once. The events are the queue: a webhook has only a cursor.

use super::{Message, send};
use crate::Hub;
use crate::access::integrations::WebhookRow;
use crate::storage::events::{Read, Subscription};
use crate::storage::store::StoreResult;
use jiff::Timestamp;
use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout_at};

const MAX_PAUSE: Duration = Duration::from_secs(600);
const AFTER_A_STORAGE_FAILURE: Duration = Duration::from_secs(5);
/// How long a cursor that has only passed unwanted events may stay unsaved.
const SAVE_EVERY: Duration = Duration::from_secs(10);

/// Keeps one sender going for each webhook, so that a slow receiver holds up no other.
pub(crate) async fn run(hub: Arc<Hub>) -> Infallible {
    let (mut tasks, mut couriers) = (JoinSet::new(), HashMap::<String, AbortHandle>::new());
    loop {
        let Ok(rows) = hub.store.webhooks().await.inspect_err(|error| tracing::error!("{error}")) else {
            sleep(AFTER_A_STORAGE_FAILURE).await;
            continue;
        };
        couriers.extract_if(|id, _| !rows.iter().any(|row| row.id == *id)).for_each(|(_, gone)| gone.abort());
        while tasks.try_join_next().is_some() {}
        for row in rows {
            couriers
                .entry(row.id.clone())
                .or_insert_with(|| tasks.spawn(Courier { hub: hub.clone(), row }.run()));
        }
        hub.webhooks.changed.notified().await;
    }
}

struct Courier {
    hub: Arc<Hub>,
    row: WebhookRow,
}

impl Courier {
    async fn run(mut self) {
        loop {
            let Err(error) = self.keep_up().await;
            tracing::error!(webhook = %self.row.name, "{error}");
            sleep(AFTER_A_STORAGE_FAILURE).await;
        }
    }

    async fn keep_up(&mut self) -> StoreResult<Infallible> {
        let mut events =
            Subscription::new(&self.hub.store, self.row.progress.cursor, self.row.plan.topics.clone());
        let mut save_at = None;
        loop {
            events.cursor = self.row.progress.cursor;
            match events.read().await? {
                Read::Gap(freed) => {
                    tracing::warn!(webhook = %self.row.name, "{freed} events were freed before they could be sent");
                    self.row.progress.dropped += freed;
                    self.row.progress.cursor = events.cursor;
                    self.save().await?;
                }
                Read::Page(page) => {
                    self.deliver(&page).await?;
                    save_at.get_or_insert(Instant::now() + SAVE_EVERY);
                }
                Read::End => match save_at {
                    Some(due) => drop(timeout_at(due, events.wait()).await),
                    None => events.wait().await,
                },
            }
            if save_at.take_if(|due| *due <= Instant::now()).is_some() {
                self.save().await?;
            }
        }
    }

    /// Stops at an event that must be tried again, which is then read afresh in case it has been freed.
    async fn deliver(&mut self, page: &muster_proto::v1::EventPage) -> StoreResult<()> {
        for event in &page.events {
            let Some(message) = Message::of(&self.row, event) else { continue };
            if let Some(at) = self.row.progress.retry_at {
                let left = Duration::try_from(Timestamp::now().duration_until(at)).unwrap_or_default();
                sleep(left.min(MAX_PAUSE)).await;
            }
            self.hub.store.check_leading()?;
            let sent = send(&self.hub, &self.row, &message).await;
            let progress = &mut self.row.progress;
            progress.last_error = sent.as_ref().err().map(|failure| failure.why.clone());
            match sent {
                Ok(()) => progress.delivered += 1,
                Err(failure) if failure.is_about_the_message => progress.dropped += 1,
                Err(failure) => {
                    tracing::warn!(webhook = %self.row.name, event = event.id, "{}; trying again", failure.why);
                    let pause = Duration::from_secs(1 << progress.failures.min(10));
                    let pause = pause.max(failure.asked_pause.unwrap_or_default()).min(MAX_PAUSE);
                    (progress.cursor, progress.retry_at) = (event.id - 1, Some(Timestamp::now() + pause));
                    progress.failures += 1;
                    return self.save().await;
                }
            }
            (progress.cursor, progress.failures, progress.retry_at) = (event.id, 0, None);
            self.save().await?;
        }
        self.row.progress.cursor = page.cursor;
        Ok(())
    }

    async fn save(&self) -> StoreResult<()> {
        self.hub.store.save_webhook_progress(&self.row).await
    }
}
