//! What a job has tried to reach, and letting it reach more.

use crate::access::Action;
use crate::api::console::form::Form;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::fields::hidden;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, badges, card, rows};
use crate::jobs::{Denial, denial, target};
use maud::{Markup, html};
use muster_common::job::Job;
use muster_proto::v1::{Contact, Egress};

/// `None` for an unconfined job.
pub(super) async fn fetch(session: &Session, job: &Job) -> Result<Option<Egress>, Problem> {
    if job.posture.is_some_and(|posture| !posture.is_confined()) {
        return Ok(None);
    }
    Ok(Some(session.hub.jobs.egress(session, job.id.as_str()).await?))
}

pub(super) fn allow_button(session: &Session, job: &Job, denial: &Denial) -> Markup {
    html! {
        @if let Some(rule) = denial.rule.as_ref().filter(|_| session.may(Action::AllowEgress, job) && !job.state.has_ended()) {
            form method="post" action={ (rows::address(job)) "/allow" } {
                (hidden("rule", &rule.to_string()))
                button.small aria-label={ "Allow " (rule) } { "Allow" }
            }
        }
    }
}

pub(super) fn tab(session: &Session, job: &Job, egress: Option<&Egress>, form: &Form) -> Markup {
    let Some(egress) = egress else {
        let why =
            "An unconfined job has its node's whole network. Muster neither limits nor sees its traffic.";
        return html! { section.card { (view::empty(Icon::Unlocked, "Not seen", why, None)) } };
    };
    let mut contacts: Vec<_> =
        egress.contacts.iter().map(|contact| (contact, denial(egress, contact))).collect();
    contacts.sort_by_key(|(_, denial)| denial.is_none());
    html! {
        @if job.spec.steps.iter().any(|step| step.on_host) {
            (view::notice("warn", Icon::Unlocked, html! { "Its host steps have the node's whole network, and their traffic is not listed here." }))
        }
        (card("Hosts", html! {
            @if contacts.is_empty() { (view::empty(Icon::Globe, "It has not tried to reach anything", "", None)) }
            ul.rows #contacts { @for (contact, denial) in &contacts { (contact_row(session, job, contact, denial.as_ref())) } }
        }))
        (card("Rules", html! {
            (view::facts([
                ("Every step", view::chips(&egress.rules).or(Some(html! { span.muted { "nothing" } }))),
                ("Agent steps", view::chips(&egress.agent_rules)),
                ("Setup steps", view::chips(&egress.setup_rules)),
                ("Note", (!egress.in_effect).then(|| html! { "Its node has not applied the latest rule yet." })),
            ]))
            @if session.may(Action::AllowEgress, job) && !job.state.has_ended() {
                form.body method="post" action={ (rows::address(job)) "/allow" } {
                    (form.field("rule", "Add a rule").example("api.example.com")
                        .hint("As for `--allow`. It holds until the job ends, and cannot be taken back.").line())
                    div.send { button { "Add the rule" } (badges::job_place(job)) }
                }
            }
        }))
    }
}

fn contact_row(session: &Session, job: &Job, contact: &Contact, denial: Option<&Denial>) -> Markup {
    let tone = match contact.verdict.as_str() {
        "allowed" => "good",
        "denied" if denial.is_some() => "bad",
        "denied" => "idle",
        _ => "warn",
    };
    html! {
        li {
            (badges::pill(tone, &contact.verdict))
            div.what {
                (view::code(target(contact)))
                div.meta {
                    span { (view::number(contact.count)) @if contact.count == 1 { " time" } @else { " times" } }
                    @if let Some(reason) = &contact.reason { (view::sentence(reason)) }
                    @if let Some(rule) = denial.and_then(|denial| denial.rule.as_ref()).filter(|_| job.state.has_ended()) {
                        span { "next time, allow " (view::code(rule)) }
                    }
                }
            }
            @match denial {
                Some(denial) => (allow_button(session, job, denial)),
                None if contact.verdict == "denied" => span.muted { "a rule names it now" },
                None => {}
            }
        }
    }
}
