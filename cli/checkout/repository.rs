//! Finds the hub's repository that a person means by a folder, a URL or the start of an id.

use super::Checkout;
use crate::client::Client;
use anyhow::{Result, bail};
use muster_common::base::ids;
use muster_common::base::text::quoted;
use muster_common::git::url;
use muster_proto::v1::OpenRequest;
use muster_proto::v1::open_request::Identity;
use std::path::Path;

pub(crate) async fn resolve(client: &Client, repo: Option<&str>) -> Result<String> {
    match repo.filter(|given| !Path::new(given).exists()).map(str::to_ascii_lowercase) {
        Some(prefix) if ids::is_id_prefix(&prefix) => find(client, &prefix).await,
        _ => open(client, repo).await,
    }
}

async fn find(client: &Client, prefix: &str) -> Result<String> {
    ids::check_long_enough_to_act(prefix)?;
    let mut ids = client
        .all_repositories()
        .await?
        .into_iter()
        .map(|found| found.id)
        .filter(|id| id.starts_with(prefix));
    match (ids.next(), ids.next()) {
        (Some(id), None) => Ok(id),
        (Some(one), Some(other)) => {
            bail!("{} starts both {one} and {other}; give more of it", quoted(prefix))
        }
        (None, _) => {
            bail!("{} is not a folder, and starts no repository's id; see `muster repo list`", quoted(prefix))
        }
    }
}

/// The id of the repository that the caller's jobs from that checkout or URL belong to.
pub(crate) async fn open(client: &Client, place: Option<&str>) -> Result<String> {
    let place = place.unwrap_or(".");
    let (identity, folder) = if url::is_remote(place) && !Path::new(place).exists() {
        // The canonical spelling, so that no password leaves this machine.
        (Identity::RemoteUrl(format!("https://{}", url::check_fetchable(place)?)), None)
    } else {
        let path = Path::new(place.strip_prefix("file://").unwrap_or(place));
        let checkout = Checkout::open(path, "run this in a checkout, or give a path or a URL").await?;
        (checkout.identity(&checkout.resolve(None).await?).await?, checkout.name)
    };
    Ok(client
        .repositories()
        .open(OpenRequest { identity: Some(identity), folder })
        .await?
        .into_inner()
        .repository)
}
