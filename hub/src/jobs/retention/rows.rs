//! Erasing the rows of jobs.

use super::Retention;
use crate::access::ownership::Ownership;
use crate::jobs::logs::rows::discard_log;
use crate::storage::blobs::Key;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::sql;
use crate::storage::freed::discard_blob;
use muster_common::base::ids::JobId;
use muster_proto::v1::JobRemoved;
use muster_proto::v1::event::Status;

/// The tables whose rows name their job in the column `job`, and say something of what it did.
const TABLES_BY_JOB: [&str; 6] =
    ["pull_requests", "egress", "job_links", "receipts", "publications", "collected"];

impl Retention {
    /// What the jobs spent stays, since it counts towards the day's budget.
    pub(crate) async fn remove_jobs(&self, jobs: &[(JobId, Ownership)], blobs: &[Key]) -> StoreResult<()> {
        let since = jobs.iter().map(|(_, ownership)| ownership.since).min().unwrap_or(i64::MAX);
        let blanked =
            self.storage.events.blank(jobs.iter().map(|(id, _)| id.as_str()).collect(), since).await?;
        let (mut statements, mut news, now) = (blanked, Vec::new(), crate::clock::now());
        for (id, Ownership { owner, repository, since, team }) in jobs {
            statements.extend([
                sql("DELETE FROM job_summaries WHERE sequence = (SELECT sequence FROM jobs WHERE id = $1)").text(id),
                sql("DELETE FROM jobs WHERE id = $1 AND NOT active").text(id).or_conflict(format!("job {id} has just changed; try again")),
                sql("INSERT INTO removed_jobs (id, submitter, repository, submitted_at, team) VALUES ($1, $2, $3, $4, $5)")
                    .text(id).text(owner).optional_text(repository.as_ref()).integer(*since).optional_text(team.as_ref()),
            ]);
            statements.extend(discard_log(id));
            statements.push(sql("DELETE FROM dismissals WHERE subject = $1").text(id));
            statements.extend(
                TABLES_BY_JOB.map(|table| sql(format!("DELETE FROM {table} WHERE job = $1")).text(id)),
            );
            news.push(Status::JobRemoved(JobRemoved { id: id.to_string(), submitter: owner.to_string() }));
        }
        statements.extend(blobs.iter().flat_map(|key| discard_blob(key, now)));
        self.storage.events.write(statements, news).await
    }

    /// Whether a job has this id, or had it and was removed. Every submit asks, so it is one query.
    pub(crate) async fn is_id_taken(&self, id: &JobId) -> StoreResult<bool> {
        let query =
            sql("SELECT 1 FROM jobs WHERE id = $1 UNION ALL SELECT 1 FROM removed_jobs WHERE id = $1");
        Ok(self.storage.db.one(query.text(id), |_| Ok(())).await?.is_some())
    }

    pub(crate) async fn is_job_removed(&self, id: &JobId) -> StoreResult<bool> {
        Ok(self
            .storage
            .db
            .one(sql("SELECT 1 FROM removed_jobs WHERE id = $1").text(id), |_| Ok(()))
            .await?
            .is_some())
    }
}
