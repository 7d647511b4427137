//! How a request becomes a job: first all that may take long or call a forge, and then one short step that stores it.

mod continuation;
mod defaults;
mod follow_ups;
mod grant;
mod images;
mod requests;
mod strangers;
mod task;
mod team;

pub(crate) use task::{Start, Task};

use crate::access::Actor;
use crate::access::people::Principal;
use crate::access::policy::Policy;
use crate::access::secrets::Secrets;
use crate::background::to_completion;
use crate::fleet::{DefaultLimits, JobRecord, Submission, TeamNeeds};
use crate::jobs::{Dispatcher, JobStore, Retention};
use crate::publishing::Publisher;
use crate::repos::Repositories;
use defaults::explain_refusal;
use muster_common::agent::usage::Money;
use muster_common::base::ids::{self, JobId};
use muster_common::base::keyed_lock::KeyedLock;
use muster_common::base::keys::sha256_hex;
use muster_common::config::job_file::AppliedDefaults;
use muster_common::config::settings::Settings;
use muster_common::job::Job;
use muster_common::job::cause::Cause;
use muster_common::job::spec::{JobSpec, Source, SourceManifest, StepKind};
use muster_common::{Error, Wording, require};
use std::sync::Arc;

pub(crate) struct Submitter {
    store: JobStore,
    fleet: Dispatcher,
    policy: Policy,
    secrets: Arc<Secrets>,
    repositories: Arc<Repositories>,
    publisher: Arc<Publisher>,
    retention: Arc<Retention>,
    context: Arc<super::AgentContext>,
    settings: Arc<Settings>,
    /// A request and its repeat take turns.
    requests: KeyedLock<JobId>,
    /// Keeps two jobs from continuing one branch at once.
    branches: KeyedLock<JobId>,
}

pub(crate) struct Retry {
    pub of: Arc<JobRecord>,
    pub from_checkpoint: bool,
}

/// What tells a repeated request from a new one.
struct RequestKey {
    id: JobId,
    request_sha256: String,
}

impl RequestKey {
    fn new(caller: &Principal, key: &str, request: &impl prost::Message) -> Self {
        let key = if key.is_empty() { ids::random_id() } else { key.to_owned() };
        Self {
            id: JobId::for_request(&caller.name, &key),
            request_sha256: sha256_hex(&request.encode_to_vec()),
        }
    }
}

/// A job that has passed every check, and is not stored yet. Its large parts are boxed, since each call copies it.
pub(crate) struct Prepared {
    submission: Box<Submission>,
    earlier: Option<Box<JobRecord>>,
    filled: AppliedDefaults,
}

impl Prepared {
    pub(crate) fn caused_by(mut self, cause: Cause) -> Self {
        self.submission.cause = Some(cause);
        self
    }

    /// A job that has no limit on cost is one whose cost cannot be counted.
    pub(crate) fn costing_at_most(mut self, most: Money) -> Self {
        self.submission.spec.max_cost = self.submission.spec.max_cost.map(|own| own.min(most));
        self
    }

    pub(crate) fn id(&self) -> &JobId {
        &self.submission.id
    }
}

impl Submitter {
    #[expect(clippy::too_many_arguments, reason = "each is a handle of another type")]
    pub(crate) fn new(
        store: JobStore,
        fleet: Dispatcher,
        policy: Policy,
        secrets: Arc<Secrets>,
        repositories: Arc<Repositories>,
        publisher: Arc<Publisher>,
        retention: Arc<Retention>,
        context: Arc<super::AgentContext>,
        settings: Arc<Settings>,
    ) -> Self {
        let (requests, branches) = Default::default();
        Self {
            store,
            fleet,
            policy,
            secrets,
            repositories,
            publisher,
            retention,
            context,
            settings,
            requests,
            branches,
        }
    }

