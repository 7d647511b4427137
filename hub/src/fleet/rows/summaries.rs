//! Finding jobs among very many, by a small row for each that repeats parts of its record.

use super::VisibleJobs;
use crate::fleet::JobRecord;
use crate::fleet::rows::jobs::whole_job;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Statement, Value, sql};
use jiff::Timestamp;
use muster_common::job::JobState;
use muster_common::job::spec::StepKind;

const SEARCHED_CHARACTERS: usize = 240;

const UNREVIEWED: &str = "has_result AND state = 'succeeded' AND NOT EXISTS (SELECT 1 FROM collected WHERE job = job_summaries.id)";

/// What is unset matches every job.
#[derive(Default)]
pub(crate) struct JobFilter {
    pub states: Vec<JobState>,
    pub node: Option<String>,
    pub submitter: Option<String>,
    /// Each is an id, or a name in lower case.
    pub repositories: Vec<String>,
    pub agent: Option<String>,
    /// The kind or the name of its cause, or `person`.
    pub cause: Option<String>,
    pub group: Option<String>,
    /// Each must start the job's id, or be in what it runs.
    pub words: Vec<String>,
    /// Only results that nobody has pulled or published.
    pub is_unreviewed: bool,
    /// Only those whose publication waits for approval.
    pub has_secret: bool,
}

/// Where a page of jobs is, by their sequence numbers.
#[derive(Clone, Copy)]
pub(crate) enum Cursor {
    Before(i64),
    After(i64),
}

/// What a person has typed for a repository, as [`JobFilter`] takes it. A URL stands for its path.
pub(crate) fn repository_key(typed: &str) -> String {
    let canonical =
        muster_common::git::url::canonical(typed).filter(|_| muster_common::git::url::is_remote(typed));
    canonical
        .as_deref()
        .and_then(|url| url.split_once('/'))
        .map_or(typed.trim(), |(_, path)| path)
        .to_lowercase()
}

fn with_names(statement: Statement, job: &muster_common::job::Job) -> Statement {
    let agent = job.spec.tasks().next().map(|(_, task)| &task.name);
    let statement = statement.optional_text(agent).optional_text(job.spec.group.as_ref());
    statement.optional_text(job.repository_name.as_ref().map(|name| name.to_lowercase()))
}

/// For a job of an earlier release.
pub(super) fn fill_in(record: &JobRecord) -> Statement {
    let update =
        sql("UPDATE job_summaries SET agent = $1, job_group = $2, repository_name = $3 WHERE sequence = $4");
    with_names(update, &record.job).integer(record.sequence)
}

fn words(record: &JobRecord) -> String {
    let spec = &record.job.spec;
    let of_kind = |is_main: bool| {
        let steps = spec.steps.iter();
        steps.filter(move |step| matches!(step.kind, StepKind::Agent | StepKind::Command) == is_main)
    };
    let parts = of_kind(true).chain(of_kind(false)).flat_map(|step| {
        let task = step
            .agent
            .iter()
            .flat_map(|task| [&task.name].into_iter().chain(&task.model).chain([&task.prompt]));
        step.command.iter().chain(task)
    });
    let characters = parts.flat_map(|part| part.chars().chain([' ']));
    characters.take(SEARCHED_CHARACTERS).flat_map(char::to_lowercase).collect()
}

/// A job that was dealt with needs a person again only if it has come to another end, or has gained a result.
macro_rules! changes {
    () => {
        "SET state = $2, node = $3, has_result = $4, cost = $5, dequeued_at = $6, finished_at = $7,
         need = CASE WHEN job_summaries.state = $2 AND job_summaries.has_result = $4 THEN job_summaries.need ELSE $8 END"
    };
}

/// Adds the values of `changes!`, after the job's sequence number.
fn with_changes(statement: Statement, JobRecord { job, sequence, .. }: &JobRecord) -> Statement {
    let time = |known: Option<Timestamp>, is_set: bool| {
        Value::Integer(is_set.then(|| known.unwrap_or(job.submitted_at).as_millisecond()))
    };
    statement
        .integer(*sequence)
        .text(job.state)
        .optional_text(job.node.as_ref())
        .value(Value::Boolean(job.work.commit.is_some()))
        // Small enough for the sum of any number of them.
        .integer(job.cost.map_or(0, |cost| cost.0.min(1 << 40)) as i64)
        .value(time(job.started_at.or(job.finished_at), job.state != JobState::Queued))
        .value(time(job.finished_at, job.state.has_ended()))
        .optional_text(job.need().map(|(need, _)| need))
}

pub(super) fn update(record: &JobRecord) -> Statement {
    with_changes(sql(concat!("UPDATE job_summaries ", changes!(), " WHERE sequence = $1")), record)
}

