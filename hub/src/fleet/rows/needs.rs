//! Which of the jobs that have ended still need a person. That is the column `need` of a job's summary. It is set when
//! the job ends or its publication moves on, and cleared when somebody has dealt with the job.

use super::VisibleJobs;
use super::jobs::whole_job;
use crate::access::ownership::Scope;
use crate::access::people::Principal;
use crate::fleet::JobRecord;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Statement, sql};
use muster_common::base::ids::JobId;
use muster_common::job::need::Need;
use muster_common::job::{Job, JobState};

/// Older ones come into view as newer ones are dealt with.
const MAX_LOOKED_AT: usize = 10_000;
const CLEAR: &str = "UPDATE job_summaries SET need = NULL WHERE need IS NOT NULL AND";

pub(crate) struct Waiting {
    pub sequence: i64,
    pub need: Need,
    pub group: Option<String>,
    pub cause_name: Option<String>,
    pub submitted_at: i64,
}

/// `job` has its new publication. A job that a follow-up has superseded stays out.
pub(crate) fn set_need(job: &Job, sequence: i64) -> Statement {
    sql("UPDATE job_summaries SET need = $1 WHERE sequence = $2
         AND NOT EXISTS (SELECT 1 FROM jobs WHERE branch_of = $3 AND branch_of <> id AND jobs.sequence > $2)")
    .optional_text(job.need().map(|(need, _)| need))
    .integer(sequence)
    .text(&job.branch_of)
}

pub(crate) fn clear_one(id: &JobId) -> Statement {
    sql(CLEAR).then("sequence = (SELECT sequence FROM jobs WHERE id = ?)").text(id)
}

/// For the job and for the other variants of its task. Each `except` stays.
pub(crate) fn clear_task(id: &JobId, except: &[Need]) -> Statement {
    let clear = sql(CLEAR).then(
        "sequence IN (SELECT sequence FROM jobs WHERE id = ? UNION ALL
            SELECT other.sequence FROM jobs AS own JOIN jobs AS other ON other.job_group = own.job_group WHERE own.id = ?)
         AND submitter = (SELECT submitter FROM jobs JOIN job_summaries AS own USING (sequence) WHERE jobs.id = ?)",
    );
    let clear = clear.text(id);
    if except.is_empty() { clear } else { clear.then("AND need NOT IN").then_list(except) }
}

/// A new job takes the place of the one that it retries, and of the task that it continues.
pub(super) fn supersede(job: &Job) -> Vec<Statement> {
    if job.state.has_ended() {
        return Vec::new();
    }
    let continued = job.spec.after.iter().filter(|_| job.branch_of != job.id);
    let continued = continued
        .flat_map(|id| [clear_one(id), clear_task(id, &[Need::Approval, Need::Secret, Need::PullRequest])]);
    job.retry_of.iter().map(clear_one).chain(continued).collect()
}

impl super::JobStore {
    pub(crate) async fn need_of(&self, id: &JobId) -> StoreResult<Option<Need>> {
        let query = sql(
            "SELECT need FROM jobs JOIN job_summaries USING (sequence) WHERE jobs.id = $1 AND need IS NOT NULL",
        );
        self.db.one(query.text(id), |row| row.parsed(0)).await
    }

    pub(crate) async fn clear_task(&self, id: &JobId, except: &[Need]) -> StoreResult<()> {
        self.db.write(vec![clear_task(id, except)]).await
    }
}

impl VisibleJobs {
    /// Leaves out the work of teams that the reader may see and is not in.
    pub(crate) fn concerning(self, reader: &Principal) -> Self {
        let narrower = Scope::Concerning { person: reader.name.clone(), teams: reader.team_names() };
        Self { scope: if self.scope == Scope::All { narrower } else { self.scope }, ..self }
    }

    /// Newest first, and whether there may be more.
    pub(crate) async fn waiting(&self) -> StoreResult<(Vec<Waiting>, bool)> {
        let query = sql(
            "SELECT sequence, need, job_group, cause_name, submitted_at FROM job_summaries WHERE need IS NOT NULL",
        );
        let query = self
            .scope
            .limit_by(query, "submitter")
            .then(format!("ORDER BY sequence DESC LIMIT {MAX_LOOKED_AT}"));
        let read = self.db.all(query, |row| {
            Ok(Waiting {
                sequence: row.get(0)?,
                need: row.parsed(1)?,
                group: row.get(2)?,
                cause_name: row.get(3)?,
                submitted_at: row.get(4)?,
            })
        });
        read.await.map(|rows| (rows.len() == MAX_LOOKED_AT, rows)).map(|(is_cut, rows)| (rows, is_cut))
    }

    pub(crate) async fn jobs_at(&self, sequences: &[i64]) -> StoreResult<Vec<JobRecord>> {
        let add = |query: Statement, sequence: &i64| query.then(", ?").integer(*sequence);
        let query = sequences
            .iter()
            .fold(sql("SELECT record, publication FROM whole_jobs WHERE sequence IN (0"), add);
        self.db.all(self.scope.limit(query.then(")"), "whole_jobs"), whole_job).await
    }

    /// The oldest that are queued or paused.
    pub(crate) async fn oldest_in(&self, state: JobState, limit: usize) -> StoreResult<Vec<JobRecord>> {
        let query = sql(
            "SELECT record, publication FROM whole_jobs WHERE sequence IN (SELECT sequence FROM jobs WHERE state = $1",
        );
        let query = self.scope.limit(query.text(state), "jobs");
        self.db.all(query.then(format!("ORDER BY sequence LIMIT {limit})")), whole_job).await
    }

    /// Those of the groups that have a variant which has not ended.
    pub(crate) async fn unfinished_groups(&self, groups: &[String]) -> StoreResult<Vec<String>> {
        if groups.is_empty() {
            return Ok(Vec::new());
        }
        let query = sql(
            "SELECT DISTINCT job_group FROM jobs WHERE state || '' IN ('queued', 'running', 'paused') AND job_group IN",
        );
        self.db.all(self.scope.limit(query.then_list(groups), "jobs"), |row| row.get(0)).await
    }

    /// Those of a campaign that need a person, oldest first.
    pub(crate) async fn waiting_of(&self, cause_name: &str) -> StoreResult<Vec<JobId>> {
        let query =
            sql("SELECT id FROM job_summaries WHERE need IS NOT NULL AND cause_name = $1").text(cause_name);
        self.db
            .all(self.scope.limit_by(query, "submitter").then("ORDER BY sequence"), |row| row.parsed(0))
            .await
    }
}
