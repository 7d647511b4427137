//! The attempts that this node holds, each run by a task of its own from acceptance to the hub's receipt of it.

mod abandon;
mod agent;
mod caches;
mod checkpoints;
mod collection;
mod deliver;
mod digest;
mod idle_pause;
mod lease;
mod low_disk;
mod outcome;
mod prepare;
mod progress;
mod receipt;
mod record;
mod resume_point;
mod run;
mod sandboxes;
mod secrets;
mod sequence;
mod shells;
mod step_config;
mod steps;
mod uploader;

pub(crate) use abandon::abandon_all;

pub(crate) use record::FILE as RECORD;

use crate::Node;
use crate::base::folders;
use anyhow::Result;
use muster_common::base::ids::AttemptId;
use muster_common::base::wire;
use muster_common::describe;
use muster_common::job::report::{Ending, Exit, Report, Work};
use muster_common::network::Rule;
use muster_proto::v1::{self as proto, node_message::Message};
use parking_lot::Mutex;
use record::Record;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use tokio::sync::{mpsc, watch};

/// A file in a sandbox's folder that says that a job may have run there.
pub(crate) const USED_MARK: &str = "used";

/// What the hub wants of an attempt, beyond its assignment.
#[derive(Default, PartialEq)]
struct DesiredState {
    stop: bool,
    added_rules: Vec<Rule>,
    declined_rules: Vec<Rule>,
    /// A parked attempt goes on once this has reached its number of parks.
    parks_over: u32,
    /// Why its agents must stop.
    halt: Option<String>,
    /// It is to go on elsewhere.
    leave: bool,
    checkpoints_asked: u32,
}

pub(crate) struct Attempts {
    node: Arc<Node>,
    held: watch::Sender<BTreeMap<AttemptId, watch::Sender<DesiredState>>>,
    /// What the hub's latest message on this stream has assigned. A short job may be over, and forgotten, before
    /// the hub stops repeating its assignment.
    assigned: Mutex<BTreeSet<AttemptId>>,
}

impl Attempts {
    /// Picks up whatever an earlier daemon left.
    pub(crate) fn recover(node: Arc<Node>) -> Result<Arc<Self>> {
        let folders = node.folders.clone();
        let mut records = Vec::new();
        for folder in folders::entries(&folders.attempts)? {
            match Record::open(&folder.join(record::FILE), &node.secrets.key) {
                Ok(Some(record)) => records.push(record),
                Ok(None) => folders.discard(&folder),
                Err(error) => set_aside(&folders.kept, &folder, &describe(&error)),
            }
        }
        for sandbox in folders::entries(&folders.sandboxes)? {
            if records.iter().any(|record| {
                [&record.sandbox, &record.check_sandbox].iter().any(|id| sandbox.ends_with(id.as_str()))
            }) {
                continue;
            } else if sandbox.join(USED_MARK).exists() {
                set_aside(&folders.kept, &sandbox, "no record says whose sandbox this is");
            } else {
                folders.discard(&sandbox);
            }
        }
        let attempts = Arc::new(Self { node, held: watch::Sender::default(), assigned: Mutex::default() });
        for record in records {
            tracing::info!(attempt = %record.attempt, "picking up");
            attempts.hold(record.attempt.clone(), DesiredState::default(), |node, orders| {
                run::Attempt::new(node, record, orders).resume()
            });
        }
        Ok(attempts)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.held.borrow().is_empty()
    }

    /// For the first message of a new stream.
    pub(crate) fn held(&self) -> Vec<AttemptId> {
        self.assigned.lock().clear();
        self.held.borrow().keys().cloned().collect()
    }

