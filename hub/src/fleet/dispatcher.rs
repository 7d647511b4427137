//! The one task that owns the [`Fleet`]. It applies whatever events have queued up, saves the changes in one
//! write, and only then answers callers and tells nodes.

use super::watchers::Watchers;
use super::{Blob, Desired, Fleet, JobRecord, NodeHello, Session};
use crate::fleet::JobStore;
use crate::fleet::rows::outcomes::LastRows;
use crate::storage::blobs::{Blobs, Key};
use crate::storage::db::{StoreError, StoreResult};
use jiff::Timestamp;
use muster_common::base::backoff::Backoff;
use muster_common::base::ids::{AttemptId, JobId, Name};
use muster_common::config::settings::Settings;
use parking_lot::{Mutex, MutexGuard};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{mpsc, oneshot, watch};

const QUEUE: usize = 4096;
/// A time of day that moves by this much more or less than the time that has passed has been set, or has slept.
const CLOCK_JUMP: Duration = Duration::from_millis(200);
/// How long events that nobody waits for may wait for another to share a write with.
const LINGER: Duration = Duration::from_millis(20);

/// Runs once the event's changes are saved, or have failed to be.
type Reply = Box<dyn FnOnce(StoreResult<()>) + Send>;
type Action = Box<dyn FnOnce(&mut FleetTask, Timestamp) -> Reply + Send>;

struct Event {
    act: Action,
    is_awaited: bool,
}

/// Jobs that a node holds, as they are on disk. It has only those that have changed since the fleet was loaded.
#[derive(Clone, Default)]
struct AssignedJobs(Arc<Mutex<HashMap<JobId, Arc<JobRecord>>>>);

impl AssignedJobs {
    fn lock(&self) -> MutexGuard<'_, HashMap<JobId, Arc<JobRecord>>> {
        self.0.lock()
    }

    fn update(&self, record: &Arc<JobRecord>) {
        match record.assigned_node() {
            Some(_) => self.lock().insert(record.job.id.clone(), record.clone()),
            None => self.lock().remove(&record.job.id),
        };
    }
}

/// A node's line to the dispatcher. It closes when the node is revoked or connects anew.
pub(crate) type DesiredUpdates = watch::Receiver<Arc<Desired>>;

#[derive(Clone)]
pub(crate) struct Dispatcher {
    events: mpsc::Sender<Event>,
    assigned: AssignedJobs,
    pub watchers: Watchers,
}

struct FleetTask {
    fleet: Fleet,
    assigned: AssignedJobs,
    /// Of the attempts that have ended since the last write.
    last_rows: Vec<LastRows>,
    links: HashMap<Name, watch::Sender<Arc<Desired>>>,
    sessions: u64,
    store: JobStore,
    blobs: Blobs,
    watchers: Watchers,
}

impl Dispatcher {
    pub(crate) async fn start(
        store: JobStore,
        blobs: Blobs,
        settings: Arc<Settings>,
    ) -> anyhow::Result<Self> {
        let fleet = Fleet::restore(store.load_fleet().await?, settings, crate::clock::now());
        let (watchers, assigned) = (Watchers::default(), AssignedJobs::default());
        let (events, queue) = mpsc::channel(QUEUE);
        let owner = FleetTask {
            fleet,
            assigned: assigned.clone(),
            last_rows: Vec::new(),
            links: HashMap::new(),
            sessions: 0,
            store,
            blobs,
            watchers: watchers.clone(),
        };
        tokio::spawn(owner.run(queue));
        Ok(Self { events, assigned, watchers })
    }

    /// Returns if the task that owns the fleet has ended, which only a panic makes it do.
    pub(crate) async fn stopped(&self) {
        self.events.closed().await
    }

