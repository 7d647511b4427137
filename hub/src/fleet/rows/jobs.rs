//! Rows that hold the fleet's state: jobs and nodes.

use super::{JobStore, VisibleJobs};
use crate::fleet::rows::outcomes::LastRows;
use crate::fleet::rows::{spending, summaries};
use crate::fleet::{ChangedJob, JobRecord, NodeRecord, Saved, TeamLimits, day_of};
use crate::storage::db::engine::Statement;
use muster_common::agent::usage::Money;
use muster_common::base::ids::PackId;

use crate::storage::db::engine::{Row, Value, sql};
use crate::storage::db::{StoreError, StoreResult};
use muster_common::base::ids::{JobId, Name};
use muster_common::job::JobState;
use std::collections::BTreeMap;

/// A page of jobs ends early at this size, since a slow reader keeps its page in memory.
const MAX_PAGE_BYTES: usize = 256 * 1024;

pub(crate) fn whole_job(row: &Row) -> StoreResult<JobRecord> {
    let mut record: JobRecord = row.json(0)?;
    record.job.publication = row.optional_json(1)?;
    Ok(record)
}

/// Its row and its summary. Setting a column rewrites that column's indexes, so only those that can differ are set.
fn save_job(ChangedJob { record, stored }: &ChangedJob, json: &str) -> impl Iterator<Item = Statement> {
    let job = &record.job;
    let with_record = |text| sql(text).integer(record.sequence).text(json);
    let with_state = |text| with_record(text).text(job.state).value(Value::Boolean(record.is_active()));
    let (row, summary) = match stored {
        Some(stored) if *stored == record.stage() && !job.state.has_ended() => {
            (with_record("UPDATE jobs SET record = $2 WHERE sequence = $1"), None)
        }
        Some(_) => (
            with_state("UPDATE jobs SET record = $2, state = $3, active = $4 WHERE sequence = $1"),
            Some(summaries::update(record)),
        ),
        None => {
            let upsert = with_state(
                "INSERT INTO jobs (sequence, record, state, active, id, branch_of, job_group)
                 VALUES ($1, $2, $3, $4, $5, $6, $7)
                 ON CONFLICT (id) DO UPDATE SET record = $2, state = $3, active = $4",
            );
            let upsert = upsert.text(&job.id).text(&job.branch_of).optional_text(job.spec.group.as_ref());
            (upsert, Some(summaries::upsert(record)))
        }
    };
    std::iter::once(row).chain(summary)
}

fn save_links(record: &JobRecord) -> Vec<Statement> {
    let (id, followed) = (&record.job.id, record.job.spec.after.iter().map(ToString::to_string));
    let insert = "INSERT INTO job_links (job, target) VALUES ($1, $2) ON CONFLICT DO NOTHING";
    // No other job has a job's artifacts.
    let targets = record
        .blobs()
        .into_iter()
        .filter(|(_, kind)| *kind != "artifacts")
        .map(|(key, _)| key.0)
        .chain(followed);
    let mut statements: Vec<_> = targets.map(|target| sql(insert).text(id).text(target)).collect();
    // Only a checkpoint is ever replaced, and the hub deletes the blobs of the earlier one.
    if record.checkpoints.pack.is_some() {
        statements.insert(0, sql("DELETE FROM job_links WHERE job = $1").text(id));
    }
    statements
}

fn node(row: &Row) -> StoreResult<(Name, NodeRecord)> {
    let record: NodeRecord = row.optional_json("record")?.unwrap_or_default();
    Ok((
        row.parsed("name")?,
        NodeRecord { revoked: row.get("revoked")?, team: row.optional("team")?, ..record },
    ))
}

pub(crate) fn team(row: &Row) -> StoreResult<(Name, TeamLimits)> {
    let daily_budget = row.get::<Option<i64>>("daily_budget")?.map(|budget| Money(budget.unsigned_abs()));
    Ok((row.parsed("name")?, TeamLimits { share: row.number("share")?, daily_budget }))
}

