//! Makes a spare tree out of a used one.
//!
//! Nothing is cleaned. The spare starts empty, its folders are made anew, and a file moves over only once it has
//! proved to be what a checkout would write. So whatever a job may have left, none of it comes along.

use super::files::{is_untouched, note_status};
use super::{Worktree, checkout, history};
use crate::workspace::copy;
use anyhow::Result;
use git2::{FileMode, Index, IndexEntry, ObjectType, Odb, Oid, Repository};
use muster_common::git::contents::SUBMODULE_MODE;
use muster_common::git::objects;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// See [`Worktree::salvage`].
pub(super) fn recycle_from(spare: &Worktree, remains: &Worktree) -> Result<()> {
    let Worktree { git_folder, mirror_objects, manifest, source, .. } = spare;
    objects::create_borrowing_repository(git_folder, &[mirror_objects], &manifest.shallow)?;
    fs::write(git_folder.join("HEAD"), format!("{}\n", source.commit))?;
    let (repository, used_index) = (spare.open()?, remains.git_folder.join("index"));
    let (mut index, used) = (repository.index()?, Index::open(&used_index)?);
    index.read_tree(&repository.head()?.peel_to_tree()?)?;

    if attributes(&used) == attributes(&index) && remains.tree.symlink_metadata()?.is_dir() {
        let checked_out_at = copy::modified(&used_index.metadata()?);
        let mut mover = Mover { spare, remains, odb: repository.odb()?, checked_out_at, open_folder: None };
        for mut entry in used.iter() {
            let wanted = index.get_path(path_of(&entry), 0);
            if wanted.is_some_and(|wanted| (wanted.id, wanted.mode) == (entry.id, entry.mode))
                && let Some(moved) = mover.take(&entry)
            {
                note_status(&mut entry, &moved);
                index.add(&entry)?;
            }
        }
    }
    index.write()?;
    checkout::date_after_files(&git_folder.join("index"), &index)?;
    checkout::write_files(&repository, source.commit.oid(), false, None)?;
    date_in_order(&repository, &spare.tree)?;
    // Dating the files has made it forget the trees.
    index.write_tree_to(&repository).and_then(|_| index.write())?;
    checkout::date_after_files(&git_folder.join("index"), &repository.index()?)
}

/// Dates the files as a checkout does, one after the other. Otherwise those that the last job changed would be the
/// newest, which `make` would act on, and access times would tell what it had read.
fn date_in_order(repository: &Repository, tree: &Path) -> Result<()> {
    let mut index = repository.index()?;
    for mut entry in index.iter().filter(|entry| entry.mode != SUBMODULE_MODE).collect::<Vec<_>>() {
        let file = tree.join(path_of(&entry));
        copy::touch(&file)?;
        note_status(&mut entry, &file.symlink_metadata()?);
        index.add(&entry)?;
    }
    Ok(())
}

/// Gives each file that has just been written the date of the one before it, which keeps that order.
pub(super) fn date_like_neighbours(repository: &Repository, tree: &Path, written: &[PathBuf]) -> Result<()> {
    let (mut index, written) = (
        repository.index()?,
        std::collections::HashSet::<&Path>::from_iter(written.iter().map(|path| &**path)),
    );
    let files = Vec::from_iter(index.iter().filter(|entry| entry.mode != SUBMODULE_MODE));
    let date = |entry: &IndexEntry| (entry.mtime.seconds().into(), entry.mtime.nanoseconds().into());
    let Some(mut before) = files.iter().map(date).min() else { return Ok(()) };
    for mut entry in files {
        if written.contains(path_of(&entry)) {
            let file = tree.join(path_of(&entry));
            copy::set_modified(&file, before)?;
            note_status(&mut entry, &file.symlink_metadata()?);
            index.add(&entry)?;
        }
        before = date(&entry);
    }
    Ok(())
}

/// Readies a spare tree of one commit for a checkout of another. Returns the paths that differ, unless it has had to
/// empty the tree.
pub(super) fn prepare_move(worktree: &Worktree, from: Oid, to: Oid) -> Result<Option<Vec<PathBuf>>> {
    let repository = worktree.open()?;
    let tree_of = |commit| repository.find_commit(commit)?.tree();
    let changes =
        tree_of(from).and_then(|from| repository.diff_tree_to_tree(Some(&from), Some(&tree_of(to)?), None));
    let is_of_rules = |change: git2::DiffDelta<'_>| change.new_file().path().is_none_or(is_attributes);
    if let Some(changes) = changes.ok().filter(|changes| !changes.deltas().any(is_of_rules)) {
        fs::write(worktree.git_folder.join("HEAD"), format!("{from}\n"))?;
        return Ok(Some(
            changes.deltas().filter_map(|change| change.new_file().path().map(Path::to_owned)).collect(),
        ));
    }
    // Other attributes may want other bytes even in a file that has not changed.
    crate::base::folders::entries(&worktree.tree)?
        .iter()
        .try_for_each(|entry| crate::base::remove::untrusted(entry))?;
    fs::remove_file(worktree.git_folder.join("index"))?;
    Ok(None)
}

struct Mover<'a> {
    spare: &'a Worktree,
    remains: &'a Worktree,
    odb: Odb<'a>,
    checked_out_at: copy::Time,
    /// The last one that has been found free of links, and made in the spare.
    open_folder: Option<PathBuf>,
}

impl Mover<'_> {
    /// Returns the file's status in the spare, if it has moved there.
    fn take(&mut self, entry: &IndexEntry) -> Option<fs::Metadata> {
        let (path, folder) = (path_of(entry), path_of(entry).parent()?);
        if self.open_folder.as_deref() != Some(folder) {
            history::without_links(&self.remains.tree, folder)?;
            fs::create_dir_all(self.spare.tree.join(folder)).ok()?;
            self.open_folder = Some(folder.to_owned());
        }
        let (from, to) = (self.remains.tree.join(path), self.spare.tree.join(path));
        self.is_pristine(entry, &from)?.then_some(())?;
        fs::rename(&from, &to).ok()?;
        to.symlink_metadata().ok()
    }

    /// The change time vouches for all that a file has but its content, which a mapping can alter unseen.
    fn is_pristine(&self, entry: &IndexEntry, file: &Path) -> Option<bool> {
        let found = file.symlink_metadata().ok()?;
        let mode = if entry.mode == u32::from(FileMode::BlobExecutable) { 0o755 } else { 0o644 };
        Some(
            found.is_file()
                && (found.mode() & 0o7777, found.nlink()) == (mode, 1)
                && is_untouched(entry, &found, self.checked_out_at)
                && self.odb.read_header(entry.id).ok()?.0 as u64 == found.len()
                && Oid::hash_file(ObjectType::Blob, file).ok()? == entry.id,
        )
    }
}

fn path_of(entry: &IndexEntry) -> &Path {
    Path::new(OsStr::from_bytes(&entry.path))
}

fn is_attributes(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.eq_ignore_ascii_case(".gitattributes"))
}

fn attributes(index: &Index) -> BTreeMap<Vec<u8>, (Oid, u32)> {
    let files = index.iter().filter(|entry| is_attributes(path_of(entry)));
    files.map(|entry| (entry.path, (entry.id, entry.mode))).collect()
}
