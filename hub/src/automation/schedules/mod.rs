//! Job files that run by cron.

mod operations;
mod prepare;
mod rows;
mod runner;

pub(crate) use rows::{schedule_on, stop_all_of};
pub(crate) use runner::Runner;

use crate::access::Access;
use crate::access::people::People;
use crate::access::secrets::Secrets;
use crate::fleet::{Dispatcher, JobStore};
use crate::jobs::Submitter;
use crate::repos::Repositories;
use crate::storage::db::{Db, StoreResult};
use jiff::Timestamp;
use muster_common::base::ids::Name;
use muster_common::base::keyed_lock::KeyedLock;
use rows::SchedulePlan;
use std::sync::Arc;
use tokio::sync::Notify;

pub(crate) struct Schedules {
    db: Db,
    access: Arc<Access>,
    people: People,
    secrets: Arc<Secrets>,
    repositories: Arc<Repositories>,
    store: JobStore,
    fleet: Dispatcher,
    submitter: Arc<Submitter>,
    /// When this hub began to lead.
    began_at: Timestamp,
    changed: Notify,
    /// It is locked while a firing submits, so that no job follows the schedule's removal.
    submitting: KeyedLock<Name>,
}

impl Schedules {
    #[expect(clippy::too_many_arguments, reason = "each is a handle of another type")]
    pub(crate) fn new(
        db: Db,
        access: Arc<Access>,
        people: People,
        secrets: Arc<Secrets>,
        repositories: Arc<Repositories>,
        store: JobStore,
        fleet: Dispatcher,
        submitter: Arc<Submitter>,
    ) -> Self {
        let (began_at, changed, submitting) = (crate::clock::now(), Notify::new(), KeyedLock::default());
        Self {
            db,
            access,
            people,
            secrets,
            repositories,
            store,
            fleet,
            submitter,
            began_at,
            changed,
            submitting,
        }
    }

    /// Moves the values of variables out of a schedule's jobs, and encrypts them.
    fn seal_plan(&self, plan: &mut SchedulePlan) -> StoreResult<()> {
        plan.sealed_env =
            plan.specs.iter().map(|spec| self.secrets.seal_variables(spec)).collect::<Result<_, _>>()?;
        plan.specs.iter_mut().flat_map(|spec| spec.env.values_mut()).for_each(String::clear);
        Ok(())
    }

    /// Does that for the schedules of an earlier release. Returns whether there were any.
    pub(crate) async fn seal_outdated(&self) -> StoreResult<bool> {
        let mut outdated = self.schedules().await?;
        outdated.retain(|row| row.plan.sealed_env.is_empty());
        for row in &mut outdated {
            self.seal_plan(&mut row.plan)?;
            self.save_plan(row).await?;
        }
        Ok(!outdated.is_empty())
    }
}
