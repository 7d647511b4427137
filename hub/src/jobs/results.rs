//! A job's result: as a diff, as a review for the console, and as a pack.

use super::Jobs;
use crate::access::{Action, Actor, Items, Resource, authorize};
use crate::background::to_completion;
use crate::fleet::JobRecord;
use crate::repos::{JobObjects, Review, pack_chunks};
use muster_common::Error;
use muster_common::base::ids::{CommitId, JobId, PackId};
use muster_common::base::wire;
use muster_proto::v1::{self as proto};
use std::sync::Arc;

const CHECKPOINT_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);
/// Of a file that is read whole, as an image is.
const MAX_FILE: usize = 16 << 20;

/// How much of a task's work a change covers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Extent {
    /// What one job did.
    Job,
    /// That, and what the jobs before it on its branch did.
    Task,
}

/// A change that the caller may read.
struct Change {
    record: JobRecord,
    ends: [CommitId; 2],
    /// With the later end, it tells this change from any other.
    first_job: JobId,
}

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

    /// `None` if there is no commit.
    async fn change(&self, caller: &Actor, id: &str, extent: Extent) -> Result<Option<Change>, Error> {
        let record = self.job_with_readable_result(caller, id).await?;
        let job = &record.job;
        let Some(source) = &job.spec.source else { return Ok(None) };
        let (first_job, from, to) = if extent == Extent::Job || job.branch_of == job.id {
            (&job.id, job.base().cloned(), job.latest_commit())
        } else {
            // What was merged from the forge is the repository's, which a mere reader of jobs may not have.
            if record.has_merges {
                self.repositories
                    .repository_for(caller, Action::ReadRepository, source.repository.as_str())
                    .await?;
            }
            (&job.branch_of, self.start_of_task(job).await?, job.latest_commit().or(job.tip()))
        };
        let (first_job, ends) = (first_job.clone(), from.zip(to.cloned()));
        Ok(ends.map(|ends| Change { record, ends: ends.into(), first_job }))
    }

    /// Reads a change, and starts again if a newer checkpoint has replaced it meanwhile.
    async fn with_change<T, Read: Future<Output = Result<T, Error>>>(
        &self,
        caller: &Actor,
        id: &str,
        extent: Extent,
        read: impl Fn(Arc<Change>) -> Read,
    ) -> Result<Option<T>, Error> {
        while let Some(change) = self.change(caller, id, extent).await?.map(Arc::new) {
            let record = &change.record;
            match read(change.clone()).await {
                Err(_)
                    if self.store.get(&record.job.id).await?.checkpoints.pack != record.checkpoints.pack => {}
                outcome => return outcome.map(Some),
            }
        }
        Ok(None)
    }

    async fn objects_of(&self, Change { record, .. }: &Change) -> Result<JobObjects, Error> {
        self.repositories.job_objects(record.job.source()?, &readable_packs(record)).await
    }

    async fn review_of(&self, change: Arc<Change>) -> Result<Arc<Review>, Error> {
        let [from, to] = change.ends.clone();
        let key = (change.first_job.clone(), to.clone());
        self.reviews.get_or_make(key, async { self.objects_of(&change).await?.review(from, to).await }).await
    }

    /// `None` if there is no commit. The work goes on if the caller stops waiting, and is kept for the next.
    pub(crate) async fn review(
        self: &Arc<Self>,
        caller: &Actor,
        id: &str,
        extent: Extent,
    ) -> Result<Option<Arc<Review>>, Error> {
        let (jobs, caller, id) = (self.clone(), caller.clone(), id.to_owned());
        to_completion(
            async move { jobs.with_change(&caller, &id, extent, |change| jobs.review_of(change)).await },
        )
        .await
    }

    /// The same change as a patch.
    pub(crate) async fn patch(
        &self,
        caller: &Actor,
        id: &str,
        extent: Extent,
    ) -> Result<Items<proto::DiffChunk>, Error> {
        let diff = |change: Arc<Change>| async move {
            let [from, to] = change.ends.clone();
            caller.stream(self.objects_of(&change).await?.diff(from, to, proto::DiffFormat::Unspecified))
        };
        self.with_change(caller, id, extent, diff)
            .await?
            .map_or_else(|| caller.stream(tokio_stream::empty()), Ok)
    }

    /// One side of a file that the change touches. Any other file is the repository's, and is never given.
    pub(crate) async fn changed_file(
        &self,
        caller: &Actor,
        id: &str,
        extent: Extent,
        path: &str,
        is_before: bool,
    ) -> Result<Vec<u8>, Error> {
        let read = |change: Arc<Change>| async move {
            let review = self.review_of(change.clone()).await?;
            let Some(file) = review.files.iter().find(|file| file.path == path) else { return Ok(None) };
            let path = file.renamed_from.as_ref().filter(|_| is_before).unwrap_or(&file.path).clone();
            self.objects_of(&change).await?.file(change.ends.clone(), is_before, path, MAX_FILE).await
        };
        self.with_change(caller, id, extent, read).await?.flatten().ok_or_else(|| {
            Error::not_found(format!("the change has no such file of up to {} MiB", MAX_FILE >> 20))
                .hint("its patch has every file")
        })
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
