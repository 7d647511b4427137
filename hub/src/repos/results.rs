//! Packs that belong to one job: its snapshot and its results.

use super::{Repositories, blocking};
use crate::storage::blobs::Key;
use crate::storage::db::StoreError;
use git2::{Oid, Repository};
use muster_common::Error;
use muster_common::base::ids::{CommitId, PackId, RepositoryId};
use muster_common::git::objects::{self, Additions};
use muster_common::git::{changes, large, transfer};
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

    pub(crate) async fn has(&self, commit: &CommitId) -> Result<bool, Error> {
        let (own, commit) = (self.clone(), commit.oid());
        blocking(move || Ok(objects::contains(&own.open()?.odb()?, commit))).await
    }

    /// A folder with the job's own packs, which borrows from no other.
    pub(super) fn alone(&self) -> anyhow::Result<PathBuf> {
        std::fs::remove_file(self.own().join("info/alternates"))?;
        Ok(self.own())
    }

    /// Adds a pack, if it makes each of `tips` a whole commit.
    pub(super) fn add_whole(&self, file: &Path, tips: &[Oid]) -> anyhow::Result<()> {
        let own = self.own();
        objects::index_pack(file, &own, &[&own, &self.shared])?;
        let all = objects::view(&[&own, &self.shared])?;
        tips.iter().try_for_each(|tip| all.find_commit(*tip).map(drop))?;
        Additions::find(&all, &objects::view(&[&self.shared])?, tips, &[]).map(drop)
    }

    /// A pack with these commits, less those in `have` and their history.
    pub(crate) async fn pack(self, tips: Vec<Oid>, have: Vec<CommitId>) -> Result<File, Error> {
        super::blocking_while_wanted(move |caller| {
            let (repository, mut additions, mut seen) =
                (self.open()?, Additions::default(), std::collections::HashSet::new());
            let odb = repository.odb()?;
            let have: Vec<_> =
                have.iter().map(CommitId::oid).filter(|commit| objects::contains(&odb, *commit)).collect();
            for commit in objects::commits_between(&repository, &have, &tips)? {
                additions.objects.push((commit, None));
                changes::walk(&repository, commit, |path, mode, id| {
                    let name = path.file_name().and_then(|name| name.to_str()).map(str::to_owned);
                    additions.objects.extend(
                        (mode != muster_common::git::contents::SUBMODULE_MODE && seen.insert(id))
                            .then_some((id, name)),
                    );
                    caller.check_waits()
                })?;
            }
            let mut file = tempfile::tempfile_in(self.folder.path())?;
            additions.write_pack_while(&repository, &large::folders_of(&repository), &file, move || {
                caller.check_waits().is_ok()
            })?;
            file.rewind()?;
            Ok(file)
        })
        .await
    }
}

pub(super) enum Private<'a> {
    Snapshot(&'a CommitId),
    /// With the pack of the work that it builds on.
    Result(Option<(&'a Source, &'a PackId)>),
}

impl Repositories {
    pub(crate) async fn add_snapshot(
        &self,
        id: &RepositoryId,
        file: TempPath,
        commit: &CommitId,
    ) -> Result<PackId, Error> {
        let objects = self.private_objects(id, &[]).await?;
        self.add_private(id, objects, file, vec![commit.oid()], Private::Snapshot(commit)).await
    }

    /// Also returns its objects, since indexing a pack hashes every version of every file in it.
    pub(crate) async fn add_result(
        &self,
        source: &Source,
        file: TempPath,
        work: &Work,
        inherited: Option<&PackId>,
    ) -> Result<(PackId, JobObjects), Error> {
        let (objects, kind) =
            (self.job_objects(source, &[]).await?, Private::Result(inherited.map(|pack| (source, pack))));
        Ok((self.add_private(&source.repository, objects.clone(), file, work.tips(), kind).await?, objects))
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
        kind: Private<'_>,
    ) -> Result<PackId, Error> {
        let needs = objects.newest_shared.clone();
        let needs =
            needs.ok_or_else(|| Error::refused("the repository is empty").hint("push a commit first"))?;
        let size = |file: &TempPath| file.metadata().map(|found| found.len()).map_err(StoreError::from);
        let (all, wanted, mut base) = (objects.clone(), tips.clone(), None);
        let mut file = blocking(move || all.add_whole(&file, &wanted).map(|()| file)).await?;
        if let Private::Result(Some((source, inherited))) = kind {
            match self.thin_result(source, &objects, size(&file)?, &tips, inherited).await {
                Ok(Some((thin, earlier))) => (file, base) = (thin, Some(earlier)),
                Ok(None) => {}
                Err(error) => tracing::debug!("a result is stored whole: {error}"),
            }
        }
        let (pack, bytes) = (PackId::random(), size(&file)?);
        self.blobs.put_file(&Key::pack(&pack), file).await?;
        let snapshot_commit = if let Private::Snapshot(commit) = kind { Some(commit) } else { None };
        self.add_private_pack(&pack, id, &needs, snapshot_commit, base.as_ref(), bytes).await?;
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
            files.push(self.private_pack(pack).await?);
        }
        let (folder, shallow) = (Arc::new(self.scratch()?), cache.shallow());
        blocking(move || {
            let job =
                JobObjects { folder, shared: cache.objects, newest_shared: cache.newest.map(|pack| pack.id) };
            objects::create_borrowing_repository(job.folder.path(), &[&job.shared], &shallow)?;
            let own = job.own();
            files
                .iter()
                .try_for_each(|file| objects::index_pack(file.as_ref(), &own, &[&own, &job.shared]))?;
            Ok(job)
        })
        .await
    }
}
