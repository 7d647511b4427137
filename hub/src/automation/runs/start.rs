//! Makes a run's jobs.

use super::caps::NoRoom;
use super::{Automation, Automations, Run, Start};
use crate::access::audit::AuditTarget;
use crate::access::{Action, Actor, RequestInfo, Resource, authorize};
use crate::jobs::Prepared;
use crate::repos::Fetched;
use muster_common::base::ids::{JobId, Name};
use muster_common::base::text::shorten;
use muster_common::fleet::audit::Via;
use muster_common::fleet::role::Role;
use muster_common::job::Job;
use muster_common::job::spec::{GitIdentity, JobSpec, Source};
use muster_common::json::RunState;
use muster_common::{Error, Result};
use muster_proto::v1::ContinueRequest;

impl Automations {
    /// With the rights that they have now, and no more than that role's.
    pub(in crate::automation) async fn act_as(&self, person: &Name, most: Role) -> Result<Actor> {
        let found = self.people.person(person).await?;
        let mut person =
            found.ok_or_else(|| Error::unauthenticated(format!("{person} was revoked")))?.active()?;
        person.role = person.role.min(most);
        authorize(&person, Action::SubmitJob, Resource::Hub)?;
        Ok(self.access.act_as(person, RequestInfo::internal(Via::Automation)))
    }

    pub(in crate::automation) async fn owner_of(&self, one: &Automation) -> Result<Actor> {
        let owner = self.act_as(&one.owner, one.plan.role).await?;
        // The name may also have passed to somebody else.
        muster_common::refuse_unless!(owner.may(Action::AddTrigger, one), "its owner has left its team");
        Ok(owner)
    }

    pub(in crate::automation) async fn store_as(
        &self,
        owner: &Actor,
        of: Option<&Automation>,
        prepared: Prepared,
    ) -> Result<Job> {
        let target =
            AuditTarget::named(prepared.id()).with(of.map_or("", Automation::noun), of.map(|one| &one.name));
        let job = owner.audited(Action::SubmitJob, target, self.submitter.store_job(prepared)).await?;
        // Revoking cancels a person's jobs, and may have come just before this one.
        if let Err(revoked) = self.act_as(&owner.name, owner.role).await {
            self.cancel(&job.id, &owner.name).await?;
            return Err(revoked);
        }
        Ok(job)
    }

    pub(in crate::automation) async fn cancel(&self, job: &JobId, by: &Name) -> Result<()> {
        let (job, by) = (job.clone(), by.clone());
        Ok(self.fleet.apply(move |fleet, now| fleet.cancel(&job, &by, now)).await?)
    }

    fn ids_for(one: &Automation, run: &Run, variants: usize) -> Vec<JobId> {
        let further =
            (1..variants).map(|number| JobId::for_request(&one.owner, &format!("{} {number}", run.id)));
        [run.id.clone()].into_iter().chain(further).collect()
    }

    /// One for each variant, on what the forge has now.
    pub(in crate::automation) async fn specs_for(
        &self,
        one: &Automation,
        run: &Run,
        owner: &Actor,
    ) -> Result<Vec<JobSpec>> {
        let (plan, repository) =
            (&one.plan, self.repositories.usable_repository(owner, run.repository.as_str()).await?);
        let destination = self.repositories.destination(&repository).await?;
        let base = match &run.record.start {
            Start::Target => plan.specs.first().and_then(|spec| spec.publish.as_ref()?.base.as_ref()),
            Start::Branch(branch) | Start::Stranger(_, branch) => Some(branch),
        };
        let (base, Fetched { repository, commit, refs }) =
            Box::pin(destination.fetch_start(&self.repositories, base, &plan.omit, owner)).await?;
        if let Start::Stranger(head, _) = &run.record.start {
            self.repositories
                .fetch_head(&repository, (&destination.connection, &destination.route.target.path), head)
                .await?;
        }
        let (author, omit, companions) =
            (GitIdentity::of(&owner.name), plan.omit.clone(), plan.companions.clone());
        let source = Source { repository, commit, refs, snapshot: None, author, omit, companions };
        let mut specs = Vec::new();
        for (spec, sealed) in plan.specs.iter().zip(&plan.sealed_env) {
            let mut spec = JobSpec {
                source: Some(source.clone()),
                ..self.secrets.with_variables(spec, sealed.as_ref())?
            };
            spec.group = spec.group.and_then(|_| run.id.as_str().parse().ok());
            spec.publish.iter_mut().for_each(|publish| publish.base = Some(base.clone()));
            if let Start::Stranger(head, _) = &run.record.start {
                // On a branch of the repository, the stranger's code would run with the secrets of its CI.
                (spec.strangers_commit, spec.publish) = (Some(head.clone()), None);
            }
            run.record.assignment.iter().for_each(|assignment| assignment.give_to(&mut spec));
            specs.push(spec);
        }
        Ok(specs)
    }