    /// Applies an event to the fleet, and returns its answer once what it changed is on disk.
    pub(crate) async fn apply<T: Send + 'static>(
        &self,
        event: impl FnOnce(&mut Fleet, Timestamp) -> T + Send + 'static,
    ) -> StoreResult<T> {
        self.send(move |owner, now| event(&mut owner.fleet, now)).await
    }

    /// Queues an event that needs no answer. It is applied before any later one, and shares a write if it can.
    pub(crate) async fn post(&self, event: impl FnOnce(&mut Fleet) + Send + 'static) -> StoreResult<()> {
        let act: Action = Box::new(move |owner, _| {
            event(&mut owner.fleet);
            Box::new(drop)
        });
        self.events.send(Event { act, is_awaited: false }).await.map_err(|_| stopping())
    }

    /// Saves the rows in one write with the event, if that returns true. Otherwise it gives them back.
    pub(crate) async fn end_attempt(
        &self,
        rows: LastRows,
        event: impl FnOnce(&mut Fleet, Timestamp) -> bool + Send + 'static,
    ) -> StoreResult<Result<(), LastRows>> {
        self.send(move |owner, now| {
            if !event(&mut owner.fleet, now) {
                return Err(rows);
            }
            owner.last_rows.push(rows);
            Ok(())
        })
        .await
    }

    /// Like [`Fleet::assigned`], but as a rule with no wait for the write that is under way.
    pub(crate) async fn assigned(
        &self,
        node: &Name,
        attempt: &AttemptId,
    ) -> StoreResult<Option<Arc<JobRecord>>> {
        let saved = self.assigned.lock().get(&attempt.job).cloned();
        if let Some(record) = saved.filter(|record| record.is_assigned_to(node, attempt)) {
            return Ok(Some(record));
        }
        let (node, attempt) = (node.clone(), attempt.clone());
        self.apply(move |fleet, _| fleet.assigned(&node, &attempt)).await
    }

    /// `None` if the node is not enrolled.
    pub(crate) async fn connect(
        &self,
        name: Name,
        greeting: NodeHello,
    ) -> StoreResult<Option<(Session, DesiredUpdates)>> {
        self.send(move |owner, now| {
            owner.sessions += 1;
            let session = Session(owner.sessions);
            owner.fleet.connect(&name, session, greeting, now).then(|| {
                let (sender, updates) = watch::channel(Arc::default());
                owner.links.insert(name, sender);
                (session, updates)
            })
        })
        .await
    }

    async fn send<T: Send + 'static>(
        &self,
        event: impl FnOnce(&mut FleetTask, Timestamp) -> T + Send + 'static,
    ) -> StoreResult<T> {
        let (reply, answer) = oneshot::channel();
        let act: Action = Box::new(move |owner, now| {
            let value = event(owner, now);
            Box::new(move |saved| drop(reply.send(saved.map(|()| value))))
        });
        self.events.send(Event { act, is_awaited: true }).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())?
    }
}

fn stopping() -> StoreError {
    StoreError::failed("the hub is stopping")
}

/// Takes more events until one is awaited, or there has been time enough for one.
async fn linger(queue: &mut mpsc::Receiver<Event>, events: &mut Vec<Event>) {
    let (deadline, mut seen) = (tokio::time::Instant::now() + LINGER, 0);
    while (seen + 1..QUEUE).contains(&events.len()) && !events[seen..].iter().any(|event| event.is_awaited) {
        seen = events.len();
        let _ = tokio::time::timeout_at(deadline, queue.recv_many(events, QUEUE)).await;
    }
}

impl FleetTask {
    async fn run(mut self, mut queue: mpsc::Receiver<Event>) {
        let mut events = Vec::new();
        let mut backoff = Backoff::default();
        let mut before = (crate::clock::now(), Instant::now());
        loop {
            let (now, instant) = (crate::clock::now(), Instant::now());
            if before.0.duration_until(now).unsigned_abs().abs_diff(instant - before.1) > CLOCK_JUMP {
                self.fleet.restart_leases(now);
            }
            before = (now, instant);
            let replies: Vec<Reply> =
                events.drain(..).map(|event: Event| (event.act)(&mut self, now)).collect();
            let saved = self.commit(now).await;
            replies.into_iter().for_each(|reply| reply(saved.clone()));
            match saved {
                Ok(()) => backoff = Backoff::default(),
                Err(error) => self.recover(error, &mut backoff).await,
            }
            let until_deadline =
                self.fleet.next_deadline().map(|deadline| crate::clock::now().duration_until(deadline));
            let pause = until_deadline.map_or(Duration::MAX, |until| until.try_into().unwrap_or_default());
            if tokio::time::timeout(pause, queue.recv_many(&mut events, QUEUE)).await == Ok(0) {
                return;
            }
            linger(&mut queue, &mut events).await;
        }
    }

