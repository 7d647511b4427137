//! Watches each pull request that the hub has published to, until it is merged or has long been closed.

mod replies;
mod rounds;

use super::Automations;
use super::triggers::Sighting;
use crate::background::{Task, Workers};
use crate::publishing::{Lineage, PullRow};
use crate::repos::Destination;
use crate::repos::forge::{Pull, PullState, RetryAt};
use crate::storage::db::engine::{Value, sql};
use crate::storage::db::{StoreError, StoreResult};
use jiff::{SignedDuration, Timestamp};
use muster_common::Result;
use muster_common::base::ids::{CommitId, JobId};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;

const MAX_AT_ONCE: usize = 8;
/// However many there are, the hub looks at about ten in a second, for the sake of a forge that sets no limit.
const PAUSE_FOR_EACH: Duration = Duration::from_millis(100);
/// One that has long been quiet is looked at this many times less often.
const MAX_SLOWING: u32 = 20;
const AFTER_A_REFUSAL: Duration = Duration::from_secs(3600);
/// For this long a closed one may be reopened.
const WATCHED_WHEN_CLOSED: SignedDuration = SignedDuration::from_hours(14 * 24);

/// What the hub remembers between two looks. This is a stored format: add fields, with defaults.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Memory {
    sighting: Option<Sighting>,
    /// It is written before the round's job is submitted.
    round: Option<replies::Round>,
    waiting: Option<rounds::Waiting>,
    /// The feedback for which no round could start.
    passed_over: Option<String>,
    /// The head and the target's tip, and whether they have a conflict that no round has had.
    merge: Option<(CommitId, CommitId, bool)>,
    /// The head, and when it was first seen.
    head: Option<(CommitId, Timestamp)>,
    merge_asked_for: Option<CommitId>,
    /// How often in a row the forge has refused that.
    merge_refusals: u32,
    /// The key of the latest note.
    noted: Option<String>,
}

/// One look at one pull request.
struct Look<'a> {
    automations: &'a Automations,
    row: &'a PullRow,
    memory: &'a mut Memory,
    destination: Destination,
    lineage: Lineage,
    pull: Pull,
}

pub(crate) struct Watcher {
    automations: Arc<Automations>,
    looks: Workers<JobId>,
}

impl Watcher {
    pub(crate) fn new(automations: Arc<Automations>) -> Self {
        Self { automations, looks: Workers::default() }
    }
}

impl Task for Watcher {
    async fn run_once(&mut self) -> Result<Duration> {
        let (db, mut pause) = (&self.automations.db, self.automations.settings.poll_every);
        let next = sql(
            "SELECT branch_of, due_at FROM pull_requests WHERE due_at IS NOT NULL ORDER BY due_at LIMIT $1",
        );
        for (branch_of, due) in db
            .all(next.integer(2 * MAX_AT_ONCE as i64), |row| {
                Ok((row.parsed::<JobId>(0)?, row.get::<i64>(1)?))
            })
            .await?
        {
            if let Ok(left @ 1..) = u64::try_from(due - crate::clock::now().as_millisecond()) {
                pause = pause.min(Duration::from_millis(left));
            } else if self.looks.busy().len() < MAX_AT_ONCE {
                let (automations, span) =
                    (self.automations.clone(), tracing::info_span!("pull request", branch = %branch_of));
                self.looks.start(branch_of.clone(), span, async move {
                    Box::pin(automations.watch(&branch_of)).await
                });
            }
        }
        Ok(pause)
    }

    async fn woken(&mut self) {
        self.looks.one_ended().await;
    }
}

impl Automations {
    async fn watch(&self, branch_of: &JobId) -> Result<()> {
        let query = sql("SELECT * FROM pull_requests WHERE branch_of = $1").text(branch_of);
        let Some((row, mut memory)) =
            self.db.one(query, |row| Ok((PullRow::read(row)?, row.json("record")?))).await?
        else {
            return Ok(());
        };
        let (looked, every) = (Box::pin(self.look(&row, &mut memory)).await, self.settings.poll_every);
        let watched: u32 = self
            .db
            .total(sql("SELECT COUNT(*) FROM pull_requests WHERE due_at IS NOT NULL"), |row| row.number(0))
            .await?;
        let after =
            |pause: Duration| crate::clock::now().checked_add(pause.max(PAUSE_FOR_EACH * watched)).ok();
        let due = match looked {
            Ok(pause) => pause.and_then(after),
            Err(fault) if fault.is_transient() || matches!(fault.cause(), Some(StoreError::Conflict(_))) => {
                tracing::info!(url = %row.url, "the hub will look again: {fault}");
                after(every).max(fault.cause().map(|RetryAt(time)| *time))
            }
            Err(refusal) => {
                tracing::warn!(url = %row.url, "{refusal}");
                after(AFTER_A_REFUSAL.min(every * 10 * MAX_SLOWING))
            }
        };
        // A push that came meanwhile has set another time.
        let update = sql("UPDATE pull_requests SET due_at = $3 WHERE branch_of = $1 AND job = $2")
            .text(branch_of)
            .text(&row.job);
        Ok(self
            .db
            .write(vec![memory.save(&row)?, update.value(Value::Integer(due.map(Timestamp::as_millisecond)))])
            .await?)
    }

    /// Returns how long to pause before the next look, if there is to be one.
    async fn look(&self, row: &PullRow, memory: &mut Memory) -> Result<Option<Duration>> {
        let Some(record) = self.store.job(&row.job).await? else { return Ok(None) };
        let Some(repository) = self.repositories.repository(&record.job.source()?.repository).await? else {
            return Ok(None);
        };
        let destination = self.repositories.destination_to_poll(&repository).await?;
        let Some(pull) = self.publisher.fetch_pull(row, &destination).await? else { return Ok(None) };
        let lineage = Lineage::of(&self.store, self.store.newest_on_branch(record).await?).await?;
        self.publisher.note_state(row, &lineage, &pull).await?;
        let (every, idle) = (self.settings.poll_every, pull.updated_at.duration_until(crate::clock::now()));
        let slowed = (idle.unsigned_abs() / MAX_SLOWING).clamp(every, every * MAX_SLOWING);
        if pull.state == PullState::Open {
            let is_busy =
                Box::pin(Look { automations: self, row, memory, destination, lineage, pull }.look_after())
                    .await?;
            return Ok(Some(if is_busy { every } else { slowed }));
        }
        let newest = &lineage.newest.job;
        if newest.cause.is_some() && !newest.state.has_ended() {
            self.cancel(&newest.id, &newest.submitter).await?;
        }
        Ok((pull.state == PullState::Closed && idle < WATCHED_WHEN_CLOSED).then_some(slowed))
    }
}

impl Memory {
    fn save(&self, row: &PullRow) -> StoreResult<crate::storage::db::engine::Statement> {
        Ok(sql("UPDATE pull_requests SET record = $2 WHERE branch_of = $1")
            .text(&row.branch_of)
            .text(serde_json::to_string(self)?))
    }
}

impl Look<'_> {
    async fn save(&self) -> Result<()> {
        Ok(self.automations.db.write(vec![self.memory.save(self.row)?]).await?)
    }
}
