//! The first page: what needs a person, each with the forms that deal with it.

use super::form::{self, Form};
use super::problem::{Page, Problem};
use super::session::Session;
use super::view::fields::{confirmed, hidden, popup};
use super::view::icons::Icon;
use super::view::layout::{Frame, heading};
use super::view::{self, badges, repository, rows, sentence};
use super::{automation, job, jobs, live, nodes};
use crate::access::{Action, Resource};
use crate::inbox::{Entry, Subject};
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::base::ids::random_id;
use muster_common::job::need::Need;
use muster_common::job::{Job, JobState, summary};

pub(super) const REJECTION: &str = "Nothing more of this task is published, and its pull request is closed. Its result stays, and can still be pulled.";

fn look(need: Need) -> (&'static str, &'static str) {
    match need {
        Need::Question => ("warn", "question"),
        Need::Denied => ("warn", "denied host"),
        Need::Approval => ("warn", "approval"),
        Need::Secret => ("bad", "secret"),
        Need::Stuck => ("warn", "no node"),
        Need::Paused => ("warn", "paused"),
        Need::Node => ("bad", "node"),
        Need::Failure => ("bad", "failure"),
        Need::Warning => ("warn", "warning"),
        Need::PullRequest => ("info", "pull request"),
        Need::Result => ("info", "result"),
    }
}

pub(super) async fn show(session: Session, query: Form) -> Page {
    page(&session, &query).await
}

async fn page(session: &Session, form: &Form) -> Page {
    let visible = session.jobs()?;
    let ((entries, has_more), (queued, under_way)) =
        (session.hub.inbox.list(session, form.has("all")).await?, visible.unfinished_counts().await?);
    let is_new = entries.is_empty() && visible.first_submission().await?.is_none();
    let has_no_node = is_new && nodes::all(session).await?.iter().all(|node| node.state == "revoked");
    let waiting = format!("{}{}", view::number(entries.len()), if has_more { " and more" } else { "" });
    let glance =
        format!("{waiting} for you. {} running, {} queued.", view::number(under_way), view::number(queued));
    Ok(Frame::new(session, "/", "Inbox").live(live::of_fleet()).status(form.status()).around(html! {
        (heading("Inbox", &glance, jobs::new_job_button(session)))
        div.notices { @if let Some(problem) = &form.problem { (view::notice("bad", Icon::Alert, html! { p role="alert" { (sentence(&problem.message)) } })) } }
        section.card {
            @if has_no_node { (nodes::none_yet(session)) }
            @else if is_new {
                (view::empty(Icon::Spark, "Ready for its first job", "Run one from any git checkout. What needs you then comes here.",
                    Some("muster run -- sh -c 'echo hello > NOTE.md'")))
            } @else if entries.is_empty() { (view::empty(Icon::Check, "Nothing needs you", "", None)) }
            ul.rows.entries #inbox { @for entry in &entries { (row(session, entry, form)) } }
        }
    }))
}

fn address(entry: &Entry) -> String {
    match (&entry.subject, entry.need) {
        (Subject::Job(id), Need::Result | Need::Warning) if entry.jobs > 1 => {
            form::link("/compare", &[("job", id)])
        }
        (Subject::Job(id), Need::Result | Need::PullRequest) => format!("/jobs/{id}/changes"),
        (Subject::Job(id), Need::Approval) => format!("/jobs/{id}/approval"),
        (Subject::Job(id), _) => format!("/jobs/{id}"),
        (Subject::Trigger(name), _) => form::link("/jobs", &[("cause", name)]),
        (Subject::Campaign(name), _) => format!("/campaigns/{name}"),
        (Subject::Schedule(_), _) => "/schedules".to_owned(),
        (Subject::Node(name), _) => format!("/nodes/{name}"),
    }
}

fn row(session: &Session, entry: &Entry, typed: &Form) -> Markup {
    let (id, (tone, label)) = (entry.subject.to_string(), look(entry.need));
    let job = entry.job.as_ref().filter(|_| matches!(entry.subject, Subject::Job(_)));
    let draft = if typed.raw("entry") == id { typed } else { &Form::default() };
    html! {
        li id={ "entry-" (id) } data-kind=(entry.need) {
            div.what {
                div.meta {
                    (badges::pill(tone, label))
                    @if let Some(job) = job { (repository::labels(job)) span { (job.submitter) } }
                    @else if let Some(name) = &entry.repository_name { span.repository { (Icon::Repository) (view::text(name)) } }
                    @if let Some(since) = entry.since { (view::when(since)) }
                }
                a.title.mono[job.is_some_and(|job| !rows::has_agent(job))] href=(address(entry)) { (entry.title) }
                p.reason { (sentence(&entry.message)) }
            }
            div.send {
                @if let Some(job) = job { (job_actions(session, entry, job, draft)) }
                @if session.may(Action::DismissJob, Resource::Hub) {
                    @if entry.need == Need::Paused { (automation::resume_button("/", &[("entry", &id)])) }
                    (button(&id, "dismiss", "Dismiss", &[]))
                }
            }
        }
    }
}

