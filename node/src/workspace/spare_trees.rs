//! Trees that are checked out before their job is known, from the files that an earlier job left untouched.

use crate::base::confine::User;
use crate::base::disk::Disk;
use crate::base::folders::{self, Folders};
use crate::base::sandbox_dir::SandboxDir;
use crate::workspace::pool::Pool;
use crate::workspace::worktree::Worktree;
use anyhow::Result;
use muster_common::base::ids::{CommitId, RepositoryId, SandboxId};
use std::sync::Arc;

/// That of about a hundred files. A smaller tree is made as quickly afresh.
const MIN_INDEX: u64 = 8 << 10;
const BARRED_MARK: &str = "checked-out-again";

impl SandboxDir {
    /// For a tree that is checked out again after a run. That renews the change times of the files that it mends,
    /// which then no longer show what else a job did to them, such as setting extended attributes.
    pub(crate) fn bar_from_recycling(&self) -> std::io::Result<()> {
        std::fs::write(self.folder.join(BARRED_MARK), "")
    }
}

#[derive(PartialEq)]
struct Kind {
    repository: RepositoryId,
    user: User,
    is_confined: bool,
}

impl Kind {
    fn of(repository: &RepositoryId, sandbox: &SandboxDir) -> Self {
        Self {
            repository: repository.clone(),
            user: sandbox.user,
            is_confined: sandbox.posture.is_confined(),
        }
    }
}

struct SpareTree {
    /// Only its tree and the node's git directory are there.
    place: SandboxDir,
    commit: CommitId,
    folders: Folders,
}

impl Drop for SpareTree {
    fn drop(&mut self) {
        self.folders.discard(&self.place.folder);
    }
}

/// Used trees that have been cleaned for the next job on their repository.
pub(crate) struct SpareTrees {
    pool: Pool<Kind, SpareTree>,
    folders: Folders,
    disk: Arc<Disk>,
}

impl SpareTrees {
    pub(crate) fn new(room: usize, folders: Folders, disk: Arc<Disk>) -> Self {
        Self { pool: Pool::new(room), folders, disk }
    }

    pub(crate) fn drop_older_than(&self, age: std::time::Duration) {
        drop(self.pool.take_older_than(age));
    }

    /// Makes a spare tree of what can be had from a used sandbox, whose folder is now `trashed`. No process of its job may
    /// be left. `worktree_in` gives the job's worktree as it would be in any sandbox.
    pub(crate) fn recycle(
        &self,
        used: &SandboxDir,
        trashed: Arc<folders::Trashed>,
        worktree_in: impl Fn(&SandboxDir) -> Option<Worktree>,
    ) {
        let used = &SandboxDir { folder: trashed.0.clone(), ..used.clone() };
        let is_large = used.git_folder().join("index").metadata().is_ok_and(|index| index.len() >= MIN_INDEX);
        if !is_large || self.disk.shortage.borrow().is_some() || used.folder.join(BARRED_MARK).exists() {
            return;
        }
        let place =
            SandboxDir { folder: self.folders.spares.join(SandboxId::random().as_str()), ..used.clone() };

        let Some((worktree, remains)) = worktree_in(&place).zip(worktree_in(used)) else { return };
        let kind = Kind::of(&worktree.source().repository, used);
        let spare =
            SpareTree { place, commit: worktree.source().commit.clone(), folders: self.folders.clone() };
        let make = async move {
            let made = spare.fill(&worktree, remains).await;
            drop(trashed);
            made.inspect_err(|error| tracing::debug!("cannot recycle a tree: {error:#}")).ok().map(|()| spare)
        };
        drop(self.pool.add(kind, usize::MAX, || tokio::spawn(make)));
    }

    /// Puts a spare tree, if there is one, in the place of a new sandbox's empty one, and returns its commit. One
    /// that is being made is waited for, since that takes less than a checkout.
    pub(crate) async fn take_tree(
        &self,
        repository: &RepositoryId,
        sandbox: &SandboxDir,
    ) -> Result<Option<CommitId>> {
        let Some(making) = self.pool.take_soonest(&Kind::of(repository, sandbox)) else {
            return Ok(None);
        };
        let Ok(Some(spare)) = making.await else { return Ok(None) };
        if std::fs::rename(spare.place.tree(), sandbox.tree()).is_err() {
            return Ok(None);
        }
        std::fs::rename(spare.place.git_folder().join("index"), sandbox.git_folder().join("index"))?;
        Ok(Some(spare.commit.clone()))
    }
}

impl SpareTree {
    async fn fill(&self, worktree: &Worktree, remains: Worktree) -> Result<()> {
        for folder in [self.place.tree(), self.place.git_folder()] {
            folders::create_for(&folder, self.place.user)?;
        }
        worktree.recycle_from(remains).await
    }
}
