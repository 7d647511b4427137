//! Submitting jobs, and reading their state, logs and results.

use crate::access::ownership::Scope;
use crate::access::{authorize, no_such_job, scope};
use crate::jobs::submit::RequestKey;

use crate::access::Action;
use crate::access::people::Principal;
use crate::api::grpc::{Answer, Caller, Items, Services, pack_chunks};
use crate::fleet::{AssignmentState, JobRecord};
use crate::jobs::submodules_and_lfs;
use crate::nodes::late_reports;
use muster_common::base::ids::JobId;
use muster_common::base::ids::{self, AttemptId, CommitId, PackId};
use muster_common::job::JobState;

use muster_common::base::wire;
use muster_common::require;
use muster_proto::v1::{self as proto, Job, JobRequest, jobs_server::Jobs};
use tonic::{Request, Response, Status};

impl Services {
    pub(crate) async fn find_job(&self, scope: &Scope, prefix: &str) -> Result<JobRecord, Status> {
        let mut found = if ids::is_id_prefix(prefix) {
            self.store.jobs_starting_with(scope, prefix).await?
        } else {
            Vec::new()
        };
        if found.len() > 1 {
            let ids = wire::strings(found.iter().map(|record| &record.job.id)).join(", ");
            return Err(Status::failed_precondition(format!(
                "several jobs start with `{prefix}` ({ids}); give more of the id"
            )));
        }
        found.pop().ok_or_else(|| no_such_job(prefix))
    }

    /// The job as it is now, for a caller whose right to it has been checked.
    pub(crate) async fn stored_job(&self, id: &JobId) -> Result<JobRecord, Status> {
        self.store.job(id).await?.ok_or_else(|| no_such_job(id.as_str()))
    }

    /// A result that is held has a secret in it.
    pub(crate) async fn job_with_readable_result(
        &self,
        caller: &Caller,
        prefix: &str,
    ) -> Result<JobRecord, Status> {
        let record = self.job_for(caller, Action::ReadJob, prefix).await?;
        if record.job.why_held().is_some() {
            authorize(caller, Action::ReadHeldResult, &record.job)?;
        }
        Ok(record)
    }

    pub(crate) async fn job_for(
        &self,
        caller: &Principal,
        action: Action,
        prefix: &str,
    ) -> Result<JobRecord, Status> {
        let record = self.find_job(&scope(caller), prefix).await?;
        authorize(caller, action, &record.job)?;
        Ok(record)
    }
}

/// Those of the job's result, side branches and checkpoint.
pub(crate) fn readable_packs(record: &JobRecord) -> Vec<PackId> {
    let unfinished = record.job.unfinished_work().and(record.checkpoints.pack.clone());
    record.packs().into_iter().chain(unfinished).collect()
}

#[tonic::async_trait]
impl Jobs for Services {
    type ListStream = Items<Job>;
    type WatchStream = Items<Job>;
    type ReadLogStream = Items<proto::LogChunk>;
    type ReadDiffStream = Items<proto::DiffChunk>;
    type ReadResultStream = Items<proto::PackChunk>;
    type ListResultPartsStream = Items<proto::Part>;
    type ReadResultLfsStream = Items<proto::LfsChunk>;

    async fn submit(&self, request: Request<proto::SubmitRequest>) -> Answer<Job> {
        self.audited(Action::SubmitJob, request, |caller, request| async move {
            let key = RequestKey::new(&caller, &request.request_key, &request);
            let spec = async {
                let mut spec = wire::required(request.spec, "spec")?;
                require!(spec.revision.is_none(), "only the hub sets `revision`; Continue asks for one");
                if let Some(prefix) = &spec.after {
                    spec.after = Some(self.job_for(&caller, Action::ReadJob, prefix).await?.job.id.into());
                }
                Ok((spec.try_into()?, None))
            };
            self.accept(&caller, key, request.queue, spec).await
        })
        .await
    }

    async fn retry(&self, request: Request<proto::RetryRequest>) -> Answer<Job> {
        self.audited(Action::RetryJob, request, |caller, request| async move {
            let key = RequestKey::new(&caller, &request.request_key, &request);
            self.accept(&caller, key, request.queue, self.retry_of(&caller, &request)).await
        })
        .await
    }