    /// Answers a repeated request with its job before `spec` is awaited, since that may call a forge.
    async fn accept(
        self: &Arc<Self>,
        caller: &Actor,
        RequestKey { id, request_sha256 }: RequestKey,
        queue: bool,
        spec: impl Future<Output = Result<(JobSpec, Option<Retry>), Error>>,
    ) -> Result<Job, Error> {
        crate::telemetry::note_job(&id);
        let submitting = self.requests.lock(&id).await;
        if self.retention.is_id_taken(&id).await? {
            let same = self.store.job(&id).await?.ok_or_else(|| removed(&id))?;
            let is_same = same.request_sha256.is_none_or(|first| first == request_sha256);
            require!(
                is_same && caller.may(crate::access::Action::ReadJob, &same.job),
                "this request key was used for a different job"
            );
            return Ok(same.job);
        }
        let (spec, retry) = spec.await?;
        let (submitter, caller) = (self.clone(), caller.clone());
        to_completion(Box::pin(async move {
            let _submitting = submitting;
            let mut prepared = submitter.prepare_new_job(&caller, id, spec, queue, retry).await?;
            prepared.submission.request_sha256 = Some(request_sha256);
            submitter.store_job(prepared).await.inspect(|_| tracing::debug!("submitted"))
        }))
        .await
    }

    pub(crate) async fn prepare_job(
        &self,
        caller: &Actor,
        id: JobId,
        spec: JobSpec,
        queue: bool,
    ) -> Result<Prepared, Error> {
        if self.retention.is_job_removed(&id).await? {
            return Err(removed(&id));
        }
        self.prepare_new_job(caller, id, spec, queue, None).await
    }

    /// No job that was removed has had this id.
    async fn prepare_new_job(
        &self,
        caller: &Actor,
        id: JobId,
        mut spec: JobSpec,
        queue: bool,
        retry: Option<Retry>,
    ) -> Result<Prepared, Error> {
        self.repositories.check_room_for_new_work()?;
        let earlier = self.earlier_job(caller, &mut spec).await?;
        self.retention.check_start_is_kept(&spec, earlier.as_deref()).await?;
        require_source(&spec, spec.issue.is_some(), "an issue belongs to a repository")?;
        let (mut manifest, mut defaults, mut repository_name) = (None, None, None);
        if let Some(source) = &spec.source.clone() {
            let repository = self.repositories.usable_repository(caller, source.repository.as_str()).await?;
            manifest = Some(self.repositories.manifest(source).await?);
            let is_new = retry.is_none() && !spec.stays_on_branch();
            if let Some(request) = spec.publish.as_mut().filter(|request| is_new || request.base.is_none()) {
                self.publisher.check_publishing(&repository, source, request).await?;
            }
            if let Some(issue) = spec.issue.as_ref().filter(|issue| issue.title.is_none()) {
                let read =
                    async { self.repositories.destination(&repository).await?.read_issue(issue).await };
                Box::pin(read).await.map_err(|fault| fault.in_field("issue"))?.give_to(&mut spec);
            }
            (repository_name, defaults) = (Some(repository.name()), repository.defaults);
            self.repositories.check_whole(source).await?;
        }
        let mut filled = self.fill_defaults(caller, &mut spec).await?;
        if spec.strangers_commit.is_some() {
            strangers::withhold(&mut spec, defaults.get_or_insert_default())?;
        }
        let may_build = defaults.as_ref().is_some_and(|defaults| defaults.allow_build);
        let applied = self.apply_image(&mut spec, may_build, &mut filled).await;
        applied.map_err(|refusal| explain_refusal(&filled, refusal))?;
        require_source(
            &spec,
            spec.has(StepKind::Check),
            "checks run on the job's result commit, so they need a repository",
        )?;

        require_source(
            &spec,
            spec.has(StepKind::Review),
            "a review is of the job's change, so it needs a repository",
        )?;
        let known = retry.as_ref().map_or(&[][..], |retry| &retry.of.job.spec.attachments);
        self.context.check_uploaded(&spec.attachments, &caller.name, known).await?;
        require_source(&spec, !spec.caches.is_empty(), "a cache belongs to a repository")?;
        require_source(&spec, spec.publish.is_some(), "a job without a repository has nothing to publish")?;
        let merged = match earlier.as_deref().zip(spec.revision.as_ref()) {
            Some((earlier, revision)) => self.publisher.merged_start(earlier, &revision.merges).await?,
            None => self.strangers_start(&spec).await?,
        };
        let belonging = self
            .belonging(caller, &spec, retry.as_ref().map(|retry| &*retry.of).or(earlier.as_deref()))
            .await?;
        let granted = grant::grant(self, caller, &spec, &belonging, defaults.unwrap_or_default()).await;
        let (mut grant, secret_needs, agent_needs, team_secrets) =
            granted.map_err(|refusal| explain_refusal(&filled, refusal))?;
        grant.warnings.extend(filled.warnings.clone());
        grant.companions = self.manifests_of_companions(caller, &spec).await?;
        let origin =
            retry.as_ref().map(|retry| &*retry.of).or(earlier.as_deref().filter(|_| spec.stays_on_branch()));
        if let Some(job) = origin
            .map(|record| &record.job)
            .filter(|job| job.spec.env.keys().any(|name| !spec.env.contains_key(name)))
        {
            grant.warnings.push(format!(
                "warning: the --env values of job {} are {}'s, so this job runs without them",
                job.id, job.submitter
            ));
        }
        let submission = Submission {
            default_limits: DefaultLimits::apply(&self.settings, &mut spec, &grant.agents),
            sealed_env: self.secrets.seal_variables(&spec)?,
            request_sha256: None,
            cause: None,
            repository_name,
            team_needs: TeamNeeds {
                readers: self.readers(caller, belonging.team.as_ref()).await?,
                secrets: team_secrets,
            },
            team: belonging.team,
            brief: muster_common::job::brief::of(&spec, &grant),
            request_id: Some(caller.request.id.clone()),
            branch_of: id.clone(),
            id,
            submitter: caller.name.clone(),
            submitter_is_admin: caller.is_admin(),
            spec,
            manifest,
            grant,
            secret_needs,
            agent_needs,
            retry_of: retry.as_ref().map(|retry| retry.of.job.id.clone()),
            resumes: retry.filter(|retry| retry.from_checkpoint).map(|retry| retry.of),
            merged,
            queue,
        };
        Ok(Prepared { submission: Box::new(submission), earlier, filled })
    }

