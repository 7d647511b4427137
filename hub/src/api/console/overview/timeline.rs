//! The latest jobs as bars, in a row for each node.

use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, badges, rows};
use crate::fleet::JobRecord;
use jiff::Timestamp;
use maud::{Markup, html};
use muster_common::base::ids::Name;
use muster_common::base::text::{count, span};
use muster_common::job::Job;
use std::collections::BTreeMap;

/// Of those under way, and again of those that have ended.
pub(super) const MAX_JOBS: usize = 150;
const MAX_NODES: usize = 16;
const MAX_LANES: usize = 8;
/// In pixels.
const LANE: usize = 14;
/// In percent.
const NARROWEST: f64 = 0.5;

/// A job's start and end, in percent of the width.
type Bar<'a> = (&'a Job, f64, f64);

/// Gives each bar the first lane that is free.
fn lanes(bars: &[Bar]) -> Vec<usize> {
    let mut ends = [f64::MIN; MAX_LANES];
    let place = |(_, start, end): &Bar| {
        let lane = ends.iter().position(|taken| taken <= start).unwrap_or(MAX_LANES - 1);
        ends[lane] = *end;
        lane
    };
    bars.iter().map(place).collect()
}

pub(super) fn card(records: &[JobRecord], since: Timestamp, now: Timestamp) -> Markup {
    let started = || {
        records.iter().filter_map(|JobRecord { job, .. }| Some((job, job.node.as_ref()?, job.started_at?)))
    };
    let Some(first) = started().map(|(.., start)| start.max(since)).min() else {
        return view::card(
            "Jobs by node",
            view::empty(Icon::Clock, "No job has run in this period", "", None),
        );
    };
    let whole = now.duration_since(first).as_secs_f64().max(1.0);
    let percent = |at: Timestamp| (at.duration_since(first).as_secs_f64() / whole * 100.0).clamp(0.0, 100.0);
    let mut by_node = BTreeMap::<&Name, Vec<Bar>>::new();
    for (job, node, start) in started() {
        let start = percent(start).min(100.0 - NARROWEST);
        by_node.entry(node).or_default().push((
            job,
            start,
            percent(job.finished_at.unwrap_or(now)).max(start + NARROWEST),
        ));
    }
    by_node.values_mut().for_each(|bars| bars.sort_by(|one, other| one.1.total_cmp(&other.1)));
    html! {
        section.card {
            header { h2 { "Jobs by node" } span.muted { "the latest " (count(started().count(), "job")) } }
            div.timeline {
                @for (node, bars) in by_node.iter().take(MAX_NODES) {
                    @let lanes = lanes(bars);
                    (rows::node_link(node))
                    svg height=((lanes.iter().max().unwrap_or(&0) + 1) * LANE + 6) {
                        @for ((job, start, end), lane) in bars.iter().zip(&lanes) {
                            // The list of jobs leads to the same pages, without hundreds of stops for the Tab key.
                            a href=(rows::address(job)) tabindex="-1" {
                                title {
                                    @if let Some(name) = view::repository::name_of_job(job) { (name) ": " }
                                    (rows::title(job)) " (" (job.state) ")"
                                }
                                rect class=(badges::look(job.state).0) x=(format!("{start:.2}%")) y=(lane * LANE + 4)
                                    width=(format!("{:.2}%", end - start)) height=(LANE - 2) rx="3" {}
                            }
                        }
                    }
                }
                span.muted { @if by_node.len() > MAX_NODES { (by_node.len() - MAX_NODES) " more" } }
                div.axis { span { (span(first, now)) " ago" } span { "now" } }
            }
        }
    }
}
