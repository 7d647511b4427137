//! An agent's runs, through rate limits, questions and interruptions, until it has finished its turn.

use super::action::{AgentTurn, Asked, FailedCheck, Failure, Resume, RunPlan};
use super::{Break, Replay};
use crate::agent::budget::Budget;
use crate::supervisor::Interruption;
use jiff::Timestamp;
use muster_common::agent::events::Format;
use muster_common::agent::usage::Usage;
use muster_common::base::ids::CommitId;
use muster_common::job::message::{DEFAULT_ANSWER_TIMEOUT, Question};
use muster_common::job::report::{Ending, Exit};
use std::time::Duration;

const MAX_PARKS: u32 = 200;
/// A key that has no credit left is answered like one that has met its rate limit, and for ever.
const MAX_PARKS_IN_VAIN: u32 = 30;
const AFTER_RATE_LIMIT: &str =
    "A rate limit interrupted you, and has passed. Go on from where you were with this:\n\n";
const AFTER_INTERRUPTION: &str =
    "You were stopped, with whatever you had running, for what follows. Then go on with your task.";
/// Later ones get no answer, since an agent that only asks would otherwise never end.
const MAX_QUESTIONS: u32 = 20;

impl Replay<'_> {
    /// `afresh` takes the place of `prompt` for an agent that has no conversation to go on with. A reviewer has the
    /// commit that it judges.
    pub(super) fn run_agent(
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
}
