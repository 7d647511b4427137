//! An agent's turn: run it, sit out rate limits, and carry its conversation in and out.

use super::prepare::retry_while_unavailable;
use super::run::Attempt;
use super::sequence::StepSequence;
use super::steps::RunResult;
use crate::agent::budget::Budget;
use crate::agent::conversation::{StateFolder, Thread};
use crate::base::mask::Patterns;
use crate::supervisor::AgentState;
use anyhow::{Context, Result};
use jiff::Timestamp;
use muster_common::agent::usage::{self, Usage};
use muster_common::base::files::StateFile;
use muster_common::base::text::shorten;
use muster_common::describe;
use muster_common::git::transfer::{self, Incoming};
use muster_common::job::grant::GrantedAgent;
use muster_common::job::report::{Ending, Exit};
use muster_proto::v1::{self as proto, ConversationChunk};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use tokio_stream::StreamExt;

const MAX_PARKS: u32 = 200;
/// A key that has no credit left is answered like one that has met its rate limit, and for ever.
const MAX_PARKS_IN_VAIN: u32 = 30;

#[derive(Clone)]
pub(super) enum Resume {
    Nothing,
    /// The conversation in the checkpoint, or else that of the job which this one continues.
    Inherited,
    Own(Thread),
}

/// What one run of an agent is asked.
pub(super) struct AgentTurn {
    pub prompt: String,
    pub resume: Resume,
    /// By the attempt's earlier runs.
    pub spent: Usage,
}

/// The latest time that the attempt was parked. This is a stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct Park {
    pub number: u32,
    pub until: Timestamp,
    /// The run that ends it.
    pub next_run: usize,
}

impl StateFile for Park {
    const FORMAT: u32 = 1;
}

fn over_budget(why: &str) -> Exit {
    Exit::because(Ending::OverBudget, format!("stopped at a limit: {why}"))
}

fn thread(state: &AgentState) -> Option<Thread> {
    Some(Thread { session: state.session.clone()?, tokens: state.conversation_tokens })
}

impl StepSequence<'_> {
    /// `afresh` takes the place of `prompt` for an agent that has no conversation to go on with.
    pub(super) async fn run_agent(&mut self, step: usize, prompt: &str, afresh: &str) -> Result<(), Exit> {
        let attempt = self.attempt;
        let agent = &attempt
            .granted(step)
            .map_err(|error| Exit::because(Ending::NotRun, error.to_string()))?
            .definition;
        let (mut opening, mut parks_in_vain) = ("", 0);
        loop {
            let budget =
                Budget { limits: attempt.record.limits.clone(), spent: self.usage.clone(), model: None };
            if let Some(why) = budget.breach(&Usage::default()) {
                return Err(over_budget(&why));
            }
            let prompt = if matches!(self.resume, Resume::Nothing) { afresh } else { prompt };
            let conversing = AgentTurn {
                prompt: format!("{opening}{prompt}"),
                resume: self.resume.clone(),
                spent: self.usage.clone(),
            };
            let run = self.next_run;
            let ran = self.run_in_own_tree(step, Some(conversing)).await;
            let has_failed = !ran.exit.is_success() || ran.agent.succeeded == Some(false);
            let limit = attempt.rate_limit(run, &ran).filter(|_| has_failed);
            // An agent that was refused from the start is simply asked again.
            if limit.is_none()
                || ran.agent.has_used_tools
                || ran.usage.tokens().is_some_and(|tokens| tokens.total() > 0)
            {
                let own = thread(&ran.agent).filter(|_| agent.can_resume());
                self.resume = own.map_or(Resume::Nothing, Resume::Own);
                opening =
                    "A rate limit interrupted you, and has passed. Go on from where you were with this:\n\n";
                parks_in_vain = 0;
            }
            match limit {
                Some(until) if parks_in_vain < MAX_PARKS_IN_VAIN && self.parks < MAX_PARKS => {
                    (self.parks, parks_in_vain) = (self.parks + 1, parks_in_vain + 1);
                    attempt.park(Park { number: self.parks, until, next_run: self.next_run }).await?;
                }
                Some(_) => {
                    return Err(self.agent_failure(
                        ran,
                        &format!("{} met its provider's rate limit again and again: ", agent.name),
                    ));
                }
                None if has_failed => {
                    return Err(self.agent_failure(ran, &format!("{} failed: ", agent.name)));
                }
                // An operator's own program may print no events, so its silence proves nothing.
                None if (ran.agent.succeeded.is_some()
                    || agent.events.to_string() == agent.name.as_str())
                    && !ran.agent.has_been_answered()
                    && !attempt.state_files.metered_usage(run).was_answered =>
                {
                    return Err(Exit {
                        code: 1,
                        ..Exit::because(
                            Ending::Exited,
                            format!("{} failed: it never asked the model", agent.name),
                        )
                    });
                }
                None => return Ok(()),
            }
        }
    }

    fn agent_failure(&self, mut ran: RunResult, opening: &str) -> Exit {
        if ran.exit.is_success() {
            ran.exit = Exit { code: 1, ..Exit::because(Ending::Exited, "it reported an error") };
        }
        let mut exit = self.failure(&ran, opening);
        match (exit.ending, &ran.agent.last_error) {
            (Ending::Exited, Some(error)) => exit.add_reason(&shorten(error, 600)),
            (Ending::OverBudget, _) => {
                let why = exit.reason.take().or_else(|| self.attempt.orders.borrow().halt.clone());
                exit = over_budget(why.as_deref().unwrap_or("the hub's daily budget"));
            }
            _ => {}
        }
        exit
    }
}

