//! The API's answers: JSON, streams of it, and errors.

use crate::access::Actor;
use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use muster_common::{Error, Kind, Result};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;
use std::marker::PhantomData;
use std::time::Duration;
use tokio_stream::{Stream, StreamExt};

pub(super) const JSON: &str = "application/json";
pub(super) const LINES: &str = "application/x-ndjson";
pub(super) const TEXT: &str = "text/plain";
/// A quiet stream gets an empty line this often, so that no proxy closes it and a reader who has gone is noticed.
pub(super) const BYTES: &str = "application/octet-stream";
const HEARTBEAT: Duration = Duration::from_secs(15);

/// The last stands for every other kind.
pub(super) const STATUSES: [(Kind, StatusCode, &str); 10] = [
    (Kind::Invalid, StatusCode::BAD_REQUEST, "invalid_argument"),
    (Kind::Unauthenticated, StatusCode::UNAUTHORIZED, "unauthenticated"),
    (Kind::Denied, StatusCode::FORBIDDEN, "permission_denied"),
    (Kind::NotFound, StatusCode::NOT_FOUND, "not_found"),
    (Kind::Refused, StatusCode::CONFLICT, "failed_precondition"),
    (Kind::Upstream, StatusCode::CONFLICT, "failed_precondition"),
    (Kind::OutOfRange, StatusCode::GONE, "out_of_range"),
    (Kind::Exhausted, StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
    (Kind::Unavailable, StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
    (Kind::Internal, StatusCode::INTERNAL_SERVER_ERROR, "internal"),
];

/// A response whose body is a `T`, which the OpenAPI document then describes.
pub(super) struct Reply<T> {
    pub response: Response,
    body: PhantomData<fn() -> T>,
}

impl<T> Reply<T> {
    /// The caller vouches for the body.
    pub(super) fn from(response: Response) -> Result<Self> {
        Ok(Self { response, body: PhantomData })
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Done {}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Error")]
pub(super) struct Failure {
    error: Cause,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Cause {
    code: &'static str,
    /// The cause, followed by the next step.
    message: String,
    /// The field of the request that is at fault, if one is.
    field: Option<String>,
    /// The next step alone, if the hub can tell it apart.
    hint: Option<String>,
}

pub(super) fn json_text(text: String) -> Response {
    ([(header::CONTENT_TYPE, JSON)], text).into_response()
}

pub(super) fn json<T: Serialize>(value: T) -> Result<Reply<T>> {
    Reply::from(json_text(format!("{}\n", json!(value))))
}

pub(super) fn array<S, T: Serialize>(items: &[S], convert: impl Fn(&S) -> T) -> Result<Reply<Vec<T>>> {
    json(items.iter().map(convert).collect())
}

pub(super) fn done((): ()) -> Result<Reply<Done>> {
    json(Done {})
}

fn describe(refusal: &Error) -> (StatusCode, String) {
    crate::api::log_if_the_hubs_fault(refusal);
    let [known @ .., other] = STATUSES;
    let (_, status, code) = known.into_iter().find(|(kind, ..)| *kind == refusal.kind()).unwrap_or(other);
    let error = Cause {
        code,
        message: refusal.wording().with_keys().to_owned(),
        field: refusal.field().map(str::to_owned),
        hint: refusal.hints().map(|hints| hints.with_keys().to_owned()),
    };
    (status, format!("{}\n", json!(Failure { error })))
}

pub(super) fn error(refusal: &Error) -> Response {
    let (status, text) = describe(refusal);
    let mut response = (status, json_text(text)).into_response();
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

pub(super) fn wrong_method() -> Response {
    let refusal =
        Error::invalid("this path does not take that method").hint("the `Allow` header lists its own");
    (StatusCode::METHOD_NOT_ALLOWED, error(&refusal)).into_response()
}

/// A failure before the first piece gets its own status. A later one breaks the connection, so that no part passes
/// for the whole.
pub(super) async fn pieces<T>(
    content_type: &'static str,
    pieces: impl Stream<Item = Result<Vec<u8>>> + Send + 'static,
) -> Result<Reply<T>> {
    let mut pieces = Box::pin(pieces.fuse());
    let first = pieces.next().await.transpose()?.unwrap_or_default();
    let body = Body::from_stream(tokio_stream::once(Ok(first)).chain(pieces));
    Reply::from(([(header::CONTENT_TYPE, content_type)], body).into_response())
}

/// One array, of any length, out of batches of its items.
pub(super) async fn long_array<T: Serialize + Send>(
    batches: impl Stream<Item = Result<Vec<T>>> + Send + 'static,
) -> Result<Reply<Vec<T>>> {
    let mut batches = Box::pin(batches.map(|batch| batch.map(texts)));
    let text = async_stream::try_stream! {
        let mut separator = '[';
        while let Some(batch) = batches.next().await {
            let batch = batch?;
            if !batch.is_empty() {
                let items = batch.iter().map(|item| format!("{}{item}", std::mem::replace(&mut separator, ',')));
                yield items.collect::<String>().into_bytes();
            }
        }
        yield if separator == '[' { b"[]\n".to_vec() } else { b"]\n".to_vec() };
    };
    pieces(JSON, text).await
}

fn texts<T: Serialize>(items: Vec<T>) -> Vec<String> {
    items.iter().map(|item| json!(item).to_string()).collect()
}

/// An object on each line, for as long as they come and the reader's token lasts. A failure is the last line.
pub(super) fn lines<T: Serialize + 'static>(
    batches: impl Stream<Item = Result<Vec<T>>> + Send + 'static,
    reader: &Actor,
) -> Result<Reply<Vec<T>>> {
    let (mut batches, token_expires) = (Box::pin(batches.map(|batch| batch.map(texts))), reader.expires());
    let text = async_stream::stream! {
        loop {
            match tokio::time::timeout(HEARTBEAT, batches.next()).await {
                _ if token_expires <= crate::clock::now() => {
                    yield describe(&Error::unauthenticated("the token has expired")).1;
                    break;
                }
                Err(_) => yield "\n".to_owned(),
                Ok(Some(Ok(batch))) => yield batch.iter().map(|item| format!("{item}\n")).collect(),
                Ok(Some(Err(failure))) => {
                    yield describe(&failure).1;
                    break;
                }
                Ok(None) => break,
            }
        }
    };
    // The second header keeps nginx from holding lines back.
    let headers = [("content-type", LINES), ("x-accel-buffering", "no")];
    Reply::from((headers, Body::from_stream(text.map(Ok::<String, Error>))).into_response())
}
