//! Jobs side by side: how they fared, and what they changed.

use super::changes::{self, Reading, Shown};
use super::form::{self, Form};
use super::problem::{Page, Problem};
use super::session::Session;
use super::view::icons::Icon;
use super::view::layout::{Frame, heading};
use super::view::{self, badges, rows};
use super::{job, live};
use crate::jobs::Extent;
use crate::storage::db::StoreError;
use maud::{Markup, html};
use muster_common::base::text::shorten;
use muster_common::job::{Job, summary};
use muster_proto::v1::ListJobsRequest;
use std::collections::{BTreeMap, BTreeSet};
use tokio_stream::StreamExt;

const MAX_JOBS: usize = 32;
/// Of all the jobs' changes together.
const MAX_LINES: usize = 2400;
const MAX_FILES: usize = 8;
const MAX_IMAGES: usize = 24;

/// One variant alone stands for all variants of its task.
async fn chosen(session: &Session, query: &Form) -> Result<Vec<Job>, Problem> {
    let (ids, mut jobs): (Vec<_>, Vec<Job>) = (query.all("job").take(MAX_JOBS).collect(), Vec::new());
    for id in ids {
        let job = job::fetch(session, id).await?;
        if jobs.iter().all(|other| other.id != job.id) {
            jobs.push(job);
        }
    }
    if let [job] = &jobs[..]
        && let Some(group) = &job.spec.group
    {
        let request = ListJobsRequest {
            group: Some(group.to_string()),
            limit: Some(MAX_JOBS as u32),
            ..Default::default()
        };
        let listed = session.hub.jobs.list(session, request).await?;
        jobs = listed.collect::<Result<_, _>>().await?;
        jobs.reverse();
    }
    Ok(jobs)
}

fn first_files(job: &Job, reading: &Reading, mut room: usize) -> std::io::Result<Markup> {
    let (Reading::Ready(review), path) = (reading, format!("{}/changes?of=turn", rows::address(job))) else {
        return Ok(html! {});
    };
    let mut sections = Vec::new();
    for (index, file) in review.files.iter().enumerate().take(MAX_FILES) {
        let Some(left) = room.checked_sub(file.lines.max(file.bytes / 128)) else { break };
        room = left;
        sections.push(changes::section(
            None,
            file,
            changes::preview(
                &Shown { job, extent: Extent::Job, review },
                file,
                &format!("{path}&file={index}"),
            )?,
        ));
    }
    Ok(html! {
        @for section in &sections { (section) }
        @if sections.len() < review.files.len() { a href=(path) { "Show all of its change" } }
    })
}

pub(super) async fn show(session: Session, query: Form) -> Page {
    let jobs = chosen(&session, &query).await?;
    let frame = Frame::new(&session, "/jobs", "Compare");
    if jobs.len() < 2 {
        let how = "Tick two or more in the list of jobs, or run one task in several ways.";
        let example = "muster run --agent claude --variants 3 'Fix the flaky test'";
        return Ok(frame.around(html! {
            (heading("Compare", "", html! { a.button href="/jobs" { "Choose jobs" } }))
            section.card { (view::empty(Icon::Columns, "Nothing to compare", how, Some(example))) }
        }));
    }
    let (mut readings, mut previews) = (Vec::new(), Vec::new());
    for job in &jobs {
        // One that is slow is enough to know that the page must follow.
        let is_behind = matches!(readings.last(), Some(Reading::UnderWay));
        let reading = if is_behind {
            Reading::UnderWay
        } else {
            changes::read(&session, job, Extent::Job, &query).await?
        };
        previews.push(first_files(job, &reading, MAX_LINES / jobs.len()).map_err(StoreError::from)?);
        readings.push(reading);
    }
    let waiting: Vec<_> = jobs.iter().map(|job| ("job", job.id.as_str())).chain([("wait", "1")]).collect();
    let row = |name: &str, cell: &dyn Fn(&Job) -> Option<Markup>| {
        let cells: Vec<_> = jobs.iter().map(cell).collect();
        html! {
            @if cells.iter().any(Option::is_some) {
                tr { th scope="row" { (name) } @for cell in cells { td { (cell.unwrap_or_else(view::dash)) } } }
            }
        }
    };
    let images: Vec<BTreeMap<_, _>> = jobs.iter().map(|job| job::images(job).collect()).collect();
    let paths: BTreeSet<_> = images.iter().flat_map(BTreeMap::keys).collect();
    let is_over = jobs.iter().all(|job| job.state.has_ended());
    Ok(frame.live(live::of_fleet().filter(|_| !is_over)).around(html! {
        (heading("Compare", "", html! {}))
        section.card.scrolls {
            table.comparison {
                thead { tr { td {} @for job in &jobs { th scope="col" { (badges::mark(job.state)) (rows::job_link(&job.id)) } } } }
                (row("Task", &|job| Some(html! { (rows::title(job)) })))
                (row("Repository", &|job| view::repository::name_of_job(job).map(view::text)))
                (row("Published", &view::repository::pull_request))
                (row("Agent", &|job| rows::has_agent(job).then(|| view::text(summary::worker(job)))))
                (row("State", &|job| Some(html! { (badges::job_state(job.state)) (badges::warnings(job)) })))
                (row("Runs", &|job| Some(badges::job_place(job))))
                (row("Checks", &|job| summary::checks(job).map(view::text)))
                (row("Took", &rows::took))
                (row("Tokens", &|job| summary::tokens(job).map(view::text)))
                (row("Cost", &|job| summary::cost(job).map(view::text)))
                (row("Last words", &|job| job.progress.summary.as_ref().map(|said| view::markdown::markdown(&shorten(said, 600)))))
                tr {
                    th scope="row" { "Change" }
                    @for reading in &readings {
                        td {
                            @match reading {
                                Reading::Ready(review) => (changes::size(review.size)),
                                Reading::NoCommit => (view::dash()),
                                Reading::UnderWay => (changes::under_way(&form::link("/compare", &waiting))),
                                Reading::Refused(why) => (view::sentence(why)),
                            }
                        }
                    }
                }
                tr.previews { td {} @for preview in &previews { td { (preview) } } }
                @for path in paths.iter().take(MAX_IMAGES) {
                    tr.pictures {
                        th scope="row" { (view::code(path)) }
                        @for of_job in &images { td { (of_job.get(*path).cloned().unwrap_or_else(view::dash)) } }
                    }
                }
                @if paths.len() > MAX_IMAGES {
                    (row("More images", &|job| Some(html! { a href={ (rows::address(job)) "/artifacts" } { "All of its artifacts" } })))
                }
                (row("Take it", &|job| job.work.commit.as_ref().map(|_| view::command(&format!("muster pull {}", job.id)))))
            }
        }
    }))
}
