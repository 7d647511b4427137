//! The task that works off the publications that are due. It keeps nothing that the database lacks.

use super::delivery;
use crate::Hub;
use crate::publishing::rows::PublicationRow;
use crate::repos::forge::ForgeError;
use crate::storage::store::{StoreError, StoreResult};
use jiff::{SignedDuration, Timestamp};
use muster_common::base::ids::JobId;
use muster_common::git::without_error_codes;
use muster_common::job::publish::PublicationState;
use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;

const MAX_AT_ONCE: usize = 32;
/// So that a forge that hangs cannot take every place.
const MAX_OF_A_REPOSITORY: usize = 8;
/// For rows that another hub wrote.
const LOOK_AGAIN: Duration = Duration::from_secs(30);
const AFTER_A_STORAGE_FAILURE: Duration = Duration::from_secs(5);
const MAX_PAUSE: i64 = 600;
/// About a day's worth.
const MAX_FAILURES: u32 = 150;

pub(crate) async fn run(hub: Arc<Hub>) -> Infallible {
    let (mut tries, mut busy) = (JoinSet::new(), HashMap::new());
    loop {
        let mut pause = LOOK_AGAIN;
        let next = hub.store.next_publications(16 * MAX_AT_ONCE).await;
        for (job, due) in next.inspect_err(|error| tracing::error!("{error}")).unwrap_or_default() {
            if let Ok(left @ 1..) = u64::try_from(due - Timestamp::now().as_millisecond()) {
                pause = pause.min(Duration::from_millis(left));
            } else if busy.len() < MAX_AT_ONCE && !busy.values().any(|(other, _)| *other == job) {
                let repository =
                    hub.store.ownership(&job).await.ok().flatten().and_then(|whose| whose.repository);
                if busy.values().filter(|(_, other)| *other == repository).count() < MAX_OF_A_REPOSITORY {
                    busy.insert(tries.spawn(try_once(hub.clone(), job.clone())).id(), (job, repository));
                }
            }
        }
        tokio::select! {
            Some(ended) = tries.join_next_with_id() => match ended {
                Ok((task, ())) => drop(busy.remove(&task)),
                Err(error) => {
                    tracing::error!(job = ?busy.remove(&error.id()), "publishing broke off: {error}");
                    tokio::time::sleep(AFTER_A_STORAGE_FAILURE).await;
                }
            },
            () = hub.store.publication_written() => {}
            () = tokio::time::sleep(pause) => {}
        }
    }
}

async fn try_once(hub: Arc<Hub>, job: JobId) {
    match advance(&hub, &job).await {
        // After a conflict the row holds a person's newer wish, and is due.
        Ok(()) | Err(StoreError::Conflict(_)) => hub.fleet.watchers.wake(&job),
        Err(error) => {
            tracing::error!(%job, "{error}");
            tokio::time::sleep(AFTER_A_STORAGE_FAILURE).await;
        }
    }
}

async fn advance(hub: &Hub, job: &JobId) -> StoreResult<()> {
    let row = hub.store.publication(job).await?.filter(|row| row.publication.state.is_under_way());
    let (Some(mut row), Some(record)) = (row, hub.store.job(job).await?) else { return Ok(()) };
    (row.publication.reason, row.publication.retry_at) = (None, None);
    match delivery::deliver(hub, record, &mut row.publication).await {
        Ok(state) => (row.publication.state, row.failures) = (state, 0),
        Err(fault) => note_failure(&mut row, &fault, Timestamp::now()),
    }
    tracing::info!(%job, state = %row.publication.state, reason = ?row.publication.reason, "publishing");
    hub.store.save_publication(&row).await
}

fn note_failure(row: &mut PublicationRow, fault: &ForgeError, now: Timestamp) {
    let publication = &mut row.publication;
    publication.reason = Some(without_error_codes(&fault.to_string()));
    (publication.state, publication.retry_at) = match fault {
        ForgeError::Transient { not_before, .. } if row.failures < MAX_FAILURES => {
            let pause = SignedDuration::from_secs((1 << row.failures.min(10)).min(MAX_PAUSE));
            (PublicationState::Retrying, Some(now + pause).max(*not_before))
        }
        _ => (PublicationState::Failed, None),
    };
    row.failures += 1;
}

#[cfg(test)]
mod tests {
    use super::*;
    use muster_common::base::ids::Name;
    use muster_common::job::publish::{Publication, Publish, PublishMode};

    #[test]
    fn a_forge_that_stays_down_is_tried_for_about_a_day() {
        let (person, request) =
            (Name::from_hint("dev"), Publish { mode: PublishMode::Pr, base: None, allow_unpushed: false });
        let job = JobId::for_request(&person, "key");
        let mut row = PublicationRow {
            job,
            publication: Publication::pending(request, person),
            failures: 0,
            version: 0,
        };
        let mut now = Timestamp::UNIX_EPOCH;
        while row.publication.state.is_under_way() {
            note_failure(&mut row, &ForgeError::transient("down"), now);
            now = row.publication.retry_at.unwrap_or(now);
        }
        assert_eq!((row.publication.state, now.as_second() / 3600), (PublicationState::Failed, 23));
    }
}
