//! The node's store of caches. A saved one never changes: it is replaced whole, and goes once no job is copying it.

use crate::base::confine::User;
use crate::base::folders::{self, Folders};
use anyhow::Result;
use jiff::Timestamp;
use muster_common::base::files::StateFile;
use muster_common::base::ids::{CommitId, RepositoryId, random_id};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

const LABEL: &str = "cache.json";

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
    #[serde(default)]
    pub setup_kind: Option<String>,
    #[serde(default)]
    pub submitter: Option<muster_common::base::ids::Name>,
    pub bytes: u64,
    pub saved_at: Timestamp,
}

impl StateFile for Label {
    const FORMAT: u32 = 1;
}

/// A folder in the store, which is removed with this unless it is kept.
pub(crate) struct CacheFolder {
    folder: PathBuf,
    folders: Folders,
    is_kept: AtomicBool,
}

impl CacheFolder {
    pub(crate) fn content(&self) -> PathBuf {
        self.folder.join("content")
    }
}

impl Drop for CacheFolder {
    fn drop(&mut self) {
        if !self.is_kept.load(Ordering::Relaxed) {
            self.folders.discard(&self.folder);
        }
    }
}

pub(crate) struct Saved {
    pub label: Label,
    pub cache_folder: CacheFolder,
}

pub(crate) struct Caches {
    folders: Folders,
    pub most_bytes: u64,
    /// The one that was used longest ago comes first.
    saved: Mutex<Vec<Arc<Saved>>>,
}

impl Caches {
    pub(crate) fn open(folders: &Folders, most_bytes: u64) -> Result<Self> {
        let caches = Self { folders: folders.clone(), most_bytes, saved: Mutex::default() };
        let labelled = |folder: PathBuf| {
            let cache_folder = caches.cache_folder(folder);
            Some(Saved { label: Label::load(&cache_folder.folder.join(LABEL)).ok()??, cache_folder })
        };
        let mut found: Vec<_> = folders::entries(&folders.caches)?.into_iter().filter_map(labelled).collect();
        found.sort_by_key(|saved| saved.label.saved_at);
        found.into_iter().for_each(|saved| caches.admit(saved));
        Ok(caches)
    }

    fn cache_folder(&self, folder: PathBuf) -> CacheFolder {
        CacheFolder { folder, folders: self.folders.clone(), is_kept: AtomicBool::new(false) }
    }

    fn list(&self) -> MutexGuard<'_, Vec<Arc<Saved>>> {
        self.saved.lock()
    }

    pub(crate) fn find(&self, key: &CacheKey) -> Option<Arc<Saved>> {
        self.find_by(|label| label.key == *key)
    }

    pub(crate) fn find_by(&self, fits: impl Fn(&Label) -> bool) -> Option<Arc<Saved>> {
        let mut list = self.list();
        let index = list.iter().rposition(|saved| fits(&saved.label))?;
        list[index..].rotate_left(1);
        list.last().iter().for_each(|saved| folders::mark_used(&saved.cache_folder.folder));
        list.last().cloned()
    }

    /// Lets go of the caches that are old and that no job is copying, and returns their sizes.
    pub(crate) fn retire(&self, is_old: impl Fn(&Path) -> bool, dry_run: bool) -> Vec<u64> {
        let mut sizes = Vec::new();
        self.list().retain(|saved| {
            let is_due = Arc::strong_count(saved) == 1 && is_old(&saved.cache_folder.folder);
            sizes.extend(is_due.then_some(saved.label.bytes));
            let stays = dry_run || !is_due;
            saved.cache_folder.is_kept.store(stays, Ordering::Relaxed);
            stays
        });
        sizes
    }

    /// For a file worker to fill.
    pub(crate) fn forget(&self, repository: &RepositoryId) {
        let mut list = self.list();
        let theirs = list.extract_if(.., |saved| saved.label.key.repository == *repository);
        theirs.for_each(|saved| saved.cache_folder.is_kept.store(false, Ordering::Relaxed));
    }

    pub(crate) fn empty_cache_folder(&self, user: User) -> Result<CacheFolder> {
        let cache_folder = self.cache_folder(self.folders.caches.join(random_id()));
        [&cache_folder.folder, &cache_folder.content()]
            .into_iter()
            .try_for_each(|folder| folders::create_open(folder))?;
        std::os::unix::fs::chown(cache_folder.content(), Some(user.uid), Some(user.gid))?;
        Ok(cache_folder)
    }

    /// The content must be on disk already, or a power cut could leave a cache of empty files.
    pub(crate) async fn keep(&self, saved: Saved) -> Result<()> {
        let labelled = move || saved.label.save(&saved.cache_folder.folder.join(LABEL)).map(|()| saved);
        self.admit(crate::base::blocking(labelled).await?);
        Ok(())
    }

    fn admit(&self, new: Saved) {
        let (mut list, retire) =
            (self.list(), |old: Arc<Saved>| old.cache_folder.is_kept.store(false, Ordering::Relaxed));
        list.extract_if(.., |old| old.label.key == new.label.key).for_each(retire);
        new.cache_folder.is_kept.store(true, Ordering::Relaxed);
        list.push(Arc::new(new));
        while list.iter().map(|saved| saved.label.bytes).sum::<u64>() > self.most_bytes {
            retire(list.remove(0));
        }
    }
}
