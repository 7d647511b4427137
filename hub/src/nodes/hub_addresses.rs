//! The addresses of all the hubs that share a database. Tokens, the leader's certificate and nodes' streams carry them.

use crate::Hub;
use crate::storage::store::{Store, StoreResult};
use muster_common::client::address_book;
use std::convert::Infallible;
use std::time::{Duration, Instant};

pub(crate) const REPEAT_EVERY: Duration = Duration::from_secs(3600);
const POLL: Duration = Duration::from_secs(1);

/// Returns every hub's addresses.
pub(crate) async fn announce(
    store: &Store,
    own: &[String],
    authority_sha256: &str,
) -> StoreResult<Vec<String>> {
    store.announce(own).await?;
    let all = store.hub_addresses().await?;
    address_book::note(authority_sha256, &all);
    Ok(all)
}

/// For the leader. A hub on SQLite has no list of hubs.
pub(crate) async fn keep_current(hub: &Hub) -> Infallible {
    if hub.settings.database.is_none() {
        return std::future::pending().await;
    }
    let mut announced_at = Instant::now();
    loop {
        tokio::time::sleep(POLL).await;
        if announced_at.elapsed() > REPEAT_EVERY && hub.store.announce(&hub.advertised).await.is_ok() {
            announced_at = Instant::now();
        }
        if let Ok(all) = hub.store.hub_addresses().await
            && all != *hub.hub_addresses.borrow()
        {
            address_book::note(&hub.authority.sha256(), &all);
            hub.hub_addresses.send_replace(all);
        }
    }
}

impl Hub {
    /// Its own come first.
    pub(crate) fn addresses(&self) -> Vec<String> {
        address_book::joined(&self.advertised, &self.hub_addresses.borrow())
    }
}
