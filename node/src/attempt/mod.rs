//! The attempts that are assigned to this node, each run by a task of its own from acceptance to the hub's receipt of it.

mod abandon;
mod artifacts;
mod briefing;
mod caches;
mod checkpoints;
mod collector;
mod control;
mod conversation;
mod deliver;
mod digest;
mod driver;
mod folder;
mod inputs;
mod launcher;
mod lease;
mod low_disk;
mod messages;
mod outcome;
mod progress;
mod receipt;
mod record;
mod resume_point;
mod review;
mod runner;
mod secrets;
mod sequence;
mod services;
mod shells;
mod step_config;
#[cfg(test)]
mod tests;
mod trees;
mod uploader;

pub(crate) use abandon::abandon_all;

use crate::NodeSecrets;
use crate::attempt::control::DesiredState;
use crate::attempt::folder::AttemptFolder;
use crate::base::disk::Disk;
use crate::base::folders;
use crate::base::folders::{Folders, USED_MARK};
use crate::base::hub_client::HubClient;
use crate::machine::attestation::Attester;
use crate::network::Roots;
use crate::sandbox::Sandboxes;
use crate::shell::ShellRegistry;
use crate::workspace::caches::Caches;
use crate::workspace::spare_trees::SpareTrees;
use crate::workspace::worktree::Mirrors;
use anyhow::Result;
use driver::Beginning;
use muster_common::base::ids::{AttemptId, Name};
use muster_common::base::keys::PrivateKey;
use muster_common::base::wire;
use muster_common::config::settings::Settings;
use muster_common::describe;
use muster_common::job::report::{Ending, Exit, Report, Work};
use muster_proto::v1::node_message::Message;
use muster_proto::v1::{self as proto};
use parking_lot::Mutex;
use record::Record;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use tokio::sync::{mpsc, watch};
use tracing::Instrument;

/// What attempts use of the node. The driver gives each part of an attempt only what that part needs.
pub(crate) struct Handles {
    pub node_name: Name,
    pub key: Arc<PrivateKey>,
    pub settings: Arc<Settings>,
    pub folders: Folders,
    pub hub: HubClient,
    pub disk: Arc<Disk>,
    pub secrets: Arc<NodeSecrets>,
    pub roots: Roots,
    pub mirrors: Arc<Mirrors>,
    pub caches: Arc<Caches>,
    pub trees: Arc<SpareTrees>,
    pub sandboxes: Arc<Sandboxes>,
    pub attester: Arc<Attester>,
    pub presence: watch::Receiver<proto::Presence>,
    pub shell_registry: Arc<ShellRegistry>,
}

pub(crate) struct Attempts {
    node: Arc<Handles>,
    running: watch::Sender<BTreeMap<AttemptId, watch::Sender<DesiredState>>>,
    /// What the hub's latest message on this stream has assigned. A short job may be over, and forgotten, before
    /// the hub stops repeating its assignment.
    assigned: Mutex<BTreeSet<AttemptId>>,
}

impl Attempts {
    /// Picks up whatever an earlier daemon left.
    pub(crate) fn recover(node: Handles) -> Result<Arc<Self>> {
        let node = Arc::new(node);
        let folders = node.folders.clone();
        let mut records = Vec::new();
        for folder in folders::entries(&folders.attempts)? {
            match Record::open(&folder.join(crate::base::folders::RECORD), &node.secrets.key) {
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
                crate::base::overlay::unmount(&sandbox);
                set_aside(&folders.kept, &sandbox, "no record says whose sandbox this is");
            } else {
                folders.discard(&sandbox);
            }
        }
        let attempts = Arc::new(Self { node, running: watch::Sender::default(), assigned: Mutex::default() });
        for record in records {
            let (attempt, request_id) = (record.attempt.clone(), record.request_id.clone());
            attempts.spawn(attempt, request_id, DesiredState::default(), |node, desired| async move {
                tracing::info!("picking up");
                driver::run(&node, &AttemptFolder::new(&node, record), desired, Beginning::Recovered).await;
            });
        }
        Ok(attempts)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.running.borrow().is_empty()
    }

    /// For the first message of a new stream.
    pub(crate) fn report_on_connecting(&self) -> Vec<AttemptId> {
        self.assigned.lock().clear();
        self.running.borrow().keys().cloned().collect()
    }

