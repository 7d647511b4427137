//! Has idle nodes run a repository's setup when its target branch has moved, so that the next job finds it done.
//!
//! That is an ordinary job at the lowest priority, with the present rights of whoever last ran one there.

use super::Schedules;
use crate::access::audit::AuditTarget;
use crate::access::{Action, RequestInfo, Resource, authorize};
use crate::background::Background;
use crate::fleet::rows::summaries::{Cursor, JobFilter};
use crate::repos::Fetched;
use crate::repos::rows::RepositoryRow;
use jiff::SignedDuration;
use muster_common::Error;
use muster_common::base::ids::JobId;
use muster_common::config::settings::Settings;
use muster_common::fleet::audit::Via;
use muster_common::job::spec::{JobSpec, Source, StepKind};
use std::sync::Arc;

/// No job of a person's has it.
const PRIORITY: i32 = i32::MIN;
/// A repository on which nobody has run a job for this long is left alone.
const MAX_IDLE: SignedDuration = SignedDuration::from_hours(72);
/// For one commit, however many nodes have the repository.
const MAX_NODES: usize = 8;

impl Schedules {
    pub(crate) fn keep_preparing(self: &Arc<Self>, settings: Arc<Settings>, background: &mut Background) {
        let (schedules, Some(pause)) =
            (self.clone(), settings.prepare_ahead.then_some(settings.prepare_every))
        else {
            return;
        };
        background.repeat("preparing new commits", pause, pause, move || {
            let (schedules, settings) = (schedules.clone(), settings.clone());
            async move {
                for id in schedules.fleet.apply(|fleet, _| fleet.warm_repositories()).await? {
                    if let Some(repository) = schedules
                        .repositories
                        .repository(&id)
                        .await?
                        .filter(|row| row.forge_address().is_some())
                        && let Err(error) = Box::pin(schedules.prepare(&repository, &settings)).await
                    {
                        tracing::debug!(repository = %id, "cannot prepare its target branch: {error}");
                    }
                }
                Ok(())
            }
        });
    }

    async fn prepare(&self, repository: &RepositoryRow, settings: &Settings) -> Result<(), Error> {
        let filter = JobFilter { repositories: vec![repository.id.to_string()], ..Default::default() };
        let recent = self
            .store
            .all()
            .search_jobs(&filter, Cursor::Before(i64::MAX), 50)
            .await?
            .into_iter()
            .map(|record| record.job);
        let (ours, theirs): (Vec<_>, Vec<_>) = recent.partition(|job| job.spec.priority == PRIORITY);
        let is_sample = |job: &&muster_common::job::Job| {
            !job.spec.caches.is_empty() && job.submitted_at > crate::clock::now() - MAX_IDLE
        };
        let Some((sample, earlier)) =
            theirs.iter().filter(is_sample).find_map(|job| Some((job, job.spec.source.as_ref()?)))
        else {
            return Ok(());
        };
        let id = repository.id.clone();
        let mut nodes = self.fleet.apply(move |fleet, _| fleet.idle_warm_nodes(&id)).await?;
        let Some(owner) =
            self.people.person(&sample.submitter).await?.filter(|owner| !owner.revoked && !nodes.is_empty())
        else {
            return Ok(());
        };
        authorize(&owner, Action::SubmitJob, Resource::Hub)?;
        authorize(&owner, Action::UseRepository, repository)?;

        let destination = self.repositories.destination(repository).await?;
        let (_, Fetched { commit, refs, .. }) =
            destination.fetch_start(&self.repositories, None, &earlier.omit, &owner).await?;
        let source = Source { commit, refs, snapshot: None, companions: Vec::new(), ..earlier.clone() };
        let Some(defaults) = self.repositories.defaults_of(&source, &settings.agents).await?.transpose()?
        else {
            return Ok(());
        };
        let mut spec = defaults.trial(
            &repository
                .defaults
                .iter()
                .flat_map(|all| [&all.secrets, &all.setup_secrets])
                .flatten()
                .cloned()
                .collect::<Vec<_>>(),
        );
        spec.steps.retain(|step| step.kind == StepKind::Setup);
        if spec.steps.is_empty() || spec.caches.is_empty() {
            return Ok(());
        }
        let is_on_it = |job: &&muster_common::job::Job| {
            job.spec.source.as_ref().is_some_and(|own| own.base() == &source.commit)
        };
        let done = Vec::from_iter(
            ours.iter()
                .chain(&theirs)
                .filter(is_on_it)
                .filter_map(|job| job.node.as_ref().or(job.spec.node.as_ref())),
        );
        nodes.retain(|node| !done.contains(&node));
        let owner = &self.access.act_as(owner, RequestInfo::internal(Via::Schedule));
        for node in nodes.into_iter().take(MAX_NODES.saturating_sub(ours.iter().filter(is_on_it).count())) {
            let id = JobId::for_request(
                &owner.name,
                &format!("prepare {} {} {node}", repository.id, source.commit),
            );
            let spec = JobSpec {
                source: Some(source.clone()),
                node: Some(node),
                priority: PRIORITY,
                ..spec.clone()
            };
            if self.store.ownership(&id).await?.is_none() {
                let prepared = self.submitter.prepare_job(owner, id.clone(), spec, false).await?;
                owner
                    .audited(Action::SubmitJob, AuditTarget::named(&id), self.submitter.store_job(prepared))
                    .await?;
            }
        }
        Ok(())
    }
}
