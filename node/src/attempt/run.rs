//! One attempt: run its steps, collect its work, deliver it, and only then clean up.
//!
//! All that has happened is on disk, so a later daemon takes the very same path, and passes over what is done.

use super::deliver::{self, Refusal};
use super::digest::Digests;
use super::record::{self, Record};
use super::sandboxes::SandboxSlots;
use super::uploader::Uploader;
use super::{DesiredState, outcome::Outcome};
use crate::Node;
use crate::base::folders;
use crate::network::ProxyStateFiles;
use crate::sandbox::executor::{Executor, SandboxDir};
use crate::shell::ShellSessions;
use crate::supervisor::Spool;
use crate::workspace::worktree::{Origin, Worktree};
use anyhow::Result;
use muster_common::base::backoff::Backoff;
use muster_common::base::files::{self, StateFile};
use muster_common::describe;
use muster_common::fleet::lease::Lease;
use muster_common::job::grant::Secret;
use muster_common::job::log::LogStream;
use muster_common::job::progress::Progress;
use muster_common::job::report::Ending;
use parking_lot::Mutex;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use tokio::sync::{Notify, OnceCell, watch};

/// Made before a report says that the tree is kept. The next daemon's report may say otherwise, and come too late.
const PROMISE_TO_KEEP: &str = "keep";

pub(super) struct Attempt {
    pub node: Arc<Node>,
    pub record: Record,
    pub folder: PathBuf,
    pub sandbox: SandboxDir,
    pub check_sandbox: SandboxDir,
    pub sessions: Arc<ShellSessions>,
    pub spool: Spool,
    pub state_files: ProxyStateFiles,
    pub orders: watch::Receiver<DesiredState>,
    /// `None` until the hub has granted this daemon one.
    pub lease: watch::Sender<Option<Lease>>,
    pub secrets: OnceLock<Vec<Secret>>,
    pub log_has_grown: Notify,
    /// The runs that nothing can change any more.
    pub settled_runs: Mutex<Progress>,
    pub digests: Digests,
    pub standby: SandboxSlots,
    /// How the job ends, once it has been found to fill the disk.
    pub filled_disk: watch::Sender<Option<muster_common::job::report::Exit>>,
    record_is_synced: OnceCell<Result<(), String>>,
}

impl Attempt {
    pub(super) fn new(node: Arc<Node>, record: Record, orders: watch::Receiver<DesiredState>) -> Self {
        let folder = node.folders.attempts.join(record.attempt.to_string());
        let sandbox = SandboxDir::at(&node.folders, record.sandbox.clone(), record.posture, record.user);
        Self {
            sessions: node.shell_registry.add(&record.attempt, &record.submitter, &folder, &sandbox),
            sandbox,
            check_sandbox: SandboxDir::at(
                &node.folders,
                record.check_sandbox.clone(),
                record.posture,
                record.user,
            ),
            spool: Spool::in_folder(&folder),
            state_files: ProxyStateFiles::in_folder(&folder),
            node,
            record,
            folder,
            orders,
            lease: watch::Sender::default(),
            secrets: OnceLock::new(),
            log_has_grown: Notify::new(),
            settled_runs: Mutex::default(),
            digests: Digests::default(),
            standby: SandboxSlots::default(),
            filled_disk: watch::Sender::default(),
            record_is_synced: OnceCell::new(),
        }
    }

    pub(super) fn save(&self) -> Result<()> {
        files::create_private_folder(&self.folder)?;
        self.record.sealed(&self.node.secrets.key)?.save_unsynced(&self.folder.join(record::FILE))
    }

    /// Returns once the record would outlast a power cut. Preparing the job need not wait for that.
    pub(super) async fn is_on_record(&self) -> Result<()> {
        let sync = || async {
            let paths =
                [self.folder.join(record::FILE), self.folder.clone(), self.node.folders.attempts.clone()];
            folders::sync_together(paths).await.map_err(|error| describe(&error))
        };
        self.record_is_synced.get_or_init(sync).await.clone().map_err(anyhow::Error::msg)
    }

    pub(super) async fn run(&self) {
        self.run_to_completion(async {}).await;
    }

    /// Carries on from wherever an earlier daemon left the attempt.
    pub(super) async fn resume(self) {
        self.run_to_completion(async {
            let mut backoff = Backoff::default();
            let running = loop {
                match self.executor().reattach(&self.spool).await {
                    Ok(running) => break running,
                    Err(error) => {
                        tracing::warn!(attempt = %self.record.attempt, "cannot re-attach: {error:#}")
                    }
                }
                backoff.pause().await;
            };
            self.catch_up(running).await;
        })
        .await;
    }

    pub(super) fn executor(&self) -> &dyn Executor {
        self.node.executors.of(self.record.posture)
    }

    pub(super) fn worktree(&self) -> Option<Worktree> {
        self.worktree_in(&self.sandbox)
    }

