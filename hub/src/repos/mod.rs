//! Repositories. The packs in the blob store are the truth; the indexed copies here are a cache of them.

mod addresses;
mod binary_patch;
mod checks;
mod ci_logs;
mod clone;
mod compaction;
mod destination;
mod diff;
mod file;
pub(crate) mod forge;
mod history;
mod issues;
mod lfs;
mod lfs_client;
mod merge;
mod missing;
mod on_forge;
mod parts;
pub(crate) mod paths;
mod remote;
mod remote_parts;
mod removal;
mod results;
mod review;
pub(crate) mod rows;
mod settings;
mod size;
mod sources;
mod thin_results;
mod unneeded;
pub(crate) mod upload_limits;

pub(crate) use ci_logs::indented;
pub(crate) use compaction::Compactor;
pub(crate) use destination::Destination;
pub(crate) use history::UnpublishedChanges;
pub(crate) use issues::Assignment;
pub(crate) use missing::Missing;
pub(crate) use parts::Parts;
pub(crate) use remote::Fetched;
pub(crate) use results::{JobObjects, pack_chunks};
pub(crate) use review::{FileChange, Review, Reviews};
pub(crate) use settings::Defaults;

use crate::access::people::People;
use crate::access::policy::Policy;
use crate::repos::rows::SharedPack;
use crate::storage::Db;
use crate::storage::blobs::{Blobs, Key};
use crate::storage::db::StoreError;
use crate::storage::freed::Freed;
use anyhow::{Context, ensure};
use muster_common::base::files;
use muster_common::base::ids::{CommitId, Name, PackId, RepositoryId};
use muster_common::base::keyed_lock::KeyedLock;
use muster_common::config::settings::Settings;
use muster_common::git::objects::{self, Additions};
use muster_common::git::transfer::Incoming;
use muster_common::job::spec::{Source, SourceManifest};
use muster_common::{Error, describe};
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tempfile::{TempDir, TempPath};
use tokio::sync::OwnedMutexGuard;

pub(crate) struct Repositories {
    db: Db,
    blobs: Blobs,
    freed: Freed,
    people: People,
    policy: Policy,
    forges: Arc<forge::Forges>,
    settings: Arc<Settings>,
    hub_folder: PathBuf,
    cache: PathBuf,
    scratch: PathBuf,
    opening: KeyedLock<String>,
    updating: KeyedLock<RepositoryId>,

    whole: missing::WholeCommits,
    grown: compaction::Grown,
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
    pub(crate) fn new(
        hub_folder: &Path,
        db: Db,
        blobs: Blobs,
        people: People,
        forges: Arc<forge::Forges>,
        settings: Arc<Settings>,
    ) -> anyhow::Result<Self> {
        let scratch = hub_folder.join("scratch");
        files::create_scratch_folder(&scratch)?;
        Ok(Self {
            freed: Freed::new(db.clone(), blobs.clone()),
            policy: Policy::new(db.clone()),
            db,
            blobs,
            people,
            forges,
            settings,
            hub_folder: hub_folder.to_owned(),
            cache: hub_folder.join("cache"),
            scratch,
            opening: KeyedLock::default(),
            updating: KeyedLock::default(),
            whole: Default::default(),
            grown: Default::default(),
        })
    }

    /// The person's repository with that origin. Knowing a URL must not open somebody else's objects, so a person
    /// who is on no such repository's list gets one of their own.
    pub(crate) async fn find_or_add(&self, origin: String, person: &Name) -> Result<RepositoryId, Error> {
        let _opening = self.opening.lock(&origin).await;
        if let Some(id) = self.find_repository(&origin, person).await? {
            return Ok(id);
        }
        let id = RepositoryId::random();
        self.add_repository(&id, &origin, person).await?;
        Ok(id)
    }

    pub(crate) fn incoming(&self) -> Result<Incoming, StoreError> {
        Ok(Incoming::new(&self.blobs.incoming())?)
    }

    /// `blob` is that of a shared pack.
    pub(crate) async fn pack_reader(
        &self,
        blob: &PackId,
    ) -> Result<crate::storage::blobs::Reader, StoreError> {
        self.blobs.reader(&Key::pack(blob)).await
    }

