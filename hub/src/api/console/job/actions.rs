//! What a person can do to a job, and the forms for it.

use super::{fetch, first_tab, render};
use crate::access::Action;
use crate::api::console::changes;
use crate::api::console::form::Form;
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::view::fields::{confirmed, hidden, popup};
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{badges, rows};
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::base::ids::{BranchName, random_id};
use muster_common::base::wire;
use muster_common::config::settings::values;
use muster_common::job::publish::PublicationState;
use muster_common::job::{Job, JobState};
use muster_common::network::Selector;
use muster_proto::v1::{self as proto};

pub(in crate::api) async fn act(
    session: Session,
    Path((id, action)): Path<(String, String)>,
    form: Form,
) -> Page {
    let job = fetch(&session, &id).await?;
    match perform(&session, &job, &action, &form).await {
        Ok(page) => Ok(Redirect::to(&page).into_response()),
        Err(problem) if !session.may(Action::ContinueJob, &job) => Err(problem),
        Err(problem) => {
            let tab = match action.as_str() {
                "allow" => "network",
                "comment" if job.spec.source.is_some() => "changes",
                _ => first_tab(&job),
            };
            render(&session, &job, tab, &form.failed(problem), &action).await
        }
    }
}

/// Returns the page to go to.
pub(in crate::api) async fn perform(
    session: &Session,
    job: &Job,
    action: &str,
    form: &Form,
) -> Result<String, Problem> {
    let (hub, id) = (&session.hub, job.id.to_string());
    let (request_key, queue) = (form.raw("key").to_owned(), form.has("queue"));
    let shown = match action {
        "cancel" => hub.jobs.cancel(session, &id).await?,
        "say" | "answer" => {
            let text = form.required("text", values::any_text)?.replace("\r\n", "\n");
            let request = proto::SayRequest { id, text, now: form.has("now"), request_key };
            let said = match action {
                "say" => hub.messages.say(session, request).await?,
                _ if form.raw("asked") == super::talk::question_mark(job) => {
                    hub.messages.answer(session, request).await?
                }
                _ => return Err(muster_common::Error::refused("that question is no longer open").into()),
            };
            return Ok(format!("/jobs/{}", said.job.unwrap_or_default().id));
        }
        "reject" => return Ok(hub.inbox.reject(session, &id).await.map(|_| rows::address(job))?),
        "remove" => {
            return Ok(hub.retention.remove_job(session, &id).await.map(|_| "/jobs".to_owned())?);
        }
        "retry" => {
            hub.submitter
                .retry(
                    session,
                    proto::RetryRequest { id, request_key, queue, afresh: form.has("afresh"), changes: None },
                )
                .await?
        }
        "continue" => {
            let (from_pr, update) = (form.has("from_pr"), form.has("update"));
            let prompt = if from_pr || update {
                form.raw("prompt").to_owned()
            } else {
                form.required("prompt", values::any_text)?
            };
            let max_cost = form.optional("max_cost", values::cost)?.map(|cost| cost.0);
            let request = proto::ContinueRequest {
                id,
                prompt,
                request_key,
                queue,
                from_pr,
                update,
                max_cost,
                ..Default::default()
            };
            hub.submitter.continue_job(session, request).await?
        }
        "comment" => {
            let key = if request_key.is_empty() { random_id() } else { request_key };
            let next = hub.submitter.follow_up(session, &job.id, changes::prompt(form)?, key).await?.id;
            // The script then forgets its drafts.
            return Ok(format!("/jobs/{next}?sent={}#turn-{next}", job.branch_of));
        }
        "publish" => {
            let base = form.optional("base", str::parse::<BranchName>)?.map(String::from);
            let request = proto::PublishRequest {
                id,
                mode: form.owned("mode"),
                base,
                allow_unpushed: form.has("allow_unpushed"),
            };
            hub.publisher.publish(session, request).await?
        }
        "approve" => hub.publisher.approve(session, &id, Some(form.raw("commit"))).await?,
        "allow" => {
            let allow = wire::strings([form.required("rule", str::parse::<Selector>)?]);
            hub.jobs
                .allow_egress(session, proto::AllowEgressRequest { id, allow, decline: Vec::new() })
                .await?;
            return Ok(format!("{}/network", rows::address(job)));
        }
        _ => return Err(Problem::not_found()),
    };
    Ok(format!("/jobs/{}", shown.id))
}

