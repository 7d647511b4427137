//! The order of an attempt's runs: setup, the work, and then rounds of checks and fixes.
//!
//! What comes next depends only on the journals of the runs before, so a later daemon finds the same course.

use super::agent::{AgentTurn, Resume};
use super::run::Attempt;
use super::steps::{RunPlan, RunResult};
use crate::sandbox::executor::SandboxDir;
use crate::supervisor::RunPosition;
use jiff::Timestamp;
use muster_common::agent::usage::Usage;
use muster_common::base::ids::CommitId;
use muster_common::base::text::{count, quoted};
use muster_common::describe;
use muster_common::job::checkpoint::Position;
use muster_common::job::log::LogStream;
use muster_common::job::report::{Ending, Exit};
use muster_common::job::step::{Step, StepKind};
use std::time::Duration;

/// How much of the failed checks' output an agent is given, all together.
const MAX_FEEDBACK: usize = 24_000;
const MAX_LAST_WORDS: usize = 32_000;
const INTERRUPTED: &str = "Work on this was interrupted, and goes on here in a new checkout. It holds the changes up to \
                           shortly before, but no ignored file and no running process. Look at what is there, and go on:\n\n";

pub(super) struct StepsOutcome {
    pub exit: Exit,
    pub ended_at: Timestamp,
    /// When the last run in the job's own tree ended. `None` if that tree holds no work.
    pub worked_until: Option<Timestamp>,
    /// What the last round of checks judged, unless an agent has run since.
    pub checked_commit: Option<CommitId>,
}

pub(super) struct StepSequence<'a> {
    pub attempt: &'a Attempt,
    pub next_run: usize,
    round: u32,
    pub parks: u32,
    time_spent: Duration,
    pub usage: Usage,
    /// Of the latest agent.
    pub resume: Resume,
    is_at_base: bool,
    has_own_tree: bool,
    /// Of the checkpoint that it goes on from.
    start: Position,
    /// Whether it was this daemon that started the latest run.
    has_just_run: bool,
    finale: StepsOutcome,
}

impl Attempt {
    pub(super) async fn run_steps(&self) -> StepsOutcome {
        let success = Exit { ending: Ending::Exited, code: 0, reason: None };
        let resumption = self.record.resumption.as_ref();
        let start = resumption.map(|from| from.position).unwrap_or_default();
        let mut sequence = StepSequence {
            attempt: self,
            next_run: 0,
            round: start.round,
            start,
            has_own_tree: false,
            parks: 0,
            time_spent: resumption.map(|from| from.time_spent).unwrap_or_default(),
            usage: Usage::default(),
            resume: if self.record.spec.continues { Resume::Inherited } else { Resume::Nothing },
            is_at_base: self.record.starting_point().is_none(),
            has_just_run: false,
            finale: StepsOutcome {
                exit: success,
                ended_at: Timestamp::now(),
                worked_until: None,
                checked_commit: None,
            },
        };
        if let Err(exit) = sequence.follow().await {
            sequence.finale.exit = exit;
        }
        sequence.finale
    }
}

