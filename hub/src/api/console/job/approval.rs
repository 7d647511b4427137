//! The page that stands before an approval: where the result goes, why it was held, and each commit that is pushed.

use crate::access::Action;
use crate::api::console::changes;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::fields::hidden;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, badges, card, facts, repository, rows, sentence};
use maud::{Markup, html};
use muster_common::job::Job;
use muster_common::job::publish::{Publication, PublicationState, PublishMode};

pub(super) fn held(job: &Job) -> Option<&Publication> {
    job.publication.as_deref().filter(|publication| publication.state == PublicationState::AwaitingApproval)
}

pub(super) async fn tab(session: &Session, job: &Job) -> Result<Markup, Problem> {
    let Some((publication, commit)) = held(job).zip(job.tip()) else {
        return Ok(
            html! { section.card { (view::empty(Icon::Check, "Nothing waits for approval", "", None)) } },
        );
    };
    let commits = changes::unpublished(session, job).await?;
    let outcome = match (publication.request.mode, repository::pull_request(job)) {
        (_, Some(link)) => html! { "The hub pushes to " (link) },
        (PublishMode::Pr, None) => html! { "The hub pushes a branch, and opens a pull request" },
        (PublishMode::Branch, None) => html! { "The hub pushes a branch" },
    };
    let list = |items: &[String], show: fn(&str) -> Markup| {
        (!items.is_empty()).then(|| html! { ul.plain { @for item in items { li { (show(item)) } } } })
    };
    Ok(html! {
        (card("What an approval covers", facts([
            ("Repository", repository::name_of_job(job).map(view::text)),
            ("Target", publication.request.base.as_ref().map(view::code)),
            ("Then", Some(html! { (outcome) ". The forge's CI runs it, with the secrets that it has there." })),
            ("Held because", list(&publication.holds, sentence)),
            ("Changed tests", view::chips(&publication.changed_tests)),
            ("Commits", list(&publication.commits, |line| view::code(line))),
        ])))
        (commits)
        @if session.may(Action::ApproveJob, job) {
            form.card.body.decision method="post" action={ (rows::address(job)) "/approve" } {
                // The commit that this page shows, so that no other is approved unseen.
                (hidden("commit", commit.as_str()))
                div.send {
                    button.primary { "Approve " (commit.short()) } a.button href=(rows::address(job)) { "Not now" } (badges::on_hub())
                    span.hint { "It covers these commits and no later one. A push cannot be taken back." }
                }
            }
        }
    })
}
