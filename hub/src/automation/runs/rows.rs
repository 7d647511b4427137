//! Rows of automations and their runs.

use super::{Automation, Automations, Run};
use crate::storage::Db;
use crate::storage::db::engine::{Row, Statement, Value, sql};
use crate::storage::db::{StoreResult, timestamp};
use jiff::Timestamp;
use muster_common::agent::usage::Money;
use muster_common::base::ids::{JobId, Name, RepositoryId};
use muster_common::json::AutomationState;
use muster_proto::v1::AutomationStatus;
use muster_proto::v1::event::Status;

const MAX_FOR_ONE_OWNER: u32 = 1000;

fn automation(row: &Row) -> StoreResult<Automation> {
    Ok(Automation {
        id: row.get("id")?,
        name: row.parsed("name")?,
        owner: row.parsed("owner")?,
        state: row.parsed("state")?,
        reason: row.get("reason")?,
        budget: Money(row.number("budget")?),
        created_at: timestamp(row.get("created_at")?)?,
        resumed_at: timestamp(row.get("resumed_at")?)?,
        plan: row.json("plan")?,
        progress: row.json("progress")?,
    })
}

fn run(row: &Row) -> StoreResult<Run> {
    let decided_at = row.get::<Option<i64>>("decided_at")?.map(timestamp).transpose()?;
    Ok(Run {
        id: row.parsed("id")?,
        position: row.get("position")?,
        repository: row.parsed("repository")?,
        state: row.parsed("state")?,
        is_open: row.get("is_open")?,
        job: row.optional("job")?,
        decided: decided_at.zip(Some(row.get("has_failed")?)),
        record: row.json("record")?,
    })
}

pub(crate) fn stop_all_of(owner: &Name) -> Statement {
    let update = "UPDATE automations SET state = 'stopped', reason = 'its owner was revoked' WHERE owner = $1 AND state IN ('active', 'paused')";
    sql(update).text(owner)
}

pub(crate) async fn trigger_on(db: &Db, id: &RepositoryId) -> StoreResult<Option<Name>> {
    let mut all = db.all(sql("SELECT * FROM automations ORDER BY name"), automation).await?.into_iter();
    Ok(all.find(|one| one.repository() == Some(id)).map(|one| one.name))
}

impl Automation {
    fn event(&self) -> Status {
        let status = AutomationStatus {
            name: self.name.to_string(),
            state: self.state.to_string(),
            reason: self.reason.clone(),
            owner: self.owner.to_string(),
            repository: self.repository().map(ToString::to_string),
            created_at: self.created_at.as_millisecond(),
            team: self.plan.team.clone().map(String::from),
        };
        if self.is_trigger() { Status::Trigger(status) } else { Status::Campaign(status) }
    }

    /// It fails its whole write once the automation is removed.
    pub(in crate::automation) fn save_progress(&self) -> StoreResult<Statement> {
        let update = sql("UPDATE automations SET progress = $2 WHERE id = $1").text(&self.id);
        Ok(update.text(serde_json::to_string(&self.progress)?).or_conflict("it has been removed"))
    }
}

impl Run {
    fn with_columns(&self, statement: Statement) -> StoreResult<Statement> {
        let statement = statement
            .text(&self.id)
            .text(self.state)
            .value(Value::Boolean(self.is_open))
            .optional_text(self.job.as_ref());
        Ok(statement
            .value(Value::Boolean(self.decided.is_some_and(|(_, has_failed)| has_failed)))
            .value(Value::Integer(self.decided.map(|(at, _)| at.as_millisecond())))
            .text(serde_json::to_string(&self.record)?))
    }

    /// It does nothing for a cause that has a run already.
    pub(in crate::automation) fn insert(&self, automation: &Automation) -> StoreResult<Statement> {
        let insert = sql(
            "INSERT INTO automation_runs (id, state, is_open, job, has_failed, decided_at, record, automation, position, repository, subject)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) ON CONFLICT DO NOTHING",
        );
        let insert =
            self.with_columns(insert)?.text(&automation.id).integer(self.position).text(&self.repository);
        Ok(insert.optional_text(self.record.on_forge.as_ref().map(|own| own.subject)))
    }