impl Attempt {
    pub(super) fn granted(&self, step: usize) -> Result<&GrantedAgent> {
        let mut agents = self.record.grant.agents.iter();
        agents.find(|agent| agent.step == step).context("the hub did not say how to run its agent")
    }

    /// When to try again, if the last thing that this run met was a rate limit.
    fn rate_limit(&self, run: usize, ran: &RunResult) -> Option<Timestamp> {
        let by_events = ran.agent.rate_limit.map(|limit| usage::reset_time(limit.until, ran.ended_at));
        self.state_files
            .metered_usage(run)
            .limited_until
            .or(by_events)
            .filter(|_| ran.exit.ending == Ending::Exited)
    }

    pub(super) fn latest_park(&self) -> Option<Park> {
        Park::load(&self.folder.join("park.json")).ok()?
    }

    /// Waits, with no sandbox and no slot, until the hub says to go on.
    async fn park(&self, park: Park) -> Result<(), Exit> {
        let Park { number, until, next_run } = park;
        if self.spool.has_started(next_run) {
            return Ok(());
        }
        if self.latest_park().is_none_or(|latest| latest.number < number) {
            let file = self.folder.join("park.json");
            let saved = crate::blocking(move || park.save(&file)).await;
            saved.map_err(|error| {
                Exit::because(Ending::NotRun, format!("it cannot be parked: {why}", why = describe(&error)))
            })?;
            self.note(&format!(
                "the provider's rate limit parks the job until {}",
                until.strftime("%F %T UTC")
            ));
        }
        let mut orders = self.orders.clone();
        let is_over = |orders: &super::DesiredState| {
            orders.parks_over >= number || orders.stop || orders.leave || orders.halt.is_some()
        };
        let _ = orders.wait_for(is_over).await;
        Ok(())
    }

    pub(super) async fn fetch_conversation(&self) -> Result<()> {
        if !self.record.spec.continues
            && self.record.resumption.as_ref().is_none_or(|from| from.conversation_of.is_none())
        {
            return Ok(());
        }
        let fetch = || async {
            let attempt = proto::Attempt::from(&self.record.attempt);
            let mut chunks = self.node.hub().fetch_conversation(attempt).await?.into_inner();
            let mut incoming = Incoming::new(&self.node.folders.scratch)?;
            while let Some(chunk) = chunks.message().await? {
                incoming.append(&chunk.data).await?;
            }
            Ok(incoming.finish().await?)
        };
        let file = self.sandbox.inherited_conversation();
        retry_while_unavailable(fetch).await.context("cannot fetch the conversation")?.persist(&file)?;
        crate::base::folders::set_mode(&file, 0o644)
    }

    /// Returns the step whose conversation the hub now has. One that cannot be saved costs the job its follow-ups,
    /// and not its result. A follow-up takes only the last agent's, and a checkpoint any agent's.
    pub(super) async fn save_conversation(&self, for_checkpoint: bool) -> Option<usize> {
        let last_agent = self.record.spec.tasks().next_back().map(|(step, _)| step);
        if !for_checkpoint && !self.work_runs().any(|(_, journal)| Some(journal.mark.step) == last_agent) {
            return None;
        }
        let saved = async {
            let packed = self.pack_conversation(false).await?;
            let Some((step, file)) = packed.filter(|(step, _)| for_checkpoint || Some(*step) == last_agent)
            else {
                return Ok(None);
            };
            self.send_conversation(&file).await.map(|()| Some(step))
        };
        saved.await.unwrap_or_else(|error| {
            self.note(&format!(
                "warning: the conversation is not saved, so it cannot be continued: {why}",
                why = describe(&error)
            ));
            None
        })
    }

    /// The latest conversation that can be moved: its step, and the file that holds it.
    pub(super) async fn pack_conversation(&self, is_live: bool) -> Result<Option<(usize, PathBuf)>> {
        let latest =
            self.work_runs().rev().find_map(|(_, journal)| Some((thread(&journal.agent)?, journal.mark)));
        let Some((thread, mark)) = latest else { return Ok(None) };
        let (agent, place) = (&self.granted(mark.step)?.definition, self.place_of(&mark));
        let has_endpoint =
            self.record.spec.steps[mark.step].agent.as_ref().is_some_and(|task| task.endpoint.is_some());
        let folder = StateFolder::of(agent, &place, &self.record.spec.env, has_endpoint);
        let Some(folder) = folder.filter(|_| agent.can_move_conversation()) else { return Ok(None) };
        folder.pack(&place, thread, Patterns::for_log(self.secrets()?), is_live).await?;
        Ok(Some((mark.step, place.packed_conversation(is_live))))
    }

    async fn send_conversation(&self, file: &Path) -> Result<()> {
        let send = || async {
            let first = ConversationChunk { attempt: Some((&self.record.attempt).into()), data: Vec::new() };
            let pieces = transfer::outgoing(tokio::fs::File::open(file).await?);
            let chunks =
                tokio_stream::once(first).chain(pieces.map(|data| ConversationChunk { attempt: None, data }));
            Ok(self.node.hub().put_conversation(chunks).await?)
        };
        retry_while_unavailable(send).await.map(drop)
    }
}
