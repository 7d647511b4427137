//! Triggers and campaigns in JSON.

use super::{at, json_struct};
use crate::agent::usage::Money;
use jiff::Timestamp;
use muster_proto::v1 as proto;
use std::collections::BTreeMap;

crate::string_enum! {
    pub enum AutomationState {
        Active,
        Paused,
        /// Its owner was revoked.
        Stopped,
        Done,
        Cancelled,
    }
}

crate::string_enum! {
    /// In the order in which work goes.
    pub enum RunState {
        Waiting,
        Running,
        Asking,
        Held,
        /// It has a pull request.
        Open,
        Merged,
        Closed,
        /// It succeeded, and was to have no pull request.
        Done,
        Unchanged,
        Failed,
        Cancelled,
    }
}

impl RunState {
    /// Whether nothing more comes of it by itself.
    pub fn is_settled(self) -> bool {
        self > Self::Open
    }
}

json_struct! {
    Caps(caps: &proto::Caps) {
        at_once: u32 = caps.at_once(),
        rounds: u32 = caps.rounds(),
        ci_rounds: u32 = caps.ci_rounds(),
        budget_usd: f64 = Money(caps.budget()).dollars(),
    }
}

json_struct! {
    Trigger(trigger: &proto::Trigger) {
        name: String,
        owner: String,
        on: String,
        repository: String,
        repository_name: String,
        #[schemars(with = "AutomationState")]
        state: String,
        reason: Option<String>,
        caps: Caps = Caps::of(&trigger.caps.unwrap_or_default()),
        /// In the last 24 hours.
        spent_usd: f64 = Money(trigger.spent).dollars(),
        last_error: Option<String>,
        runs: Vec<AutomationRun> = trigger.runs.iter().map(AutomationRun::of).collect(),
    }
}

json_struct! {
    AutomationRun(run: &proto::AutomationRun) {
        repository: String,
        repository_name: String,
        #[schemars(with = "RunState")]
        state: String,
        reason: Option<String>,
        job: Option<String>,
        url: Option<String>,
        cause_url: Option<String>,
        started_at: Option<Timestamp> = run.started_at.map(at),
        opened_at: Option<Timestamp> = run.opened_at.map(at),
        settled_at: Option<Timestamp> = run.settled_at.map(at),
    }
}

json_struct! {
    Campaign(campaign: &proto::Campaign) {
        name: String,
        owner: String,
        #[schemars(with = "AutomationState")]
        state: String,
        reason: Option<String>,
        caps: Caps = Caps::of(&campaign.caps.unwrap_or_default()),
        first: u32,
        pace: u32,
        max_failures: u32,
        spent_usd: f64 = Money(campaign.spent).dollars(),
        started_at: Timestamp = at(campaign.started_at),
        counts: BTreeMap<String, u32>,
        /// It is empty in a list.
        repositories: Vec<AutomationRun> = campaign.repositories.iter().map(AutomationRun::of).collect(),
    }
}
