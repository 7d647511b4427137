//! The audit log. Every operation that changes something does its work inside [`Actor::audited`].
//!
//! An entry is on disk no later than its change, with the outcome `unknown`, and gets its outcome afterwards. It holds
//! no error message, since one may repeat what the caller typed.

mod rows;
mod targets;

pub(crate) use rows::AuditRow;
pub(crate) use targets::{AuditTarget, valid_id, valid_list, valid_word};

use super::{Action, Actor, Resource, authorize};
use crate::background::Task;
use crate::storage::db::engine::sql;
use crate::storage::db::{Db, StoreResult};
use muster_common::base::text::shorten;
use muster_common::base::wire;
use muster_common::fleet::audit::Outcome;
use muster_common::fleet::role::Role;
use muster_common::{Error, Result, require};
use muster_proto::v1 as proto;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

const DEFAULT_PAGE: u32 = 100;
const MAX_PAGE: u32 = 1000;
const MAX_TEXT: usize = 500;
/// How long an entry waits for another write to take it along.
const FLUSH_DELAY: Duration = Duration::from_millis(100);

pub(crate) struct AuditLog {
    db: Db,
    last_id: AtomicI64,
}

/// When an entry reaches the disk.
#[derive(Clone, Copy, PartialEq)]
enum Writing {
    /// Before the work starts, or else the work is refused.
    First,
    /// In the same commit as the job that the work submits, so that a submit waits for one flush and not three.
    WithTheJob,
    /// Before the work, which goes ahead regardless: it is what frees a full disk.
    IfPossible,
}

impl Writing {
    fn of(action: Action) -> Self {
        match action {
            Action::SubmitJob | Action::RetryJob | Action::ContinueJob => Self::WithTheJob,
            Action::CollectGarbage | Action::CancelJob | Action::RemoveJob | Action::RemoveRepository => {
                Self::IfPossible
            }
            _ => Self::First,
        }
    }
}

impl AuditLog {
    pub(crate) async fn open(db: Db) -> StoreResult<Self> {
        let last_id = db.total(sql("SELECT COALESCE(MAX(id), 0) FROM audit"), |row| row.get(0)).await?;
        Ok(Self { db, last_id: AtomicI64::new(last_id) })
    }

    pub(crate) fn next_id(&self) -> i64 {
        self.last_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Adds an entry, or gives one its outcome. It is on disk with the next change to the fleet, or the next flush.
    pub(crate) fn queue(&self, row: &AuditRow) {
        self.db.defer(row.id, rows::upsert(row));
    }

    async fn write(&self, row: &AuditRow, writing: Writing) -> StoreResult<()> {
        self.queue(row);
        if writing == Writing::WithTheJob { Ok(()) } else { self.db.flush_deferred().await }
    }

    pub(crate) async fn list(
        &self,
        caller: &Actor,
        filter: proto::ListAuditRequest,
    ) -> Result<proto::ListAuditResponse> {
        authorize(caller, Action::ReadAudit, Resource::Hub)?;
        let limit = filter.limit.unwrap_or(DEFAULT_PAGE);
        require!((1..=MAX_PAGE).contains(&limit), "a page has 1 to {MAX_PAGE} entries");
        filter.outcome.as_deref().map(|outcome| wire::word::<Outcome>(outcome, "outcome")).transpose()?;
        // What is on disk can still be read if this fails.
        let _ = self.db.flush_deferred().await;
        let teams = (!caller.is_admin()).then(|| caller.administered_teams());
        let mut entries = self.page_of(teams.as_deref(), &filter, limit + 1).await?;
        let has_more = entries.len() > limit as usize;
        entries.truncate(limit as usize);
        let next = entries.last().map(|entry| entry.id).filter(|_| has_more);
        Ok(proto::ListAuditResponse { entries, next })
    }
}

/// Writes the entries that no other write has taken along.
pub(crate) struct Flusher(pub Db);

impl Task for Flusher {
    async fn run_once(&mut self) -> Result<Duration> {
        self.0.flush_deferred().await?;
        Ok(Duration::MAX)
    }

    async fn woken(&mut self) {
        self.0.deferred_added().await;
        tokio::time::sleep(FLUSH_DELAY).await;
    }
}

impl Actor {
    /// Checks the actor's role, and records the work. The work checks the right to whatever it finds.
    pub(crate) fn audited<T>(
        &self,
        action: Action,
        target: AuditTarget,
        work: impl Future<Output = Result<T>>,
    ) -> impl Future<Output = Result<T>> {
        self.audited_creation(action, target, |_| None, work)
    }

    /// The same for work that makes something, whose id `id_of` gives as the entry's target.
    pub(crate) async fn audited_creation<T>(
        &self,
        action: Action,
        AuditTarget { target, detail }: AuditTarget,
        id_of: fn(&T) -> Option<String>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (log, throttles) = (&self.access.audit, &self.access.throttles);
        let mut row = AuditRow {
            id: log.next_id(),
            at: crate::clock::now().as_millisecond(),
            actor: self.name.clone(),
            role: self.role,
            through: self.request.via,
            api_token: self.key.api_token.clone(),
            action: action.name(),
            target: shorten(&target, MAX_TEXT),
            detail: shorten(&detail, MAX_TEXT),
            outcome: Outcome::Unknown,
        };
        // A node may do a few things to itself that otherwise take an admin.
        if let Err(denial) = authorize(self, action, Resource::Node(self.name.as_str())) {
            if throttles.may_add_entry(&self.name) {
                log.queue(&AuditRow { outcome: Outcome::Denied, ..row });
            }
            return Err(denial);
        }
        if self.role == Role::Viewer && !throttles.may_add_entry(&self.name) {
            return Err(Error::exhausted("a viewer has made too many such calls")
                .hint("wait a minute, and try again"));
        }
        let writing = Writing::of(action);
        let answer = match log.write(&row, writing).await {
            Err(error) if writing == Writing::First => Err(error.into()),
            _ => work.await,
        };
        row.outcome = Outcome::of(&answer);
        row.target = answer.as_ref().ok().and_then(id_of).unwrap_or(row.target);
        // If this fails the entry stays queued, and the change has been made all the same.
        let _ = log.write(&row, writing).await;
        answer
    }
}
