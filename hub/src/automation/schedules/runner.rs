//! Submits each schedule's jobs when they are due.
//!
//! A firing is written down before it makes a job, and its jobs' ids follow from the schedule and the time. So a hub
//! that is killed half way finishes that same firing, and finds whichever jobs it had made.

use crate::access::audit::AuditTarget;
use crate::access::{Action, Resource, authorize};
use crate::api::grpc::Services;
use crate::repos::Fetched;
use crate::repos::forge::ForgeError;

use crate::access::people::Principal;
use crate::automation::schedules::rows::{Plan, ScheduleRow};
use crate::storage::store::{StoreError, StoreResult};
use jiff::Timestamp;
use muster_common::base::cron::Timetable;
use muster_common::base::ids::{JobId, Name};
use muster_common::base::keyed_lock::KeyedLock;
use muster_common::base::text::shorten;
use muster_common::fleet::audit::Via;
use muster_common::job::spec::JobSpec;
use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tonic::{Code, Status};

/// A timer knows nothing of a machine's sleep, of a clock that is set, or of what another hub adds.
const MAX_NAP: Duration = Duration::from_secs(10);
const FETCH_DEADLINE: Duration = Duration::from_secs(30 * 60);

pub(crate) struct ScheduleRunner {
    began_at: Timestamp,
    pub(crate) changed: Notify,
    /// Held while a firing submits, so that no job follows the schedule's removal.
    pub(crate) submitting: KeyedLock<Name>,
}

impl Default for ScheduleRunner {
    fn default() -> Self {
        Self { began_at: Timestamp::now(), changed: Notify::new(), submitting: KeyedLock::default() }
    }
}

impl Services {
    /// Each firing has a task of its own, so that a slow remote holds up no other schedule.
    pub(crate) async fn run_schedules(&self) -> Infallible {
        let (mut firings, mut names) = (JoinSet::new(), HashMap::new());
        loop {
            let times = self.store.schedule_times().await.inspect_err(|error| tracing::error!("{error}"));
            let (now, mut nap) = (Timestamp::now(), MAX_NAP);
            for (name, due) in times.unwrap_or_default() {
                if due > now {
                    nap = nap.min(now.duration_until(due).unsigned_abs());
                } else if !names.values().any(|firing| *firing == name) {
                    names.insert(firings.spawn(self.clone().fire_or_pause(name.clone())).id(), name);
                }
            }
            tokio::select! {
                () = tokio::time::sleep(nap) => {}
                () = self.schedules.changed.notified() => {}
                Some(ended) = firings.join_next_with_id() => {
                    names.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
                }
            }
        }
    }

    async fn fire_or_pause(self, name: Name) {
        if let Err(error @ StoreError::Failed(_)) = self.fire(&name).await {
            tracing::error!(schedule = %name, "{error}");
            tokio::time::sleep(MAX_NAP).await;
        }
    }

    async fn fire(&self, name: &Name) -> StoreResult<()> {
        let Some(mut row) = self.store.schedule(name).await? else { return Ok(()) };
        let now = Timestamp::now();
        let Some(due) = row.next_at.filter(|due| *due <= now) else { return Ok(()) };
        let timetable = match Timetable::new(&row.plan.cron, &row.plan.time_zone) {
            Ok(timetable) => timetable,
            // This hub lacks the time zone. The firing stays due until it has it.
            Err(fault) => {
                row.history.last_error = Some(fault.to_string());
                self.store.advance_schedule(&mut row, due).await?;
                return Err(StoreError::failed(fault));
            }
        };
        let may_have_fired = std::mem::take(&mut row.history.is_restored) && due < self.schedules.began_at;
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
            self.store.advance_schedule(&mut row, time).await?;
            self.run_firing(&mut row, time, timetable.next_after(time).unwrap_or(Timestamp::MAX)).await?;
            row.history.is_firing = false;
        }
        self.store.advance_schedule(&mut row, timetable.next_after(time).unwrap_or(Timestamp::MAX)).await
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
        let refusal = match self.submit_missing(row, &ids).await {
            Err(status) if status.code() == Code::Unavailable => {
                return Err(StoreError::failed(status.message()));
            }
            // The run is owed until the next one is due.
            Err(status)
                if matches!(ForgeError::from(status.clone()), ForgeError::Transient { .. })
                    && Timestamp::now() < next =>
            {
                row.history.last_error =
                    Some(format!("at {time}: {}; the hub keeps trying", shorten(status.message(), 4000)));
                self.store.advance_schedule(row, time).await?;
                return Err(StoreError::failed(status.message()));
            }
            submitted => submitted.err(),
        };
        // Revoking cancels a person's jobs, and may have come just before these.
        if self.store.person(&row.owner).await?.is_none_or(|owner| owner.revoked) {
            let owner = row.owner.clone();
            self.fleet.apply(move |fleet, now| fleet.cancel_all_of(&owner, &owner, now)).await?;
            return self.store.stop_schedules_of(&row.owner).await;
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
            refusal.map(|refusal| format!("at {time}: {}", shorten(refusal.message(), 4000)));
        row.history
            .last_error
            .iter()
            .for_each(|error| tracing::warn!(schedule = %row.name, "failed {error}"));
        Ok(())
    }

