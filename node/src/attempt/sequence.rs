//! The order of an attempt's runs: setup, the work, and then rounds of checks and fixes.
//!
//! [`next`] is a pure function of the record and of what has happened, so a later daemon comes to the same order.

use super::record::{Park, Record};
use crate::agent::budget::Budget;
use crate::agent::conversation::Thread;
use crate::supervisor::{AgentState, Interruption, RunPosition};
use jiff::Timestamp;
use muster_common::agent::events::Format;
use muster_common::agent::usage::Usage;
use muster_common::base::ids::CommitId;
use muster_common::base::text::{count, quoted, shorten};
use muster_common::job::checkpoint::Position;
use muster_common::job::message::{DEFAULT_ANSWER_TIMEOUT, Question};
use muster_common::job::report::{Ending, Exit};
use muster_common::job::review::{self, Review, Verdict};
use muster_common::job::step::{Step, StepKind};
use std::time::Duration;

const MAX_PARKS: u32 = 200;
/// A key that has no credit left is answered like one that has met its rate limit, and for ever.
const MAX_PARKS_IN_VAIN: u32 = 30;
/// How much of the failed checks' output an agent is given, all together.
const MAX_FEEDBACK: usize = 24_000;
const INTERRUPTED: &str = "Work on this was interrupted, and goes on here in a new checkout. It holds the changes up to \
                           shortly before, but no ignored file and no running process. Look at what is there, and go on:\n\n";
const AFTER_RATE_LIMIT: &str =
    "A rate limit interrupted you, and has passed. Go on from where you were with this:\n\n";
const AFTER_INTERRUPTION: &str =
    "You were stopped, with whatever you had running, for what follows. Then go on with your task.";
const FINDINGS: &str =
    "A reviewer has read your change, and wants these mended. Mend each, or say why it is right as it is.\n";
/// Later ones get no answer, since an agent that only asks would otherwise never end.
const MAX_QUESTIONS: u32 = 20;
const CHECKS_FAILED: &str = "These checks failed on a fresh checkout of your work, where ignored files are absent. \
                             Fix the cause, and do not weaken the checks.\n";

/// The results of the actions so far.
#[derive(Default)]
pub(super) struct History {
    pub runs: Vec<RunResult>,
    /// One for each round of checks.
    pub commits_to_check: Vec<CommitId>,
    /// By the first run in each new tree at the base commit: whether a cache there takes the place of setup.
    pub skipped_setups: std::collections::BTreeMap<usize, bool>,
    /// How many parks are over.
    pub parks: u32,
    /// Why the latest action could not be done.
    pub obstacle: Option<Exit>,
}

pub(super) enum Action {
    Run(Box<RunPlan>),
    /// Find the commit for the round of checks that begins with this run.
    Collect {
        run: usize,
        worked_until: Option<Timestamp>,
    },
    /// Find out whether setup can be skipped in the tree whose first run this is.
    LookForCache {
        run: usize,
    },
    Park(Park),
    End(Box<End>),
}

#[derive(Default)]
pub(super) struct RunPlan {
    pub run: usize,
    pub mark: RunPosition,
    pub is_first_in_tree: bool,
    /// The commit to put the tree at first. A new tree is otherwise at the source's base.
    pub move_to: Option<CommitId>,
    pub turn: Option<AgentTurn>,
    /// By the runs before.
    pub time_spent: Duration,
    /// Whether the tree's caches are fit for other jobs once this run has succeeded.
    pub saves_caches: bool,
    /// Whether the services of its tree start afresh before it.
    pub starts_services: bool,
}

/// What one run of an agent is asked.
pub(super) struct AgentTurn {
    prompt: String,
    failed_checks: Vec<FailedCheck>,
    pub resume: Resume,
    /// By the attempt's earlier runs.
    pub spent: Usage,
    /// How many of the job's messages it is not to be given.
    pub delivered: u32,
    /// The question that its last run ended with.
    pub asked: Option<Asked>,
}

#[derive(Clone)]
pub(super) struct Asked {
    pub question: Question,
    /// How many messages had been delivered by then.
    pub after: u32,
}

#[derive(Clone)]
struct FailedCheck {
    /// Its name, and how it failed.
    heading: String,
    log_offset: u64,
}