    /// Starts what is new and stops what is no longer wanted. Hearing the same thing twice changes nothing.
    pub(crate) fn reconcile(self: &Arc<Self>, message: proto::Desired, link: &mpsc::Sender<Message>) {
        let mut assigned = self.assigned.lock();
        let (mut wanted, known) = (BTreeMap::new(), std::mem::take(&mut *assigned));
        for entry in message.attempts {
            let Some(Ok(attempt)) = entry.attempt.map(AttemptId::try_from) else { continue };
            let desired = || DesiredState {
                stop: entry.cancel,
                parks_over: entry.parks_over,
                leave: entry.leave,
                checkpoints_asked: entry.checkpoints_asked,
                halt: entry.halt.clone(),
                messages: wire::convert_all(entry.messages.clone()).unwrap_or_default(),
                declined_rules: wire::parse_all(&entry.declined_rules).unwrap_or_default(),
                added_rules: wire::parse_all(&entry.added_rules).unwrap_or_default(),
            };
            assigned.extend(entry.assignment.is_some().then(|| attempt.clone()));
            let is_new = !known.contains(&attempt) && !self.running.borrow().contains_key(&attempt);
            if let Some(assignment) = entry.assignment.filter(|_| is_new) {
                let (id, link) = (attempt.clone(), link.clone());
                self.spawn(attempt.clone(), assignment.request_id.clone(), desired(), |node, desired| {
                    begin(node, id, assignment, desired, link)
                });
            }
            wanted.insert(attempt, desired());
        }
        for (attempt, desired) in self.running.borrow().iter() {
            let mut new =
                wanted.remove(attempt).unwrap_or(DesiredState { stop: true, ..DesiredState::default() });
            desired.send_if_modified(|old| {
                new.stop |= old.stop;
                if new.messages.is_empty() {
                    new.messages.clone_from(&old.messages);
                }
                std::mem::replace(old, new) != *old
            });
        }
    }

    /// Stops every job, and returns once each one's work is delivered or kept.
    pub(crate) async fn stop_all(&self) {
        self.running.borrow().values().for_each(|desired| desired.send_modify(|desired| desired.stop = true));
        let _ = self.running.subscribe().wait_for(BTreeMap::is_empty).await;
    }

    fn spawn<F>(
        self: &Arc<Self>,
        attempt: AttemptId,
        request_id: Option<String>,
        desired: DesiredState,
        work: impl FnOnce(Arc<Handles>, watch::Receiver<DesiredState>) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, desired) = watch::channel(desired);
        self.running.send_modify(|running| drop(running.insert(attempt.clone(), sender)));
        let span = tracing::error_span!("attempt", job = %attempt.job, attempt = attempt.number, request = request_id);
        let (attempts, work) = (self.clone(), work(self.node.clone(), desired));
        tokio::spawn(async move {
            work.instrument(span).await;
            attempts.running.send_modify(|running| drop(running.remove(&attempt)));
        });
    }
}

async fn begin(
    node: Arc<Handles>,
    attempt: AttemptId,
    assignment: proto::Assignment,
    desired: watch::Receiver<DesiredState>,
    link: mpsc::Sender<Message>,
) {
    let declined = low_disk::declined_for_disk(&node.disk);
    let accepted = async {
        anyhow::ensure!(declined.is_none(), "it is low on disk");
        let mut record =
            Record::new(attempt.clone(), assignment, |posture| node.sandboxes.executors.user(posture))?;
        record.free_disk_at_start = Some(muster_common::base::disk::free_bytes(&node.folders.root));
        let spare = node.sandboxes.take_sandbox(&record.sandbox_kind(&node.settings)).await;
        record.sandbox = spare.as_ref().map_or(record.sandbox, |spare| spare.sandbox.id.clone());
        let folder = AttemptFolder::new(&node, record);
        if let Err(error) = folder.save() {
            node.sandboxes.take_down(&folder.sandbox).await;
            return Err(error);
        }
        Ok((folder, spare.map(|spare| spare.started)))
    };
    match accepted.await {
        Ok((folder, spare)) => {
            let tell = async {
                let link = link;
                if folder.is_on_record().await.is_ok() {
                    // If the stream has broken, the next greeting says the same.
                    let _ = link.send(Message::Accepted((&attempt).into())).await;
                }
            };
            tokio::join!(tell, driver::run(&node, &folder, desired, Beginning::New(spare.map(Box::new))));
        }
        Err(error) => {
            node.folders.discard(&node.folders.attempts.join(attempt.to_string()));
            let exit = declined.or_else(|| low_disk::declined_for_disk(&node.disk)).unwrap_or_else(|| {
                Exit::because(
                    Ending::NotRun,
                    format!("the node cannot take the job: {why}", why = describe(&error)),
                )
            });
            let _ = deliver::report(
                &node.hub,
                &Report { attempt, exit, work: Work::default() }.into(),
                None,
                None,
            )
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
