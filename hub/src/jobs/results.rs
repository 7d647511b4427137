//! A job's result: as a diff, as a review for the console, and as a pack.

use super::Jobs;
use crate::access::{Action, Actor, Items, Resource, authorize};
use crate::background::to_completion;
use crate::fleet::JobRecord;
use crate::repos::{Review, pack_chunks};
use muster_common::Error;
use muster_common::base::ids::{CommitId, PackId};
use muster_common::base::wire;
use muster_proto::v1::{self as proto};
use std::sync::Arc;

const CHECKPOINT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

/// Those of the job's result, side branches and checkpoint.
pub(crate) fn readable_packs(record: &JobRecord) -> Vec<PackId> {
    let unfinished = record.job.unfinished_work().and(record.checkpoints.pack.clone());
    record.packs().into_iter().chain(unfinished).collect()
}

impl Jobs {
    /// A result that is held has a secret in it.
    pub(super) async fn job_with_readable_result(
        &self,
        caller: &Actor,
        prefix: &str,
    ) -> Result<JobRecord, Error> {
        let record = self.store.job_for(caller, Action::ReadJob, prefix).await?;
        if record.job.secret_found().is_some() {
            authorize(caller, Action::ReadResultWithSecret, &record.job)?;
        }
        Ok(record)
    }

    pub(crate) async fn read_diff(
        &self,
        caller: &Actor,
        request: proto::ReadDiffRequest,
    ) -> Result<Items<proto::DiffChunk>, Error> {
        authorize(caller, Action::ReadJob, Resource::Hub)?;
        loop {
            let record = self.job_with_readable_result(caller, &request.id).await?;
            let job = &record.job;
            let (Some(source), Some(base), Some(result)) = (
                &job.spec.source,
                job.base(),
                job.latest_commit().or(job.tip().filter(|_| request.unpublished)),
            ) else {
                job.source()?;
                return caller.stream(tokio_stream::empty());
            };
            if request.unpublished {
                let held = job
                    .publication
                    .as_ref()
                    .filter(|publication| !publication.holds.is_empty())
                    .zip(job.tip());
                let (publication, tip) =
                    held.ok_or_else(|| Error::refused(format!("nothing of job {} is held", job.id)))?;
                // The commits from before the job's own are the repository's, which a mere reader of jobs may not have.
                self.repositories
                    .repository_for(caller, Action::ReadRepository, source.repository.as_str())
                    .await?;
                let known = if publication.on_forge.is_empty() {
                    vec![source.commit.clone()]
                } else {
                    publication.on_forge.clone()
                };
                return caller.stream(
                    self.repositories.job_objects(source, &record.packs()).await?.log(tip.clone(), known),
                );
            }
            let packs = readable_packs(&record);
            match self.repositories.job_objects(source, &packs).await {
                Ok(objects) => {
                    return caller.stream(objects.diff(base.clone(), result.clone(), request.format()));
                }
                // A newer checkpoint has replaced this one.
                Err(_) if self.store.get(&job.id).await?.checkpoints.pack != record.checkpoints.pack => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub(crate) async fn read_result(
        &self,
        caller: &Actor,
        request: proto::ReadResultRequest,
    ) -> Result<Items<proto::PackChunk>, Error> {
        authorize(caller, Action::ReadJob, Resource::Hub)?;
        let record = self.job_with_readable_result(caller, &request.id).await?;
        let source = record.job.finished_source()?;
        let have: Vec<CommitId> = wire::parse_all(&request.have)?;
        if let Some(path) = &request.submodule {
            return self.read_submodule(caller, record, path, have).await;
        }
        // Everyone may read a job's change. The history beneath it is for those who may use the repository.
        if !have.contains(&source.commit) && !self.repositories.may_use(caller, &source.repository).await? {
            return Err(Error::denied(format!(
                "this checkout lacks the job's base commit {}",
                source.commit
            ))
            .hint("fetch it from your remote first"));
        }
        if record.has_merges {
            self.repositories.usable_repository(caller, source.repository.as_str()).await?;
        }
        let objects = self.repositories.job_objects(source, &readable_packs(&record)).await?;
        let tips = record.job.branches().into_iter().map(|(_, commit)| commit.oid()).collect();
        let file = objects.pack(tips, have).await?;
        caller.stream(pack_chunks(record.job.id.into(), tokio::fs::File::from_std(file)))
    }

    /// `None` if the job has no commit. The work goes on if the caller stops waiting, and is kept for the next.
    pub(crate) async fn review(
        self: &Arc<Self>,
        caller: &Actor,
        id: &str,
    ) -> Result<Option<Arc<Review>>, Error> {
        let (jobs, caller, id) = (self.clone(), caller.clone(), id.to_owned());
        to_completion(async move {
            loop {
                let record = jobs.job_with_readable_result(&caller, &id).await?;
                let job = &record.job;
                let (Some(source), Some(base), Some(result)) =
                    (&job.spec.source, job.base(), job.latest_commit())
                else {
                    return Ok(None);
                };
                let make = async {
                    let objects = jobs.repositories.job_objects(source, &readable_packs(&record)).await?;
                    objects.review(base.clone(), result.clone()).await
                };
                match jobs.reviews.get_or_make((job.id.clone(), result.clone()), make).await {
                    // A newer checkpoint has replaced this one.
                    Err(_) if jobs.store.get(&job.id).await?.checkpoints.pack != record.checkpoints.pack => {}
                    made => return made.map(Some),
                }
            }
        })
        .await
    }

    /// Asks a running job's node for a checkpoint, and waits for it for a while.
    pub(crate) async fn take_checkpoint(
        &self,
        caller: &Actor,
        id: &str,
    ) -> Result<proto::TakeCheckpointResponse, Error> {
        let id = self.store.job_for(caller, Action::ReadJob, id).await?.job.id;
        let (mut watcher, wanted) = (self.fleet.watchers.watch(&id), id.clone());
        let asked = self.fleet.apply(move |fleet, _| fleet.ask_for_checkpoint(&wanted)).await?;
        let deadline = tokio::time::Instant::now() + CHECKPOINT_TIMEOUT;
        loop {
            let record = self.store.get(&id).await?;
            let warning = match (record.assigned_node(), asked) {
                (None, _) => None,
                (Some(node), None) => Some(format!("node {node} is offline")),
                (Some(_), Some(asked)) if record.checkpoints.answered >= asked => {
                    record.checkpoints.failure.clone()
                }
                _ if tokio::time::timeout_at(deadline, watcher.changed()).await.is_ok() => continue,
                (Some(node), _) => Some(format!("node {node} has not sent a new checkpoint yet")),
            };
            return Ok(proto::TakeCheckpointResponse { job: Some(record.job.into()), warning });
        }
    }
}
