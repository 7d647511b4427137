//! Brings an index up to date with a job's files, as `git add --all` would. Unlike that, it takes the files of a
//! repository that the job made inside its tree, which would otherwise be lost.

use super::history::{self, Names};
use super::ignore::IgnoreRules;
use super::lfs;
use super::module::Module;
use super::rights::{LentRights, READ_FILE, READ_FOLDER};
use anyhow::Result;
use git2::{AttrCheckFlags, FileMode, Index, IndexEntry, IndexTime, Oid, Repository};
use muster_common::base::text::{quoted, shorten};
use muster_common::git::contents::{self, SUBMODULE_MODE};
use muster_common::git::lfs::{Pointer, is_tracked};
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

const ATTRIBUTES: &str = ".gitattributes";

/// A folder to read, and the rules of the folders around it.
type Pending = (PathBuf, Rc<IgnoreRules>);

pub(super) enum Folder {
    Plain,
    Submodule,
    /// A submodule that the job was not given, so that nothing says what its files are a change to.
    AbsentSubmodule,
    /// One that `git worktree add` made.
    Worktree,
}

/// What is known of the settings of the job's git, of which this code applies none.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Settings {
    AsGiven,
    /// A file with a filter or an encoding may differ from what git would store.
    Changed {
        is_sparse: bool,
    },
}

/// Says what a folder is, given its path and whether the index has a submodule there.
type Judge<'a> = &'a dyn Fn(&Path, bool) -> Folder;

struct Scan<'a> {
    module: &'a Module,
    tree: &'a Path,
    judge: Judge<'a>,
    settings: Settings,
    /// Where the content of Git LFS files goes.
    lfs_objects: &'a Path,
    /// What libgit2 takes for the working tree: only copies of the `.gitattributes` files. In the real one it would
    /// follow a link of that name, and wait for ever on a FIFO.
    stand_in: PathBuf,
    /// No ignore rule applies to these.
    tracked: &'a Names,
    /// Entries whose file has not been seen yet.
    unseen: BTreeMap<Vec<u8>, IndexEntry>,
    /// When the checkout's index was written. A file of that instant may have changed unnoticed.
    checked_out_at: (i64, i64),
    /// The tracked folders, which have been read ahead on several cores.
    read_ahead: HashMap<PathBuf, Listed>,
    rights: LentRights,
    changed: Vec<PathBuf>,
    added: Added,
}

#[derive(Default)]
pub(super) struct Added {
    /// Each with the reason.
    pub left_out: Vec<String>,
    pub has_ignored_any: bool,
    /// Whether a changed file has an encoding, which only git can apply.
    pub needs_git: bool,
    /// These have not been looked into.
    pub submodules: Vec<PathBuf>,
}

/// A folder's entries, each with its status.
type Listed = Vec<(std::ffi::OsString, Metadata)>;

fn list(folder: &Path) -> std::io::Result<Listed> {
    let with_status = |entry: std::io::Result<fs::DirEntry>| {
        entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?)))
    };
    // A job that is running may remove what has just been listed.
    let is_there =
        |entry: &std::io::Result<_>| !entry.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    fs::read_dir(folder)?.map(with_status).filter(is_there).collect()
}

/// One that is reached through a link is read too, and never asked for.
fn list_tracked(tree: &Path, tracked: &BTreeMap<Vec<u8>, IndexEntry>) -> HashMap<PathBuf, Listed> {
    let mut folders = Vec::from_iter(
        tracked.keys().filter_map(|path| Some(&path[..path.iter().rposition(|byte| *byte == b'/')?])),
    );
    folders.dedup();
    folders.sort_unstable();
    folders.dedup();
    let listed = crate::base::parallel::map(&folders, 8, |folder| {
        Some((as_path(folder).to_owned(), list(&tree.join(as_path(folder))).ok()?))
    });
    listed.into_iter().flatten().collect()
}

