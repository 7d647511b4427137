//! One run of a step. Each gets a new supervisor, sandbox and proxy around the same folders, so that nothing which a
//! setup step was given is still there for the next.

use super::record::{PREPARED, Park, Prepared, RunEnvironment};
use super::sequence::{Asked, Resume};
use super::services::{NotReady, Services};
use super::step_config::{self, Conversation, StepInputs};
use super::{DesiredState, USED_MARK};
use crate::agent::conversation::StateFolder;
use crate::attempt::control::Control;
use crate::attempt::folder::AttemptFolder;
use crate::attempt::inputs::Inputs;
use crate::attempt::launcher::{Launcher, Ready};
use crate::attempt::lease::LeaseKeeper;
use crate::attempt::low_disk::DiskGuard;
use crate::attempt::sequence::{RunPlan, RunResult};
use crate::attempt::trees::Trees;
use crate::base::folders;
use crate::base::folders::Folders;
use crate::base::sandbox_dir::SandboxDir;
use crate::machine::attestation::Attester;
use crate::network::Roots;
use crate::sandbox::Sandboxes;
use crate::sandbox::spares::SandboxProcesses;
use crate::supervisor::{RunPosition, Running};
use anyhow::{Context, Result};
use jiff::Timestamp;
use muster_common::base::backoff::Backoff;
use muster_common::config::settings::Settings;
use muster_common::describe;
use muster_common::job::step::StepKind;
use std::sync::Arc;

use muster_common::base::files::StateFile;
use muster_common::job::log::LogStream;
use muster_common::job::progress::Heading;
use muster_common::job::report::{Ending, Exit};
use muster_common::job::step::Place;
use serde::{Deserialize, Serialize};

/// Why the attempt ended before its next run. The hub may have given the job to another node on hearing it, so no
/// later daemon may start that run. This is a stored format.
#[derive(Serialize, Deserialize)]
struct Unstarted {
    exit: Exit,
}

impl StateFile for Unstarted {
    const FORMAT: u32 = 1;
}

const UNANSWERED: &str =
    "Nobody has answered in time. Use your own judgement, and say in your summary what you have assumed.";

type Fetched = (Arc<muster_common::fleet::attestation::Evidence>, crate::sandbox::executor::ResolvedImage);

pub(super) struct Runner<'a> {
    pub folder: &'a AttemptFolder,
    pub control: &'a Control<'a>,
    pub disk_guard: &'a DiskGuard<'a>,
    pub lease: &'a LeaseKeeper<'a>,
    pub launcher: &'a Launcher<'a>,
    pub inputs: Inputs<'a>,
    pub trees: Trees<'a>,
    pub services: &'a Services<'a>,
    pub sandboxes: &'a Arc<Sandboxes>,
    pub attester: &'a Attester,
    pub settings: &'a Settings,
    pub roots: &'a Roots,
    pub folders: &'a Folders,
    /// What was fetched for the first run before that was known.
    pub fetched: parking_lot::Mutex<Option<Result<Fetched>>>,
}

