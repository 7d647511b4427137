//! What a setup leaves outside the cached folders. With that too, a job on the same commit need not run it.

use super::{Worktree, history};
use crate::base::folders::entries;
use crate::base::sandbox_dir::SCRATCH_FOLDERS;
use crate::workspace::copy;
use anyhow::{Result, ensure};
use git2::Index;
use muster_common::git::contents::SUBMODULE_MODE;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// In a cache's folder. It is laid out as a sandbox's folder is.
const REST: &str = "rest-of-setup";
/// In the node's git directory. Its date is later than all that the node wrote in the job's.
const START: &str = "before-setup";
/// Each job gets a plain copy of these, so more belongs in a cached folder.
const MAX_ROOM: u64 = 32 << 20;

/// All that is in the job's git directory, which borrows most objects and so is small.
fn git_files(worktree: &Worktree) -> Result<Vec<(PathBuf, fs::Metadata)>> {
    let (mut pending, mut found) = (entries(&worktree.tree.join(".git"))?, Vec::new());
    while let Some(path) = pending.pop() {
        let status = path.symlink_metadata()?;
        if status.is_dir() {
            pending.extend(entries(&path)?);
        }
        found.push((path, status));
    }
    Ok(found)
}

pub(super) fn note_start(worktree: &Worktree) -> Result<()> {
    let (file, given) = (worktree.git_folder.join(START), git_files(worktree)?);
    fs::write(&file, "")?;
    copy::date_after(&file, given.iter().map(|(_, status)| copy::changed(status)).max())
}

/// It may have installed hooks, and refreshed the index. Nothing else of a git directory can go to another job.
fn check_git_is_as_given(worktree: &Worktree, index: &Index) -> Result<()> {
    let (start, own) =
        (copy::modified(&worktree.git_folder.join(START).metadata()?), worktree.tree.join(".git"));
    let is_as_given = |(path, status): &(PathBuf, fs::Metadata)| {
        copy::changed(status) < start || path.starts_with(own.join("hooks")) || *path == own.join("index")
    };
    ensure!(
        git_files(worktree)?.iter().all(is_as_given) && own.join("HEAD").exists(),
        "it changed its git directory"
    );
    let content = |index: &Index| {
        Vec::from_iter(
            index.iter().map(|entry| (entry.path, entry.id, entry.mode, entry.flags_extended & 0xe000)),
        )
    };
    let staged = history::read_index(&own, &worktree.git_folder.join("job-index"))?;
    ensure!(staged.is_some_and(|staged| content(&staged) == content(index)), "it staged something");
    ensure!(index.iter().all(|entry| entry.mode != SUBMODULE_MODE), "it has submodules");
    Ok(())
}

/// Returns the number of files and folders. `roots` are the cached folders, from the job's folder.
pub(super) fn save(
    worktree: &Worktree,
    index: &Index,
    sandbox: &Path,
    roots: &[PathBuf],
    cache: &Path,
) -> Result<usize> {
    check_git_is_as_given(worktree, index)?;
    let (tracked, roots) =
        (history::names_in(index), Vec::from_iter(roots.iter().map(|root| sandbox.join("job").join(root))));
    let mut pending = vec![worktree.tree.clone(), worktree.tree.join(".git/hooks"), sandbox.join("job/home")];
    pending.extend(SCRATCH_FOLDERS.map(|(name, _)| sandbox.join(name)));
    let (mut count, mut room) = (0, 0);
    let mut admit = |found: &fs::Metadata| {
        (count, room) = (count + 1, room + copy::room(found));
        ensure!(room <= MAX_ROOM, "it left too much outside the cached folders");
        Ok(())
    };
    while let Some(folder) = pending.pop() {
        for path in entries(&folder)? {
            let name = path.strip_prefix(&worktree.tree).map_or(&b""[..], |name| name.as_os_str().as_bytes());
            let (prefix, is_folder) =
                ([name, b"/"].concat(), || path.symlink_metadata().is_ok_and(|found| found.is_dir()));
            let has_tracked_files =
                tracked.range(prefix.clone()..).next().is_some_and(|inner| inner.starts_with(&prefix));
            if name == b".git" || tracked.contains(name) || (roots.contains(&path) && is_folder()) {
                continue;
            } else if is_folder() && (has_tracked_files || roots.iter().any(|root| root.starts_with(&path))) {
                pending.push(path);
            } else {
                copy::all(&path, &cache.join(REST).join(path.strip_prefix(sandbox)?), &mut admit)?;
            }
        }
    }
    Ok(count)
}

pub(super) fn restore(cache: &Path, sandbox: &Path) -> Result<()> {
    let rest = cache.join(REST);
    if rest.exists() { copy::all(&rest, sandbox, &mut |_| Ok(())) } else { Ok(()) }
}
