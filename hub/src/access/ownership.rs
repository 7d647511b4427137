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
    pub team: Option<Name>,
}

impl From<&Job> for Ownership {
    fn from(job: &Job) -> Self {
        let repository = job.spec.source.as_ref().map(|source| source.repository.clone());
        Self {
            owner: job.submitter.clone(),
            repository,
            since: job.submitted_at.as_millisecond(),
            team: job.team.clone(),
        }
    }
}

#[derive(Clone, PartialEq)]
pub(crate) enum Scope {
    All,
    /// What concerns somebody who may read all: their own jobs, their teams', and those of no team.
    Concerning {
        person: Name,
        teams: Vec<Name>,
    },
    /// A person's own jobs, those of their teams, and those of the repositories that list them.
    Of {
        person: Name,
        owns_since: i64,
        teams: Vec<Name>,
    },
}

impl Scope {
    /// Adds the condition for a table that has `repository`, `team`, `submitted_at` and that column for the submitter.
    pub(crate) fn limit_by(&self, query: Statement, submitter: &str) -> Statement {
        let (query, teams) = match self {
            Self::All => return query,
            Self::Concerning { person, teams } => {
                (query.then(format!("AND (team IS NULL OR {submitter} = ?")).text(person), teams)
            }
            Self::Of { person, owns_since, teams } => {
                let listed = "repository IN (SELECT repository FROM repository_users WHERE person = ?)";
                let query = query.then(format!("AND ({listed} OR ({submitter} = ?")).text(person);
                (query.then("AND submitted_at >= ? AND team IS NULL)").integer(*owns_since), teams)
            }
        };
        if teams.is_empty() { query } else { query.then("OR team IN").then_list(teams) }.then(")")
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
