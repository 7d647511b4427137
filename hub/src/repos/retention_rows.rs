//! Rows about which results people have, and what has been freed.

use crate::storage::blobs::Key;
use crate::storage::store::engine::{Statement, sql};
use crate::storage::store::{Store, StoreResult, timestamp};
use jiff::Timestamp;
use muster_common::base::ids::JobId;
use muster_common::base::wire;
use muster_common::job::report::Work;

fn commits(work: &Work) -> String {
    wire::strings(work.tips()).join(" ")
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

pub(crate) fn discard_blob(Key(key): &Key, now: Timestamp) -> [Statement; 2] {
    [
        sql("INSERT INTO discarded_blobs (blob) VALUES ($1) ON CONFLICT DO NOTHING").text(key),
        note_freed(key, now),
    ]
}

pub(crate) fn note_freed(name: &str, now: Timestamp) -> Statement {
    sql("INSERT INTO freed (name, at) VALUES ($1, $2) ON CONFLICT DO NOTHING")
        .text(name)
        .integer(now.as_millisecond())
}

impl Store {
    /// All of `work` is somewhere else as well.
    pub(crate) async fn mark_collected(&self, job: &JobId, work: &Work, now: Timestamp) -> StoreResult<()> {
        let upsert = sql("INSERT INTO collected (job, commits, at) VALUES ($1, $2, $3)
             ON CONFLICT (job) DO UPDATE SET commits = excluded.commits, at = excluded.at");
        self.writer.write(vec![upsert.text(job).text(commits(work)).integer(now.as_millisecond())]).await
    }

    /// `None` too if the job has gained work since.
    pub(crate) async fn collected_at(&self, job: &JobId, work: &Work) -> StoreResult<Option<Timestamp>> {
        let query = sql("SELECT at FROM collected WHERE job = $1 AND commits = $2");
        self.readers.one(query.text(job).text(commits(work)), |row| timestamp(row.get(0)?)).await
    }

    pub(crate) async fn blob_freed_at(&self, key: &Key) -> StoreResult<Option<Timestamp>> {
        self.freed_at(&key.0).await
    }

    pub(crate) async fn log_freed_at(&self, job: &JobId) -> StoreResult<Option<Timestamp>> {
        self.freed_at(&log_of(job)).await
    }

    pub(crate) async fn freed_at(&self, name: &str) -> StoreResult<Option<Timestamp>> {
        self.readers
            .one(sql("SELECT at FROM freed WHERE name = $1").text(name), |row| timestamp(row.get(0)?))
            .await
    }

    /// Of all the job's attempts.
    pub(crate) async fn log_size(&self, job: &JobId) -> StoreResult<u64> {
        let query = sql("SELECT CAST(COALESCE(SUM(length), 0) AS BIGINT) FROM log_chunks WHERE job = $1");
        self.readers.total(query.text(job), |row| row.number(0)).await
    }

    pub(crate) async fn free_logs(&self, jobs: &[JobId], now: Timestamp) -> StoreResult<()> {
        let free = |job| discard_log(job).into_iter().chain([note_freed(&log_of(job), now)]);
        self.writer.write(jobs.iter().flat_map(free).collect()).await
    }

    pub(crate) async fn free_blobs(&self, keys: &[Key], now: Timestamp) -> StoreResult<()> {
        self.writer.write(keys.iter().flat_map(|key| discard_blob(key, now)).collect()).await
    }

    /// One page of the blobs that wait to be removed.
    pub(crate) async fn discarded_blobs(&self) -> StoreResult<Vec<Key>> {
        self.readers.all(sql("SELECT blob FROM discarded_blobs LIMIT 1000"), |row| row.get(0).map(Key)).await
    }

    pub(crate) async fn forget_discarded(&self, keys: &[Key]) -> StoreResult<()> {
        let forget = |key: &Key| sql("DELETE FROM discarded_blobs WHERE blob = $1").text(&key.0);
        self.writer.write(keys.iter().map(forget).collect()).await
    }
}
