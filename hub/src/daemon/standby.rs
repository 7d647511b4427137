//! A hub on PostgreSQL until it leads. It turns callers away in a way that sends them on to the next address.

use crate::access::authority::Authority;
use crate::daemon::start::Start;
use crate::storage::db::{Candidate, Db, LeaderLease, Postgres, StoreError, StoreResult};
use crate::storage::hub_addresses::{self, HubAddresses};
use anyhow::Result;
use muster_common::client::connect::Refusal;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::watch;

const POLL: Duration = Duration::from_millis(200);
const AFTER_A_FAILURE: Duration = Duration::from_secs(1);
/// A database that says nothing for this long counts as away.
const TIMEOUT: Duration = Duration::from_secs(10);

/// It waits out an outage, and fails at what only an operator can mend.
pub(crate) async fn await_turn(
    start: &mut Start<'_>,
    database: &Postgres,
    state: &watch::Sender<Refusal>,
) -> Result<(Db, Arc<LeaderLease>)> {
    let mut last_complaint = String::new();
    loop {
        match stand_by(start, database, state).await {
            Ok(Some(led)) => return Ok(led),
            Ok(None) => {}
            Err(error) if matches!(error.downcast_ref(), Some(StoreError::Failed(_))) => {
                let was_well = state.send_replace(Refusal::NoDatabase) != Refusal::NoDatabase;
                if was_well || error.to_string() != last_complaint {
                    last_complaint = error.to_string();
                    tracing::warn!("{error}; trying again");
                }
                tokio::time::sleep(AFTER_A_FAILURE).await;
            }
            Err(error) => return Err(error),
        }
    }
}

/// `None` if another hub was quicker to take the lease.
async fn stand_by(
    start: &mut Start<'_>,
    database: &Postgres,
    state: &watch::Sender<Refusal>,
) -> Result<Option<(Db, Arc<LeaderLease>)>> {
    let candidate = promptly(Candidate::connect(database)).await?;
    let (db, mut announced_at) = (candidate.db(), None::<Instant>);
    state.send_replace(Refusal::StandsBy);
    loop {
        // A hub that could not serve must not take the lease, nor have nodes sent to it. The first leader makes the
        // authority, and chooses the blobs' place.
        if announced_at.is_none_or(|at| at.elapsed() > hub_addresses::REPEAT_EVERY)
            && let Some((authority, _)) = Authority::load(&db, &start.master_key, start.settings).await?
            && db.cluster_settings().await?.has_place_for_blobs
        {
            start.finish_startup(&db, &authority).await?;
            HubAddresses::new(db.clone(), start.listening.advertised.clone(), authority.sha256())
                .announce()
                .await?;
            if announced_at.replace(Instant::now()).is_none() {
                tracing::info!(address = %start.listening.bound, "the hub stands by");
            }
        }
        if promptly(candidate.is_lease_free()).await? {
            return Ok(candidate.take_over(start.settings.leader_lease).await?);
        }
        tokio::time::sleep(POLL).await;
    }
}

async fn promptly<T>(work: impl Future<Output = StoreResult<T>>) -> StoreResult<T> {
    tokio::time::timeout(TIMEOUT, work)
        .await
        .map_err(|_| StoreError::failed("the database does not answer"))?
}

/// Answers each TLS greeting with an alert. That takes no key, which a hub without its database would not have.
pub(crate) async fn turn_away(listener: &TcpListener, state: &watch::Sender<Refusal>) -> Infallible {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::time::sleep(POLL).await;
            continue;
        };
        let alert = state.borrow().as_alert();
        tokio::spawn(tokio::time::timeout(TIMEOUT, async move {
            stream.write_all(&alert).await?;
            // Closing with the greeting unread would reset the connection, and might lose the alert.
            tokio::io::copy(&mut stream.take(1 << 16), &mut tokio::io::sink()).await
        }));
    }
}
