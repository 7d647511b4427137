//! One run of a step. Each gets a new supervisor, sandbox and proxy around the same folders, so that nothing which a
//! setup step was given is still there for the next.

use super::agent::AgentTurn;
use super::record::{PREPARED, Prepared};
use super::run::Attempt;
use super::sandboxes::Ready;
use super::{DesiredState, USED_MARK};
use crate::base::folders;
use crate::sandbox::executor::{ResolvedImage, SandboxDir};
use crate::sandbox::spares::SandboxProcesses;
use crate::supervisor::{AgentState, RunPosition, Running, Stop};
use anyhow::{Context, Result};
use jiff::Timestamp;
use muster_common::describe;

use muster_common::agent::usage::Usage;
use muster_common::base::files::StateFile;
use muster_common::base::ids::CommitId;
use muster_common::job::log::LogStream;
use muster_common::job::progress::Heading;
use muster_common::job::receipt::RunEnvironment;
use muster_common::job::report::{Ending, Exit};
use muster_common::job::step::{Place, Step, StepKind};
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub(super) struct RunPlan {
    pub run: usize,
    pub mark: RunPosition,
    pub is_first_in_tree: bool,
    /// The commit to put the tree at first. A new tree is otherwise at the source's base.
    pub move_to: Option<CommitId>,
    pub conversing: Option<AgentTurn>,
    /// By the runs before.
    pub time_spent: Duration,
}

pub(super) struct RunResult {
    pub has_started: bool,
    pub mark: RunPosition,
    pub exit: Exit,
    pub ended_at: Timestamp,
    pub agent: AgentState,
    pub usage: Usage,
    /// What counts towards the timeout.
    pub time_spent: Duration,
}

/// Why the attempt ended before its next run. The hub may have given the job to another node on hearing it, so no
/// later daemon may start that run. This is a stored format.
#[derive(Serialize, Deserialize)]
struct Unstarted {
    exit: Exit,
}

impl StateFile for Unstarted {
    const FORMAT: u32 = 1;
}

impl Attempt {
    /// Does nothing but read the journal if the run is over already.
    pub(super) async fn run_once(&self, plan: &RunPlan) -> RunResult {
        let mut not_started =
            Exit::because(Ending::NotRun, "its supervisor died before the step had started");
        let file = self.folder.join("unstarted.json");
        if let Ok(Some(Unstarted { exit })) = Unstarted::load(&file) {
            not_started = exit;
        } else if !self.spool.has_started(plan.run) {
            if plan.run > 0 {
                self.await_room_for_a_step().await;
                self.await_idle_machine().await;
            }
            let (running, failure) =
                self.start(plan).await.map_or_else(|error| (None, Some(error)), |running| (running, None));
            if running.is_some() {
                let posture = self.place_of(&plan.mark).posture;
                tracing::info!(attempt = %self.record.attempt, step = plan.mark.step, %posture, "started");
                self.admit_shells(&plan.mark).await;
            } else {
                not_started = self.order_to_stop(plan).unwrap_or(not_started);
            }
            self.finish_step(plan.run, &plan.mark, running).await;
            if let Some(error) = failure {
                not_started = self.classify_start_failure(plan.run, &error).await;
            }
            let unstarted = Unstarted { exit: not_started.clone() };
            if !self.spool.has_started(plan.run)
                && let Err(error) = crate::blocking(move || unstarted.save(&file)).await
                && not_started.ending == Ending::Moved
            {
                not_started = Exit::because(
                    Ending::NotRun,
                    format!("it cannot be moved: {why}", why = describe(&error)),
                );
            }
        }
        let has_started = self.spool.has_started(plan.run);
        let journal = self.spool.journal(plan.run).ok().flatten().unwrap_or_default();
        let usage = self.usage_of(plan.run, &journal);
        let (mut exit, ended_at) =
            journal.end.unwrap_or((if has_started { lost() } else { not_started }, Timestamp::now()));
        if has_started && self.has_filled_disk().await {
            self.clear_temporary_files().await;
            exit = self.filled_disk.borrow().clone().filter(|_| !self.orders.borrow().stop).unwrap_or(exit);
        }
        let (mark, started_at) =
            if has_started { (journal.mark, journal.started_at) } else { (plan.mark.clone(), ended_at) };
        let time_spent = journal.pauses.time_outside(started_at, ended_at);
        RunResult { has_started, mark, exit, ended_at, agent: journal.agent, usage, time_spent }
    }

