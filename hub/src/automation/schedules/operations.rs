//! Adding, listing and removing schedules.

use super::Schedules;
use crate::access::audit::AuditTarget;
use crate::access::teams::whole_name;
use crate::access::{Actor, Resource, authorize, no_such_schedule};
use crate::jobs::{Start, Task};
use crate::storage::db::StoreError;
use muster_common::Error;

use crate::access::Action;
use crate::access::people::Principal;
use crate::automation::schedules::rows::{History, Remote, SchedulePlan, ScheduleRow};
use jiff::Timestamp;
use muster_common::base::cron::Timetable;
use muster_common::base::ids::{self, JobId, Name};
use muster_common::base::wire;
use muster_common::fleet::role::Role;
use muster_common::git::url;
use muster_common::job::spec::JobSpec;
use muster_common::require;
use muster_proto::v1::{self as proto};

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
        team: plan.team.clone().map(String::from),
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

fn plan(request: proto::AddScheduleRequest, role: Role) -> Result<SchedulePlan, Error> {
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
    Ok(SchedulePlan {
        cron,
        time_zone,
        specs,
        queue,
        remote,
        from_target,
        role: Some(role),
        sealed_env: Vec::new(),
        team: None,
    })
}

impl Schedules {
    /// For a caller who has no checkout. `request` has only the schedule's name and its times.
    pub(crate) async fn add_task(
        &self,
        caller: &Actor,
        request: proto::AddScheduleRequest,
        task: Task,
    ) -> Result<proto::Schedule, Error> {
        let specs = task.specs(self.submitter.source_of(caller, &task).await?)?;
        let from_target = matches!(task.start, Start::TargetOf(_) | Start::TargetAt { .. });
        let (remote_url, remote_ref) = match task.start {
            Start::Remote { url, reference } => (Some(url), reference),
            _ => (None, None),
        };
        let queue = task.options.queue;
        self.add(
            caller,
            proto::AddScheduleRequest { specs, queue, remote_url, remote_ref, from_target, ..request },
        )
        .await
    }

    pub(crate) async fn add(
        &self,
        caller: &Actor,
        request: proto::AddScheduleRequest,
    ) -> Result<proto::Schedule, Error> {
        let target = AuditTarget::valid::<Name>(&request.name).with("cron", Some(&request.cron));
        caller
            .audited_creation(
                Action::AddSchedule,
                target,
                |added: &proto::Schedule| Some(added.name.clone()),
                async move {
                    let (name, mut plan): (Name, _) = (request.name.parse()?, plan(request, caller.role)?);
                    plan.team = self.submitter.team_of(caller, &plan.specs[0]).await?;
                    let name = self.people.new_name(plan.team.as_ref(), name.as_str()).await?;
                    self.seal_plan(&mut plan)?;
                    let timetable = Timetable::new(&plan.cron, &plan.time_zone)?;
                    for spec in self.fresh_specs(caller, &plan).await? {
                        let id = JobId::for_request(&caller.name, &ids::random_id());
                        self.submitter
                            .check_job(self.submitter.prepare_job(caller, id, spec, plan.queue).await?)
                            .await?;
                    }
                    let (first, owner) = (timetable.first_after(crate::clock::now())?, caller.name.clone());
                    let row = ScheduleRow {
                        id: ids::random_id(),
                        name,
                        owner,
                        plan,
                        history: History::default(),
                        next_at: Some(first),
                    };
                    self.add_schedule(&row, first).await.map_err(|taken| match taken {
                        StoreError::Conflict(_) => Error::from(taken).in_field("name"),
                        failure => failure.into(),
                    })?;
                    self.changed.notify_one();
                    tracing::info!(schedule = %row.name, by = %caller.name, "added");
                    Ok(describe(row, caller))
                },
            )
            .await
    }

    pub(crate) async fn list(&self, caller: &Actor) -> Result<Vec<proto::Schedule>, Error> {
        authorize(caller, Action::ReadSchedule, Resource::Hub)?;
        let rows = self.schedules().await?.into_iter().filter(|row| caller.may(Action::ReadSchedule, row));
        Ok(rows.map(|row| describe(row, caller)).collect())
    }

    pub(crate) async fn remove(&self, caller: &Actor, name: &str) -> Result<(), Error> {
        let rows = self.schedules().await?;
        let visible = rows.iter().filter(|row| caller.may(Action::ReadSchedule, *row));
        let name = whole_name(name, visible.map(|row| (&row.name, row.plan.team.as_ref())));
        let target = name.as_ref().map(AuditTarget::named).unwrap_or_default();
        caller
            .audited(Action::RemoveSchedule, target, async move {
                let name = name?;
                let _submitting = self.submitting.lock(&name).await;
                let row = self.schedule(&name).await?.ok_or_else(|| no_such_schedule(name.as_str()))?;
                authorize(caller, Action::RemoveSchedule, &row)?;
                self.remove_schedule(&row.id).await?;
                tracing::info!(schedule = %name, by = %caller.name, "removed");
                Ok(())
            })
            .await
    }
}
