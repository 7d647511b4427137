//! What jobs have used, and the limits of the hub and of each team on that.

use super::{Fleet, JobRecord};
use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use muster_common::agent::usage::{Money, Prices, Usage};
use muster_common::base::ids::Name;
use muster_common::job::spec::StepKind;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};

/// Keeps a day's sum exact, whatever a job claims to have used.
const MAX_BOOKING: Money = Money(1 << 50);

/// One job's usage, by attempt and day. This is a stored format, as is [`UsageEntry`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Spending {
    /// Of the attempts before the latest.
    earlier: Usage,
    /// None is ever removed, so its place in the list names it.
    pub bookings: Vec<UsageEntry>,
    /// These three are for the latest attempt's node to enforce.
    pub max_cost: Option<Money>,
    pub max_tokens: Option<u64>,
    pub halt: Option<String>,
    /// Whether `max_cost` is what the day's budget had left.
    #[serde(rename = "is_held_to_the_day")]
    pub is_capped_by_daily_budget: bool,
    /// Whether its team has a budget, under which no agent may go uncounted.
    #[serde(default)]
    pub has_team_budget: bool,
}

/// What one attempt reported on one day for one agent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct UsageEntry {
    pub attempt: u32,
    pub day: Date,
    pub agent: Option<String>,
    pub usage: Usage,
    /// Of the models that had a price on that day.
    pub cost: Option<Money>,
    /// Whether `cost` covers all that was counted.
    pub is_priced: bool,
}

pub(crate) fn day_of(moment: Timestamp) -> Date {
    moment.to_zoned(TimeZone::UTC).date()
}

fn known_cost(prices: &Prices, usage: &Usage) -> Option<Money> {
    let costs = usage.models().filter_map(|(model, tokens)| prices.cost(&Usage::of(Some(model), tokens)));
    costs.reduce(|sum, cost| sum + cost).map(|cost| cost.min(MAX_BOOKING))
}

impl JobRecord {
    fn cost_left(&self) -> Option<Money> {
        let spent = self.spending.bookings.iter().filter_map(|booking| booking.cost);
        self.job.spec.max_cost.map(|limit| spent.fold(limit, Money::saturating_sub))
    }

    fn tokens_left(&self) -> Option<u64> {
        let used = self.job.usage.tokens().unwrap_or_default().total();
        self.job.spec.max_tokens.map(|limit| limit.saturating_sub(used))
    }

    pub(super) fn has_used_up_a_limit(&self) -> bool {
        self.cost_left() == Some(Money(0)) || self.tokens_left() == Some(0)
    }
}

impl Fleet {
    /// Of that team or, with `None`, of the whole fleet. So it is below too.
    pub(crate) fn spent_today(&self, team: Option<&Name>, now: Timestamp) -> Money {
        self.spent.get(&(team.cloned(), day_of(now))).copied().unwrap_or_default()
    }

    pub(crate) fn daily_budget(&self, team: Option<&Name>) -> Option<Money> {
        team.map_or(self.settings.daily_budget, |team| self.team_budgets.get(team).copied())
    }

    fn left_today(&self, team: Option<&Name>, now: Timestamp) -> Option<Money> {
        self.daily_budget(team).map(|budget| budget.saturating_sub(self.spent_today(team, now)))
    }

    pub(super) fn add_spending(
        &mut self,
        team: Option<&Name>,
        day: Date,
        replaced: Option<Money>,
        cost: Option<Money>,
    ) {
        for whose in team.cloned().map(Some).into_iter().chain([None]) {
            let spent = self.spent.entry((whose, day)).or_default();
            *spent = spent.saturating_sub(replaced.unwrap_or_default()) + cost.unwrap_or_default();
        }
    }

    /// Says so, if no agent of that team may work for the rest of the day.
    pub(super) fn budget_stop(&self, team: Option<&Name>, now: Timestamp) -> Option<String> {
        [None, team].into_iter().find_map(|whose| {
            let budget =
                self.daily_budget(whose).filter(|_| self.left_today(whose, now) == Some(Money(0)))?;
            let whose = whose.map_or("the hub".to_owned(), |team| format!("the team {team}"));
            Some(format!("{whose}'s daily budget of {budget} is used up until midnight UTC"))
        })
    }

    pub(super) fn teams_out_of_budget(&self, now: Timestamp) -> BTreeSet<Name> {
        self.team_budgets
            .keys()
            .filter(|team| self.left_today(Some(team), now) == Some(Money(0)))
            .cloned()
            .collect()
    }

    fn is_any_budget_used_up(&self, now: Timestamp) -> bool {
        self.budget_stop(None, now).is_some() || !self.teams_out_of_budget(now).is_empty()
    }

    /// When a budget that is used up is whole again.
    pub(super) fn next_budget(&self, now: Timestamp) -> Option<Timestamp> {
        self.is_any_budget_used_up(now).then_some(())?;
        let midnight = day_of(now).to_zoned(TimeZone::UTC).ok()?.timestamp();
        midnight.checked_add(SignedDuration::from_hours(24)).ok()
    }

