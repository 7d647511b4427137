//! What nodes say to the links: each one's stream, and its calls about the attempts that it was given.

mod artifacts;
mod calls;
mod checkpoints;
mod conversations;
mod late_reports;
mod receipts;
mod reports;
mod secrets;
mod stream;

use super::Requests;
use crate::access::authority::Authority;
use crate::access::secrets::Secrets;
use crate::fleet::{AssignmentState, Dispatcher, JobRecord, JobStore};
use crate::jobs::{Logs, Retention};
use crate::repos::Repositories;
use crate::storage::blobs::Blobs;
use crate::storage::hub_addresses::HubAddresses;
use muster_common::Error;
use muster_common::base::ids::{AttemptId, JobId, Name, RepositoryId};
use muster_common::base::keyed_lock::KeyedLock;
use muster_common::base::wire;
use muster_common::config::settings::Settings;
use muster_proto::v1 as proto;
use std::sync::Arc;

pub(crate) struct NodeLinks {
    fleet: Dispatcher,
    store: JobStore,
    blobs: Blobs,
    logs: Arc<Logs>,
    repositories: Arc<Repositories>,
    retention: Arc<Retention>,
    secrets: Arc<Secrets>,
    authority: Arc<Authority>,
    addresses: Arc<HubAddresses>,
    requests: Arc<Requests>,
    settings: Arc<Settings>,
    /// The late reports on one job take turns.
    late_reports: KeyedLock<JobId>,
}

impl NodeLinks {
    #[expect(clippy::too_many_arguments, reason = "each is a handle of another type")]
    pub(crate) fn new(
        fleet: Dispatcher,
        store: JobStore,
        blobs: Blobs,
        logs: Arc<Logs>,
        repositories: Arc<Repositories>,
        retention: Arc<Retention>,
        secrets: Arc<Secrets>,
        authority: Arc<Authority>,
        addresses: Arc<HubAddresses>,
        requests: Arc<Requests>,
        settings: Arc<Settings>,
    ) -> Self {
        let late_reports = KeyedLock::default();
        Self {
            fleet,
            store,
            blobs,
            logs,
            repositories,
            retention,
            secrets,
            authority,
            addresses,
            requests,
            settings,
            late_reports,
        }
    }

    /// The job, if this attempt is its latest and is this node's.
    async fn assigned(&self, node: &Name, attempt: &AttemptId) -> Result<Arc<JobRecord>, Error> {
        crate::telemetry::note_attempt(attempt);
        match self.fleet.assigned(node, attempt).await? {
            Some(record) => Ok(record),
            None => Err(Box::pin(self.not_assigned(node, attempt)).await?),
        }
    }

    /// A hub that was restored from a backup learns from its nodes of the attempts that it made after that. Returns
    /// whether this is such an attempt, and is now the node's.
    async fn adopt_restored(
        &self,
        node: &Name,
        attempt: &AttemptId,
        record: JobRecord,
    ) -> Result<bool, Error> {
        if !record.is_restored {
            return Ok(false);
        }
        let (node, attempt) = (node.clone(), attempt.clone());
        let adopted = self.fleet.apply(move |fleet, now| {
            fleet.adopt(&node, &attempt, record, now);
            fleet.assigned(&node, &attempt).is_some()
        });
        Ok(adopted.await?)
    }

    async fn not_assigned(&self, node: &Name, attempt: &AttemptId) -> Result<Error, Error> {
        let Some(record) = self.store.job(&attempt.job).await? else {
            return Ok(Error::not_found(format!("the hub has no job {}", attempt.job)));
        };
        let is_reported = record.assignment == AssignmentState::Reported
            && record.attempt() == *attempt
            && record.job.node.as_ref() == Some(node);
        // A node's other calls may get here before its greeting does.
        Ok(if self.adopt_restored(node, attempt, record).await? {
            Error::unavailable(format!("the hub has only now learnt of attempt {attempt}")).hint("ask again")
        } else if is_reported {
            Error::already_exists(format!("attempt {attempt} has been reported already"))
        } else {
            Error::denied(format!("attempt {attempt} is stale, or is not {node}'s"))
        })
    }

    /// The repository of an attempt that is this node's.
    async fn repository_of(
        &self,
        node: &Name,
        attempt: Option<proto::Attempt>,
        asked: Option<String>,
    ) -> Result<RepositoryId, Error> {
        let (record, _) =
            self.attempt_awaiting_report(node, &wire::required(attempt, "attempt")?.try_into()?).await?;
        Ok(record.source_of(asked.as_deref())?.0.clone())
    }
}
