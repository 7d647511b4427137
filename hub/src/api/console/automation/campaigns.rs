//! The campaigns, and how each repository of one stands.

use super::{change, pause_or_resume, run_details, spent, state};
use crate::api::console::form::{self, Form};
use crate::api::console::live;
use crate::api::console::overview::Chart;
use crate::api::console::problem::Page;
use crate::api::console::session::Session;
use crate::api::console::view::fields::confirmed;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::layout::{Frame, heading};
use crate::api::console::view::{self, card, number, repository};
use crate::automation::Change;
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::base::text::span;
use muster_common::fleet::role::Role;
use muster_common::json::{self, RunState};
use muster_proto::v1::{AutomationRun, Campaign};

const BARS: i64 = 24;
const PAGE: usize = 200;

fn address(campaign: &Campaign) -> String {
    format!("/campaigns/{}", campaign.name)
}

fn counts(campaign: &Campaign) -> Vec<(&String, &u32)> {
    let mut counts = Vec::from_iter(&campaign.counts);
    counts.sort_by_key(|(state, _)| state.parse::<RunState>().ok());
    counts
}

pub(in crate::api) async fn list(session: Session) -> Page {
    let campaigns = session.hub.automations.campaigns(&session).await?;
    let example = "muster campaign start bump --file job.toml --repos-from repositories.txt";
    Ok(Frame::new(&session, "/campaigns", "Campaigns").live(live::of_fleet()).around(html! {
        (heading("Campaigns", "Each runs one job file over many repositories.", html! {}))
        section.card {
            @if campaigns.is_empty() { (view::empty(Icon::Columns, "No campaigns yet", "", Some(example))) }
            ul.rows {
                @for one in &campaigns {
                    li {
                        div.what {
                            a.title href=(address(one)) data-row { (one.name) }
                            div.meta {
                                span { (one.owner) } span { (spent(one.spent, one.caps)) }
                                @for (state, found) in counts(one) { span { (number(found)) " " (state) } }
                            }
                        }
                        (state(&one.state))
                    }
                }
            }
        }
    }))
}

/// How many repositories were left at that time: those with an open pull request, and the others.
fn left_at(runs: &[AutomationRun], time: i64) -> [usize; 2] {
    let is_past = |at: Option<i64>| at.is_some_and(|at| at <= time);
    let left = runs.iter().filter(|run| !is_past(run.settled_at));
    let open = left.clone().filter(|run| is_past(run.opened_at)).count();
    [open, left.count() - open]
}

fn burndown(campaign: &Campaign) -> Markup {
    let (runs, now) = (&campaign.repositories, crate::clock::now());
    let length = now.as_millisecond() - campaign.started_at;
    let bar = |place: i64| {
        let [open, others] = left_at(runs, campaign.started_at + length * place / (BARS - 1));
        vec![("idle", others as f64), ("accent", open as f64)]
    };
    let [open, others] = left_at(runs, i64::MAX);
    let chart = Chart {
        title: "Burndown",
        figure: number(open + others),
        caption: format!(
            "of {} repositories are left, {} of them with an open pull request",
            number(runs.len()),
            number(open)
        ),
        bars: (0..BARS).map(bar).collect(),
        least_top: 1.0,
        words: &|left| number(left as u64),
    };
    chart.render(&span(json::time(campaign.started_at).unwrap_or(now), now))
}

pub(in crate::api) async fn show(session: Session, Path(name): Path<String>, query: Form) -> Page {
    let one = session.hub.automations.campaign(&session, &name).await?;
    let (address, wanted) = (address(&one), query.raw("state"));
    let runs = Vec::from_iter(one.repositories.iter().filter(|run| wanted.is_empty() || run.state == wanted));
    let page: usize = query.number("page").unwrap_or(0).min(runs.len().saturating_sub(1) / PAGE);
    let link = |page: usize| form::link(&address, &[("state", wanted), ("page", &page.to_string())]);
    let (back, on) =
        (page.checked_sub(1).map(link), (runs.len() > (page + 1) * PAGE).then(|| link(page + 1)));
    Ok(Frame::new(&session, "/campaigns", &one.name).live(live::of_fleet()).around(html! {
        header.heading {
            div {
                p.crumbs { a href="/campaigns" { "Campaigns" } }
                h1 { (one.name) }
                div.meta { (state(&one.state)) span { (one.owner) } span { (spent(one.spent, one.caps)) } span { "started " (view::when_ms(Some(one.started_at))) } }
            }
            @if session.is(Role::Submitter) {
                div.actions {
                    (pause_or_resume(&address, &one.state))
                    @if ["active", "paused"].contains(&one.state.as_str()) {
                        (confirmed("Cancel campaign", &address, "This cancels its jobs too. Pull requests stay open.", &[("do", "cancel")]))
                    } @else { (confirmed("Remove", &address, "Its jobs stay.", &[("do", "remove")])) }
                }
            }
        }
        div.notices { @if let Some(reason) = &one.reason { (view::notice("warn", Icon::Pause, view::sentence(reason))) } }
        div.stack {
            (burndown(&one))
            nav.tabs aria-label="States" {
                a href=(address) aria-current=[wanted.is_empty().then_some("page")] { "All" }
                @for (state, found) in counts(&one) {
                    a href=(form::link(&address, &[("state", state)])) aria-current=[(wanted == state).then_some("page")] { (number(found)) " " (state) }
                }
            }
            (card("Repositories", html! {
                ul.rows #runs {
                    @for run in runs.iter().skip(page * PAGE).take(PAGE) {
                        li {
                            div.what { a.title href=(repository::address(&run.repository)) { (view::text(&run.repository_name)) } div.meta { (run_details(run)) } }
                            (state(&run.state))
                        }
                    }
                }
            }))
            (view::pager([("Previous", back), ("Next", on)], ""))
        }
    }))
}

pub(in crate::api) async fn act(session: Session, Path(name): Path<String>, form: Form) -> Page {
    let change = change(&form)?;
    let campaign = session.hub.automations.change_campaign(&session, &name, change).await?;
    let next = if matches!(change, Change::Remove) { "/campaigns".to_owned() } else { address(&campaign) };
    Ok(Redirect::to(&next).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_is_left_until_nothing_more_comes_of_it() {
        let run = |opened_at, settled_at| AutomationRun { opened_at, settled_at, ..Default::default() };
        let runs = [run(None, None), run(Some(10), Some(30)), run(None, Some(20)), run(Some(20), None)];
        assert_eq!([0, 10, 20, 30].map(|time| left_at(&runs, time)), [[0, 4], [1, 3], [2, 1], [1, 1]]);
    }
}
