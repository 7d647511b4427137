//! A confined job's tree as a host step or a shell meets it.

use crate::base::confine::User;
use crate::base::sandbox_dir::SandboxDir;
use anyhow::Result;
use rustix::fs::{AtFlags, Dir, FileType, Gid, Mode, OFlags, Uid};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

/// Deeper than any tree that git holds, and shallow enough for the stack and for the limit on open files.
const DEEPEST: usize = 200;

impl SandboxDir {
    /// The same folders, for a process that runs as the node's user with no sandbox.
    pub(crate) fn unconfined(&self) -> Self {
        Self { posture: self.posture.unconfined(), user: User::current(), ..self.clone() }
    }

    /// Lets git on the host find the objects that the tree borrows. The job cannot reach this link.
    pub(crate) fn link_objects(&self, mirror_objects: &Path) -> Result<()> {
        if self.posture.is_confined() {
            crate::base::folders::create_open(&self.folder.join(".muster"))?;
            std::os::unix::fs::symlink(mirror_objects, self.folder.join(".muster/objects"))?;
        }
        Ok(())
    }

    /// Lets git work in a tree that belongs to the job's user, without the hooks and the monitor that the job may
    /// have set. A filter or a pager that it has set still runs.
    pub(crate) fn host_env(&self) -> BTreeMap<String, String> {
        let tree = self.tree().display().to_string();
        let settings =
            [("safe.directory", &*tree), ("core.hooksPath", "/dev/null"), ("core.fsmonitor", "false")];
        let mut env = BTreeMap::from([("GIT_CONFIG_COUNT".to_owned(), settings.len().to_string())]);
        for (index, (key, value)) in settings.into_iter().enumerate() {
            env.insert(format!("GIT_CONFIG_KEY_{index}"), key.to_owned());
            env.insert(format!("GIT_CONFIG_VALUE_{index}"), value.to_owned());
        }
        env
    }

    /// Gives what a node that is root has made in the tree to the job's user. It follows no link, and is safe while
    /// the job runs.
    pub(crate) async fn hand_back(&self) -> Result<()> {
        let (tree, user) = (self.tree(), self.user);
        if user == User::current() {
            return Ok(());
        }
        crate::base::blocking(move || {
            Ok(give(open(rustix::fs::CWD, &tree, OFlags::DIRECTORY)?.as_fd(), user, DEEPEST)?)
        })
        .await
    }
}

fn open(
    folder: BorrowedFd<'_>,
    name: impl rustix::path::Arg,
    flags: OFlags,
) -> rustix::io::Result<std::os::fd::OwnedFd> {
    rustix::fs::openat(folder, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

fn give(opened: BorrowedFd<'_>, user: User, depth_left: usize) -> rustix::io::Result<()> {
    let status = rustix::fs::fstat(opened)?;
    let is_folder = FileType::from_raw_mode(status.st_mode) == FileType::Directory;
    // A second link may lie in a package store of the host's, which the job must not come to own.
    if status.st_uid != user.uid && (is_folder || status.st_nlink == 1) {
        rustix::fs::fchown(opened, Some(Uid::from_raw(user.uid)), Some(Gid::from_raw(user.gid)))?;
    }
    if !is_folder || depth_left == 0 {
        return Ok(());
    }
    for entry in Dir::read_from(opened)? {
        let entry = entry?;
        let name = entry.file_name();
        let Ok(status) = rustix::fs::statat(opened, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
        let is_wanted = match FileType::from_raw_mode(status.st_mode) {
            FileType::Directory => name != c"." && name != c"..",
            FileType::RegularFile => status.st_uid != user.uid,
            _ => false,
        };
        if is_wanted && let Ok(inner) = open(opened, name, OFlags::NONBLOCK) {
            give(inner.as_fd(), user, depth_left - 1)?;
        }
    }
    Ok(())
}
