//! The order of an attempt's runs: setup, the work, and then rounds of checks and fixes.
//!
//! [`next`] is a pure function of the record and of what has happened, so a later daemon comes to the same order.

mod action;
mod agent;
mod checks;

pub(super) use action::{Action, Asked, Failure, History, Resume, RunPlan, RunResult};

use super::record::{Park, Record};
use crate::supervisor::RunPosition;
use action::{End, FailedCheck};
use jiff::Timestamp;
use muster_common::agent::usage::Usage;
use muster_common::base::ids::CommitId;
use muster_common::base::text::{count, quoted};
use muster_common::job::checkpoint::Position;
use muster_common::job::message::Question;
use muster_common::job::report::Ending;
use muster_common::job::review::{self, Review, Verdict};
use muster_common::job::step::{Step, StepKind};
use std::time::Duration;

const INTERRUPTED: &str = "Work on this was interrupted, and goes on here in a new checkout. It holds the changes up to \
                           shortly before, but no ignored file and no running process. Look at what is there, and go on:\n\n";
const FINDINGS: &str =
    "A reviewer has read your change, and wants these mended. Mend each, or say why it is right as it is.\n";
const CHECKS_FAILED: &str = "These checks failed on a fresh checkout of your work, where ignored files are absent. \
                             Fix the cause, and do not weaken the checks.\n";

/// Goes through the job from its start, taking each result from the history, up to the first action that has none.
pub(super) fn next(record: &Record, history: &History) -> Action {
    let resumption = record.resumption.as_ref();
    let start = resumption.map(|from| from.position).unwrap_or_default();
    let mut replay = Replay {
        record,
        history,
        start,
        next_run: 0,
        round: start.round,
        rounds_checked: 0,
        parks: 0,
        questions: 0,
        delivered: record.delivered_before(),
        delivered_to_others: 0,
        time_spent: resumption.map(|from| from.time_spent).unwrap_or_default(),
        usage: Usage::default(),
        resume: if record.spec.continues { Resume::Inherited } else { Resume::Nothing },
        is_at_starting_point: record.starting_point().is_none(),
        has_own_tree: false,
        end: End::default(),
    };
    let failure = match (replay.job(), &history.obstacle) {
        (Ok(()), _) => None,
        (Err(Break::Failed(failure)), _) => Some(*failure),
        (Err(Break::ToDo(_)), Some(exit)) => Some(Failure::plain(exit.clone())),
        (Err(Break::ToDo(action)), None) => return action,
    };
    Action::End(Box::new(End { failure, ..replay.end }))
}

/// Why a replay goes no further.
enum Break {
    ToDo(Action),
    Failed(Box<Failure>),
}

impl From<Failure> for Break {
    fn from(failure: Failure) -> Self {
        Self::Failed(Box::new(failure))
    }
}

struct Replay<'a> {
    record: &'a Record,
    history: &'a History,
    /// Of the checkpoint that the attempt goes on from.
    start: Position,
    next_run: usize,
    round: u32,
    rounds_checked: usize,
    parks: u32,
    questions: u32,
    /// How many of the job's messages have reached the latest agent's conversation, and those of the steps before it.
    delivered: u32,
    delivered_to_others: u32,
    time_spent: Duration,
    usage: Usage,
    /// Of the latest agent.
    resume: Resume,
    is_at_starting_point: bool,
    has_own_tree: bool,
    end: End,
}

impl<'a> Replay<'a> {
    fn steps(&self, kinds: &[StepKind]) -> Vec<(usize, &'a Step)> {
        self.record.spec.steps.iter().enumerate().filter(|(_, step)| kinds.contains(&step.kind)).collect()
    }

