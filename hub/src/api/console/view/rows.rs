//! Jobs in a list.

use super::badges::{job_place, mark};
use super::icons::Icon;
use super::when;
use crate::fleet::JobRecord;
use maud::{Markup, html};

use muster_common::job::{Job, summary};

pub(in crate::api) use summary::title;

pub(in crate::api) fn has_agent(job: &Job) -> bool {
    job.spec.tasks().next().is_some()
}

pub(in crate::api) fn address(job: &Job) -> String {
    format!("/jobs/{}", job.id)
}

pub(in crate::api) fn job_link(id: impl std::fmt::Display) -> Markup {
    html! { a.id href={ "/jobs/" (id) } { (id) } }
}

pub(in crate::api) fn node_link(name: impl std::fmt::Display) -> Markup {
    html! { a href={ "/nodes/" (name) } { (name) } }
}

/// The script keeps it counting while the job runs.
pub(in crate::api) fn took(job: &Job) -> Option<Markup> {
    let since = job.started_at.filter(|_| job.finished_at.is_none());
    summary::took(job).map(|took| html! { span data-since=[since.map(|at| at.as_millisecond())] { (took) } })
}

/// With `can_pick`, each has a box that adds it to the form named `compare`.
pub(in crate::api) fn job_list(records: &[JobRecord], can_pick: bool) -> Markup {
    html! {
        ul.rows.jobs {
            @for JobRecord { job, .. } in records {
                li id={ "job-" (job.id) } {
                    @if can_pick {
                        input type="checkbox" name="job" value=(job.id) form="compare" aria-label={ "Compare " (job.id) };
                    }
                    (mark(job.state))
                    div.what {
                        a.title.mono[!has_agent(job)] href=(address(job)) data-row { (title(job)) }
                        div.meta {
                            span.id { (job.id) }
                            (super::repository::labels(job))
                            @if has_agent(job) { span { (Icon::Spark) (summary::worker(job)) } }
                            span { (job.submitter) @if let Some(node) = &job.node { " on " (node) } }
                            @if job.work.commit.is_some() { span { (Icon::Branch) (job.work.size.map_or(html! { "result" }, crate::api::console::changes::size)) } }
                            @if let Some(cause) = &job.cause { span { "for " (cause) } }
                            @if job.awaits_approval() { (super::badges::pill("warn", "awaits approval")) }
                            @if job.secret_found().is_some() { (super::badges::pill("bad", "holds a secret")) }
                            (super::badges::warnings(job))
                            @if let Some(checks) = summary::checks(job) { span { "checks: " (checks) } }
                            @if let Some(cost) = summary::cost(job).filter(|_| job.cost.is_some()) { span { (cost) } }
                        }
                    }
                    div.places { (job_place(job)) }
                    div.times { (when(job.submitted_at)) @if let Some(took) = took(job) { (took) } }
                }
            }
        }
    }
}
