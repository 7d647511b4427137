//! The JSON API, the metrics and the health check. One table of routes makes both the router and the OpenAPI document.

mod admin;
mod automation;
mod call;
mod fields;
mod fleet;
mod inbox;
mod jobs;
mod metrics;
mod openapi;
mod reply;
mod route;
mod submit;
mod teams;

use super::Hub;
use super::http::Origin;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use axum::{Extension, Router};
use muster_common::Error;
use muster_common::config::job_file::Options;
use route::Route;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

const PREFIX: &str = "/api/v1";
const HEALTH_DEADLINE: Duration = Duration::from_secs(5);

fn table() -> Vec<Route> {
    [
        inbox::routes(),
        jobs::routes(),
        submit::routes(),
        automation::routes(),
        fleet::routes(),
        admin::routes(),
        teams::routes(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

pub(super) fn routes() -> Router<Arc<Hub>> {
    // The console makes a router for each tunnel.
    static ROUTER: LazyLock<Router<Arc<Hub>>> = LazyLock::new(|| {
        static DOCUMENT: LazyLock<String> = LazyLock::new(|| format!("{:#}\n", openapi::document(&table())));
        let job_schema =
            async || reply::json_text(format!("{:#}\n", schemars::schema_for!(Options).as_value()));
        let unknown = async || {
            reply::error(&Error::not_found("no such route").hint(format!("see {PREFIX}/openapi.json")))
        };
        (table().into_iter().fold(Router::new(), |router, route| route.add_to(router)))
            .route(&format!("{PREFIX}/openapi.json"), get(async || reply::json_text(DOCUMENT.clone())))
            .route(&format!("{PREFIX}/job.schema.json"), get(job_schema))
            .method_not_allowed_fallback(async || reply::wrong_method())
            .route("/api/{*rest}", any(unknown))
            .route("/metrics", get(metrics::serve))
            .route("/healthz", get(health))
    });
    ROUTER.clone()
}

/// For anybody, so it tells nothing but whether the scheduler and the database answer.
async fn health(State(hub): State<Arc<Hub>>, Extension(origin): Extension<Origin>) -> Response {
    if let Err(refusal) = hub.access.throttles.anonymous_request(origin.address) {
        return reply::error(&refusal);
    }
    let asked = async { tokio::try_join!(hub.nodes.ping(), hub.events.newest()) };
    match tokio::time::timeout(HEALTH_DEADLINE, asked).await {
        Ok(Ok(_)) => "ok\n".into_response(),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "the hub's storage fails; its log says why\n").into_response(),
    }
}