    fn job(&mut self) -> Result<(), Break> {
        let spec = &self.record.spec;
        if spec.has(StepKind::Agent) || spec.has(StepKind::Command) || !spec.has(StepKind::Check) {
            self.work()?;
        }
        loop {
            let failures = if spec.has(StepKind::Check) { self.check()? } else { Vec::new() };
            let may_fix = self.round < spec.fix.unwrap_or(0);
            let Some((step, first)) = failures.first() else {
                let review = self.review()?.filter(|review| review.verdict == Verdict::Fail && may_fix);
                let Some((review, (agent, task))) = review.zip(spec.tasks().next_back()) else {
                    return Ok(());
                };
                self.round += 1;
                let prompt = review
                    .findings
                    .iter()
                    .fold(FINDINGS.to_owned(), |text, finding| format!("{text}\n- {finding}"));
                self.run_agent(
                    agent,
                    &prompt,
                    &format!("{}\n\nYou have worked on this. {prompt}", task.prompt),
                    &[],
                    None,
                )?;
                continue;
            };
            let (true, Some((agent, task))) = (may_fix, spec.tasks().next_back()) else {
                let fixes = match self.round {
                    0 => String::new(),
                    round => format!(" after {} to fix it", count(round as usize, "attempt")),
                };
                let opening = match step.kind {
                    StepKind::Setup => format!("its setup failed on its result{fixes}: "),
                    _ => format!("the check {} failed{fixes}: ", quoted(&step.name())),
                };
                return Err(Failure::of_run(first, &opening).into());
            };
            self.round += 1;
            let failed_checks = Vec::from_iter(failures.iter().map(|(step, ran)| FailedCheck {
                heading: format!("`{}` {}", step.name(), ran.exit.reason.as_deref().unwrap_or("failed")),
                log_offset: ran.mark.log_offset,
            }));
            let afresh = format!("{}\n\nYou have worked on this. {CHECKS_FAILED}", task.prompt);
            self.run_agent(agent, CHECKS_FAILED, &afresh, &failed_checks, None)?;
        }
    }

