//! Copies a folder with its times, modes and links, as a build tool needs to find it. No link is followed.

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// What a small file or a folder takes on a disk.
const BLOCK: u64 = 4096;

/// Seconds and nanoseconds.
pub(super) type Time = (i64, i64);

pub(super) fn modified(metadata: &Metadata) -> Time {
    (metadata.mtime(), metadata.mtime_nsec())
}

/// Dates it as if it had just been written.
pub(super) fn touch(path: &Path) -> std::io::Result<()> {
    set_modified(path, (0, rustix::fs::UTIME_NOW as _))
}

pub(super) fn set_modified(path: &Path, (tv_sec, nanoseconds): Time) -> std::io::Result<()> {
    let time = Timespec { tv_sec, tv_nsec: nanoseconds as _ };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// `admit` sees each thing before it is copied, with the room that it will take. Nothing else may be writing to
/// either folder.
pub(super) fn folder(
    from: &Path,
    to: &Path,
    admit: &mut impl FnMut(&Path, &Metadata, u64) -> Result<()>,
) -> Result<()> {
    let (mut pending, mut folders) = (vec![(from.to_owned(), to.to_owned())], Vec::new());
    let mut first_names: HashMap<(u64, u64), PathBuf> = HashMap::new();
    while let Some((from, to)) = pending.pop() {
        let mut copy = || {
            let metadata = from.symlink_metadata()?;
            if metadata.is_file() && metadata.nlink() > 1 {
                let first = first_names.entry((metadata.dev(), metadata.ino())).or_insert_with(|| to.clone());
                if *first != to {
                    return Ok(fs::hard_link(first, &to)?);
                }
            }
            admit(&from, &metadata, metadata.len().max(1).next_multiple_of(BLOCK))?;
            if metadata.is_dir() {
                fs::create_dir(&to)?;
                for entry in fs::read_dir(&from)? {
                    let name = entry?.file_name();
                    pending.push((from.join(&name), to.join(&name)));
                }
                folders.push((to.clone(), metadata));
                return Ok(());
            } else if metadata.is_symlink() {
                std::os::unix::fs::symlink(from.read_link()?, &to)?;
            } else if metadata.is_file() {
                // This shares the blocks, on a file system that can.
                fs::copy(&from, &to)?;
            } else {
                return Ok(());
            }
            anyhow::Ok(set_modified(&to, modified(&metadata))?)
        };
        copy().with_context(|| {
            muster_common::base::text::quoted(&from.file_name().unwrap_or_default().to_string_lossy())
        })?;
    }
    for (folder, metadata) in folders.iter().rev() {
        fs::set_permissions(folder, fs::Permissions::from_mode(metadata.mode() & 0o777))?;
        set_modified(folder, modified(metadata))?;
    }
    Ok(())
}
