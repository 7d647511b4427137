//! Rows of what jobs have used. Each repeats a booking in a job's record, so that it can be found by its day.

use super::VisibleJobs;
use crate::fleet::{JobRecord, UsageEntry};
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Row, Statement, sql};
use jiff::civil::Date;
use muster_common::agent::usage::Money;
use muster_common::base::ids::{JobId, Name, RepositoryId};

pub(crate) struct SpendingRow {
    pub job: JobId,
    pub person: Name,
    pub team: Option<Name>,
    pub repository: Option<RepositoryId>,
    pub booking: UsageEntry,
}

/// The sum of one day's bookings of one team, person, repository and agent.
pub(crate) struct DayTotal {
    pub day: Date,
    pub repository: Option<RepositoryId>,
    pub agent: Option<String>,
    pub person: Name,
    pub team: Option<Name>,
    pub cost: Money,
    pub tokens: u64,
    /// Whether something was not counted, or has no price.
    pub is_partial: bool,
    /// The jobs whose last booking is among these. So a sum from any day to the present counts each job once.
    pub jobs: u64,
    /// The same, among the bookings of this agent.
    pub jobs_of_agent: u64,
}

/// Small enough for the sum of any number of them.
fn summable(amount: u64) -> i64 {
    amount.min(1 << 40) as i64
}

pub(crate) fn upserts(JobRecord { job, spending, .. }: &JobRecord) -> StoreResult<Vec<Statement>> {
    let upsert = |(number, booking): (u32, &UsageEntry)| {
        let (later, tokens) = (&spending.bookings[number as usize + 1..], booking.usage.tokens());
        Ok(sql("INSERT INTO spending (job, number, day, person, repository, booking, submitted_at,
                 agent, cost, tokens, is_partial, is_last, is_last_of_agent, team)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)
             ON CONFLICT (job, number) DO UPDATE SET booking = excluded.booking, cost = excluded.cost,
                 tokens = excluded.tokens, is_partial = excluded.is_partial, is_last = excluded.is_last,
                 is_last_of_agent = excluded.is_last_of_agent")
        .text(&job.id)
        .integer(number)
        .text(booking.day)
        .text(&job.submitter)
        .optional_text(job.spec.source.as_ref().map(|source| &source.repository))
        .text(serde_json::to_string(booking)?)
        .integer(job.submitted_at.as_millisecond())
        .optional_text(booking.agent.as_ref())
        .integer(summable(booking.cost.unwrap_or_default().0))
        .integer(summable(tokens.map_or(0, |tokens| tokens.total())))
        .integer(tokens.is_none() || !booking.is_priced || booking.usage.is_partial())
        .integer(later.is_empty())
        .integer(later.iter().all(|other| other.agent != booking.agent))
        .optional_text(job.team.as_ref()))
    };
    (0..).zip(&spending.bookings).map(upsert).collect()
}

impl VisibleJobs {
    pub(crate) async fn spending_since(&self, day: Date) -> StoreResult<Vec<SpendingRow>> {
        let query = self.scope.limit_by(sql("SELECT * FROM spending WHERE day >= $1").text(day), "person");
        let spending = |row: &Row| {
            Ok(SpendingRow {
                job: row.parsed("job")?,
                person: row.parsed("person")?,
                team: row.optional("team")?,
                repository: row.optional("repository")?,
                booking: row.json("booking")?,
            })
        };
        self.db.all(query, spending).await
    }

    /// It reads only the index `spending_by_day`, whose order it follows.
    pub(crate) async fn day_totals_since(&self, day: Date) -> StoreResult<Vec<DayTotal>> {
        let query = sql(
            "SELECT day, repository, agent, person, CAST(SUM(cost) AS BIGINT), CAST(SUM(tokens) AS BIGINT),
                 MAX(is_partial), CAST(SUM(is_last) AS BIGINT), CAST(SUM(is_last_of_agent) AS BIGINT), team
             FROM spending WHERE day >= $1",
        );
        let query = self
            .scope
            .limit_by(query.text(day), "person")
            .then("GROUP BY day, team, repository, agent, person");
        let total = |row: &Row| {
            Ok(DayTotal {
                day: row.parsed(0)?,
                repository: row.optional(1)?,
                agent: row.get(2)?,
                person: row.parsed(3)?,
                cost: Money(row.number(4)?),
                tokens: row.number(5)?,
                is_partial: row.get::<i64>(6)? > 0,
                jobs: row.number(7)?,
                jobs_of_agent: row.number(8)?,
                team: row.optional(9)?,
            })
        };
        self.db.all(query, total).await
    }
}

/// How many pull requests of agents were merged.
pub(crate) struct Merges {
    pub team: Option<Name>,
    pub repository: Option<muster_common::base::ids::RepositoryId>,
    pub agent: Option<String>,
    pub person: Name,
    pub count: u64,
}

impl VisibleJobs {
    /// Those whose last job was submitted on that day or later.
    pub(crate) async fn merges_since(&self, first: jiff::civil::Date) -> StoreResult<Vec<Merges>> {
        let since =
            first.to_zoned(jiff::tz::TimeZone::UTC).map_or(0, |start| start.timestamp().as_millisecond());
        let query = sql("SELECT team, repository, agent, submitter, COUNT(*)
             FROM pull_requests CROSS JOIN jobs CROSS JOIN job_summaries
             WHERE pull_requests.state = 'merged' AND jobs.id = job AND job_summaries.sequence = jobs.sequence
                 AND agent IS NOT NULL AND submitted_at >= $1");
        let query = self
            .scope
            .limit_by(query.integer(since), "submitter")
            .then("GROUP BY team, repository, agent, submitter");
        let read = |row: &crate::storage::db::engine::Row| {
            Ok(Merges {
                team: row.optional(0)?,
                repository: row.optional(1)?,
                agent: row.get(2)?,
                person: row.parsed(3)?,
                count: row.number(4)?,
            })
        };
        self.db.all(query, read).await
    }
}
