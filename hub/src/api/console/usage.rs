//! What agents have used, by day, team, repository, agent and person.

use super::form::Form;
use super::overview::Chart;
use super::problem::Page;
use super::session::Session;
use super::view::icons::Icon;
use super::view::layout::{Frame, heading};
use super::view::{self, card, number, repository};
use crate::access::Action;
use crate::fleet::rows::spending::DayTotal;
use jiff::ToSpan;
use maud::{Markup, html};
use muster_common::agent::usage::Money;
use muster_common::job::summary;
use std::collections::BTreeMap;

const PERIODS: [(&str, i64); 4] = [("Today", 1), ("7d", 7), ("30d", 30), ("90d", 90)];
/// Of each table. The rest stand in one row.
const MAX_ROWS: usize = 50;

#[derive(Clone, Copy, Default, Debug, PartialEq)]
struct Sum {
    cost: Money,
    tokens: u64,
    jobs: u64,
    /// Pull requests.
    merged: u64,
    is_partial: bool,
}

impl Sum {
    fn of(total: &DayTotal) -> Self {
        Self {
            cost: total.cost,
            tokens: total.tokens,
            jobs: total.jobs,
            merged: 0,
            is_partial: total.is_partial,
        }
    }

    fn plus(self, other: Self) -> Self {
        Self {
            cost: self.cost + other.cost,
            tokens: self.tokens.saturating_add(other.tokens),
            jobs: self.jobs + other.jobs,
            merged: self.merged + other.merged,
            is_partial: self.is_partial || other.is_partial,
        }
    }

    /// All that was spent counts, also on work that came to nothing.
    fn cost_of_a_merge(&self) -> Markup {
        self.cost
            .0
            .checked_div(self.merged)
            .map_or_else(view::dash, |share| view::text(Self { cost: Money(share), ..*self }.cost()))
    }

    /// What was not counted, or has no price, never passes for nothing.
    fn cost(&self) -> String {
        match (self.is_partial, self.cost) {
            (true, Money(0)) => "unknown".to_owned(),
            (true, cost) => format!("at least {cost}"),
            (false, cost) => cost.to_string(),
        }
    }
}

/// The dearest first.
fn sums<K: Ord>(parts: impl Iterator<Item = (K, Sum)>) -> Vec<(K, Sum)> {
    let mut groups = BTreeMap::<K, Sum>::new();
    for (key, part) in parts {
        let sum = groups.entry(key).or_default();
        *sum = sum.plus(part);
    }
    let mut sums = Vec::from_iter(groups);
    sums.sort_by_key(|(_, sum)| std::cmp::Reverse((sum.cost, sum.tokens)));
    sums
}

fn table<K>(what: &str, sums: &[(K, Sum)], whole: Money, name: impl Fn(&K) -> Markup) -> Markup {
    let (shown, rest) = sums.split_at(sums.len().min(MAX_ROWS));
    let others = rest.iter().map(|(_, sum)| *sum).reduce(Sum::plus);
    let rows = shown.iter().map(|(key, sum)| (name(key), *sum));
    let rows = rows.chain(others.map(|sum| (html! { (number(rest.len())) " others" }, sum)));
    card(
        &format!("By {what}"),
        html! {
            div.scrolls { table.figures.usage id={ "by-" (what) } {
                thead { tr { td {} th { "Jobs" } th { "Tokens" } th { "Cost" } th { "Merged" } th title="The cost, divided by the merged pull requests" { "Per merge" } th.share { "Share" } } }
                @for (name, sum) in rows {
                    tr {
                        th scope="row" { (name) } td { (number(sum.jobs)) } td { (summary::rounded(sum.tokens)) } td { (sum.cost()) }
                        td { (number(sum.merged)) } td { (sum.cost_of_a_merge()) }
                        td.share { progress value=(sum.cost.0) max=(whole.0.max(1)) aria-label="Share of the cost" {} }
                    }
                }
            } }
        },
    )
}