    async fn r#continue(&self, request: Request<proto::ContinueRequest>) -> Answer<Job> {
        self.audited(Action::ContinueJob, request, |caller, request| async move {
            let (key, queue) = (RequestKey::new(&caller, &request.request_key, &request), request.queue);
            let spec = async { Ok((Box::pin(self.continuation(&caller, request)).await?, None)) };
            self.accept(&caller, key, queue, spec).await
        })
        .await
    }

    async fn cancel(&self, request: Request<JobRequest>) -> Answer<Job> {
        self.audited(Action::CancelJob, request, |caller, request| async move {
            let id = self.job_for(&caller, Action::CancelJob, &request.id).await?.job.id;
            let cancelled = id.clone();
            self.fleet.apply(move |fleet, now| fleet.cancel(&cancelled, &caller.name, now)).await?;
            Ok(Response::new(self.stored_job(&id).await?.job.into()))
        })
        .await
    }

    async fn remove(&self, request: Request<JobRequest>) -> Answer<proto::Removal> {
        self.audited(Action::RemoveJob, request, |caller, request| async move {
            let (services, id) =
                (self.clone(), self.job_for(&caller, Action::RemoveJob, &request.id).await?.job.id);
            crate::api::grpc::to_completion(async move { services.remove_job(&id).await.map(Response::new) })
                .await
        })
        .await
    }

    async fn get(&self, request: Request<JobRequest>) -> Answer<Job> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        Ok(Response::new(self.job_for(&caller, Action::ReadJob, &request.id).await?.job.into()))
    }

    async fn list(&self, request: Request<proto::ListJobsRequest>) -> Answer<Items<Job>> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        let states = request.states.iter().map(|state| wire::word::<JobState>(state, "job state"));
        let mut states = states.collect::<Result<Vec<_>, _>>()?;
        states.sort();
        states.dedup();
        let start = match &request.before {
            Some(prefix) => self.job_for(&caller, Action::ReadJob, prefix).await?.sequence,
            None => i64::MAX,
        };
        let (store, scope) = (self.store.clone(), scope(&caller));
        self.streamed(caller, async_stream::try_stream! {
            let (mut before, mut left) = (start, request.limit.map_or(usize::MAX, |limit| limit as usize));
            while left > 0 {
                let page = store.jobs_before(&scope, before, &states, request.group.as_deref()).await?;
                let Some(oldest) = page.last() else { break };
                before = oldest.sequence;
                for record in page.into_iter().take(left) {
                    left -= 1;
                    yield record.job.into();
                }
            }
        })
    }

    async fn watch(&self, request: Request<JobRequest>) -> Answer<Items<Job>> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        let (services, id) =
            (self.clone(), self.job_for(&caller, Action::ReadJob, &request.id).await?.job.id);
        self.streamed(
            caller,
            async_stream::try_stream! {
                let mut watcher = services.fleet.watchers.watch(&id);
                let mut sent = None;
                loop {
                    let job = services.stored_job(&id).await?.job;
                    let is_over = job.state.has_ended() && !job.is_publishing();
                    if sent.as_ref() != Some(&job) {
                        yield sent.insert(job).clone().into();
                    }
                    if is_over {
                        break;
                    }
                    watcher.changed().await;
                }
            },
        )
    }

    async fn get_egress(&self, request: Request<JobRequest>) -> Answer<proto::Egress> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        self.egress(&self.job_for(&caller, Action::ReadJob, &request.id).await?).await.map(Response::new)
    }

    async fn allow_egress(&self, request: Request<proto::AllowEgressRequest>) -> Answer<proto::Egress> {
        self.audited(Action::AllowEgress, request, |caller, request| async move {
            self.allow(&caller, request).await.map(Response::new)
        })
        .await
    }

    async fn get_receipt(&self, request: Request<JobRequest>) -> Answer<proto::Receipt> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        let record = self.job_for(&caller, Action::ReadJob, &request.id).await?;
        let (id, state) = (&record.job.id, record.job.state);
        let why_none = match self
            .store
            .receipt(&record.attempt())
            .await?
            .filter(|_| record.assignment == AssignmentState::Settled)
        {
            Some(Ok(json)) => return Ok(Response::new(proto::Receipt { json })),
            Some(Err(refusal)) => format!("the hub did not countersign it: {refusal}"),
            None if !state.has_ended() => format!("it is still {state}; `muster wait {id}` waits for it"),
            None => "it never started, or its node never reported its end".to_owned(),
        };
        Err(Status::failed_precondition(format!("job {id} has no receipt: {why_none}")))
    }

    async fn get_usage(&self, request: Request<proto::GetUsageRequest>) -> Answer<proto::UsageReport> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        self.usage(&caller, request).await.map(Response::new)
    }

    async fn explain(&self, request: Request<JobRequest>) -> Answer<proto::Explanation> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        let record = self.job_for(&caller, Action::ReadJob, &request.id).await?;
        Ok(Response::new(self.fleet.apply(move |fleet, now| fleet.explain(&record, now)).await?))
    }

    async fn read_log(&self, request: Request<proto::ReadLogRequest>) -> Answer<Items<proto::LogChunk>> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        let (services, id) =
            (self.clone(), self.job_for(&caller, Action::ReadJob, &request.id).await?.job.id);
        self.streamed(caller, async_stream::try_stream! {
            let mut watcher = services.fleet.watchers.watch(&id);
            let (mut attempt, mut offset) = (AttemptId { job: id, number: request.attempt.max(1) }, request.offset);
            loop {
                // Read before the log, since a node sends all of a log before it reports the end.
                let record = services.stored_job(&attempt.job).await?;
                let job = &record.job;
                // A follower that waits for more holds nothing, so it does not count.
                let reader = services.logs.reader();
                while let Some(chunk) = reader.read(&attempt, offset).await? {
                    offset = chunk.next_offset;
                    yield chunk;
                }
                drop(reader);
                let waits = attempt.number >= job.attempt && request.follow && !job.state.has_ended();
                if let Some(note) = late_reports::cut_short(&record, attempt.number, offset).filter(|_| !waits) {
                    yield note;
                }
                if attempt.number < job.attempt {
                    (attempt.number, offset) = (attempt.number + 1, 0);
                } else if waits {
                    watcher.changed().await;
                } else {
                    // Last, so that a log which is freed while it is read does not pass for whole.
                    services.check_log_is_kept(&attempt.job).await?;
                    break;
                }
            }
        })
    }

    async fn take_checkpoint(&self, request: Request<JobRequest>) -> Answer<proto::TakeCheckpointResponse> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        self.fresh_checkpoint(self.job_for(&caller, Action::ReadJob, &request.id).await?.job.id)
            .await
            .map(Response::new)
    }

    async fn read_diff(&self, request: Request<proto::ReadDiffRequest>) -> Answer<Items<proto::DiffChunk>> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        loop {
            let record = self.job_with_readable_result(&caller, &request.id).await?;
            let job = &record.job;
            let (Some(source), Some(base), Some(result)) = (
                &job.spec.source,
                job.base(),
                job.latest_commit().or(job.tip().filter(|_| request.unpublished)),
            ) else {
                job.source().map_err(Status::failed_precondition)?;
                return self.streamed(caller, tokio_stream::empty());
            };
            if request.unpublished {
                let held = job
                    .publication
                    .as_ref()
                    .filter(|publication| !publication.holds.is_empty())
                    .zip(job.tip());
                let (publication, tip) = held.ok_or_else(|| {
                    Status::failed_precondition(format!("nothing of job {} is held", job.id))
                })?;
                // The commits from before the job's own are the repository's, which a mere reader of jobs may not have.
                self.repository_for(&caller, Action::ReadRepository, source.repository.as_str()).await?;
                let known = if publication.on_forge.is_empty() {
                    vec![source.commit.clone()]
                } else {
                    publication.on_forge.clone()
                };
                return self.streamed(
                    caller,
                    self.repositories.job_objects(source, &record.packs()).await?.log(tip.clone(), known),
                );
            }
            let packs = readable_packs(&record);
            match self.repositories.job_objects(source, &packs).await {
                Ok(objects) => {
                    return self
                        .streamed(caller, objects.diff(base.clone(), result.clone(), request.format()));
                }
                // A newer checkpoint has replaced this one.
                Err(_) if self.stored_job(&job.id).await?.checkpoints.pack != record.checkpoints.pack => {}
                Err(error) => return Err(error),
            }
        }
    }

    async fn list_result_parts(&self, request: Request<JobRequest>) -> Answer<Items<proto::Part>> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        let record = self.job_with_readable_result(&caller, &request.id).await?;
        self.list_parts(caller, record).await
    }

    async fn read_result_lfs(
        &self,
        request: Request<proto::ReadResultLfsRequest>,
    ) -> Answer<Items<proto::LfsChunk>> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        let record = self.job_with_readable_result(&caller, &request.id).await?;
        self.read_lfs(caller, record, submodules_and_lfs::lfs_ids(&request.objects)?).await
    }

    async fn read_result(
        &self,
        request: Request<proto::ReadResultRequest>,
    ) -> Answer<Items<proto::PackChunk>> {
        let (caller, request) = self.admit(request, Action::ReadJob).await?;
        let record = self.job_with_readable_result(&caller, &request.id).await?;
        let source = record.job.finished_source().map_err(Status::failed_precondition)?;
        let have: Vec<CommitId> = wire::parse_all(&request.have)?;
        if let Some(path) = &request.submodule {
            return self.read_submodule(caller, record, path, have).await;
        }
        // Everyone may read a job's change. The history beneath it is for those who may use the repository.
        if !have.contains(&source.commit) && !self.may_use(&caller, &source.repository).await? {
            return Err(Status::permission_denied(format!(
                "this checkout lacks the job's base commit {}; fetch it from your remote first",
                source.commit
            )));
        }
        if record.has_merges {
            self.usable_repository(&caller, source.repository.as_str()).await?;
        }
        let objects = self.repositories.job_objects(source, &readable_packs(&record)).await?;
        let tips = record.job.branches().into_iter().map(|(_, commit)| commit.oid()).collect();
        let file = objects.pack(tips, have).await?;
        self.streamed(caller, pack_chunks(record.job.id.into(), tokio::fs::File::from_std(file)))
    }
}
