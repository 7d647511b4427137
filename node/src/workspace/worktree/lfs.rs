//! Puts the content of Git LFS files into a tree, and takes it out again. No filter runs.

use super::files::note_status;
use super::module::Module;
use super::{checkout, history};
use anyhow::{Context, Result};
use git2::Repository;
use muster_common::base::ids::LfsId;
use muster_common::describe;
use muster_common::git::lfs::{self, Pointer};
use muster_common::git::objects::Additions;
use std::fs::{self, File};
use std::io;

use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// In a git directory.
pub(super) const STORE: &str = "lfs";

/// Replaces the pointers that a checkout has written with the objects in `folders`, and adds those to the job's store.
/// Returns the files whose objects are in none.
pub(super) fn fill_in(
    module: &Module,
    repository: &Repository,
    git_dir: &Path,
    files: Vec<(PathBuf, Pointer)>,
    folders: &[&Path],
) -> Result<Vec<(PathBuf, LfsId)>> {
    let (mut index, mut filled, mut lacking) = (repository.index()?, Vec::new(), Vec::new());
    for (path, Pointer { object, .. }) in files {
        // A file system that ignores case may have put a link in its place.
        let Some(file) = history::without_links(&module.tree, &path) else { continue };
        if Pointer::in_file(&file)?.is_none() {
            continue;
        }
        let Some(source) =
            folders.iter().map(|folder| folder.join(object.as_str())).find(|file| file.exists())
        else {
            lacking.push((module.path.join(path), object));
            continue;
        };
        let stored = git_dir.join(STORE).join(lfs::place(&object));
        stored.parent().into_iter().try_for_each(fs::create_dir_all)?;
        for copy in [&stored].into_iter().filter(|stored| !stored.exists()).chain([&file]) {
            io::copy(&mut File::open(&source)?, &mut File::create(copy)?)?;
        }
        // With the pointer's id and the content's size and times, git takes the file for unchanged without reading it.
        let (mut entry, found) =
            (index.get_path(&path, 0).context("it is not in the index")?, file.metadata()?);
        note_status(&mut entry, &found);
        index.add(&entry)?;
        filled.push(entry);
    }
    if !filled.is_empty() {
        // libgit2 would compare a file that is newer than the index with its pointer, and mark it as changed.
        checkout::date_after_files(&module.git_folder.join("index"), &index)?;
        index.read(true)?;
        filled.iter().try_for_each(|entry| index.add(entry))?;
        index.write()?;
    }
    Ok(lacking)
}

/// Copies a file into `folder`, under its hash.
pub(super) fn keep(file: &Path, folder: &Path) -> Result<Pointer> {
    let mut copy = NamedTempFile::new_in(folder)?;
    let pointer = Pointer::copying(File::open(file)?, &mut copy)?;
    copy.persist(folder.join(pointer.object.as_str()))?;
    Ok(pointer)
}

/// Copies what new pointers stand for from the job's own stores into `folder`. Returns what had to be left out.
pub(super) fn keep_committed(
    repository: &Repository,
    additions: &Additions,
    git_dirs: &[PathBuf],
    folder: &Path,
) -> Result<Vec<String>> {
    let stores: Vec<_> =
        git_dirs.iter().filter_map(|git_dir| history::without_links(git_dir, STORE)).collect();
    let mut left_out = Vec::new();
    for (id, _) in additions.objects.iter().filter(|_| !stores.is_empty()) {
        let Some(Pointer { object, .. }) = Pointer::in_blob(repository, *id)? else { continue };
        let stored = stores.iter().find_map(|store| history::without_links(store, lfs::place(&object)));
        let Some(stored) = stored.filter(|_| !folder.join(object.as_str()).exists()) else { continue };
        match keep(&stored, folder) {
            Ok(found) if found.object == object => {}
            Ok(_) => left_out.push(format!("the Git LFS object {object} (it is damaged)")),
            Err(error) => {
                left_out.push(format!("the Git LFS object {object} ({why})", why = describe(&error)))
            }
        }
    }
    Ok(left_out)
}
