//! The JSON API, the metrics and the health check. One table of routes makes both the router and the OpenAPI document,
//! and every handler calls the gRPC services' own methods.

mod admin;
mod call;
mod fleet;
mod jobs;
mod kind;
mod metrics;
mod openapi;
mod reply;
mod route;
mod shapes;
mod submit;

use crate::api::console::Origin;
use crate::api::grpc::Services;
use axum::Router;
use axum::extract::{Extension, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{any, get};
use route::Route;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use tonic::Status;

const PREFIX: &str = "/api/v1";
const HEALTH_DEADLINE: Duration = Duration::from_secs(5);

fn table() -> Vec<Route> {
    [jobs::routes(), submit::routes(), fleet::routes(), admin::routes()].into_iter().flatten().collect()
}

pub(crate) fn routes() -> Router<Services> {
    // The console makes a router for each tunnel.
    static ROUTER: LazyLock<Router<Services>> = LazyLock::new(|| {
        let document: Arc<str> = format!("{:#}\n", openapi::document(&table())).into();
        let describe = move || async move { reply::json_text(document.to_string()) };
        let unknown =
            async || reply::error(&Status::not_found(format!("no such route; see {PREFIX}/openapi.json")));
        (table().into_iter().fold(Router::new(), |router, route| route.add_to(router)))
            .route(&format!("{PREFIX}/openapi.json"), get(describe))
            .method_not_allowed_fallback(async || reply::wrong_method())
            .route("/api/{*rest}", any(unknown))
            .route("/metrics", get(metrics::serve))
            .route("/healthz", get(health))
    });
    ROUTER.clone()
}

/// For anybody, so it tells nothing but whether the scheduler and the database answer.
async fn health(State(hub): State<Services>, Extension(origin): Extension<Origin>) -> Response {
    if let Err(refusal) = hub.throttles.anonymous_request(origin.address) {
        return reply::error(&refusal);
    }
    let asked = async { tokio::try_join!(hub.fleet.apply(|_, _| ()), hub.store.newest_event()) };
    match tokio::time::timeout(HEALTH_DEADLINE, asked).await {
        Ok(Ok(_)) => "ok\n".into_response(),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "the hub's storage fails; its log says why\n").into_response(),
    }
}
