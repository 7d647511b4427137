//! Rows that hold the fleet's state: jobs and nodes.

use crate::access::ownership::Scope;
use crate::fleet::rows::outcomes::LastRows;
use crate::fleet::rows::spending;
use crate::fleet::{JobRecord, NodeRecord, Saved, day_of};
use crate::publishing::rows;
use crate::storage::store::engine::{Row, Value, sql};
use crate::storage::store::{Store, StoreResult};
use jiff::Timestamp;
use muster_common::base::ids::{JobId, Name};
use muster_common::job::JobState;
use std::collections::BTreeMap;
use std::sync::Arc;

/// A page of jobs ends early at this size, since a slow reader keeps its page in memory.
const MAX_PAGE_BYTES: usize = 256 * 1024;

pub(crate) fn whole_job(row: &Row) -> StoreResult<JobRecord> {
    let mut record: JobRecord = row.json(0)?;
    record.job.publication = row.optional_json(1)?;
    Ok(record)
}

fn node(row: &Row) -> StoreResult<(Name, NodeRecord)> {
    let record: NodeRecord = row.optional_json("record")?.unwrap_or_default();
    Ok((row.parsed("name")?, NodeRecord { revoked: row.get("revoked")?, ..record }))
}

impl Store {
    pub(crate) async fn load_fleet(&self) -> StoreResult<Saved> {
        let nodes =
            "SELECT name, revoked, record FROM principals LEFT JOIN nodes USING (name) WHERE kind = 'node'";
        let spending = self.spending_since(&Scope::All, day_of(Timestamp::now())).await?;
        Ok(Saved {
            nodes: self.readers.all(sql(nodes), node).await?,
            jobs: self.readers.all(sql("SELECT record FROM jobs WHERE active"), |row| row.json(0)).await?,
            last_sequence: self
                .readers
                .total(sql("SELECT COALESCE(MAX(sequence), 0) FROM jobs"), |row| row.get(0))
                .await?,
            bookings: spending.into_iter().map(|row| row.booking).collect(),
        })
    }

