//! What one run of an agent comes to.

use super::{Event, RateLimit, Spent};
use crate::agent::SessionId;
use crate::agent::usage::{Money, Tokens, Usage};
use crate::base::text::shorten;
use std::collections::VecDeque;

const MAX_TEXT: usize = 16_000;
/// How many requests may be under way at once without being counted twice.
const OPEN_REQUESTS: usize = 256;
const MAX_WARNINGS: usize = 10;

#[derive(Debug, Clone, Default)]
pub struct Summary {
    pub session: Option<SessionId>,
    pub last_message: Option<String>,
    /// Forgotten if the run then succeeds.
    pub last_error: Option<String>,
    /// Set while the last thing to happen was a rate limit.
    pub rate_limit: Option<RateLimit>,
    /// `None` until the agent has said how it ended.
    pub succeeded: Option<bool>,
    pub warnings: Vec<crate::base::warning::Warning>,
    /// The last total that the agent gave for the whole conversation. Keep it for [`Self::resuming`].
    pub conversation_tokens: Tokens,
    finished: UsageTotals,
    /// The requests that no total has covered yet: the recent ones singly, and the sum of the others.
    recent: VecDeque<Request>,
    older: UsageTotals,
}

#[derive(Debug, Clone)]
struct Request {
    id: Option<String>,
    model: Option<String>,
    tokens: Tokens,
    cached_for_an_hour: u64,
    cost: Option<Money>,
}

#[derive(Debug, Clone, Default)]
struct UsageTotals {
    usage: Usage,
    cost: Money,
    lacks_a_cost: bool,
}

impl UsageTotals {
    fn add(&mut self, usage: &Usage, cost: Option<Money>) {
        self.usage += usage;
        self.cost = self.cost + cost.unwrap_or_default();
        self.lacks_a_cost |= cost.is_none();
    }

    fn add_request(&mut self, request: &Request) {
        self.add(
            &Usage::of_request(request.model.as_deref(), request.tokens, request.cached_for_an_hour),
            request.cost,
        );
    }
}

impl Summary {
    /// For a run that goes on with a conversation, given the `conversation_tokens` of the run before.
    pub fn resuming(conversation_tokens: Tokens) -> Self {
        Self { conversation_tokens, ..Self::default() }
    }

    pub fn add(&mut self, event: &Event) {
        let kept = |text: &str| Some(shorten(text, MAX_TEXT));
        match event {
            Event::Session(session) => self.session = Some(session.clone()),
            Event::Message(text) => (self.last_message, self.rate_limit) = (kept(text), None),
            Event::Reasoning(_) | Event::ToolCall { .. } | Event::Edit { .. } => self.rate_limit = None,
            Event::Usage(spent) => self.count(spent),
            Event::RateLimit(limit) => {
                // One limit may be told twice, and only once with its time. The time of a retry is not that.
                let told =
                    self.rate_limit.filter(|earlier| !earlier.is_retrying).and_then(|earlier| earlier.until);
                self.rate_limit = Some(RateLimit { until: limit.until.or(told), ..*limit });
            }
            Event::Error(text) => self.last_error = kept(text),
            Event::Result { is_error: true, text } => {
                self.succeeded = Some(false);
                // It got past a limit that it was waiting out, and failed for another reason.
                self.rate_limit.take_if(|limit| limit.is_retrying);
                if !text.is_empty() {
                    self.last_error = kept(text);
                }
            }
            Event::Result { is_error: false, text } => {
                (self.succeeded, self.rate_limit, self.last_error) = (Some(true), None, None);
                if !text.is_empty() {
                    self.last_message = kept(text);
                }
            }
            Event::Warning(warning)
                if !self.warnings.contains(warning) && self.warnings.len() < MAX_WARNINGS =>
            {
                self.warnings.push(warning.clone())
            }
            Event::ToolResult { .. }
            | Event::Streaming
            | Event::Idle
            | Event::Warning(_)
            | Event::Unknown(_) => {}
        }
    }

    /// Of this run alone, so far.
    pub fn usage(&self) -> Usage {
        self.totals().usage
    }

    /// Of this run alone, if the agent priced all of it.
    pub fn cost(&self) -> Option<Money> {
        let totals = self.totals();
        (totals.usage.tokens().is_some() && !totals.lacks_a_cost).then_some(totals.cost)
    }

    fn totals(&self) -> UsageTotals {
        let mut totals = self.finished.clone();
        totals.add(&self.older.usage, (!self.older.lacks_a_cost).then_some(self.older.cost));
        self.recent.iter().for_each(|request| totals.add_request(request));
        totals
    }

    fn count(&mut self, spent: &Spent) {
        match spent.clone() {
            Spent::Request { id, model, tokens, cached_for_an_hour, cost } => {
                match self.recent.iter_mut().rfind(|request| id.is_some() && request.id == id) {
                    Some(request) => {
                        request.tokens = request.tokens.combine(tokens, u64::max);
                        request.model = request.model.take().or(model);
                        request.cost = request.cost.max(cost);
                        request.cached_for_an_hour = request.cached_for_an_hour.max(cached_for_an_hour);
                    }
                    None => self.recent.push_back(Request { id, model, tokens, cached_for_an_hour, cost }),
                }
                if self.recent.len() > OPEN_REQUESTS
                    && let Some(oldest) = self.recent.pop_front()
                {
                    self.older.add_request(&oldest);
                }
            }
            Spent::Run { usage, cost } => {
                let mut requests = std::mem::take(&mut self.older);
                self.recent.drain(..).for_each(|request| requests.add_request(&request));
                self.finished.add(&usage.with_tiers_of(&requests.usage), cost);
            }
            Spent::Conversation(total) => {
                let earlier = std::mem::replace(&mut self.conversation_tokens, total);
                // A total that has shrunk was counted afresh.
                let is_afresh = total.total() < earlier.total();
                let new = if is_afresh { total } else { total.combine(earlier, u64::saturating_sub) };
                self.finished.add(&Usage::of(None, new), None);
            }
        }
    }
}
