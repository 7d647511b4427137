//! Rows of webhooks.

use super::Webhooks;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Row, Value, sql};
use jiff::Timestamp;
use muster_common::base::ids::Name;
use muster_common::json::events::{Topic, WebhookFormat};
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub(crate) struct WebhookRow {
    pub id: String,
    /// A personal one's is `OWNER/NAME`.
    pub name: String,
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
    /// Set if it gets only the events of that team.
    #[serde(default)]
    pub team: Option<Name>,
    #[serde(default)]
    pub is_personal: bool,
    /// A cron expression and its time zone.
    #[serde(default)]
    pub digest: Option<(String, String)>,
}

impl WebhookPlan {
    pub(super) fn wants(&self, status: &muster_proto::v1::event::Status) -> bool {
        (self.topics.is_empty() || self.topics.contains(&Topic::of(status)))
            && (self.states.is_empty()
                || self.states.iter().any(|state| state == muster_common::json::events::state(status)))
    }
}

impl WebhookRow {
    /// The name may have passed to somebody else since.
    pub(super) fn is_of(&self, person: &crate::access::people::Principal) -> bool {
        self.plan.is_personal
            && self.plan.added_by == person.name
            && self.plan.added_at.as_millisecond() >= person.owns_since
    }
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
    #[serde(default)]
    pub digest_at: Option<Timestamp>,
}

fn webhook(row: &Row) -> StoreResult<WebhookRow> {
    Ok(WebhookRow {
        id: row.get("id")?,
        name: row.get("name")?,
        plan: row.json("plan")?,
        sealed: row.get("sealed")?,
        progress: row.json("progress")?,
    })
}

impl Webhooks {
    pub(super) async fn add_webhook(&self, row: &WebhookRow) -> StoreResult<()> {
        let insert = sql(
            "INSERT INTO webhooks (id, name, plan, sealed, progress) VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
        );
        let insert = insert.text(&row.id).text(&row.name).text(serde_json::to_string(&row.plan)?);
        let insert = insert.value(Value::Bytes(Some(row.sealed.clone())));
        let taken = format!("a webhook is named {0} already; `muster webhook rm {0}` removes it", row.name);
        self.db.write(vec![insert.text(serde_json::to_string(&row.progress)?).or_conflict(taken)]).await
    }

    pub(super) async fn rows(&self) -> StoreResult<Vec<WebhookRow>> {
        self.db.all(sql("SELECT * FROM webhooks ORDER BY name"), webhook).await
    }

    pub(super) async fn save_webhook_progress(&self, row: &WebhookRow) -> StoreResult<()> {
        let update = sql("UPDATE webhooks SET progress = $1 WHERE id = $2");
        self.db.write(vec![update.text(serde_json::to_string(&row.progress)?).text(&row.id)]).await
    }

    pub(super) async fn remove_webhook(&self, id: &str) -> StoreResult<()> {
        self.db.write(vec![sql("DELETE FROM webhooks WHERE id = $1").text(id)]).await
    }
}
