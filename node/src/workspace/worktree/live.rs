//! Collecting a tree while its job runs.
//!
//! That happens in a git directory of its own, so that it can be given up at any point, and shares no file with the
//! collection of the result. The helper can only read the tree.

use super::module::{self, Module};
use super::{Collected, Worktree, collect, rights};
use crate::base::folders;
use anyhow::Result;
use muster_common::git::objects;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

impl Worktree {
    /// The worktree to collect from while the job runs. `folder` must not exist.
    pub(crate) fn live(&self, folder: PathBuf) -> Result<Self> {
        folders::create_for(&folder, self.user)?;
        Ok(Self { git_folder: folder, borrows_from: Some(self.git_folder.clone()), ..self.clone() })
    }
}

/// The helper's side.
pub(super) fn collect(
    worktree: &Worktree,
    lender: &Path,
    request: &super::Request,
) -> Result<Option<Collected>> {
    rights::stop_lending();
    let Worktree { git_folder, mirror_objects, manifest, .. } = worktree;
    let (snapshot, results) = (lender.join("snapshot"), lender.join("objects"));
    objects::create_borrowing_repository(
        git_folder,
        &[mirror_objects, &snapshot, &results],
        &manifest.shallow,
    )?;
    std::os::unix::fs::symlink(snapshot, worktree.snapshot_objects())?;
    copy_index(lender, git_folder)?;
    lend_modules(worktree, lender, &Module::top(worktree))?;
    if lender.join(module::GIVEN).exists() {
        fs::copy(lender.join(module::GIVEN), git_folder.join(module::GIVEN))?;
    }

    let collected = collect::run(worktree, request)?;
    // The job may have been removing a folder, or packing its objects, at that moment.
    if collected.as_ref().is_none_or(|collected| collected.left_out.is_empty()) {
        Ok(collected)
    } else {
        collect::run(worktree, request)
    }
}

/// Its date says which files can be taken as untouched.
fn copy_index(from: &Path, to: &Path) -> Result<()> {
    let (index, copy) = (from.join("index"), to.join("index"));
    fs::copy(&index, &copy)?;
    Ok(File::options().write(true).open(copy)?.set_modified(index.metadata()?.modified()?)?)
}

/// What the node knows of each submodule inside `outer`.
fn lend_modules(worktree: &Worktree, lender: &Path, outer: &Module) -> Result<()> {
    for from in folders::entries(&lender.join("modules")).unwrap_or_default() {
        let name = PathBuf::from(from.file_name().unwrap_or_default());
        let git_folder = outer.git_folder.join("modules").join(&name);
        let module = Module { path: name, tree: worktree.tree.clone(), git_folder };
        module.open(worktree)?;
        for file in ["HEAD", module::GIVEN].into_iter().filter(|file| from.join(file).exists()) {
            fs::copy(from.join(file), module.git_folder.join(file))?;
        }
        if from.join("index").exists() {
            copy_index(&from, &module.git_folder)?;
        }
        lend_modules(worktree, &from, &module)?;
    }
    Ok(())
}
