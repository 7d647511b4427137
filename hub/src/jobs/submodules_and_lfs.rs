//! Hands out a result's submodule commits and Git LFS objects, and moves such objects to and from nodes.

use crate::api::grpc::{Answer, Caller, Items, Services, pack_chunks};
use crate::fleet::JobRecord;
use crate::repos::{JobObjects, Parts};
use muster_common::base::ids::{CommitId, LfsId, Name, RepositoryId};
use muster_common::base::text::quoted;
use muster_common::base::wire;
use muster_common::git::lfs::MAX_OBJECTS_IN_A_REQUEST;
use muster_common::job::spec::Source;
use muster_common::require;
use muster_proto::v1 as proto;
use std::path::Path;
use tonic::Status;

pub(crate) fn lfs_ids(objects: &[String]) -> Result<Vec<LfsId>, Status> {
    require!(objects.len() <= MAX_OBJECTS_IN_A_REQUEST, "too many Git LFS objects in one request");
    Ok(wire::parse_all(objects)?)
}

impl Services {
    /// The repository of an attempt that is this node's.
    pub(crate) async fn held_repository(
        &self,
        node: &Name,
        attempt: Option<proto::Attempt>,
    ) -> Result<RepositoryId, Status> {
        let (record, _) =
            self.attempt_awaiting_report(node, &wire::required(attempt, "attempt")?.try_into()?).await?;
        Ok(wire::required(record.job.spec.source.as_ref(), "repository")?.repository.clone())
    }

    async fn parts_of<'a>(&self, record: &'a JobRecord) -> Result<(&'a Source, JobObjects, Parts), Status> {
        let source = record.job.finished_source().map_err(Status::failed_precondition)?;
        let objects =
            self.repositories.job_objects(source, &crate::jobs::service::readable_packs(record)).await?;
        let tips = record.job.branches().into_iter().map(|(_, commit)| commit.oid()).collect();
        let (objects, parts) = objects.parts(source.commit.oid(), tips).await?;
        Ok((source, objects, parts))
    }

    pub(crate) async fn list_parts(&self, caller: Caller, record: JobRecord) -> Answer<Items<proto::Part>> {
        let (job, (source, _, parts)) = (&record.job, self.parts_of(&record).await?);
        let branches: Vec<_> = job.branches().into_iter().map(|(name, _)| name).collect();
        let mut listed = Vec::new();
        let all: Vec<_> = parts.iter().flat_map(|(path, changed)| changed.to_wire(path, &branches)).collect();
        for part in all {
            // Any file may look like a pointer.
            let object: Option<LfsId> = wire::parse_optional(part.lfs_object.clone())?;
            match object {
                Some(object) if !self.repositories.has_lfs(&source.repository, &object).await? => {}
                _ => listed.push(Ok(part)),
            }
        }
        self.streamed(caller, tokio_stream::iter(listed))
    }

    pub(crate) async fn read_submodule(
        &self,
        caller: Caller,
        record: JobRecord,
        path: &str,
        mut have: Vec<CommitId>,
    ) -> Answer<Items<proto::PackChunk>> {
        let (source, objects, mut parts) = self.parts_of(&record).await?;
        let changed = (parts.remove(Path::new(path)))
            .ok_or_else(|| Status::not_found(format!("the job changed no submodule {}", quoted(path))))?;
        // Everyone may read a job's change. The history beneath it is for those who may use the repository.
        if !self.may_use(&caller, &source.repository).await? {
            have.extend(changed.base.map(CommitId::from));
        }
        let file = objects.pack(changed.commits.into_iter().collect(), have).await?;
        self.streamed(caller, pack_chunks(record.job.id.to_string(), tokio::fs::File::from_std(file)))
    }

    pub(crate) async fn read_lfs(
        &self,
        caller: Caller,
        record: JobRecord,
        objects: Vec<LfsId>,
    ) -> Answer<Items<proto::LfsChunk>> {
        let (source, _, parts) = self.parts_of(&record).await?;
        for object in &objects {
            let is_in_result = parts.values().any(|changed| changed.lfs_objects.contains_key(object));
            require!(is_in_result, "the job's result has no Git LFS object {object}");
        }
        self.streamed(caller, self.repositories.lfs_chunks(source.repository.clone(), objects))
    }
}
