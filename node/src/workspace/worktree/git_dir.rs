//! The git directory that a job gets for the superproject and for each submodule, laid out as git would.

use super::module::Module;
use super::{Worktree, history, lfs};
use anyhow::Result;
use git2::{Config, Oid};
use muster_common::git::objects;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// `place` is from the top of the tree. Returns the directory's configuration.
pub(super) fn write(worktree: &Worktree, module: &Module, place: &Path, commit: Oid) -> Result<Config> {
    let own = worktree.tree.join(place);
    let borrowed = match &worktree.objects_in_sandbox {
        Some(from_top) => way_up(place.strip_prefix(".git")?).join(from_top),
        None => worktree.mirror_objects.clone(),
    };
    objects::create_borrowing_repository(&own, &[&borrowed], &worktree.manifest.shallow)?;
    if module.is_top() || !objects::view(&[&worktree.mirror_objects])?.odb()?.exists(commit) {
        copy_private_packs(worktree, &own)?;
    }
    fs::copy(module.git_folder.join("index"), own.join("index"))?;
    for folder in ["refs/heads/muster", "hooks", "info"] {
        fs::create_dir_all(own.join(folder))?;
    }
    let branch = format!("refs/heads/{}", worktree.branch);
    fs::write(own.join(&branch), format!("{commit}\n"))?;
    fs::write(own.join("HEAD"), format!("ref: {branch}\n"))?;
    if !own.join("config").exists() {
        fs::write(
            own.join("config"),
            "[core]\n\trepositoryformatversion = 0\n\tfilemode = true\n\tbare = false\n",
        )?;
    }
    let mut config = Config::open(&own.join("config"))?;
    config.set_str("user.name", &worktree.source.author.name)?;
    config.set_str("user.email", &worktree.source.author.email)?;
    if module.is_top() {
        super::clone_refs::write(worktree, &own, &mut config)?;
    } else {
        // Relative, because the tree has one path in the sandbox and another on the host.
        config.set_str("core.worktree", &way_up(place).join(&module.path).to_string_lossy())?;
        let (link, target) = (module.tree.join(".git"), way_up(&module.path).join(place));
        if link.symlink_metadata().is_ok() {
            crate::base::remove::untrusted(&link)?;
        }
        fs::write(link, [&b"gitdir: "[..], target.as_os_str().as_bytes(), b"\n"].concat())?;
    }
    module.note_given(place)?;
    Ok(config)
}

/// Has git treat Git LFS files as git-lfs would, whether or not the job has that program.
pub(super) fn add_lfs_filter(git_dir: &Path, config: &mut Config) -> Result<()> {
    fs::create_dir_all(git_dir.join(lfs::STORE))?;
    fs::write(git_dir.join(lfs::STORE).join("filter.sh"), include_str!("lfs-filter.sh"))?;
    for direction in ["clean", "smudge"] {
        let command =
            format!(r#"sh "$(git rev-parse --git-common-dir)/{}/filter.sh" {direction}"#, lfs::STORE);
        config.set_str(&format!("filter.lfs.{direction}"), &command)?;
    }
    config.set_bool("filter.lfs.required", true)?;
    // The objects of older commits are not here, and cannot be fetched.
    Ok(config.set_bool("lfs.skipdownloaderrors", true)?)
}

fn copy_private_packs(worktree: &Worktree, git_dir: &Path) -> Result<()> {
    for objects in [worktree.snapshot_objects(), worktree.git_folder.join("objects")] {
        for file in fs::read_dir(objects.join("pack"))? {
            let file = file?;
            let copy = git_dir.join("objects/pack").join(file.file_name());
            if !copy.exists() {
                fs::copy(file.path(), copy)?;
            }
        }
    }
    Ok(())
}

fn way_up(path: &Path) -> PathBuf {
    path.iter().map(|_| "..").collect()
}

/// In the node's git directory for a module: the job's configuration as the node wrote it.
const GIVEN_CONFIG: &str = "given-config";
/// Nothing in these changes what `git add` does.
const HARMLESS: [&str; 11] = [
    "HEAD",
    "packed-refs",
    "config",
    "hooks",
    "index",
    "info",
    "lfs",
    "modules",
    "objects",
    "refs",
    "shallow",
];

pub(super) fn has_given_config(git_folder: &Path, git_dir: &Path) -> bool {
    fs::read(git_folder.join(GIVEN_CONFIG)).unwrap_or_default() == history::read_bytes(git_dir, "config")
}

pub(super) fn note_given_config(git_folder: &Path, git_dir: &Path) -> Result<()> {
    Ok(fs::write(git_folder.join(GIVEN_CONFIG), history::read_bytes(git_dir, "config"))?)
}

/// Whether every git directory still has the index and the settings that the node gave it.
pub(super) fn is_as_given(worktree: &Worktree) -> bool {
    let names = |folder: &Path| crate::base::folders::entries(folder).unwrap_or_default();
    let mut pending = vec![worktree.borrows_from.clone().unwrap_or_else(|| worktree.git_folder.clone())];
    while let Some(own) = pending.pop() {
        pending.extend(names(&own.join("modules")));
        let Ok(place) = fs::read(own.join(super::module::GIVEN)) else { continue };
        let Some(git_dir) = history::without_links(&worktree.tree, std::ffi::OsStr::from_bytes(&place))
        else {
            return false;
        };
        let is_harmless = |path: &PathBuf| HARMLESS.iter().any(|name| path.ends_with(name));
        let has_given_index =
            fs::read(own.join("index")).is_ok_and(|index| index == history::read_bytes(&git_dir, "index"));
        if !(names(&git_dir).iter().all(is_harmless)
            && names(&git_dir.join("info")).is_empty()
            && has_given_config(&own, &git_dir)
            && has_given_index)
        {
            return false;
        }
    }
    true
}