pub(super) fn add_all(
    repository: &Repository,
    index: &mut Index,
    module: &Module,
    tracked: &Names,
    judge: Judge<'_>,
    settings: Settings,
    lfs_objects: &Path,
) -> Result<Added> {
    let index_file = repository.path().join("index").metadata();
    let unseen = index.iter().map(|entry| (entry.path.clone(), entry)).collect();
    let mut scan = Scan {
        module,
        tree: &module.tree,
        judge,
        settings,
        lfs_objects,
        stand_in: repository.path().join("attributes"),
        tracked,

        checked_out_at: index_file.map(|file| (file.mtime(), file.mtime_nsec())).unwrap_or_default(),
        read_ahead: list_tracked(&module.tree, &unseen),
        rights: LentRights::default(),
        changed: Vec::new(),
        added: Added::default(),
        unseen,
    };
    super::empty_folder(&scan.stand_in)?;
    repository.set_workdir(&scan.stand_in, false)?;
    let mut folders = vec![Pending::default()];
    while let Some((folder, rules)) = folders.pop() {
        if let Err(error) = scan.read_folder(&folder, rules, &mut folders)
            && !is_gone(&module.tree.join(&folder))
        {
            scan.leave_out(&folder, &error);
            // What could not be looked at has not been seen to be deleted.
            scan.unseen.retain(|path, _| !as_path(path).starts_with(&folder));
        }
    }
    for path in scan.unseen.keys().filter(|_| settings != Settings::Changed { is_sparse: true }) {
        index.remove(as_path(path), 0)?;
    }
    // libgit2 heeds the attributes in the index too, so those go first.
    scan.changed.sort_by_key(|path| !path.ends_with(ATTRIBUTES));
    for path in std::mem::take(&mut scan.changed) {
        match scan.add_file(repository, index, &path) {
            Ok(()) => {}
            Err(_) if is_gone(&module.tree.join(&path)) => drop(index.remove(&path, 0)),
            Err(error) => scan.leave_out(&path, &error),
        }
    }
    Ok(scan.added)
}

