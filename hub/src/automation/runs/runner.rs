//! Keeps each automation at work, in a worker of its own, so that a slow forge holds up no other.

use super::Automations;
use crate::background::{Task, Workers};
use crate::storage::db::StoreError;
use muster_common::Result;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

/// For rows that another hub wrote.
const LOOK_AGAIN: Duration = Duration::from_secs(30);
/// A busy hub has events all the time.
const MIN_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Runner {
    automations: Arc<Automations>,
    workers: Workers<String>,
    changed: watch::Receiver<()>,
}

impl Runner {
    pub(crate) fn new(automations: Arc<Automations>) -> Self {
        Self { changed: automations.changed.subscribe(), automations, workers: Workers::default() }
    }
}

impl Task for Runner {
    async fn run_once(&mut self) -> Result<Duration> {
        for id in self.automations.at_work().await? {
            self.workers.start(
                id.clone(),
                tracing::info_span!("automation", %id),
                work(self.automations.clone(), id),
            );
        }
        Ok(LOOK_AGAIN)
    }

    async fn woken(&mut self) {
        tokio::select! {
            _ = self.changed.changed() => {}
            () = self.workers.one_ended() => {}
        }
    }
}

async fn work(automations: Arc<Automations>, id: String) -> Result<()> {
    let (mut changed, mut events, every) =
        (automations.changed.subscribe(), automations.events.watch(), automations.settings.poll_every);
    let mut next_poll = Instant::now();
    while let Some(mut one) = automations.with_id(&id).await?
        && automations.is_at_work(&one).await?
    {
        let is_poll_due = Instant::now() >= next_poll;
        let worked = match one.is_trigger() {
            true => Box::pin(automations.run_trigger(&mut one, is_poll_due)).await,
            false => Box::pin(automations.run_campaign(&mut one)).await,
        };
        let has_jobs = match worked {
            // A person has changed it meanwhile.
            Err(error) if matches!(error.cause(), Some(StoreError::Conflict(_))) => true,
            worked => worked?,
        };
        if is_poll_due {
            next_poll = Instant::now() + every;
        }
        sleep(MIN_PAUSE.min(every)).await;
        tokio::select! {
            () = sleep_until(next_poll) => {}
            _ = changed.changed() => {}
            _ = events.changed(), if has_jobs => {}
        }
    }
    Ok(())
}
