//! A job's change, file by file.

mod comments;
mod commits;
mod highlight;
mod hunks;
mod images;

pub(super) use comments::prompt;
pub(super) use commits::unpublished;
pub(super) use images::serve as image;

use super::form::Form;
use super::log::attachment;
use super::problem::{Page, Problem};
use super::session::Session;
use super::view::icons::Icon;
use super::view::{self, badges, fields, number, rows};
use crate::jobs::Extent;
use crate::repos::{FileChange, Review};
use crate::storage::db::StoreError;
use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use maud::{Markup, html};
use muster_common::base::text::one_line;
use muster_common::job::Job;
use muster_common::job::summary::DiffSize;
use muster_proto::v1::ReadDiffRequest;
use std::sync::Arc;
use std::time::Duration;
use tokio_stream::StreamExt;

const FILES_ON_A_PAGE: usize = 50;
/// A page of files ends once it has this many lines. A file alone is shown this many at a time.
const LINES_ON_A_PAGE: usize = 2000;
/// Of a file among others.
const MAX_LINES: usize = 500;
const MAX_BYTES: usize = 64 * 1024;
/// A change that takes longer to work out follows its page.
const TIMEOUT: Duration = Duration::from_millis(50);

pub(super) enum Reading {
    Ready(Arc<Review>),
    NoCommit,
    UnderWay,
    Refused(String),
}

/// A change that is being shown.
pub(super) struct Shown<'a> {
    pub job: &'a Job,
    pub extent: Extent,
    pub review: &'a Review,
}

fn extent(query: &Form) -> Extent {
    if query.raw("of") == "turn" { Extent::Job } else { Extent::Task }
}

/// A query with `wait` waits for as long as it takes. So does a refused form, which no link could bring back.
pub(super) async fn read(
    session: &Session,
    job: &Job,
    extent: Extent,
    query: &Form,
) -> Result<Reading, Problem> {
    let review = session.hub.jobs.review(session, job.id.as_str(), extent);
    let patience = if query.has("wait") || query.problem.is_some() { Duration::MAX } else { TIMEOUT };
    Ok(match tokio::time::timeout(patience, review).await.map(|read| read.map_err(Problem::from)) {
        Ok(Ok(review)) => review.map_or(Reading::NoCommit, Reading::Ready),
        Ok(Err(why)) if matches!(why.status, StatusCode::FORBIDDEN | StatusCode::CONFLICT) => {
            Reading::Refused(why.message)
        }
        Ok(Err(problem)) => return Err(problem),
        Err(_) => Reading::UnderWay,
    })
}

/// The script follows the link by itself.
pub(super) fn under_way(link: &str) -> Markup {
    html! { p.pending { (Icon::Running) "Working out the change. " a href=(link) data-fetch { "Show it" } } }
}

pub(super) fn counts(additions: u64, deletions: u64) -> Markup {
    html! {
        @if (additions, deletions) != (0, 0) {
            span.counts { span.plus { "+" (number(additions)) } span.minus { "−" (number(deletions)) } }
        }
    }
}

pub(in crate::api) fn size(size: DiffSize) -> Markup {
    html! { (number(size.files)) @if size.files == 1 { " file " } @else { " files " } (counts(size.additions, size.deletions)) }
}

pub(super) async fn tab(
    session: &Session,
    job: &Job,
    thread: &[Job],
    query: &Form,
) -> Result<Markup, Problem> {
    let path = format!("{}/changes", rows::address(job));
    let reading = read(session, job, extent(query), query).await?;
    let takes_comments = matches!(reading, Reading::Ready(_)) && comments::are_open(session, job, thread);
    Ok(html! {
        @if let Some(later) = comments::later_turn(job, thread) {
            (view::notice("info", Icon::Info, html! {
                "A later turn has gone on from here. " a href={ (rows::address(later)) "/changes" } { "Show the change as it is now" } "."
            }))
        }
        @if job.branch_of != job.id {
            nav.segments aria-label="Extent" {
                @for (of, label) in [(Extent::Task, "The whole task"), (Extent::Job, "This turn")] {
                    a href={ (path) @if of == Extent::Job { "?of=turn" } } aria-current=[(of == extent(query)).then_some("page")] { (label) }
                }
            }
        }
        (change(job, reading, &path, query)?)
        @if takes_comments || query.all("overall").next().is_some() { (comments::form(job, query)) }
    })
}

