//! The audit log's rows. An entry waits in memory until a write takes it along, so a submit needs no flush for it.

use super::engine::{Row, Statement, sql};
use super::{Store, StoreResult};
use jiff::Timestamp;
use muster_common::base::ids::Name;
use muster_common::fleet::audit::{Outcome, Via};
use muster_common::fleet::role::Role;
use muster_proto::v1::{AuditEntry, ListAuditRequest};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::sync::Notify;

/// So many wait only while the database takes no writes, and so no changes either.
const MAX_WAITING: usize = 50_000;

#[derive(Clone)]
pub(crate) struct AuditRow {
    pub id: i64,
    pub at: i64,
    pub actor: Name,
    pub role: Role,
    pub through: Via,
    pub api_token: Option<String>,
    pub action: &'static str,
    pub target: String,
    pub detail: String,
    pub outcome: Outcome,
}

#[derive(Default)]
pub(super) struct AuditQueue {
    last_id: AtomicI64,
    waiting: Mutex<BTreeMap<i64, Arc<AuditRow>>>,
    filled: Notify,
}

impl AuditQueue {
    fn waiting(&self) -> MutexGuard<'_, BTreeMap<i64, Arc<AuditRow>>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn upsert(row: &AuditRow) -> Statement {
    sql("INSERT INTO audit (id, at, actor, role, through, api_token, action, target, detail, outcome)
         VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
         ON CONFLICT (id) DO UPDATE SET target = excluded.target, outcome = excluded.outcome
         WHERE audit.outcome = 'unknown'")
    .integer(row.id)
    .integer(row.at)
    .text(&row.actor)
    .text(row.role)
    .text(row.through)
    .optional_text(row.api_token.as_ref())
    .text(row.action)
    .text(&row.target)
    .text(&row.detail)
    .text(row.outcome)
}

fn entry(row: &Row) -> StoreResult<AuditEntry> {
    Ok(AuditEntry {
        id: row.number("id")?,
        at: row.get("at")?,
        actor: row.get("actor")?,
        role: row.get("role")?,
        through: row.get("through")?,
        api_token: row.get("api_token")?,
        action: row.get("action")?,
        target: row.get("target")?,
        detail: row.get("detail")?,
        outcome: row.get("outcome")?,
    })
}

impl Store {
    /// Must come before the first entry.
    pub(super) async fn count_audit_entries(&self) -> StoreResult<()> {
        let last =
            self.readers.total(sql("SELECT COALESCE(MAX(id), 0) FROM audit"), |row| row.get(0)).await?;
        self.audit.last_id.store(last, Ordering::Relaxed);
        Ok(())
    }

    pub(crate) fn next_audit_id(&self) -> i64 {
        self.audit.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Adds an entry, or gives one its outcome. It is on disk with the next change to the fleet, or the next flush.
    pub(crate) fn queue_audit(&self, row: AuditRow) {
        let mut waiting = self.audit.waiting();
        waiting.insert(row.id, row.into());
        if waiting.len() > MAX_WAITING {
            waiting.pop_first();
        }
        self.audit.filled.notify_one();
    }

    /// Returns once an entry has been queued since the last call.
    pub(crate) async fn audit_queued(&self) {
        self.audit.filled.notified().await
    }

    pub(crate) async fn flush_audit(&self) -> StoreResult<()> {
        self.write_with_audit(Vec::new()).await
    }

    /// An entry waits until it is written, so whatever write comes after it was queued either has it or follows it.
    pub(crate) async fn write_with_audit(&self, mut statements: Vec<Statement>) -> StoreResult<()> {
        let rows: Vec<_> = self.audit.waiting().values().cloned().collect();
        statements.extend(rows.iter().map(|row| upsert(row)));
        if !statements.is_empty() {
            self.writer.write(statements).await?;
        }
        let mut waiting = self.audit.waiting();
        for row in rows {
            if waiting.get(&row.id).is_some_and(|latest| Arc::ptr_eq(latest, &row)) {
                waiting.remove(&row.id);
            }
        }
        Ok(())
    }

    /// Newest first.
    pub(crate) async fn audit(&self, filter: &ListAuditRequest, most: u32) -> StoreResult<Vec<AuditEntry>> {
        let query = sql("SELECT * FROM audit WHERE id < $1 AND at >= $2
             AND ($3 IS NULL OR actor = $3)
             AND ($4 IS NULL OR action = $4 OR substr(action, 1, length($4) + 1) = $4 || '.')
             AND ($5 IS NULL OR substr(target, 1, length($5)) = $5)
             AND ($6 IS NULL OR outcome = $6)
             ORDER BY id DESC LIMIT $7");
        let query = query.integer(filter.before.and_then(|id| i64::try_from(id).ok()).unwrap_or(i64::MAX));
        let texts = [&filter.actor, &filter.action, &filter.target, &filter.outcome].map(Option::as_ref);
        let query = texts
            .into_iter()
            .fold(query.integer(filter.since_at.unwrap_or(i64::MIN)), Statement::optional_text);
        self.readers.all(query.integer(most), entry).await
    }

    /// The newest stays, so that no id is given twice.
    pub(crate) async fn free_audit(&self, before: Timestamp) -> StoreResult<()> {
        let delete = sql("DELETE FROM audit WHERE id < COALESCE(
                (SELECT id FROM audit WHERE at >= $1 ORDER BY id LIMIT 1), (SELECT MAX(id) FROM audit))");
        self.writer.write(vec![delete.integer(before.as_millisecond())]).await
    }
}
