//! Rows about publications, and the branches that the hub has pushed.

use super::Publisher;
use crate::fleet::JobRecord;
use crate::fleet::rows::needs;
use crate::publishing::PublishedBranch;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Statement, Value, sql};
use muster_common::base::ids::JobId;
use muster_common::job::JobState;
use muster_common::job::publish::{Publication, PublicationState};
use muster_proto::v1::PublicationStatus;
use muster_proto::v1::event::Status;

pub(crate) struct PublicationRow {
    pub job: JobId,
    pub publication: Publication,
    /// The tries that have failed in a row.
    pub failures: u32,
    /// As it was read, or 0 for a new row.
    pub version: i64,
}

/// Written together with a job's end, so that no crash comes between the two.
pub(crate) fn first_publication(record: &JobRecord) -> StoreResult<Option<Statement>> {
    // A lost job may yet come to another end.
    let is_over = !record.is_active() && record.job.state != JobState::Lost;
    let Some(request) = record.job.spec.publish.clone().filter(|_| is_over) else {
        return Ok(None);
    };
    let awaits_ranking = record.job.spec.group.is_some() && record.job.spec.reviewer().is_some();
    let publication =
        Publication { awaits_ranking, ..Publication::pending(request, record.job.submitter.clone()) };
    let insert = sql("INSERT INTO publications (job, version, under_way, due_at, failures, record)
         VALUES ($1, 1, TRUE, 0, 0, $2) ON CONFLICT DO NOTHING");
    Ok(Some(insert.text(&record.job.id).text(serde_json::to_string(&publication)?)))
}

impl Publisher {
    pub(crate) async fn publication(&self, job: &JobId) -> StoreResult<Option<PublicationRow>> {
        let query = sql("SELECT job, version, failures, record FROM publications WHERE job = $1").text(job);
        self.db
            .one(query, |row| {
                Ok(PublicationRow {
                    job: row.parsed("job")?,
                    publication: row.json("record")?,
                    failures: row.number("failures")?,
                    version: row.get("version")?,
                })
            })
            .await
    }

    /// A conflict if somebody else has written the row since it was read.
    pub(crate) async fn save_publication(&self, row: &PublicationRow) -> StoreResult<()> {
        let Publication { state, retry_at, .. } = &row.publication;
        let upsert = sql(
            "INSERT INTO publications (job, version, under_way, due_at, failures, record, awaits_approval)
            VALUES ($1, $2, $3, $4, $5, $6, $7)
             ON CONFLICT (job) DO UPDATE SET version = excluded.version, under_way = excluded.under_way,
                 due_at = excluded.due_at, failures = excluded.failures, record = excluded.record,
                awaits_approval = excluded.awaits_approval
            WHERE publications.version + 1 = excluded.version",
        );
        let upsert =
            (upsert.text(&row.job).integer(row.version + 1).value(Value::Boolean(state.is_under_way())))
                .integer(retry_at.map_or(0, |at| at.as_millisecond()))
                .integer(row.failures)
                .text(serde_json::to_string(&row.publication)?)
                .value(Value::Boolean(*state == PublicationState::AwaitingApproval));
        let conflict = format!("the publication of job {} has just changed; try again", row.job);
        let (mut statements, mut events) = (vec![upsert.or_conflict(conflict)], Vec::new());
        if let Some(JobRecord { mut job, sequence, .. }) = self.store.job(&row.job).await? {
            let before = job.publication.replace(Box::new(row.publication.clone()));
            let is_new_state = before.as_ref().is_none_or(|before| before.state != *state);
            if is_new_state
                || before.is_some_and(|before| before.pull_request != row.publication.pull_request)
            {
                statements.push(needs::set_need(&job, sequence));
            }
            if is_new_state && *state != PublicationState::Pending {
                events.push(Status::Publication(PublicationStatus {
                    job: job.id.into(),
                    state: state.to_string(),
                }));
            }
        }
        self.events.write(statements, events).await?;
        self.changed.notify_one();
        Ok(())
    }

    /// The jobs whose publications are under way, and when each is due, soonest first.
    pub(crate) async fn next_publications(&self, most: usize) -> StoreResult<Vec<(JobId, i64)>> {
        let query = sql("SELECT job, due_at FROM publications WHERE under_way ORDER BY due_at LIMIT $1");
        self.db.all(query.integer(most as i64), |row| Ok((row.parsed(0)?, row.get(1)?))).await
    }

    pub(crate) async fn published_branch(&self, of: &JobId) -> StoreResult<Option<PublishedBranch>> {
        self.db
            .one(sql("SELECT record FROM published_branches WHERE branch_of = $1").text(of), |row| {
                row.json(0)
            })
            .await
    }

    pub(crate) async fn save_published_branch(&self, branch: &PublishedBranch) -> StoreResult<()> {
        let upsert = sql("INSERT INTO published_branches (branch_of, record) VALUES ($1, $2)
             ON CONFLICT (branch_of) DO UPDATE SET record = excluded.record");
        self.db.write(vec![upsert.text(&branch.of).text(serde_json::to_string(branch)?)]).await
    }
}
