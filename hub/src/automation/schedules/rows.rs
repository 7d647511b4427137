//! Rows about schedules. Their JSON is a stored format: add fields, with defaults.

use super::Schedules;
use crate::access::Resource;
use crate::access::ownership::Ownership;
use crate::storage::Db;
use crate::storage::db::engine::{Row, Statement, sql};
use crate::storage::db::{StoreResult, timestamp};

use jiff::Timestamp;
use muster_common::base::ids::{JobId, Name, RepositoryId};
use muster_common::job::spec::JobSpec;
use serde::{Deserialize, Serialize};

const MAX_FOR_ONE_OWNER: u32 = 100;

pub(crate) struct ScheduleRow {
    /// Unlike its name, this is never used again.
    pub id: String,
    pub name: Name,
    pub owner: Name,
    pub plan: SchedulePlan,
    pub history: History,
    /// The first time that is not dealt with. `None` once it has stopped.
    pub next_at: Option<Timestamp>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SchedulePlan {
    pub cron: String,
    pub time_zone: String,
    pub specs: Vec<JobSpec>,
    pub queue: bool,
    pub remote: Option<Remote>,
    /// Whether jobs that publish start from the tip of their target branch.
    pub from_target: bool,
    /// That of whoever added it, which is less than its owner's if that was an API token.
    #[serde(default)]
    pub role: Option<muster_common::fleet::role::Role>,
    /// For each of `specs`, the values of its variables.
    #[serde(default)]
    pub sealed_env: Vec<Option<String>>,
    #[serde(default)]
    pub team: Option<Name>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Remote {
    pub url: String,
    pub reference: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct History {
    /// The firing at `next_at` has begun, so some of its jobs may exist.
    pub is_firing: bool,
    pub last_run: Option<Timestamp>,
    pub last_jobs: Vec<JobId>,
    pub skipped: u64,
    pub last_skipped: Option<Timestamp>,
    pub last_error: Option<String>,
    /// It comes from a backup, and has not fired since.
    #[serde(default)]
    pub is_restored: bool,
}

impl From<&ScheduleRow> for Ownership {
    fn from(row: &ScheduleRow) -> Self {
        let source = row.plan.specs.first().and_then(|spec| spec.source.as_ref());
        // A schedule stops only when its owner is revoked, and is then nobody's.
        let since = if row.next_at.is_some() { i64::MAX } else { i64::MIN };
        Self {
            owner: row.owner.clone(),
            repository: source.map(|source| source.repository.clone()),
            since,
            team: row.plan.team.clone(),
        }
    }
}

impl<'a> From<&'a ScheduleRow> for Resource<'a> {
    fn from(row: &'a ScheduleRow) -> Self {
        Self::Schedule(&row.name, row.into())
    }
}

/// One of the schedules that run on the repository.
pub(crate) async fn schedule_on(db: &Db, id: &RepositoryId) -> StoreResult<Option<Name>> {
    let mut all = db.all(sql("SELECT * FROM schedules ORDER BY name"), schedule).await?.into_iter();
    Ok(all.find(|row| Ownership::from(row).repository.as_ref() == Some(id)).map(|row| row.name))
}

fn schedule(row: &Row) -> StoreResult<ScheduleRow> {
    Ok(ScheduleRow {
        id: row.get("id")?,
        name: row.parsed("name")?,
        owner: row.parsed("owner")?,
        plan: row.json("plan")?,
        history: row.json("history")?,
        next_at: row.get::<Option<i64>>("next_at")?.map(timestamp).transpose()?,
    })
}

/// For good: whoever is given the name later does not bring them back.
pub(crate) fn stop_all_of(owner: &Name) -> Statement {
    sql("UPDATE schedules SET next_at = NULL WHERE owner = $1").text(owner)
}

impl Schedules {
    pub(crate) async fn add_schedule(&self, row: &ScheduleRow, first: Timestamp) -> StoreResult<()> {
        let ScheduleRow { id, name, owner, plan, history, .. } = row;
        let insert = sql(
            "INSERT INTO schedules (id, name, owner, plan, history, next_at) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT DO NOTHING",
        )
        .text(id)
        .text(name)
        .text(owner)
        .text(serde_json::to_string(plan)?)
        .text(serde_json::to_string(history)?)
        .integer(first.as_millisecond())
        .or_conflict(format!(
            "a schedule is named {name} already; choose another name, or `muster schedule rm {name}`"
        ));
        let within_limit = sql(
            "UPDATE schedules SET owner = $2 WHERE id = $1 AND (SELECT COUNT(*) FROM schedules WHERE owner = $2) <= $3",
        )
        .text(id)
        .text(owner)
        .integer(MAX_FOR_ONE_OWNER)
        .or_conflict(format!("{owner} has {MAX_FOR_ONE_OWNER} schedules, which is the most; remove one first"));
        self.db.write(vec![insert, within_limit]).await
    }

    pub(crate) async fn schedules(&self) -> StoreResult<Vec<ScheduleRow>> {
        self.db.all(sql("SELECT * FROM schedules ORDER BY name"), schedule).await
    }

    pub(crate) async fn schedule(&self, name: &Name) -> StoreResult<Option<ScheduleRow>> {
        self.db.one(sql("SELECT * FROM schedules WHERE name = $1").text(name), schedule).await
    }

    /// Of those that have not stopped.
    pub(crate) async fn schedule_times(&self) -> StoreResult<Vec<(Name, Timestamp)>> {
        let query = sql("SELECT name, next_at FROM schedules WHERE next_at IS NOT NULL");
        self.db.all(query, |row| Ok((row.parsed(0)?, timestamp(row.get(1)?)?))).await
    }

    /// Saves the row's history and moves it on to `next`, unless it was removed, stopped or moved meanwhile.
    pub(crate) async fn advance_schedule(&self, row: &mut ScheduleRow, next: Timestamp) -> StoreResult<()> {
        let update = sql("UPDATE schedules SET history = $3, next_at = $4 WHERE id = $1 AND next_at = $2")
            .text(&row.id)
            .integer(row.next_at.map_or(-1, |due| due.as_millisecond()))
            .text(serde_json::to_string(&row.history)?)
            .integer(next.as_millisecond())
            .or_conflict("the schedule was removed or stopped");
        self.db.write(vec![update]).await?;
        row.next_at = Some(next);
        Ok(())
    }

    pub(crate) async fn save_plan(&self, row: &ScheduleRow) -> StoreResult<()> {
        let update = sql("UPDATE schedules SET plan = $2 WHERE id = $1").text(&row.id);
        self.db.write(vec![update.text(serde_json::to_string(&row.plan)?)]).await
    }

    pub(crate) async fn stop_schedules_of(&self, owner: &Name) -> StoreResult<()> {
        self.db.write(vec![stop_all_of(owner)]).await
    }

    pub(crate) async fn remove_schedule(&self, id: &str) -> StoreResult<()> {
        self.db.write(vec![sql("DELETE FROM schedules WHERE id = $1").text(id)]).await
    }
}