impl<'a> StepSequence<'a> {
    fn steps(&self, kinds: &'a [StepKind]) -> impl Iterator<Item = (usize, &'a Step)> + use<'a> {
        self.attempt.record.spec.steps.iter().enumerate().filter(|(_, step)| kinds.contains(&step.kind))
    }

    /// The error is how the job ends.
    async fn follow(&mut self) -> Result<(), Exit> {
        let spec = &self.attempt.record.spec;
        if spec.has(StepKind::Agent) || spec.has(StepKind::Command) || !spec.has(StepKind::Check) {
            self.work().await?;
        }
        while spec.has(StepKind::Check) {
            let failures = self.check().await?;
            let Some((step, first)) = failures.first() else { break };
            let Some((agent, task)) = spec.tasks().next_back().filter(|_| self.round < spec.fix.unwrap_or(0))
            else {
                let fixes = match self.round {
                    0 => String::new(),
                    round => format!(" after {} to fix it", count(round as usize, "attempt")),
                };
                return Err(
                    self.failure(first, &format!("the check {} failed{fixes}: ", quoted(&step.name())))
                );
            };
            self.round += 1;
            let feedback = self.feedback(&failures);
            self.run_agent(
                agent,
                &feedback,
                &format!("{}\n\nYou have worked on this. {feedback}", task.prompt),
            )
            .await?;
        }
        Ok(())
    }

    async fn work(&mut self) -> Result<(), Exit> {
        let mut has_conversed = false;
        for (index, step) in self.steps(&[StepKind::Setup, StepKind::Agent, StepKind::Command]) {
            let is_done = index < self.start.step && step.kind != StepKind::Setup;
            if let Some(task) = &step.agent {
                if std::mem::replace(&mut has_conversed, true) {
                    self.resume = Resume::Nothing;
                }
                let resumption = self.attempt.record.resumption.as_ref();
                if resumption.is_some_and(|from| from.conversation_of == Some(index)) {
                    self.resume = Resume::Inherited;
                }
                if !is_done {
                    let was_interrupted = self.start.is_under_way && index == self.start.step;
                    let prompt = format!("{}{}", if was_interrupted { INTERRUPTED } else { "" }, task.prompt);
                    self.run_agent(index, &prompt, &prompt).await?;
                }
                continue;
            } else if is_done {
                continue;
            }
            let ran = self.run_in_own_tree(index, None).await;
            if !ran.exit.is_success() {
                return Err(
                    self.failure(&ran, if step.kind == StepKind::Setup { "its setup failed: " } else { "" })
                );
            }
            let is_last_setup = step.kind == StepKind::Setup
                && self.steps(&[StepKind::Setup]).all(|(other, _)| other <= index);
            if is_last_setup {
                self.save_caches(&self.attempt.sandbox, &[StepKind::Setup]).await;
            }
        }
        Ok(())
    }

    /// Setup gets more network and secrets than an agent does, so it runs before any agent's work is in the tree.
    pub(super) async fn run_in_own_tree(&mut self, step: usize, conversing: Option<AgentTurn>) -> RunResult {
        let record = &self.attempt.record;
        let is_setup = record.spec.steps[step].kind == StepKind::Setup;
        let move_to = record.starting_point().cloned().filter(|_| !self.is_at_base && !is_setup);
        let is_first_in_tree = !std::mem::replace(&mut self.has_own_tree, true);
        let plan = RunPlan { is_first_in_tree, move_to, conversing, ..self.plan(step, None) };
        let ran = self.run(plan).await;
        if ran.has_started {
            self.is_at_base |= !is_setup;
            self.finale.worked_until = self.is_at_base.then_some(ran.ended_at);
            self.finale.checked_commit = None;
        }
        ran
    }

    /// One round, in a tree that has nothing of the work but its commit. Returns the checks that failed.
    async fn check(&mut self) -> Result<Vec<(&'a Step, RunResult)>, Exit> {
        let commit = self.commit_to_check().await?;
        self.finale.checked_commit = Some(commit.clone());
        let (first_run, mut failures) = (self.next_run, Vec::new());
        for (index, step) in self.steps(&[StepKind::Setup, StepKind::Check]) {
            let is_check = step.kind == StepKind::Check;
            // Before each check, since the one before may have been a formatter.
            let (is_first_in_tree, move_to) = (self.next_run == first_run, is_check.then(|| commit.clone()));
            let ran = self
                .run(RunPlan { is_first_in_tree, move_to, ..self.plan(index, Some(commit.clone())) })
                .await;
            if is_check && ran.exit.ending == Ending::Exited && ran.exit.code != 0 {
                failures.push((step, ran));
            } else if !ran.exit.is_success() {
                return Err(self.failure(&ran, "the setup for its checks failed: "));
            }
        }
        let record = &self.attempt.record;
        if failures.is_empty() && first_run == 0 && record.spec.after.is_none() && record.resumption.is_none()
        {
            self.save_caches(&self.attempt.check_sandbox, &[StepKind::Setup, StepKind::Check]).await;
        }
        Ok(failures)
    }

    /// Not in a replay that is past this point, where the tree holds later work.
    async fn save_caches(&self, sandbox: &SandboxDir, kinds: &[StepKind]) {
        if self.has_just_run {
            self.attempt.save_caches(sandbox, kinds).await;
        }
    }

    async fn commit_to_check(&self) -> Result<CommitId, Exit> {
        let (attempt, not_run) = (self.attempt, |why: String| Exit::because(Ending::NotRun, why));
        if let Ok(Some(journal)) = attempt.spool.journal(self.next_run)
            && let Some(commit) = journal.mark.checked_commit
        {
            return Ok(commit);
        }
        let (Some(worktree), Some(base)) =
            (attempt.worktree(), attempt.record.resumed_commit().or(attempt.record.base()))
        else {
            return Err(not_run("checks need a repository".to_owned()));
        };
        let Some(at) = self.finale.worked_until else { return Ok(base.clone()) };
        let collected = attempt.collect_with_room(&worktree, at).await;
        let work = collected
            .map_err(|error| not_run(format!("its work cannot be checked: {why}", why = describe(&error))))?
            .work;
        Ok(work.commit.unwrap_or_else(|| base.clone()))
    }

    fn plan(&self, step: usize, checked_commit: Option<CommitId>) -> RunPlan {
        RunPlan {
            run: self.next_run,
            mark: RunPosition { step, round: self.round, checked_commit, log_offset: 0 },
            is_first_in_tree: false,
            move_to: None,
            conversing: None,
            time_spent: self.time_spent,
        }
    }

    async fn run(&mut self, plan: RunPlan) -> RunResult {
        self.has_just_run = !self.attempt.spool.has_started(plan.run);
        let ran = self.attempt.run_once(&plan).await;
        self.next_run += 1;
        self.time_spent += ran.time_spent;
        self.usage += &ran.usage;
        self.finale.ended_at = ran.ended_at;
        ran
    }

    /// How the job ends because of that run. `opening` goes before the reason of one that exited by itself.
    pub(super) fn failure(&self, ran: &RunResult, opening: &str) -> Exit {
        let (attempt, mut exit) = (self.attempt, ran.exit.clone());
        if exit.ending != Ending::Exited {
            return exit;
        }
        let last_words = attempt.spool.tail(ran.mark.log_offset, &[LogStream::Stderr], MAX_LAST_WORDS);
        let posture = attempt.place_of(&ran.mark).posture;
        let cause =
            crate::machine::doctor::explain(&attempt.node, posture, &exit, &last_words.unwrap_or_default());
        cause.iter().for_each(|cause| exit.add_reason(cause));
        Exit { reason: exit.reason.map(|reason| format!("{opening}{reason}")), ..exit }
    }

    fn feedback(&self, failures: &[(&Step, RunResult)]) -> String {
        let mut text =
            "These checks failed on a fresh checkout of your work, where ignored files are absent. \
                        Fix the cause, and do not weaken the checks.\n"
                .to_owned();
        for (step, RunResult { exit, mark, .. }) in failures {
            let streams = [LogStream::Stdout, LogStream::Stderr, LogStream::Note];
            let output = self.attempt.spool.tail(mark.log_offset, &streams, MAX_FEEDBACK / failures.len());
            let (output, how) =
                (output.unwrap_or_default().replace('\0', ""), exit.reason.as_deref().unwrap_or("failed"));
            text += &format!("\n`{}` {how}. The end of its output:\n\n{}\n", step.name(), output.trim_end());
        }
        text
    }
}
