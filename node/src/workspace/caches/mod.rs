//! The node's store of caches. A saved one never changes: it is replaced whole, and goes once no job uses it.

mod fill;
mod listing;
mod record;
mod spare_copies;

pub(crate) use fill::{CopyPlace, fill, move_in};
pub(crate) use record::{Recorded, Recording};
pub(crate) use spare_copies::SpareCopies;

use crate::base::confine::User;
use crate::base::file_worker::{self, Reach};
use crate::base::folders::{self, Folders};
use crate::base::overlay;
use crate::base::sandbox_dir::SandboxDir;
use crate::workspace::copy;
use anyhow::Result;
use jiff::Timestamp;
use muster_common::base::files::StateFile;
use muster_common::base::ids::{CommitId, RepositoryId, random_id};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

const LABEL: &str = "cache.json";
/// In a sandbox's folder: a link to the files of the cache that its tree started with.
const LENT: &str = "cache";
/// That of a thousand small files. A smaller cache is simply copied when a job needs it.
const MIN_LARGE: u64 = 4 << 20;

/// Jobs share a cache only if they agree in all of this.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct CacheKey {
    pub repository: RepositoryId,
    /// A digest of the steps that filled it, the isolation, the image, the user, the folders and the variables.
    pub kind: String,
}

/// This is a stored format: add fields, with defaults.
#[derive(Serialize, Deserialize)]
pub(crate) struct Label {
    pub key: CacheKey,
    pub commit: CommitId,
    /// The `kind` that it would have without its checks.
    pub setup_kind: String,
    pub submitter: muster_common::base::ids::Name,
    pub bytes: u64,
    pub saved_at: Timestamp,
    /// The name of the folder with its files, which it shares with the caches of other commits that have the same.
    pub files: String,
    /// Whether it has all that setup left, so that setup need not run again on that commit.
    pub has_all_of_setup: bool,
}

impl StateFile for Label {
    const FORMAT: u32 = 1;
}

impl Label {
    pub(crate) fn setup(&self) -> CacheKey {
        CacheKey { repository: self.key.repository.clone(), kind: self.setup_kind.clone() }
    }

    pub(crate) fn is_large(&self) -> bool {
        self.bytes >= MIN_LARGE
    }
}

/// A folder in the store, which is removed with this.
pub(crate) struct CacheFolder {
    folder: PathBuf,
    folders: Folders,
}

impl CacheFolder {
    /// The part that a file worker writes.
    pub(crate) fn content(&self) -> PathBuf {
        self.folder.join("content")
    }