    async fn commit(&mut self, now: Timestamp) -> StoreResult<()> {
        let changes = self.fleet.schedule(now);
        let last_rows = std::mem::take(&mut self.last_rows);
        self.store.save_fleet(&changes.jobs, &changes.nodes, last_rows, changes.pending_events).await?;
        changes.jobs.iter().for_each(|changed| self.assigned.update(&changed.record));
        for (name, desired) in changes.desired {
            match (desired, self.links.get(&name)) {
                (Some(desired), Some(link)) => drop(link.send_replace(Arc::new(desired))),
                _ => drop(self.links.remove(&name)),
            }
        }
        for changed in changes.jobs {
            let job = &changed.record.job;
            tracing::debug!(job = %job.id, state = %job.state, attempt = job.attempt, "a job changed");
            self.watchers.wake(&job.id);
        }
        if !changes.garbage.is_empty() {
            tokio::spawn(delete(self.store.clone(), self.blobs.clone(), changes.garbage));
        }
        Ok(())
    }

    /// Memory is now ahead of the disk. Going back to the disk, and having every node say again what it has, is
    /// the same path as a restart.
    async fn recover(&mut self, mut error: StoreError, backoff: &mut Backoff) {
        self.links.clear();
        self.assigned.lock().clear();
        loop {
            tracing::error!("{error}");
            backoff.pause().await;
            match self.store.load_fleet().await {
                Ok(saved) => {
                    self.fleet = Fleet::restore(saved, self.fleet.settings.clone(), crate::clock::now());
                    return self.fleet.forget_news_of_nodes();
                }
                Err(next) => error = next,
            }
        }
    }
}

async fn delete(store: JobStore, blobs: Blobs, garbage: Vec<Blob>) {
    let deleted = async {
        let key = |blob: &Blob| match blob {
            Blob::Pack(pack) => Key::pack(pack),
            Blob::Conversation(key) | Blob::Artifact(key) => Key(key.clone()),
        };
        let (keys, mut backoff) = (garbage.iter().map(key).collect::<Vec<_>>(), Backoff::default());
        // A backup that is under way may have the rows that name them.
        while !blobs.remove_unless_pinned(&keys).await? {
            backoff.pause().await;
        }
        store
            .forget_packs(garbage.iter().filter_map(|blob| match blob {
                Blob::Pack(pack) => Some(pack),
                Blob::Conversation(_) | Blob::Artifact(_) => None,
            }))
            .await
    };
    if let Err(error) = deleted.await {
        tracing::warn!("cannot delete a replaced checkpoint: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[tokio::test]
    async fn a_panic_in_the_fleets_task_is_noticed() {
        let folder = tempfile::tempdir().unwrap();
        let db = crate::storage::Db::open(&folder.path().join("hub.db")).await.unwrap();
        let hook = crate::fleet::SaveHook { statement: |_| Ok(None), written: Arc::default() };
        let store = JobStore::new(db.clone(), crate::storage::events::EventLog::new(db), hook);
        let blobs = Blobs::open(&folder.path().join("blobs"), None).unwrap();
        let dispatcher = Dispatcher::start(store, blobs, Arc::default()).await.unwrap();
        assert!(dispatcher.stopped().now_or_never().is_none());
        assert!(dispatcher.apply(|fleet, _| assert_eq!(fleet.node_names().len(), 1)).await.is_err());
        tokio::time::timeout(std::time::Duration::from_secs(60), dispatcher.stopped()).await.unwrap();
    }
}
