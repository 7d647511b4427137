//! Copies files with their times, modes and links, as a build tool needs to find them. No link is followed.

use anyhow::Result;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};
use std::fs::{self, File, Metadata};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

/// What a small file or a folder takes on a disk.
const BLOCK: u64 = 4096;
/// No file system's clock ticks more slowly. A longer wait means that the clock was set back.
const MAX_TICK: Duration = Duration::from_millis(2500);

/// Seconds and nanoseconds.
pub(super) type Time = (i64, i64);

pub(super) fn modified(metadata: &Metadata) -> Time {
    (metadata.mtime(), metadata.mtime_nsec())
}

pub(super) fn changed(metadata: &Metadata) -> Time {
    (metadata.ctime(), metadata.ctime_nsec())
}

pub(super) fn room(metadata: &Metadata) -> u64 {
    if metadata.is_file() { metadata.len().max(1).next_multiple_of(BLOCK) } else { BLOCK }
}

/// Dates it as if it had just been written.
pub(super) fn touch(path: &Path) -> std::io::Result<()> {
    set_modified(path, (0, UTIME_NOW as _))
}

pub(super) fn set_modified(path: &Path, (tv_sec, nanoseconds): Time) -> std::io::Result<()> {
    let time = Timespec { tv_sec, tv_nsec: nanoseconds as _ };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Dates the file later than `newest`. It waits for the file system's next tick, so that whatever changes from now on
/// is later than `newest` too.
pub(super) fn date_after(file: &Path, newest: Option<Time>) -> Result<()> {
    let began = Instant::now();
    loop {
        touch(file)?;
        if Some(modified(&file.metadata()?)) > newest || began.elapsed() > MAX_TICK {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// For a file or a symbolic link.
pub(super) fn file(from: &Path, to: &Path, is_link: bool, time: Time) -> std::io::Result<()> {
    if is_link {
        std::os::unix::fs::symlink(from.read_link()?, to)?;
    } else {
        // This shares the blocks, on a file system that can.
        fs::copy(from, to)?;
    }
    set_modified(to, time)
}

/// For a folder that has all its entries.
pub(super) fn close_folder(folder: &Path, mode: u32, time: Time) -> std::io::Result<()> {
    fs::set_permissions(folder, fs::Permissions::from_mode(mode & 0o777))?;
    set_modified(folder, time)
}

/// Copies a file or a whole folder, into one that may be there. `admit` sees each thing before it is copied.
pub(super) fn all(from: &Path, to: &Path, admit: &mut impl FnMut(&Metadata) -> Result<()>) -> Result<()> {
    to.parent().into_iter().try_for_each(fs::create_dir_all)?;
    let (mut pending, mut folders) = (vec![(from.to_owned(), to.to_owned())], Vec::new());
    while let Some((from, to)) = pending.pop() {
        let found = from.symlink_metadata()?;
        admit(&found)?;
        if found.is_dir() {
            for name in fs::read_dir(&from)?.map(|entry| entry.map(|entry| entry.file_name())) {
                pending.push(name.map(|name| (from.join(&name), to.join(&name)))?);
            }
            if !to.is_dir() {
                fs::create_dir(&to)?;
                folders.push((to, found));
            }
        } else if (found.is_file() || found.is_symlink()) && to.symlink_metadata().is_err() {
            file(&from, &to, found.is_symlink(), modified(&found))?;
        }
    }
    Ok(folders
        .iter()
        .rev()
        .try_for_each(|(folder, found)| close_folder(folder, found.mode(), modified(found)))?)
}

/// Returns once all that has been written to the folder's disk is on it.
#[cfg(target_os = "linux")]
pub(super) fn write_out(folder: &Path) -> Result<()> {
    Ok(rustix::fs::syncfs(File::open(folder)?)?)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn write_out(folder: &Path) -> Result<()> {
    rustix::fs::sync();
    Ok(File::open(folder)?.sync_all()?)
}
