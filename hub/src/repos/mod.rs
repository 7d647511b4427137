//! Repositories. The packs in the blob store are the truth; the indexed copies here are a cache of them.

mod addresses;
mod binary_patch;
mod checks;
mod clone;
mod diff;
mod file;
pub(crate) mod forge;
mod history;
mod lfs;
mod lfs_client;
mod merge;
mod missing;
mod on_forge;
mod parts;
pub(crate) mod paths;
mod remote;
mod remote_parts;
mod results;
pub(crate) mod retention_rows;
mod review;
pub(crate) mod rows;
pub(crate) mod service;
mod size;
pub(crate) mod upload_limits;

pub(crate) use history::UnpublishedChanges;
pub(crate) use missing::Missing;
pub(crate) use parts::Parts;
pub(crate) use remote::Fetched;
pub(crate) use results::JobObjects;
pub(crate) use review::{FileChange, Review, Reviews};

use crate::keyed_lock::KeyedLock;
use crate::repos::rows::SharedPack;
use crate::storage::blobs::{Blobs, Key};
use crate::storage::store::{Store, StoreError};
use anyhow::{Context, ensure};
use muster_common::base::files;
use muster_common::base::ids::{CommitId, Name, PackId, RepositoryId};
use muster_common::git::objects::{self, Additions};
use muster_common::git::transfer::Incoming;
use muster_common::job::spec::{Source, SourceManifest};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use tempfile::{TempDir, TempPath};
use tokio::io::AsyncRead;
use tokio::sync::OwnedMutexGuard;
use tonic::Status;

pub(crate) struct Repositories {
    store: Store,
    blobs: Blobs,
    cache: PathBuf,
    scratch: PathBuf,
    most_bytes: u64,
    opening: KeyedLock<String>,
    updating: KeyedLock<RepositoryId>,

    whole: missing::WholeCommits,
}

/// A repository's cache, up to date.
struct Cache {
    objects: PathBuf,
    newest: Option<SharedPack>,
}

impl Cache {
    fn shallow(&self) -> Vec<CommitId> {
        self.newest.as_ref().map(|pack| pack.shallow.clone()).unwrap_or_default()
    }
}

impl Repositories {
    pub(crate) fn open(
        hub_folder: &Path,
        store: Store,
        blobs: Blobs,
        most_bytes: u64,
    ) -> anyhow::Result<Self> {
        let scratch = hub_folder.join("scratch");
        files::create_scratch_folder(&scratch)?;
        let (opening, updating, whole) = Default::default();
        Ok(Self {
            store,
            blobs,
            cache: hub_folder.join("cache"),
            scratch,
            most_bytes,
            opening,
            updating,
            whole,
        })
    }

    /// The person's repository with that origin. Knowing a URL must not open somebody else's objects, so a person
    /// who is on no such repository's list gets one of their own.
    pub(crate) async fn find_or_add(&self, origin: String, person: &Name) -> Result<RepositoryId, Status> {
        let _opening = self.opening.lock(&origin).await;
        if let Some(id) = self.store.find_repository(&origin, person).await? {
            return Ok(id);
        }
        let id = RepositoryId::random();
        self.store.add_repository(&id, &origin, person).await?;
        Ok(id)
    }

    pub(crate) fn incoming(&self) -> Result<Incoming, StoreError> {
        Ok(Incoming::new(&self.blobs.incoming())?)
    }

    pub(crate) async fn pack_reader(
        &self,
        pack: &PackId,
    ) -> Result<impl AsyncRead + Unpin + use<>, StoreError> {
        self.blobs.reader(&Key::pack(pack)).await
    }

    /// Those of the commits that the repository has.
    pub(crate) async fn find_commits(
        &self,
        id: &RepositoryId,
        mut commits: Vec<CommitId>,
    ) -> Result<Vec<CommitId>, Status> {
        let (cache, _) = self.cache(id).await?;
        blocking(move || {
            let known = objects::view(&[&cache.objects])?;
            let odb = known.odb()?;
            commits.retain(|commit| {
                objects::contains(&odb, commit.oid()) && known.find_commit(commit.oid()).is_ok()
            });
            Ok(commits)
        })
        .await
    }

    /// Checks that the hub has all that a job needs to start, and says which packs those are.
    pub(crate) async fn manifest(&self, source: &Source) -> Result<SourceManifest, Status> {
        let has_commit =
            !self.find_commits(&source.repository, vec![source.commit.clone()]).await?.is_empty();
        let has_snapshot = match &source.snapshot {
            Some(snapshot) => self.store.has_snapshot(&source.repository, snapshot).await?,
            None => true,
        };
        match self.store.newest_shared_pack(&source.repository).await? {
            Some(pack) if has_commit && has_snapshot => {
                Ok(SourceManifest { pack: pack.id, shallow: pack.shallow })
            }
            _ => Err(Status::failed_precondition(format!(
                "the hub lacks commit {}; push it first",
                source.base()
            ))),
        }
    }

