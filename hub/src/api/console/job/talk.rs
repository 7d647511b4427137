//! The messages under a transcript, the box for the next one, an open question, and the reviewer's verdict.

use crate::access::Action;
use crate::api::console::form::Form;
use crate::api::console::session::Session;
use crate::api::console::view::fields::hidden;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::markdown::markdown;
use crate::api::console::view::{self, notice, rows, sentence};
use maud::{Markup, html};
use muster_common::base::ids::random_id;
use muster_common::job::Job;
use muster_common::job::message::Delivery;
use muster_common::job::review::Verdict;

/// As items of the transcript's list.
pub(super) fn messages(job: &Job) -> Markup {
    html! {
        @for (message, state) in job.messages_with_states() {
            li.said.prompt.message {
                (Icon::People)
                div {
                    @if let Some(question) = &message.answers { p.muted { (sentence(question)) } }
                    (markdown(&message.text))
                    p.muted {
                        (message.by) ", " (view::when(message.at)) ": "
                        @match message.follow_up.as_ref().filter(|_| state == Delivery::FollowUp) {
                            Some(id) => { "too late, so it became " a href={ "/jobs/" (id) } { "a follow-up" } }
                            None => (sentence(&message.outcome(state))),
                        }
                    }
                }
            }
        }
    }
}

pub(super) fn message_box(session: &Session, job: &Job, form: &Form) -> Markup {
    html! {
        @if !job.state.has_ended() && job.question().is_none() && session.may(Action::SayToJob, job) {
            form.card.body.stack #say method="post" action={ (rows::address(job)) "/say" } {
                (hidden("key", &random_id()))
                (form.field("text", "Message to the agent").hint("It reads this when its next tool has returned.").lines(2))
                div.send { button.primary { "Send" } button name="now" value="true" { "Interrupt and send" } }
            }
        }
    }
}

pub(super) fn question(session: &Session, job: &Job) -> Markup {
    let Some(question) = job.question() else { return html! {} };
    // It names the question, so that a page which is out of date answers no later one.
    let form = |content: Markup| {
        html! {
            form.stack method="post" action={ (rows::address(job)) "/answer" } { (hidden("key", &random_id())) (hidden("asked", &question_mark(job))) (content) }
        }
    };
    notice(
        "warn",
        Icon::Spark,
        html! {
            strong { "The agent asks: " }
            div.prose #question { (sentence(&question.sentence())) }
            @if session.may(Action::AnswerJob, job) {
                @if !question.choices.is_empty() {
                    (form(html! { div.send { @for choice in &question.choices { button name="text" value=(choice) { (sentence(choice)) } } } }))
                }
                (form(html! { (Form::default().field("text", "Your answer").lines(2)) div.send { button.primary { "Answer" } } }))
            }
        },
    )
}

pub(in crate::api) fn question_mark(job: &Job) -> String {
    format!("{}-{}", job.attempt, job.progress.parks)
}

pub(super) fn review(job: &Job) -> Markup {
    let Some(review) = job.review() else { return html! {} };
    let tone = if review.verdict == Verdict::Pass { "good" } else { "warn" };
    notice(
        tone,
        Icon::Spark,
        html! {
            strong #review { "Review by " (sentence(&review.agent)) ": " (review.outcome()) ". " }
            (sentence(&review.summary))
            @if !review.findings.is_empty() { ul { @for finding in &review.findings { li { (sentence(&finding.to_string())) } } } }
        },
    )
}