    fn step_of(&self, mark: &RunPosition) -> Option<&Step> {
        self.record.spec.steps.get(mark.step)
    }

    fn tree_of(&self, mark: &RunPosition) -> &SandboxDir {
        if mark.checked_commit.is_some() { &self.check_sandbox } else { &self.sandbox }
    }

    /// That tree, as this run meets it.
    pub(super) fn place_of(&self, mark: &RunPosition) -> SandboxDir {
        let tree = self.tree_of(mark);
        if self.step_of(mark).is_some_and(|step| step.on_host) { tree.unconfined() } else { tree.clone() }
    }

    fn order_to_stop(&self, plan: &RunPlan) -> Option<Exit> {
        let orders = self.orders.borrow();
        if orders.stop {
            let reason = (plan.run == 0).then(|| "it had not started".to_owned());
            return Some(Exit { ending: Ending::Cancelled, code: 0, reason });
        }
        orders
            .halt
            .as_ref()
            .filter(|_| plan.conversing.is_some())
            .map(|why| Exit::because(Ending::OverBudget, why))
            .or_else(|| self.filled_disk.borrow().clone())
            .or(orders.leave.then_some(Exit { ending: Ending::Moved, code: 0, reason: None }))
            .or(self.declined_for_owner(plan.run))
    }

    /// If it is the node that is unfit, and not the job, another node should have it.
    async fn classify_start_failure(&self, run: usize, error: &anyhow::Error) -> Exit {
        if let Some(exit) = self.blame_disk().filter(|_| run == 0) {
            return exit;
        }
        if run == 0
            && let Some(Err(why)) = self.unless_stopped(self.node.attester.attest_again()).await
        {
            self.note(&format!("the node is quarantined, so the job goes back in the queue: {why}"));
            return Exit::because(Ending::Declined, why);
        }
        Exit::because(Ending::NotRun, describe(&error))
    }

    /// Sees out the run that an earlier daemon left, and whatever it had begun for the next.
    pub(super) async fn catch_up(&self, running: Option<Running>) {
        if let Some((_, mark)) = self.latest_mark() {
            self.node.container_jobs.add(&self.place_of(&mark), &self.record.attempt.job);
            self.admit_shells(&mark).await;
        }
        if let Some(running) = running {
            // Read late, because the supervisor may not have written its first line yet.
            running
                .renewed_by(self.lease.subscribe())
                .paused_by(self.presence())
                .wait(self.wait_for_stop(|| self.latest_mark().map(|(_, mark)| mark)), || {
                    self.log_has_grown.notify_one()
                })
                .await;
        }
        match self.latest_mark() {
            Some((run, mark)) => self.finish_step(run, &mark, None).await,
            None => self.state_files.settled().await,
        }
        // A spare may have been waiting for the step after one on the host.
        for sandbox in [&self.sandbox, &self.check_sandbox] {
            self.executor().destroy(sandbox).await;
        }
        if !self.spool.has_started(0) {
            self.node.folders.discard(&self.sandbox.folder);
        }
    }

    fn latest_mark(&self) -> Option<(usize, RunPosition)> {
        let run = self.spool.started_runs().checked_sub(1)?;
        Some((run, self.spool.journal(run).ok()??.mark))
    }

    /// The hub's budget stops only agents: a check costs nothing. A move waits for a command that may not run twice.
    async fn wait_for_stop(&self, mark: impl Fn() -> Option<RunPosition>) -> Stop {
        let kind = || mark().and_then(|mark| self.step_of(&mark)).map(|step| step.kind);
        let is_halted = |orders: &DesiredState| orders.halt.is_some() && kind() == Some(StepKind::Agent);
        let may_move =
            || self.record.spec.retries > 0 || kind().is_some_and(|kind| kind != StepKind::Command);
        let (mut orders, mut filled_disk) = (self.orders.clone(), self.filled_disk.subscribe());
        let ordered = async {
            match orders
                .wait_for(|orders| orders.stop || is_halted(orders) || (orders.leave && may_move()))
                .await
            {
                Ok(orders) if !orders.stop && is_halted(&orders) => Stop::OverBudget,
                Ok(orders) if !orders.stop => Stop::Moved,
                _ => Stop::Cancelled,
            }
        };
        tokio::select! {
            stop = ordered => stop,
            _ = async { filled_disk.wait_for(Option::is_some).await.is_ok() } => Stop::AtOnce,
        }
    }

