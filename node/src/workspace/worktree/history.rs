//! Reads a job's refs, index and objects without trusting its git directory: plain files only, and no link is followed.

use anyhow::Result;
use git2::Oid;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

const MAX_TEXT_FILE: u64 = 16 << 20;
const MAX_INDEX: u64 = 1 << 30;

/// Paths from the top of a tree.
pub(super) type Names = BTreeSet<Vec<u8>>;

/// Where a job left its branches.
#[derive(Default)]
pub(super) struct Refs {
    pub head: Option<Oid>,
    /// Branches by their short names, and each stash as `stash`, `stash-1` and so on.
    pub others: BTreeMap<String, Oid>,
    /// These may name any kind of object.
    pub tags: BTreeMap<String, Oid>,
}

/// The plain files at most `depth` folders beneath a folder, by their paths from there.
fn plain_files(root: &Path, depth: usize) -> Vec<PathBuf> {
    let mut files = Vec::new();
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder)).into_iter().flatten().flatten() {
            match entry.file_type() {
                Ok(kind) if kind.is_file() => files.push(folder.join(entry.file_name())),
                Ok(kind) if kind.is_dir() && folder.components().count() < depth => {
                    folders.push(folder.join(entry.file_name()))
                }
                _ => {}
            }
        }
    }
    files
}

/// `root/path`, if no part of `path` is a link.
pub(super) fn without_links(root: &Path, path: impl AsRef<Path>) -> Option<PathBuf> {
    path.as_ref().iter().try_fold(root.to_owned(), |parent, name| {
        let path = parent.join(name);
        path.symlink_metadata().is_ok_and(|found| found.is_dir() || found.is_file()).then_some(path)
    })
}

pub(super) fn read_bytes(root: &Path, path: impl AsRef<Path>) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(file) = without_links(root, path).and_then(|path| File::open(path).ok()) {
        let _ = file.take(MAX_TEXT_FILE).read_to_end(&mut bytes);
    }
    bytes
}

pub(super) fn read_text(root: &Path, path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&read_bytes(root, path)).into_owned()
}

pub(super) fn full_id(text: &str) -> Option<Oid> {
    Oid::from_str(text.trim()).ok().filter(|_| text.trim().len() == 40)
}

/// The git directory of the module at that path, if it is in the tree and no link leads to it.
pub(super) fn git_dir(tree: &Path, module: &Path) -> Option<PathBuf> {
    let own = without_links(tree, module.join(".git"))?;
    if own.is_dir() {
        return Some(own);
    }
    let text = read_text(tree, module.join(".git"));
    let mut place = module.to_owned();
    for part in Path::new(text.strip_prefix("gitdir: ")?.trim_end()).components() {
        match part {
            Component::Normal(name) => place.push(name),
            Component::ParentDir => place.pop().then_some(())?,
            Component::CurDir => {}
            Component::RootDir | Component::Prefix(_) => return None,
        }
    }
    without_links(tree, place).filter(|place| place.is_dir())
}

/// The refs in `refs/KIND`, by their short names.
fn refs_of_kind(git_dir: &Path, kind: &str) -> BTreeMap<String, Oid> {
    let (mut refs, prefix) = (BTreeMap::new(), format!(" refs/{kind}/"));
    for line in read_text(git_dir, "packed-refs").lines() {
        refs.extend(line.split_once(&prefix).and_then(|(id, name)| Some((name.to_owned(), full_id(id)?))));
    }
    if let Some(folder) = without_links(git_dir, format!("refs/{kind}")) {
        for name in plain_files(&folder, 16) {
            refs.extend(
                full_id(&read_text(&folder, &name)).map(|id| (name.to_string_lossy().into_owned(), id)),
            );
        }
    }
    refs
}

pub(super) fn read_refs(git_dir: &Path) -> Refs {
    let mut others = refs_of_kind(git_dir, "heads");
    let head = read_text(git_dir, "HEAD");
    let head = match head.trim().strip_prefix("ref: refs/heads/") {
        Some(branch) => others.get(branch).copied(),
        None => full_id(&head),
    };
    // The reflog is the list of stashes, oldest first.
    let stashes = read_text(git_dir, "logs/refs/stash");
    for (age, id) in stashes.lines().rev().filter_map(|line| full_id(line.split(' ').nth(1)?)).enumerate() {
        let mut name = if age == 0 { "stash".to_owned() } else { format!("stash-{age}") };
        while others.contains_key(&name) {
            name.push('_');
        }
        others.insert(name, id);
    }
    Refs { head, others, tags: refs_of_kind(git_dir, "tags") }
}

/// The job's index, if it has one. `copy` is a file of the node's.
pub(super) fn read_index(git_dir: &Path, copy: &Path) -> Result<Option<git2::Index>> {
    let Some(index) = without_links(git_dir, "index") else { return Ok(None) };
    std::io::copy(&mut File::open(index)?.take(MAX_INDEX), &mut File::create(copy)?)?;
    Ok(Some(git2::Index::open(copy)?))
}

pub(super) fn names_in(index: &git2::Index) -> Names {
    index.iter().map(|entry| entry.path).collect()
}

/// Puts the job's object files in a folder of the node's, leaving behind its `alternates` and whatever else
/// could lead libgit2 elsewhere.
pub(super) fn stage_objects(git_dir: &Path, staging: &Path) -> Result<()> {
    fs::create_dir_all(staging.join("pack"))?;
    let Some(objects) = without_links(git_dir, "objects") else { return Ok(()) };
    for file in plain_files(&objects, 1) {
        let Some((folder, name)) = file.to_str().and_then(|path| path.split_once('/')) else { continue };
        let is_loose = folder.len() == 2 && full_id(&format!("{folder}{name}")).is_some();
        let is_pack = folder == "pack" && (name.ends_with(".pack") || name.ends_with(".idx"));
        // Several modules may have the same file, and writing over a link to it would change the job's.
        if (is_loose || is_pack) && !staging.join(&file).exists() {
            let (from, to) = (objects.join(&file), staging.join(&file));
            fs::create_dir_all(staging.join(folder))?;
            fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop))?;
        }
    }
    Ok(())
}
