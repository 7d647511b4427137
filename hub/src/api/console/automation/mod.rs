//! Triggers and campaigns.

pub(super) mod campaigns;
pub(super) mod triggers;

use super::form::Form;
use super::problem::Problem;
use super::view::fields::{hidden, popup};
use super::view::{self, badges, rows};
use crate::automation::Change;
use maud::{Markup, html};
use muster_common::agent::usage::Money;
use muster_common::config::settings::values;
use muster_proto::v1::{AutomationRun, Caps};

pub(super) fn change(form: &Form) -> Result<Change, Problem> {
    Ok(match form.raw("do") {
        "pause" => Change::Pause,
        "resume" => Change::Resume(form.optional("budget", values::cost)?.map(|budget| budget.0)),
        "cancel" => Change::Cancel,
        "remove" => Change::Remove,
        _ => return Err(Problem::not_found()),
    })
}

/// Of an automation, or of one of its runs.
fn state(word: &str) -> Markup {
    let tone = match word {
        "active" | "running" | "open" => "info",
        "merged" | "done" => "good",
        "paused" | "asking" | "held" => "warn",
        "failed" | "stopped" => "bad",
        _ => "idle",
    };
    badges::pill(tone, word)
}

fn spent(spent: u64, caps: Option<Caps>) -> String {
    format!("{} of {}", Money(spent), Money(caps.unwrap_or_default().budget()))
}

/// `fields` say what is resumed.
pub(super) fn resume_button(action: &str, fields: &[(&str, &str)]) -> Markup {
    let content = html! {
        @for (name, value) in fields { (hidden(name, value)) }
        (hidden("do", "resume"))
        label.field { "New budget, in dollars" input name="budget" placeholder="as before" inputmode="decimal"; }
        button.primary { "Resume" }
    };
    popup(html! { "Resume…" }, action, false, content)
}

fn pause_or_resume(action: &str, state: &str) -> Markup {
    html! {
        @if state == "active" { form method="post" action=(action) { (hidden("do", "pause")) button { "Pause" } } }
        @else if state == "paused" { (resume_button(action, &[])) }
    }
}

fn run_details(run: &AutomationRun) -> Markup {
    html! {
        @if let Some(job) = &run.job { (rows::job_link(job)) }
        @if let Some(link) = run.url.as_deref().and_then(view::repository::pull_request_at) { (link) }
        @if let Some(reason) = &run.reason { (view::sentence(reason)) }
    }
}
