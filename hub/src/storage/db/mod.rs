//! The database, which knows no domain type. All writes go through its one writer. Each capability keeps its own SQL in its own folder.

mod cluster_settings;
mod deferred;
pub(crate) mod engine;

mod leadership;
pub(crate) mod sqlite_copy;

mod transfer;

pub(crate) use engine::Postgres;
pub(crate) use leadership::{Candidate, LeaderLease};
pub(crate) use transfer::Transfer;

use anyhow::Context;
use engine::{Readers, Sqlite, Writer};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum StoreError {
    /// The write's condition did not hold, and nothing was changed.
    #[error("{0}")]
    Conflict(String),
    /// Worth trying again later.
    #[error("the hub's storage failed: {0}")]
    Failed(String),
    /// It will not work until an operator has mended something.
    #[error("{0}")]
    Refused(String),
}

pub(crate) type StoreResult<T> = Result<T, StoreError>;

impl StoreError {
    pub(crate) fn failed(cause: impl Display) -> Self {
        Self::Failed(format!("{cause:#}"))
    }
}

pub(crate) fn timestamp(milliseconds: i64) -> StoreResult<jiff::Timestamp> {
    muster_common::base::wire::timestamp(milliseconds).map_err(StoreError::failed)
}

macro_rules! storage_failures {
    ($($cause:ty),+) => {$(
        impl From<$cause> for StoreError {
            fn from(cause: $cause) -> Self {
                Self::failed(cause)
            }
        }
    )+};
}
storage_failures!(rusqlite::Error, rusqlite::types::FromSqlError, std::io::Error, serde_json::Error);

impl From<StoreError> for muster_common::Error {
    fn from(error: StoreError) -> Self {
        match &error {
            StoreError::Conflict(why) => Self::refused(why.as_str()),
            StoreError::Failed(_) | StoreError::Refused(_) => Self::unavailable(error.to_string()),
        }
        .caused_by(error)
    }
}

#[derive(Clone)]
pub(crate) struct Db {
    readers: Readers,
    writer: Writer,
    leader_lease: Option<Arc<LeaderLease>>,
    deferred: Arc<deferred::Deferred>,
}

impl Db {
    /// A SQLite database. For PostgreSQL, see [`Candidate`].
    pub(crate) async fn open(path: &Path) -> anyhow::Result<Self> {
        let (database, writer) =
            Sqlite::open(path).with_context(|| format!("cannot open the database {}", path.display()))?;
        Ok(Self::new(Readers::Sqlite(database.into()), writer, None))
    }

    /// Applies all the statements or none, and returns once they are on disk.
    pub(crate) async fn write(&self, statements: Vec<engine::Statement>) -> StoreResult<()> {
        self.writer.write(statements).await
    }

    /// Takes what was deleted out of SQLite's files. The database is rewritten only up to that size.
    pub(crate) async fn purge(&self, max_bytes: u64) -> StoreResult<()> {
        let Readers::Sqlite(database) = self.readers.clone() else { return Ok(()) };
        muster_common::base::blocking::run(move || database.purge(max_bytes)).await?
    }

    /// Returns if nothing can be written any more.
    pub(crate) async fn stopped(&self) {
        self.writer.stopped().await
    }

    fn on_postgres(database: &Postgres, leader_lease: Option<Arc<LeaderLease>>) -> Self {
        Self::new(
            Readers::Postgres(database.clone()),
            database.start_writer(leader_lease.clone()),
            leader_lease,
        )
    }

    fn new(readers: Readers, writer: Writer, leader_lease: Option<Arc<LeaderLease>>) -> Self {
        Self { readers, writer, leader_lease, deferred: Arc::default() }
    }
}