    pub(crate) fn name(&self) -> String {
        self.folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Shows its files in the sandbox's folder, with no copy.
    pub(crate) fn mount(&self, sandbox: &Path) -> Result<()> {
        overlay::mount(sandbox, &files_of(&self.content()))
    }
}

pub(crate) fn files_of(content: &Path) -> PathBuf {
    listing::files_in(content)
}

impl Drop for CacheFolder {
    fn drop(&mut self) {
        self.folders.discard(&self.folder);
    }
}

pub(crate) struct Saved {
    pub label: Label,
    /// It has the label, the times of the commit's files, and what setup left outside the cached folders.
    pub of_commit: CacheFolder,
    pub files: Arc<CacheFolder>,
}

#[derive(Default)]
struct State {
    /// The one that was used longest ago comes first.
    saved: Vec<Arc<Saved>>,
    /// By the folder of the sandbox that started with them.
    lent: HashMap<PathBuf, Arc<CacheFolder>>,
    /// A save that was under way must not bring these back.
    erased: BTreeSet<RepositoryId>,
}

pub(crate) struct Caches {
    folders: Folders,
    pub most_bytes: u64,
    pub spares: SpareCopies,
    state: Mutex<State>,
}

impl Drop for Caches {
    fn drop(&mut self) {
        // The folders are for the next daemon.
        std::mem::forget(std::mem::take(self.state.get_mut()));
    }
}

impl Caches {
    /// Whatever has no readable label and is lent to no sandbox is removed.
    pub(crate) fn open(folders: &Folders, most_bytes: u64, spares: SpareCopies) -> Result<Self> {
        let caches = Self { folders: folders.clone(), most_bytes, spares, state: Mutex::default() };
        let (mut labelled, mut all_files) = (Vec::new(), HashMap::new());
        for folder in folders::entries(&folders.caches)?.into_iter().map(|folder| caches.cache_folder(folder))
        {
            match Label::load(&folder.folder.join(LABEL)) {
                Ok(Some(label)) => labelled.push((label, folder)),
                _ => drop(all_files.insert(folder.folder.clone(), Arc::new(folder))),
            }
        }
        for sandbox in folders::entries(&folders.sandboxes)? {
            let Some(files) = sandbox.join(LENT).read_link().ok().and_then(|folder| all_files.get(&folder))
            else {
                continue;
            };
            if overlay::is_in_use(&sandbox) && !sandbox.join("job/tree").exists() {
                files
                    .mount(&sandbox)
                    .unwrap_or_else(|error| tracing::warn!("cannot mount a job's cache again: {error:#}"));
            }
            caches.state.lock().lent.insert(sandbox, files.clone());
        }
        labelled.sort_by_key(|(label, _)| label.saved_at);
        for (label, of_commit) in labelled {
            if let Some(files) = all_files.get(&folders.caches.join(&label.files)).cloned() {
                caches.admit(Arc::new(Saved { label, of_commit, files }));
            }
        }
        Ok(caches)
    }

    fn cache_folder(&self, folder: PathBuf) -> CacheFolder {
        CacheFolder { folder, folders: self.folders.clone() }
    }

    /// Those that fit, newest first.
    pub(crate) fn find(&self, fits: impl Fn(&Label) -> bool) -> Vec<Arc<Saved>> {
        let mut found =
            Vec::from_iter(self.state.lock().saved.iter().filter(|saved| fits(&saved.label)).cloned());
        found.sort_by_key(|saved| std::cmp::Reverse(saved.label.saved_at));
        found
    }

    pub(crate) fn repositories(&self) -> BTreeSet<RepositoryId> {
        self.state.lock().saved.iter().map(|saved| saved.label.key.repository.clone()).collect()
    }

    /// Keeps its files for as long as the sandbox's folder is there, also through a restart of the daemon.
    pub(crate) fn lend(&self, saved: &Arc<Saved>, sandbox: &SandboxDir) -> Result<()> {
        std::os::unix::fs::symlink(&saved.files.folder, sandbox.folder.join(LENT))?;
        folders::mark_used(&saved.of_commit.folder);
        let mut state = self.state.lock();
        state.saved.sort_by_key(|other| Arc::ptr_eq(other, saved));
        state.lent.insert(sandbox.folder.clone(), saved.files.clone());
        Ok(())
    }

    pub(crate) fn lent_to(&self, sandbox: &SandboxDir) -> Option<Arc<CacheFolder>> {
        self.state
            .lock()
            .lent
            .get(&sandbox.folder)
            .filter(|_| sandbox.folder.join(LENT).is_symlink())
            .cloned()
    }

    /// Takes back what was lent to the sandboxes that have gone.
    pub(crate) fn take_back(&self) {
        self.state.lock().lent.retain(|sandbox, _| sandbox.join(LENT).is_symlink());
    }

    /// Lets go of the caches that are old and that no job uses, and returns their sizes.
    pub(crate) fn retire(&self, is_old: impl Fn(&Path) -> bool, dry_run: bool) -> Vec<u64> {
        self.take_back();
        let (State { saved, lent, .. }, mut sizes) = (&mut *self.state.lock(), Vec::new());
        saved.retain(|saved| {
            let is_used =
                Arc::strong_count(saved) > 1 || lent.values().any(|files| Arc::ptr_eq(files, &saved.files));
            let is_due = !is_used && is_old(&saved.of_commit.folder);
            sizes.extend(is_due.then_some(saved.label.bytes));
            dry_run || !is_due
        });
        sizes
    }