fn change(job: &Job, reading: Reading, path: &str, query: &Form) -> Result<Markup, Problem> {
    let review = match reading {
        Reading::Ready(review) => review,
        Reading::UnderWay => {
            return Ok(under_way(&query.link(path, &["of", "path", "page", "file"], &[("wait", "1")])));
        }
        Reading::Refused(why) => {
            return Ok(view::empty(Icon::Alert, "The change cannot be shown", &why, None));
        }
        Reading::NoCommit if job.state.has_ended() => {
            return Ok(view::empty(Icon::Branch, "No change", &job.why_no_commit(), None));
        }
        Reading::NoCommit => {
            return Ok(view::empty(
                Icon::Branch,
                "No change yet",
                "Its work shows here from its first checkpoint on.",
                None,
            ));
        }
    };
    let shown = Shown { job, extent: extent(query), review: &review };
    let files = match query.number::<usize>("file").filter(|index| *index < review.files.len()) {
        Some(index) => one_file(&shown, index, path, query),
        None => page_of_files(&shown, path, query),
    };
    Ok(html! {
        @if let Some(checkpoint) = job.checkpoint.as_ref().filter(|_| job.work.commit.is_none()) {
            (view::notice("info", Icon::Info, html! { "This is not a result: it is a checkpoint from " (view::when(checkpoint.taken_at)) "." }))
        }
        form.filters action=(path) role="search" {
            strong.total { (size(review.size)) }
            @if query.has("of") { (fields::hidden("of", query.raw("of"))) }
            (fields::search("path", "Filter by path", query))
            a.button href=(query.link(&format!("{}/change.patch", rows::address(job)), &["of"], &[])) download { (Icon::Download) "Patch" }
        }
        (files.map_err(StoreError::from)?)
    })
}

fn page_of_files(change: &Shown, path: &str, query: &Form) -> std::io::Result<Markup> {
    let wanted = query.raw("path").trim().to_lowercase();
    let is_wanted =
        |(_, file): &(usize, &FileChange)| wanted.is_empty() || file.path.to_lowercase().contains(&wanted);
    let matching: Vec<_> = change.review.files.iter().enumerate().filter(is_wanted).collect();
    let pages = paginate(&matching);
    let page = query.number::<usize>("page").unwrap_or(1).clamp(1, pages.len().max(1));
    let Some(shown) = pages.get(page - 1) else {
        let title = if wanted.is_empty() {
            "Its commits change no file"
        } else {
            "No changed file has that in its path"
        };
        return Ok(view::empty(Icon::Search, title, "", None));
    };
    let sections = shown.iter().map(|(index, file)| {
        let whole = query.link(path, &["of"], &[("file", &index.to_string())]);
        Ok(section(Some(*index), file, preview(change, file, &whole)?))
    });
    let sections = sections.collect::<std::io::Result<Vec<_>>>()?;
    let link = |page: usize| {
        (1..=pages.len())
            .contains(&page)
            .then(|| query.link(path, &["of", "path"], &[("page", &page.to_string())]))
    };
    let pager = view::pager(
        [("Previous", link(page - 1)), ("Next", link(page + 1))],
        &format!("Page {page} of {}", pages.len()),
    );
    Ok(html! {
        div.review {
            nav.files aria-label="Files on this page" {
                @for (index, file) in *shown {
                    @let (folder, name) = file.path.rsplit_once('/').unwrap_or(("", &file.path));
                    a href={ "#file-" (index) } title=(one_line(&file.path)) data-status=(file.status) data-row {
                        span { (one_line(name)) } small { (one_line(folder)) }
                    }
                }
                @if pages.len() > 1 { p.muted { (shown.len()) " of " (number(matching.len())) " files" } }
            }
            div { @for section in sections { (section) } (pager) }
        }
    })
}

