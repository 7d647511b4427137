//! A job's artifacts, and the logs of its services. The console shows only formats that can hold no script.

use crate::api::console::media;
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::view::icons::Icon;
use crate::api::console::view::{self, card, rows, visible};
use crate::api::http::guard;
use axum::body::Body;
use axum::extract::Path;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use bytesize::ByteSize;
use maud::{Markup, html};
use muster_common::job::Job;
use muster_common::job::artifact::{Artifact, ArtifactKind};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio_stream::StreamExt;

const SHOWN_OF_A_LOG: u64 = 64 << 10;

fn media_type(artifact: &Artifact) -> Option<&'static str> {
    media::type_of(&artifact.path).filter(|_| artifact.kind == ArtifactKind::File)
}

/// Two files may have the same content, so the address has the name too.
fn address(job: &Job, artifact: &Artifact) -> String {
    format!(
        "{}/artifacts/{}?path={}",
        rows::address(job),
        artifact.sha256,
        utf8_percent_encode(&artifact.path, NON_ALPHANUMERIC)
    )
}

fn image(job: &Job, artifact: &Artifact) -> Markup {
    html! { a href=(address(job, artifact)) { img loading="lazy" src=(address(job, artifact)) alt=(visible(&artifact.path)); } }
}

/// Each with its path.
pub(in crate::api) fn images(job: &Job) -> impl Iterator<Item = (&str, Markup)> {
    let images = job.files().filter(|artifact| media::image_type(&artifact.path).is_some());
    images.map(|artifact| (artifact.path.as_str(), image(job, artifact)))
}

pub(super) fn tab(job: &Job) -> Markup {
    if job.files().next().is_none() {
        let why = format!("No step has left a file that matches {}.", job.spec.artifacts.join(" or "));
        return html! { section.card { (view::empty(Icon::File, "No artifacts", &why, None)) } };
    }
    let media: Vec<_> = job.files().filter_map(|artifact| Some((artifact, media_type(artifact)?))).collect();
    html! {
        @if let Some(tests) = job.tests() { (card("Tests", html! { p.body { (tests) } })) }
        @if !media.is_empty() {
            (card("Images and video", html! {
                div.gallery {
                    @for (artifact, kind) in media {
                        figure {
                            @if kind.starts_with("video/") {
                                video controls preload="metadata" src=(address(job, artifact)) {}
                            } @else {
                                (image(job, artifact))
                            }
                            figcaption { code { (visible(&artifact.path)) } }
                        }
                    }
                }
            }))
        }
        (card("Files", html! {
            ul.rows {
                @for artifact in job.files() {
                    li {
                        (Icon::File)
                        div.what { a.title href=(address(job, artifact)) download { code { (visible(&artifact.path)) } } }
                        span.hint { (ByteSize(artifact.size)) }
                    }
                }
            }
        }))
    }
}

pub(super) async fn services_tab(session: &Session, job: &Job) -> Result<Markup, Problem> {
    let mut cards = Vec::new();
    for service in &job.spec.services {
        let mut logs = Vec::new();
        for log in
            job.artifacts.iter().filter(|log| log.kind != ArtifactKind::File && log.path == service.name)
        {
            let end = log.size.saturating_sub(SHOWN_OF_A_LOG)..log.size;
            // A running job may have replaced it a moment ago.
            let text =
                match session.hub.artifacts.read(session, job.id.as_str(), |other| other == log, end).await {
                    Ok((_, pieces)) => {
                        String::from_utf8_lossy(&pieces.collect::<Result<Vec<_>, _>>().await?.concat())
                            .into_owned()
                    }
                    Err(why) => why.to_string(),
                };
            logs.push((log, text));
        }
        cards.push(card(&service.name, html! {
            p.body { code { (visible(&service.what())) } }
            @for (log, text) in logs {
                p.body.hint {
                    a href=(address(job, log)) download { @if log.kind == ArtifactKind::ServiceLog { "Its output" } @else { "Its output for the checks" } }
                    @if log.size == 0 { " is empty." }
                }
                @if log.size > 0 { pre.body { (visible(&text)) } }
            }
        }));
    }
    Ok(html! { @for card in cards { (card) } })
}

/// Safari plays a video only from a server that takes ranges.
fn asked_range(headers: &HeaderMap) -> Option<std::ops::Range<u64>> {
    let (first, last) = guard::text(headers, header::RANGE)?.strip_prefix("bytes=")?.split_once('-')?;
    let end = if last.is_empty() { u64::MAX } else { last.parse::<u64>().ok()?.saturating_add(1) };
    Some(first.parse().ok()?..end).filter(|range| !range.is_empty())
}

pub(in crate::api) async fn download(
    session: Session,
    Path((id, digest)): Path<(String, String)>,
    headers: HeaderMap,
    query: crate::api::console::form::Form,
) -> Page {
    let (range, path) = (asked_range(&headers), query.raw("path"));
    let is_wanted = |artifact: &Artifact| artifact.sha256 == digest && artifact.path == path;
    let (artifact, pieces) =
        session.hub.artifacts.read(&session, &id, is_wanted, range.clone().unwrap_or(0..u64::MAX)).await?;
    let name = artifact.path.rsplit('/').next().unwrap_or_default().to_owned()
        + if artifact.kind == ArtifactKind::File { "" } else { ".log" };
    let way = if media_type(&artifact).is_some() { "inline" } else { "attachment" };
    let (start, end) =
        range.as_ref().map_or((0, artifact.size), |range| (range.start, range.end.min(artifact.size)));
    let headers = [
        (header::CONTENT_TYPE, media_type(&artifact).unwrap_or("application/octet-stream").to_owned()),
        (
            header::CONTENT_DISPOSITION,
            format!("{way}; filename*=UTF-8''{}", utf8_percent_encode(&name, NON_ALPHANUMERIC)),
        ),
        (header::CONTENT_SECURITY_POLICY, media::POLICY.to_owned()),
        (header::CONTENT_LENGTH, end.saturating_sub(start).to_string()),
        (header::ACCEPT_RANGES, "bytes".to_owned()),
    ];
    Ok(match range {
        None => (headers, Body::from_stream(pieces)).into_response(),
        Some(_) if start >= end => StatusCode::RANGE_NOT_SATISFIABLE.into_response(),
        Some(_) => {
            let part = [(header::CONTENT_RANGE, format!("bytes {start}-{}/{}", end - 1, artifact.size))];
            (StatusCode::PARTIAL_CONTENT, headers, part, Body::from_stream(pieces)).into_response()
        }
    })
}