    /// For one that has proved to be of no use.
    pub(crate) fn remove(&self, broken: &Arc<Saved>) {
        self.state.lock().saved.retain(|saved| !Arc::ptr_eq(saved, broken));
    }

    pub(crate) fn forget(&self, repository: &RepositoryId) {
        let mut state = self.state.lock();
        state.erased.insert(repository.clone());
        state.saved.retain(|saved| saved.label.key.repository != *repository);
        self.spares.forget(repository);
    }

    /// For a file worker to fill.
    pub(crate) fn empty_cache_folder(&self, user: User) -> Result<CacheFolder> {
        let cache_folder = self.cache_folder(self.folders.caches.join(random_id()));
        folders::create_open(&cache_folder.folder)?;
        folders::create_for(&cache_folder.content(), user)?;
        Ok(cache_folder)
    }

    /// Finishes a cache that a tree in `sandbox` has recorded, and gives it to later jobs. `earlier` is what that tree
    /// started with. `is_on_disk` says that nothing but the label is left to write.
    pub(crate) async fn keep(
        &self,
        saved: Saved,
        earlier: Option<Arc<CacheFolder>>,
        sandbox: &SandboxDir,
        is_on_disk: bool,
    ) -> Result<()> {
        if earlier.as_ref().is_none_or(|earlier| !Arc::ptr_eq(earlier, &saved.files)) {
            let (cache, before) = (saved.files.content(), earlier.as_ref().map(|earlier| earlier.content()));
            let write = [cache.clone()].into_iter().chain(before.clone()).collect();
            let reach = Reach {
                user: sandbox.user,
                is_confined: sandbox.posture.is_confined(),
                read: Vec::new(),
                write,
            };
            file_worker::run::<()>("caches", reach, &Task::Complete { cache, earlier: before }).await?;
            self.spares.renew(&saved.label.setup(), &saved.files, sandbox);
        }
        let (saved, is_small) = (Arc::new(saved), |saved: &Saved| !saved.label.is_large());
        let labelled = saved.clone();
        // With its label first, a power cut could leave a cache of empty files.
        let label = move || {
            if !is_on_disk {
                copy::write_out(&labelled.files.folder)?;
            }
            labelled.label.save(&labelled.of_commit.folder.join(LABEL))
        };
        if is_on_disk || is_small(&saved) {
            crate::base::blocking(label).await?;
        } else {
            tokio::task::spawn_blocking(move || {
                label().unwrap_or_else(|error| tracing::warn!("cannot keep a cache: {error:#}"))
            });
        }
        self.admit(saved);
        Ok(())
    }

    fn admit(&self, new: Arc<Saved>) {
        let State { saved, erased, .. } = &mut *self.state.lock();
        let is_outdated = saved
            .iter()
            .any(|other| other.label.key == new.label.key && other.label.saved_at > new.label.saved_at);
        if is_outdated || erased.contains(&new.label.key.repository) {
            return;
        }
        saved.retain(|old| old.label.key != new.label.key);
        saved.push(new);
        while saved.iter().map(|saved| saved.label.bytes).sum::<u64>() > self.most_bytes {
            saved.remove(0);
        }
    }
}

#[derive(Serialize, Deserialize)]
enum Task {
    Fill { cache: PathBuf, new: CopyPlace, used: Option<CopyPlace> },
    Complete { cache: PathBuf, earlier: Option<PathBuf> },
}

/// The file worker's side.
pub(crate) fn serve() -> Result<()> {
    file_worker::serve(|task| {
        match task {
            Task::Fill { cache, new, used } => fill(&cache, None, &new, used.as_ref())?,
            Task::Complete { cache, earlier } => record::complete(&cache, earlier.as_deref())?,
        }
        Ok(serde_json::Value::Null)
    })
}

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;
