//! Hands out a result's submodule commits and Git LFS objects.

use super::Jobs;
use crate::access::{Actor, Items};
use crate::fleet::JobRecord;
use crate::repos::{JobObjects, Parts, pack_chunks};
use muster_common::base::ids::{CommitId, LfsId};
use muster_common::base::text::quoted;
use muster_common::base::wire;
use muster_common::git::lfs::MAX_OBJECTS_IN_A_REQUEST;
use muster_common::job::spec::Source;
use muster_common::{Error, require};
use muster_proto::v1 as proto;
use std::path::Path;

pub(crate) fn lfs_ids(objects: &[String]) -> Result<Vec<LfsId>, Error> {
    require!(objects.len() <= MAX_OBJECTS_IN_A_REQUEST, "too many Git LFS objects in one request");
    wire::parse_all(objects)
}

impl Jobs {
    async fn parts_of<'a>(&self, record: &'a JobRecord) -> Result<(&'a Source, JobObjects, Parts), Error> {
        let source = record.job.finished_source()?;
        let objects = self.repositories.job_objects(source, &super::results::readable_packs(record)).await?;
        let tips = record.job.branches().into_iter().map(|(_, commit)| commit.oid()).collect();
        let (objects, parts) = objects.parts(source.commit.oid(), tips).await?;
        Ok((source, objects, parts))
    }

    pub(crate) async fn list_parts(&self, caller: &Actor, id: &str) -> Result<Items<proto::Part>, Error> {
        let record = self.job_with_readable_result(caller, id).await?;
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
        caller.stream(tokio_stream::iter(listed))
    }

    pub(crate) async fn read_submodule(
        &self,
        caller: &Actor,
        record: JobRecord,
        path: &str,
        mut have: Vec<CommitId>,
    ) -> Result<Items<proto::PackChunk>, Error> {
        let (source, objects, mut parts) = self.parts_of(&record).await?;
        let changed = (parts.remove(Path::new(path)))
            .ok_or_else(|| Error::not_found(format!("the job changed no submodule {}", quoted(path))))?;
        // Everyone may read a job's change. The history beneath it is for those who may use the repository.
        if !self.repositories.may_use(caller, &source.repository).await? {
            have.extend(changed.base.map(CommitId::from));
        }
        let file = objects.pack(changed.commits.into_iter().collect(), have).await?;
        caller.stream(pack_chunks(record.job.id.to_string(), tokio::fs::File::from_std(file)))
    }

    pub(crate) async fn read_lfs(
        &self,
        caller: &Actor,
        id: &str,
        objects: &[String],
    ) -> Result<Items<proto::LfsChunk>, Error> {
        let (record, objects) = (self.job_with_readable_result(caller, id).await?, lfs_ids(objects)?);
        let (source, _, parts) = self.parts_of(&record).await?;
        for object in &objects {
            let is_in_result = parts.values().any(|changed| changed.lfs_objects.contains_key(object));
            require!(is_in_result, "the job's result has no Git LFS object {object}");
        }
        caller.stream(self.repositories.lfs_chunks(source.repository.clone(), objects))
    }
}
