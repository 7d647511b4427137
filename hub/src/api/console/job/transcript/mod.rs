//! A task as one thread: this job's transcript in full, among the other turns on its branch.

mod entries;
mod turns;

use crate::api::console::form::Form;
use crate::api::console::log::runs::Runs;
use crate::api::console::log::{self, pieces};
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, badges, rows};
use crate::jobs::AttemptLog;
use entries::{Transcript, prose};
use maud::{Markup, html};
use muster_common::job::log::LogStream;
use muster_common::job::{Job, summary};

const STEP: u64 = 1 << 20;
/// A page ends at the first line break after either of these.
const MAX_BYTES: u64 = 4 << 20;
const MAX_ENTRIES: usize = 400;

pub(super) async fn tab(
    session: &Session,
    job: &Job,
    thread: &[Job],
    query: &Form,
) -> Result<Markup, Problem> {
    let own = own_turn(session, job, query).await?;
    Ok(html! {
        (turns::around(job, thread, own))
        (turns::whole_change(session, job, thread, query).await)
    })
}

async fn own_turn(session: &Session, job: &Job, query: &Form) -> Result<Markup, Problem> {
    let shown = log::chosen_log(session, job, query)?;
    if let Err(freed) = shown.check_kept().await {
        return Ok(html! {
            (turns::in_brief(job))
            (view::empty(Icon::Scroll, "The transcript is gone", &freed.to_string(), None))
        });
    }
    let (from, attempt) = (query.number::<u64>("from").unwrap_or(0), shown.attempt.number);
    let runs = Runs::new(job, attempt, if from == 0 { Some(0) } else { query.number("run") });
    let (length, mut transcript) =
        (shown.length().await?, Transcript::new(job, attempt, runs, from, query.number("format")));
    let (mut at, mut next) = (from, None);
    'page: while at < length {
        let end = (at + STEP).min(length);
        for piece in pieces::read(&shown, at..end).await? {
            let is_agents = piece.stream == LogStream::Stdout && transcript.format.is_some();
            let mut position = piece.place.start;
            for part in piece.data.split_inclusive(|byte| is_agents && *byte == b'\n') {
                let (read, is_full) = (position - from, transcript.entries.len() >= MAX_ENTRIES);
                if ((is_full || read > MAX_BYTES) && !transcript.is_mid_line) || read > 2 * MAX_BYTES {
                    next = Some(position);
                    break 'page;
                }
                transcript.read(position, piece.stream, part);
                position += part.len() as u64;
            }
        }
        at = end;
    }
    let format = transcript.format.map(|format| format.to_string()).unwrap_or_default();
    let run = transcript.runs.next.map(|run| run.to_string()).unwrap_or_default();
    if !transcript.is_mid_line || job.state.has_ended() {
        transcript.end_step();
    }
    let failures = match next {
        Some(next) if job.state.has_ended() => {
            failures_after(job, &shown, next.max(length.saturating_sub(STEP))..length).await?
        }
        _ => Vec::new(),
    };
    let path = format!("{}/transcript", rows::address(job));
    let later = next.map(|at| {
        query.link(&path, &["attempt"], &[("from", &at.to_string()), ("format", &format), ("run", &run)])
    });
    Ok(html! {
        (log::attempt_links(job, attempt, "transcript"))
        ol.card.transcript {
            @if from == 0 { (turns::prompts(job)) }
            @for entry in &transcript.entries { (entry) }
            @if next.is_none() { (super::talk::messages(job)) }
            @if next.is_none() && !job.state.has_ended() { li.pending { (badges::mark(job.state)) "It " (summary::status(job)) } }
        }
        (super::talk::message_box(session, job, query))
        @if let Some(said) = job.progress.summary.as_ref().filter(|_| next.is_some()) {
            (view::card("The agent's last words", html! { div.body { (prose(said)) } }))
        }
        @if !failures.is_empty() { ol.card.transcript #failures { @for failure in failures { (failure) } } }
        (view::pager([("Start", (from > 0).then(|| query.link(&path, &["attempt"], &[]))), ("Later", later)], ""))
    })
}

/// Why a job failed is at the end of its transcript, and nobody should have to turn pages to learn it.
async fn failures_after(
    job: &Job,
    log: &AttemptLog,
    end: std::ops::Range<u64>,
) -> Result<Vec<Markup>, Problem> {
    let (attempt, pieces) = (log.attempt.number, pieces::read(log, end.clone()).await?);
    let headings = pieces.iter().filter(|piece| piece.stream == LogStream::Step).count();
    let runs = Runs::new(job, attempt, job.progress.runs.len().checked_sub(headings));
    let mut transcript = Transcript::new(job, attempt, runs, end.start, None);
    pieces.iter().for_each(|piece| transcript.read(piece.place.start, piece.stream, &piece.data));
    transcript.end_step();
    Ok(transcript.failures)
}
