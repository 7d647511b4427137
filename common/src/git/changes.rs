//! What a commit has that its parents lack, in time that grows only with that.

use super::contents::{FOLDER_MODE, MAX_PATHS};
use super::objects;
use anyhow::{Result, ensure};
use git2::{Oid, Repository};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Visits each file, folder and submodule that no parent has at its path, with its mode. The top folder has the empty
/// path. A parent that the repository lacks counts as empty.
pub fn walk(
    repository: &Repository,
    commit: Oid,
    mut visit: impl FnMut(&Path, u32, Oid) -> Result<()>,
) -> Result<()> {
    let odb = repository.odb()?;
    let (top, parents) = objects::links_of(&odb, commit)?;
    let present = parents.into_iter().filter(|parent| objects::contains(&odb, *parent));
    let before = present.map(|parent| Ok(objects::links_of(&odb, parent)?.0)).collect::<Result<Vec<_>>>()?;
    let (mut pending, mut paths) =
        (Vec::from_iter((!before.contains(&top)).then(|| (PathBuf::new(), top, before))), 0);
    while let Some((folder, tree, before)) = pending.pop() {
        visit(&folder, FOLDER_MODE, tree)?;
        let before =
            before.into_iter().map(|tree| repository.find_tree(tree)).collect::<Result<Vec<_>, _>>()?;
        for entry in &repository.find_tree(tree)? {
            paths += 1;
            ensure!(paths <= MAX_PATHS, "it has over {MAX_PATHS} files and folders");
            let is_alike = |old: &git2::TreeEntry<'_>| old.kind() == entry.kind();
            let old = Vec::from_iter(
                before
                    .iter()
                    .filter_map(|tree| Some(tree.get_name_bytes(entry.name_bytes()).filter(is_alike)?.id())),
            );
            if old.contains(&entry.id()) {
                continue;
            }
            match (folder.join(OsStr::from_bytes(entry.name_bytes())), entry.filemode() as u32) {
                (path, FOLDER_MODE) => pending.push((path, entry.id(), old)),
                (path, mode) => visit(&path, mode, entry.id())?,
            }
        }
    }
    Ok(())
}