pub(super) fn buttons(session: &Session, job: &Job, typed: &Form, failed_action: &str) -> Markup {
    let (address, blank) = (rows::address(job), Form::default());
    let opener = |action: &str, icon: Icon, label: &str, content: &dyn Fn(&Form) -> Markup| {
        let form = if action == failed_action { typed } else { &blank };
        let is_open = form.problem.as_ref().is_some_and(|problem| problem.field.is_some());
        popup(html! { (icon) (label) }, &format!("{address}/{action}"), is_open, content(form))
    };
    let publication = job.publication.as_ref();
    let is_open_to_publish = publication
        .is_none_or(|known| matches!(known.state, PublicationState::Failed | PublicationState::Skipped));
    let has_pull_request = publication.is_some_and(|known| known.url.is_some());
    html! {
        @if job.spec.group.is_some() { a.button href={ "/compare?job=" (job.id) } { (Icon::Columns) "Compare variants" } }
        @if rows::has_agent(job) && session.may(Action::ContinueJob, job) {
            (opener("continue", Icon::Spark, "Continue", &|form| continue_form(job, form, has_pull_request)))
        }
        @if !job.state.has_ended() {
            @if session.may(Action::CancelJob, job) {
                (confirmed("Cancel job", &format!("{address}/cancel"), "This stops the job. What it has done so far is kept.", &[]))
            }
        } @else {
            @if session.may(Action::RetryJob, job) { (opener("retry", Icon::Retry, "Retry", &|form| retry_form(job, form))) }
            @if job.tip().is_some() && job.secret_found().is_none() && is_open_to_publish && session.may(Action::PublishJob, job) {
                (opener("publish", Icon::Branch, "Publish", &publish_form))
            }
            @if job.tip().is_some() && job.need().is_some() && session.may(Action::RejectJob, job) {
                (confirmed("Reject", &format!("{address}/reject"), crate::api::console::inbox::REJECTION, &[]))
            }
            @if session.may(Action::RemoveJob, job) {
                (confirmed("Remove", &format!("{address}/remove"), "This erases its prompt, log, result and conversation for good.", &[]))
            }
        }
    }
}

fn new_job_fields(job: &Job, form: &Form, verb: &str) -> Markup {
    html! {
        (hidden("key", &random_id()))
        (form.field("queue", "Wait even if no node could take it").switch())
        div.send { button.primary { (verb) } (badges::next_place(job)) }
    }
}

fn retry_form(job: &Job, form: &Form) -> Markup {
    html! {
        p { "This submits a new job like this one." }
        @if job.state == JobState::Lost && job.checkpoint.is_some() {
            (form.field("afresh", "Start afresh, not from its checkpoint").switch())
        }
        (new_job_fields(job, form, "Retry"))
    }
}

fn continue_form(job: &Job, form: &Form, has_pull_request: bool) -> Markup {
    html! {
        (form.field("prompt", "What next?").hint("A new job goes on with this conversation, on this branch.").lines(4))
        (form.field("max_cost", "Cost limit").example("as before").line())
        @if has_pull_request {
            (form.field("from_pr", "Hand over the pull request's comments and failed statuses").switch())
            (form.field("update", "Merge the target branch first").switch())
        }
        (new_job_fields(job, form, "Continue"))
    }
}

fn publish_form(form: &Form) -> Markup {
    html! {
        (form.field("mode", "Publish as").choice(&[("pr", "A pull request"), ("branch", "A branch")]))
        (form.field("base", "Target branch").example("the repository's default").line())
        (form.field("allow_unpushed", "Also publish what it started from, if the target lacks that").switch())
        div.send { button.primary { "Publish" } (badges::on_hub()) }
    }
}