    /// Adds a pack to the objects that all of the repository's jobs share.
    pub(crate) async fn add_shared(
        &self,
        id: &RepositoryId,
        file: TempPath,
        commit: CommitId,
        may_be_shallow: Vec<CommitId>,
    ) -> Result<PackId, Status> {
        let (cache, _updating) = self.cache(id).await?;
        let size = file.metadata().map_err(StoreError::from)?.len();
        if size > self.room_beside(&cache.objects) {
            return Err(self.too_large(bytesize::ByteSize(size)));
        }
        let (quarantine, known, boundaries) = (self.scratch()?, cache.objects.clone(), cache.shallow());
        let (file, quarantine, shallow) = blocking(move || {
            objects::index_pack(&file, quarantine.path(), &[&known])?;
            let shallow = check_shared(quarantine.path(), &known, &commit, &boundaries, &may_be_shallow)?;
            Ok((file, quarantine, shallow))
        })
        .await?;
        let shallow = match (shallow, &cache.newest) {
            // Somebody else pushed the same commits first.
            (None, Some(newest)) => return Ok(newest.id.clone()),
            (shallow, _) => shallow.unwrap_or_default(),
        };
        let position = cache.newest.as_ref().map_or(1, |newest| newest.position + 1);
        let pack = SharedPack { id: PackId::random(), position, shallow };
        self.blobs.put_file(&Key::pack(&pack.id), file).await?;
        self.store.add_shared_pack(id, &pack).await?;
        let added = pack.id.clone();
        blocking(move || admit(quarantine.path(), &cache.objects, &added)).await?;
        Ok(pack.id)
    }

    /// Brings the cache up to date. Nobody else changes it while the guard lives.
    async fn cache(&self, id: &RepositoryId) -> Result<(Cache, OwnedMutexGuard<()>), Status> {
        let updating = self.updating.lock(id).await;
        let objects = self.cache.join(id.as_str()).join("objects");
        std::fs::create_dir_all(objects.join("pack")).map_err(StoreError::from)?;
        let newest = self.store.newest_shared_pack(id).await?;
        let indexed =
            std::fs::read_to_string(marker(&objects)).ok().and_then(|text| text.parse::<PackId>().ok());
        if let Some(newest) = newest.as_ref().filter(|newest| Some(&newest.id) != indexed.as_ref()) {
            for pack in self.store.shared_packs_after(id, indexed.as_ref(), &newest.id).await? {
                let (file, quarantine, known) =
                    (self.blobs.local_file(&Key::pack(&pack)).await?, self.scratch()?, objects.clone());
                blocking(move || {
                    objects::index_pack(file.as_ref(), quarantine.path(), &[&known])?;
                    admit(quarantine.path(), &known, &pack)
                })
                .await?;
            }
        }
        Ok((Cache { objects, newest }, updating))
    }

    pub(crate) async fn remove_cache(&self, id: &RepositoryId) -> Result<(), StoreError> {
        let (_updating, folder) = (self.updating.lock(id).await, self.cache.join(id.as_str()));
        if folder.exists() {
            tokio::fs::remove_dir_all(folder).await?;
        }
        Ok(())
    }

    fn scratch(&self) -> Result<TempDir, StoreError> {
        Ok(TempDir::new_in(&self.scratch)?)
    }
}

/// The file that names the newest pack in a cache.
fn marker(objects: &Path) -> PathBuf {
    objects.with_file_name("newest-pack")
}

fn admit(quarantine: &Path, objects: &Path, pack: &PackId) -> anyhow::Result<()> {
    objects::move_packs(quarantine, objects)?;
    files::write_durably(&marker(objects), pack.as_str().as_bytes())
}

/// Returns the shallow boundaries that hold once the pack is added, or `None` if it adds nothing.
fn check_shared(
    pack: &Path,
    known: &Path,
    commit: &CommitId,
    boundaries: &[CommitId],
    may_be_shallow: &[CommitId],
) -> anyhow::Result<Option<Vec<CommitId>>> {
    let (all, new, known) =
        (objects::view(&[pack, known])?, objects::view(&[pack])?, objects::view(&[known])?);
    let (all_objects, known_objects) = (all.odb()?, known.odb()?);
    let mut tips = vec![all.find_commit(commit.oid()).context("the commit is not in it, or cannot be read; if git can read it, start from a new commit on top of it")?.id()];
    let mut shallow = Vec::new();
    for boundary in boundaries {
        let (found, missing): (Vec<_>, Vec<_>) = all
            .find_commit(boundary.oid())?
            .parent_ids()
            .partition(|parent| objects::contains(&all_objects, *parent));
        tips.extend(found);
        shallow.extend((!missing.is_empty()).then(|| boundary.clone()));
    }
    let additions = Additions::find(&all, &known, &tips, may_be_shallow)?;

    // Later walks stop at any object that is known, which is sound only if each was reached by a walk itself.
    let reached: HashSet<_> = additions.objects.iter().map(|(id, _)| *id).collect();
    let mut strays = 0;
    new.odb()?.foreach(|id| {
        strays += usize::from(!reached.contains(id) && !objects::contains(&known_objects, *id));
        true
    })?;
    ensure!(strays == 0, "it holds {strays} objects that its commit does not reach");

    shallow.extend(additions.shallow.into_iter().map(CommitId::from));
    Ok((!reached.is_empty()).then_some(shallow))
}

/// Runs libgit2 off the runtime's threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Status> {
    tokio::task::spawn_blocking(work).await.map_err(StoreError::failed)?.map_err(blame)
}

/// A full disk is the hub's fault, and worth another try. Anything else is the fault of the objects.
fn blame(error: anyhow::Error) -> Status {
    let is_os_error =
        |error: &git2::Error| matches!(error.class(), git2::ErrorClass::Os | git2::ErrorClass::NoMemory);
    let is_ours = error.chain().any(|cause| match cause.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().and_then(|inner| inner.downcast_ref()).is_none_or(is_os_error),
        None => cause.downcast_ref().is_some_and(is_os_error),
    });
    // libgit2 files a failed write under whatever it was doing.
    if is_ours || format!("{error:#}").contains("No space left on device") {
        StoreError::failed(error).into()
    } else {
        Status::invalid_argument(format!("the hub cannot use the pack: {error:#}"))
    }
}
