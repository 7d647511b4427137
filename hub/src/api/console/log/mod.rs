//! A job's log: a page of it, a search of it, or all of it as a file.

pub(super) mod pieces;
pub(super) mod runs;
mod search;
pub(super) mod terminal;
pub(super) mod window;

use super::form::Form;
use super::problem::{Page, Problem};
use super::session::Session;
use super::view::icons::Icon;
use super::view::{self, fields, rows};
use crate::jobs::AttemptLog;
use axum::body::Body;
use axum::extract::Path;
use axum::http::header;
use axum::response::IntoResponse;
use bytesize::ByteSize;
use maud::{Markup, html};
use muster_common::base::ids::AttemptId;
use muster_common::base::text::shorten;
use muster_common::job::Job;
use muster_common::job::log::LogStream;
use muster_proto::v1::{LogChunk, ReadLogRequest};
use tokio_stream::StreamExt;
use window::{Anchor, Window};

const MAX_SEARCH: usize = 200;

/// The one that the query names, or else the latest.
pub(super) fn chosen_attempt(job: &Job, query: &Form) -> AttemptId {
    let latest = job.attempt.max(1);
    AttemptId { job: job.id.clone(), number: query.number("attempt").unwrap_or(latest).clamp(1, latest) }
}

pub(super) fn attempt_links(job: &Job, shown: u32, tab: &str) -> Markup {
    html! {
        @if job.attempt > 1 {
            nav.segments aria-label="Attempts" {
                @for number in 1..=job.attempt {
                    a href={ (rows::address(job)) "/" (tab) "?attempt=" (number) }
                        aria-current=[(number == shown).then_some("page")] { "Attempt " (number) }
                }
            }
        }
    }
}

pub(super) fn chosen_log(session: &Session, job: &Job, query: &Form) -> Result<AttemptLog, Problem> {
    Ok(session.hub.jobs.log(session, job, chosen_attempt(job, query).number)?)
}

pub(super) async fn tab(session: &Session, job: &Job, query: &Form) -> Result<Markup, Problem> {
    let shown = chosen_log(session, job, query)?;
    if let Err(freed) = shown.check_kept().await {
        return Ok(view::empty(Icon::Scroll, "The log is gone", &freed.to_string(), None));
    }
    let path = format!("{}/log", rows::address(job));
    let content = match query.text("q").filter(|wanted| !wanted.contains('\n')) {
        Some(wanted) => matches(&shown, &path, wanted, query).await?,
        None => page(job, &shown, &path, query).await?,
    };
    Ok(html! {
        (attempt_links(job, shown.attempt.number, "log"))
        section.terminal {
            form.toolbar action=(path) role="search" {
                @if query.has("attempt") { (fields::hidden("attempt", query.raw("attempt"))) }
                (fields::search("q", "Search the log", query))
                @if rows::has_agent(job) && !query.has("q") { label.switch { input #raw type="checkbox"; "Raw events" } }
                @if !query.has("q") { span.hint { "Times in UTC" } }
                a.button href={ (path) ".txt" } download { (Icon::Download) "Download" }
            }
            (content)
        }
    })
}

async fn page(job: &Job, shown: &AttemptLog, path: &str, query: &Form) -> Result<Markup, Problem> {
    let anchor = match (query.number("at"), query.number("from")) {
        (Some(at), _) => Anchor::above(shown, at).await?,
        (None, Some(from)) => Anchor::From(from),
        (None, None) => Anchor::To(query.number("to").unwrap_or(u64::MAX)),
    };
    let window = Window::read(job, shown, anchor, Default::default()).await?;
    let is_growing = !job.state.has_ended() && shown.attempt.number >= job.attempt;
    let link = |side: &str, at: &str| query.link(path, &["attempt"], &[(side, at)]);
    Ok(html! {
        // While it follows the log, the script owns this element.
        div #log .lines tabindex="0" role="region" aria-label="Log" data-highlight=[query.text("find")]
            data-keep=[(is_growing && window.is_last).then_some(shown.attempt.number)] data-next=(window.place.end)
            data-events[rows::has_agent(job)] data-at-end[matches!(anchor, Anchor::To(_))] {
            nav.beyond hidden[window.place.start == 0] {
                a href=(link("from", "0")) { "Go to the start" }
                a href=(link("to", &window.place.start.to_string())) rel="prev" { "Earlier lines" }
            }
            div.settled { (window.lines) }
            div.unfinished { (window.unfinished) }
            @if window.length == 0 {
                p.nothing { @if is_growing { "Nothing has been printed yet." } @else { "Nothing was printed." } }
            }
            @if !window.is_last {
                nav.beyond {
                    a href=(link("from", &window.place.end.to_string())) rel="next" { "Later lines" }
                    a href=(link("to", "")) { "Go to the end" }
                    span { (ByteSize(window.length - window.place.end)) " more" }
                }
            }
        }
    })
}

async fn matches(shown: &AttemptLog, path: &str, wanted: &str, query: &Form) -> Result<Markup, Problem> {
    let wanted: String = wanted.chars().take(MAX_SEARCH).collect();
    let found = search::search(shown, &wanted, query.number("from").unwrap_or(0)).await?;
    Ok(html! {
        div #matches .lines data-highlight=(wanted) {
            div.settled {
                @for (at, line) in &found.lines {
                    a href=(query.link(path, &["attempt"], &[("from", &at.to_string()), ("find", &wanted)])) data-row { (line) }
                }
            }
            nav.beyond {
                @if let Some(next) = found.next {
                    a href=(query.link(path, &["attempt", "q"], &[("from", &next.to_string())])) rel="next" { "Search further" }
                } @else {
                    span { "The search for “" (shorten(&wanted, 40)) "” has reached the end of the log." }
                }
                a href=(query.link(path, &["attempt"], &[])) { "Back to the log" }
            }
        }
    })
}

/// Both streams of every attempt, byte for byte.
pub(super) async fn download(session: Session, Path(id): Path<String>) -> Page {
    let id = super::job::fetch(&session, &id).await?.id;
    let request = ReadLogRequest { id: id.to_string(), ..Default::default() };
    let output = |chunk: LogChunk| {
        let frames = chunk
            .frames
            .iter()
            .filter(|frame| matches!(frame.stream(), LogStream::Stdout | LogStream::Stderr));
        frames.map(|frame| &frame.data[..]).collect::<Vec<_>>().concat()
    };
    let chunks = session.hub.jobs.read_log(&session, request).await?;
    Ok(attachment(&format!("{id}.log"), Body::from_stream(chunks.map(move |chunk| chunk.map(output)))))
}

/// A file that no browser shows as a page.
pub(super) fn attachment(name: &str, body: Body) -> axum::response::Response {
    let disposition = format!("attachment; filename=\"{name}\"");
    (
        [
            (header::CONTENT_TYPE, "text/plain; charset=utf-8"),
            (header::CONTENT_DISPOSITION, disposition.as_str()),
        ],
        body,
    )
        .into_response()
}
