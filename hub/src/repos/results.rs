//! Packs that belong to one job: its snapshot and its results.

use super::{Repositories, blocking};
use crate::storage::blobs::Key;
use crate::storage::db::StoreError;
use git2::{Oid, Repository};
use muster_common::Error;
use muster_common::base::ids::{CommitId, PackId, RepositoryId};
use muster_common::git::objects::{self, Additions};
use muster_common::git::transfer;
use muster_common::job::report::Work;
use muster_common::job::spec::Source;
use muster_proto::v1::PackChunk;
use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tempfile::{TempDir, TempPath};
use tokio::io::AsyncRead;
use tokio_stream::{Stream, StreamExt};

/// A throwaway repository with one job's own packs, which borrows the shared objects.
#[derive(Clone)]
pub(crate) struct JobObjects {
    folder: Arc<TempDir>,
    shared: PathBuf,
    newest_shared: Option<PackId>,
}

pub(crate) fn pack_chunks(
    pack: String,
    reader: impl AsyncRead + Unpin,
) -> impl Stream<Item = Result<PackChunk, Error>> {
    transfer::pieces(reader)
        .map(move |data| Ok(PackChunk { pack: pack.clone(), data: data.map_err(StoreError::from)? }))
}

impl JobObjects {
    pub(super) fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub(super) fn shared(&self) -> &Path {
        &self.shared
    }

    fn own(&self) -> PathBuf {
        self.folder.path().join("objects")
    }

    pub(super) fn open(&self) -> anyhow::Result<Repository> {
        objects::open_repository(self.folder.path())
    }

    /// A pack with these commits, less those in `have` and their history.
    pub(crate) async fn pack(self, tips: Vec<Oid>, have: Vec<CommitId>) -> Result<File, Error> {
        blocking(move || {
            let repository = self.open()?;
            let (mut walk, odb) = (repository.revwalk()?, repository.odb()?);
            let have: Vec<_> =
                have.iter().map(CommitId::oid).filter(|commit| objects::contains(&odb, *commit)).collect();
            let mut builder = objects::pack_builder(&repository)?;
            let walked = (tips.iter().try_for_each(|tip| walk.push(*tip)))
                .and_then(|()| have.iter().try_for_each(|known| walk.hide(*known)))
                .and_then(|()| builder.insert_walk(&mut walk));
            if walked.is_err() {
                for commit in objects::commits_between(&repository, &have, &tips)? {
                    builder.insert_object(commit, None)?;
                    builder.insert_tree(objects::links_of(&odb, commit)?.0)?;
                }
            }
            let mut file = tempfile::tempfile_in(self.folder.path())?;
            objects::write_built_pack(&mut builder, &file)?;
            file.rewind()?;
            Ok(file)
        })
        .await
    }
}

impl Repositories {
    pub(crate) async fn add_snapshot(
        &self,
        id: &RepositoryId,
        file: TempPath,
        commit: &CommitId,
    ) -> Result<PackId, Error> {
        let objects = self.private_objects(id, &[]).await?;
        self.add_private(id, objects, file, vec![commit.oid()], Some(commit)).await
    }

    pub(crate) async fn add_result(
        &self,
        source: &Source,
        file: TempPath,
        work: &Work,
    ) -> Result<PackId, Error> {
        let objects = self.job_objects(source, &[]).await?;
        self.add_private(&source.repository, objects, file, work.tips(), None).await
    }

    pub(crate) async fn job_objects(&self, source: &Source, results: &[PackId]) -> Result<JobObjects, Error> {
        let packs: Vec<_> = source.snapshot.iter().map(|snapshot| &snapshot.pack).chain(results).collect();
        self.private_objects(&source.repository, &packs).await
    }

    /// Stores the pack if it makes each of `tips` a whole commit.
    pub(super) async fn add_private(
        &self,
        id: &RepositoryId,
        objects: JobObjects,
        file: TempPath,
        tips: Vec<Oid>,
        snapshot_commit: Option<&CommitId>,
    ) -> Result<PackId, Error> {
        let needs = objects.newest_shared.clone();
        let needs =
            needs.ok_or_else(|| Error::refused("the repository is empty").hint("push a commit first"))?;
        let file = blocking(move || {
            let own = objects.own();
            objects::index_pack(&file, &own, &[&own, &objects.shared])?;
            let all = objects::view(&[&own, &objects.shared])?;
            tips.iter().try_for_each(|tip| all.find_commit(*tip).map(drop))?;
            Additions::find(&all, &objects::view(&[&objects.shared])?, &tips, &[])?;
            Ok(file)
        })
        .await?;
        let pack = PackId::random();
        self.blobs.put_file(&Key::pack(&pack), file).await?;
        self.add_private_pack(&pack, id, &needs, snapshot_commit).await?;
        Ok(pack)
    }

    pub(super) async fn private_objects(
        &self,
        id: &RepositoryId,
        packs: &[&PackId],
    ) -> Result<JobObjects, Error> {
        for pack in packs {
            self.freed.check_kept(&Key::pack(pack), "this job's commits").await?;
        }
        let (cache, _) = self.cache(id).await?;
        let mut files = Vec::new();
        for pack in packs {
            files.push(self.blobs.local_file(&Key::pack(pack)).await?);
        }
        let (folder, shallow) = (Arc::new(self.scratch()?), cache.shallow());
        blocking(move || {
            let job =
                JobObjects { folder, shared: cache.objects, newest_shared: cache.newest.map(|pack| pack.id) };
            objects::create_borrowing_repository(job.folder.path(), &[&job.shared], &shallow)?;
            let own = job.own();
            files.iter().try_for_each(|file| objects::index_pack(file.as_ref(), &own, &[&own]))?;
            Ok(job)
        })
        .await
    }
}
