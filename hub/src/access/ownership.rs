//! Whose a job is, and the condition that limits a query to the jobs that somebody may read.

use crate::storage::db::engine::Statement;
use muster_common::base::ids::{Name, RepositoryId};
use muster_common::job::Job;

/// What decides who may act on a job or a schedule.
#[derive(Clone)]
pub(crate) struct Ownership {
    pub owner: Name,
    pub repository: Option<RepositoryId>,
    /// When it was made, in milliseconds. The name may have passed to somebody else since.
    pub since: i64,
}

impl From<&Job> for Ownership {
    fn from(job: &Job) -> Self {
        let repository = job.spec.source.as_ref().map(|source| source.repository.clone());
        Self { owner: job.submitter.clone(), repository, since: job.submitted_at.as_millisecond() }
    }
}

#[derive(Clone, PartialEq)]
pub(crate) enum Scope {
    All,
    /// A person's own jobs, and those of the repositories that list them.
    Of {
        person: Name,
        owns_since: i64,
    },
}

impl Scope {
    /// Adds the condition for a table that has `repository`, `submitted_at` and that column for the submitter.
    pub(crate) fn limit_by(&self, query: Statement, submitter: &str) -> Statement {
        let Self::Of { person, owns_since } = self else { return query };
        let listed = "repository IN (SELECT repository FROM repository_users WHERE person = ?)";
        let query = query.then(format!("AND ({listed} OR ({submitter} = ?")).text(person);
        query.then("AND submitted_at >= ?))").integer(*owns_since)
    }

    /// Adds the condition for a table that has each job's `sequence`.
    pub(crate) fn limit(&self, query: Statement, table: &str) -> Statement {
        if *self == Self::All {
            return query;
        }
        let query = query.then(format!(
            "AND EXISTS (SELECT 1 FROM job_summaries AS own WHERE own.sequence = {table}.sequence"
        ));
        self.limit_by(query, "submitter").then(")")
    }
}