    /// The caller must be one who may use each of those repositories.
    async fn manifests_of_companions(
        &self,
        caller: &Actor,
        spec: &JobSpec,
    ) -> Result<Vec<SourceManifest>, Error> {
        let mut manifests = Vec::new();
        for source in spec.source.iter().flat_map(Source::of_companions) {
            self.repositories.usable_repository(caller, source.repository.as_str()).await?;
            manifests.push(self.repositories.manifest(&source).await?);
            self.repositories.check_whole(&source).await?;
        }
        Ok(manifests)
    }

    /// Refuses what [`Self::store_job`] would, and stores nothing.
    pub(crate) async fn check_job(&self, Prepared { submission, filled, .. }: Prepared) -> Result<(), Error> {
        let checked =
            self.fleet.apply(|fleet, now| fleet.record_for(*submission, None, now).map(drop)).await?;
        checked.map_err(|why| explain_refusal(&filled, why))
    }

    pub(crate) async fn store_job(
        &self,
        Prepared { submission, earlier, filled }: Prepared,
    ) -> Result<Job, Error> {
        // What the job starts from may have been freed or removed while it was prepared.
        let _kept = self.retention.pin().await;
        self.retention.check_start_is_kept(&submission.spec, earlier.as_deref()).await?;
        for id in submission.spec.after.iter().chain(&submission.retry_of) {
            self.store.get(id).await?;
        }
        let job = match earlier {
            Some(earlier) => Box::pin(self.submit_follow_up(*submission, *earlier)).await?,
            None => self.fleet.apply(|fleet, now| fleet.submit(*submission, None, now)).await?,
        };
        let job = job.map_err(|why| explain_refusal(&filled, why))?;
        tracing::debug!(job = %job.id, "submitted");
        Ok(job)
    }
}

fn removed(id: &JobId) -> Error {
    Error::refused(format!("this request made job {id}, which has been removed"))
}

fn require_source(spec: &JobSpec, is_needed: bool, why: &str) -> Result<(), Error> {
    if is_needed && spec.source.is_none() {
        return Err(Error::invalid(why)
            .hint(Wording::new("give `repo`", "leave out --no-repo"))
            .in_field("repo"));
    }
    Ok(())
}