    pub(crate) async fn save_fleet(
        &self,
        jobs: &[Arc<JobRecord>],
        nodes: &[(Name, NodeRecord)],
        last_rows: Vec<LastRows>,
        pending_events: Vec<muster_proto::v1::event::Status>,
    ) -> StoreResult<()> {
        // Even with nothing to write: the answers that wait for this may renew nodes' leases.
        self.check_leading()?;
        let mut statements: Vec<_> = last_rows.into_iter().flat_map(|rows| rows.0).collect();
        for record in jobs {
            let upsert = sql(
                "INSERT INTO jobs (id, sequence, state, active, branch_of, job_group, record)
                 VALUES ($1, $2, $3, $4, $5, $6, $7)
                 ON CONFLICT (id) DO UPDATE SET state = excluded.state, active = excluded.active, record = excluded.record",
            )
            .text(&record.job.id)
            .integer(record.sequence)
            .text(record.job.state)
            .value(Value::Boolean(record.is_active()))
            .text(&record.job.branch_of)
            .optional_text(record.job.spec.group.as_ref())
            .value(Value::Text(Some(serde_json::to_string(&**record)?)));
            statements.push(upsert);
            statements.extend(spending::upserts(record)?);
            statements.push(crate::fleet::rows::summaries::upsert(record));
        }
        for (name, record) in nodes {
            let upsert = sql("INSERT INTO nodes (name, record) VALUES ($1, $2)
                 ON CONFLICT (name) DO UPDATE SET record = excluded.record");
            statements.push(upsert.text(name).text(serde_json::to_string(record)?));
        }
        let publications = jobs.iter().filter_map(|record| rows::first_publication(record).transpose());
        let publications = publications.collect::<StoreResult<Vec<_>>>()?;
        let has_publications = !publications.is_empty();
        statements.extend(publications);
        statements.extend(crate::storage::store::events::insert(pending_events));
        if !statements.is_empty() {
            self.write_with_audit(statements).await?;
            self.events_written.send_replace(());
        }
        if has_publications {
            self.publications_changed.notify_one();
        }
        Ok(())
    }

    /// Some of the jobs whose variables an earlier release stored as plain text.
    pub(crate) async fn unsealed_jobs(&self) -> StoreResult<Vec<JobRecord>> {
        let query = sql("SELECT record FROM unsealed_jobs JOIN jobs USING (id) LIMIT 1000");
        self.readers.all_within(query, 16 * MAX_PAGE_BYTES, |row| row.json(0)).await
    }

    pub(crate) async fn save_sealed_jobs(&self, records: &[JobRecord]) -> StoreResult<()> {
        let mut statements = Vec::new();
        for record in records {
            let update = sql("UPDATE jobs SET record = $2 WHERE id = $1").text(&record.job.id);
            statements.push(update.text(serde_json::to_string(record)?));
            statements.push(sql("DELETE FROM unsealed_jobs WHERE id = $1").text(&record.job.id));
        }
        self.writer.write(statements).await
    }

    /// The other jobs whose record holds this text, which must have no wildcard of SQL in it.
    pub(crate) async fn jobs_mentioning(&self, text: &str, except: &JobId) -> StoreResult<Vec<JobId>> {
        let query =
            sql("SELECT id FROM jobs WHERE record LIKE $1 AND id <> $2 ORDER BY sequence DESC LIMIT 20");
        self.readers.all(query.text(format!("%{text}%")).text(except), |row| row.parsed(0)).await
    }

    pub(crate) async fn job(&self, id: &JobId) -> StoreResult<Option<JobRecord>> {
        self.readers
            .one(sql("SELECT record, publication FROM whole_jobs WHERE id = $1").text(id), whole_job)
            .await
    }

    /// The first few jobs whose ids start with `prefix`.
    pub(crate) async fn jobs_starting_with(
        &self,
        scope: &Scope,
        prefix: &str,
    ) -> StoreResult<Vec<JobRecord>> {
        let query = sql("SELECT record, publication FROM whole_jobs WHERE id >= $1 AND id < $2");
        let query = scope.limit(query.text(prefix).text(format!("{prefix}~")), "whole_jobs");
        self.readers.by_key(query.then("ORDER BY id LIMIT 4"), whole_job).await
    }

    /// Oldest first. `first` itself is never among them.
    pub(crate) async fn jobs_on_branch_after(
        &self,
        first: &JobId,
        sequence: i64,
    ) -> StoreResult<Vec<JobRecord>> {
        let query = sql("SELECT record, publication FROM whole_jobs
             WHERE branch_of = $1 AND branch_of <> id AND sequence > $2 ORDER BY sequence");
        self.readers.all(query.text(first).integer(sequence), whole_job).await
    }

    /// One page of jobs, newest first. No states means every state.
    pub(crate) async fn jobs_before(
        &self,
        scope: &Scope,
        sequence: i64,
        states: &[JobState],
        group: Option<&str>,
    ) -> StoreResult<Vec<JobRecord>> {
        let mut query =
            sql("SELECT record, publication FROM whole_jobs WHERE sequence < $1").integer(sequence);
        if let Some(group) = group {
            query = query.then("AND job_group = ?").text(group);
        }
        if !states.is_empty() {
            // An expression keeps the planner on the index of sequences, which spares it a sort for every page.
            query = query.then("AND state || '' IN").then_list(states);
        }
        let query = scope.limit(query, "whole_jobs").then("ORDER BY sequence DESC LIMIT 200");
        self.readers.all_within(query, MAX_PAGE_BYTES, whole_job).await
    }

    pub(crate) async fn job_counts(&self, scope: &Scope) -> StoreResult<BTreeMap<String, u64>> {
        let query =
            scope.limit(sql("SELECT state, COUNT(*) FROM jobs WHERE TRUE"), "jobs").then("GROUP BY state");
        Ok(self.readers.all(query, |row| Ok((row.get(0)?, row.number(1)?))).await?.into_iter().collect())
    }
}