    /// How many more agent jobs may run.
    pub(super) fn agent_room(&self, now: Timestamp) -> Option<usize> {
        if self.budget_stop(None, now).is_some() {
            return Some(0);
        }
        self.settings.max_agents.map(|most| (most as usize).saturating_sub(self.running_agents.len()))
    }

    /// Gives a new attempt what the earlier ones and the day have left.
    pub(super) fn set_attempt_budget(&self, record: &mut JobRecord, now: Timestamp) {
        let left =
            [None, record.job.team.as_ref()].into_iter().filter_map(|whose| self.left_today(whose, now));
        let of_day = left.min().filter(|_| record.job.spec.has(StepKind::Agent));
        record.spending.max_cost = record.cost_left().into_iter().chain(of_day).min();
        record.spending.is_capped_by_daily_budget = of_day.is_some() && record.spending.max_cost == of_day;
        record.spending.has_team_budget =
            record.job.team.as_ref().is_some_and(|team| self.team_budgets.contains_key(team));
        record.spending.max_tokens = record.tokens_left();
        record.spending.halt = None;
        record.spending.earlier = record.job.usage.clone();
        record.job.progress = Default::default();
    }

    /// An agent that was not seen to end may have used more than was reported.
    pub(super) fn finalise_usage(&mut self, record: &mut JobRecord, now: Timestamp) {
        if let Some(index) = record.working_agent() {
            record.job.progress.runs[index].usage += &Usage::unknown();
            self.record_usage(record, now);
        }
    }

    /// Records to this day whatever the attempt has used beyond its entries for other days.
    pub(super) fn record_usage(&mut self, record: &mut JobRecord, now: Timestamp) {
        let settings = self.settings.clone();
        let (JobRecord { job, spending, .. }, prices, day) = (record, &settings.prices, day_of(now));
        job.usage = [&spending.earlier, &job.progress.usage()].into_iter().sum();
        job.cost = prices.cost(&job.usage);

        let mut by_agent = BTreeMap::<Option<String>, Usage>::new();
        for run in &job.progress.runs {
            let agent = job.spec.steps.get(run.step).and_then(|step| Some(step.agent.as_ref()?.name.clone()));
            if run.usage != Usage::default() || (agent.is_some() && run.finished_at.is_some()) {
                *by_agent.entry(agent).or_default() += &run.usage;
            }
        }
        for (agent, usage) in by_agent {
            let is_theirs = |booking: &UsageEntry| booking.attempt == job.attempt && booking.agent == agent;
            let other_days: Vec<_> =
                spending.bookings.iter().filter(|booking| is_theirs(booking) && booking.day != day).collect();
            let usage = usage.beyond(&other_days.iter().map(|booking| &booking.usage).sum());
            let is_news = other_days.is_empty() || usage != Usage::default();
            let place = spending.bookings.iter().position(|booking| is_theirs(booking) && booking.day == day);
            let (cost, is_priced) = (known_cost(prices, &usage), prices.cost(&usage).is_some());
            let booking = UsageEntry { attempt: job.attempt, day, agent, usage, cost, is_priced };
            let replaced = match place {
                Some(place) => std::mem::replace(&mut spending.bookings[place], booking).cost,
                None if is_news => {
                    spending.bookings.push(booking);
                    None
                }
                None => continue,
            };
            self.add_spending(job.team.as_ref(), day, replaced, cost);
        }
    }

    /// Records what an earlier attempt used after it was given up.
    pub(super) fn book_late(&mut self, record: &mut JobRecord, attempt: u32, usage: Usage, now: Timestamp) {
        if usage.tokens().is_none_or(|tokens| tokens.total() == 0) {
            return;
        }
        let settings = self.settings.clone();
        let (JobRecord { job, spending, .. }, prices, day) = (record, &settings.prices, day_of(now));
        if attempt < job.attempt {
            spending.earlier += &usage;
        }
        job.usage += &usage;
        job.cost = prices.cost(&job.usage);
        let agent = job.spec.tasks().next_back().map(|(_, task)| task.name.clone());
        let (cost, is_priced) = (known_cost(prices, &usage), prices.cost(&usage).is_some());
        spending.bookings.push(UsageEntry { attempt, day, agent, usage, cost, is_priced });
        self.add_spending(job.team.as_ref(), day, None, cost);
    }

    /// Only a job whose agent is at work is halted: one that has come to its checks spends nothing more.
    pub(super) fn halt_agents(&mut self, now: Timestamp) {
        let working = self.is_any_budget_used_up(now).then_some(&self.working_agents).into_iter().flatten();
        let records = self.halted_agents.iter().chain(working).filter_map(|id| self.jobs.get(id));
        let must_change = records.filter_map(|record| {
            let stop = self.budget_stop(record.job.team.as_ref(), now);
            (stop.is_some() != record.spending.halt.is_some()).then(|| ((**record).clone(), stop))
        });
        for (mut record, stop) in must_change.collect::<Vec<_>>() {
            record.spending.halt = stop;
            self.nodes_to_tell.extend(record.assigned_node().cloned());
            self.save_job(record);
        }
    }
}