    /// One that a later run has closed stays so.
    fn update(&self) -> StoreResult<Statement> {
        self.with_columns(sql(
            "UPDATE automation_runs SET state = $2, is_open = $3, job = $4, has_failed = $5, decided_at = $6, record = $7 WHERE id = $1 AND is_open",
        ))
    }
}

impl Automations {
    pub(in crate::automation) async fn insert(&self, new: &Automation, runs: &[Run]) -> StoreResult<()> {
        let Automation { id, name, owner, .. } = new;
        let insert = sql(
            "INSERT INTO automations (id, name, owner, state, budget, created_at, resumed_at, plan, progress)
             VALUES ($1, $2, $3, 'active', $4, $5, $5, $6, $7) ON CONFLICT DO NOTHING",
        );
        let insert = insert
            .text(id)
            .text(name)
            .text(owner)
            .integer(new.budget.0 as i64)
            .integer(new.created_at.as_millisecond());
        let insert =
            insert.text(serde_json::to_string(&new.plan)?).text(serde_json::to_string(&new.progress)?);
        let within_limit = sql(
            "UPDATE automations SET owner = $2 WHERE id = $1 AND (SELECT COUNT(*) FROM automations WHERE owner = $2) <= $3",
        );
        let mut statements = vec![
            insert
                .or_conflict(format!("a trigger or a campaign is named {name} already; choose another name")),
            (within_limit.text(id).text(owner).integer(MAX_FOR_ONE_OWNER)).or_conflict(format!(
                "{owner} has {MAX_FOR_ONE_OWNER} triggers and campaigns, which is the most; remove one first"
            )),
        ];
        statements.extend(runs.iter().map(|run| run.insert(new)).collect::<StoreResult<Vec<_>>>()?);
        self.events.write(statements, vec![new.event()]).await?;
        self.changed.send_replace(());
        Ok(())
    }

    /// A conflict if somebody else has changed its state since it was read.
    pub(in crate::automation) async fn set_state(
        &self,
        one: &mut Automation,
        state: AutomationState,
        reason: Option<String>,
    ) -> StoreResult<()> {
        let update = sql(
            "UPDATE automations SET state = $3, reason = $4, budget = $5, resumed_at = $6 WHERE id = $1 AND state = $2",
        );
        let update = update.text(&one.id).text(one.state).text(state).optional_text(reason.as_ref());
        let update = update.integer(one.budget.0 as i64).integer(one.resumed_at.as_millisecond());
        let is_news = std::mem::replace(&mut one.state, state) != state;
        one.reason = reason;
        let conflict = format!("{} has just changed; try again", one.name);
        self.events
            .write(vec![update.or_conflict(conflict)], Vec::from_iter(is_news.then(|| one.event())))
            .await
    }

    pub(super) async fn delete(&self, one: &Automation) -> StoreResult<()> {
        let tables =
            [("automations", "id"), ("automation_runs", "automation"), ("seen_issues", "automation")];
        self.db
            .write(
                tables
                    .map(|(table, column)| {
                        sql(format!("DELETE FROM {table} WHERE {column} = $1")).text(&one.id)
                    })
                    .into(),
            )
            .await
    }

    pub(in crate::automation) async fn all(&self) -> StoreResult<Vec<Automation>> {
        self.db.all(sql("SELECT * FROM automations ORDER BY name"), automation).await
    }

    pub(super) async fn named(&self, name: &Name) -> StoreResult<Option<Automation>> {
        self.db.one(sql("SELECT * FROM automations WHERE name = $1").text(name), automation).await
    }

    pub(super) async fn with_id(&self, id: &str) -> StoreResult<Option<Automation>> {
        self.db.one(sql("SELECT * FROM automations WHERE id = $1").text(id), automation).await
    }

