//! The index of log chunks.

use super::Logs;
use crate::fleet::rows::outcomes::LastRows;
use crate::storage::db::engine::{Statement, Value, sql};
use crate::storage::db::{StoreResult, timestamp};
use crate::storage::freed::note_freed;
use jiff::Timestamp;
use muster_common::Error;
use muster_common::base::ids::{AttemptId, JobId};
use std::ops::Range;

pub(crate) enum ChunkContent {
    Inline(Vec<u8>),
    Blob(String),
}

impl LastRows {
    /// Adds as much of these frames as the log lacks by then: a call that was given up may still add some of them.
    pub(crate) fn end_log(&mut self, attempt: &AttemptId, offset: u64, frames: Vec<u8>) {
        let insert = sql("INSERT INTO log_chunks (job, attempt, start, length, data, received_at)
             SELECT $1, $2, stored, $4 - stored, substr($5, CAST(stored - $3 + 1 AS INTEGER)), $6
             FROM (SELECT COALESCE((SELECT start + length FROM log_chunks WHERE job = $1 AND attempt = $2
                                    ORDER BY start DESC LIMIT 1), 0) AS stored) AS log
             WHERE stored >= $3 AND stored < $4");
        let (start, end) = (offset as i64, offset as i64 + frames.len() as i64);
        let insert = insert.text(&attempt.job).integer(attempt.number).integer(start).integer(end);
        self.0.push(insert.value(Value::Bytes(Some(frames))).integer(crate::clock::now().as_millisecond()));
    }
}

impl Logs {
    pub(crate) async fn log_length(&self, attempt: &AttemptId) -> StoreResult<u64> {
        let query = sql(
            "SELECT start + length FROM log_chunks WHERE job = $1 AND attempt = $2 ORDER BY start DESC LIMIT 1",
        );
        let query = query.text(&attempt.job).integer(attempt.number);
        Ok(self.db.one(query, |row| row.number(0)).await?.unwrap_or(0))
    }

    /// Where the chunk that holds this offset starts.
    pub(crate) async fn log_chunk_start(&self, attempt: &AttemptId, offset: u64) -> StoreResult<u64> {
        let query = sql(
            "SELECT start FROM log_chunks WHERE job = $1 AND attempt = $2 AND start <= $3 ORDER BY start DESC LIMIT 1",
        );
        let query = query
            .text(&attempt.job)
            .integer(attempt.number)
            .integer(i64::try_from(offset).unwrap_or(i64::MAX));
        Ok(self.db.one(query, |row| row.number(0)).await?.unwrap_or(0))
    }

    pub(crate) async fn add_log_chunk(
        &self,
        attempt: &AttemptId,
        start: u64,
        length: u64,
        content: ChunkContent,
    ) -> StoreResult<()> {
        let (data, blob) = match content {
            ChunkContent::Inline(data) => (Some(data), None),
            ChunkContent::Blob(key) => (None, Some(key)),
        };
        let insert = sql("INSERT INTO log_chunks (job, attempt, start, length, data, blob, received_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING")
        .text(&attempt.job)
        .integer(attempt.number)
        .integer(start as i64)
        .integer(length as i64)
        .value(Value::Bytes(data))
        .optional_text(blob)
        .integer(crate::clock::now().as_millisecond());
        self.db.write(vec![insert.or_conflict("the log has a chunk at that offset")]).await
    }

    /// When each chunk that holds a part of the range came, with its start. An earlier release kept no times.
    pub(super) async fn log_times(
        &self,
        attempt: &AttemptId,
        range: Range<u64>,
    ) -> StoreResult<Vec<(u64, Timestamp)>> {
        let query = sql("SELECT start, received_at FROM log_chunks
             WHERE job = $1 AND attempt = $2 AND start >= $3 AND start < $4 AND received_at IS NOT NULL ORDER BY start");
        let [start, end] = [self.log_chunk_start(attempt, range.start).await?, range.end]
            .map(|offset| i64::try_from(offset).unwrap_or(i64::MAX));
        let query = query.text(&attempt.job).integer(attempt.number).integer(start).integer(end);
        self.db.all(query, |row| Ok((row.number(0)?, timestamp(row.get(1)?)?))).await
    }

    /// The first chunks of those that start in the `span` bytes from `offset` on, each with its start and its length.
    pub(crate) async fn log_chunks(
        &self,
        attempt: &AttemptId,
        offset: u64,
        span: u32,
    ) -> StoreResult<Vec<(u64, u64, ChunkContent)>> {
        let query = sql("SELECT start, data, blob, length FROM log_chunks
             WHERE job = $1 AND attempt = $2 AND start >= $3 AND start < $4 ORDER BY start LIMIT 256");
        let offset = i64::try_from(offset).unwrap_or(i64::MAX);
        let query = query.text(&attempt.job).integer(attempt.number);
        self.db
            .by_key(query.integer(offset).integer(offset.saturating_add(span.into())), |row| {
                let content = match row.get(2)? {
                    Some(key) => ChunkContent::Blob(key),
                    None => ChunkContent::Inline(row.get(1)?),
                };
                Ok((row.number(0)?, row.number(3)?, content))
            })
            .await
    }
}

fn log_of(job: &JobId) -> String {
    format!("log of {job}")
}

/// Deletes a job's log, and leaves its blobs to be removed.
pub(crate) fn discard_log(job: &JobId) -> [Statement; 2] {
    let discard = "INSERT INTO discarded_blobs (blob)
        SELECT blob FROM log_chunks WHERE job = $1 AND blob IS NOT NULL ON CONFLICT DO NOTHING";
    [sql(discard).text(job), sql("DELETE FROM log_chunks WHERE job = $1").text(job)]
}

impl Logs {
    pub(crate) async fn log_freed_at(&self, job: &JobId) -> StoreResult<Option<Timestamp>> {
        self.freed.freed_at(&log_of(job)).await
    }

    /// Of all the job's attempts.
    pub(crate) async fn log_size(&self, job: &JobId) -> StoreResult<u64> {
        let query = sql("SELECT CAST(COALESCE(SUM(length), 0) AS BIGINT) FROM log_chunks WHERE job = $1");
        self.db.total(query.text(job), |row| row.number(0)).await
    }

    pub(crate) async fn free_logs(&self, jobs: &[JobId], now: Timestamp) -> StoreResult<()> {
        let free = |job| discard_log(job).into_iter().chain([note_freed(&log_of(job), now)]);
        self.db.write(jobs.iter().flat_map(free).collect()).await
    }

    pub(crate) async fn check_kept(&self, job: &JobId) -> Result<(), Error> {
        let Some(at) = self.log_freed_at(job).await? else { return Ok(()) };
        Err(Error::refused(format!(
            "the hub freed the log of job {job} at {at:.0}, for its age (`keep_logs`)"
        )))
    }
}
