//! Which of a job's files a browser is given to show: only formats that can hold no script.

/// SVG and HTML are left out, and can only be downloaded.
#[rustfmt::skip]
const TYPES: [(&str, &str); 8] = [
    ("png", "image/png"), ("jpg", "image/jpeg"), ("jpeg", "image/jpeg"), ("gif", "image/gif"), ("webp", "image/webp"),
    ("avif", "image/avif"), ("webm", "video/webm"), ("mp4", "video/mp4"),
];
/// Should a browser take a file for a page all the same, it gets no script and no origin.
pub(super) const POLICY: &str = "default-src 'none'; img-src 'self'; media-src 'self'; sandbox";

pub(super) fn type_of(path: &str) -> Option<&'static str> {
    let (_, extension) = path.rsplit_once('.')?;
    TYPES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(extension)).map(|(_, kind)| kind)
}

pub(super) fn image_type(path: &str) -> Option<&'static str> {
    type_of(path).filter(|kind| kind.starts_with("image/"))
}
