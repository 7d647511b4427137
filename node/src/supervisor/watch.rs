//! Reads an agent's events as they pass, so that its limits hold while the daemon is away.

use std::time::{Duration, Instant};

use super::steering::{Interruption, Steerer, Steering};
use crate::agent::budget::Budget;
use muster_common::agent::SessionId;
use muster_common::agent::events::{Event, Format, RateLimit, Reader, Summary};
use muster_common::agent::usage::{Tokens, Usage};
use muster_common::job::report::{Ending, Exit};
use serde::{Deserialize, Serialize};

/// An agent that has run this many tools and reported no usage is not going to.
const MAX_UNCOUNTED_TOOLS: u32 = 10;
/// How long an agent that is done has to exit by itself.
const TIME_TO_EXIT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub(crate) struct Watch {
    pub format: Format,
    pub budget: Budget,
    /// Otherwise the proxy counts, and this catches only what goes past it.
    pub counts_alone: bool,
    /// Of the conversation that it resumes.
    pub conversation_tokens: Tokens,
    pub steering: Steering,
}

/// What an agent's events have come to.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct AgentState {
    pub session: Option<SessionId>,
    pub usage: Usage,
    pub conversation_tokens: Tokens,
    /// How many of the job's messages its conversation has had.
    #[serde(default)]
    pub delivered: u32,
    /// The rest is set only once the agent has ended.
    #[serde(default)]
    pub interruption: Option<Interruption>,
    pub last_message: Option<String>,
    pub last_error: Option<String>,
    pub rate_limit: Option<RateLimit>,
    pub succeeded: Option<bool>,
    pub has_used_tools: bool,
    #[serde(default)]
    pub warnings: Vec<muster_common::job::Warning>,
}

impl AgentState {
    pub(crate) fn thread(&self) -> Option<crate::agent::conversation::Thread> {
        Some(crate::agent::conversation::Thread {
            session: self.session.clone()?,
            tokens: self.conversation_tokens,
        })
    }

    pub(crate) fn has_been_answered(&self) -> bool {
        self.has_used_tools
            || self.last_message.is_some()
            || self.usage.tokens().is_some_and(|tokens| tokens.total() > 0)
    }
}

pub(super) struct Watcher<'a> {
    watch: &'a Watch,
    tool_results: u32,
    reader: Reader,
    summary: Summary,
    told: AgentState,
    pub steerer: Steerer<'a>,
    pub reason_to_stop: Option<Exit>,
    /// An agent that only waits or retries keeps printing, so its output alone does not show that it works.
    pub has_progressed: bool,
    /// When to end an agent that is done and has not exited.
    pub exit_due: Option<Instant>,
}

impl<'a> Watcher<'a> {
    pub(super) fn new(watch: &'a Watch) -> Self {
        Self {
            watch,
            tool_results: 0,
            reader: Reader::new(watch.format),
            summary: Summary::resuming(watch.conversation_tokens),
            told: AgentState::default(),
            steerer: Steerer::new(&watch.steering, watch.format),
            reason_to_stop: None,
            has_progressed: false,
            exit_due: None,
        }
    }

    /// Returns the state if it has changed.
    pub(super) fn feed(&mut self, output: &[u8]) -> Option<AgentState> {
        let events = self.reader.feed(output);
        events.iter().for_each(|event| self.note(event));
        self.steerer.feed(output, &events);
        if let Some(is_over) = self.steerer.is_dialogue_over() {
            // Only claude stays for a shell that it has left running.
            let time = if self.watch.format == Format::Claude {
                TIME_TO_EXIT
            } else {
                super::steering::TIME_TO_WIND_DOWN
            };
            self.exit_due = self.exit_due.or(Some(Instant::now() + time)).filter(|_| is_over);
        }
        let is_news = self.told.delivered != self.steerer.delivered
            || events.iter().any(|event| matches!(event, Event::Session(_) | Event::Usage(_)));
        let state = is_news.then(|| self.state()).filter(|state| *state != self.told)?;
        self.told = state.clone();
        Some(state)
    }

    pub(super) fn finish(mut self) -> AgentState {
        self.reader.finish().iter().for_each(|event| self.summary.add(event));
        let so_far = self.state();
        let Summary { last_message, mut last_error, mut rate_limit, mut succeeded, warnings, .. } =
            self.summary;
        if self.steerer.interruption.is_some() {
            // These would be of its being stopped.
            (last_error, rate_limit, succeeded) = (None, None, None);
        } else if self.steerer.is_dialogue_over().is_some() && succeeded.is_none() && so_far.session.is_some()
        {
            succeeded = Some(false);
        }
        AgentState {
            interruption: self.steerer.finish(),
            warnings,
            last_message,
            last_error,
            rate_limit,
            succeeded,
            has_used_tools: self.tool_results > 0,
            ..so_far
        }
    }

    fn note(&mut self, event: &Event) {
        self.summary.add(event);
        self.tool_results = self
            .tool_results
            .saturating_add(matches!(event, Event::ToolResult { .. } | Event::Edit { .. }).into());
        let is_progress = !matches!(event, Event::Error(_) | Event::RateLimit(_) | Event::Session(_));
        self.has_progressed |= is_progress;
        match event {
            Event::Idle if self.summary.succeeded.is_some() => {
                self.exit_due = Some(Instant::now() + TIME_TO_EXIT)
            }
            Event::Streaming | Event::Message(_) | Event::ToolCall { .. } => self.exit_due = None,
            _ => {}
        }
        let stop = match event {
            // It is about to ask the model again. An answer that needs no tool is its last, and may pass the limit.
            Event::ToolResult { .. } if self.watch.budget.is_limited() => {
                let used = self.summary.usage();
                let is_blind = self.watch.counts_alone
                    && !self.watch.budget.limits.are_defaults
                    && used.tokens().is_none()
                    && self.tool_results >= MAX_UNCOUNTED_TOOLS;
                let blind =
                    is_blind.then(|| "its events show no usage, so its limit cannot be enforced".to_owned());
                self.watch.budget.breach(&used).or(blind).map(|why| Exit::because(Ending::OverBudget, why))
            }
            // It would wait in its slot.
            Event::RateLimit(RateLimit { is_retrying: true, .. }) => {
                Some(Exit { code: 1, ..Exit::because(Ending::Exited, "it met a rate limit") })
            }
            _ => None,
        };
        self.reason_to_stop = self.reason_to_stop.take().or(stop);
    }

    fn state(&self) -> AgentState {
        AgentState {
            session: self.summary.session.clone(),
            usage: self.summary.usage(),
            conversation_tokens: self.summary.conversation_tokens,
            delivered: self.steerer.delivered,
            ..AgentState::default()
        }
    }
}
