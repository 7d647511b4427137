//! The audit log's rows.

use super::AuditLog;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{Row, Statement, sql};
use jiff::Timestamp;
use muster_common::base::ids::Name;
use muster_common::fleet::audit::{Outcome, Via};
use muster_common::fleet::role::Role;
use muster_proto::v1::{AuditEntry, ListAuditRequest};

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

pub(super) fn upsert(row: &AuditRow) -> Statement {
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

/// Whether an entry is about a row of `teams`. What an outsider has tried in vain is not, since it tells of them.
const IS_ABOUT_THE_TEAM: &str = "audit.at >= teams.created_at
    AND (outcome = 'ok' OR actor IN (SELECT person FROM team_members WHERE team = teams.name))
    AND CASE
        WHEN action LIKE 'team.%' THEN target = teams.name
        WHEN action LIKE 'job.%' THEN EXISTS (SELECT 1 FROM jobs JOIN job_summaries USING (sequence)
                WHERE jobs.id = target AND team = teams.name)
            OR EXISTS (SELECT 1 FROM removed_jobs WHERE removed_jobs.id = target AND team = teams.name)
        WHEN action LIKE 'repository.%' THEN EXISTS (SELECT 1 FROM repositories
            WHERE repositories.id = target AND team = teams.name)
        WHEN action LIKE 'context.%' THEN EXISTS (SELECT 1 FROM repositories
            WHERE team = teams.name AND detail LIKE '%repository=' || repositories.id || '%')
        WHEN action LIKE 'node.%' THEN EXISTS (SELECT 1 FROM principals
            WHERE kind = 'node' AND principals.name = target AND team = teams.name)
        WHEN substr(action, 1, 7) IN ('secret.', 'schedul', 'trigger', 'campaig')
            THEN substr(target, 1, length(teams.name) + 1) = teams.name || '.'
        ELSE FALSE END";

impl AuditLog {
    #[cfg(test)]
    pub(crate) async fn page(&self, filter: &ListAuditRequest, most: u32) -> StoreResult<Vec<AuditEntry>> {
        self.page_of(None, filter, most).await
    }

    /// Newest first. With teams, only the entries about those.
    pub(crate) async fn page_of(
        &self,
        teams: Option<&[&Name]>,
        filter: &ListAuditRequest,
        most: u32,
    ) -> StoreResult<Vec<AuditEntry>> {
        let query = sql("SELECT * FROM audit WHERE id < $1 AND at >= $2
             AND ($3 IS NULL OR actor = $3)
             AND ($4 IS NULL OR action = $4 OR substr(action, 1, length($4) + 1) = $4 || '.')
             AND ($5 IS NULL OR substr(target, 1, length($5)) = $5)
             AND ($6 IS NULL OR outcome = $6)");
        let query = query.integer(filter.before.and_then(|id| i64::try_from(id).ok()).unwrap_or(i64::MAX));
        let texts = [&filter.actor, &filter.action, &filter.target, &filter.outcome].map(Option::as_ref);
        let query = texts
            .into_iter()
            .fold(query.integer(filter.since_at.unwrap_or(i64::MIN)), Statement::optional_text);
        let query = match teams {
            Some(teams) => {
                let query =
                    query.then("AND EXISTS (SELECT 1 FROM teams WHERE teams.name IN").then_list(teams);
                query.then(format!("AND {IS_ABOUT_THE_TEAM})"))
            }
            None => query,
        };
        self.db.all(query.then("ORDER BY id DESC LIMIT ?").integer(most), entry).await
    }

    /// The newest stays, so that no id is given twice.
    pub(crate) async fn free(&self, before: Timestamp) -> StoreResult<()> {
        let delete = sql("DELETE FROM audit WHERE id < COALESCE(
                (SELECT id FROM audit WHERE at >= $1 ORDER BY id LIMIT 1), (SELECT MAX(id) FROM audit))");
        self.db.write(vec![delete.integer(before.as_millisecond())]).await
    }
}
