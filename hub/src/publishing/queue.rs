//! The task that works off the publications that are due. It keeps nothing that the database lacks.

use super::ranking::Rank;
use super::{Publisher, delivery};
use crate::background::{Task, Workers};
use crate::publishing::rows::PublicationRow;
use crate::repos::forge::RetryAt;
use crate::storage::db::{StoreError, StoreResult};
use jiff::{SignedDuration, Timestamp};
use muster_common::Error;
use muster_common::base::ids::{JobId, RepositoryId};
use muster_common::job::publish::PublicationState;
use std::sync::Arc;
use std::time::Duration;

const MAX_AT_ONCE: usize = 32;
/// So that a forge that hangs cannot take every place.
const MAX_OF_A_REPOSITORY: usize = 8;
/// For rows that another hub wrote.
const LOOK_AGAIN: Duration = Duration::from_secs(30);

const MAX_PAUSE: i64 = 600;
/// About a day's worth.
const MAX_FAILURES: u32 = 150;

pub(crate) struct Queue {
    publisher: Arc<Publisher>,
    tries: Workers<(JobId, Option<RepositoryId>)>,
}

impl Queue {
    pub(crate) fn new(publisher: Arc<Publisher>) -> Self {
        Self { publisher, tries: Workers::default() }
    }
}

impl Task for Queue {
    async fn run_once(&mut self) -> Result<Duration, Error> {
        let mut pause = LOOK_AGAIN;
        for (job, due) in self.publisher.next_publications(16 * MAX_AT_ONCE).await? {
            if let Ok(left @ 1..) = u64::try_from(due - crate::clock::now().as_millisecond()) {
                pause = pause.min(Duration::from_millis(left));
            } else if self.tries.busy().len() < MAX_AT_ONCE {
                let repository =
                    self.publisher.store.ownership(&job).await?.and_then(|whose| whose.repository);
                if self.tries.busy().filter(|(_, other)| *other == repository).count() < MAX_OF_A_REPOSITORY {
                    let span = tracing::info_span!("publication", %job);
                    self.tries.start((job.clone(), repository), span, try_once(self.publisher.clone(), job));
                }
            }
        }
        Ok(pause)
    }

    async fn woken(&mut self) {
        tokio::select! {
            () = self.tries.one_ended() => {}
            () = self.publisher.changed.notified() => {}
        }
    }
}

async fn try_once(publisher: Arc<Publisher>, job: JobId) -> Result<(), Error> {
    match advance(&publisher, &job).await {
        // After a conflict the row holds a person's newer request, and is due.
        Ok(()) | Err(StoreError::Conflict(_)) => publisher.watchers.wake(&job),
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

async fn advance(publisher: &Publisher, job: &JobId) -> StoreResult<()> {
    let row = publisher.publication(job).await?.filter(|row| row.publication.state.is_under_way());
    let (Some(mut row), Some(record)) = (row, publisher.store.job(job).await?) else { return Ok(()) };
    (row.publication.reason, row.publication.retry_at) = (None, None);
    if row.publication.awaits_ranking {
        let publication = &mut row.publication;
        match publisher.rank(&record.job).await? {
            Rank::Open => {
                publication.reason =
                    Some("it waits for the other variants, since only the best is published".to_owned());
                publication.retry_at = Some(crate::clock::now() + LOOK_AGAIN);
            }
            Rank::Best => publication.awaits_ranking = false,
            Rank::Behind(best) => {
                publication.reason = Some(format!(
                    "the variant {best} ranks higher; `muster publish {job}` publishes this one too"
                ));
                (publication.state, publication.awaits_ranking) = (PublicationState::Skipped, false);
            }
        }
        return publisher.save_publication(&row).await;
    }
    match delivery::deliver(publisher, record, &mut row.publication).await {
        Ok(state) => (row.publication.state, row.failures) = (state, 0),
        Err(fault) => note_failure(&mut row, &fault, crate::clock::now()),
    }
    tracing::info!(%job, state = %row.publication.state, reason = ?row.publication.reason, "publishing");
    publisher.save_publication(&row).await
}

fn note_failure(row: &mut PublicationRow, fault: &Error, now: Timestamp) {
    let publication = &mut row.publication;
    publication.reason = Some(fault.to_string());
    if fault.is_transient() && row.failures < MAX_FAILURES {
        let pause = SignedDuration::from_secs((1 << row.failures.min(10)).min(MAX_PAUSE));
        publication.state = PublicationState::Retrying;
        publication.retry_at = Some(now + pause).max(fault.cause().map(|RetryAt(time)| *time));
    } else {
        publication.state = PublicationState::Failed;
        publication.retry_at = None;
    }
    row.failures += 1;
}

#[cfg(test)]
mod tests {
    use super::*;
    use muster_common::base::ids::Name;
    use muster_common::job::publish::{Publication, Publish, PublishMode};

    #[test]
    fn a_forge_that_stays_down_is_tried_for_about_a_day() {
        let (person, request) = (Name::from_hint("dev"), Publish::new(PublishMode::Pr));
        let job = JobId::for_request(&person, "key");
        let mut row = PublicationRow {
            job,
            publication: Publication::pending(request, person),
            failures: 0,
            version: 0,
        };
        let mut now = Timestamp::UNIX_EPOCH;
        while row.publication.state.is_under_way() {
            note_failure(&mut row, &Error::upstream("down"), now);
            now = row.publication.retry_at.unwrap_or(now);
        }
        assert_eq!((row.publication.state, now.as_second() / 3600), (PublicationState::Failed, 23));
    }
}
