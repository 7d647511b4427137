//! The web console.

mod admin;
mod assets;
mod automation;
mod changes;
mod compare;
mod form;
mod inbox;
mod job;
mod jobs;
mod live;
mod log;
mod media;
mod nodes;
mod overview;
mod problem;
mod repositories;
mod session;
mod sign_in;
mod submit;
mod usage;
mod view;

use super::Hub;
use axum::Router;
use axum::routing::{get, post};
use problem::Problem;
use std::sync::Arc;

pub(super) fn routes(hub: &Arc<Hub>) -> Router<Arc<Hub>> {
    Router::new()
        .route("/", get(inbox::show).post(inbox::act))
        .route("/overview", get(overview::show))
        .route("/campaigns", get(automation::campaigns::list))
        .route("/campaigns/{name}", get(automation::campaigns::show).post(automation::campaigns::act))
        .route("/triggers/{name}", post(automation::triggers::act))
        .route("/live", get(live::stream))
        .route("/jobs", get(jobs::list))
        .route("/jobs/new", get(submit::show).post(submit::send))
        .route("/jobs/{id}", get(job::show_first_tab))
        .route("/jobs/{id}/{tab}", get(job::show).post(job::act))
        .route("/jobs/{id}/log.txt", get(log::download))
        .route("/jobs/{id}/change.patch", get(changes::download))
        .route("/jobs/{id}/image", get(changes::image))
        .route("/jobs/{id}/receipt.json", get(job::download_receipt))
        .route("/jobs/{id}/artifacts/{digest}", get(job::download_artifact))
        .route("/compare", get(compare::show))
        .route("/repositories", get(repositories::list).post(repositories::add))
        .route("/repositories/{id}", get(repositories::show).post(repositories::act))
        .route("/usage", get(usage::show))
        .route("/nodes", get(nodes::list))
        .route("/nodes/{name}", get(nodes::show))
        .route("/nodes/{name}/{action}", post(nodes::act))
        .route("/add-node", get(nodes::show_invitation).post(nodes::invite))
        .route("/schedules", get(admin::schedules::list).post(admin::schedules::remove))
        .route("/schedules/new", get(admin::schedules::show_form).post(admin::schedules::add))
        .route("/secrets", get(admin::secrets::list).post(admin::secrets::act))
        .route("/policy", get(admin::policy::show).post(admin::policy::act))
        .route("/forges", get(admin::forges::list).post(admin::forges::act))
        .route("/webhooks", get(admin::webhooks::list).post(admin::webhooks::act))
        .route("/people", get(admin::people::list).post(admin::people::act))
        .route("/audit", get(admin::audit::list))
        .route("/sign-out", post(session::sign_out))
        .route("/device", get(sign_in::show_device).post(sign_in::answer_device))
        .fallback(async || Problem::not_found())
        .layer(axum::middleware::from_fn_with_state(hub.clone(), session::require))
        .route("/sign-in/{secret}", get(session::sign_in))
        .merge(sign_in::open_routes())
        .route("/assets/{name}", get(assets::serve))
}