fn button(entry: &str, action: &str, label: &str, fields: &[(&str, &str)]) -> Markup {
    html! {
        form method="post" action="/" id={ (action) "-" (entry) "-" (fields.iter().map(|(_, value)| *value).collect::<String>()) } {
            (hidden("entry", entry)) (hidden("do", action)) (hidden("key", &random_id()))
            @for (name, value) in fields { (hidden(name, value)) }
            button { (sentence(label)) }
        }
    }
}

fn job_actions(session: &Session, entry: &Entry, job: &Job, draft: &Form) -> Markup {
    let (id, may) = (job.id.as_str(), |action| session.may(action, job));
    let opener = |action: &str, label: &str, content: Markup| {
        let content =
            html! { (hidden("entry", id)) (hidden("do", action)) (hidden("key", &random_id())) (content) };
        html! { div id={ (action) "-" (id) "-" (job::question_mark(job)) } { (popup(html! { (label) "…" }, "/", draft.raw("do") == action, content)) } }
    };
    let text = |name: &str, label: &str| html! { label.field { (label) textarea name=(name) rows="3" required { (draft.raw(name)) } } };
    let (has_ended, has_result) =
        (job.state.has_ended(), job.tip().is_some() && job.secret_found().is_none());
    let is_publishable = has_result && job.state == JobState::Succeeded && entry.jobs == 1;
    html! {
        @match entry.need {
            Need::Question if may(Action::AnswerJob) => {
                @let asked = job::question_mark(job);
                @for choice in job.question().iter().flat_map(|question| &question.choices) {
                    (button(id, "answer", choice, &[("asked", &asked), ("text", choice)]))
                }
                (opener("answer", "Answer", html! { (hidden("asked", &asked)) (text("text", "Your answer")) button.primary { "Send" } }))
            }
            Need::Denied if may(Action::AllowEgress) => {
                @if let Some(rule) = entry.denial.as_ref().and_then(|denial| denial.rule.as_ref()) {
                    (button(id, "allow", &format!("Allow `{rule}`"), &[("rule", &rule.to_string())]))
                }
            }
            Need::Approval if may(Action::ApproveJob) => (opener("approve", "Approve", approval(job))),
            Need::Secret if may(Action::RemoveJob) => {
                (confirmed("Remove", "/", "This erases its prompt, log and result for good. Replace the secret too.", &[("entry", id), ("do", "remove")]))
            }
            Need::Stuck if may(Action::CancelJob) => (button(id, "cancel", "Cancel job", &[])),
            Need::Failure if is_publishable && may(Action::PublishJob) => (button(id, "publish", "Publish again", &[])),
            Need::Failure if may(Action::RetryJob) => (button(id, "retry", "Retry", &[])),
            Need::Result | Need::Warning if is_publishable && job.publication.is_none() && may(Action::PublishJob) => {
                (confirmed("Publish", "/", "The hub pushes a branch, and opens a pull request.", &[("entry", id), ("do", "publish")]))
            }
            _ => {}
        }
        @if has_ended && job.secret_found().is_none() && summary::has_run_an_agent(job) && may(Action::ContinueJob) {
            (opener("continue", "Continue", html! { (text("prompt", "What next?")) button.primary { "Send" } }))
        }
        @if has_ended && has_result && may(Action::RejectJob) { (confirmed("Reject", "/", REJECTION, &[("entry", id), ("do", "reject")])) }
    }
}

fn approval(job: &Job) -> Markup {
    let Some((publication, commit)) = job.publication.as_ref().zip(job.tip()) else { return html! {} };
    html! {
        p { "The hub pushes these commits for " (view::chips(&publication.request.base).unwrap_or_default()) ", and the forge's CI runs them:" }
        ul.plain { @for line in &publication.commits { li { (view::code(line)) } } }
        ul.plain { @for hold in &publication.holds { li.fault { (sentence(hold)) } } }
        a href={ (rows::address(job)) "/approval" } { "Read all that it changes" }
        (hidden("commit", commit.as_str()))
        button.primary { "Approve " (commit.short()) }
    }
}

async fn perform(session: &Session, form: &Form) -> Result<(), Problem> {
    let (hub, id) = (&session.hub, form.raw("entry"));
    match (form.raw("do"), Subject::from(id)) {
        ("dismiss", _) => drop(hub.inbox.dismiss(session, id).await?),
        (_, Subject::Trigger(name)) => {
            drop(hub.automations.change_trigger(session, &name, automation::change(form)?).await?)
        }
        (_, Subject::Campaign(name)) => {
            drop(hub.automations.change_campaign(session, &name, automation::change(form)?).await?)
        }
        (action, _) => drop(job::perform(session, &job::fetch(session, id).await?, action, form).await?),
    }
    Ok(())
}

pub(super) async fn act(session: Session, form: Form) -> Page {
    match perform(&session, &form).await {
        Ok(()) => Ok(Redirect::to("/").into_response()),
        Err(problem) => page(&session, &form.failed(problem)).await,
    }
}
