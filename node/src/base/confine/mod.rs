//! The kernel's means of confinement. They exist on Linux only; elsewhere each of them fails, and says so.

#[cfg(target_os = "linux")]
mod landlock;
#[cfg(target_os = "linux")]
mod mounts;
#[cfg(target_os = "linux")]
mod namespaces;
#[cfg(target_os = "linux")]
mod privileges;
#[cfg(target_os = "linux")]
pub(crate) use {
    self::landlock::{Ruleset, landlock_abi},
    namespaces::enter_namespaces,
    privileges::{become_file_worker, become_supervisor, hide_memory, prepare_step},
};

#[cfg(not(target_os = "linux"))]
mod unsupported;
#[cfg(not(target_os = "linux"))]
pub(crate) use unsupported::*;

use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// What Landlock lets a process do. All else is denied. A path that does not exist grants nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Policy {
    /// Every right that this ABI knows is enforced, or nothing runs.
    pub abi: u32,
    /// If set, any folder may be listed, and everything at the root but these may be read and run.
    pub read_root_except: Option<Vec<PathBuf>>,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// Files here may be written, but none made or removed.
    pub write_existing: Vec<PathBuf>,
}

impl Policy {
    pub(crate) fn digest(&self) -> String {
        format!(
            "sha256:{}",
            muster_common::base::keys::sha256_hex(&serde_json::to_vec(self).unwrap_or_default())
        )
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    pub(crate) fn current() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }

    pub(crate) fn is_root(self) -> bool {
        self.uid == 0
    }
}

/// A folder or file of the host, as a sandbox sees it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
}

/// How to build the host sandbox's world.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct NamespacePlan {
    /// An empty folder on which to build the new root.
    pub root: PathBuf,
    pub user: User,
    pub mounts: Vec<Mount>,
    /// Covered with an empty folder or file, should a mount bring them into sight.
    pub hidden: Vec<PathBuf>,
    /// The files by which the sandbox joins its cgroups. Without any, its supervisor enforces the limits.
    pub cgroups: Vec<PathBuf>,
    pub limits: crate::base::resources::Limits,
}

/// In a new process, after the fork. A daemon that was started with `nohup` or `&` ignores some signals, and would
/// pass that on.
pub(crate) fn reset_signals() {
    // SAFETY: the default action needs no handler, and all zeroes is the empty set. Error numbers are refused.
    unsafe {
        (1..=64).for_each(|signal| _ = libc::signal(signal, libc::SIG_DFL));
        // The C library refuses the two signals that it uses itself, and its `posix_spawn` leaves them ignored.
        #[cfg(target_os = "linux")]
        for signal in [32, 33] {
            libc::syscall(
                libc::SYS_rt_sigaction,
                signal,
                [0_u64; 4].as_ptr(),
                std::ptr::null_mut::<u64>(),
                8,
            );
        }
        libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
    }
}
