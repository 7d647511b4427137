//! What hubs that share a PostgreSQL database must agree on.

use super::engine::{Statement, sql};
use super::{Db, StoreError, StoreResult};
use muster_common::config::settings::Settings;

pub(crate) struct ClusterSettings {
    /// The last leader's [`Settings::fleet_wide`].
    pub settings: String,
    /// Once it has, no hub may begin another.
    pub has_place_for_blobs: bool,
}

/// For a hub whose blobs have their place.
pub(super) fn update(settings: &Settings) -> Statement {
    sql("UPDATE accord SET settings = $1, has_place_for_blobs = TRUE").text(settings.fleet_wide())
}

impl Db {
    pub(crate) async fn cluster_settings(&self) -> StoreResult<ClusterSettings> {
        let rows = self.all(sql("SELECT settings, has_place_for_blobs FROM accord"), |row| {
            Ok(ClusterSettings { settings: row.get(0)?, has_place_for_blobs: row.get(1)? })
        });
        rows.await?.pop().ok_or_else(|| StoreError::Refused("the table `accord` has lost its row".into()))
    }

    pub(crate) async fn set_cluster_settings(&self, settings: &Settings) -> StoreResult<()> {
        self.write(vec![update(settings)]).await
    }
}
