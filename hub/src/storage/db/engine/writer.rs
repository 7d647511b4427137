//! The one writer. It commits whatever has queued up in one transaction, so many writes share one flush.

use super::Statement;
use crate::storage::db::{StoreError, StoreResult};
use tokio::sync::{mpsc, oneshot};

pub(crate) const QUEUE: usize = 1024;

pub(crate) struct Write {
    pub statements: Vec<Statement>,
    done: oneshot::Sender<StoreResult<()>>,
}

/// The outer error fails the batch; an inner one only its own write.
pub(crate) type Outcomes = StoreResult<Vec<StoreResult<()>>>;

#[derive(Clone)]
pub(crate) struct Writer(mpsc::Sender<Write>);

impl Writer {
    pub(crate) fn new() -> (Self, mpsc::Receiver<Write>) {
        let (sender, queue) = mpsc::channel(QUEUE);
        (Self(sender), queue)
    }

    /// Returns if the task that writes has ended, which only a panic does.
    pub(crate) async fn stopped(&self) {
        self.0.closed().await
    }

    /// Applies all the statements or none, and returns once they are on disk.
    pub(crate) async fn write(&self, statements: Vec<Statement>) -> StoreResult<()> {
        let (done, outcome) = oneshot::channel();
        let stopping = || StoreError::failed("the hub is stopping");
        self.0.send(Write { statements, done }).await.map_err(|_| stopping())?;
        outcome.await.map_err(|_| stopping())?
    }
}

/// Empties the batch.
pub(crate) fn answer(batch: &mut Vec<Write>, outcomes: Outcomes) {
    let outcomes = outcomes.unwrap_or_else(|error| vec![Err(error); batch.len()]);
    for (write, outcome) in batch.drain(..).zip(outcomes) {
        let _ = write.done.send(outcome);
    }
}

pub(crate) fn judge(statement: &Statement, changed_rows: u64) -> StoreResult<()> {
    match &statement.conflict {
        Some(conflict) if changed_rows == 0 => Err(StoreError::Conflict(conflict.clone())),
        _ => Ok(()),
    }
}

pub(crate) fn deposed() -> StoreError {
    StoreError::failed("another hub has taken over this database")
}
