//! The console's styles, scripts and icon, which are part of the binary.

use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use muster_common::base::keys::sha256_hex;
use std::sync::LazyLock;

const STYLES: &str = concat!(
    include_str!("theme.css"),
    include_str!("layout.css"),
    include_str!("parts.css"),
    include_str!("charts.css"),
    include_str!("job.css"),
    include_str!("code.css"),
    include_str!("review.css"),
);
const SCRIPTS: &str = concat!(
    include_str!("page.js"),
    include_str!("live.js"),
    include_str!("log.js"),
    include_str!("comments.js")
);

const ASSETS: [(&str, &str, &str); 3] = [
    ("console.css", "text/css; charset=utf-8", STYLES),
    ("console.js", "text/javascript; charset=utf-8", SCRIPTS),
    ("icon.svg", "image/svg+xml", include_str!("icon.svg")),
];

/// It changes with the content, so browsers may keep an asset for ever.
pub(super) fn url(name: &str) -> String {
    static DIGEST: LazyLock<String> =
        LazyLock::new(|| sha256_hex(ASSETS.map(|(.., content)| content).concat().as_bytes()));
    format!("/assets/{name}?v={}", &DIGEST[..12])
}

pub(super) async fn serve(Path(wanted): Path<String>) -> Response {
    let Some((_, kind, content)) = ASSETS.into_iter().find(|(name, ..)| *name == wanted) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    ([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "public, max-age=31536000, immutable")], content)
        .into_response()
}
