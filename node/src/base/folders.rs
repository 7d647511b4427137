//! The node's folder.

use crate::base::confine::User;
use crate::base::remove;
use anyhow::{Context, Result};
use muster_common::base::files;
use muster_common::base::home::{Daemon, Home};
use muster_common::base::ids::random_id;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub(crate) const ATTEMPTS: &str = "attempts";
/// In an attempt's folder.
pub(crate) const RECORD: &str = "record.json";
/// A file in a sandbox's folder that says that a job may have run there.
pub(crate) const USED_MARK: &str = "used";

#[derive(Clone)]
pub(crate) struct Folders {
    pub root: PathBuf,
    /// A record, log and journal for each attempt that is not settled.
    pub attempts: PathBuf,
    pub sandboxes: PathBuf,
    /// Sandboxes and trees that wait for a job. Emptied at each start.
    pub spares: PathBuf,
    pub mirrors: PathBuf,
    /// An empty file for each built image, dated to its last use.
    pub images: PathBuf,
    pub caches: PathBuf,
    /// Copies of this program, for sandboxes to mount.
    pub runtimes: PathBuf,
    /// Copies of the agents that are installed here, for sandboxes to mount.
    pub agents: PathBuf,
    /// Work that could not be delivered. Only `muster rm` deletes it.
    pub kept: PathBuf,
    /// Emptied at each start.
    pub scratch: PathBuf,
}

impl Folders {
    /// For a daemon that is starting.
    pub(crate) fn open(home: &Home) -> Result<Self> {
        let folders = Self::create(home)?;
        entries(&folders.scratch)?.into_iter().for_each(remove_in_background);
        entries(&folders.spares)?.iter().for_each(|spare| folders.discard(spare));
        Ok(folders)
    }

    pub(crate) fn create(home: &Home) -> Result<Self> {
        let root = home.folder(Daemon::Node).canonicalize()?;
        // Files further down are open to the jobs' user. This is what keeps other users out.
        fs::set_permissions(&root, fs::Permissions::from_mode(0o700))?;
        let folder = |name| {
            let path = root.join(name);
            files::create_private_folder(&path).map(|()| path)
        };
        Ok(Self {
            attempts: folder(ATTEMPTS)?,
            sandboxes: folder("sandboxes")?,
            spares: folder("spares")?,
            mirrors: folder("mirrors")?,
            images: folder("images")?,
            caches: folder("caches")?,
            runtimes: folder("runtimes")?,
            agents: folder("agents")?,
            kept: folder("kept")?,
            scratch: folder("scratch")?,
            root: root.clone(),
        })
    }

    /// Takes a folder out of its place at once, and deletes it in the background.
    pub(crate) fn discard(&self, folder: &Path) {
        drop(self.move_to_trash(folder));
    }

    /// As [`Self::discard`], but it can be looked into until the returned value is dropped.
    pub(crate) fn move_to_trash(&self, folder: &Path) -> Option<Trashed> {
        super::overlay::unmount(folder);
        let trashed = self.scratch.join(random_id());
        match fs::rename(folder, &trashed) {
            Ok(()) => return Some(Trashed(trashed)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => tracing::warn!(%error, "cannot discard {}", folder.display()),
        }
        None
    }
}

pub(crate) struct Trashed(pub PathBuf);

impl Drop for Trashed {
    fn drop(&mut self) {
        remove_in_background(std::mem::take(&mut self.0));
    }
}

fn remove_in_background(path: PathBuf) {
    tokio::task::spawn_blocking(move || {
        if let Err(error) = remove::untrusted(&path) {
            tracing::warn!(%error, "cannot remove {}", path.display());
        }
    });
}

pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(fs::read_dir(folder)?.map(|entry| entry.map(|entry| entry.path())).collect::<Result<_, _>>()?)
}

/// A folder's date says when it was last used, and so when it is freed.
pub(crate) fn mark_used(folder: &Path) {
    let _ = fs::File::open(folder).and_then(|folder| folder.set_modified(std::time::SystemTime::now()));
}

/// Makes a folder that a job's user can look into, whatever the daemon's umask.
pub(crate) fn create_open(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    set_mode(folder, 0o755)
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> Result<()> {
    Ok(fs::set_permissions(path, fs::Permissions::from_mode(mode))?)
}

/// Makes a folder that is that user's.
pub(crate) fn create_for(folder: &Path, user: User) -> Result<()> {
    create_open(folder)?;
    std::os::unix::fs::chown(folder, Some(user.uid), Some(user.gid))
        .with_context(|| format!("cannot give a folder to user {}; set another `job_uid`", user.uid))
}

/// Returns once these files and folders are on disk. Side by side, they share the disk's flushes.
pub(crate) async fn sync_together(paths: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    let sync = |path: PathBuf| {
        tokio::task::spawn_blocking(move || {
            let synced = fs::File::open(&path).and_then(|file| file.sync_all());
            synced.with_context(|| format!("cannot write {}", path.display()))
        })
    };
    for syncing in Vec::from_iter(paths.into_iter().map(sync)) {
        syncing.await??;
    }
    Ok(())
}
