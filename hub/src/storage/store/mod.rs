//! The database. All writes go through its one writer. Each capability keeps its own SQL in its own folder.

mod audit;
mod cluster_settings;
pub(crate) mod engine;
pub(crate) mod events;
mod leadership;
pub(crate) mod sqlite_copy;
#[cfg(test)]
mod tests;
mod transfer;

pub(crate) use audit::AuditRow;
pub(crate) use engine::Postgres;
pub(crate) use leadership::{Candidate, LeaderLease};
pub(crate) use transfer::Transfer;

use anyhow::Context;
use engine::{Readers, Sqlite, Writer};
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use tokio::sync::Notify;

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

impl From<StoreError> for tonic::Status {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Conflict(why) => Self::failed_precondition(why),
            StoreError::Failed(_) | StoreError::Refused(_) => {
                tracing::error!("{error}");
                Self::unavailable(error.to_string())
            }
        }
    }
}

#[derive(Clone)]
pub(crate) struct Store {
    pub(crate) readers: Readers,
    pub(crate) writer: Writer,
    leader_lease: Option<Arc<LeaderLease>>,
    pub(crate) key_holders: Arc<crate::access::key_holders::KeyHolders>,
    pub(crate) publications_changed: Arc<Notify>,
    pub(crate) events_written: tokio::sync::watch::Sender<()>,
    audit: Arc<audit::AuditQueue>,
}

impl Store {
    /// A SQLite database. For PostgreSQL, see [`Candidate`].
    pub(crate) async fn open(path: &Path) -> anyhow::Result<Self> {
        let (database, writer) =
            Sqlite::open(path).with_context(|| format!("cannot open the database {}", path.display()))?;
        let store = Self::new(Readers::Sqlite(database.into()), writer, None);
        store.count_audit_entries().await?;
        Ok(store)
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
        Self {
            readers,
            writer,
            leader_lease,
            key_holders: Arc::default(),
            publications_changed: Arc::default(),
            events_written: Default::default(),
            audit: Arc::default(),
        }
    }
}
