//! Adding, listing and removing schedules.

use crate::access::{authorize, no_such_schedule};

use crate::access::Action;
use crate::access::people::Principal;
use crate::api::grpc::{Answer, Services};
use crate::automation::schedules::rows::{History, Plan, Remote, ScheduleRow};
use jiff::Timestamp;
use muster_common::base::cron::Timetable;
use muster_common::base::ids::{self, JobId, Name};
use muster_common::base::wire;
use muster_common::fleet::role::Role;
use muster_common::git::url;
use muster_common::job::spec::JobSpec;
use muster_common::require;
use muster_proto::v1::{self as proto, schedules_server::Schedules};
use tonic::{Request, Response, Status};

const MAX_SPECS: usize = 32;

fn describe(row: ScheduleRow, reader: &Principal) -> proto::Schedule {
    let may_read_error = reader.may(Action::ReadScheduleError, &row);
    let ScheduleRow { name, owner, plan, history, next_at, .. } = row;
    let last_error = match history.last_error {
        _ if next_at.is_none() => Some(format!("it has stopped, because {owner} was revoked")),
        // An error may quote from the repository.
        Some(_) if !may_read_error => Some(format!("it failed; {owner} or an admin can see why")),
        error => error,
    };
    let pinned = plan
        .specs
        .first()
        .and_then(|spec| spec.source.as_ref())
        .filter(|_| plan.remote.is_none() && !plan.from_target);
    proto::Schedule {
        pinned_commit: pinned.map(|source| source.commit.to_string()),
        name: name.into(),
        owner: owner.into(),
        cron: plan.cron,
        time_zone: plan.time_zone,
        next_run: next_at.map(Timestamp::as_millisecond),
        last_run: history.last_run.map(Timestamp::as_millisecond),
        last_jobs: wire::strings(history.last_jobs),
        skipped: history.skipped,
        last_skipped: history.last_skipped.map(Timestamp::as_millisecond),
        last_error,
    }
}

fn plan(request: proto::AddScheduleRequest, role: Role) -> Result<Plan, Status> {
    let proto::AddScheduleRequest {
        cron, time_zone, specs, queue, remote_url, remote_ref, from_target, ..
    } = request;
    require!((1..=MAX_SPECS).contains(&specs.len()), "a schedule has 1 to {MAX_SPECS} variants");
    let specs: Vec<JobSpec> = wire::convert_all(specs)?;
    for spec in &specs {
        require!(
            !from_target || (spec.source.is_some() && remote_url.is_none()),
            "only a schedule that has a source, and no remote, starts from a target branch"
        );
        require!(spec.after.is_none(), "a schedule cannot follow a job; take `after` out of the file");
        require!(
            remote_url.is_none() || spec.source.is_some(),
            "the schedule has a remote, and its job no source"
        );
    }
    require!(
        remote_url.as_ref().is_none_or(|given| url::without_login(given) == *given),
        "the hub would have to keep the login in this URL; take it out, and give the hub's user access with git's \
         own credentials"
    );
    let remote = remote_url.map(|url| Remote { url, reference: remote_ref });
    Ok(Plan { cron, time_zone, specs, queue, remote, from_target, role: Some(role), sealed_env: Vec::new() })
}

#[tonic::async_trait]
impl Schedules for Services {
    async fn add(&self, request: Request<proto::AddScheduleRequest>) -> Answer<proto::Schedule> {
        self.audited(Action::AddSchedule, request, |caller, request| async move {
            let (name, mut plan): (Name, _) = (request.name.parse()?, plan(request, caller.role)?);
            self.secrets.seal_plan(&mut plan)?;
            let timetable = Timetable::new(&plan.cron, &plan.time_zone)?;
            for spec in self.fresh_specs(&caller, &plan).await? {
                let id = JobId::for_request(&caller.name, &ids::random_id());
                self.check_job(self.prepare_job(&caller, id, spec, plan.queue, None).await?).await?;
            }
            let (first, owner) = (timetable.first_after(Timestamp::now())?, caller.name.clone());
            let row = ScheduleRow {
                id: ids::random_id(),
                name,
                owner,
                plan,
                history: History::default(),
                next_at: Some(first),
            };
            self.store.add_schedule(&row, first).await?;
            self.schedules.changed.notify_one();
            tracing::info!(schedule = %row.name, by = %caller.name, "added");
            Ok(Response::new(describe(row, &caller)))
        })
        .await
    }

    async fn list(
        &self,
        request: Request<proto::ListSchedulesRequest>,
    ) -> Answer<proto::ListSchedulesResponse> {
        let (caller, _) = self.admit(request, Action::ReadSchedule).await?;
        let rows =
            self.store.schedules().await?.into_iter().filter(|row| caller.may(Action::ReadSchedule, row));
        let schedules = rows.map(|row| describe(row, &caller)).collect();
        Ok(Response::new(proto::ListSchedulesResponse { schedules }))
    }

    async fn remove(
        &self,
        request: Request<proto::RemoveScheduleRequest>,
    ) -> Answer<proto::RemoveScheduleResponse> {
        self.audited(Action::RemoveSchedule, request, |caller, request| async move {
            let name: Name = request.name.try_into()?;
            let _submitting = self.schedules.submitting.lock(&name).await;
            let row = self.store.schedule(&name).await?.ok_or_else(|| no_such_schedule(name.as_str()))?;
            authorize(&caller, Action::RemoveSchedule, &row)?;
            self.store.remove_schedule(&row.id).await?;
            tracing::info!(schedule = %name, by = %caller.name, "removed");
            Ok(Response::new(proto::RemoveScheduleResponse {}))
        })
        .await
    }
}
