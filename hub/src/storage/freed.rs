//! Notes what has been freed, and deletes a blob only after the database has let go of it.

use crate::storage::Db;
use crate::storage::blobs::{Blobs, Key};
use crate::storage::db::engine::{Statement, sql};
use crate::storage::db::{StoreResult, timestamp};
use jiff::Timestamp;
use muster_common::Error;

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

#[derive(Clone)]
pub(crate) struct Freed {
    db: Db,
    blobs: Blobs,
}

impl Freed {
    pub(crate) fn new(db: Db, blobs: Blobs) -> Self {
        Self { db, blobs }
    }

    /// Fails if the blob has been freed.
    pub(crate) async fn check_kept(&self, key: &Key, what: &str) -> Result<(), Error> {
        let Some(at) = self.blob_freed_at(key).await? else { return Ok(()) };
        Err(Error::refused(format!("the hub freed {what} at {at:.0}, for its age (`keep_results`)"))
            .hint("work that a job left had been pulled or published by then"))
    }

    /// Deletes the files that the database has let go of. Returns false if a backup pins them for now.
    pub(crate) async fn remove_discarded(&self) -> StoreResult<bool> {
        loop {
            let keys = self.discarded_blobs().await?;
            if keys.is_empty() || !self.blobs.remove_unless_pinned(&keys).await? {
                return Ok(keys.is_empty());
            }
            self.forget_discarded(&keys).await?;
        }
    }

    pub(crate) async fn blob_freed_at(&self, key: &Key) -> StoreResult<Option<Timestamp>> {
        self.freed_at(&key.0).await
    }

    pub(crate) async fn freed_at(&self, name: &str) -> StoreResult<Option<Timestamp>> {
        self.db
            .one(sql("SELECT at FROM freed WHERE name = $1").text(name), |row| timestamp(row.get(0)?))
            .await
    }

    pub(crate) async fn free_blobs(&self, keys: &[Key], now: Timestamp) -> StoreResult<()> {
        self.db.write(keys.iter().flat_map(|key| discard_blob(key, now)).collect()).await
    }

    /// One page of the blobs that wait to be removed.
    pub(crate) async fn discarded_blobs(&self) -> StoreResult<Vec<Key>> {
        self.db.all(sql("SELECT blob FROM discarded_blobs LIMIT 1000"), |row| row.get(0).map(Key)).await
    }

    pub(crate) async fn forget_discarded(&self, keys: &[Key]) -> StoreResult<()> {
        let forget = |key: &Key| sql("DELETE FROM discarded_blobs WHERE blob = $1").text(&key.0);
        self.db.write(keys.iter().map(forget).collect()).await
    }
}
