//! What a commit names and does not hold: its submodules and its Git LFS files.

use super::gitmodules::{self, Declared};
use super::lfs::{self, Pointer};
use super::objects;
use crate::base::text::quoted;
use anyhow::{Result, ensure};
use git2::{AttrCheckFlags, IndexEntry, IndexTime, Oid, Repository};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub const SUBMODULE_MODE: u32 = 0o160000;
/// Nested ones included.
pub const MAX_SUBMODULES: usize = 1000;
/// A few small trees that name each other can stand for any number of paths.
pub(super) const MAX_PATHS: usize = 10_000_000;
const MAX_LFS_FILES: usize = 250_000;
const MAX_PATH: usize = 4096;
pub const FOLDER_MODE: u32 = 0o040000;
const PLAIN_MODE: u32 = 0o100644;

pub struct Submodule {
    pub path: PathBuf,
    pub commit: Oid,
    pub declared: Declared,
}

/// Of one commit, and not of its submodules.
#[derive(Default)]
pub struct Contents {
    pub submodules: Vec<Submodule>,
    /// Whether any attribute names the filter.
    pub uses_lfs: bool,
    pub lfs_files: Vec<(PathBuf, Pointer)>,
}

impl Contents {
    pub fn of(repository: &Repository, commit: Oid) -> Result<Self> {
        let tree = repository.find_commit(commit)?.tree()?;
        let (mut contents, declarations) = (Self::default(), gitmodules::in_tree(repository, &tree));
        let mut attributes = git2::Index::new()?;
        let is_wanted = |name: &[u8], mode| mode == SUBMODULE_MODE || name == b".gitattributes";
        walk(repository, tree.id(), is_wanted, |path, mode, id| {
            if mode == SUBMODULE_MODE {
                let name = path.to_string_lossy();
                ensure!(gitmodules::is_plain_path(&name), "{} is not a path for a submodule", quoted(&name));
                check_count(contents.submodules.len() + 1)?;
                let declared = declarations.get(path).cloned().unwrap_or_default();
                contents.submodules.push(Submodule { path: path.to_owned(), commit: id, declared });
            } else if is_file(mode) && path.ends_with(".gitattributes") {
                let text = repository.find_blob(id)?;
                contents.uses_lfs |= text.content().windows(10).any(|word| word == b"filter=lfs");
                attributes.add(&index_entry(path, PLAIN_MODE, id))?;
            }
            Ok(())
        })?;
        if !contents.uses_lfs {
            return Ok(contents);
        }
        // A handle of its own, which knows only this commit's attributes.
        let judge = objects::open_repository(repository.path())?;
        judge.set_index(&mut attributes)?;
        walk(
            repository,
            tree.id(),
            |_, _| true,
            |path, mode, id| {
                if is_file(mode)
                    && let Some(pointer) = Pointer::in_blob(repository, id)?
                    && lfs::is_tracked(&judge, path, AttrCheckFlags::INDEX_ONLY)?
                {
                    ensure!(
                        contents.lfs_files.len() < MAX_LFS_FILES,
                        "it has over {MAX_LFS_FILES} Git LFS files"
                    );
                    contents.lfs_files.push((path.to_owned(), pointer));
                }
                Ok(())
            },
        )?;
        Ok(contents)
    }
}

pub fn check_count(submodules: usize) -> Result<()> {
    ensure!(submodules <= MAX_SUBMODULES, "it has over {MAX_SUBMODULES} submodules");
    Ok(())
}

/// Whether `path`, from the top of the tree, is one of those that `--omit` names, or beneath one.
pub fn is_omitted(omit: &[String], path: &Path) -> bool {
    omit.iter().any(|omitted| omitted == "." || path.starts_with(omitted))
}

/// The omitted paths that are in a submodule, as that one spells them.
pub fn omitted_in(omit: &[String], submodule: &Path) -> Vec<String> {
    let inside = |path: &String| Some(Path::new(path).strip_prefix(submodule).ok()?.to_str()?.to_owned());
    omit.iter().filter_map(inside).collect()
}

/// An entry that vouches for no file on disk.
pub fn index_entry(path: &Path, mode: u32, id: Oid) -> IndexEntry {
    let never = IndexTime::new(0, 0);
    IndexEntry {
        path: path.as_os_str().as_bytes().to_vec(),
        mode,
        id,
        ctime: never,
        mtime: never,
        dev: 0,
        ino: 0,
        uid: 0,
        gid: 0,
        file_size: 0,
        flags: 0,
        flags_extended: 0,
    }
}

fn is_file(mode: u32) -> bool {
    mode & !0o777 == 0o100000
}

/// Visits all but the folders.
fn walk(
    repository: &Repository,
    root: Oid,
    is_wanted: impl Fn(&[u8], u32) -> bool,
    mut visit: impl FnMut(&Path, u32, Oid) -> Result<()>,
) -> Result<()> {
    let (mut pending, mut paths) = (vec![(PathBuf::new(), root)], 0);
    while let Some((folder, tree)) = pending.pop() {
        for entry in &repository.find_tree(tree)? {
            let path = || folder.join(OsStr::from_bytes(entry.name_bytes()));
            paths += 1;
            ensure!(paths <= MAX_PATHS, "it has over {MAX_PATHS} files and folders");
            ensure!(
                folder.as_os_str().len() + entry.name_bytes().len() < MAX_PATH,
                "it has a path of over {MAX_PATH} bytes"
            );
            match entry.filemode() as u32 {
                FOLDER_MODE => pending.push((path(), entry.id())),
                mode if is_wanted(entry.name_bytes(), mode) => visit(&path(), mode, entry.id())?,
                _ => {}
            }
        }
    }
    Ok(())
}
