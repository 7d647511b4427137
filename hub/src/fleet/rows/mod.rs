//! How jobs, nodes and usage are stored and searched.

pub(crate) mod activity;
pub(crate) mod jobs;
pub(crate) mod needs;
pub(crate) mod outcomes;
pub(crate) mod spending;
pub(crate) mod summaries;

use super::JobRecord;
use crate::access::audit::{AuditTarget, valid_id};
use crate::access::ownership::{Ownership, Scope};
use crate::access::people::Principal;
use crate::access::{Action, Resource, authorize, no_such_job, scope};
use crate::storage::db::engine::{Statement, sql};
use crate::storage::db::{Db, StoreResult};
use crate::storage::events::EventLog;
use muster_common::Error;
use muster_common::base::ids::{self, JobId};
use muster_common::base::wire;
use std::sync::Arc;

/// How a higher layer writes a row in the commit that saves a job.
#[derive(Clone)]
pub(crate) struct SaveHook {
    pub statement: fn(&JobRecord) -> StoreResult<Option<Statement>>,
    /// It is notified once such a row is on disk.
    pub written: Arc<tokio::sync::Notify>,
}

#[derive(Clone)]
pub(crate) struct JobStore {
    db: Db,
    events: EventLog,
    hook: SaveHook,
    /// It is notified once a job that has ended with messages left is on disk.
    pub late_messages_written: Arc<tokio::sync::Notify>,
}

/// The jobs that one person may read. Every query that finds or counts jobs is a method of this.
#[derive(Clone)]
pub(crate) struct VisibleJobs {
    db: Db,
    scope: Scope,
}

impl JobStore {
    pub(crate) fn new(db: Db, events: EventLog, hook: SaveHook) -> Self {
        Self { db, events, hook, late_messages_written: Arc::default() }
    }

    pub(crate) fn visible_to(&self, reader: &Principal) -> Result<VisibleJobs, Error> {
        authorize(reader, Action::ReadJob, Resource::Hub)?;
        Ok(VisibleJobs { db: self.db.clone(), scope: scope(reader) })
    }

    /// For the hub's own work.
    pub(crate) fn all(&self) -> VisibleJobs {
        VisibleJobs { db: self.db.clone(), scope: Scope::All }
    }

    /// The job whose id starts with `prefix`, if the caller may do that to it.
    pub(crate) async fn job_for(
        &self,
        caller: &Principal,
        action: Action,
        prefix: &str,
    ) -> Result<JobRecord, Error> {
        authorize(caller, action, Resource::Hub)?;
        if action != Action::ReadJob {
            ids::check_long_enough_to_act(&ids::typed_id(prefix))?;
        }
        let record = self.visible_to(caller)?.find(prefix).await?;
        authorize(caller, action, &record.job)?;
        crate::telemetry::note_job(&record.job.id);
        Ok(record)
    }

    /// The job as it is now, for a caller whose right to it has been checked.
    pub(crate) async fn get(&self, id: &JobId) -> Result<JobRecord, Error> {
        self.job(id).await?.ok_or_else(|| no_such_job(id.as_str()))
    }

    /// The job's whole id, if the caller can see one that starts with `prefix`.
    pub(crate) async fn audit_target(&self, caller: &Principal, prefix: &str) -> AuditTarget {
        if prefix.parse::<JobId>().is_err()
            && let Ok(visible) = self.visible_to(caller)
            && let Ok(record) = visible.find(prefix).await
        {
            return AuditTarget::named(record.job.id);
        }
        AuditTarget::named(valid_id(prefix).unwrap_or_default())
    }

    /// It is known for a job that has been removed, too.
    pub(crate) async fn ownership(&self, id: &JobId) -> StoreResult<Option<Ownership>> {
        let query = sql("SELECT submitter, repository, submitted_at, team FROM jobs JOIN job_summaries USING (sequence) WHERE jobs.id = $1
             UNION ALL SELECT submitter, repository, submitted_at, team FROM removed_jobs WHERE id = $1");
        self.db
            .one(query.text(id), |row| {
                Ok(Ownership {
                    owner: row.parsed(0)?,
                    repository: row.optional(1)?,
                    since: row.get(2)?,
                    team: row.optional(3)?,
                })
            })
            .await
    }
}

impl VisibleJobs {
    async fn find(&self, prefix: &str) -> Result<JobRecord, Error> {
        if prefix.contains("://") {
            return self.job_of_pull_request(prefix).await?.ok_or_else(|| {
                Error::not_found("no job has published to a pull request at that URL")
                    .hint("`muster jobs` lists the jobs")
            });
        }
        let prefix = &ids::typed_id(prefix);
        let mut found =
            if ids::is_id_prefix(prefix) { self.jobs_starting_with(prefix).await? } else { Vec::new() };
        if found.len() > 1 {
            let ids = wire::strings(found.iter().map(|record| &record.job.id)).join(", ");
            return Err(Error::refused(format!("several jobs start with `{prefix}` ({ids})"))
                .hint("give more of the id"));
        }
        found.pop().ok_or_else(|| no_such_job(prefix))
    }
}
