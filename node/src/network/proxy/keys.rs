//! Puts the real value of a secret in a request, and takes it out of whatever comes back.

use super::Proxy;
use super::forward::Body;
use super::gate::Refusal;
use crate::base::mask::{Masker, Patterns};
use crate::network::placeholder;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_body_util::{BodyExt, StreamBody};
use hyper::HeaderMap;
use hyper::body::{Bytes, Frame, Incoming};
use hyper::header::HeaderValue;
use muster_common::job::grant::Secret;
use muster_common::network::Destination;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// How long the last word of a message waits for more of a key.
const PAUSE: Duration = Duration::from_millis(200);

impl Proxy {
    pub(super) fn secrets_for(&self, destination: &Destination) -> impl Iterator<Item = &Secret> {
        self.config.secrets.iter().filter(|secret| secret.hosts.iter().any(|host| host.reaches(destination)))
    }
}

pub(super) struct Swap {
    pub has_swapped: bool,
    /// Every spelling in which the upstream could echo a value.
    pub echoes: Arc<Patterns>,
}

/// Refuses a request in which a placeholder would stay, since the server would only call the key wrong.
pub(super) fn swap<'a>(
    headers: &mut HeaderMap,
    query: &str,
    secrets: impl Iterator<Item = &'a Secret>,
) -> Result<Swap, Refusal> {
    let (mut has_swapped, mut echoes) = (false, Vec::new());
    for secret in secrets {
        let (name, value, placeholder) = (&secret.name, secret.value.trim(), placeholder(secret));
        echoes.push(value.to_owned());
        if query.contains(&placeholder) {
            return Err(Refusal::denied(format!(
                "the secret {name} goes only into a header, and this request has it in its URL"
            )));
        }
        let swapped = |text: &str| text.contains(&placeholder).then(|| text.replace(&placeholder, value));
        for header in headers.values_mut() {
            let Ok(text) = str::from_utf8(header.as_bytes()) else { continue };
            let in_login = || {
                let (scheme, login) =
                    text.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
                let login =
                    STANDARD.encode(swapped(str::from_utf8(&STANDARD.decode(login.trim()).ok()?).ok()?)?);
                echoes.push(login.clone());
                Some(format!("{scheme} {login}"))
            };
            if let Some(real) = swapped(text).or_else(in_login).map(HeaderValue::try_from) {
                let mut real = real.map_err(|_| {
                    Refusal::denied(format!(
                        "the secret {name} has several lines, so no header can hold it; set it again"
                    ))
                })?;
                real.set_sensitive(true);
                (*header, has_swapped) = (real, true);
            }
        }
    }
    Ok(Swap { has_swapped, echoes: Arc::new(Patterns::hidden(echoes.iter().map(String::as_str))) })
}

pub(super) fn mask_headers(headers: &mut HeaderMap, echoes: &Patterns) {
    for header in headers.values_mut() {
        *header =
            HeaderValue::try_from(echoes.mask(header.as_bytes())).unwrap_or(HeaderValue::from_static(""));
    }
}

/// `None` if the masker had better give up what it holds than wait longer.
async fn unless_paused<T>(buffered: usize, next: impl Future<Output = T>) -> Option<T> {
    if buffered > 0 { tokio::time::timeout(PAUSE, next).await.ok() } else { Some(next.await) }
}

/// Keeps the body's length.
pub(super) fn mask_body(mut body: Incoming, echoes: Arc<Patterns>) -> Body {
    if echoes.is_empty() || hyper::body::Body::is_end_stream(&body) {
        return body.boxed_unsync();
    }
    let frames = async_stream::try_stream! {
        let mut masker = Masker::new(echoes.clone());
        let mut trailers = None;
        loop {
            let passed = match unless_paused(masker.buffered(), body.frame()).await {
                None => masker.flush_after_silence(),
                Some(None) => break,
                Some(Some(frame)) => match frame?.into_data() {
                    Ok(data) => masker.feed(&data).into_owned(),
                    Err(last) => {
                        trailers = last.into_trailers().ok();
                        break;
                    }
                },
            };
            if !passed.is_empty() {
                yield Frame::data(Bytes::from(passed));
            }
        }
        if masker.buffered() > 0 {
            yield Frame::data(Bytes::from(masker.flush()));
        }
        if let Some(mut trailers) = trailers {
            mask_headers(&mut trailers, &echoes);
            yield Frame::trailers(trailers);
        }
    };
    BodyExt::boxed_unsync(StreamBody::new(frames))
}

/// For a WebSocket, whose frames from the server are sent as they are.
pub(super) async fn mask_stream(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    echoes: Arc<Patterns>,
) -> io::Result<()> {
    let (mut masker, mut buffer) = (Masker::new(echoes), vec![0; 16 * 1024]);
    loop {
        match unless_paused(masker.buffered(), from.read(&mut buffer)).await.transpose()? {
            None => to.write_all(&masker.flush_after_silence()).await?,
            Some(0) => break,
            Some(length) => to.write_all(&masker.feed(&buffer[..length])).await?,
        }
        to.flush().await?;
    }
    to.write_all(&masker.flush()).await?;
    to.shutdown().await
}
