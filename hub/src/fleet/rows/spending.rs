//! Rows of what jobs have used. Each repeats a booking in a job's record, so that it can be found by its day.

use super::VisibleJobs;
use crate::fleet::{JobRecord, UsageEntry};
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Row, Statement, sql};
use jiff::civil::Date;
use muster_common::base::ids::{JobId, Name, RepositoryId};

pub(crate) struct SpendingRow {
    pub job: JobId,
    pub person: Name,
    pub repository: Option<RepositoryId>,
    pub booking: UsageEntry,
}

pub(crate) fn upserts(JobRecord { job, spending, .. }: &JobRecord) -> StoreResult<Vec<Statement>> {
    let upsert = |(number, booking): (u32, &UsageEntry)| {
        Ok(sql("INSERT INTO spending (job, number, day, person, repository, booking, submitted_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7)
             ON CONFLICT (job, number) DO UPDATE SET booking = excluded.booking")
        .text(&job.id)
        .integer(number)
        .text(booking.day)
        .text(&job.submitter)
        .optional_text(job.spec.source.as_ref().map(|source| &source.repository))
        .text(serde_json::to_string(booking)?)
        .integer(job.submitted_at.as_millisecond()))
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
                repository: row.optional("repository")?,
                booking: row.json("booking")?,
            })
        };
        self.db.all(query, spending).await
    }
}
