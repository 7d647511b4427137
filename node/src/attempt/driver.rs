//! One attempt: run its steps, collect its work, deliver it, and only then clean up.
//!
//! All that has happened is on disk, so a later daemon takes the same path, and passes over what is done.

use super::Handles;
use super::artifacts::ArtifactSender;
use super::deliver::{self, Refusal};
use super::sequence::{self, Action, Failure, History};
use super::services::Services;
use crate::attempt::caches::JobCaches;
use crate::attempt::collector::Collector;
use crate::attempt::control::{Control, DesiredState};
use crate::attempt::folder::AttemptFolder;
use crate::attempt::inputs::Inputs;
use crate::attempt::launcher::Launcher;
use crate::attempt::lease::LeaseKeeper;
use crate::attempt::low_disk::DiskGuard;
use crate::attempt::outcome::{Outcome, StepsOutcome};
use crate::attempt::runner::Runner;
use crate::attempt::trees::Trees;
use crate::attempt::uploader::Uploader;
use crate::base::folders::RECORD;
use crate::base::sandbox_dir::SandboxDir;
use crate::sandbox::spares::Started;
use jiff::Timestamp;
use muster_common::fleet::posture::Posture;
use muster_common::job::log::LogStream;
use muster_common::job::report::{Ending, Exit};
use muster_common::job::step::StepKind;
use tokio::sync::watch;

/// Made before a report says that the tree is kept. The next daemon's report may say otherwise, and come too late.
const PROMISE_TO_KEEP: &str = "keep";
const MAX_LAST_WORDS: usize = 32_000;

pub(super) enum Beginning {
    /// With a sandbox that was started ahead, if there was one.
    New(Option<Box<Started>>),
    /// An earlier daemon accepted it, and one of its steps may be running.
    Recovered,
}

/// With this file only the cleaning up is left. A later daemon would otherwise take a tree that is gone for a failure.
const REPORTED: &str = "reported";

struct Attempt<'a> {
    handles: &'a Handles,
    folder: &'a AttemptFolder,
    launcher: &'a Launcher<'a>,
    job_caches: &'a JobCaches<'a>,
    runner: Runner<'a>,
    collector: Collector<'a>,
}

#[rustfmt::skip]
pub(super) async fn run(handles: &Handles, folder: &AttemptFolder, desired: watch::Receiver<DesiredState>, beginning: Beginning) {
    let Handles { hub, folders, settings, disk, mirrors, caches, trees, sandboxes, attester, roots, presence, .. } = handles;
    let is_recovered = matches!(beginning, Beginning::Recovered);
    let spare = if let Beginning::New(spare) = beginning { spare.map(|spare| *spare) } else { None };
    let uploader = Uploader::new(folder, desired.clone(), hub);
    let control = &Control::new(folder, desired, presence);
    let disk_guard = &DiskGuard { folder, control, disk, folders };
    let lease = &LeaseKeeper { folder, control, hub, current: watch::Sender::default() };
    let launcher = &Launcher::new(folder, sandboxes, mirrors, spare);
    let job_caches = &JobCaches { folder, control, caches, mirrors, sandboxes, in_place_of_setup: Default::default(), is_before_launch: Default::default() };
    let inputs = Inputs { folder, launcher, hub, attester, sandboxes, mirrors, settings, folders };
    let trees = Trees { folder, control, hub, mirrors, spare_trees: trees, sandboxes, job_caches };
    let services = &Services { folder, control, sandboxes, live: Default::default() };
let runner = Runner { folder, services, control, disk_guard, lease, launcher, inputs, trees, sandboxes, attester, settings, roots, folders, fetched: Default::default() };
    let collector = Collector { folder, control, disk_guard, hub, sandboxes, folders };
    let _renewing = lease.keep_lease();
    Attempt { handles, folder, launcher, job_caches, runner, collector }.run_to_completion(uploader, is_recovered).await;
}

