//! The index of log chunks.

use crate::fleet::rows::outcomes::LastRows;
use crate::storage::store::engine::{Value, sql};
use crate::storage::store::{Store, StoreResult};
use muster_common::base::ids::AttemptId;

pub(crate) enum ChunkContent {
    Inline(Vec<u8>),
    Blob(String),
}

impl LastRows {
    /// Adds as much of these frames as the log lacks by then: a call that was given up may still add some of them.
    pub(crate) fn end_log(&mut self, attempt: &AttemptId, offset: u64, frames: Vec<u8>) {
        let insert = sql("INSERT INTO log_chunks (job, attempt, start, length, data)
             SELECT $1, $2, stored, $4 - stored, substr($5, CAST(stored - $3 + 1 AS INTEGER))
             FROM (SELECT COALESCE((SELECT start + length FROM log_chunks WHERE job = $1 AND attempt = $2
                                    ORDER BY start DESC LIMIT 1), 0) AS stored) AS log
             WHERE stored >= $3 AND stored < $4");
        let (start, end) = (offset as i64, offset as i64 + frames.len() as i64);
        let insert = insert.text(&attempt.job).integer(attempt.number).integer(start).integer(end);
        self.0.push(insert.value(Value::Bytes(Some(frames))));
    }
}

impl Store {
    pub(crate) async fn log_length(&self, attempt: &AttemptId) -> StoreResult<u64> {
        let query = sql(
            "SELECT start + length FROM log_chunks WHERE job = $1 AND attempt = $2 ORDER BY start DESC LIMIT 1",
        );
        let query = query.text(&attempt.job).integer(attempt.number);
        Ok(self.readers.one(query, |row| row.number(0)).await?.unwrap_or(0))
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
        Ok(self.readers.one(query, |row| row.number(0)).await?.unwrap_or(0))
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
        let insert = sql(
            "INSERT INTO log_chunks (job, attempt, start, length, data, blob) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT DO NOTHING",
        )
        .text(&attempt.job)
        .integer(attempt.number)
        .integer(start as i64)
        .integer(length as i64)
        .value(Value::Bytes(data))
        .optional_text(blob);
        self.writer.write(vec![insert.or_conflict("the log has a chunk at that offset")]).await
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
        self.readers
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
