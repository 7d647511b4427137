//! Lends the owner the rights that a job took away from its own files, for as long as they are being read.

use anyhow::Result;
use std::cell::Cell;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

pub(super) const READ_FILE: u32 = 0o400;
pub(super) const READ_FOLDER: u32 = 0o500;

thread_local!(static MAY_LEND: Cell<bool> = const { Cell::new(true) });

/// For a helper whose job is running, and would see its modes change.
pub(super) fn stop_lending() {
    MAY_LEND.set(false);
}

/// Puts every mode back when dropped, because the job may go on in the tree.
#[derive(Default)]
pub(super) struct LentRights(Vec<(PathBuf, u32)>);

impl LentRights {
    pub(super) fn lend(&mut self, path: &Path, rights: u32) -> Result<()> {
        let found = path.symlink_metadata()?;
        anyhow::ensure!(!found.is_symlink(), "it has been replaced by a link");
        if found.mode() & rights != rights && MAY_LEND.get() {
            fs::set_permissions(path, Permissions::from_mode(found.mode() | rights))?;
            self.0.push((path.to_owned(), found.mode()));
        }
        Ok(())
    }
}

impl Drop for LentRights {
    fn drop(&mut self) {
        // What is in a folder comes before the folder.
        for (path, mode) in self.0.drain(..).rev() {
            let _ = fs::set_permissions(path, Permissions::from_mode(mode));
        }
    }
}