impl Attempt<'_> {
    async fn run_to_completion(&self, mut uploader: Uploader<'_>, is_recovered: bool) {
        let reported = self.folder.path.join(REPORTED);
        if is_recovered && reported.exists() {
            self.runner.catch_up(self.runner.reattach().await).await;
            return self.clean_up(false, false).await;
        }
        let (is_complete, completion) = watch::channel(false);
        let artifacts =
            ArtifactSender { folder: self.folder, hub: &self.handles.hub, sent: Default::default() };
        let outcome = async {
            let steps = async {
                if is_recovered {
                    self.runner.catch_up(self.runner.reattach().await).await;
                }
                self.run_steps().await
            };
            let steps = tokio::select! {
                steps = steps => steps,
                never = self.collector.keep_checkpointing(self.handles.settings.checkpoint_every) => match never {},
                never = artifacts.keep_sending() => match never {},
                never = self.runner.control.keep_taking_messages() => match never {},
                never = self.runner.disk_guard.watch_disk() => match never {},
            };
            self.runner.end_shells().await;
            self.runner.services.stop_all().await;
            let mut outcome = self.collector.conclude(steps).await;
            outcome.work.warnings.extend(artifacts.send_last().await);
            is_complete.send_replace(true);
            outcome
        };
        let (outcome, ()) = tokio::join!(outcome, uploader.follow(completion));
        // After a loss, processes of the job may still be writing to its tree.
        let is_still = outcome.exit.ending != Ending::Lost;
        let keep_tree = self.report(outcome, uploader).await;
        // A link needs no new inode, which is among the costliest things that a short job makes.
        if !keep_tree && let Err(error) = std::fs::hard_link(self.folder.path.join(RECORD), &reported) {
            tracing::debug!(%error, "cannot note that the attempt is reported");
        }
        self.clean_up(keep_tree, is_still).await;
    }

    async fn run_steps(&self) -> StepsOutcome {
        let mut history = History::default();
        loop {
            match sequence::next(&self.folder.record, &history) {
                Action::Run(plan) => {
                    // In a replay that is past this run, the tree has later work, which must not be cached.
                    let is_replay = self.folder.spool.has_started(plan.run);
                    let ran = self.runner.run_once(&plan).await;
                    self.folder.collect_artifacts(plan.run).await;
                    if plan.saves_caches && !is_replay && ran.exit.is_success() {
                        let kinds = match plan.mark.checked_commit {
                            Some(_) => &[StepKind::Setup, StepKind::Check][..],
                            None => &[StepKind::Setup],
                        };
                        self.job_caches
                            .save_caches(
                                self.folder.tree_of(&plan.mark),
                                kinds,
                                plan.time_spent + ran.time_spent,
                            )
                            .await;
                    }
                    history.runs.push(ran);
                }
                Action::Collect { run, worked_until } => {
                    if !self.folder.spool.has_started(run) {
                        self.runner.services.set_aside(true).await;
                    }
                    match self.collector.commit_to_check(run, worked_until).await {
                        Ok(commit) => history.commits_to_check.push(commit),
                        Err(exit) => history.obstacle = Some(exit),
                    }
                }
                Action::LookForCache { run } => {
                    history.skipped_setups.insert(run, self.runner.skips_setup(run).await);
                }
                Action::Park(park) => match self.runner.park(park).await {
                    Ok(()) => history.parks += 1,
                    Err(exit) => history.obstacle = Some(exit),
                },
                Action::End(end) => {
                    let success = Exit { ending: Ending::Exited, code: 0, reason: None };
                    return StepsOutcome {
                        exit: end.failure.map_or(success, |failure| self.explain(failure)),
                        ended_at: history.runs.last().map_or_else(Timestamp::now, |ran| ran.ended_at),
                        worked_until: end.worked_until,
                        checked_commit: end.checked_commit,
                    };
                }
            }
        }
    }

    /// Adds what the node can tell of the cause from the run's last words.
    fn explain(&self, failure: Failure) -> Exit {
        let cause = failure.run.as_ref().and_then(|mark| {
            let last_words = self
                .folder
                .spool
                .tail(mark.log_offset, &[LogStream::Stderr], MAX_LAST_WORDS)
                .unwrap_or_default();
            let posture = self.folder.place_of(mark).posture;
            let agent = self
                .folder
                .record
                .granted(mark.step)
                .ok()
                .filter(|_| posture == Posture::LinuxDockerLandlock);
            match agent.filter(|_| [126, 127].contains(&failure.exit.code) || last_words.contains("GLIBC_")) {
                Some(agent) => {
                    Some(self.handles.sandboxes.agents.why_not_in_image(&agent.definition.program))
                }
                None => crate::machine::doctor::explain(
                    &self.handles.settings,
                    posture,
                    &failure.exit,
                    &last_words,
                ),
            }
        });
        let has_run = failure.run.is_some();
        let mut exit = failure.into_exit(cause);
        self.folder
            .dead_services()
            .iter()
            .filter(|_| has_run)
            .for_each(|death| exit.add_reason(&death.message));
        exit
    }

    /// Returns whether the tree must be kept.
    async fn report(&self, mut outcome: Outcome, mut uploader: Uploader<'_>) -> bool {
        let promise = self.folder.path.join(PROMISE_TO_KEEP);
        loop {
            if outcome.keep_tree
                && let Err(error) = muster_common::base::files::write_durably(&promise, b"")
            {
                tracing::warn!("{error:#}");
            }
            let pack = self
                .folder
                .worktree()
                .filter(|_| !outcome.work.is_empty())
                .map(|worktree| worktree.result_pack());
            let report = self.folder.signed_report(&self.handles.key, &outcome).await;
            match deliver::report(&self.handles.hub, &report, pack.as_deref(), Some(&mut uploader)).await {
                Ok(()) => {
                    tracing::info!(ending = %outcome.exit.ending, code = outcome.exit.code, "delivered");
                    return outcome.keep_tree || promise.exists();
                }
                Err(Refusal::Unknown) => {
                    tracing::warn!("the hub does not know this job");
                    return self.folder.spool.has_started(0);
                }
                Err(Refusal::BadResult(why)) if pack.is_some() => {
                    outcome = self.collector.undelivered(outcome, &format!("its result was refused ({why})"));
                }
                Err(Refusal::BadResult(why) | Refusal::NotOurs(why)) => {
                    tracing::warn!("the hub refused the report: {why}");
                    return outcome.keep_tree || pack.is_some() || uploader.is_behind();
                }
            }
        }
    }

    async fn give_up(&self, sandbox: &SandboxDir, may_recycle: bool) {
        if let Some(trashed) = self
            .handles
            .folders
            .move_to_trash(&sandbox.folder)
            .filter(|_| may_recycle)
            .map(std::sync::Arc::new)
        {
            self.handles.trees.recycle(sandbox, trashed.clone(), |place| self.folder.worktree_in(place));
            self.job_caches.recycle(sandbox, trashed).await;
        }
        self.handles.caches.take_back();
    }

    async fn clean_up(&self, keep_tree: bool, is_still: bool) {
        self.launcher.dismiss_spare();
        self.give_up(&self.folder.check_sandbox, is_still).await;
        if keep_tree {
            self.folder.forget_secrets();
            crate::base::overlay::unmount(&self.folder.sandbox.folder);
            let kept = std::fs::rename(&self.folder.path, self.folder.kept_folder()).and_then(|()| {
                std::fs::rename(self.folder.sandbox.tree(), self.folder.kept_folder().join("tree"))
            });
            match kept {
                Err(error) if self.folder.sandbox.tree().exists() => {
                    return tracing::error!(%error, "cannot move {} to keep it", self.folder.sandbox.tree().display());
                }
                _ => tracing::warn!("{}", self.folder.where_kept()),
            }
        }
        self.give_up(&self.folder.sandbox, is_still && !keep_tree).await;
        self.handles.folders.discard(&self.folder.path);
    }
}
