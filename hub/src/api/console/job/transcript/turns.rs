//! The other turns of a task, told from their records so that no further log is read, and its whole change.

use super::entries::{prose, verdict};
use crate::api::console::changes::{self, Reading};
use crate::api::console::form::Form;
use crate::api::console::job::talk;
use crate::api::console::log::runs::outcome;
use crate::api::console::session::Session;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, badges, rows};
use crate::jobs::Extent;
use maud::{Markup, html};
use muster_common::base::text::count;
use muster_common::job::spec::StepKind;
use muster_common::job::{Job, JobState, summary};

/// On each side of the turn that is open.
const MAX_TURNS: usize = 20;
const MAX_RUNS: usize = 40;
const MAX_FILES: usize = 12;

fn address(job: &Job) -> String {
    format!("{}#turn-{}", rows::address(job), job.id)
}

pub(super) fn prompts(job: &Job) -> Markup {
    html! {
        @for (_, task) in job.spec.tasks() { li.said.prompt { (Icon::People) (prose(&task.prompt)) } }
        @for merge in job.spec.revision.iter().flat_map(|revision| &revision.merges) {
            li.said { (Icon::Branch) div { "The hub merged " (view::code(&merge.branch)) " at " code { (merge.commit.short()) } "." } }
        }
    }
}

/// What was asked, each round's steps, and how it ended.
pub(super) fn in_brief(job: &Job) -> Markup {
    let runs = job.progress.runs.iter().filter_map(|run| Some((run, job.spec.steps.get(run.step)?)));
    let runs: Vec<_> =
        runs.filter(|(run, step)| step.kind != StepKind::Setup || run.exit_code != Some(0)).collect();
    html! {
        ol.card.transcript {
            (prompts(job))
            (talk::messages(job))
            @for round in runs[runs.len().saturating_sub(MAX_RUNS)..].chunk_by(|one, other| one.0.round == other.0.round) {
                li.round {
                    span.muted { @match round[0].0.round { 0 => "First round", fix => { "Fix " (fix) } } }
                    @for (run, step) in round {
                        @let (state, words) = outcome(job, Some(run));
                        // A reviewer exits with 0 whatever it finds, and only its findings lead to another round.
                        @let is_rejected = step.kind == StepKind::Review && (run.round < job.round() || job.open_review().is_some());
                        @let state = if is_rejected && state == JobState::Succeeded { JobState::Failed } else { state };
                        span.ending title=(words) { (badges::mark(state)) (step.kind) " " code { (summary::step_name(step)) } }
                    }
                }
            }
            @if let Some(said) = &job.progress.summary { li.said { (Icon::Spark) (prose(said)) } }
            @if let Some(review) = job.review() { (verdict(review)) }
            @if let Some(reason) = &job.reason { li.said.warn { (Icon::Alert) div { (view::sentence(reason)) } } }
        }
    }
}

/// `own` stands in the place of `job`.
pub(super) fn around(job: &Job, thread: &[Job], own: Markup) -> Markup {
    let Some(place) = thread.iter().position(|turn| turn.id == job.id).filter(|_| thread.len() > 1) else {
        return own;
    };
    let shown = place.saturating_sub(MAX_TURNS)..thread.len().min(place + 1 + MAX_TURNS);
    html! {
        @if shown.start > 0 { a href=(address(&thread[shown.start - 1])) { (count(shown.start, "earlier turn")) } }
        @for (number, turn) in (shown.start + 1..).zip(&thread[shown.clone()]) {
            section.turn.stack id={ "turn-" (turn.id) } aria-current=[(turn.id == job.id).then_some("true")] {
                header.meta {
                    (badges::mark(turn.state))
                    h2 { "Turn " (number) }
                    span { (turn.submitter) ", " (view::when(turn.submitted_at)) }
                    @if let Some(cost) = summary::cost(turn) { span { (cost) } }
                    @if turn.work.commit.is_some() { a href={ (rows::address(turn)) "/changes?of=turn" } { "Its change" } }
                    @if turn.id != job.id { a href=(address(turn)) { "All that it did" } }
                }
                @if turn.id == job.id { (own) } @else { (in_brief(turn)) }
            }
        }
        @if let Some(next) = thread.get(shown.end) { a href=(address(next)) { (count(thread.len() - shown.end, "later turn")) } }
    }
}

/// The tab of the change says why, if that cannot be read.
pub(super) async fn whole_change(session: &Session, job: &Job, thread: &[Job], query: &Form) -> Markup {
    let Some(last) = thread.iter().rfind(|turn| turn.new_tip().is_some()) else { return html! {} };
    let path = format!("{}/changes", rows::address(last));
    let content = match changes::read(session, last, Extent::Task, query).await {
        Ok(Reading::Ready(review)) => html! {
            ul.rows {
                @for (index, file) in review.files.iter().enumerate().take(MAX_FILES) {
                    li { div.what { a.title.mono href={ (path) "?file=" (index) } { (view::text(&file.path)) } } (changes::counts(file.additions, file.deletions)) }
                }
                li { div.what { span { (changes::size(review.size)) } } a.button.small href=(path) { "Review it" } }
            }
        },
        Ok(Reading::UnderWay) => {
            let page = format!("{}/transcript", rows::address(job));
            html! { div.body { (changes::under_way(&query.link(&page, &["attempt", "from", "format", "run"], &[("wait", "1")]))) } }
        }
        _ => return html! {},
    };
    html! { section.card #whole-change { header { h2 { "The whole change" } } (content) } }
}
