//! The rest about a job: what was asked for, its attempts, each run of a step, and its usage by model.

use crate::api::console::log::runs::outcome;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::{self, badges, card, chips, code, facts, number, rows, text, visible};
use bytesize::ByteSize;
use maud::{Markup, html};
use muster_common::fleet::node::cpus;
use muster_common::job::step::Place;
use muster_common::job::{Job, summary};
use std::time::Duration;

/// A job that is fixed and parked again and again has thousands.
const MAX_RUNS: usize = 200;

pub(super) async fn tab(session: &Session, job: &Job) -> Result<Markup, Problem> {
    Ok(html! {
        (card("Request", request(job)))
        @for step in job.spec.steps.iter() {
            @match &step.agent {
                Some(task) => (card(&format!("Prompt for {}", task.name), html! { pre.body.prose { (visible(&task.prompt)) } })),
                None if step.name().contains(['\n', '…']) => {
                    (card(&format!("The whole {} step", step.kind), html! { pre.body { (visible(&step.command.join(" "))) } }))
                }
                None => {}
            }
        }
        @if job.attempt > 0 { (card("Attempts", attempts(session, job).await?)) }
        @if !job.progress.runs.is_empty() { (card("Runs of the latest attempt", runs(job))) }
        @if job.usage.tokens().is_some() { (card("Tokens by model", usage(job))) }
    })
}

fn request(job: &Job) -> Markup {
    let (spec, source) = (&job.spec, job.spec.source.as_ref());
    let duration = |ms| text(humantime::format_duration(Duration::from_millis(ms)));
    let has_snapshot = source.is_some_and(|source| source.snapshot.is_some());
    facts([
        ("Isolation", Some(text(spec.isolation))),
        ("Posture", job.posture.map(code)),
        ("Exit code", job.exit_code.map(text)),
        ("Retry of", job.retry_of.as_ref().map(rows::job_link)),
        (if spec.continues { "Continues" } else { "After" }, spec.after.as_ref().map(rows::job_link)),
        (
            "Base",
            job.base().map(|base| html! { (code(base)) @if has_snapshot { ", with uncommitted changes" } }),
        ),
        ("Branch", source.map(|_| code(job.branch()))),
        ("Publish", spec.publish.as_ref().map(|publish| text(publish.mode))),
        ("Image", spec.image.as_ref().map(code)),
        ("Only on", spec.node.as_ref().map(rows::node_link)),
        ("Labels", chips(spec.labels.iter().map(|(key, value)| format!("{key}={value}")))),
        ("Variables", chips(spec.env.keys())),
        ("Allow", chips(&spec.allow)),
        ("Secrets", chips(&spec.secrets)),
        ("Caches", chips(&spec.caches)),
        ("Artifacts", chips(&spec.artifacts)),
        ("Tools", chips(&spec.tools)),
        (
            "Beside the tree",
            chips(
                source
                    .iter()
                    .flat_map(|source| &source.companions)
                    .map(|other| format!("{} at {}", other.name, other.commit.short())),
            ),
        ),
        ("CPUs", spec.millicpus.map(cpus).map(text)),
        ("Memory", spec.memory_bytes.map(ByteSize).map(text)),
        ("Timeout", spec.timeout_ms.map(duration)),
        ("Stall limit", spec.stall_ms.map(duration)),
        ("Fixes", spec.fix.map(text)),
        ("Cost limit", spec.max_cost.map(text)),
        ("Token limit", spec.max_tokens.map(number).map(text)),
        ("Retries", (spec.retries > 0).then(|| text(spec.retries))),
        ("Priority", (spec.priority != 0).then(|| text(spec.priority))),
        ("Submitted", Some(view::when(job.submitted_at))),
        ("Started", job.started_at.map(view::when)),
        ("Finished", job.finished_at.map(view::when)),
    ])
}

async fn attempts(session: &Session, job: &Job) -> Result<Markup, Problem> {
    let record = session.hub.jobs.record(session, job.id.as_str()).await?;
    Ok(html! {
        ul.rows {
            @for number in (1..=job.attempt).rev() {
                @let kept = record.checkpoints.earlier.iter().find(|earlier| earlier.job == job.id && earlier.attempt == number);
                @let given_up = record.given_up(number).map(|given_up| &given_up.node);
                @let node = if number == job.attempt { job.node.as_ref() } else { kept.map(|kept| &kept.node).or(given_up) };
                li {
                    div.what {
                        a.title href={ (rows::address(job)) "/log?attempt=" (number) } { "Attempt " (number) }
                        div.meta {
                            @if let Some(node) = node { span { "on " (rows::node_link(node)) } }
                            @if given_up.is_some() { span { "taken from its node before it reported" } }
                            @if kept.is_some() { span { "a later one went on from its checkpoint" } }
                        }
                    }
                    @if let Some(kept) = kept { (badges::place(Place::of(kept.posture))) }
                    @if number == job.attempt { (badges::job_place(job)) (badges::job_state(job.state)) }
                }
            }
        }
    })
}

fn runs(job: &Job) -> Markup {
    let runs = &job.progress.runs;
    html! {
        ul.rows {
            @for run in &runs[runs.len().saturating_sub(MAX_RUNS)..] {
                @let (step, (state, words)) = (job.spec.steps.get(run.step), outcome(job, Some(run)));
                li {
                    (badges::mark(state))
                    div.what {
                        code.title { (step.map(summary::step_name).unwrap_or_default()) }
                        div.meta {
                            @if let Some(step) = step { span { (step.kind) } }
                            span { (words) }
                            @if let Some(tests) = run.tests { span { (tests) } }
                            @if run.round > 0 { span { "fix " (run.round) } }
                            @if let Some(commit) = &run.checked_commit { span { "judged " code { (commit.short()) } } }
                        }
                    }
                    (badges::place(run.place))
                }
            }
        }
    }
}

fn usage(job: &Job) -> Markup {
    html! {
        div.scrolls {
            table.figures {
                thead { tr { th { "Model" } th { "Input" } th { "Cached" } th { "Cache writes" } th { "Output" } } }
                @for (model, tokens) in job.usage.models() {
                    tr {
                        td { (code(model)) }
                        @for count in [tokens.input, tokens.cached_input, tokens.cache_write, tokens.output] { td { (number(count)) } }
                    }
                }
            }
        }
        @if job.usage.is_partial() { p.body.hint { "More was used than was counted." } }
    }
}