pub(super) fn upsert(record: &JobRecord) -> Statement {
    let job = &record.job;
    let upsert = sql(concat!(
        "INSERT INTO job_summaries (sequence, state, node, has_result, cost, dequeued_at, finished_at, need,
             id, submitter, repository, submitted_at, words, cause, cause_name, team, agent, job_group, repository_name)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19)
         ON CONFLICT (sequence) DO UPDATE ",
        changes!()
    ));
    let upsert = with_changes(upsert, record)
        .text(&job.id)
        .text(&job.submitter)
        .optional_text(job.spec.source.as_ref().map(|source| &source.repository))
        .integer(job.submitted_at.as_millisecond())
        .text(words(record))
        .optional_text(job.cause.as_ref().map(|cause| cause.kind))
        .optional_text(job.cause.as_ref().and_then(|cause| cause.name.as_ref()))
        .optional_text(job.team.as_ref());
    with_names(upsert, job)
}

/// A query for whole jobs, to be followed by one for their sequence numbers.
fn jobs_among(select: &str) -> Statement {
    sql(format!("SELECT record, publication FROM whole_jobs WHERE sequence IN ({select}"))
}

impl VisibleJobs {
    /// Newest first.
    async fn fetch_jobs(&self, query: Statement, limit: usize) -> StoreResult<Vec<JobRecord>> {
        self.db.all(query.then(format!("LIMIT {limit}) ORDER BY sequence DESC")), whole_job).await
    }

    pub(crate) async fn search_jobs(
        &self,
        filter: &JobFilter,
        cursor: Cursor,
        limit: usize,
    ) -> StoreResult<Vec<JobRecord>> {
        let (side, sequence, order) = match cursor {
            Cursor::Before(sequence) => ("<", sequence, "DESC"),
            Cursor::After(sequence) => (">", sequence, "ASC"),
        };
        let mut query = jobs_among(&format!("SELECT sequence FROM job_summaries WHERE sequence {side} $1"))
            .integer(sequence);
        if !filter.states.is_empty() {
            query = query.then("AND state IN").then_list(&filter.states);
        }
        for (column, value) in [
            ("node", &filter.node),
            ("submitter", &filter.submitter),
            ("agent", &filter.agent),
            ("job_group", &filter.group),
        ] {
            if let Some(value) = value {
                query = query.then(format!("AND {column} = ?")).text(value);
            }
        }
        if !filter.repositories.is_empty() {
            query = query.then("AND (repository IN").then_list(&filter.repositories);
            // Anybody can name a folder like another repository's id.
            let names = filter
                .repositories
                .iter()
                .filter(|key| key.parse::<muster_common::base::ids::RepositoryId>().is_err());
            query =
                names.fold(query, |query, name| query.then("OR repository_name = ?").text(name)).then(")");
        }
        if let Some(cause) = &filter.cause {
            query = query.then("AND (COALESCE(cause, 'person') = ? OR cause_name = ?)").text(cause);
        }
        for word in &filter.words {
            let word = word.to_lowercase().replace('!', "!!").replace('%', "!%").replace('_', "!_");
            query = query.then("AND (words LIKE ? ESCAPE '!'").text(format!("%{word}%"));
            query = query.then("OR id LIKE ? ESCAPE '!')").text(format!("{word}%"));
        }
        if filter.is_unreviewed {
            query = query.then(format!("AND {UNREVIEWED}"));
        }
        if filter.has_secret {
            query = query.then("AND id IN (SELECT job FROM publications WHERE awaits_approval)");
        }
        self.fetch_jobs(
            self.scope.limit_by(query, "submitter").then(format!("ORDER BY sequence {order}")),
            limit,
        )
        .await
    }

    /// Those that ended last on a node.
    pub(crate) async fn jobs_ended_since(
        &self,

        since: Timestamp,
        limit: usize,
    ) -> StoreResult<Vec<JobRecord>> {
        let select = "SELECT sequence FROM job_summaries WHERE node IS NOT NULL AND finished_at >= $1";
        let query = self.scope.limit_by(jobs_among(select).integer(since.as_millisecond()), "submitter");
        self.fetch_jobs(query.then("ORDER BY finished_at DESC"), limit).await
    }

    /// Running or paused.
    pub(crate) async fn jobs_under_way(&self, limit: usize) -> StoreResult<Vec<JobRecord>> {
        let query = jobs_among("SELECT sequence FROM jobs WHERE state IN ('running', 'paused')");
        self.fetch_jobs(self.scope.limit(query, "jobs"), limit).await
    }

    /// Jobs under way that have been denied something, the newest of them.
    pub(crate) async fn jobs_with_denials(&self, limit: usize) -> StoreResult<Vec<JobRecord>> {
        let select = "SELECT sequence FROM jobs WHERE state IN ('running', 'paused')
            AND EXISTS (SELECT 1 FROM egress WHERE job = jobs.id AND has_denials)";
        self.fetch_jobs(self.scope.limit(jobs_among(select), "jobs").then("ORDER BY sequence DESC"), limit)
            .await
    }

    /// The last job of each repository that has had one lately.
    pub(crate) async fn last_jobs_of_repositories(&self, limit: usize) -> StoreResult<Vec<JobRecord>> {
        let select = "SELECT MAX(sequence) FROM job_summaries
            WHERE repository IS NOT NULL AND sequence > (SELECT MAX(sequence) - 10000 FROM job_summaries)";
        let query = self.scope.limit_by(jobs_among(select), "submitter");
        self.fetch_jobs(query.then("GROUP BY repository ORDER BY 1 DESC"), limit).await
    }
}
