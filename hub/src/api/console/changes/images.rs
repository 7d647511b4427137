//! A changed image, before and after.

use super::extent;
use crate::api::console::form::{self, Form};
use crate::api::console::media;
use crate::api::console::problem::{Page, Problem};
use crate::api::console::session::Session;
use crate::api::console::view::rows;
use crate::jobs::Extent;
use crate::repos::FileChange;
use axum::extract::Path;
use axum::http::header;
use axum::response::IntoResponse;
use maud::{Markup, html};
use muster_common::job::Job;

/// `None` unless the file is an image that a browser can show. A Git LFS pointer is text, and is shown as that.
pub(super) fn side_by_side(job: &Job, extent: Extent, file: &FileChange) -> Option<Markup> {
    media::image_type(&file.path).filter(|_| file.is_binary)?;
    let (path, of) =
        (format!("{}/image", rows::address(job)), if extent == Extent::Job { "turn" } else { "" });
    // A checkpoint's image may change, and the address must then change too.
    let commit = job.latest_commit().map(|commit| commit.short().to_string()).unwrap_or_default();
    let sides = [("before", "Before", file.status != "added"), ("after", "After", file.status != "deleted")];
    Some(html! {
        div.images {
            @for (side, label, _) in sides.into_iter().filter(|(.., exists)| *exists) {
                @let address = form::link(&path, &[("path", &file.path), ("side", side), ("of", of), ("at", &commit)]);
                figure data-side=(side) {
                    figcaption { (label) }
                    a href=(address) { img loading="lazy" src=(address) alt="The image cannot be shown. The patch has it."; }
                }
            }
        }
    })
}

pub(in crate::api) async fn serve(session: Session, Path(id): Path<String>, query: Form) -> Page {
    let (path, is_before) = (query.raw("path"), query.raw("side") == "before");
    let kind = media::image_type(path).ok_or_else(Problem::not_found)?;
    let bytes = session.hub.jobs.changed_file(&session, &id, extent(&query), path, is_before).await?;
    Ok(([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, media::POLICY)], bytes)
        .into_response())
}
