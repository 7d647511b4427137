//! Rows of forges.

use super::{ForgeUrl, Forges};
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Row, Value, sql};
use muster_common::base::ids::Name;
use muster_common::job::publish::ForgeKind;
use muster_proto::v1 as proto;

pub(crate) struct ForgeRow {
    pub url: ForgeUrl,
    pub kind: ForgeKind,
    pub account: String,
    /// Set for a GitHub App, whose private key takes the token's place.
    pub app_id: Option<u64>,
    pub sealed_token: Vec<u8>,
    pub added_by: Name,
    pub added_at: i64,
}

fn forge(row: &Row) -> StoreResult<ForgeRow> {
    Ok(ForgeRow {
        url: row.parsed("url")?,
        kind: row.parsed("kind")?,
        account: row.get("account")?,
        app_id: row.get::<Option<i64>>("app_id")?.map(i64::unsigned_abs),
        sealed_token: row.get("sealed_token")?,
        added_by: row.parsed("added_by")?,
        added_at: row.get("added_at")?,
    })
}

impl From<ForgeRow> for proto::Forge {
    fn from(ForgeRow { url, kind, account, added_by, added_at, app_id, .. }: ForgeRow) -> Self {
        Self {
            url: url.to_string(),
            kind: kind.to_string(),
            account,
            added_by: added_by.into(),
            added_at,
            app_id,
        }
    }
}

impl Forges {
    pub(super) async fn save(&self, row: &ForgeRow) -> StoreResult<()> {
        let upsert = sql(
            "INSERT INTO forges (url, kind, account, sealed_token, added_by, added_at, app_id) VALUES ($1, $2, $3, $4, $5, $6, $7)
             ON CONFLICT (url) DO UPDATE SET kind = excluded.kind, app_id = excluded.app_id, account = excluded.account,
                 sealed_token = excluded.sealed_token, added_by = excluded.added_by, added_at = excluded.added_at",
        );
        let upsert = upsert.text(&row.url).text(row.kind).text(&row.account);
        let upsert = upsert.value(Value::Bytes(Some(row.sealed_token.clone())));
        self.db
            .write(vec![
                upsert
                    .text(&row.added_by)
                    .integer(row.added_at)
                    .value(Value::Integer(row.app_id.map(|id| id as i64))),
            ])
            .await
    }

    pub(crate) async fn rows(&self) -> StoreResult<Vec<ForgeRow>> {
        self.db.all(sql("SELECT * FROM forges ORDER BY url"), forge).await
    }

    pub(super) async fn delete(&self, url: &ForgeUrl) -> StoreResult<()> {
        let absent = format!("there is no forge {url}; `muster forge list` shows them");
        self.db.write(vec![sql("DELETE FROM forges WHERE url = $1").text(url).or_conflict(absent)]).await
    }
}
