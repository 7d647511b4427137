//! Takes the events to each webhook, in order and at least once. The events are the queue: a webhook has only a cursor.

use super::{Message, Webhooks, send};
use crate::automation::webhooks::rows::WebhookRow;
use crate::background::{Task, Workers};
use crate::storage::db::StoreResult;
use crate::storage::events::{Read, Subscription};
use muster_common::Error;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout_at};

const MAX_PAUSE: Duration = Duration::from_secs(600);

/// How long a cursor that has only passed unwanted events may stay unsaved.
const SAVE_EVERY: Duration = Duration::from_secs(10);

/// Keeps one sender going for each webhook, so that a slow receiver holds up no other.
pub(crate) struct Senders {
    webhooks: Arc<Webhooks>,
    running: Workers<String>,
}

impl Senders {
    pub(crate) fn new(webhooks: Arc<Webhooks>) -> Self {
        Self { webhooks, running: Workers::default() }
    }
}

impl Task for Senders {
    async fn run_once(&mut self) -> Result<Duration, Error> {
        let rows = self.webhooks.rows().await?;
        self.running.stop_unless(|id| rows.iter().any(|row| row.id == *id));
        for row in rows {
            let (id, span) = (row.id.clone(), tracing::info_span!("webhook", name = %row.name));
            let mut sender = Sender { webhooks: self.webhooks.clone(), row };
            self.running.start(id, span, async move { match sender.keep_up().await? {} });
        }
        Ok(Duration::MAX)
    }

    async fn woken(&mut self) {
        tokio::select! {
            () = self.webhooks.changed.notified() => {}
            () = self.running.one_ended() => {}
        }
    }
}

struct Sender {
    webhooks: Arc<Webhooks>,
    row: WebhookRow,
}

impl Sender {
    async fn keep_up(&mut self) -> StoreResult<Infallible> {
        let mut events =
            Subscription::new(&self.webhooks.events, self.row.progress.cursor, self.row.plan.topics.clone());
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
            if let Some(team) = &self.row.plan.team
                && !self.webhooks.owners.is_of_team(event, team).await?
            {
                continue;
            }
            if let Some(at) = self.row.progress.retry_at {
                let left = Duration::try_from(crate::clock::now().duration_until(at)).unwrap_or_default();
                sleep(left.min(MAX_PAUSE)).await;
            }
            self.webhooks.db.check_leading()?;
            let sent = send(&self.webhooks, &self.row, &message).await;
            let progress = &mut self.row.progress;
            progress.last_error = sent.as_ref().err().map(|failure| failure.why.clone());
            match sent {
                Ok(()) => progress.delivered += 1,
                Err(failure) if failure.is_about_the_message => progress.dropped += 1,
                Err(failure) => {
                    tracing::warn!(webhook = %self.row.name, event = event.id, "{}; trying again", failure.why);
                    let pause = Duration::from_secs(1 << progress.failures.min(10));
                    let pause = pause.max(failure.asked_pause.unwrap_or_default()).min(MAX_PAUSE);
                    (progress.cursor, progress.retry_at) = (event.id - 1, Some(crate::clock::now() + pause));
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
        self.webhooks.save_webhook_progress(&self.row).await
    }
}