    async fn submit_missing(&self, row: &ScheduleRow, ids: &[JobId]) -> Result<(), Status> {
        let owner = self.store.person(&row.owner).await?.filter(|owner| !owner.revoked);
        let mut owner = owner.ok_or_else(|| Status::unauthenticated("its owner was revoked"))?;
        owner.role = row.plan.role.map_or(owner.role, |role| role.min(owner.role));
        authorize(&owner, Action::SubmitJob, Resource::Hub)?;
        let specs = self.fresh_specs(&owner, &row.plan).await?;
        let group = ids.first().filter(|_| ids.len() > 1).map(|first| first.as_str().parse()).transpose()?;
        for (id, spec) in ids.iter().zip(specs) {
            if self.store.ownership(id).await?.is_none() {
                let spec = JobSpec { group: group.clone(), ..spec };
                let prepared = self.prepare_job(&owner, id.clone(), spec, row.plan.queue, None).await;
                // Once `schedule rm` has answered, the schedule submits nothing more.
                let _submitting = self.schedules.submitting.lock(&row.name).await;
                if self
                    .store
                    .schedule(&row.name)
                    .await?
                    .is_none_or(|now| now.id != row.id || now.next_at.is_none())
                {
                    return Ok(());
                }
                let subject = AuditTarget::named(id).with("schedule", Some(&row.name));
                let entry = self.entry(&owner, Via::Schedule.into(), Action::SubmitJob.name(), subject).await;
                self.recorded(entry, async {
                    self.store_job(prepared?).await.map(|_| tonic::Response::new(()))
                })
                .await?;
            }
        }
        Ok(())
    }

    /// The plan's jobs, on the commit that its remote or its target branch has now.
    pub(crate) async fn fresh_specs(&self, owner: &Principal, plan: &Plan) -> Result<Vec<JobSpec>, Status> {
        let specs = plan
            .specs
            .iter()
            .zip(&plan.sealed_env)
            .map(|(spec, sealed)| self.secrets.with_variables(spec, sealed.as_ref()));
        let mut specs = specs.collect::<StoreResult<Vec<_>>>()?;
        for spec in specs.iter_mut().filter(|_| plan.from_target) {
            let Some(source) = &mut spec.source else { continue };
            let base = spec.publish.as_ref().and_then(|publish| publish.base.as_ref());
            let repository = self.usable_repository(owner, source.repository.as_str()).await?;
            let destination = self.destination(&repository).await?;
            let (_, Fetched { commit, refs, .. }) =
                destination.fetch_start(self, base, &source.omit, owner).await?;
            (source.commit, source.refs, source.snapshot) = (commit, refs, None);
        }
        let Some(remote) = &plan.remote else { return Ok(specs) };
        let mut sources: Vec<_> = specs.iter_mut().filter_map(|spec| spec.source.as_mut()).collect();
        // Somebody who was taken off its list would otherwise get a repository of their own, without its defaults.
        for source in &sources {
            self.usable_repository(owner, source.repository.as_str()).await?;
        }
        let omit = sources.first().map(|source| source.omit.clone()).unwrap_or_default();
        let fetch = self.repositories.fetch_remote(
            &remote.url,
            remote.reference.as_deref(),
            &omit,
            owner,
            &self.forges,
        );
        let fetched = tokio::time::timeout(FETCH_DEADLINE, fetch).await;
        let Fetched { repository, commit, refs } =
            fetched.map_err(|_| Status::aborted("fetching the repository took too long"))??;
        for source in &mut sources {
            (source.repository, source.commit, source.snapshot) = (repository.clone(), commit.clone(), None);
            source.refs = refs.clone();
        }
        Ok(specs)
    }
}
