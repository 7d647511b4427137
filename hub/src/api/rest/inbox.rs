//! The routes for the inbox.

use super::call::Call;
use super::fields::Nothing;
use super::reply;
use super::route::Route;
use muster_common::fleet::role::Role::{Submitter, Viewer};
use muster_common::json;
use muster_proto::v1::InboxEntry;

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Whose {
    /// Also what you may see of other teams
    #[serde(default)]
    all: bool,
}

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::new(
            "GET /inbox",
            "list_inbox",
            Viewer,
            "List what needs a person, at most 200 entries",
            async |call: Call, Whose { all }| {
                let (entries, _) = call.hub.inbox.list(&call.caller, all).await?;
                reply::array(&Vec::from_iter(entries.into_iter().map(InboxEntry::from)), json::InboxEntry::of)
            },
        ),
        Route::new(
            "POST /inbox/{id}/dismiss",
            "dismiss_entry",
            Submitter,
            "Take an entry out of the inbox",
            async |call: Call, _: Nothing| {
                reply::json(json::Settled::of(&call.hub.inbox.dismiss(&call.caller, &call.id).await?))
            },
        ),
        Route::new(
            "POST /jobs/{id}/reject",
            "reject_job",
            Submitter,
            "Turn its result down, and close its pull request",
            async |call: Call, _: Nothing| {
                reply::json(json::Settled::of(&call.hub.inbox.reject(&call.caller, &call.id).await?))
            },
        ),
    ]
}
