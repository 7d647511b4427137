//! Rows of API tokens and webhooks.

use crate::storage::store::engine::{Row, Statement, Value, sql};
use crate::storage::store::{Store, StoreResult};
use jiff::Timestamp;
use muster_common::base::ids::Name;
use muster_common::json::events::{Topic, WebhookFormat};
use muster_proto::v1::ApiToken;
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub(crate) struct WebhookRow {
    pub id: String,
    pub name: Name,
    pub plan: WebhookPlan,
    pub sealed: Vec<u8>,
    pub progress: WebhookProgress,
}

/// A stored format, as is the next: add fields, with defaults.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct WebhookPlan {
    pub origin: String,
    pub format: WebhookFormat,
    pub topics: Vec<Topic>,
    pub states: Vec<String>,
    pub added_by: Name,
    pub added_at: Timestamp,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct WebhookProgress {
    /// The last event that is dealt with.
    pub cursor: u64,
    pub delivered: u64,
    pub dropped: u64,
    /// The tries that have failed in a row.
    pub failures: u32,
    pub last_error: Option<String>,
    pub retry_at: Option<Timestamp>,
}

fn api_token(row: &Row) -> StoreResult<ApiToken> {
    Ok(ApiToken {
        id: row.get("id")?,
        name: row.get("name")?,
        owner: row.get("owner")?,
        role: row.get("role")?,
        created_at: row.get("created_at")?,
        expires_at: row.get("expires_at")?,
        all_repositories: row.get("all_repositories")?,
    })
}

fn webhook(row: &Row) -> StoreResult<WebhookRow> {
    Ok(WebhookRow {
        id: row.get("id")?,
        name: row.parsed("name")?,
        plan: row.json("plan")?,
        sealed: row.get("sealed")?,
        progress: row.json("progress")?,
    })
}

pub(crate) fn forget_api_tokens(owner: &Name) -> Statement {
    sql("DELETE FROM api_tokens WHERE owner = $1").text(owner)
}

impl Store {
    pub(crate) async fn add_api_token(&self, token: &ApiToken, secret_sha256: &str) -> StoreResult<()> {
        let expired = sql("DELETE FROM api_tokens WHERE owner = $1 AND expires_at <= $2");
        // A token that came just after its owner was revoked would work again for the next person of that name.
        let insert = sql(
            "INSERT INTO api_tokens (id, secret_sha256, name, owner, role, created_at, expires_at)
             SELECT $1, $2, $3, $4, $5, $6, $7 FROM principals WHERE kind = 'person' AND name = $4 AND NOT revoked",
        );
        let insert = insert.text(&token.id).text(secret_sha256).text(&token.name).text(&token.owner);
        let insert = insert.text(&token.role).integer(token.created_at).integer(token.expires_at);
        let insert = insert.or_conflict(format!("{} has been revoked", token.owner));
        self.writer.write(vec![insert, expired.text(&token.owner).integer(token.created_at)]).await
    }

    /// Those that have not expired, of one person or of all.
    pub(crate) async fn api_tokens(
        &self,
        owner: Option<&Name>,
        now: Timestamp,
    ) -> StoreResult<Vec<ApiToken>> {
        let query = sql(
            "SELECT * FROM api_tokens WHERE ($1 IS NULL OR owner = $1) AND expires_at > $2 ORDER BY created_at",
        );
        self.readers.all(query.optional_text(owner).integer(now.as_millisecond()), api_token).await
    }

    /// Whether or not it has expired. Revoking a person deletes theirs.
    pub(crate) async fn api_token(&self, secret_sha256: &str) -> StoreResult<Option<ApiToken>> {
        self.readers
            .one(sql("SELECT * FROM api_tokens WHERE secret_sha256 = $1").text(secret_sha256), api_token)
            .await
    }

    pub(crate) async fn remove_api_token(&self, id: &str) -> StoreResult<()> {
        let delete = sql("DELETE FROM api_tokens WHERE id = $1").text(id);
        self.writer.write(vec![delete.or_conflict("the token is gone already")]).await
    }

    pub(crate) async fn add_webhook(&self, row: &WebhookRow) -> StoreResult<()> {
        let insert = sql(
            "INSERT INTO webhooks (id, name, plan, sealed, progress) VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
        );
        let insert = insert.text(&row.id).text(&row.name).text(serde_json::to_string(&row.plan)?);
        let insert = insert.value(Value::Bytes(Some(row.sealed.clone())));
        let taken = format!("a webhook is named {0} already; `muster webhook rm {0}` removes it", row.name);
        self.writer.write(vec![insert.text(serde_json::to_string(&row.progress)?).or_conflict(taken)]).await
    }

    pub(crate) async fn webhooks(&self) -> StoreResult<Vec<WebhookRow>> {
        self.readers.all(sql("SELECT * FROM webhooks ORDER BY name"), webhook).await
    }

    pub(crate) async fn save_webhook_progress(&self, row: &WebhookRow) -> StoreResult<()> {
        let update = sql("UPDATE webhooks SET progress = $1 WHERE id = $2");
        self.writer.write(vec![update.text(serde_json::to_string(&row.progress)?).text(&row.id)]).await
    }

    pub(crate) async fn remove_webhook(&self, id: &str) -> StoreResult<()> {
        self.writer.write(vec![sql("DELETE FROM webhooks WHERE id = $1").text(id)]).await
    }
}
