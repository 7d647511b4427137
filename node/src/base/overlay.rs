//! Shows a saved cache in a sandbox's folder with no copy, by mounting the job's folder over it. Only root can.
//!
//! The mount covers the tree and the home together, so a cache folder can be removed or renamed like any other.

use anyhow::Result;
use std::fs;
use std::path::Path;

/// What was the job's folder is here while the overlay is mounted, and takes all that the job writes.
const UPPER: &str = "upper";

/// Whether one was mounted and not taken off. A restart of the machine does not change this.
pub(crate) fn is_in_use(sandbox: &Path) -> bool {
    sandbox.join(UPPER).exists()
}

/// It can be repeated after a restart of the machine. If it fails, the folder is a plain one again.
pub(crate) fn mount(sandbox: &Path, lower: &Path) -> Result<()> {
    let (job, work) = (sandbox.join("job"), sandbox.join("work"));
    let mounted = || {
        if !is_in_use(sandbox) {
            fs::rename(&job, sandbox.join(UPPER))?;
        }
        [&job, &work].into_iter().try_for_each(fs::create_dir_all)?;
        // A mount that was never taken off leaves a mark here, which refuses the next.
        let _ = fs::remove_dir_all(work.join("work"));
        system::mount([lower, &sandbox.join(UPPER), &work], &job)
    };
    mounted().inspect_err(|_| unmount(sandbox))
}

/// Leaves the job's folder with what the job wrote, and without the rest of the cache.
pub(crate) fn unmount(sandbox: &Path) {
    if is_in_use(sandbox) {
        system::unmount(&sandbox.join("job"));
        if let Err(error) = fs::rename(sandbox.join(UPPER), sandbox.join("job")) {
            tracing::warn!(%error, "cannot take the overlay off {}", sandbox.display());
        }
    }
}

#[cfg(target_os = "linux")]
mod system {
    use rustix::mount::{MountFlags, UnmountFlags};
    use std::os::fd::AsRawFd;
    use std::path::Path;

    pub(super) fn mount(layers: [&Path; 3], target: &Path) -> anyhow::Result<()> {
        // Descriptors, since a path may hold the options' own punctuation.
        let opened = layers.into_iter().map(std::fs::File::open).collect::<Result<Vec<_>, _>>()?;
        let named = ["lowerdir", "upperdir", "workdir"].iter().zip(&opened);
        let layers: String =
            named.map(|(name, folder)| format!("{name}=/proc/self/fd/{},", folder.as_raw_fd())).collect();
        // The first two make renamed folders and hard links behave as in a copy. Without the last, taking the mount off
        // would flush the whole disk.
        let options = std::ffi::CString::new(layers + "redirect_dir=on,index=on,metacopy=off,volatile")?;
        Ok(rustix::mount::mount(
            "muster",
            target,
            "overlay",
            MountFlags::NOSUID | MountFlags::NODEV,
            &*options,
        )?)
    }

    pub(super) fn unmount(target: &Path) {
        let _ = rustix::mount::unmount(target, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use std::path::Path;

    pub(super) fn mount(_: [&Path; 3], _: &Path) -> anyhow::Result<()> {
        anyhow::bail!("only Linux has overlays")
    }

    pub(super) fn unmount(_: &Path) {}
}
