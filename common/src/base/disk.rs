//! Room on a disk, and accounts of what has been freed there.

use bytesize::ByteSize;
use muster_proto::v1::Pile;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// What a user other than root may still write in that folder. Unlimited if the system does not say.
pub fn free_bytes(folder: &Path) -> u64 {
    rustix::fs::statvfs(folder).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Says so if less than `least` is free. The words stay the same for as long as that holds.
pub fn shortage(folder: &Path, least: u64) -> Option<String> {
    (free_bytes(folder) < least).then(|| {
        format!(
            "low on disk: less than {} (`min_free_disk`) is free for {}",
            ByteSize(least),
            folder.display()
        )
    })
}

/// Of the files beneath a folder. It follows no link, and passes over what it cannot read.
pub fn size_of(folder: &Path) -> u64 {
    let (mut bytes, mut folders) = (0u64, vec![folder.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            match entry.metadata() {
                Ok(found) if found.is_dir() => folders.push(entry.path()),
                Ok(found) => bytes = bytes.saturating_add(found.len()),
                Err(_) => {}
            }
        }
    }
    bytes
}

/// Counts one more thing of that kind.
pub fn add_freed(totals: &mut Vec<Pile>, kind: &str, bytes: u64) {
    match totals.iter_mut().find(|total| total.kind == kind) {
        Some(total) => (total.count, total.bytes) = (total.count + 1, total.bytes.saturating_add(bytes)),
        None => totals.push(Pile { kind: kind.to_owned(), count: 1, bytes }),
    }
}

/// A file that takes up room, so that a daemon can still record a cancel or a removal when its disk has filled.
pub struct Reserve(PathBuf);

impl Reserve {
    const SIZE: u64 = 8 << 20;

    pub fn in_folder(folder: &Path) -> Self {
        Self(folder.join("reserve"))
    }

    fn free_bytes(&self) -> u64 {
        self.0.parent().map_or(0, free_bytes)
    }

    /// Returns whether it has made room.
    pub fn release_if_full(&self) -> bool {
        self.free_bytes() < Self::SIZE / 2 && std::fs::remove_file(&self.0).is_ok()
    }

    /// Takes the room again once there is plenty.
    pub fn take_back(&self) {
        if !self.0.exists() && self.free_bytes() > 4 * Self::SIZE {
            let allocate =
                |file| rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, Self::SIZE);
            // A daemon works without a reserve, on a file system that cannot allocate one.
            let _ =
                std::fs::File::options().write(true).create_new(true).mode(0o600).open(&self.0).map(allocate);
        }
    }
}
