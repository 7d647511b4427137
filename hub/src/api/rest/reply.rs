//! The API's answers: JSON, streams of it, and errors.

use super::route::Reply;
use axum::body::Body;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use muster_common::git::without_error_codes;
use serde_json::{Value, json};
use std::time::Duration;
use tokio_stream::{Stream, StreamExt};
use tonic::{Code, Status};

pub(super) const JSON: &str = "application/json";
pub(super) const LINES: &str = "application/x-ndjson";
pub(super) const TEXT: &str = "text/plain";
/// A quiet stream gets an empty line this often, so that no proxy closes it and a reader who has gone is noticed.
const HEARTBEAT: Duration = Duration::from_secs(15);

/// The last stands for every other code.
pub(super) const ERRORS: [(Code, StatusCode, &str); 9] = [
    (Code::InvalidArgument, StatusCode::BAD_REQUEST, "invalid_argument"),
    (Code::Unauthenticated, StatusCode::UNAUTHORIZED, "unauthenticated"),
    (Code::PermissionDenied, StatusCode::FORBIDDEN, "permission_denied"),
    (Code::NotFound, StatusCode::NOT_FOUND, "not_found"),
    (Code::FailedPrecondition, StatusCode::CONFLICT, "failed_precondition"),
    (Code::OutOfRange, StatusCode::GONE, "out_of_range"),
    (Code::ResourceExhausted, StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
    (Code::Unavailable, StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
    (Code::Internal, StatusCode::INTERNAL_SERVER_ERROR, "internal"),
];

pub(super) fn json_text(text: String) -> Response {
    ([(header::CONTENT_TYPE, JSON)], text).into_response()
}

pub(super) fn json(value: Value) -> Reply {
    Ok(json_text(format!("{value}\n")))
}

pub(super) fn array<T>(items: &[T], to_json: impl Fn(&T) -> Value) -> Reply {
    json(items.iter().map(to_json).collect())
}

fn describe(refusal: &Status) -> (StatusCode, String) {
    let [known @ .., other] = ERRORS;
    let (_, status, code) = known.into_iter().find(|(code, ..)| *code == refusal.code()).unwrap_or(other);
    (
        status,
        format!("{}\n", json!({"error": {"code": code, "message": without_error_codes(refusal.message())}})),
    )
}

pub(super) fn error(refusal: &Status) -> Response {
    let (status, text) = describe(refusal);
    let mut response = (status, json_text(text)).into_response();
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    }
    response
}

pub(super) fn wrong_method() -> Response {
    let refusal =
        Status::invalid_argument("this path does not take that method; the `Allow` header lists its own");
    (StatusCode::METHOD_NOT_ALLOWED, error(&refusal)).into_response()
}

/// A failure before the first piece gets its own status. A later one breaks the connection, so that no part passes
/// for the whole.
pub(super) async fn pieces(
    content_type: &'static str,
    pieces: impl Stream<Item = Result<Vec<u8>, Status>> + Send + 'static,
) -> Reply {
    let mut pieces = Box::pin(pieces);
    let first = pieces.next().await.transpose()?;
    let rest = first.is_some().then_some(pieces);
    let all = async_stream::try_stream! {
        yield first.unwrap_or_default();
        if let Some(mut rest) = rest {
            while let Some(piece) = rest.next().await {
                yield piece?;
            }
        }
    };
    let all = all.map(|piece: Result<Vec<u8>, Status>| piece);
    Ok(([(header::CONTENT_TYPE, content_type)], Body::from_stream(all)).into_response())
}

/// One array, of any length, out of batches of its items.
pub(super) async fn long_array(
    batches: impl Stream<Item = Result<Vec<Value>, Status>> + Send + 'static,
) -> Reply {
    let text = async_stream::try_stream! {
        let (mut batches, mut separator) = (Box::pin(batches), '[');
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

/// An object on each line, for as long as they come and the token lasts. A failure is the last line.
pub(super) fn lines(
    batches: impl Stream<Item = Result<Vec<Value>, Status>> + Send + 'static,
    token_expires: Timestamp,
) -> Reply {
    let text = async_stream::stream! {
        let mut batches = Box::pin(batches);
        loop {
            match tokio::time::timeout(HEARTBEAT, batches.next()).await {
                _ if token_expires <= Timestamp::now() => {
                    yield describe(&Status::unauthenticated("the token has expired")).1;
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
    Ok((headers, Body::from_stream(text.map(Ok::<String, Status>))).into_response())
}

pub(super) fn done() -> Reply {
    json(json!({}))
}
