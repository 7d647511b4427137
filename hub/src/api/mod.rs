//! The front ends: gRPC, the JSON API and the console. Each finds out who calls, and then calls the same operations.

mod console;
pub(crate) mod grpc;
pub(crate) mod http;
mod rest;

use crate::access::authority::Authority;
use crate::access::policy::Policy;
use crate::access::secrets::Secrets;
use crate::access::{Access, Actor};
use crate::automation::{Automations, Schedules, Webhooks};
use crate::jobs::{Jobs, Retention, Submitter};
use crate::nodes::{Events, Membership, NodeLinks, Nodes, Shells};
use crate::publishing::Publisher;
use crate::repos::Repositories;
use crate::repos::forge::Forges;
use crate::storage::db::StoreError;
use crate::storage::hub_addresses::HubAddresses;
use axum::middleware::{from_fn, from_fn_with_state};
use muster_common::config::settings::Settings;
use muster_common::{Error, Kind, Result};
use muster_proto::v1 as proto;
use std::sync::Arc;

/// The capabilities, for the front ends to call. It has no behaviour of its own.
pub(crate) struct Hub {
    pub access: Arc<Access>,
    pub addresses: Arc<HubAddresses>,
    pub authority: Arc<Authority>,
    pub automations: Arc<Automations>,
    pub console: http::Site,
    pub events: Arc<Events>,
    pub folder: std::path::PathBuf,
    pub forges: Arc<Forges>,
    pub inbox: crate::inbox::Inbox,
    pub jobs: Arc<Jobs>,
    pub artifacts: crate::jobs::Artifacts,
    pub links: Arc<NodeLinks>,
    pub membership: Arc<Membership>,
    pub messages: Arc<crate::jobs::Messages>,
    pub context: Arc<crate::jobs::AgentContext>,
    pub nodes: Arc<Nodes>,
    pub policy: Policy,
    pub publisher: Arc<Publisher>,
    pub repositories: Arc<Repositories>,
    pub retention: Arc<Retention>,
    pub schedules: Arc<Schedules>,
    pub secrets: Arc<Secrets>,
    pub settings: Arc<Settings>,
    pub shells: Shells,
    pub sign_in: Arc<crate::nodes::SignIn>,
    pub teams: Arc<crate::nodes::Teams>,
    pub submitter: Arc<Submitter>,
    pub webhooks: Arc<Webhooks>,
}

/// Everything that the hub serves over HTTP.
pub(crate) fn router(hub: Arc<Hub>) -> axum::Router {
    console::routes(&hub)
        .merge(rest::routes())
        .layer(from_fn_with_state(hub.clone(), http::guard::check_host))
        .layer(from_fn(http::observe::http))
        .with_state(hub)
}

async fn status(hub: &Hub, caller: &Actor) -> Result<proto::GetStatusResponse> {
    let (addresses, console_url) = (hub.addresses.all(), hub.console.url.clone());
    Ok(proto::GetStatusResponse { addresses, console_url, ..hub.nodes.status(caller).await? })
}

/// Those on the hub, and then those on nodes.
async fn all_secrets(hub: &Hub, caller: &Actor) -> Result<Vec<proto::Secret>> {
    Ok([hub.secrets.list(caller).await?, hub.nodes.secrets(caller).await?].concat())
}

/// Only the operator can mend these, and the caller may be a program that tells nobody.
fn log_if_the_hubs_fault(error: &Error) {
    if error.kind() == Kind::Internal
        || matches!(error.cause(), Some(StoreError::Failed(_) | StoreError::Refused(_)))
    {
        tracing::error!("{error}");
    }
}