impl JobStore {
    pub(crate) async fn load_fleet(&self) -> StoreResult<Saved> {
        let nodes = "SELECT name, revoked, team, record FROM principals LEFT JOIN nodes USING (name) WHERE kind = 'node'";
        let spending = self.all().spending_since(day_of(crate::clock::now())).await?;
        Ok(Saved {
            nodes: self.db.all(sql(nodes), node).await?,
            jobs: self.db.all(sql("SELECT record FROM jobs WHERE active"), |row| row.json(0)).await?,
            last_sequence: self
                .db
                .total(sql("SELECT COALESCE(MAX(sequence), 0) FROM jobs"), |row| row.get(0))
                .await?,
            bookings: spending.into_iter().map(|row| (row.team, row.booking)).collect(),
            teams: self.db.all(sql("SELECT * FROM teams"), team).await?,
        })
    }

    pub(crate) async fn save_fleet(
        &self,
        jobs: &[ChangedJob],
        nodes: &[(Name, NodeRecord)],
        last_rows: Vec<LastRows>,
        pending_events: Vec<muster_proto::v1::event::Status>,
    ) -> StoreResult<()> {
        // Even with nothing to write: the answers that wait for this may renew nodes' leases.
        self.db.check_leading()?;
        let mut statements: Vec<_> = last_rows.into_iter().flat_map(|rows| rows.0).collect();
        // Each record then takes one allocation, of its own size.
        let mut json = Vec::new();
        for changed @ ChangedJob { record, .. } in jobs {
            json.clear();
            serde_json::to_writer(&mut json, &**record)?;
            statements.extend(save_job(changed, str::from_utf8(&json).map_err(StoreError::failed)?));
            statements.extend(spending::upserts(record)?);
            statements.extend(super::needs::supersede(&record.job));
            statements.extend(save_links(record));
        }
        for (name, record) in nodes {
            let upsert = sql("INSERT INTO nodes (name, record) VALUES ($1, $2)
                 ON CONFLICT (name) DO UPDATE SET record = excluded.record");
            statements.push(upsert.text(name).text(serde_json::to_string(record)?));
            if record.quarantine.is_none() {
                // Its next trouble is news again.
                statements
                    .push(sql("DELETE FROM dismissals WHERE subject = $1").text(format!("node:{name}")));
            }
        }
        let records = || jobs.iter().map(|changed| &changed.record);
        let late = Vec::from_iter(records().filter(|record| record.has_late_messages()));
        let insert = "INSERT INTO late_messages (job) VALUES ($1) ON CONFLICT DO NOTHING";
        statements.extend(late.iter().map(|record| sql(insert).text(&record.job.id)));
        let own = statements.len();
        for record in records() {
            statements.extend((self.hook.statement)(record)?);
        }
        let has_hooked = statements.len() > own;
        self.events.write(statements, pending_events).await?;
        if !late.is_empty() {
            self.late_messages_written.notify_one();
        }
        if has_hooked {
            self.hook.written.notify_one();
        }
        Ok(())
    }

    /// Writes again the jobs that an earlier release stored, after `update` has changed each record.
    pub(crate) async fn rewrite_outdated(
        &self,
        mut update: impl FnMut(&mut JobRecord) -> StoreResult<()>,
    ) -> StoreResult<()> {
        let page = || sql("SELECT record FROM outdated_jobs JOIN jobs USING (id) LIMIT 1000");
        while let records =
            self.db.all_within(page(), 16 * MAX_PAGE_BYTES, |row| row.json::<JobRecord>(0)).await?
            && !records.is_empty()
        {
            let mut statements = Vec::new();
            for mut record in records {
                update(&mut record)?;
                let save = sql("UPDATE jobs SET record = $2 WHERE id = $1").text(&record.job.id);
                statements.push(save.text(serde_json::to_string(&record)?));
                statements.push(sql("DELETE FROM outdated_jobs WHERE id = $1").text(&record.job.id));
                statements.extend(save_links(&record));
                statements.push(summaries::fill_in(&record));
            }
            self.db.write(statements).await?;
        }
        Ok(())
    }

    /// The newest of the other jobs that need this blob, or that follow the job with this id.
    pub(crate) async fn jobs_linked_to(&self, target: &str, except: &JobId) -> StoreResult<Vec<JobId>> {
        let query = sql("SELECT id FROM job_links JOIN jobs ON id = job WHERE target = $1 AND id <> $2
            ORDER BY sequence DESC LIMIT 20");
        self.db.all(query.text(target).text(except), |row| row.parsed(0)).await
    }

    pub(crate) async fn forget_packs(&self, packs: impl Iterator<Item = &PackId>) -> StoreResult<()> {
        self.db.write(packs.map(crate::repos::rows::forget_private_pack).collect()).await
    }

    pub(crate) async fn job(&self, id: &JobId) -> StoreResult<Option<JobRecord>> {
        self.db.one(sql("SELECT record, publication FROM whole_jobs WHERE id = $1").text(id), whole_job).await
    }

    /// Those of them that exist, in no order.
    pub(crate) async fn jobs_with(&self, ids: &[&JobId]) -> StoreResult<Vec<JobRecord>> {
        let mut found = Vec::new();
        for some in ids.chunks(crate::storage::db::engine::MAX_LIST) {
            let query = sql("SELECT record, publication FROM whole_jobs WHERE id IN").then_list(some);
            found.extend(self.db.all(query, whole_job).await?);
        }
        Ok(found)
    }

    /// Oldest first. `first` itself is never among them.
    pub(crate) async fn jobs_on_branch_after(
        &self,
        first: &JobId,
        sequence: i64,
    ) -> StoreResult<Vec<JobRecord>> {
        let query = sql("SELECT record, publication FROM whole_jobs
             WHERE branch_of = $1 AND branch_of <> id AND sequence > $2 ORDER BY sequence");
        self.db.all(query.text(first).integer(sequence), whole_job).await
    }
}

impl JobStore {
    /// The job itself, or the last of those that have gone on with its branch.
    pub(crate) async fn newest_on_branch(&self, record: JobRecord) -> StoreResult<JobRecord> {
        Ok(self.jobs_on_branch_after(&record.job.branch_of, record.sequence).await?.pop().unwrap_or(record))
    }
}

impl VisibleJobs {
    /// The newest job of the pull request at that URL, which may be that of one of its tabs or comments.
    pub(super) async fn job_of_pull_request(&self, url: &str) -> StoreResult<Option<JobRecord>> {
        let marks = ["/pull/", "/pulls/", "/merge_requests/"];
        let Some(start) = marks.iter().filter_map(|mark| Some(url.rfind(mark)? + mark.len())).max() else {
            return Ok(None);
        };
        let page = &url[..start + url[start..].bytes().take_while(u8::is_ascii_digit).count()];
        let published = sql(
            "SELECT id, jobs.branch_of FROM pull_requests JOIN jobs ON id = job WHERE LOWER(url) = LOWER($1)",
        );
        let found = self
            .db
            .one(published.text(page), |row| Ok((row.get::<String>(0)?, row.get::<String>(1)?)))
            .await?;
        let Some((id, branch_of)) = found else { return Ok(None) };
        let query = sql(
            "SELECT record, publication FROM whole_jobs WHERE (id = $1 OR (branch_of = $2 AND branch_of <> id))",
        );
        self.db
            .one(
                self.scope
                    .limit(query.text(id).text(branch_of), "whole_jobs")
                    .then("ORDER BY sequence DESC LIMIT 1"),
                whole_job,
            )
            .await
    }

    /// The first few jobs whose ids start with `prefix`.
    pub(crate) async fn jobs_starting_with(&self, prefix: &str) -> StoreResult<Vec<JobRecord>> {
        let query = sql("SELECT record, publication FROM whole_jobs WHERE id >= $1 AND id < $2");
        let query = self.scope.limit(query.text(prefix).text(format!("{prefix}~")), "whole_jobs");
        self.db.by_key(query.then("ORDER BY id LIMIT 4"), whole_job).await
    }

    /// One page of jobs, newest first. No states means every state.
    pub(crate) async fn jobs_before(
        &self,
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
        let query = self.scope.limit(query, "whole_jobs").then("ORDER BY sequence DESC LIMIT 200");
        self.db.all_within(query, MAX_PAGE_BYTES, whole_job).await
    }

    pub(crate) async fn job_counts(&self) -> StoreResult<BTreeMap<String, u64>> {
        let query = self
            .scope
            .limit(sql("SELECT state, COUNT(*) FROM jobs WHERE TRUE"), "jobs")
            .then("GROUP BY state");
        Ok(self.db.all(query, |row| Ok((row.get(0)?, row.number(1)?))).await?.into_iter().collect())
    }
}
