//! How a request becomes a job: first all that may take long or call a forge, and then one short step that stores it.

use crate::access::people::Principal;
use crate::api::grpc::{Answer, Caller, Services, to_completion};
use crate::fleet::{JobRecord, Submission};
use crate::jobs::defaults::explain_refusal;
use crate::jobs::policy::{self, DefaultLimits};
use muster_common::base::ids::{self, JobId};
use muster_common::base::keys::sha256_hex;
use muster_common::config::job_file::AppliedDefaults;
use muster_common::job::Job;
use muster_common::job::spec::{JobSpec, StepKind};
use muster_common::require;
use muster_proto::v1 as proto;
use std::sync::Arc;
use tonic::{Response, Status};

pub(crate) struct Retry {
    pub of: Arc<JobRecord>,
    pub from_checkpoint: bool,
}

/// What tells a repeated request from a new one.
pub(crate) struct RequestKey {
    id: JobId,
    request_sha256: String,
}

impl RequestKey {
    pub(crate) fn new(caller: &Principal, key: &str, request: &impl prost::Message) -> Self {
        let key = if key.is_empty() { ids::random_id() } else { key.to_owned() };
        Self {
            id: JobId::for_request(&caller.name, &key),
            request_sha256: sha256_hex(&request.encode_to_vec()),
        }
    }
}

/// A job that has passed every check, and is not stored yet.
pub(crate) struct Prepared {
    submission: Submission,
    earlier: Option<JobRecord>,
    filled: AppliedDefaults,
}

impl Services {
    /// Answers a repeated request with its job before `spec` is awaited, since that may call a forge.
    pub(crate) async fn accept(
        &self,
        caller: &Caller,
        RequestKey { id, request_sha256 }: RequestKey,
        queue: bool,
        spec: impl Future<Output = Result<(JobSpec, Option<Retry>), Status>>,
    ) -> Answer<proto::Job> {
        let submitting = self.submits.lock(&id).await;
        if let Some(same) = self.store.job(&id).await? {
            let is_same = same.request_sha256.is_none_or(|first| first == request_sha256);
            require!(
                is_same && caller.may(crate::access::Action::ReadJob, &same.job),
                "this request key was used for a different job"
            );
            return Ok(Response::new(same.job.into()));
        }
        let (spec, retry) = spec.await?;
        let (services, caller) = (self.clone(), caller.principal.clone());
        let job = to_completion(Box::pin(async move {
            let _submitting = submitting;
            let mut prepared = services.prepare_job(&caller, id, spec, queue, retry).await?;
            prepared.submission.request_sha256 = Some(request_sha256);
            services.store_job(prepared).await
        }));
        Ok(Response::new(job.await?.into()))
    }

    pub(crate) async fn prepare_job(
        &self,
        caller: &Principal,
        id: JobId,
        mut spec: JobSpec,
        queue: bool,
        retry: Option<Retry>,
    ) -> Result<Prepared, Status> {
        self.check_room_for_new_work()?;
        if self.store.is_job_removed(&id).await? {
            return Err(Status::failed_precondition(format!(
                "this request made job {id}, which has been removed"
            )));
        }
        let earlier = self.earlier_job(caller, &mut spec).await?;
        self.check_start_is_kept(&spec, earlier.as_ref()).await?;
        let (mut manifest, mut defaults) = (None, None);
        if let Some(source) = &spec.source {
            let repository = self.usable_repository(caller, source.repository.as_str()).await?;
            manifest = Some(self.repositories.manifest(source).await?);
            let is_new = retry.is_none() && !spec.stays_on_branch();
            if let Some(request) = spec.publish.as_mut().filter(|_| is_new) {
                self.check_publishing(&repository, source, request).await?;
            }
            defaults = repository.defaults;
            self.repositories.check_whole(source).await?;
        }
        let filled = self.fill_defaults(caller, &mut spec).await?;
        require!(
            !spec.has(StepKind::Check) || spec.source.is_some(),
            "checks run on the job's result commit, so they need a repository; leave out --no-repo"
        );
        let may_build = defaults.as_ref().is_some_and(|defaults| defaults.allow_build);
        self.check_build(&spec, may_build).await.map_err(|refusal| explain_refusal(&filled, refusal))?;
        require!(
            spec.caches.is_empty() || spec.source.is_some(),
            "a cache belongs to a repository; leave out --no-repo"
        );
        require!(spec.publish.is_none() || spec.source.is_some(), "--no-repo leaves nothing for --publish");
        let merged = match earlier.as_ref().zip(spec.revision.as_ref()) {
            Some((earlier, revision)) => self.merged_start(earlier, &revision.merges).await?,
            None => None,
        };
        let granted = policy::grant(self, caller, &spec, defaults.unwrap_or_default()).await;
        let (mut grant, secret_needs, agent_needs) =
            granted.map_err(|refusal| explain_refusal(&filled, refusal))?;
        grant.warnings.extend(filled.warnings.clone());
        let origin =
            retry.as_ref().map(|retry| &*retry.of).or(earlier.as_ref().filter(|_| spec.stays_on_branch()));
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
        Ok(Prepared { submission, earlier, filled })
    }

    /// Refuses what [`Self::store_job`] would, and stores nothing.
    pub(crate) async fn check_job(
        &self,
        Prepared { submission, filled, .. }: Prepared,
    ) -> Result<(), Status> {
        let checked =
            self.fleet.apply(|fleet, now| fleet.record_for(submission, None, now).map(drop)).await?;
        checked.map_err(|why| explain_refusal(&filled, Status::failed_precondition(why)))
    }

    pub(crate) async fn store_job(
        &self,
        Prepared { submission, earlier, filled }: Prepared,
    ) -> Result<Job, Status> {
        // What the job starts from may have been freed or removed while it was prepared.
        let _kept = self.retention.hold().await;
        self.check_start_is_kept(&submission.spec, earlier.as_ref()).await?;
        for id in submission.spec.after.iter().chain(&submission.retry_of) {
            self.stored_job(id).await?;
        }
        let job = match earlier {
            Some(earlier) => Box::pin(self.submit_follow_up(submission, earlier)).await?,
            None => self.fleet.apply(|fleet, now| fleet.submit(submission, None, now)).await?,
        };
        job.map_err(|why| explain_refusal(&filled, Status::failed_precondition(why)))
    }
}
