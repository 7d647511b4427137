//! Gives each request an id and a span in the log, and measures how long its answer takes.

use crate::telemetry;
use axum::extract::{MatchedPath, Request};
use axum::http::{Extensions, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use std::convert::Infallible;
use std::time::Instant;
use tower::{Service, ServiceExt};
use tracing::Instrument;
use tracing::field::Empty;

/// The route of whatever matches none, so that no caller can add series to the metrics.
const UNKNOWN: &str = "unknown";

#[derive(Clone)]
struct RequestId(String);

pub(in crate::api) fn request_id(extensions: &Extensions) -> String {
    extensions.get().map(|RequestId(id)| id.clone()).unwrap_or_default()
}

pub(in crate::api) async fn http(request: Request, next: Next) -> Response {
    // The path itself may hold a sign-in link's secret.
    let pattern = request.extensions().get::<MatchedPath>().cloned();
    let (route, began) = (pattern.as_ref().map_or(UNKNOWN, MatchedPath::as_str), Instant::now());
    let response = in_span(route, request, next).await;
    record(route, response.status().as_u16(), began);
    response
}

/// It wraps the routes itself, since a middleware of axum's would box each call several times more.
pub(in crate::api) async fn grpc(
    request: Request<tonic::body::Body>,
    routes: tonic::service::Routes,
) -> Result<Response<tonic::body::Body>, Infallible> {
    let (uri, began) = (request.uri().clone(), Instant::now());
    let response = in_span(&muster_common::base::text::shorten(uri.path(), 80), request, routes).await;
    // An error that comes before any message has its code among the headers.
    match response
        .headers()
        .get("grpc-status")
        .map_or(tonic::Code::Ok, |code| tonic::Code::from_bytes(code.as_bytes()))
    {
        tonic::Code::Unimplemented => record(UNKNOWN, 404, began),
        tonic::Code::Ok => record(uri.path(), 200, began),
        tonic::Code::Unavailable | tonic::Code::Internal => record(uri.path(), 500, began),
        _ => record(uri.path(), 400, began),
    }
    Ok(response)
}

async fn in_span<B>(
    route: &str,
    mut request: Request<B>,
    next: impl Service<Request<B>, Response = Response<B>, Error = Infallible>,
) -> Response<B> {
    let id = muster_common::base::ids::random_id();
    let span = tracing::info_span!("request", request = id, route, job = Empty, attempt = Empty);
    let mut header = HeaderValue::from_str(&id);
    // HTTP/2 would otherwise keep each id in its connection's table of headers, though none comes twice.
    header.iter_mut().for_each(|id| id.set_sensitive(true));
    request.extensions_mut().insert(RequestId(id));
    let Ok(mut response) = next.oneshot(request).instrument(span).await;
    response.headers_mut().extend(header.map(|id| (axum::http::HeaderName::from_static("x-request-id"), id)));
    response
}

fn record(route: &str, status: u16, began: Instant) {
    let class = telemetry::status_class(status);
    telemetry::REQUEST_SECONDS.with_label_values(&[route, &class]).observe(began.elapsed().as_secs_f64());
}