    /// The ids of those that have work to do.
    pub(super) async fn at_work(&self) -> StoreResult<Vec<String>> {
        let query = sql("SELECT id FROM automations WHERE state IN ('active', 'paused')
             OR (state <> 'stopped' AND EXISTS (SELECT 1 FROM automation_runs WHERE automation = automations.id AND is_open))");
        self.db.all(query, |row| row.get(0)).await
    }

    pub(super) async fn is_at_work(&self, one: &Automation) -> StoreResult<bool> {
        Ok(match one.state {
            AutomationState::Active | AutomationState::Paused => true,
            AutomationState::Stopped => false,
            AutomationState::Done | AutomationState::Cancelled => {
                !self.runs_of(one, "AND is_open LIMIT 1").await?.is_empty()
            }
        })
    }

    /// `rest` follows a condition, and comes from no caller.
    pub(in crate::automation) async fn runs_of(&self, one: &Automation, rest: &str) -> StoreResult<Vec<Run>> {
        self.db
            .all(sql("SELECT * FROM automation_runs WHERE automation = $1").text(&one.id).then(rest), run)
            .await
    }

    pub(in crate::automation) async fn open_runs(&self, one: &Automation) -> StoreResult<Vec<Run>> {
        self.runs_of(one, "AND is_open ORDER BY position").await
    }

    pub(in crate::automation) async fn has_run(&self, id: &JobId) -> StoreResult<bool> {
        Ok(self
            .db
            .one(sql("SELECT 1 FROM automation_runs WHERE id = $1").text(id), |_| Ok(()))
            .await?
            .is_some())
    }

    /// The same owner's earlier runs on the issue, newest first.
    pub(in crate::automation) async fn runs_before(
        &self,
        one: &Automation,
        later: &Run,
    ) -> StoreResult<Vec<Run>> {
        let query = sql("SELECT * FROM automation_runs WHERE repository = $1 AND subject = $2 AND position < $3
             AND automation IN (SELECT id FROM automations WHERE owner = $4) ORDER BY position DESC LIMIT 100");
        let query = query
            .text(&later.repository)
            .optional_text(later.record.on_forge.as_ref().map(|own| own.subject));
        self.db.all(query.integer(later.position).text(&one.owner), run).await
    }

    /// The latest run that stands for one of these jobs, or began with it.
    pub(in crate::automation) async fn run_with(
        &self,
        jobs: &[String],
    ) -> StoreResult<Option<(Automation, Run)>> {
        let query = sql("SELECT * FROM automation_runs WHERE job IN")
            .then_list(jobs)
            .then("OR id IN")
            .then_list(jobs);
        let found = self
            .db
            .one(query.then("ORDER BY position DESC LIMIT 1"), |row| {
                Ok((row.get::<String>("automation")?, run(row)?))
            })
            .await?;
        let Some((id, run)) = found else { return Ok(None) };
        Ok(self.with_id(&id).await?.map(|automation| (automation, run)))
    }

    /// For a run whose job somebody has retried, or whose pull request somebody has reopened.
    pub(in crate::automation) async fn reopen(&self, run: &Run, job: &JobId) -> StoreResult<()> {
        let update = sql("UPDATE automation_runs SET is_open = TRUE, job = $2 WHERE id = $1 AND NOT is_open");
        self.db.write(vec![update.text(&run.id).text(job)]).await?;
        self.changed.send_replace(());
        Ok(())
    }

    /// `read` is the run as it was last read or saved.
    pub(in crate::automation) async fn save_run(&self, run: &Run, read: &mut Run) -> StoreResult<()> {
        let text =
            |run: &Run| serde_json::to_string(&(run.state, run.is_open, &run.job, run.decided, &run.record));
        if text(run)? != text(read)? {
            self.db.write(vec![run.update()?]).await?;
            read.clone_from(run);
        }
        Ok(())
    }

    /// Whether each of the latest runs since then has failed, newest first.
    pub(in crate::automation) async fn failures_since(
        &self,
        one: &Automation,
        since: Timestamp,
        most: u32,
    ) -> StoreResult<Vec<bool>> {
        let query = sql(
            "SELECT has_failed FROM automation_runs WHERE automation = $1 AND decided_at >= $2 ORDER BY decided_at DESC LIMIT $3",
        );
        self.db.all(query.text(&one.id).integer(since.as_millisecond()).integer(most), |row| row.get(0)).await
    }
}
