//! One job's page: what it is and what it needs, above tabs for what it did.

mod actions;
mod approval;
mod artifacts;
mod aside;
mod details;
mod network;
mod notices;
mod receipt;
mod talk;
mod transcript;

use crate::jobs::open_denials;
pub(super) use actions::{act, perform};
pub(super) use artifacts::{download as download_artifact, images};
pub(super) use receipt::download as download_receipt;
pub(super) use talk::question_mark;

use super::form::Form;
use super::problem::{Page, Problem};
use super::session::Session;
use super::view::icons::Icon;
use super::view::layout::Frame;
use super::view::{self, badges, repository, rows};
use super::{changes, live, log};
use axum::extract::Path;
use maud::{Markup, html};
use muster_common::job::{Job, JobState, summary};

const TABS: [(&str, &str); 9] = [
    ("transcript", "Thread"),
    ("log", "Log"),
    ("changes", "Changes"),
    ("approval", "Approval"),
    ("artifacts", "Artifacts"),
    ("services", "Services"),
    ("network", "Network"),
    ("receipt", "Receipt"),
    ("details", "Details"),
];

/// `id` may be a unique prefix.
pub(super) async fn fetch(session: &Session, id: &str) -> Result<Job, Problem> {
    Ok(session.hub.jobs.get(session, id).await?)
}

fn tabs(job: &Job) -> impl Iterator<Item = (&'static str, &'static str)> {
    TABS.into_iter().filter(|(tab, _)| match *tab {
        "transcript" => has_thread(job),
        "approval" => approval::held(job).is_some(),
        "changes" => job.spec.source.is_some(),
        "artifacts" => !job.spec.artifacts.is_empty() || job.files().next().is_some(),
        "services" => !job.spec.services.is_empty(),
        _ => true,
    })
}

/// A job that only merges has no agent, and is a turn of its task all the same.
fn has_thread(job: &Job) -> bool {
    rows::has_agent(job) || job.branch_of != job.id
}

fn first_tab(job: &Job) -> &'static str {
    if has_thread(job) { "transcript" } else { "log" }
}

pub(super) async fn show_first_tab(session: Session, Path(id): Path<String>, query: Form) -> Page {
    let job = fetch(&session, &id).await?;
    render(&session, &job, first_tab(&job), &query, "").await
}

pub(super) async fn show(session: Session, Path((id, tab)): Path<(String, String)>, query: Form) -> Page {
    render(&session, &fetch(&session, &id).await?, &tab, &query, "").await
}

/// `failed_action` is the one whose form is shown again, if `form` has a problem.
async fn render(session: &Session, job: &Job, tab: &str, form: &Form, failed_action: &str) -> Page {
    // Somebody else may have approved it since the link was shown.
    if tab != "approval" && tabs(job).all(|(known, _)| known != tab) {
        return Err(Problem::not_found());
    }
    let egress = network::fetch(session, job).await?;
    let thread = session.hub.jobs.thread(session, job).await?;
    let content = match tab {
        "transcript" => transcript::tab(session, job, &thread, form).await?,
        "log" => log::tab(session, job, form).await?,
        "changes" => changes::tab(session, job, &thread, form).await?,
        "approval" => approval::tab(session, job).await?,
        "network" => network::tab(session, job, egress.as_ref(), form),
        "artifacts" => artifacts::tab(job),
        "services" => artifacts::services_tab(session, job).await?,
        "receipt" => receipt::tab(session, job).await?,
        _ => details::tab(session, job).await?,
    };
    let denials = egress.as_ref().map(open_denials).unwrap_or_default();
    let notices = notices::all(session, job, tab, if tab == "network" { &[] } else { &denials }).await?;
    let may_change = !job.state.has_ended() || job.state == JobState::Lost || job.is_publishing();
    let stream = (may_change && form.problem.is_none() && !form.has("q"))
        .then(|| live::of_job(&job.id, tab == "transcript"));
    let frame = Frame::new(session, "/jobs", &rows::title(job)).live(stream).status(form.status());
    Ok(frame.around(html! {
        (heading(session, job, &thread, actions::buttons(session, job, form, failed_action)))
        div.notices { (form.general_problem()) (notices) }
        nav.tabs aria-label="This job" {
            @for (name, label) in tabs(job) {
                a href={ (rows::address(job)) "/" (name) } aria-current=[(name == tab).then_some("page")] {
                    (label)
                    @if name == "network" && !denials.is_empty() { span.tally title="Denied" { (denials.len()) } }
                }
            }
        }
        @if matches!(tab, "changes" | "approval") { div.stack { (content) } }
        @else { div.with-aside { div.stack { (content) } aside.stack { (aside::cards(job)) } } }
    }))
}

fn heading(session: &Session, job: &Job, thread: &[Job], actions: Markup) -> Markup {
    let id = job.spec.source.as_ref().map(|source| &source.repository);
    let is_in_team = job.team.as_ref().is_some_and(|team| session.role_in(team).is_some());
    let has_page = id.filter(|id| session.is_admin() || is_in_team || session.repositories.contains(id));
    let turn = thread.iter().position(|turn| turn.id == job.id).filter(|_| thread.len() > 1);
    html! {
        header.heading.of-job {
            div {
                p.crumbs { a href="/jobs" { "Jobs" } " / " span.id { (job.id) }
                    @if let Some(turn) = turn { ", turn " (turn + 1) " of " (thread.len()) }
                }
                h1.mono[!rows::has_agent(job)] { (badges::mark(job.state)) span { (rows::title(job)) } }
                div.meta {
                    span #state { (badges::job_state(job.state)) }
                    span #place { (badges::job_place(job)) }
                    @if let Some(name) = repository::name_of_job(job) {
                        span.repository { (Icon::Repository) @if let Some(id) = has_page { a href=(repository::address(id)) { (name) } } @else { (name) } }
                    }
                    // All turns of a task share one.
                    @if let Some(link) = thread.iter().rev().find_map(repository::pull_request) { (link) }
                    @if let Some(node) = &job.node { span { (Icon::Node) (rows::node_link(node)) } }
                    @if rows::has_agent(job) { span { (Icon::Spark) (summary::worker(job)) } }
                    span { (Icon::People) (job.submitter) ", " (view::when(job.submitted_at)) }
                    @if let Some(took) = rows::took(job) { span { (Icon::Clock) (took) } }
                }
            }
            div.actions { (actions) }
        }
    }
}