    /// Those of the commits that the repository has.
    pub(crate) async fn find_commits(
        &self,
        id: &RepositoryId,
        mut commits: Vec<CommitId>,
    ) -> Result<Vec<CommitId>, Error> {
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
    pub(crate) async fn manifest(&self, source: &Source) -> Result<SourceManifest, Error> {
        let has_commit =
            !self.find_commits(&source.repository, vec![source.commit.clone()]).await?.is_empty();
        let has_snapshot = match &source.snapshot {
            Some(snapshot) => self.has_snapshot(&source.repository, snapshot).await?,
            None => true,
        };
        match self.newest_shared_pack(&source.repository).await? {
            Some(pack) if has_commit && has_snapshot => {
                Ok(SourceManifest { pack: pack.id, shallow: pack.shallow })
            }
            _ => Err(Error::refused(format!("the hub lacks commit {}", source.base())).hint("push it first")),
        }
    }

    /// Adds a pack to the objects that all of the repository's jobs share.
    pub(crate) async fn add_shared(
        &self,
        id: &RepositoryId,
        file: TempPath,
        commit: CommitId,
        may_be_shallow: Vec<CommitId>,
    ) -> Result<PackId, Error> {
        let (cache, _updating) = self.cache(id).await?;
        let size = file.metadata().map_err(StoreError::from)?.len();
        if size > self.room_beside(id, &cache.objects).await? {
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
        self.add_shared_pack(id, &pack).await?;
        let added = pack.id.clone();
        blocking(move || move_into_cache(quarantine.path(), &cache.objects, &added)).await?;
        self.grown.add(id);
        Ok(pack.id)
    }

    /// Brings the cache up to date. Nobody else changes it while the guard lives.
    async fn cache(&self, id: &RepositoryId) -> Result<(Cache, OwnedMutexGuard<()>), Error> {
        let updating = self.updating.lock(id).await;
        let objects = self.cache.join(id.as_str()).join("objects");
        std::fs::create_dir_all(objects.join("pack")).map_err(StoreError::from)?;
        let newest = self.newest_shared_pack(id).await?;
        let indexed =
            std::fs::read_to_string(marker(&objects)).ok().and_then(|text| text.parse::<PackId>().ok());
        if let Some(newest) = newest.as_ref().filter(|newest| Some(&newest.id) != indexed.as_ref()) {
            self.grown.add(id);
            for pack in self.shared_packs_after(id, indexed.as_ref(), &newest.id).await? {
                let (file, quarantine, known) =
                    (self.blobs.local_file(&Key::pack(&pack.blob)).await?, self.scratch()?, objects.clone());
                blocking(move || {
                    objects::index_pack(file.as_ref(), quarantine.path(), &[&known])?;
                    move_into_cache(quarantine.path(), &known, &pack.id)
                })
                .await?;
            }
        }
        Ok((Cache { objects, newest }, updating))
    }

    fn scratch(&self) -> Result<TempDir, StoreError> {
        Ok(TempDir::new_in(&self.scratch)?)
    }
}

/// The file that names the newest pack in a cache.
fn marker(objects: &Path) -> PathBuf {
    objects.with_file_name("newest-pack")
}

fn move_into_cache(quarantine: &Path, objects: &Path, pack: &PackId) -> anyhow::Result<()> {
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
) -> Result<T, Error> {
    muster_common::base::blocking::run(work).await.map_err(StoreError::failed)?.map_err(blame)
}

/// Whoever asked for some work.
#[derive(Clone)]
struct Caller(std::sync::Weak<()>);

impl Caller {
    fn check_waits(&self) -> anyhow::Result<()> {
        self.0.upgrade().map(drop).context("nobody waits for it any more")
    }
}

/// As [`blocking`], for work that should stop when its caller hangs up.
async fn blocking_while_wanted<T: Send + 'static>(
    work: impl FnOnce(Caller) -> anyhow::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let waiting = Arc::new(());
    let caller = Caller(Arc::downgrade(&waiting));
    blocking(move || work(caller)).await
}

/// A full disk is the hub's fault, and worth another try. Anything else is the fault of the objects.
fn blame(error: anyhow::Error) -> Error {
    let is_os_error =
        |error: &git2::Error| matches!(error.class(), git2::ErrorClass::Os | git2::ErrorClass::NoMemory);
    let is_ours = error.chain().any(|cause| match cause.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().and_then(|inner| inner.downcast_ref()).is_none_or(is_os_error),
        None => cause.downcast_ref().is_some_and(is_os_error),
    });
    // libgit2 files a failed write under whatever it was doing.
    if is_ours || describe(&error).contains("No space left on device") {
        StoreError::failed(describe(&error)).into()
    } else {
        Error::invalid(format!("the hub cannot use the pack: {why}", why = describe(&error)))
    }
}
