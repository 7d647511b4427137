//! The cards beside a job's tabs: its steps, checks, result, usage and terminal.

use crate::api::console::log::runs::outcome;
use crate::api::console::view::{self, badges, card, facts, rows};
use maud::{Markup, html};
use muster_common::job::progress::Run;
use muster_common::job::spec::{Step, StepKind};
use muster_common::job::step::Place;
use muster_common::job::{Job, JobState, summary};

pub(super) fn cards(job: &Job) -> Markup {
    let others = job.spec.steps.iter().enumerate().filter(|(_, step)| step.kind != StepKind::Check);
    html! {
        (card("Steps", html! {
            ol.steps {
                @for (index, step) in others { (step_row(job, step, job.progress.runs.iter().rfind(|run| run.step == index))) }
            }
        }))
        @if let Some(verdict) = summary::checks(job) {
            section.card {
                header { h2 { "Checks" } span.muted { (verdict) } }
                ol.steps { @for check in job.checks() { (step_row(job, check.step, check.run)) } }
            }
        }
        @if job.latest_commit().is_some() || job.new_tip().is_some() { (result(job)) }
        @if let Some(tokens) = summary::tokens_in_and_out(job) {
            (card("Usage", facts([("Tokens", Some(view::text(tokens))), ("Cost", summary::cost(job).map(view::text))])))
        }
        @if matches!(job.state, JobState::Running | JobState::Paused) { (terminal(job)) }
    }
}

fn step_row(job: &Job, step: &Step, run: Option<&Run>) -> Markup {
    let (state, words) = outcome(job, run);
    html! {
        li data-kind=(step.kind) {
            (badges::mark(state))
            div {
                code { (summary::step_name(step)) }
                div.meta {
                    (run.map_or_else(|| badges::step_place(job, step), |run| badges::place(run.place)))
                    span { @if step.kind == StepKind::Setup { "setup, " } (words) }
                }
            }
        }
    }
}

fn result(job: &Job) -> Markup {
    let commit = job.new_tip().or(job.latest_commit());
    card(
        if job.new_tip().is_some() { "Result" } else { "Checkpoint" },
        html! {
            (facts([
                ("Commit", commit.map(|commit| html! { a href={ (rows::address(job)) "/changes" } { code { (commit.short()) } } })),
                ("Base", job.base().map(|base| view::code(base.short()))),
                ("Also", view::chips(job.side_branches().map(|(branch, _)| branch))),
            ]))
            div.body { (view::command(&format!("muster pull {}", job.id))) }
        },
    )
}

fn terminal(job: &Job) -> Markup {
    let apart_from = match job.posture.map(Place::of) {
        Some(Place::Container) => ", not in the job's container",
        Some(Place::HostSandbox) => ", not in the job's sandbox",
        _ => "",
    };
    html! {
        section.card #terminal {
            header { h2 { "Terminal" } (badges::place(Place::Unconfined)) }
            div.body {
                (view::command(&format!("muster shell {}", job.id)))
                p.hint { "The shell opens in the job's tree on the node's host" (apart_from) ". The receipt records it." }
            }
        }
    }
}
