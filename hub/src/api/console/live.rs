//! Server-sent events: `changed` has a page fetch itself again, and `log` brings a log's new lines.

use super::form::Form;
use super::log::terminal::Pen;
use super::log::window::{Anchor, SPAN, Window};
use super::problem::Page;
use super::session::Session;
use axum::body::Body;
use axum::http::{HeaderName, header};
use axum::response::IntoResponse;
use muster_common::base::ids::{AttemptId, JobId};
use muster_proto::v1::{JobRequest, jobs_server::Jobs};
use serde_json::json;
use std::time::Duration;
use tokio::time::sleep;
use tokio_stream::Stream;
use tonic::Status;

const CHANGED: &str = "event: changed\ndata:\n\n";
/// Keeps proxies from closing the stream, and finds a browser that has gone.
const HEARTBEAT: (&str, Duration) = (":\n\n", Duration::from_secs(15));
/// What comes sooner is gathered, so that a busy job or fleet costs each browser little.
const JOB_PACE: Duration = Duration::from_millis(100);
const FLEET_PACE: Duration = Duration::from_millis(500);

pub(super) fn of_fleet() -> Option<String> {
    Some("/live".to_owned())
}

/// With `on_output`, the page changes whenever the log grows.
pub(super) fn of_job(id: &JobId, on_output: bool) -> String {
    format!("/live?job={id}{}", if on_output { "&output=1" } else { "" })
}

pub(super) async fn stream(session: Session, query: Form) -> Page {
    let body = match query.text("job") {
        Some(id) => {
            let id = super::job::fetch(&session, id).await?.id;
            Body::from_stream(job_events(session, id, query))
        }
        None => Body::from_stream(fleet_events(session)),
    };
    let headers =
        [(header::CONTENT_TYPE, "text/event-stream"), (HeaderName::from_static("x-accel-buffering"), "no")];
    Ok((headers, body).into_response())
}

/// Each stream opens with `changed`, since something may have between the page and its stream. It closes with one
/// when the session ends, and the page then finds that out.
fn fleet_events(session: Session) -> impl Stream<Item = Result<&'static str, Status>> {
    async_stream::stream! {
        let (mut events, mut revocations) = (session.hub.store.watch_events(), session.hub.revocations.subscribe());
        while session.still_counts().await {
            yield Ok(CHANGED);
            sleep(FLEET_PACE).await;
            tokio::select! {
                _ = events.changed() => {}
                _ = revocations.changed() => {}
                // A denied host or a held publication makes no event.
                () = sleep(HEARTBEAT.1) => {}
            }
        }
        yield Ok(CHANGED);
    }
}

struct Follower {
    attempt: AttemptId,
    next: u64,
    pen: Pen,
    /// The log's length when it was last read to its end.
    seen: Option<u64>,
}

impl Follower {
    async fn news(&mut self, session: &Session) -> Result<Option<String>, Status> {
        let length = session.hub.store.log_length(&self.attempt).await?;
        if self.seen == Some(length) {
            return Ok(None);
        }
        // Nobody reads that fast, so a browser that is far behind skips to the end.
        let skips = length.saturating_sub(self.next) > 2 * SPAN;
        let anchor = if skips { Anchor::To(length) } else { Anchor::From(self.next) };
        let window = Window::read(&session.hub, &self.attempt, anchor, self.pen).await?;
        (self.next, self.pen, self.seen) =
            (window.place.end, window.pen, window.is_last.then_some(window.length));
        let news = json!({"lines": window.lines.0, "unfinished": window.unfinished.0, "next": self.next, "skips": skips});
        Ok(Some(format!("event: log\ndata: {news}\n\n")))
    }
}

fn job_events(session: Session, id: JobId, query: Form) -> impl Stream<Item = Result<String, Status>> {
    async_stream::try_stream! {
        let hub = &session.hub;
        let (mut watcher, mut revocations) = (hub.fleet.watchers.watch(&id), hub.revocations.subscribe());
        let mut follower = query.number("attempt").zip(query.number("from")).map(|(number, next)| {
            Follower { attempt: AttemptId { job: id.clone(), number }, next, pen: Pen::default(), seen: None }
        });
        let mut shown = None;
        while session.still_counts().await {
            let request = || session.ask(JobRequest { id: id.to_string() });
            let job = Jobs::get(hub, request()).await?.into_inner();
            let egress = Jobs::get_egress(hub, request()).await.ok().map(tonic::Response::into_inner);
            let output = match query.has("output") {
                true => hub.store.log_length(&AttemptId { job: id.clone(), number: job.attempt }).await?,
                false => 0,
            };
            if let Some(follower) = &mut follower {
                let news = follower.news(&session).await?;
                if let Some(news) = news {
                    yield news;
                }
            }
            let state = Some((job, egress, output));
            if state != shown {
                shown = state;
                yield CHANGED.to_owned();
            }
            sleep(JOB_PACE).await;
            if follower.as_ref().is_some_and(|follower| follower.seen.is_none()) {
                continue;
            }
            let is_quiet = tokio::select! {
                () = watcher.changed() => false,
                _ = revocations.changed() => false,
                () = sleep(HEARTBEAT.1) => true,
            };
            if is_quiet {
                yield HEARTBEAT.0.to_owned();
            }
        }
        yield CHANGED.to_owned();
    }
}
