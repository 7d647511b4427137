//! The addresses of all the hubs that share a database. Tokens, the leader's certificate and nodes' streams carry them.

use super::db::engine::sql;
use super::db::{Db, StoreResult};
use crate::background::Background;
use muster_common::client::address_book;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

pub(crate) const REPEAT_EVERY: Duration = Duration::from_secs(3600);
const POLL: Duration = Duration::from_secs(1);
const MAX_ADDRESSES: i64 = 32;

pub(crate) struct HubAddresses {
    db: Db,
    own: Vec<String>,
    authority_sha256: String,
    /// It stays empty on SQLite.
    shared: watch::Sender<Vec<String>>,
}

impl HubAddresses {
    pub(crate) fn new(db: Db, own: Vec<String>, authority_sha256: String) -> Self {
        Self { db, own, authority_sha256, shared: watch::Sender::default() }
    }

    /// This hub's own come first.
    pub(crate) fn all(&self) -> Vec<String> {
        address_book::joined(&self.own, &self.shared.borrow())
    }

    pub(crate) fn watch(&self) -> watch::Receiver<Vec<String>> {
        self.shared.subscribe()
    }

    /// Only for PostgreSQL, as is the next. An address that nobody repeats is forgotten after a week.
    pub(crate) async fn announce(&self) -> StoreResult<()> {
        let upsert = "INSERT INTO hub_addresses (address, seen_at) VALUES ($1, now())
            ON CONFLICT (address) DO UPDATE SET seen_at = now()";
        let forget = sql("DELETE FROM hub_addresses WHERE seen_at < now() - interval '7 days'");
        self.db
            .write(self.own.iter().map(|address| sql(upsert).text(address)).chain([forget]).collect())
            .await?;
        self.refresh().await
    }

    pub(crate) fn keep_current(self: &Arc<Self>, background: &mut Background) {
        let (reader, writer) = (self.clone(), self.clone());
        background.repeat("reading the hubs' addresses", POLL, POLL, move || {
            let addresses = reader.clone();
            async move { Ok(addresses.refresh().await?) }
        });
        background.repeat("announcing this hub", REPEAT_EVERY, REPEAT_EVERY, move || {
            let addresses = writer.clone();
            async move { Ok(addresses.announce().await?) }
        });
    }

    async fn refresh(&self) -> StoreResult<()> {
        let query =
            "SELECT address FROM (SELECT address FROM hub_addresses ORDER BY seen_at DESC LIMIT $1) AS latest
            ORDER BY address";
        let all = self.db.all(sql(query).integer(MAX_ADDRESSES), |row| row.get(0)).await?;
        if all != *self.shared.borrow() {
            address_book::note(&self.authority_sha256, &all);
            self.shared.send_replace(all);
        }
        Ok(())
    }
}
