//! Takes the events to each webhook, in order and at least once. The events are the queue: a webhook has only a cursor.

use super::{Message, Webhooks, send};
use crate::automation::webhooks::rows::WebhookRow;
use crate::background::{Task, Workers};
use crate::storage::db::{StoreError, StoreResult};
use crate::storage::events::{Read, Subscription};
use muster_common::Error;
use muster_common::base::cron::Timetable;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout_at};

const MAX_PAUSE: Duration = Duration::from_secs(600);

/// How long a cursor that has only passed unwanted events may stay unsaved.
const SAVE_EVERY: Duration = Duration::from_secs(10);

/// There may be hundreds of them, and each reads every event.
const PERSONAL_PACE: Duration = Duration::from_millis(500);

fn time_until(at: jiff::Timestamp) -> Option<Duration> {
    Duration::try_from(crate::clock::now().duration_until(at)).ok().filter(|left| !left.is_zero())
}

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
        if let Some((cron, zone)) = &self.row.plan.digest {
            return self.send_digests(Timetable::new(cron, zone).map_err(StoreError::failed)?).await;
        }
        let mut events = Subscription::new(&self.webhooks.events, self.row.progress.cursor, Vec::new());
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
                    if self.row.plan.is_personal {
                        sleep(PERSONAL_PACE).await;
                    }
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
            let Some(message) = self.webhooks.message_for(&self.row, event).await? else { continue };
            let is_done = self.try_to_send(&message).await?;
            self.row.progress.cursor = event.id - u64::from(!is_done);
            self.save().await?;
            if !is_done {
                return Ok(());
            }
        }
        self.row.progress.cursor = page.cursor;
        Ok(())
    }

    async fn send_digests(&mut self, times: Timetable) -> StoreResult<Infallible> {
        loop {
            // A machine that sleeps counts no time, so the clock is read again now and then.
            while let Some(left) = self.row.progress.digest_at.map_or(Some(MAX_PAUSE), time_until) {
                sleep(left.min(Duration::from_secs(60))).await;
            }
            let (message, cursor) = self.webhooks.digest_for(&self.row).await?;
            let is_done = match message {
                Some(message) => self.try_to_send(&message).await?,
                None => true,
            };
            if is_done {
                (self.row.progress.cursor, self.row.progress.digest_at) =
                    (cursor, times.next_after(crate::clock::now()));
            }
            self.save().await?;
        }
    }

    /// Returns whether the message is dealt with.
    async fn try_to_send(&mut self, message: &Message) -> StoreResult<bool> {
        if let Some(left) = self.row.progress.retry_at.and_then(time_until) {
            sleep(left.min(MAX_PAUSE)).await;
        }
        self.webhooks.db.check_leading()?;
        let sent = send(&self.webhooks, &self.row, message).await;
        let progress = &mut self.row.progress;
        progress.last_error = sent.as_ref().err().map(|failure| failure.why.clone());
        match sent {
            Ok(()) => progress.delivered += 1,
            Err(failure) if failure.is_about_the_message => progress.dropped += 1,
            Err(failure) => {
                tracing::warn!(webhook = %self.row.name, id = message.id, "{}; trying again", failure.why);
                let pause = Duration::from_secs(1 << progress.failures.min(10));
                let pause = pause.max(failure.asked_pause.unwrap_or_default()).min(MAX_PAUSE);
                (progress.failures, progress.retry_at) =
                    (progress.failures + 1, Some(crate::clock::now() + pause));
                return Ok(false);
            }
        }
        (progress.failures, progress.retry_at) = (0, None);
        Ok(true)
    }

    async fn save(&self) -> StoreResult<()> {
        self.webhooks.save_webhook_progress(&self.row).await
    }
}
