//! Work that blocks, on tokio's threads for that.

use std::any::Any;
use std::io;
use tokio::task::JoinHandle;

type Outcome = Box<dyn Any + Send>;

/// It fails only if the work panics, or the program is ending.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let outcome = spawn(Box::new(|| Box::new(work()))).await?;
    outcome.downcast().map(|outcome| *outcome).map_err(|_| io::ErrorKind::InvalidData.into())
}

/// With one type for all work, tokio's task code is compiled once, and not for each caller.
fn spawn(work: Box<dyn FnOnce() -> Outcome + Send>) -> JoinHandle<Outcome> {
    tokio::task::spawn_blocking(work)
}