impl Runner<'_> {
    /// Does nothing but read the journal if the run is over already.
    pub(super) async fn run_once(&self, plan: &RunPlan) -> RunResult {
        let mut not_started =
            Exit::because(Ending::NotRun, "its supervisor died before the step had started");
        let file = self.folder.path.join("unstarted.json");
        if let Ok(Some(Unstarted { exit })) = Unstarted::load(&file) {
            not_started = exit;
        } else if !self.folder.spool.has_started(plan.run) {
            if plan.run > 0 {
                self.disk_guard.await_room_for_a_step().await;
                self.control.await_idle_machine().await;
            }
            let (running, failure) =
                self.start(plan).await.map_or_else(|error| (None, Some(error)), |running| (running, None));
            if running.is_some() {
                let posture = self.folder.place_of(&plan.mark).posture;
                tracing::info!(step = plan.mark.step, %posture, "started");
                self.admit_shells(&plan.mark).await;
            } else {
                not_started = self.control.order_to_stop(plan).unwrap_or(not_started);
            }
            self.finish_step(plan.run, &plan.mark, running).await;
            if let Some(error) = failure {
                not_started = self.classify_start_failure(plan.run, &error).await;
            }
            let unstarted = Unstarted { exit: not_started.clone() };
            if !self.folder.spool.has_started(plan.run)
                && let Err(error) = crate::base::blocking(move || unstarted.save(&file)).await
                && not_started.ending == Ending::Moved
            {
                not_started = Exit::because(
                    Ending::NotRun,
                    format!("it cannot be moved: {why}", why = describe(&error)),
                );
            }
        }
        let has_started = self.folder.spool.has_started(plan.run);
        let journal = self.folder.spool.journal(plan.run).ok().flatten().unwrap_or_default();
        let (usage, review) = (self.folder.usage_of(plan.run, &journal), self.folder.review_in(&journal));
        let (mut exit, ended_at) =
            journal.end.unwrap_or((if has_started { lost() } else { not_started }, Timestamp::now()));
        if has_started && self.disk_guard.has_filled_disk().await {
            self.disk_guard.clear_temporary_files().await;
            exit = self
                .control
                .filled_disk
                .borrow()
                .clone()
                .filter(|_| !self.control.desired.borrow().stop)
                .unwrap_or(exit);
        }
        let (mark, started_at) =
            if has_started { (journal.mark, journal.started_at) } else { (plan.mark.clone(), ended_at) };
        let time_spent = journal.pauses.time_outside(started_at, ended_at);
        if exit.ending == Ending::OverBudget {
            exit.reason = exit.reason.or_else(|| self.control.desired.borrow().halt.clone());
        }
        let metered =
            plan.turn.as_ref().map(|_| self.folder.state_files.metered_usage(plan.run)).unwrap_or_default();
        let by_events = journal
            .agent
            .rate_limit
            .map(|limit| muster_common::agent::usage::reset_time(limit.until, ended_at));
        RunResult {
            limited_until: metered.limited_until.or(by_events).filter(|_| exit.ending == Ending::Exited),
            was_answered: metered.was_answered || journal.agent.has_been_answered(),
            wanted_more_than_downloads: mark.is_on_result
                && self.folder.state_files.wanted_more_than_downloads(plan.run),
            review,
            agent: journal.agent,
            has_started,
            mark,
            exit,
            ended_at,
            usage,
            time_spent,
        }
    }

    /// For the tree whose first run that is. Once the run has started, the answer stays what it was.
    pub(super) async fn skips_setup(&self, run: usize) -> bool {
        let mark = self.folder.setup_skipped_mark(run);
        if self.folder.spool.has_started(run) {
            return mark.exists();
        }
        let platform = if run == 0 {
            let fetched = self.control.unless_called_off(self.inputs.fetch_inputs()).await;
            let platform = fetched.iter().flatten().map(|(_, platform)| platform.clone()).next();
            *self.fetched.lock() = fetched;
            platform
        } else {
            self.folder.prepared().ok().map(|prepared| prepared.platform)
        };
        let _ = std::fs::remove_file(&mark);
        // The mark reaches the disk with the attempt's folder, before the run starts.
        let skips = platform.is_some_and(|platform| self.trees.job_caches.can_skip_setup(&platform))
            && std::fs::write(mark, "").is_ok();
        self.trees.job_caches.in_place_of_setup.lock().take_if(|_| !skips);
        skips
    }

    /// If it is the node that is unfit, and not the job, another node should have it.
    async fn classify_start_failure(&self, run: usize, error: &anyhow::Error) -> Exit {
        if let Some(exit) = self.disk_guard.decline_if_low().filter(|_| run == 0) {
            return exit;
        }
        if error.is::<NotReady>() {
            return Exit { code: 1, ..Exit::because(Ending::Exited, error.to_string()) };
        }
        if run == 0
            && let Some(Err(why)) = self.control.unless_stopped(self.attester.attest_again()).await
        {
            self.folder.note(&format!("the node is quarantined, so the job goes back in the queue: {why}"));
            return Exit::because(Ending::Declined, why);
        }
        Exit::because(Ending::NotRun, describe(error))
    }

    /// Sees out the run that an earlier daemon left, and whatever it had begun for the next.
    pub(super) async fn catch_up(&self, running: Option<Running>) {
        for sandbox in [&self.folder.sandbox, &self.folder.check_sandbox]
            .into_iter()
            .filter(|sandbox| sandbox.folder.exists())
        {
            let _ = sandbox.complete();
        }
        self.services.recover().await;
        if let Some((_, mark)) = self.folder.latest_mark() {
            self.sandboxes.container_jobs.add(&self.folder.place_of(&mark), &self.folder.record.attempt.job);
            self.admit_shells(&mark).await;
        }
        if let Some(running) = running {
            // Read late, because the supervisor may not have written its first line yet.
            running
                .steered_by(self.control.said.subscribe())
                .renewed_by(self.lease.current.subscribe())
                .paused_by(self.control.presence())
                .wait(self.control.wait_for_stop(|| self.folder.latest_mark().map(|(_, mark)| mark)), || {
                    self.folder.log_has_grown.notify_one()
                })
                .await;
        }
        match self.folder.latest_mark() {
            Some((run, mark)) => self.finish_step(run, &mark, None).await,
            None => self.folder.state_files.await_proxy_exit().await,
        }
        // A spare may have been waiting for the step after one on the host.
        for sandbox in [&self.folder.sandbox, &self.folder.check_sandbox] {
            self.sandboxes.executors.of(self.folder.record.posture).destroy(sandbox).await;
        }
        if !self.folder.spool.has_started(0) {
            self.folders.discard(&self.folder.sandbox.folder);
        }
    }

    /// Waits for the run, ends whatever is left of its sandbox, and sees that its journal says how it ended.
    async fn finish_step(&self, run: usize, mark: &RunPosition, running: Option<Running>) {
        let mut finished = None;
        if let Some(running) = running {
            self.sandboxes.container_jobs.add(&self.folder.place_of(mark), &self.folder.record.attempt.job);
            let running = running
                .steered_by(self.control.said.subscribe())
                .renewed_by(self.lease.current.subscribe())
                .paused_by(self.control.presence());
            let stop = self.control.wait_for_stop(|| Some(mark.clone()));
            finished = Some(running.wait(stop, || self.folder.log_has_grown.notify_one()).await);
        }
        let (place, mut ran_out_of_memory) = (self.folder.place_of(mark), false);
        // A supervisor writes the end only when every process of the step has gone.
        if finished.is_some()
            && matches!(self.folder.spool.journal(run), Ok(Some(journal)) if journal.end.is_some())
        {
            self.launcher.destroy_later(place.clone(), finished);
        } else {
            let (sandboxes, trashed) = (self.sandboxes.clone(), place.clone());
            let destroyed =
                tokio::spawn(async move { sandboxes.executors.of(trashed.posture).destroy(&trashed).await });
            // No process of the job is there if the step has not started, so a cancel need not wait for the engine.
            if self.folder.spool.has_started(run) || !self.control.desired.borrow().stop {
                ran_out_of_memory = destroyed.await.unwrap_or_default();
            }
        }
        self.folder.state_files.await_proxy_exit().await;
        if !place.posture.is_confined()
            && let Err(error) = self.folder.tree_of(mark).hand_back().await
        {
            tracing::warn!("cannot give the tree back to the job's user: {error:#}");
        }
        if matches!(self.folder.spool.journal(run), Ok(Some(journal)) if journal.end.is_none()) {
            let out_of_memory =
                Exit { code: 137, ..Exit::because(Ending::Exited, crate::supervisor::OUT_OF_MEMORY) };
            if let Err(error) =
                self.folder.spool.close(run, if ran_out_of_memory { out_of_memory } else { lost() })
            {
                tracing::warn!("cannot close the journal: {error:#}");
            }
            if !ran_out_of_memory {
                self.folder.note("the log may be cut short here: the step's supervisor was killed, or its machine restarted");
            }
        }
    }

    /// `None`, here and below, if the attempt was stopped first.
    async fn start(&self, plan: &RunPlan) -> Result<Option<Running>> {
        let (evidence, platform) = if plan.run == 0 {
            let fetched = self.fetched.lock().take();
            let fetch = async {
                if let Some(fetched) = fetched { fetched } else { self.inputs.fetch_inputs().await }
            };
            let Some((evidence, platform)) = self.control.unless_called_off(fetch).await.transpose()? else {
                return Ok(None);
            };
            ((*evidence).clone(), platform)
        } else if self.control.order_to_stop(plan).is_some() {
            return Ok(None);
        } else {
            self.folder.prepared().map(|Prepared { platform, setting, .. }| (setting.evidence, platform))?
        };
        self.services.clear_for(plan).await;
        if plan.is_first_in_tree && plan.mark.checked_commit.is_some() {
            self.folders.discard(&self.folder.check_sandbox.folder);
            self.launcher.create(&self.folder.check_sandbox)?;
        }
        // A service runs in the tree, and the step joins its network, so a job that has any does one thing after the other.
        let is_review = self.folder.step_of(&plan.mark).is_some_and(|step| step.kind == StepKind::Review);
        let (has_services, mut network) = (!self.folder.record.spec.services.is_empty() && !is_review, None);
        // A sandbox sees a cache only if that was mounted before it started.
        let is_arranged_first =
            (plan.is_first_in_tree && self.trees.job_caches.may_mount().await) || has_services;
        if is_arranged_first {
            self.trees.arrange_tree(plan, &platform).await?;
        }
        if has_services {
            let Some(provided) = self.control.unless_stopped(self.services.provide(plan, &platform)).await
            else {
                return Ok(None);
            };
            network = provided?;
        }
        let arrange =
            async { if is_arranged_first { Ok(()) } else { self.trees.arrange_tree(plan, &platform).await } };
        // An engine that hangs must not hold up a cancel. The sandbox is destroyed afterwards in any case.
        let launched = self.control.unless_stopped(self.launcher.launch(
            &plan.mark,
            &platform,
            &evidence,
            network.as_ref(),
        ));
        let (ready, arranged) = tokio::join!(launched, arrange);
        let Some(ready) = ready.filter(|_| !self.control.desired.borrow().stop) else { return Ok(None) };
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
            self.launcher.order_spare(&plan.mark, platform.clone());
            let prepared = Prepared { platform, setting, enforcement: ready.enforcement.clone() };
            prepared.save_unsynced(&self.folder.path.join(PREPARED))?;
            std::fs::write(
                self.folder.sandbox.folder.join(USED_MARK),
                self.folder.record.attempt.to_string(),
            )?;
        }
        self.start_supervised(plan, ready).await
    }

    async fn start_supervised(
        &self,
        plan: &RunPlan,
        Ready { processes: SandboxProcesses { mut supervisor, proxy }, mut start, .. }: Ready,
    ) -> Result<Option<Running>> {
        let place = self.folder.place_of(&plan.mark);
        let mut handles = self.folder.spool.handles(plan.run, place.posture.is_confined())?;
        let mut is_unanswered = false;
        let configured = async {
            let conversation = Box::pin(self.open_conversation(plan, &place)).await?;
            is_unanswered = conversation.as_ref().is_some_and(|conversation| conversation.is_unanswered);
            let step = StepInputs {
                record: &self.folder.record,
                plan,
                place: &place,
                secrets: self.folder.secrets()?,
                conversation,
                reached: &self.folder.reached()?,
            };
            let proxy_launch = step.configure(&mut start)?;
            start.pauses_unwatched = self.sandboxes.pauses_unwatched();
            self.folder.show_companions(&place, &mut start);
            if let Some(program) =
                start.command.first_mut().filter(|_| plan.turn.is_some() && !place.posture.is_confined())
                && let Some(installed) =
                    crate::sandbox::agents::find(program).filter(|_| !start.env.contains_key("PATH"))
            {
                *program = installed.display().to_string();
            }
            if let Some(proxy) = proxy {
                self.folder.state_files.add_rules(&self.control.desired.borrow().added_rules)?;
                handles.proxy = Some(
                    proxy_launch
                        .open(
                            Some((self.settings, self.roots)),
                            &self.folder.state_files,
                            &place,
                            proxy,
                            &mut supervisor,
                        )
                        .await?,
                );
            }
            anyhow::Ok(())
        };
        // All that a daemon would need after a power cut is on disk before the step starts.
        let written = [self.folder.path.clone()]
            .into_iter()
            .chain((plan.run == 0).then(|| self.folder.path.join(PREPARED)));
        let (synced, recorded, configured) =
            tokio::join!(folders::sync_together(written), self.folder.is_on_record(), configured);
        synced.and(recorded).and(configured)?;
        start.lease = self.lease.await_lease().await;
        if self.control.order_to_stop(plan).is_some() {
            return Ok(None);
        }
        let events = start.agent.as_ref().map(|watch| watch.format);
        let heading = Heading {
            title: self.folder.masked(&step_config::title(&self.folder.record.spec, &plan.mark)),
            place: Place::of(place.posture),
            events,
        };
        self.folder.write_log(LogStream::Step, &serde_json::to_string(&heading)?);
        start.max_log_size = self.folder.record.max_log_size;
        start.mark =
            RunPosition { log_offset: self.folder.spool.log_length(), is_unanswered, ..plan.mark.clone() };
        supervisor.start(start, handles).await.map(Some)
    }

    /// Waits, with no sandbox and no slot, until the hub says to go on.
    pub(super) async fn park(&self, park: Park) -> Result<(), Exit> {
        let Park { number, until, next_run, .. } = park;
        let why = match &park.question {
            Some(question) => {
                let choices = String::from_iter(
                    question
                        .choices
                        .iter()
                        .zip(1..)
                        .map(|(choice, number)| format!("\n  {number}. {choice}")),
                );
                let job = &self.folder.record.attempt.job;
                format!(
                    "the agent asks: {}{choices}\nthe job waits for `muster answer {job} TEXT`",
                    question.sentence()
                )
            }
            None => "the provider's rate limit parks the job".to_owned(),
        };
        if self.folder.spool.has_started(next_run) {
            return Ok(());
        }
        self.services.set_aside(false).await;
        if self.folder.latest_park().is_none_or(|latest| latest.number < number) {
            let file = self.folder.path.join("park.json");
            let saved = crate::base::blocking(move || park.save(&file)).await;
            saved.map_err(|error| {
                Exit::because(Ending::NotRun, format!("it cannot be parked: {why}", why = describe(&error)))
            })?;
            self.folder.note(&format!("{why} until {}", until.strftime("%F %T UTC")));
        }
        let mut desired = self.control.desired.clone();
        let is_over = |desired: &DesiredState| {
            desired.parks_over >= number || desired.stop || desired.leave || desired.halt.is_some()
        };
        let _ = desired.wait_for(is_over).await;
        Ok(())
    }

    /// Readies the agent's state folder, and writes out the whole prompt. It is `None` for a step with no agent.
    async fn open_conversation(&self, plan: &RunPlan, place: &SandboxDir) -> Result<Option<Conversation>> {
        let Some((turn, task)) =
            plan.turn.as_ref().zip(self.folder.record.spec.steps[plan.mark.step].agent.as_ref())
        else {
            return Ok(None);
        };
        let agent = &self.folder.record.granted(plan.mark.step)?.definition;
        let state = StateFolder::of(agent, place, &self.folder.record.spec.env, task.endpoint.is_some());
        let state = state
            .map(|state| state.started_in(self.folder.record.spec.steps[plan.mark.step].workdir.as_deref()));
        if let Some(state) = &state {
            state.create(place).await?;
        }
        let thread = match &turn.resume {
            Resume::Nothing => None,
            Resume::Own(thread) => Some(thread.clone()),
            Resume::Inherited => {
                Some(state.as_ref().context("its agent has no state folder")?.unpack(place).await?)
            }
        };
        let streams = [LogStream::Stdout, LogStream::Stderr, LogStream::Note];
        let mut prompt = turn.prompt_with(|offset, length| {
            self.folder.spool.tail(offset, &streams, length).unwrap_or_default()
        });
        let (step, runtime) =
            (&self.folder.record.spec.steps[plan.mark.step], &self.sandboxes.executors.runtime);
        let tool = if place.posture.is_confined() {
            runtime.helper_command(&["tool"])
        } else {
            runtime.host_command("tool")?
        };
        let mut briefing = self.folder.brief(step, place, tool).await?;
        if step.kind == StepKind::Review && thread.is_none() {
            prompt = self.folder.prepare_review(place).await?;
        }
        if !matches!(turn.resume, Resume::Own(_)) {
            prompt += &self.folder.announce_attachments(&mut briefing);
        }
        let messages = if step.kind == StepKind::Agent { self.control.take_messages()? } else { Vec::new() };
        let in_prompt = Vec::from_iter(
            self.control.said.borrow().iter().take(messages.len()).skip(turn.delivered as usize).cloned(),
        );
        let is_answered = |asked: &Asked| {
            messages.iter().skip(asked.after as usize).any(|message| message.answers.is_some())
        };
        let unanswered = turn.asked.as_ref().filter(|asked| !is_answered(asked));
        prompt.extend(
            unanswered.map(|asked| format!("\n\nYou asked: {}\n\n{UNANSWERED}", asked.question.sentence())),
        );
        prompt.extend(in_prompt.iter().map(|said| format!("\n\n{}", said.for_agent)));
        let (state_folder, is_unanswered) = (state.and_then(|state| state.in_sandbox), unanswered.is_some());
        Ok(Some(Conversation {
            prompt,
            thread,
            state_folder,
            briefing,
            delivered: turn.delivered,
            in_prompt,
            is_unanswered,
        }))
    }

    pub(super) async fn reattach(&self) -> Option<Running> {
        let mut backoff = Backoff::default();
        loop {
            match self.sandboxes.executors.of(self.folder.record.posture).reattach(&self.folder.spool).await {
                Ok(running) => return running,
                Err(error) => tracing::warn!("cannot re-attach: {error:#}"),
            }
            backoff.pause().await;
        }
    }
}

fn lost() -> Exit {
    Exit::because(
        Ending::Lost,
        "its supervisor was killed, or its machine restarted; the log may be cut short",
    )
}
