//! Renews the node's short-lived certificate.

use crate::base::hub_client::HubClient;
use crate::base::identity::Identity;
use anyhow::Result;
use jiff::Timestamp;
use muster_common::base::backoff::Backoff;
use muster_common::base::home::Home;
use muster_common::client::connect;
use std::time::Duration;
use tonic::{Code, Status};

/// Timers stand still while a machine sleeps, so the clock on the wall is looked at this often.
const MAX_NAP: Duration = Duration::from_secs(10);

/// Renews at once, and then each time that half of the certificate's life is over. It returns only when the hub has
/// revoked the node.
pub(crate) async fn keep_fresh(hub: &HubClient, identity: &Identity, home: &Home) {
    let mut backoff = Backoff::default();
    loop {
        match renew(hub, identity, home).await {
            Ok(lifetime) => {
                backoff = Backoff::default();
                let (since, half) = (Timestamp::now(), lifetime / 2);
                while Timestamp::now().duration_since(since).unsigned_abs() < half {
                    tokio::time::sleep(half.min(MAX_NAP)).await;
                }
            }
            Err(error) => {
                match error.downcast_ref::<Status>() {
                    Some(status) if status.code() == Code::Unauthenticated => return,
                    // The link says that the hub is away.
                    Some(status) if connect::is_transient(status) => {}
                    _ => tracing::warn!("cannot renew the certificate: {error:#}"),
                }
                backoff.pause().await;
            }
        }
    }
}

async fn renew(hub: &HubClient, identity: &Identity, home: &Home) -> Result<Duration> {
    let mut credentials = identity.credentials.clone();
    let lifetime = credentials.renew().await?;
    hub.use_credentials(&credentials)?;
    // Read afresh, since `muster up` may have changed the hub's address or the node itself.
    if let Some(mut stored) =
        Identity::load(home)?.filter(|stored| stored.credentials.key_pem == credentials.key_pem)
    {
        stored.credentials.certificate_pem = credentials.certificate_pem;
        if let Err(error) = stored.store(home) {
            tracing::warn!("{error:#}");
        }
    }
    Ok(lifetime)
}