#[derive(Clone)]
pub(super) enum Resume {
    Nothing,
    /// The conversation in the checkpoint, or else that of the job which this one continues.
    Inherited,
    Own(Thread),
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
    /// When the rate limit that its agent met is over.
    pub limited_until: Option<Timestamp>,
    /// Whether a model answered its agent.
    pub was_answered: bool,
    /// Whether it was denied something that only setup's own rights allow.
    pub wanted_more_than_downloads: bool,
    pub review: Option<Review>,
}

#[derive(Default)]
pub(super) struct End {
    pub failure: Option<Failure>,
    /// When the last run in the job's own tree ended. `None` if that tree has no work.
    pub worked_until: Option<Timestamp>,
    /// What the last round of checks judged, unless an agent has run since.
    pub checked_commit: Option<CommitId>,
}

pub(super) struct Failure {
    pub exit: Exit,
    /// The run whose output may show the cause.
    pub run: Option<RunPosition>,
    /// It goes before the reason.
    opening: String,
    agent_error: Option<String>,
}

impl AgentTurn {
    /// `output` gives the last bytes, up to a length, that the run at an offset of the log printed.
    pub(super) fn prompt_with(&self, output: impl Fn(u64, usize) -> String) -> String {
        let mut prompt = self.prompt.clone();
        for FailedCheck { heading, log_offset } in &self.failed_checks {
            let output = output(*log_offset, MAX_FEEDBACK / self.failed_checks.len()).replace('\0', "");
            prompt += &format!("\n{heading}. The end of its output:\n\n{}\n", output.trim_end());
        }
        prompt
    }
}

impl Failure {
    fn plain(exit: Exit) -> Self {
        Self { exit, run: None, opening: String::new(), agent_error: None }
    }

    fn of_run(ran: &RunResult, opening: &str) -> Self {
        if ran.exit.ending != Ending::Exited || !ran.has_started {
            return Self::plain(ran.exit.clone());
        }
        let agent_error = ran.agent.last_error.as_ref().map(|error| shorten(error, 600));
        let exit = match ran.exit.code {
            0 => Exit { code: 1, ..Exit::because(Ending::Exited, "it reported an error") },
            _ => ran.exit.clone(),
        };
        Self { exit, run: Some(ran.mark.clone()), opening: opening.to_owned(), agent_error }
    }

    fn over_budget(why: &str) -> Self {
        Self::plain(Exit::because(Ending::OverBudget, format!("stopped at a limit: {why}")))
    }

    pub(super) fn into_exit(self, cause: Option<String>) -> Exit {
        let Self { mut exit, opening, agent_error, .. } = self;
        cause.iter().for_each(|cause| exit.add_reason(cause));
        exit.reason = exit.reason.map(|reason| format!("{opening}{reason}"));
        agent_error.iter().for_each(|error| exit.add_reason(error));
        exit
    }
}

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

impl RunResult {
    fn has_failed_by_itself(&self) -> bool {
        self.has_started && self.exit.ending == Ending::Exited && self.exit.code != 0
    }
}

type Failed<'a> = (&'a Step, &'a RunResult);

