//! The one driver of the hub's background work. It decides how a task pauses, is tried again, and fails.

use muster_common::{Error, Result};
use std::collections::HashMap;
use std::time::Duration;
use tokio::task::{AbortHandle, Id, JoinSet};
use tokio::time::sleep;
use tracing::Instrument;

const AFTER_A_FAILURE: Duration = Duration::from_secs(5);

pub(crate) trait Task: Send + 'static {
    /// Does what is due, and returns how long to pause. After an error it is called again soon.
    fn run_once(&mut self) -> impl Future<Output = Result<Duration>> + Send;

    /// Returns when the pause should end early.
    fn woken(&mut self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }
}

/// Dropping it stops the tasks.
#[derive(Default)]
pub(crate) struct Background(Workers<&'static str>);

impl Background {
    pub(crate) fn start(&mut self, name: &'static str, task: impl Task) {
        self.start_after(Duration::ZERO, name, task);
    }

    /// For work that only the clock wakes.
    pub(crate) fn repeat<F: Future<Output = Result<()>> + Send + 'static>(
        &mut self,
        name: &'static str,
        first_pause: Duration,
        pause: Duration,
        work: impl Fn() -> F + Send + 'static,
    ) {
        self.start_after(first_pause, name, Repeated { pause, work });
    }

    fn start_after(&mut self, first_pause: Duration, name: &'static str, mut task: impl Task) {
        self.0.start(name, tracing::info_span!("task", name), async move {
            sleep(first_pause).await;
            loop {
                match task.run_once().await {
                    Ok(pause) => drop(tokio::time::timeout(pause, task.woken()).await),
                    Err(error) => pause_after(error).await,
                }
            }
        });
    }

    /// Returns the name of a task that has panicked. The hub must then stop, since that work is no longer done.
    pub(crate) async fn failed(&mut self) -> &'static str {
        self.0.next_ended().await.0
    }
}

struct Repeated<W> {
    pause: Duration,
    work: W,
}

impl<W: Fn() -> F + Send + 'static, F: Future<Output = Result<()>> + Send> Task for Repeated<W> {
    async fn run_once(&mut self) -> Result<Duration> {
        (self.work)().await.map(|()| self.pause)
    }
}

async fn pause_after(error: Error) {
    tracing::error!("{error}");
    sleep(AFTER_A_FAILURE).await;
}

/// Work that a task does side by side, at most one piece for each key, so that a slow piece holds up no other.
pub(crate) struct Workers<K> {
    running: JoinSet<()>,
    keys: HashMap<Id, (K, AbortHandle)>,
}

impl<K> Default for Workers<K> {
    fn default() -> Self {
        Self { running: JoinSet::new(), keys: HashMap::new() }
    }
}

impl<K: PartialEq> Workers<K> {
    pub(crate) fn busy(&self) -> impl ExactSizeIterator<Item = &K> {
        self.keys.values().map(|(key, _)| key)
    }

    /// It does nothing if the key is busy. Work that fails keeps its key busy for a while.
    pub(crate) fn start(
        &mut self,
        key: K,
        span: tracing::Span,
        work: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        if self.busy().any(|busy| *busy == key) {
            return;
        }
        let work = async {
            if let Err(error) = work.await {
                pause_after(error).await;
            }
        };
        let handle = self.running.spawn(work.instrument(span));
        self.keys.insert(handle.id(), (key, handle));
    }

    pub(crate) fn stop_unless(&mut self, is_wanted: impl Fn(&K) -> bool) {
        self.keys.values().filter(|(key, _)| !is_wanted(key)).for_each(|(_, handle)| handle.abort());
    }

    /// Returns once a key has become free.
    pub(crate) async fn one_ended(&mut self) {
        if let (_, true) = self.next_ended().await {
            sleep(AFTER_A_FAILURE).await;
        }
    }

    /// The flag is true if the work has panicked.
    async fn next_ended(&mut self) -> (K, bool) {
        while let Some(ended) = self.running.join_next_with_id().await {
            let (id, has_panicked) =
                ended.map_or_else(|error| (error.id(), error.is_panic()), |(id, ())| (id, false));
            if let Some((key, _)) = self.keys.remove(&id) {
                return (key, has_panicked);
            }
        }
        std::future::pending().await
    }
}

/// Finishes the work even if the caller hangs up, where stopping half way would leave two things disagreeing.
pub(crate) async fn to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work.in_current_span()).await.map_err(|error| Error::internal(error.to_string()))?
}

#[cfg(test)]
mod tests {
    use super::*;
    use parking_lot::Mutex;
    use std::sync::Arc;
    use tokio::time::Instant;

    #[tokio::test(start_paused = true)]
    async fn a_failure_is_tried_again_soon_and_a_panic_is_reported() {
        let (mut background, began, seconds) =
            (Background::default(), Instant::now(), Arc::new(Mutex::new(Vec::new())));
        let calls = seconds.clone();
        background.repeat("chore", Duration::from_secs(1), Duration::from_secs(100), move || {
            calls.lock().push(began.elapsed().as_secs());
            let count = calls.lock().len();
            assert!(count < 4);
            async move { if count == 2 { Err(Error::unavailable("away")) } else { Ok(()) } }
        });
        assert_eq!(background.failed().await, "chore");
        assert_eq!(*seconds.lock(), [1, 101, 106, 206]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_has_one_worker_and_stays_busy_after_a_failure() {
        let (mut workers, began) = (Workers::default(), Instant::now());
        workers.start("key", tracing::Span::none(), async { Err(Error::unavailable("away")) });
        workers.start("key", tracing::Span::none(), async { Ok(()) });
        assert_eq!(workers.busy().len(), 1);
        workers.one_ended().await;
        assert_eq!((workers.busy().len(), began.elapsed()), (0, AFTER_A_FAILURE));
    }
}
