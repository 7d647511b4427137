//! Deletes what a job left: folders without permissions, any depth of nesting, and links that must not be followed.

use muster_common::base::ids::random_id;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// `root` is the node's own, and no process of the job may still be running.
pub(crate) fn untrusted(root: &Path) -> io::Result<()> {
    if !root.symlink_metadata()?.is_dir() {
        return fs::remove_file(root);
    }
    let mut folders = Vec::new();
    let mut next = Some(root.to_owned());
    while let Some(folder) = next {
        for entry in fs::read_dir(&folder)?.collect::<io::Result<Vec<_>>>()? {
            if !entry.file_type()?.is_dir() {
                fs::remove_file(entry.path())?;
            } else if fs::remove_dir(entry.path()).is_err() {
                // Each folder moves up to the root first, so that neither paths nor a stack grow with depth.
                let flat = root.join(random_id());
                fs::set_permissions(entry.path(), Permissions::from_mode(0o700))?;
                fs::rename(entry.path(), &flat)?;
                folders.push(flat);
            }
        }
        if folder != root {
            fs::remove_dir(&folder)?;
        }
        next = folders.pop();
    }
    fs::remove_dir(root)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn depth_beyond_any_path_is_removed_and_links_lead_nowhere() {
        let scratch = tempfile::tempdir().unwrap();
        let (root, outside) = (scratch.path().join("root"), scratch.path().join("outside"));
        fs::create_dir_all(root.join("deep")).unwrap();
        fs::create_dir_all(outside.join("precious")).unwrap();
        std::os::unix::fs::symlink(&outside, root.join("deep/link")).unwrap();
        for _ in 0..2000 {
            fs::create_dir(root.join("next")).unwrap();
            fs::rename(root.join("deep"), root.join("next/deep")).unwrap();
            fs::rename(root.join("next"), root.join("deep")).unwrap();
        }
        fs::set_permissions(root.join("deep"), Permissions::from_mode(0o0)).unwrap();
        untrusted(&root).unwrap();
        assert!(!root.exists() && outside.join("precious").exists());
    }
}
