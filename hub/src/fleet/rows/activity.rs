//! How many jobs came, started and ended in each stretch of time. Every figure is read from an index alone.

use super::VisibleJobs;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Row, sql};
use jiff::Timestamp;

/// The jobs that passed one point of their lives during a stretch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub jobs: i64,
    /// The sum of how long before the stretch's end each did, in milliseconds.
    pub early_by: i64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct TimeBucket {
    pub submitted: Counts,
    pub dequeued: Counts,
    pub finished: Counts,
    pub succeeded: i64,
    pub cancelled: i64,
    /// Of the jobs that finished, in millionths of a dollar.
    pub cost: i64,
}

/// What is summed, and over which point of a job's life.
const POINTS: [(&str, &str); 3] = [
    ("submitted_at", ""),
    ("dequeued_at", ""),
    (
        "finished_at",
        ", COUNT(*) FILTER (WHERE state = 'succeeded'), COUNT(*) FILTER (WHERE state = 'cancelled'),
         CAST(COALESCE(SUM(cost), 0) AS BIGINT)",
    ),
];

fn bucket(row: &Row) -> StoreResult<TimeBucket> {
    let passing = |at: usize| StoreResult::Ok(Counts { jobs: row.get(at)?, early_by: row.get(at + 1)? });
    Ok(TimeBucket {
        submitted: passing(0)?,
        dequeued: passing(2)?,
        finished: passing(4)?,
        succeeded: row.get(6)?,
        cancelled: row.get(7)?,
        cost: row.get(8)?,
    })
}

impl VisibleJobs {
    /// Between two times in milliseconds.
    pub(crate) async fn bucket(&self, from: i64, to: i64) -> StoreResult<TimeBucket> {
        let mut query = sql("SELECT * FROM").integer(from).integer(to);
        for (index, (point, more)) in POINTS.into_iter().enumerate() {
            query = query.then(format!(
        "{} (SELECT COUNT(*), CAST(COALESCE(SUM($2 - {point}), 0) AS BIGINT) {more} FROM job_summaries
                 WHERE {point} >= $1 AND {point} < $2",
        if index == 0 { "" } else { "," }
    ));
            query = self.scope.limit_by(query, "submitter").then(format!(") AS {point}"));
        }
        self.db.total(query, bucket).await
    }

    /// How many jobs are queued, and how many are running or paused.
    pub(crate) async fn unfinished_counts(&self) -> StoreResult<(i64, i64)> {
        let query =
            sql("SELECT COUNT(*) FILTER (WHERE state = 'queued'), COUNT(*) FILTER (WHERE state <> 'queued')
             FROM jobs WHERE state IN ('queued', 'running', 'paused')");
        let query = self.scope.limit(query, "jobs");
        self.db.total(query, |row| Ok((row.get(0)?, row.get(1)?))).await
    }

    pub(crate) async fn first_submission(&self) -> StoreResult<Option<Timestamp>> {
        let query =
            self.scope.limit_by(sql("SELECT MIN(submitted_at) FROM job_summaries WHERE TRUE"), "submitter");
        let first: Option<i64> = self.db.total(query, |row| row.get(0)).await?;
        Ok(first.and_then(|at| Timestamp::from_millisecond(at).ok()))
    }
}
