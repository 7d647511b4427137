//! Sums of what jobs have used.

use super::Jobs;
use crate::access::ownership::Scope;
use crate::access::people::Principal;
use crate::access::{Action, Actor, scope};
use crate::fleet::rows::spending::SpendingRow;
use jiff::civil::Date;
use muster_common::Error;
use muster_common::agent::usage::{Dimension, Money, Usage};
use muster_common::base::ids::JobId;
use muster_common::base::text::quoted;
use muster_common::base::wire::{self};
use muster_proto::v1::{GetUsageRequest, UsageReport, UsageSum};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
struct Sum {
    jobs: BTreeSet<JobId>,
    usage: Usage,
    cost: Option<Money>,
    lacks_a_price: bool,
}

impl Sum {
    fn add(&mut self, SpendingRow { job, booking, .. }: &SpendingRow) {
        self.jobs.insert(job.clone());
        self.usage += &booking.usage;
        match booking.usage.tokens() {
            Some(_) => self.lacks_a_price |= !booking.is_priced,
            None => self.usage += &Usage::unknown(),
        }
        self.cost = self.cost.into_iter().chain(booking.cost).reduce(|sum, cost| sum + cost);
    }
}

impl From<Sum> for UsageSum {
    fn from(Sum { jobs, usage, cost, lacks_a_price }: Sum) -> Self {
        Self {
            jobs: jobs.len() as u64,
            cost: cost.map(|cost| cost.0),
            cost_is_partial: lacks_a_price || usage.is_partial(),
            usage: Some((&usage).into()),
            ..Self::default()
        }
    }
}

fn sums(rows: &[SpendingRow], by: &[Dimension]) -> Vec<UsageSum> {
    let mut groups = BTreeMap::<_, Sum>::new();
    for row in rows {
        let part = |dimension, value: Option<String>| value.filter(|_| by.contains(&dimension));
        let key = [
            part(Dimension::Day, Some(row.booking.day.to_string())),
            part(Dimension::Person, Some(row.person.to_string())),
            part(Dimension::Agent, row.booking.agent.clone()),
            part(Dimension::Repository, row.repository.clone().map(String::from)),
            part(Dimension::Team, row.team.clone().map(String::from)),
        ];
        groups.entry(key).or_default().add(row);
    }
    let sum = |([day, person, agent, repository, team], sum): ([Option<String>; 5], Sum)| UsageSum {
        team,
        day,
        person,
        agent,
        repository,
        ..sum.into()
    };
    groups.into_iter().map(sum).collect()
}

impl Jobs {
    pub(crate) async fn usage(&self, caller: &Actor, request: GetUsageRequest) -> Result<UsageReport, Error> {
        let visible = self.store.visible_to(caller)?;
        let by = request.by.iter().map(|word| wire::word(word, "way to sum usage"));
        let by: Vec<Dimension> = by.collect::<Result<_, _>>()?;
        let day = |text: &str| {
            text.parse().map_err(|_| {
                Error::invalid(format!("{} is not a day", quoted(text))).hint("write YYYY-MM-DD")
            })
        };
        let rows = visible.spending_since(request.since.as_deref().map_or(Ok(Date::ZERO), day)?).await?;
        let (mut origins, mut names) = (BTreeMap::new(), BTreeMap::new());
        for id in rows.iter().filter_map(|row| row.repository.as_ref()).collect::<BTreeSet<_>>() {
            let visible = self
                .repositories
                .repository(id)
                .await?
                .filter(|repository| caller.may(Action::ReadRepository, repository));
            names.extend(visible.as_ref().map(|repository| (id.to_string(), repository.name())));
            origins.extend(visible.map(|repository| (id.to_string(), repository.origin)));
        }
        let (spent_today, daily_budget) = self.today(caller).await?;
        Ok(UsageReport {
            sums: sums(&rows, &by),
            total: sums(&rows, &[]).pop(),
            origins,
            names,
            daily_budget: daily_budget.map(|budget| budget.0),
            spent_today: spent_today.0,
        })
    }

    /// What has been spent today, and the budget that it counts against. That is the fleet's spending where the hub's
    /// budget makes it everybody's concern, and otherwise what the person may read. A team learns only of its own.
    pub(crate) async fn today(&self, person: &Principal) -> Result<(Money, Option<Money>), Error> {
        let whose = match &person.team_names()[..] {
            _ if scope(person) == Scope::All => Some(None),
            [] => self.settings.daily_budget.map(|_| None),
            [only] => Some(Some(only.clone())),
            _ => None,
        };
        if let Some(team) = whose {
            let read = self.fleet.apply(move |fleet, now| {
                (fleet.spent_today(team.as_ref(), now), fleet.daily_budget(team.as_ref()))
            });
            return Ok(read.await?);
        }
        let today = crate::fleet::day_of(crate::clock::now());
        let totals = self.store.visible_to(person)?.day_totals_since(today).await?;
        Ok((totals.iter().fold(Money(0), |sum, total| sum + total.cost), None))
    }
}
