//! Server-sent events: `changed` has a page fetch itself again, and `log` brings a log's new lines.

use super::form::Form;
use super::log::terminal::Pen;
use super::log::window::{Anchor, SPAN, Window};
use super::problem::Page;
use super::session::Session;
use crate::jobs::AttemptLog;
use axum::response::IntoResponse;
use axum::response::sse::{Event, KeepAlive, Sse};
use muster_common::Result;
use muster_common::base::ids::JobId;
use muster_common::job::Job;
use serde_json::json;
use std::time::Duration;
use tokio::time::sleep;
use tokio_stream::Stream;

/// Keeps proxies from closing the stream, and finds a browser that has gone.
const HEARTBEAT: Duration = Duration::from_secs(15);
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
    let events: crate::access::Items<Event> = match query.text("job") {
        Some(id) => {
            let job = super::job::fetch(&session, id).await?;
            Box::pin(job_events(session, job, query))
        }
        None => Box::pin(fleet_events(session)),
    };
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::new().interval(HEARTBEAT)))
        .into_response())
}

/// A browser drops an event that has no data.
fn changed() -> Event {
    Event::default().event("changed").data("{}")
}

/// Each stream opens with `changed`, since something may have between the page and its stream. It closes with one
/// when the session ends, and the page then finds that out.
fn fleet_events(mut session: Session) -> impl Stream<Item = Result<Event>> {
    async_stream::stream! {
        let mut events = session.hub.events.watch();
        while session.refresh().await {
            yield Ok(changed());
            sleep(FLEET_PACE).await;
            tokio::select! {
                _ = events.changed() => {}
                () = session.rights_changed() => {}
                // A denied host or a publication that awaits approval makes no event.
                () = sleep(HEARTBEAT) => {}
            }
        }
        yield Ok(changed());
    }
}

struct Follower {
    log: AttemptLog,
    next: u64,
    pen: Pen,
    /// The log's length when it was last read to its end.
    seen: Option<u64>,
}

impl Follower {
    async fn news(&mut self, job: &Job) -> Result<Option<Event>> {
        let length = self.log.length().await?;
        if self.seen == Some(length) {
            return Ok(None);
        }
        // Nobody reads that fast, so a browser that is far behind skips to the end.
        let skips = length.saturating_sub(self.next) > 2 * SPAN;
        let anchor = if skips { Anchor::To(length) } else { Anchor::From(self.next) };
        let window = Window::read(job, &self.log, anchor, self.pen).await?;
        self.next = window.place.end;
        self.pen = window.pen;
        self.seen = window.is_last.then_some(window.length);
        let news = json!({"lines": window.lines.0, "unfinished": window.unfinished.0, "next": self.next, "skips": skips});
        Ok(Some(Event::default().event("log").data(news.to_string())))
    }
}

fn job_events(mut session: Session, first: Job, query: Form) -> impl Stream<Item = Result<Event>> {
    async_stream::try_stream! {
        let jobs = session.hub.jobs.clone();
        let (mut watcher, mut follower, mut shown) = (jobs.watcher(&session, &first)?, None, None);
        if let Some((number, next)) = query.number("attempt").zip(query.number("from")) {
            follower = Some(Follower { log: jobs.log(&session, &first, number)?, next, pen: Pen::default(), seen: None });
        }
        while session.refresh().await {
            let job = jobs.get(&session, first.id.as_str()).await?;
            let egress = jobs.egress(&session, job.id.as_str()).await.ok();
            let output = if query.has("output") { jobs.log(&session, &job, job.attempt)?.length().await? } else { 0 };
            if let Some(follower) = &mut follower {
                let news = follower.news(&job).await?;
                if let Some(news) = news {
                    yield news;
                }
            }
            let state = Some((job, egress, output));
            if state != shown {
                shown = state;
                yield changed();
            }
            sleep(JOB_PACE).await;
            if follower.as_ref().is_some_and(|follower| follower.seen.is_none()) {
                continue;
            }
            tokio::select! {
                () = watcher.changed() => {}
                () = session.rights_changed() => {}
                // Signing out wakes nothing.
                () = sleep(HEARTBEAT) => {}
            }
        }
        yield changed();
    }
}
