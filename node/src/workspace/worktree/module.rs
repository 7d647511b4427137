//! The superproject or one submodule of a job's tree. The node has a git directory of its own for each, with its index
//! and the commit that was checked out, and all of those share one folder of objects.

use super::{Worktree, history};
use anyhow::Result;
use git2::{Oid, Repository};
use muster_common::base::keys::sha256_hex;
use muster_common::git::objects;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Names the git directory that the job was given, from the top of its tree.
pub(super) const GIVEN: &str = "given";

pub(super) struct Module {
    /// From the top of the tree, and so empty for the superproject.
    pub path: PathBuf,
    pub tree: PathBuf,
    pub git_folder: PathBuf,
}

/// Stands for a path where that cannot be a folder's name.
pub(super) fn folder_name(path: &Path) -> String {
    sha256_hex(path.as_os_str().as_bytes())[..32].to_owned()
}

impl Module {
    pub(super) fn top(worktree: &Worktree) -> Self {
        Self { path: PathBuf::new(), tree: worktree.tree.clone(), git_folder: worktree.git_folder.clone() }
    }

    pub(super) fn inner(&self, path: &Path) -> Self {
        let git_folder = self.git_folder.join("modules").join(folder_name(path));
        Self { path: self.path.join(path), tree: self.tree.join(path), git_folder }
    }

    pub(super) fn is_top(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    pub(super) fn open(&self, worktree: &Worktree) -> Result<Repository> {
        if !self.is_top() && !self.git_folder.join("objects").is_symlink() {
            objects::create_borrowing_repository(&self.git_folder, &[], &worktree.manifest.shallow)?;
            fs::remove_dir_all(self.git_folder.join("objects"))?;
            std::os::unix::fs::symlink(worktree.git_folder.join("objects"), self.git_folder.join("objects"))?;
        }
        let repository = objects::open_repository(&self.git_folder)?;
        repository.set_workdir(&self.tree, false)?;
        Ok(repository)
    }

    pub(super) fn checked_out(&self) -> Option<Oid> {
        history::full_id(&history::read_text(&self.git_folder, "HEAD"))
    }

    pub(super) fn note_given(&self, git_dir: &Path) -> Result<()> {
        Ok(fs::write(self.git_folder.join(GIVEN), git_dir.as_os_str().as_bytes())?)
    }
}

/// Every git directory that the job was given, from the top of its tree. It may have removed their submodules since.
pub(super) fn given_git_dirs(worktree: &Worktree) -> Vec<PathBuf> {
    let (mut pending, mut given) = (vec![worktree.git_folder.clone()], Vec::new());
    while let Some(folder) = pending.pop() {
        given.extend(
            fs::read(folder.join(GIVEN)).map(|path| PathBuf::from(std::ffi::OsStr::from_bytes(&path))),
        );
        pending.extend(crate::base::folders::entries(&folder.join("modules")).unwrap_or_default());
    }
    given
}