    /// Waits for the run, ends whatever is left of its sandbox, and sees that its journal says how it ended.
    async fn finish_step(&self, run: usize, mark: &RunPosition, running: Option<Running>) {
        let mut spent = None;
        if let Some(running) = running {
            self.node.container_jobs.add(&self.place_of(mark), &self.record.attempt.job);
            let running = running.renewed_by(self.lease.subscribe()).paused_by(self.presence());
            let stop = self.wait_for_stop(|| Some(mark.clone()));
            spent = Some(running.wait(stop, || self.log_has_grown.notify_one()).await);
        }
        let (place, mut ran_out_of_memory) = (self.place_of(mark), false);
        // A supervisor writes the end only when every process of the step has gone.
        if spent.is_some() && matches!(self.spool.journal(run), Ok(Some(journal)) if journal.end.is_some()) {
            self.destroy_later(place.clone(), spent);
        } else {
            let (node, trashed) = (self.node.clone(), place.clone());
            let destroyed =
                tokio::spawn(async move { node.executors.of(trashed.posture).destroy(&trashed).await });
            // No process of the job is there if the step has not started, so a cancel need not wait for the engine.
            if self.spool.has_started(run) || !self.orders.borrow().stop {
                ran_out_of_memory = destroyed.await.unwrap_or_default();
            }
        }
        self.state_files.settled().await;
        if !place.posture.is_confined()
            && let Err(error) = self.tree_of(mark).hand_back().await
        {
            tracing::warn!(attempt = %self.record.attempt, "cannot give the tree back to the job's user: {error:#}");
        }
        if matches!(self.spool.journal(run), Ok(Some(journal)) if journal.end.is_none()) {
            let out_of_memory =
                Exit { code: 137, ..Exit::because(Ending::Exited, crate::supervisor::OUT_OF_MEMORY) };
            if let Err(error) = self.spool.close(run, if ran_out_of_memory { out_of_memory } else { lost() })
            {
                tracing::warn!(attempt = %self.record.attempt, "cannot close the journal: {error:#}");
            }
            if !ran_out_of_memory {
                self.note("the log may be cut short here: the step's supervisor was killed, or its machine restarted");
            }
        }
    }

    /// `None`, here and below, if the attempt was stopped first.
    async fn start(&self, plan: &RunPlan) -> Result<Option<Running>> {
        let (evidence, platform) = if plan.run == 0 {
            let Some((evidence, platform)) = self.unless_called_off(self.fetch_inputs()).await.transpose()?
            else {
                return Ok(None);
            };
            ((*evidence).clone(), platform)
        } else if self.order_to_stop(plan).is_some() {
            return Ok(None);
        } else {
            self.prepared().map(|Prepared { platform, setting, .. }| (setting.evidence, platform))?
        };
        if plan.is_first_in_tree && plan.mark.checked_commit.is_some() {
            self.node.folders.discard(&self.check_sandbox.folder);
            self.create(&self.check_sandbox)?;
        }
        // An engine that hangs must not hold up a cancel. The sandbox is destroyed afterwards in any case.
        let launched = self.unless_stopped(self.launch(&plan.mark, &platform, &evidence));
        let (ready, arranged) = tokio::join!(launched, self.arrange_tree(plan, &platform));
        let Some(ready) = ready.filter(|_| !self.orders.borrow().stop) else { return Ok(None) };
        arranged?;
        let ready = ready?;
        if plan.run == 0 {
            let setting = RunEnvironment {
                evidence,
                image_digest: platform.image_digest.clone(),
                image_build: platform.image_build.clone(),
                policy_digest: ready.start.policy.as_ref().map(|policy| policy.digest()),
                started_at: Timestamp::now(),
            };
            self.order_spare(&plan.mark, platform.clone());
            let prepared = Prepared { platform, setting, enforcement: ready.enforcement.clone() };
            prepared.save_unsynced(&self.folder.join(PREPARED))?;
            std::fs::write(self.sandbox.folder.join(USED_MARK), self.record.attempt.to_string())?;
        }
        self.hand_over(plan, ready).await
    }