pub(super) async fn show(session: Session, query: Form) -> Page {
    let (period, days) =
        PERIODS.into_iter().find(|(name, _)| *name == query.raw("period")).unwrap_or(PERIODS[2]);
    let first = crate::fleet::day_of(crate::clock::now()).saturating_sub((days - 1).days());
    let totals = session.jobs()?.day_totals_since(first).await?;
    let whole = totals.iter().map(Sum::of).fold(Sum::default(), Sum::plus);
    let merges = session.jobs()?.merges_since(first).await?;
    let merged = || merges.iter().map(|row| (row, Sum { merged: row.count, ..Sum::default() }));
    let repositories = sums(
        totals
            .iter()
            .map(|total| (total.repository.as_ref(), Sum::of(total)))
            .chain(merged().map(|(row, sum)| (row.repository.as_ref(), sum))),
    );
    let agents = sums(
        totals
            .iter()
            .map(|total| (total.agent.as_ref(), Sum { jobs: total.jobs_of_agent, ..Sum::of(total) }))
            .chain(merged().map(|(row, sum)| (row.agent.as_ref(), sum))),
    );
    let teams = sums(
        totals
            .iter()
            .map(|total| (total.team.as_ref(), Sum::of(total)))
            .chain(merged().map(|(row, sum)| (row.team.as_ref(), sum))),
    );
    let people = sums(
        totals
            .iter()
            .map(|total| (&total.person, Sum::of(total)))
            .chain(merged().map(|(row, sum)| (&row.person, sum))),
    );
    let by_day = BTreeMap::from_iter(sums(totals.iter().map(|total| (total.day, Sum::of(total)))));
    let mut names = BTreeMap::new();
    for id in repositories.iter().take(MAX_ROWS).filter_map(|(id, _)| *id) {
        let row = session
            .hub
            .repositories
            .repository(id)
            .await?
            .filter(|row| session.may(Action::ReadRepository, row));
        names.extend(row.map(|row| (id, repository::shown(&row.name()))));
    }
    let bar = |day| vec![("accent", by_day.get(&day).map_or(0.0, |sum| sum.cost.0 as f64))];
    let jobs = if whole.jobs == 1 { "job" } else { "jobs" };
    let chart = Chart {
        title: "Spend",
        figure: whole.cost(),
        caption: format!("for {} tokens in {} {jobs}", summary::rounded(whole.tokens), number(whole.jobs)),
        bars: first.series(1.day()).take(days as usize).map(bar).collect(),
        least_top: 10_000.0,
        words: &|cost| Money(cost as u64).to_string(),
    }
    .render(period);
    let (spent, budget) = session.hub.jobs.today(&session).await?;
    let whose = if session.sees_only_their_teams() { "team" } else { "fleet" };
    let budget = budget.map(|budget| format!(" of the {whose}'s {budget}")).unwrap_or_default();
    let today = format!("{spent}{budget} today. Days are in UTC.");
    Ok(Frame::new(&session, "/usage", "Usage").around(html! {
        (heading("Usage", &today, html! {
            nav.segments aria-label="Period" {
                @for (name, _) in PERIODS { a href={ "/usage?period=" (name) } aria-current=[(name == period).then_some("page")] { (name) } }
            }
        }))
        div.stack {
            @if totals.is_empty() { section.card { (view::empty(Icon::Chart, "No agent has run in this period", "", None)) } }
            @else {
                @if days > 1 { (chart) }
                @if teams.iter().any(|(team, _)| team.is_some()) {
                    (table("team", &teams, whole.cost, |team| team.map_or_else(|| html! { "no team" }, view::text)))
                }
                (table("repository", &repositories, whole.cost, |id| match id.map(|id| (id, names.get(id))) {
                    Some((id, Some(name))) => html! { a href=(repository::address(id)) { (name) } },
                    Some((id, None)) => view::code(id),
                    None => html! { "no repository" },
                }))
                (table("agent", &agents, whole.cost, |agent| agent.map_or_else(view::dash, view::text)))
                (table("person", &people, whole.cost, |person| view::text(person)))
            }
        }
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_dearest_come_first_and_the_rest_stand_in_one_row() {
        let part = |cents: u64, is_partial| Sum {
            cost: Money(cents * 10_000),
            tokens: 1,
            jobs: 1,
            merged: 1,
            is_partial,
        };
        let parts = (0..MAX_ROWS as u64 + 2).map(|cents| (cents, part(cents, cents == 0)));
        let sums = sums(parts.chain([(7, part(100, false))]));
        assert_eq!(
            sums[0],
            (7, Sum { cost: Money(1_070_000), tokens: 2, jobs: 2, merged: 2, is_partial: false })
        );
        assert_eq!(sums.last().unwrap().1.cost(), "unknown");
        assert_eq!(Sum { merged: 1, ..sums[0].1 }.cost_of_a_merge().0, "$1.07");
        let shown = table("agent", &sums, Money(1), |key| view::text(key)).0;
        assert!(shown.contains("2 others</th><td>2</td><td>2</td><td>at least $0.01</td>"), "{shown}");
    }
}