/// How the setup for a round of checks went.
enum Setup<'a> {
    Done,
    /// It failed on the result, perhaps for want of its rights. The checks decide.
    OnlyOnTheBase(Failed<'a>),
    /// This counts as a failed check.
    BrokenByTheWork(Failed<'a>),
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

    /// `afresh` takes the place of `prompt` for an agent that has no conversation to go on with. A reviewer has the
    /// commit that it judges.
    fn run_agent(
        &mut self,
        step: usize,
        prompt: &str,
        afresh: &str,
        failed_checks: &[FailedCheck],
        reviewed: Option<&CommitId>,
    ) -> Result<(), Break> {
        let granted = self.record.granted(step);
        let agent = &granted
            .map_err(|error| Failure::plain(Exit::because(Ending::NotRun, error.to_string())))?
            .definition;
        let (mut opening, mut parks_in_vain, mut was_interrupted, mut asked) = ("", 0, false, None);
        loop {
            let budget =
                Budget { limits: self.record.limits.clone(), spent: self.usage.clone(), model: None };
            if let Some(why) = budget.breach(&Usage::default()) {
                return Err(Failure::over_budget(&why).into());
            }
            let is_afresh = matches!(self.resume, Resume::Nothing);
            let (prompt, failed_checks) = match (is_afresh, was_interrupted) {
                (true, _) => (afresh, failed_checks),
                (false, true) => (AFTER_INTERRUPTION, &[][..]),
                (false, false) => (prompt, failed_checks),
            };
            let turn = Some(AgentTurn {
                prompt: format!("{opening}{prompt}"),
                failed_checks: failed_checks.to_vec(),
                resume: self.resume.clone(),
                spent: budget.spent,
                delivered: if is_afresh { self.delivered_to_others } else { self.delivered },
                asked: asked.clone(),
            });
            let ran = match reviewed {
                None => self.run_in_own_tree(RunPlan { turn, ..self.plan(step, None) })?,
                Some(commit) => self.run(RunPlan {
                    turn,
                    is_first_in_tree: is_afresh,
                    starts_services: is_afresh,
                    move_to: is_afresh.then(|| commit.clone()),
                    ..self.plan(step, Some(commit.clone()))
                })?,
            };
            let has_failed = !ran.exit.is_success() || ran.agent.succeeded == Some(false);
            let limit = if has_failed { ran.limited_until } else { None };
            if let Some(interruption) = ran.agent.interruption.as_ref().filter(|_| !has_failed) {
                let has_asked = matches!(interruption, Interruption::Question(_));
                // One that was stopped before the model had answered is simply asked again.
                if let Some(thread) =
                    ran.agent.thread().filter(|_| agent.can_resume() && (ran.was_answered || has_asked))
                {
                    (self.resume, self.delivered) =
                        (Resume::Own(thread), self.delivered.max(ran.agent.delivered));
                    (opening, was_interrupted, asked) = ("", true, None);
                }
                if let Interruption::Question(question) = interruption {
                    asked = Some(Asked { question: question.clone(), after: ran.agent.delivered });
                    self.await_answer(question, ran.ended_at)?;
                }
                continue;
            }
            // An agent that was refused from the start is simply asked again.
            if limit.is_none()
                || ran.agent.has_used_tools
                || ran.usage.tokens().is_some_and(|tokens| tokens.total() > 0)
            {
                self.resume =
                    ran.agent.thread().filter(|_| agent.can_resume()).map_or(Resume::Nothing, Resume::Own);
                (opening, asked) = (AFTER_RATE_LIMIT, None);
                self.delivered = self.delivered.max(ran.agent.delivered);
                parks_in_vain = 0;
            }
            // An operator's own program may print no events, so its silence proves nothing.
            let prints_events = ran.agent.succeeded.is_some()
                || agent.events.to_string() == agent.name.as_str()
                || agent.events == Format::Acp;
            let failure = match limit {
                Some(until) if parks_in_vain < MAX_PARKS_IN_VAIN && self.parks < MAX_PARKS => {
                    parks_in_vain += 1;
                    self.park(until, None)?;
                    continue;
                }
                Some(_) => Failure::of_run(
                    ran,
                    &format!("{} met its provider's rate limit again and again: ", agent.name),
                ),
                None if ran.exit.ending == Ending::OverBudget => {
                    Failure::over_budget(ran.exit.reason.as_deref().unwrap_or("the hub's daily budget"))
                }
                None if has_failed => Failure::of_run(ran, &format!("{} failed: ", agent.name)),
                None if prints_events && !ran.was_answered => {
                    let why = format!("{} failed: it never asked the model", agent.name);
                    Failure::plain(Exit { code: 1, ..Exit::because(Ending::Exited, why) })
                }
                None => return Ok(()),
            };
            return Err(failure.into());
        }
    }

    fn await_answer(&mut self, question: &Question, asked_at: Timestamp) -> Result<(), Break> {
        self.questions += 1;
        let timeout =
            self.record.spec.answer_timeout_ms.map_or(DEFAULT_ANSWER_TIMEOUT, Duration::from_millis);
        match self.questions {
            ..=MAX_QUESTIONS => {
                self.park(asked_at.saturating_add(timeout).unwrap_or(Timestamp::MAX), Some(question.clone()))
            }
            too_many if too_many <= 2 * MAX_QUESTIONS => Ok(()),
            _ => Err(Failure::plain(Exit {
                code: 1,
                ..Exit::because(Ending::Exited, "its agent asked question after question")
            })
            .into()),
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

    /// One round, in a tree that has nothing of the work but its commit. Returns the checks that failed.
    fn check(&mut self) -> Result<Vec<Failed<'a>>, Break> {
        let (first_run, mut failures) = (self.next_run, Vec::new());
        let commit = self.collect()?;
        let is_of_the_source =
            first_run == 0 && self.record.spec.after.is_none() && self.record.resumption.is_none();
        let failed_setup = match self.set_up_for_checks(commit)? {
            Setup::Done => None,
            Setup::OnlyOnTheBase(failed) => Some(failed),
            Setup::BrokenByTheWork(failed) => return Ok(vec![failed]),
        };
        let checks = self.steps(&[StepKind::Check]);
        for (number, (index, step)) in checks.iter().enumerate() {
            let is_first_in_tree = self.next_run == first_run;
            let ran = self.run(RunPlan {
                is_first_in_tree,
                starts_services: is_first_in_tree,
                // The tree is reset before each check, since the one before may have been a formatter.
                move_to: Some(commit.clone()),
                saves_caches: is_of_the_source && failures.is_empty() && number + 1 == checks.len(),
                ..self.plan(*index, Some(commit.clone()))
            })?;
            if ran.has_failed_by_itself() {
                failures.push((*step, ran));
            } else if !ran.exit.is_success() {
                return Err(Failure::plain(ran.exit.clone()).into());
            }
        }
        failures.extend(failed_setup.filter(|_| !failures.is_empty()));
        Ok(failures)
    }

    /// Setup runs on the result with only the rights of a check, so that it installs what the result declares. Where it
    /// needs more than those, it runs on the base first, and its failure on the result proves nothing about the work.
    fn set_up_for_checks(&mut self, commit: &CommitId) -> Result<Setup<'a>, Break> {
        let is_base = self.record.spec.source.as_ref().is_none_or(|source| source.base() == commit);
        if is_base && self.skips_setup()? {
            return Ok(Setup::Done);
        } else if is_base || !self.record.sets_up_results {
            return self.set_up_the_base(commit).map(|()| Setup::Done);
        }
        if !self.record.setup_needs_the_base() {
            match self.set_up_the_result(commit, true)? {
                None => return Ok(Setup::Done),
                Some(failed @ (_, ran)) if !ran.wanted_more_than_downloads => {
                    return Ok(Setup::BrokenByTheWork(failed));
                }
                Some(_) => {}
            }
        }
        self.set_up_the_base(commit)?;
        let Some(failed) = self.set_up_the_result(commit, false)? else { return Ok(Setup::Done) };
        // It may have removed what was installed before it failed.
        self.set_up_the_base(commit).map(|()| Setup::OnlyOnTheBase(failed))
    }

    /// In a new tree.
    fn set_up_the_base(&mut self, commit: &CommitId) -> Result<(), Break> {
        for (number, (index, _)) in self.steps(&[StepKind::Setup]).into_iter().enumerate() {
            let plan = self.plan(index, Some(commit.clone()));
            let ran =
                self.run(RunPlan { is_first_in_tree: number == 0, starts_services: number == 0, ..plan })?;
            if !ran.exit.is_success() {
                return Err(Failure::of_run(ran, "the setup for its checks failed: ").into());
            }
        }
        Ok(())
    }

    /// Returns the step that failed. No step runs on the host with the work in its tree.
    fn set_up_the_result(
        &mut self,
        commit: &CommitId,
        is_new_tree: bool,
    ) -> Result<Option<Failed<'a>>, Break> {
        let mut steps = self.steps(&[StepKind::Setup]);
        steps.retain(|(_, step)| !step.on_host || !self.record.posture.is_confined());
        for (number, (index, step)) in steps.into_iter().enumerate() {
            let mut plan = self.plan(index, Some(commit.clone()));
            plan.mark.is_on_result = true;
            if number == 0 {
                (plan.is_first_in_tree, plan.starts_services, plan.move_to) =
                    (is_new_tree, true, Some(commit.clone()));
            }
            let ran = self.run(plan)?;
            if ran.has_failed_by_itself() {
                return Ok(Some((step, ran)));
            } else if !ran.exit.is_success() {
                return Err(Failure::plain(ran.exit.clone()).into());
            }
        }
        Ok(None)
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
