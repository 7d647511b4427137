//! A repository's triggers.

use super::{change, pause_or_resume, run_details, spent, state};
use crate::api::console::form::Form;
use crate::api::console::problem::Page;
use crate::api::console::session::Session;
use crate::api::console::view::fields::confirmed;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, repository};
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect};
use maud::{Markup, html};
use muster_common::fleet::role::Role;
use muster_proto::v1::Trigger;

pub(in crate::api) fn list(session: &Session, triggers: &[Trigger]) -> Markup {
    let example = "muster trigger add fixer --on label:agent --file job.toml";
    html! {
        @if triggers.is_empty() { (view::empty(Icon::Spark, "It has no trigger", "A trigger starts a job for a label, a mention or a red branch.", Some(example))) }
        ul.rows.entries #triggers {
            @for one in triggers {
                @let address = format!("/triggers/{}", one.name);
                li id={ "trigger-" (one.name) } {
                    div.what {
                        div.named { strong { (one.name) } (state(&one.state)) }
                        div.meta { span { "on " (view::code(&one.on)) } span { (one.owner) } span { (spent(one.spent, one.caps)) " in 24 hours" } }
                        @for problem in one.reason.iter().chain(&one.last_error) { p.fault { (view::sentence(problem)) } }
                        @for run in one.runs.iter().take(3) { div.meta { (state(&run.state)) (run_details(run)) } }
                    }
                    @if session.is(Role::Submitter) {
                        div.send {
                            (pause_or_resume(&address, &one.state))
                            (confirmed("Remove", &address, "Its jobs go on, and get no follow-up.", &[("do", "remove")]))
                        }
                    }
                }
            }
        }
    }
}

pub(in crate::api) async fn act(session: Session, Path(name): Path<String>, form: Form) -> Page {
    let trigger = session.hub.automations.change_trigger(&session, &name, change(&form)?).await?;
    Ok(Redirect::to(&repository::address(trigger.repository)).into_response())
}
