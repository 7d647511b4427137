//! Commands that set up repositories and forges.

pub(crate) mod forge;
mod github_app;
pub(crate) mod init;
pub(crate) mod repo;

use crate::client::Client;
use crate::ui::output;
use anyhow::Result;
use muster_common::base::wire;
use muster_common::job::grant;
use muster_common::job::publish::ForgeKind;
use muster_proto::v1::{AddForgeRequest, Forge};

fn bare(url: &str) -> String {
    url.rsplit("://").next().unwrap_or_default().trim_end_matches('/').to_lowercase()
}

/// The kind that the host's name starts with.
fn kind_by_name(url: &str) -> Option<ForgeKind> {
    bare(url).split('.').next()?.parse().ok()
}

/// Has the hub check the token with its forge, and store it.
async fn add_forge(client: &Client, url: String, kind: String, typed_token: &str) -> Result<Forge> {
    let token = grant::clean_value("TOKEN", typed_token)?;
    send_forge(client, AddForgeRequest { url, kind, token, ..Default::default() }).await
}

async fn send_forge(client: &Client, request: AddForgeRequest) -> Result<Forge> {
    let added = client.publishing().add_forge(request).await?.into_inner();
    added.warnings.iter().for_each(|warning| output::say(&format!("warning: {warning}")));
    Ok(wire::required(added.forge, "forge")?)
}
