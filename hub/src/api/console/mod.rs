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
mod route;
mod session;
mod sign_in;
mod submit;
mod usage;
mod view;

use super::Hub;
use axum::Router;
use problem::Problem;
use route::{get, get_and_post, post};
use std::sync::Arc;

pub(super) fn routes(hub: &Arc<Hub>) -> Router<Arc<Hub>> {
    Router::new()
        .route("/", get_and_post(inbox::show, inbox::act))
        .route("/overview", get(overview::show))
        .route("/campaigns", get(automation::campaigns::list))
        .route("/campaigns/{name}", get_and_post(automation::campaigns::show, automation::campaigns::act))
        .route("/triggers/{name}", post(automation::triggers::act))
        .route("/live", get(live::stream))
        .route("/jobs", get(jobs::list))
        .route("/jobs/new", get_and_post(submit::show, submit::send))
        .route("/jobs/{id}", get(job::show_first_tab))
        .route("/jobs/{id}/{tab}", get_and_post(job::show, job::act))
        .route("/jobs/{id}/log.txt", get(log::download))
        .route("/jobs/{id}/change.patch", get(changes::download))
        .route("/jobs/{id}/image", get(changes::image))
        .route("/jobs/{id}/receipt.json", get(job::download_receipt))
        .route("/jobs/{id}/artifacts/{digest}", get(job::download_artifact))
        .route("/compare", get(compare::show))
        .route("/repositories", get_and_post(repositories::list, repositories::add))
        .route("/repositories/{id}", get_and_post(repositories::show, repositories::act))
        .route("/usage", get(usage::show))
        .route("/nodes", get(nodes::list))
        .route("/nodes/{name}", get(nodes::show))
        .route("/nodes/{name}/{action}", post(nodes::act))
        .route("/add-node", get_and_post(nodes::show_invitation, nodes::invite))
        .route("/schedules", get_and_post(admin::schedules::list, admin::schedules::remove))
        .route("/schedules/new", get_and_post(admin::schedules::show_form, admin::schedules::add))
        .route("/secrets", get_and_post(admin::secrets::list, admin::secrets::act))
        .route("/policy", get_and_post(admin::policy::show, admin::policy::act))
        .route("/forges", get_and_post(admin::forges::list, admin::forges::act))
        .route("/webhooks", get_and_post(admin::webhooks::list, admin::webhooks::act))
        .route("/people", get_and_post(admin::people::list, admin::people::act))
        .route("/audit", get(admin::audit::list))
        .route("/sign-out", post(session::sign_out))
        .route("/device", get_and_post(sign_in::show_device, sign_in::answer_device))
        .fallback(async || Problem::not_found())
        .layer(axum::middleware::from_fn_with_state(hub.clone(), session::require))
        .route("/sign-in/{secret}", get(session::sign_in))
        .merge(sign_in::open_routes())
        .route("/assets/{name}", get(assets::serve))
}