    /// `None` if there is no reviewer, or no change. A reviewer that gives no verdict is asked once more.
    fn review(&mut self) -> Result<Option<&'a Review>, Break> {
        let Some((step, _)) = self.record.spec.reviewer() else { return Ok(None) };
        let commit = match self.end.checked_commit.clone() {
            Some(checked) => checked,
            None => self.collect()?.clone(),
        };
        if self.record.spec.source.as_ref().is_none_or(|source| *source.base() == commit) {
            return Ok(None);
        }
        let of_author = (std::mem::replace(&mut self.resume, Resume::Nothing), self.delivered);
        let mut review = self.ask_reviewer(step, "", &commit)?;
        if let Some(first) = review.filter(|review| review.verdict == Verdict::None) {
            review = self.ask_reviewer(
                step,
                &format!("That is no verdict: {}.\n\n{}", first.summary, review::FORM),
                &commit,
            )?;
        }
        (self.resume, self.delivered) = of_author;
        Ok(review)
    }

    /// A reviewer that fails by itself costs the job its verdict, and not its result.
    fn ask_reviewer(
        &mut self,
        step: usize,
        prompt: &str,
        commit: &CommitId,
    ) -> Result<Option<&'a Review>, Break> {
        let outcome = self.run_agent(step, prompt, "", &[], Some(commit));
        let last = self.next_run.checked_sub(1).and_then(|run| self.history.runs.get(run));
        match (outcome, last.filter(|ran| ran.has_started && ran.mark.step == step)) {
            (Err(Break::Failed(failure)), Some(ran)) if failure.exit.ending == Ending::Exited => {
                Ok(ran.review.as_ref())
            }
            (outcome, last) => outcome.map(|()| last?.review.as_ref()),
        }
    }

    /// The commit of the work so far, for checks or a review to judge.
    fn collect(&mut self) -> Result<&'a CommitId, Break> {
        let Some(commit) = self.history.commits_to_check.get(self.rounds_checked) else {
            return Err(Break::ToDo(Action::Collect {
                run: self.next_run,
                worked_until: self.end.worked_until,
            }));
        };
        self.rounds_checked += 1;
        self.end.checked_commit = Some(commit.clone());
        Ok(commit)
    }

    fn work(&mut self) -> Result<(), Break> {
        let last_setup = self.steps(&[StepKind::Setup]).pop().map(|(index, _)| index);
        let first_agent = self.record.spec.tasks().next().map(|(index, _)| index);
        let has_work = self
            .steps(&[StepKind::Agent, StepKind::Command])
            .iter()
            .any(|(index, _)| *index >= self.start.step);

        let skips_setup = has_work && self.skips_setup()?;
        for (index, step) in self.steps(&[StepKind::Setup, StepKind::Agent, StepKind::Command]) {
            let is_done = if step.kind == StepKind::Setup { skips_setup } else { index < self.start.step };
            if let Some(task) = &step.agent {
                if self.record.resumption.as_ref().is_some_and(|from| from.conversation_of == Some(index)) {
                    self.resume = Resume::Inherited;
                } else if Some(index) != first_agent {
                    (self.resume, self.delivered_to_others) = (Resume::Nothing, self.delivered);
                }
                if !is_done {
                    let was_interrupted = self.start.is_under_way && index == self.start.step;
                    let prompt = format!("{}{}", if was_interrupted { INTERRUPTED } else { "" }, task.prompt);
                    self.run_agent(index, &prompt, &prompt, &[], None)?;
                }
            } else if !is_done {
                let ran = self.run_in_own_tree(RunPlan {
                    saves_caches: Some(index) == last_setup,
                    ..self.plan(index, None)
                })?;
                if !ran.exit.is_success() {
                    let opening = if step.kind == StepKind::Setup { "its setup failed: " } else { "" };
                    return Err(Failure::of_run(ran, opening).into());
                }
            }
        }
        Ok(())
    }

    /// In the tree whose first run is the next.
    fn skips_setup(&self) -> Result<bool, Break> {
        match self.history.skipped_setups.get(&self.next_run) {
            None if self.record.may_skip_setup() => {
                Err(Break::ToDo(Action::LookForCache { run: self.next_run }))
            }
            known => Ok(known == Some(&true)),
        }
    }

    fn park(&mut self, until: Timestamp, question: Option<Question>) -> Result<(), Break> {
        self.parks += 1;
        if self.history.parks < self.parks {
            return Err(Break::ToDo(Action::Park(Park {
                number: self.parks,
                until,
                next_run: self.next_run,
                question,
            })));
        }
        Ok(())
    }

    /// Setup gets more network and secrets than an agent does, so it runs before any agent's work is in the tree.
    fn run_in_own_tree(&mut self, mut plan: RunPlan) -> Result<&'a RunResult, Break> {
        let is_setup = self.record.spec.steps[plan.mark.step].kind == StepKind::Setup;
        if !self.is_at_starting_point && !is_setup {
            plan.move_to = self.record.starting_point().cloned();
        }
        plan.is_first_in_tree = !std::mem::replace(&mut self.has_own_tree, true);
        plan.starts_services = plan.is_first_in_tree;
        let ran = self.run(plan)?;
        if ran.has_started {
            self.is_at_starting_point |= !is_setup;
            self.end.worked_until = self.is_at_starting_point.then_some(ran.ended_at);
            self.end.checked_commit = None;
        }
        Ok(ran)
    }

    fn plan(&self, step: usize, checked_commit: Option<CommitId>) -> RunPlan {
        let mark = RunPosition { step, round: self.round, checked_commit, ..RunPosition::default() };
        RunPlan { run: self.next_run, mark, time_spent: self.time_spent, ..RunPlan::default() }
    }

    fn run(&mut self, plan: RunPlan) -> Result<&'a RunResult, Break> {
        let ran = self.history.runs.get(plan.run).ok_or_else(|| Break::ToDo(Action::Run(Box::new(plan))))?;
        self.next_run += 1;
        self.time_spent += ran.time_spent;
        self.usage += &ran.usage;
        Ok(ran)
    }
}