    /// Starts what is new and stops what is no longer wanted. Hearing the same thing twice changes nothing.
    pub(crate) fn reconcile(self: &Arc<Self>, desired: proto::Desired, link: &mpsc::Sender<Message>) {
        let mut assigned = self.assigned.lock();
        let (mut wanted, known) = (BTreeMap::new(), std::mem::take(&mut *assigned));
        for entry in desired.attempts {
            let Some(Ok(attempt)) = entry.attempt.map(AttemptId::try_from) else { continue };
            let orders = || DesiredState {
                stop: entry.cancel,
                parks_over: entry.parks_over,
                leave: entry.leave,
                checkpoints_asked: entry.checkpoints_asked,
                halt: entry.halt.clone(),
                declined_rules: wire::parse_all(&entry.declined_rules).unwrap_or_default(),
                added_rules: wire::parse_all(&entry.added_rules).unwrap_or_default(),
            };
            assigned.extend(entry.assignment.is_some().then(|| attempt.clone()));
            let is_new = !known.contains(&attempt) && !self.held.borrow().contains_key(&attempt);
            if let Some(assignment) = entry.assignment.filter(|_| is_new) {
                let (id, link) = (attempt.clone(), link.clone());
                self.hold(attempt.clone(), orders(), |node, orders| {
                    begin(node, id, assignment, orders, link)
                });
            }
            wanted.insert(attempt, orders());
        }
        for (attempt, orders) in self.held.borrow().iter() {
            let mut new =
                wanted.remove(attempt).unwrap_or(DesiredState { stop: true, ..DesiredState::default() });
            orders.send_if_modified(|old| {
                new.stop |= old.stop;
                std::mem::replace(old, new) != *old
            });
        }
    }

    /// Stops every job, and returns once each one's work is delivered or kept.
    pub(crate) async fn stop_all(&self) {
        self.held.borrow().values().for_each(|orders| orders.send_modify(|orders| orders.stop = true));
        let _ = self.held.subscribe().wait_for(BTreeMap::is_empty).await;
    }

    fn hold<F>(
        self: &Arc<Self>,
        attempt: AttemptId,
        orders: DesiredState,
        work: impl FnOnce(Arc<Node>, watch::Receiver<DesiredState>) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, orders) = watch::channel(orders);
        self.held.send_modify(|held| drop(held.insert(attempt.clone(), sender)));
        let (attempts, work) = (self.clone(), work(self.node.clone(), orders));
        tokio::spawn(async move {
            work.await;
            attempts.held.send_modify(|held| drop(held.remove(&attempt)));
        });
    }
}

async fn begin(
    node: Arc<Node>,
    attempt: AttemptId,
    assignment: proto::Assignment,
    orders: watch::Receiver<DesiredState>,
    link: mpsc::Sender<Message>,
) {
    let declined = low_disk::declined_for_disk(&node);
    let accepted = async {
        anyhow::ensure!(declined.is_none(), "it is low on disk");
        let mut record = Record::new(attempt.clone(), assignment, |posture| node.executors.user(posture))?;
        record.free_disk_at_start = Some(muster_common::base::disk::free_bytes(&node.folders.root));
        let spare = node.take_sandbox(&sandboxes::kind(&node, &record)).await;
        record.sandbox = spare.as_ref().map_or(record.sandbox, |spare| spare.sandbox.id.clone());
        let attempt = run::Attempt::new(node.clone(), record, orders).with(spare);
        if let Err(error) = attempt.save() {
            node.take_down(&attempt.sandbox).await;
            return Err(error);
        }
        Ok(attempt)
    };
    match accepted.await {
        Ok(accepted) => {
            let tell = async {
                let link = link;
                if accepted.is_on_record().await.is_ok() {
                    // If the stream has broken, the next greeting says the same.
                    let _ = link.send(Message::Accepted((&attempt).into())).await;
                }
            };
            tokio::join!(tell, accepted.run());
        }
        Err(error) => {
            node.folders.discard(&node.folders.attempts.join(attempt.to_string()));
            let exit = declined.or_else(|| low_disk::declined_for_disk(&node)).unwrap_or_else(|| {
                Exit::because(
                    Ending::NotRun,
                    format!("the node cannot take the job: {why}", why = describe(&error)),
                )
            });
            let _ =
                deliver::report(&node, &Report { attempt, exit, work: Work::default() }.into(), None, None)
                    .await;
        }
    }
}

fn set_aside(kept: &Path, folder: &Path, why: &str) {
    let place = kept.join(folder.file_name().unwrap_or_default());
    match std::fs::rename(folder, &place) {
        Ok(()) => tracing::warn!("{why}; it is now in {}", place.display()),
        Err(error) => tracing::error!(%error, "{why}, and {} cannot be set aside", folder.display()),
    }
}