impl Scan<'_> {
    fn read_folder(
        &mut self,
        folder: &Path,
        rules: Rc<IgnoreRules>,
        folders: &mut Vec<Pending>,
    ) -> Result<()> {
        let on_disk = self.tree.join(folder);
        self.rights.lend(&on_disk, READ_FOLDER)?;
        let rules = rules.with_file(folder, &self.read_rule_file(&on_disk, ".gitignore")?);
        let attributes = self.read_rule_file(&on_disk, ATTRIBUTES)?;
        if !attributes.is_empty() {
            fs::create_dir_all(self.stand_in.join(folder))?;
            fs::write(self.stand_in.join(folder).join(ATTRIBUTES), attributes)?;
        }
        for (name, found) in self.read_ahead.remove(folder).map_or_else(|| list(&on_disk), Ok)? {
            let path = folder.join(&name);
            if name == ".git" {
                continue;
            } else if found.is_dir() {
                folders.extend(self.rules_inside(&path, &rules).map(|rules| (path, rules)));
            } else if found.is_file() || found.is_symlink() {
                self.note_file(path, &found, &rules);
            }
        }
        Ok(())
    }

    /// As for git, only a plain file holds rules.
    fn read_rule_file(&mut self, folder: &Path, name: &str) -> Result<Vec<u8>> {
        if !folder.join(name).symlink_metadata().is_ok_and(|found| found.is_file()) {
            return Ok(Vec::new());
        }
        self.rights.lend(&folder.join(name), READ_FILE)?;
        Ok(history::read_bytes(folder, name))
    }

    /// `None` if nothing in the folder belongs in the result.
    fn rules_inside(&mut self, folder: &Path, outside: &Rc<IgnoreRules>) -> Option<Rc<IgnoreRules>> {
        let key = folder.as_os_str().as_bytes();
        let prefix = [key, b"/"].concat();
        let has_tracked_files =
            self.tracked.range(prefix.clone()..).next().is_some_and(|path| path.starts_with(&prefix));
        let is_linked = self.unseen.get(key).is_some_and(|entry| entry.mode == SUBMODULE_MODE);
        let is_ignored = outside.ignores(folder, true);
        if is_linked && fs::read_dir(self.tree.join(folder)).is_ok_and(|mut entries| entries.next().is_none())
        {
            self.unseen.remove(key);
            return None;
        }
        if !has_tracked_files && (is_linked || !is_ignored || self.tracked.contains(key)) {
            match (self.judge)(folder, is_linked) {
                Folder::Plain => {}
                Folder::Submodule => {
                    self.added.submodules.push(folder.to_owned());
                    return None;
                }
                Folder::Worktree => {
                    self.leave_out(folder, &anyhow::anyhow!("it is another worktree"));
                    return None;
                }
                Folder::AbsentSubmodule => {
                    self.unseen.remove(key);
                    self.leave_out(folder, &anyhow::anyhow!("it is a submodule that the job was not given"));
                    return None;
                }
            }
        }
        if !is_ignored {
            return Some(outside.clone());
        }
        self.added.has_ignored_any = true;
        has_tracked_files.then(|| Rc::new(IgnoreRules::Everything))
    }

    fn note_file(&mut self, path: PathBuf, found: &Metadata, rules: &IgnoreRules) {
        let key = path.as_os_str().as_bytes();
        if !self.tracked.contains(key) && rules.ignores(&path, false) {
            self.added.has_ignored_any = true;
        } else if self
            .unseen
            .remove(key)
            .is_none_or(|entry| !is_untouched(&entry, found, self.checked_out_at))
        {
            self.changed.push(path);
        }
    }

    fn add_file(&mut self, repository: &Repository, index: &mut Index, path: &Path) -> Result<()> {
        let on_disk = self.tree.join(path);
        let found = on_disk.symlink_metadata()?;
        let (mode, id) = if found.is_symlink() {
            (FileMode::Link, repository.blob(fs::read_link(&on_disk)?.as_os_str().as_bytes())?)
        } else {
            self.rights.lend(&on_disk, READ_FILE)?;
            let attribute = |name| {
                repository.get_attr(path, name, AttrCheckFlags::FILE_THEN_INDEX).map(|value| matches!(git2::AttrValue::from_string(value), git2::AttrValue::String(value) if value != "lfs"))
            };
            let has_encoding = attribute("working-tree-encoding")?;
            self.added.needs_git |= has_encoding;
            // It may have been decrypted.
            anyhow::ensure!(
                self.settings == Settings::AsGiven || !(has_encoding || attribute("filter")?),
                "it has a filter or an encoding, and the job's git does not work"
            );
            let mode = if found.mode() & 0o100 == 0 { FileMode::Blob } else { FileMode::BlobExecutable };
            (mode, self.blob(repository, path, &found)?)
        };
        Ok(index.add(&contents::index_entry(path, mode.into(), id))?)
    }

    fn blob(&self, repository: &Repository, path: &Path, found: &Metadata) -> Result<Oid> {
        let on_disk = self.tree.join(path);
        // As for git-lfs, an empty file and a pointer stay as they are.
        if found.len() > 0
            && is_tracked(repository, path, AttrCheckFlags::FILE_THEN_INDEX)?
            && Pointer::in_file(&on_disk)?.is_none()
        {
            return Ok(repository.blob(lfs::keep(&on_disk, self.lfs_objects)?.text().as_bytes())?);
        }
        // The path picks the attributes, and so the line endings.
        let is_streamed = found.len() > muster_common::git::large::MIN_SIZE
            && super::large_files::is_left_alone(repository, path, &on_disk)?;
        let mut blob = repository.blob_writer(Some(path).filter(|_| !is_streamed))?;
        std::io::copy(&mut File::open(&on_disk)?, &mut blob)?;
        Ok(blob.commit()?)
    }

    fn leave_out(&mut self, path: &Path, why: &anyhow::Error) {
        let why = shorten(&muster_common::describe(why), 100);
        self.added
            .left_out
            .push(format!("{} ({why})", quoted(&self.module.path.join(path).to_string_lossy())));
    }
}

/// A job can set a file's size and modification time, but not its change time.
pub(super) fn is_untouched(entry: &IndexEntry, found: &Metadata, checked_out_at: (i64, i64)) -> bool {
    let changed_at = (found.ctime(), found.ctime_nsec());
    changed_at == (entry.ctime.seconds().into(), entry.ctime.nanoseconds().into())
        && changed_at < checked_out_at
        && (entry.ino, entry.file_size) == (found.ino() as u32, found.size() as u32)
}

/// Has an entry vouch for its file as that is now, so that git need not read it.
pub(super) fn note_status(entry: &mut IndexEntry, found: &Metadata) {
    entry.mtime = IndexTime::new(found.mtime() as i32, found.mtime_nsec() as u32);
    entry.ctime = IndexTime::new(found.ctime() as i32, found.ctime_nsec() as u32);
    entry.file_size = found.size() as u32;
}

/// A job that is running may remove what has just been listed.
fn is_gone(path: &Path) -> bool {
    path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(std::ffi::OsStr::from_bytes(bytes))
}