    async fn arrange_tree(&self, plan: &RunPlan, platform: &ResolvedImage) -> Result<()> {
        let source_base = self.record.spec.source.as_ref().map(|source| source.base());
        let commit = plan.move_to.as_ref().or(source_base.filter(|_| plan.is_first_in_tree));
        let trees = self.worktree_in(self.tree_of(&plan.mark)).zip(self.worktree());
        let (Some(commit), Some((tree, own))) = (commit, trees) else { return Ok(()) };
        let spare = match plan.is_first_in_tree {
            true => self.node.take_tree(&tree.source().repository, self.tree_of(&plan.mark)).await?,
            false => self.tree_of(&plan.mark).bar_from_recycling().map(|()| None)?,
        };
        let done = self.check_out(&tree, &own, commit, spare, plan.run == 0).await?;
        // A new tree has no filter yet, since only its setup could have given it one.
        if done.has_encodings || (done.has_filters && !plan.is_first_in_tree) {
            self.convert_files(self.tree_of(&plan.mark), platform).await;
        }
        if plan.is_first_in_tree {
            self.restore_caches(self.tree_of(&plan.mark), platform).await?;
        }
        Ok(())
    }

    pub(super) fn prepared(&self) -> Result<Prepared> {
        Prepared::load(&self.folder.join(PREPARED))?.context("the record of the job's start is gone")
    }

    async fn hand_over(
        &self,
        plan: &RunPlan,
        Ready { processes: SandboxProcesses { mut supervisor, proxy }, mut start, .. }: Ready,
    ) -> Result<Option<Running>> {
        let place = self.place_of(&plan.mark);
        let mut handles = self.spool.handles(plan.run)?;
        let endowed = async {
            let proxy_launch = self.configure_step(plan, &place, &mut start).await?;
            if let Some(proxy) = proxy {
                let listener =
                    supervisor.proxy_listener.take().context("the sandbox gave its proxy no socket")?;
                self.state_files.add_rules(&self.orders.borrow().added_rules)?;
                handles.proxy = Some(proxy_launch.open(&self.node, &place, proxy, listener).await?);
            }
            anyhow::Ok(())
        };
        // All that a daemon would need after a power cut is on disk before the step starts.
        let written =
            [self.folder.clone()].into_iter().chain((plan.run == 0).then(|| self.folder.join(PREPARED)));
        let (synced, recorded, endowed) =
            tokio::join!(folders::sync_together(written), self.is_on_record(), endowed);
        synced.and(recorded).and(endowed)?;
        start.lease = self.await_lease().await;
        if self.order_to_stop(plan).is_some() {
            return Ok(None);
        }
        let events = start.agent.as_ref().map(|watch| watch.format);
        let heading =
            Heading { title: self.masked(&self.title(&plan.mark)), place: Place::of(place.posture), events };
        self.write_log(LogStream::Step, &serde_json::to_string(&heading)?);
        start.max_log_size = self.record.max_log_size;
        start.mark = RunPosition { log_offset: self.spool.log_length(), ..plan.mark.clone() };
        supervisor.start(start, handles).await.map(Some)
    }

    fn title(&self, mark: &RunPosition) -> String {
        let step = &self.record.spec.steps[mark.step];
        match step.kind {
            StepKind::Setup if mark.checked_commit.is_some() => {
                format!("setup for the checks: {}", step.name())
            }
            StepKind::Agent if mark.round > 0 => {
                format!("fix {} of {}: {}", mark.round, self.record.spec.fix.unwrap_or(0), step.name())
            }
            kind => format!("{kind}: {}", step.name()),
        }
    }
}

fn lost() -> Exit {
    Exit::because(
        Ending::Lost,
        "its supervisor was killed, or its machine restarted; the log may be cut short",
    )
}
