//! How long requests and forges take, for `/metrics`, and what the log says of a request.

use muster_common::base::ids::{AttemptId, JobId};
use prometheus::{HistogramOpts, HistogramVec};
use std::sync::LazyLock;

/// By `route`, which is a gRPC method or the pattern of a path, and by `status`, which is its class, as in `2xx`.
pub(crate) static REQUEST_SECONDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    latency("request_seconds", "From a request's arrival to the start of its answer.", &["route", "status"])
});

/// By the HTTP `method`, and by `status`, which is its class or `none`.
pub(crate) static FORGE_SECONDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    latency(
        "forge_request_seconds",
        "From a call to a forge's API to the start of its answer.",
        &["method", "status"],
    )
});

fn latency(name: &str, help: &str, labels: &[&str]) -> HistogramVec {
    histograms(name, help, labels, &[0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0])
}

#[expect(clippy::expect_used, reason = "it fails only at a malformed name, and the names are in the source")]
pub(crate) fn histograms(name: &str, help: &str, labels: &[&str], bounds: &[f64]) -> HistogramVec {
    HistogramVec::new(HistogramOpts::new(name, help).buckets(bounds.to_vec()), labels)
        .expect("a valid metric")
}

pub(crate) fn status_class(status: u16) -> String {
    format!("{}xx", status / 100)
}

/// Names the job in every later line that the present request logs.
pub(crate) fn note_job(id: &JobId) {
    tracing::Span::current().record("job", id.as_str());
}

pub(crate) fn note_attempt(attempt: &AttemptId) {
    tracing::Span::current().record("job", attempt.job.as_str()).record("attempt", attempt.number);
}
