//! Statements that wait in memory until another write takes them along, so that they cost no flush of their own.

use super::engine::Statement;
use super::{Db, StoreResult};
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::sync::Notify;

/// This many wait only while the database takes no writes, and so no changes either.
const MAX_WAITING: usize = 50_000;

#[derive(Default)]
pub(super) struct Deferred {
    waiting: Mutex<BTreeMap<i64, Arc<Statement>>>,
    added: Notify,
}

impl Db {
    /// It replaces a waiting statement of the same key. It may be written more than once.
    pub(crate) fn defer(&self, key: i64, statement: Statement) {
        let mut waiting = self.deferred.waiting.lock();
        waiting.insert(key, statement.into());
        if waiting.len() > MAX_WAITING {
            waiting.pop_first();
        }
        self.deferred.added.notify_one();
    }

    /// Returns once a statement has been deferred since the last call.
    pub(crate) async fn deferred_added(&self) {
        self.deferred.added.notified().await
    }

    pub(crate) async fn flush_deferred(&self) -> StoreResult<()> {
        self.write_with_deferred(Vec::new()).await
    }

    /// A statement waits until it is written, so any later call either writes it or follows the write that did.
    pub(crate) async fn write_with_deferred(&self, mut statements: Vec<Statement>) -> StoreResult<()> {
        let taken = self.deferred.waiting.lock().clone();
        statements.extend(taken.values().map(|statement| Statement::clone(statement)));
        if !statements.is_empty() {
            self.write(statements).await?;
        }
        let mut waiting = self.deferred.waiting.lock();
        for (key, statement) in taken {
            if waiting.get(&key).is_some_and(|latest| Arc::ptr_eq(latest, &statement)) {
                waiting.remove(&key);
            }
        }
        Ok(())
    }
}