fn paginate<'a, 'f>(mut files: &'a [(usize, &'f FileChange)]) -> Vec<&'a [(usize, &'f FileChange)]> {
    let mut pages = Vec::new();
    while !files.is_empty() {
        let mut lines = 0;
        let has_room = |(_, file): &&(usize, &FileChange)| {
            let had_room = lines < LINES_ON_A_PAGE;
            lines += file.lines.max(file.bytes / 128).min(MAX_LINES);
            had_room
        };
        let page;
        (page, files) = files.split_at(files.iter().take(FILES_ON_A_PAGE).take_while(has_room).count());
        pages.push(page);
    }
    pages
}

/// A file's first lines, and a link to the rest.
pub(super) fn preview(change: &Shown, file: &FileChange, whole: &str) -> std::io::Result<Markup> {
    let text = change.review.hunks(file, MAX_BYTES)?;
    let lines: Vec<_> =
        text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).take(MAX_LINES).collect();
    Ok(html! {
        (hunks::table(&file.path, &lines, 0..lines.len()))
        @if lines.len() < file.lines {
            p.rest { a href=(whole) { "Show the whole file, with " (number(file.lines - lines.len())) " more lines" } }
        } @else { (remark(change, file)) }
    })
}

fn one_file(change: &Shown, index: usize, path: &str, query: &Form) -> std::io::Result<Markup> {
    let file = &change.review.files[index];
    let text = change.review.hunks(file, usize::MAX)?;
    let lines: Vec<_> = text.split_terminator('\n').collect();
    let pages = lines.len().div_ceil(LINES_ON_A_PAGE).max(1);
    let page = query.number::<usize>("page").unwrap_or(1).clamp(1, pages);
    let link = |page: usize| {
        (1..=pages).contains(&page).then(|| query.link(path, &["of", "file"], &[("page", &page.to_string())]))
    };
    let table = hunks::table(&file.path, &lines, (page - 1) * LINES_ON_A_PAGE..page * LINES_ON_A_PAGE);
    Ok(html! {
        p { a href=(query.link(path, &["of"], &[])) { "← All files" } }
        (section(None, file, html! { (table) @if page == pages { (remark(change, file)) } }))
        (view::pager([("Previous", link(page - 1)), ("Next", link(page + 1))], &format!("Page {page} of {pages}")))
    })
}

/// Says what the lines do not.
fn remark(change: &Shown, file: &FileChange) -> Markup {
    html! {
        @if let Some(images) = images::side_by_side(change.job, change.extent, file) { (images) }
        @else if file.is_cut_short { p.rest { "The rest of this file's change is too large to show. The patch has it." } }
        @else if file.is_binary { p.rest { "A binary or very large file." } }
        @else if file.lines == 0 { p.rest { "No line has changed." } }
    }
}

pub(super) fn section(index: Option<usize>, file: &FileChange, content: Markup) -> Markup {
    let mode = match file.modes {
        (old, new) if old == new || new == 0 || (old, new) == (0, 0o100_644) => None,
        (_, 0o100_755) => Some("executable"),
        (_, 0o120_000) => Some("symbolic link"),
        (_, 0o160_000) => Some("submodule"),
        _ => Some("plain file"),
    };
    html! {
        details.file id=[index.map(|index| format!("file-{index}"))] data-path=(file.path) open {
            summary {
                code {
                    @if let Some(old) = &file.renamed_from { span.muted { (one_line(old)) " → " } }
                    (one_line(&file.path))
                }
                @if let Some(mode) = mode { (badges::pill("warn", mode)) }
                @match file.status {
                    "modified" => {}
                    "added" => (badges::pill("good", "added")),
                    "deleted" => (badges::pill("bad", "deleted")),
                    other => (badges::pill("idle", other)),
                }
                (counts(file.additions, file.deletions))
            }
            (content)
        }
    }
}

pub(super) async fn download(session: Session, Path(id): Path<String>, query: Form) -> Page {
    let id = super::job::fetch(&session, &id).await?.id;
    let chunks = if query.raw("of") == "unpublished" {
        let request = ReadDiffRequest { id: id.to_string(), unpublished: true, ..Default::default() };
        session.hub.jobs.read_diff(&session, request).await?
    } else {
        session.hub.jobs.patch(&session, id.as_str(), extent(&query)).await?
    };
    Ok(attachment(
        &format!("{id}.patch"),
        Body::from_stream(chunks.map(|chunk| chunk.map(|chunk| chunk.text))),
    ))
}
