//! Holds an automation's jobs to its caps.

use super::{Automation, Automations};
use crate::fleet::rows::jobs::whole_job;
use crate::jobs::Prepared;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Statement, sql};
use jiff::SignedDuration;
use muster_common::agent::usage::Money;
use muster_common::base::text::count;
use muster_common::job::spec::StepKind;
use muster_common::job::{Job, JobState};
use muster_common::json::AutomationState;
use muster_common::{Error, Result};

pub(in crate::automation) const DEFAULT_ROUNDS: u32 = 5;
pub(in crate::automation) const DEFAULT_CI_ROUNDS: u32 = 2;

/// Why an automation starts no job for now.
pub(in crate::automation) enum NoRoom {
    State(AutomationState),
    AtOnce(u32),
    /// The rest of the budget is set aside for jobs that are under way.
    Reserved,
    Spent(Money),
}

impl std::fmt::Display for NoRoom {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::State(state) => write!(out, "is {state}"),
            Self::AtOnce(most) => write!(out, "runs at most {} at once", count(*most as usize, "job")),
            Self::Reserved => write!(out, "has set the rest of its budget aside for jobs that are under way"),
            Self::Spent(budget) => write!(out, "has spent its budget of {budget}"),
        }
    }
}

impl Automation {
    /// Adds the condition on `job_summaries` for its jobs that count towards the budget.
    fn own_jobs(&self, query: Statement, only_lately: bool) -> Statement {
        let day_ago =
            (only_lately && self.is_trigger()).then(|| crate::clock::now() - SignedDuration::from_hours(24));
        let query = query.then("WHERE cause <> 'schedule' AND cause_name = ?").text(&self.name);
        let query = query.then("AND submitted_at >= ?").integer(self.created_at.as_millisecond());
        day_ago
            .into_iter()
            .fold(query, |query, since| query.then("AND finished_at >= ?").integer(since.as_millisecond()))
    }
}

impl Automations {
    pub(in crate::automation) async fn jobs_under_way(&self, one: &Automation) -> StoreResult<Vec<Job>> {
        let query = one.own_jobs(sql("SELECT record, publication FROM whole_jobs WHERE sequence IN (SELECT sequence FROM job_summaries"), false);
        self.db.all(query.then("AND finished_at IS NULL)"), |row| Ok(whole_job(row)?.job)).await
    }

    async fn spent_by_ended(&self, one: &Automation) -> StoreResult<Money> {
        let query =
            one.own_jobs(sql("SELECT CAST(COALESCE(SUM(cost), 0) AS BIGINT) FROM job_summaries"), true);
        self.db.total(query.then("AND finished_at IS NOT NULL"), |row| row.number(0).map(Money)).await
    }

    pub(in crate::automation) async fn spent(&self, one: &Automation) -> StoreResult<Money> {
        let costs = self.jobs_under_way(one).await?.into_iter().filter_map(|job| job.cost);
        Ok(costs.fold(self.spent_by_ended(one).await?, |sum, cost| sum + cost))
    }

    /// What a run's jobs may spend together. A job under way counts with all that it may spend.
    pub(in crate::automation) async fn room(&self, one: &Automation) -> StoreResult<Result<Money, NoRoom>> {
        // These come first, so that a job which ends meanwhile counts twice rather than never.
        let under_way = self.jobs_under_way(one).await?;
        let left = one.budget.saturating_sub(self.spent_by_ended(one).await?);
        let free = under_way
            .iter()
            .fold(left, |left, job| left.saturating_sub(job.cost.max(job.spec.max_cost).unwrap_or_default()));
        let with_agents = one.plan.specs.iter().filter(|spec| spec.has(StepKind::Agent));
        let wanted = with_agents
            .filter_map(|spec| spec.max_cost.or(self.settings.agent_max_cost))
            .fold(Money(0), |sum, cost| sum + cost);
        let working = under_way.iter().filter(|job| job.state != JobState::Paused).count();
        Ok(match one.state {
            state if ![AutomationState::Active, AutomationState::Done].contains(&state) => {
                Err(NoRoom::State(state))
            }
            // Less than a cent buys nothing.
            _ if left < Money(10_000) => Err(NoRoom::Spent(one.budget)),
            _ if working >= one.plan.at_once as usize => Err(NoRoom::AtOnce(one.plan.at_once)),
            _ if !under_way.is_empty() && free < wanted.max(Money(10_000)) => Err(NoRoom::Reserved),
            _ => Ok(free),
        })
    }

    /// Stores the jobs, if there is still room for them, with no more to spend than the budget has left.
    pub(in crate::automation) async fn admit(
        &self,
        one: &Automation,
        owner: &crate::access::Actor,
        jobs: Vec<Prepared>,
    ) -> Result<Result<(), NoRoom>> {
        let _starting = self.starting.lock(&one.name).await;
        let now = self
            .with_id(&one.id)
            .await?
            .ok_or_else(|| Error::aborted(format!("the {} was removed", one.noun())))?;
        let share = match self.room(&now).await? {
            Ok(free) => Money((free.0 / jobs.len().max(1) as u64).max(1)),
            Err(no_room) => return Ok(Err(no_room)),
        };
        let stored =
            jobs.into_iter().map(|prepared| self.store_as(owner, Some(one), prepared.costing_at_most(share)));
        self.submitter.all_or_none(owner, stored.collect()).await.map(|_| Ok(()))
    }
}
