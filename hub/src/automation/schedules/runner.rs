//! Submits each schedule's jobs when they are due.
//!
//! A firing is written down before it makes a job, and its jobs' ids follow from the schedule and the time. So a hub
//! that is killed half way finishes that same firing, and finds whichever jobs it had made.

use super::Schedules;
use crate::access::audit::AuditTarget;
use crate::access::{Action, Actor, RequestInfo, Resource, authorize};
use crate::background::{Task, Workers};
use crate::repos::Fetched;
use muster_common::job::Job;
use muster_common::job::cause::{Cause, CauseKind};
use std::sync::Arc;

use muster_common::Error;

use crate::access::people::Principal;
use crate::automation::schedules::rows::{SchedulePlan, ScheduleRow};
use crate::storage::db::{StoreError, StoreResult};
use jiff::Timestamp;
use muster_common::base::cron::Timetable;
use muster_common::base::ids::{JobId, Name};
use muster_common::base::text::shorten;
use muster_common::fleet::audit::Via;
use muster_common::job::spec::JobSpec;
use std::time::Duration;

/// A timer knows nothing of a machine's sleep, of a clock that is set, or of what another hub adds.
const MAX_PAUSE: Duration = Duration::from_secs(10);
const FETCH_DEADLINE: Duration = Duration::from_secs(30 * 60);

/// Each firing has a worker of its own, so that a slow remote holds up no other schedule.
pub(crate) struct Runner {
    schedules: Arc<Schedules>,
    firings: Workers<Name>,
}

impl Runner {
    pub(crate) fn new(schedules: Arc<Schedules>) -> Self {
        Self { schedules, firings: Workers::default() }
    }
}

impl Task for Runner {
    async fn run_once(&mut self) -> Result<Duration, Error> {
        let times = self.schedules.schedule_times().await?;
        let (now, mut pause) = (crate::clock::now(), MAX_PAUSE);
        for (name, due) in times {
            if due > now {
                pause = pause.min(now.duration_until(due).unsigned_abs());
                continue;
            }
            let schedules = self.schedules.clone();
            self.firings.start(name.clone(), tracing::info_span!("firing", schedule = %name), async move {
                match Box::pin(schedules.fire(&name)).await {
                    // The schedule was removed or stopped meanwhile.
                    Err(StoreError::Conflict(_)) => Ok(()),
                    fired => Ok(fired?),
                }
            });
        }
        Ok(pause)
    }

    async fn woken(&mut self) {
        tokio::select! {
            () = self.schedules.changed.notified() => {}
            () = self.firings.one_ended() => {}
        }
    }
}

impl Schedules {
    async fn fire(&self, name: &Name) -> StoreResult<()> {
        let Some(mut row) = self.schedule(name).await? else { return Ok(()) };
        let now = crate::clock::now();
        let Some(due) = row.next_at.filter(|due| *due <= now) else { return Ok(()) };
        let timetable = match Timetable::new(&row.plan.cron, &row.plan.time_zone) {
            Ok(timetable) => timetable,
            // This hub lacks the time zone. The firing stays due until it has it.
            Err(fault) => {
                row.history.last_error = Some(fault.to_string());
                self.advance_schedule(&mut row, due).await?;
                return Err(StoreError::failed(fault));
            }
        };
        let may_have_fired = std::mem::take(&mut row.history.is_restored) && due < self.began_at;
        row.history.is_firing &= !may_have_fired;
        let time = if row.history.is_firing { due } else { timetable.catch_up(due, now) };
        if may_have_fired || !row.history.is_firing && self.has_unended(&row.history.last_jobs).await? {
            let why = if may_have_fired {
                "it may have run since the backup"
            } else {
                "its last job has not ended"
            };
            tracing::info!(schedule = %name, %time, "skipped, because {why}");
            row.history.skipped += 1;
            row.history.last_skipped = Some(time);
        } else {
            row.history.is_firing = true;
            self.advance_schedule(&mut row, time).await?;
            Box::pin(self.run_firing(&mut row, time, timetable.next_after(time).unwrap_or(Timestamp::MAX)))
                .await?;
            row.history.is_firing = false;
        }
        self.advance_schedule(&mut row, timetable.next_after(time).unwrap_or(Timestamp::MAX)).await
    }

