//! Counts the tokens in the answers of an agent's model servers, and refuses requests once its budget is spent.

use super::forward::Body;
use super::gate::Refusal;
use crate::agent::budget::Budget;
use crate::network::ProxyStateFiles;
use crate::supervisor::OVER_BUDGET;
use http_body_util::BodyExt;
use hyper::header::{HeaderValue, RETRY_AFTER};
use hyper::{Method, Response};
use jiff::Timestamp;
use muster_common::agent::usage::{self, Meter, Usage};
use muster_common::network::{Destination, Rule};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// Some calls to a model's server cost nothing and report no usage, but not this many in a row.
const MAX_UNCOUNTED: u32 = 20;
const SHORT_WAIT: jiff::SignedDuration = jiff::SignedDuration::from_secs(30);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Metering {
    pub run: usize,
    pub hosts: Vec<Rule>,
    pub budget: Budget,
}

/// What the proxy has seen of one run.
#[derive(Default, Clone, Serialize, Deserialize)]
pub(crate) struct MeteredUsage {
    pub usage: Usage,
    /// Whether a server has taken any request at all.
    pub was_answered: bool,
    /// Set while the latest answer was a rate limit.
    pub limited_until: Option<Timestamp>,
}

pub(super) struct UsageMeter {
    metering: Metering,
    state_files: ProxyStateFiles,
    supervisor_socket: OwnedFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Without the answers that are still coming.
    closed: MeteredUsage,
    open: BTreeMap<u64, Usage>,
    answers: u64,
    uncounted_in_a_row: u32,
}

impl State {
    fn metered_usage(&self) -> MeteredUsage {
        MeteredUsage { usage: self.open.values().chain([&self.closed.usage]).sum(), ..self.closed.clone() }
    }
}

impl UsageMeter {
    pub(super) fn new(metering: Metering, state_files: ProxyStateFiles, supervisor_socket: OwnedFd) -> Self {
        Self { metering, state_files, supervisor_socket, state: Mutex::default() }
    }

    pub(super) fn serves(&self, destination: &Destination) -> bool {
        self.metering.hosts.iter().any(|host| host.reaches(destination))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// The answer that spends the budget may be the agent's last, so it is the request after it that stops the step.
    pub(super) fn admit(&self, method: &Method, is_websocket: bool) -> Result<(), Refusal> {
        let budget = &self.metering.budget;
        if is_websocket && budget.is_limited() && !budget.limits.are_defaults {
            return Err(Refusal::denied(
                "tokens cannot be counted in a WebSocket, and the job has a limit on them",
            ));
        } else if method.is_safe() || !budget.is_limited() {
            return Ok(());
        }
        let state = self.state();
        let blind = (state.uncounted_in_a_row >= MAX_UNCOUNTED && !budget.limits.are_defaults)
            .then(|| "its model server's answers show no usage, so its limit cannot be enforced".to_owned());
        let Some(why) = budget.breach(&state.metered_usage().usage).or(blind) else { return Ok(()) };
        let _ = rustix::io::write(&self.supervisor_socket, &[&[OVER_BUDGET], why.as_bytes()].concat());
        Err(Refusal::denied(format!("the job is over its budget: {why}")))
    }

    pub(super) fn count(self: &Arc<Self>, method: &Method, mut response: Response<Body>) -> Response<Body> {
        let headers =
            response.headers().iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let limited_until = usage::rate_limit(response.status().as_u16(), headers, Timestamp::now());
        let mut state = self.state();
        if limited_until.is_some() {
            state.closed.limited_until = limited_until;
            self.save(&state);
        }
        // A short wait is the agent's to sit out. After a long one it quits, and does not wait in its slot.
        if limited_until.is_some_and(|until| Timestamp::now().duration_until(until) > SHORT_WAIT) {
            response.headers_mut().remove(RETRY_AFTER);
            response.headers_mut().remove("retry-after-ms");
            response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if method.is_safe() || !response.status().is_success() {
            return response;
        }
        (state.closed.was_answered, state.closed.limited_until) = (true, None);
        state.answers += 1;
        let mut answer = Answer { usage_meter: self.clone(), number: state.answers, meter: Meter::default() };
        let counted = |body: Body| {
            body.map_frame(move |frame| {
                frame.data_ref().into_iter().for_each(|data| answer.feed(data));
                frame
            })
        };
        response.map(|body| counted(body).boxed_unsync())
    }

    /// The limit holds from memory even if this fails.
    fn save(&self, state: &State) {
        let _ = self.state_files.set_tally(self.metering.run, &state.metered_usage());
    }
}

/// One that is still coming. It is counted before the agent sees it, and also if the agent hangs up on it.
struct Answer {
    usage_meter: Arc<UsageMeter>,
    number: u64,
    meter: Meter,
}

impl Answer {
    fn feed(&mut self, data: &[u8]) {
        self.meter.feed(data);
        let (usage, mut state) = (self.meter.usage(), self.usage_meter.state());
        if state.open.insert(self.number, usage.clone()) != Some(usage) {
            self.usage_meter.save(&state);
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        let (usage, mut state) = (self.meter.usage(), self.usage_meter.state());
        let is_counted = usage.tokens().is_some() && !usage.is_partial();
        state.uncounted_in_a_row = if is_counted { 0 } else { state.uncounted_in_a_row + 1 };
        state.open.remove(&self.number);
        state.closed.usage += &usage;
        self.usage_meter.save(&state);
    }
}
