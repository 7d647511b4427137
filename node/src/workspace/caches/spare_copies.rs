//! Copies of caches that are made before their job is known, on a node that cannot mount them.

use super::{CacheFolder, CacheKey, CopyPlace, Task};
use crate::base::disk::Disk;
use crate::base::file_worker::{self, Reach};
use crate::base::folders::{self, Folders, Trashed};
use crate::base::sandbox_dir::SandboxDir;
use crate::workspace::pool::Pool;
use anyhow::Result;
use muster_common::base::ids::{RepositoryId, SandboxId};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// Only its job's folder and its marks are there.
pub(crate) struct SpareCopy {
    pub place: SandboxDir,
    /// The cache that it is a copy of.
    pub of: PathBuf,
    folders: Folders,
}

impl Drop for SpareCopy {
    fn drop(&mut self) {
        self.folders.discard(&self.place.folder);
    }
}

impl SandboxDir {
    pub(crate) fn cache_copy(&self) -> CopyPlace {
        CopyPlace { job: self.job_folder(), marks: self.git_folder().join("cache-marks") }
    }
}

/// A copy that is out of date, or that a job has had. It lies in that folder for as long as the second lives.
type Used = (SandboxDir, Box<dyn Send + Sync>);

/// They are pooled by their setup, so that a copy of an earlier cache is of use for the next.
pub(crate) struct SpareCopies {
    pool: Pool<CacheKey, SpareCopy>,
    folders: Folders,
    disk: Arc<Disk>,
}

impl SpareCopies {
    pub(crate) fn new(room: usize, folders: Folders, disk: Arc<Disk>) -> Self {
        Self { pool: Pool::new(room), folders, disk }
    }

    pub(crate) fn drop_older_than(&self, age: Duration) {
        drop(self.pool.take_older_than(age));
    }

    pub(super) fn forget(&self, repository: &RepositoryId) {
        drop(self.pool.take_all(|setup| setup.repository == *repository));
    }

    /// One that is being made is waited for, since that takes no longer than a new one.
    pub(crate) async fn take(&self, setup: &CacheKey) -> Option<SpareCopy> {
        self.pool.take_soonest(setup)?.await.ok()?
    }

    /// Unless there are `most` already. `like` is any sandbox of a job with that cache.
    pub(crate) fn copy_ahead(
        &self,
        setup: &CacheKey,
        cache: &Arc<CacheFolder>,
        like: &SandboxDir,
        most: usize,
    ) {
        self.add(setup, cache, like, most, async { None });
    }

    /// No process of the job may be left.
    pub(crate) fn recycle(
        &self,
        setup: &CacheKey,
        cache: &Arc<CacheFolder>,
        used: &SandboxDir,
        trashed: Arc<Trashed>,
    ) {
        let remains = SandboxDir { folder: trashed.0.clone(), ..used.clone() };
        self.add(setup, cache, used, usize::MAX, async { Some((remains, Box::new(trashed) as _)) });
    }

    /// Brings those of a setup up to a cache that has just been saved.
    pub(super) fn renew(&self, setup: &CacheKey, cache: &Arc<CacheFolder>, like: &SandboxDir) {
        for making in self.pool.take_all(|other| other == setup) {
            let outdated =
                async { making.await.ok()?.map(|spare| (spare.place.clone(), Box::new(spare) as _)) };
            self.add(setup, cache, like, usize::MAX, outdated);
        }
    }

    fn add(
        &self,
        setup: &CacheKey,
        cache: &Arc<CacheFolder>,
        like: &SandboxDir,
        most: usize,
        used: impl Future<Output = Option<Used>> + Send + 'static,
    ) {
        if self.disk.shortage.borrow().is_some() {
            return;
        }
        let place =
            SandboxDir { folder: self.folders.spares.join(SandboxId::random().as_str()), ..like.clone() };
        let (cache, folders) = (cache.clone(), self.folders.clone());
        let make = async move {
            let (spare, used) = (SpareCopy { place, of: cache.content(), folders }, used.await);
            let made = spare.fill(used.as_ref().map(|(place, _)| place)).await;
            drop(cache);
            made.inspect_err(|error| tracing::debug!("cannot copy a cache ahead: {error:#}"))
                .ok()
                .map(|()| spare)
        };
        drop(self.pool.add(setup.clone(), most, || tokio::spawn(make)));
    }
}

impl SpareCopy {
    async fn fill(&self, used: Option<&SandboxDir>) -> Result<()> {
        let SandboxDir { user, posture, .. } = self.place;
        let mut write = vec![self.place.job_folder(), self.place.git_folder()];
        write.iter().try_for_each(|folder| folders::create_for(folder, user))?;
        // The job can change the mode of this folder, though not what is in it.
        used.iter().try_for_each(|used| folders::set_mode(&used.job_folder(), 0o755))?;
        write.extend(used.map(SandboxDir::job_folder));
        let read = [self.of.clone()].into_iter().chain(used.map(SandboxDir::git_folder)).collect();
        let task = Task::Fill {
            cache: self.of.clone(),
            new: self.place.cache_copy(),
            used: used.map(SandboxDir::cache_copy),
        };
        file_worker::run("caches", Reach { user, is_confined: posture.is_confined(), read, write }, &task)
            .await
    }
}