    async fn has_unended(&self, jobs: &[JobId]) -> StoreResult<bool> {
        for id in jobs {
            if self.store.job(id).await?.is_some_and(|record| !record.job.state.has_ended()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Puts the outcome in the row's history. If storage fails, the firing is left to be tried again.
    async fn run_firing(&self, row: &mut ScheduleRow, time: Timestamp, next: Timestamp) -> StoreResult<()> {
        let id = |variant| JobId::for_request(&row.owner, &format!("schedule {} {time} {variant}", row.id));
        let ids: Vec<_> = (0..row.plan.specs.len()).map(id).collect();
        let refusal = match Box::pin(self.submit_missing(row, &ids)).await {
            Err(status) if status.kind() == muster_common::Kind::Unavailable => {
                return Err(StoreError::failed(status.to_string()));
            }
            // The run is owed until the next one is due.
            Err(status) if status.is_transient() && crate::clock::now() < next => {
                row.history.last_error =
                    Some(format!("at {time}: {}; the hub keeps trying", shorten(&status.to_string(), 4000)));
                self.advance_schedule(row, time).await?;
                return Err(StoreError::failed(status.to_string()));
            }
            submitted => submitted.err(),
        };
        // Revoking cancels a person's jobs, and may have come just before these.
        if self.people.person(&row.owner).await?.is_none_or(|owner| owner.revoked && !owner.has_lapsed()) {
            let owner = row.owner.clone();
            self.fleet.apply(move |fleet, now| fleet.cancel_all_of(&owner, &owner, now)).await?;
            return self.stop_schedules_of(&row.owner).await;
        }
        let mut made = Vec::new();
        for id in &ids {
            made.extend(self.store.job(id).await?.map(|_| id.clone()));
        }
        // A firing that is taken up again may fail to fetch, and have all its jobs already.
        let refusal = refusal.filter(|_| made != ids);
        if !made.is_empty() {
            (row.history.last_run, row.history.last_jobs) = (Some(time), made);
        }
        row.history.last_error =
            refusal.map(|refusal| format!("at {time}: {}", shorten(&refusal.to_string(), 4000)));
        row.history
            .last_error
            .iter()
            .for_each(|error| tracing::warn!(schedule = %row.name, "failed {error}"));
        Ok(())
    }

    async fn submit_missing(&self, row: &ScheduleRow, ids: &[JobId]) -> Result<(), Error> {
        let owner = self.people.person(&row.owner).await?;
        let mut owner = owner.ok_or_else(|| Error::unauthenticated("its owner was revoked"))?.active()?;
        muster_common::refuse_unless!(owner.may(Action::AddSchedule, row), "its owner has left its team");
        owner.role = row.plan.role.map_or(owner.role, |role| role.min(owner.role));
        authorize(&owner, Action::SubmitJob, Resource::Hub)?;
        let owner = &self.access.act_as(owner, RequestInfo::internal(Via::Schedule));
        let specs = Box::pin(self.fresh_specs(owner, &row.plan)).await?;
        let group = ids.first().filter(|_| ids.len() > 1).map(|first| first.as_str().parse()).transpose()?;
        let mut variants = Vec::new();
        for (id, spec) in ids.iter().zip(specs) {
            if self.store.ownership(id).await?.is_none() {
                variants.push(self.submit_variant(owner, row, id, JobSpec { group: group.clone(), ..spec }));
            }
        }
        self.submitter.all_or_none(owner, variants).await.map(drop)
    }

    async fn submit_variant(
        &self,
        owner: &Actor,
        row: &ScheduleRow,
        id: &JobId,
        spec: JobSpec,
    ) -> Result<Job, Error> {
        let prepared = self.submitter.prepare_job(owner, id.clone(), spec, row.plan.queue).await;
        // Once `schedule rm` has answered, the schedule submits nothing more.
        let _submitting = self.submitting.lock(&row.name).await;
        if self.schedule(&row.name).await?.is_none_or(|now| now.id != row.id || now.next_at.is_none()) {
            return Err(Error::aborted("the schedule was removed or stopped"));
        }
        let target = AuditTarget::named(id).with("schedule", Some(&row.name));
        owner
            .audited(Action::SubmitJob, target, async {
                self.submitter.store_job(prepared?.caused_by(Cause::of(CauseKind::Schedule, &row.name))).await
            })
            .await
    }

    /// The plan's jobs, on the commit that its remote or its target branch has now.
    pub(crate) async fn fresh_specs(
        &self,
        owner: &Principal,
        plan: &SchedulePlan,
    ) -> Result<Vec<JobSpec>, Error> {
        let specs = plan
            .specs
            .iter()
            .zip(&plan.sealed_env)
            .map(|(spec, sealed)| self.secrets.with_variables(spec, sealed.as_ref()));
        let mut specs = specs.collect::<StoreResult<Vec<_>>>()?;
        for spec in specs.iter_mut().filter(|_| plan.from_target) {
            let Some(source) = &mut spec.source else { continue };
            let base = spec.publish.as_ref().and_then(|publish| publish.base.as_ref());
            let repository = self.repositories.usable_repository(owner, source.repository.as_str()).await?;
            let destination = self.repositories.destination(&repository).await?;
            let (_, Fetched { commit, refs, .. }) =
                Box::pin(destination.fetch_start(&self.repositories, base, &source.omit, owner)).await?;
            (source.commit, source.refs, source.snapshot) = (commit, refs, None);
        }
        let Some(remote) = &plan.remote else { return Ok(specs) };
        let mut sources: Vec<_> = specs.iter_mut().filter_map(|spec| spec.source.as_mut()).collect();
        // Somebody who was taken off its list would otherwise get a repository of their own, without its defaults.
        for source in &sources {
            self.repositories.usable_repository(owner, source.repository.as_str()).await?;
        }
        let omit = sources.first().map(|source| source.omit.clone()).unwrap_or_default();
        let fetch = self.repositories.fetch_remote(&remote.url, remote.reference.as_deref(), &omit, owner);
        let fetched = tokio::time::timeout(FETCH_DEADLINE, fetch).await;
        let Fetched { repository, commit, refs } =
            fetched.map_err(|_| Error::aborted("fetching the repository took too long"))??;
        for source in &mut sources {
            (source.repository, source.commit, source.snapshot) = (repository.clone(), commit.clone(), None);
            source.refs = refs.clone();
        }
        Ok(specs)
    }
}