    /// Leaves the run started, waiting with a reason, or failed. With `after` it goes on with that job's branch.
    pub(in crate::automation) async fn start_run(
        &self,
        one: &Automation,
        run: &mut Run,
        after: Option<&JobId>,
    ) -> Result<Option<NoRoom>> {
        match Box::pin(self.submit(one, run, after)).await {
            Ok(Ok(variants)) => {
                (run.state, run.job) = (RunState::Running, variants.first().cloned());
                let record = &mut run.record;
                (record.variants, record.assignment, record.reason) = (variants, None, None);
                record.started_at = Some(crate::clock::now());
            }
            Ok(Err(no_room)) => {
                run.record.reason = Some(format!("the {} {no_room}", one.noun()));
                return Ok(Some(no_room));
            }
            Err(fault) if fault.is_transient() => return Err(fault),
            Err(refusal) => run.settle(RunState::Failed, shorten(&refusal.to_string(), 2000)),
        }
        Ok(None)
    }

    async fn submit(
        &self,
        one: &Automation,
        run: &Run,
        after: Option<&JobId>,
    ) -> Result<Result<Vec<JobId>, NoRoom>> {
        let ids = Self::ids_for(one, run, if after.is_some() { 1 } else { one.plan.specs.len() });
        let mut missing = Vec::new();
        for id in &ids {
            missing.extend(self.store.ownership(id).await?.is_none().then_some(id));
        }
        let is_begun = missing.len() < ids.len();
        if missing.is_empty() {
            return Ok(Ok(ids));
        } else if !is_begun && let Err(no_room) = self.room(one).await? {
            return Ok(Err(no_room));
        }
        let owner = self.owner_of(one).await?;
        let specs = match after.zip(run.record.assignment.as_ref()) {
            Some((earlier, assignment)) => {
                let prompt = format!(
                    "{}\n\nYou are asked again. Do what is new or still open.\n\n{}",
                    assignment.headline, assignment.details
                );
                let request = ContinueRequest { id: earlier.to_string(), prompt, ..Default::default() };
                vec![self.submitter.continuation_or_new(&owner, request).await?]
            }
            None => self.specs_for(one, run, &owner).await?,
        };
        let mut jobs = Vec::new();
        for (id, spec) in ids.iter().zip(specs).filter(|(id, _)| missing.contains(id)) {
            let prepared = self.submitter.prepare_job(&owner, id.clone(), spec, one.plan.queue).await?;
            jobs.push(prepared.caused_by(run.record.cause.clone()));
        }
        if is_begun {
            // They were admitted with the first, and get what it got.
            let share = self.store.get(&run.id).await?.job.spec.max_cost.unwrap_or(one.budget);
            for prepared in jobs {
                self.store_as(&owner, Some(one), prepared.costing_at_most(share)).await?;
            }
            return Ok(Ok(ids));
        }
        Ok(self.admit(one, &owner, jobs).await?.map(|()| ids))
    }

    /// Cancels what is under way for it, and lets nothing more start.
    pub(in crate::automation) async fn stop_run(
        &self,
        one: &Automation,
        run: &mut Run,
        why: &str,
    ) -> Result<()> {
        // A hub may have been killed before it could note the jobs that it had made.
        for id in Self::ids_for(one, run, one.plan.specs.len()).iter().chain(&run.job) {
            if let Some(record) = self.store.job(id).await? {
                self.cancel(&self.store.newest_on_branch(record).await?.job.id, &one.owner).await?;
            }
        }
        (run.record.is_stopped, run.record.reason) = (true, Some(why.to_owned()));
        if run.job.is_none() {
            run.settle(RunState::Cancelled, why);
        }
        Ok(())
    }
}