    pub(super) fn worktree_in(&self, sandbox: &SandboxDir) -> Option<Worktree> {
        let Record { attempt, spec, manifest, inherited, branch_of, .. } = &self.record;
        let (source, manifest) = spec.source.as_ref().zip(manifest.as_ref())?;
        let (inherited, checkpoint) = (inherited.as_ref(), self.record.resumed_commit());
        let origin = Origin { job: &attempt.job, branch_of, source, manifest, inherited, checkpoint };
        Some(Worktree::new(origin, sandbox, &self.node.mirrors))
    }

    /// `None` if the attempt is told to stop first.
    pub(super) async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.stopped() => None,
            done = work => Some(done),
        }
    }

    pub(super) async fn stopped(&self) {
        let _ = self.orders.clone().wait_for(|orders| orders.stop).await;
    }

    pub(super) fn note(&self, line: &str) {
        self.write_log(LogStream::Note, &self.masked(line));
    }

    pub(super) fn write_log(&self, stream: LogStream, line: &str) {
        if let Err(error) = self.spool.write(stream, line) {
            tracing::warn!(attempt = %self.record.attempt, "cannot add to the log: {error:#}");
        }
        self.log_has_grown.notify_one();
    }

    async fn run_to_completion(&self, catch_up: impl Future<Output = ()>) {
        let (is_complete, completion) = watch::channel(false);
        let _renewing = self.keep_lease();
        let outcome = async {
            let steps = async {
                catch_up.await;
                self.run_steps().await
            };
            let finale = tokio::select! {
                finale = steps => finale,
                never = self.keep_checkpointing() => match never {},
                never = self.watch_disk() => match never {},
            };
            self.end_shells().await;
            let outcome = self.conclude(finale).await;
            is_complete.send_replace(true);
            outcome
        };
        let mut uploader = Uploader::new(self);
        let (outcome, ()) = tokio::join!(outcome, uploader.follow(completion));
        // The processes of a job whose supervisor was killed may still be at work.
        let is_still = outcome.exit.ending != Ending::Lost;
        let keep_tree = self.report(outcome, uploader).await;
        self.clean_up(keep_tree, is_still);
    }

    /// Returns whether the tree must be kept.
    async fn report(&self, mut outcome: Outcome, mut uploader: Uploader<'_>) -> bool {
        let (attempt, promise) = (&self.record.attempt, self.folder.join(PROMISE_TO_KEEP));
        loop {
            if outcome.keep_tree
                && let Err(error) = muster_common::base::files::write_durably(&promise, b"")
            {
                tracing::warn!(%attempt, "{error:#}");
            }
            let pack =
                self.worktree().filter(|_| !outcome.work.is_empty()).map(|worktree| worktree.result_pack());
            let report = self.signed_report(&outcome).await;
            match deliver::report(&self.node, &report, pack.as_deref(), Some(&mut uploader)).await {
                Ok(()) => {
                    tracing::info!(%attempt, ending = %outcome.exit.ending, code = outcome.exit.code, "delivered");
                    return outcome.keep_tree || promise.exists();
                }
                Err(Refusal::Unknown) => {
                    tracing::warn!(%attempt, "the hub does not know this job");
                    return self.spool.has_started(0);
                }
                Err(Refusal::BadResult(why)) if pack.is_some() => {
                    outcome = self.undelivered(outcome, &format!("its result was refused ({why})"));
                }
                Err(Refusal::BadResult(why) | Refusal::NotOurs(why)) => {
                    tracing::warn!(%attempt, "the hub refused the report: {why}");
                    return outcome.keep_tree || pack.is_some() || uploader.is_behind();
                }
            }
        }
    }

    fn kept_folder(&self) -> PathBuf {
        self.node.folders.kept.join(self.record.attempt.to_string())
    }

    pub(super) fn where_kept(&self) -> String {
        format!(
            "its files are kept on {} in {}",
            self.node.identity.credentials.name,
            self.kept_folder().join("tree").display()
        )
    }

    fn clean_up(&self, keep_tree: bool, is_still: bool) {
        let give_up = |sandbox: &SandboxDir, may_recycle: bool| match may_recycle {
            true => self.node.recycle(sandbox, |place| self.worktree_in(place)),
            false => self.node.folders.discard(&sandbox.folder),
        };
        self.dismiss_spare();
        give_up(&self.check_sandbox, is_still);
        if keep_tree {
            self.forget_secrets();
            let kept = std::fs::rename(&self.folder, self.kept_folder())
                .and_then(|()| std::fs::rename(self.sandbox.tree(), self.kept_folder().join("tree")));
            match kept {
                Err(error) if self.sandbox.tree().exists() => {
                    return tracing::error!(%error, "cannot move {} to keep it", self.sandbox.tree().display());
                }
                _ => tracing::warn!(attempt = %self.record.attempt, "{}", self.where_kept()),
            }
        }
        give_up(&self.sandbox, is_still && !keep_tree);
        self.node.folders.discard(&self.folder);
    }
}
