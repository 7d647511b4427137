//! Builds the host sandbox's root from nothing, so that whatever was not named is not there.

use super::{Mount, NamespacePlan};
use anyhow::{Context, Result, ensure};
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];

/// Keeps the mounts that follow from reaching the host.
pub(super) fn make_private() -> io::Result<()> {
    Ok(mount::mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)?)
}

pub(super) fn build_root(plan: &NamespacePlan) -> Result<()> {
    let inside = |path: &Path| plan.root.join(path.strip_prefix("/").unwrap_or(path));
    tmpfs(&plan.root, c"mode=755")?;
    let mut to_seal = vec![plan.root.clone(), plan.root.join("dev")];

    // Shallow before deep: a toolchain lies inside a hidden home, which may lie inside a system folder.
    let mut steps: Vec<(&PathBuf, Option<&Mount>)> =
        plan.mounts.iter().map(|mount| (&mount.target, Some(mount))).collect();
    steps.extend(plan.hidden.iter().map(|path| (path, None)));
    steps.sort_by_key(|(path, _)| path.components().count());
    for (path, mount) in steps {
        let target = inside(path);
        // Beneath /tmp, an earlier step may have left a link that leads out of the new root.
        let is_jobs = |above: &&Path| {
            plan.mounts.iter().any(|mount| mount.writable && above.starts_with(&mount.target))
        };
        let is_diverted = path.ancestors().filter(is_jobs).any(|above| inside(above).is_symlink());
        ensure!(!is_diverted, "an earlier step left a symbolic link on the way to {}", path.display());
        match mount {
            Some(mount) => {
                bind(mount, &target).with_context(|| format!("cannot mount {}", mount.source.display()))?
            }
            None if target.is_dir() => {
                tmpfs(&target, c"mode=755")?;
                to_seal.push(target);
            }
            None if target.is_file() => mount::mount_bind("/dev/null", &target)?,
            None => {}
        }
    }
    if plan.root.join("var").is_dir() {
        // It is there already if the node's owner has shown jobs something beneath it.
        let _ = symlink("../run", plan.root.join("var/run"));
    }
    build_devices(&plan.root.join("dev"), plan.limits.shared_memory_bytes())?;
    fs::create_dir(plan.root.join("proc"))?;
    mount::mount(
        "proc",
        plan.root.join("proc"),
        "proc",
        MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC,
        None,
    )
    .context("cannot mount /proc")?;
    to_seal.iter().try_for_each(|path| restrict(path, libc::MOUNT_ATTR_RDONLY, 0))?;

    std::env::set_current_dir(&plan.root)?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(std::env::set_current_dir("/")?)
}

fn bind(mount: &Mount, target: &Path) -> Result<()> {
    // As in /bin -> usr/bin.
    if mount.source == mount.target
        && let Ok(destination) = fs::read_link(&mount.source)
    {
        return Ok(symlink(destination, target)?);
    }
    if mount.source.is_dir() {
        fs::create_dir_all(target)?;
    } else if target.is_symlink() {
        // As /etc/resolv.conf often is. An ordinary mount would land where the link leads.
        let copy = mount::open_tree(
            CWD,
            &mount.source,
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
        )?;
        mount::move_mount(copy, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        return Ok(restrict(
            target,
            libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV,
            0,
        )?);
    } else if !target.exists() {
        target.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(target, "")?;
    }
    mount::mount_bind_recursive(&mount.source, target)?;
    let read_only = if mount.writable { 0 } else { libc::MOUNT_ATTR_RDONLY };
    Ok(restrict(target, read_only | libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV, libc::AT_RECURSIVE)?)
}

fn build_devices(dev: &Path, shared_memory: u64) -> Result<()> {
    tmpfs(dev, c"mode=755")?;
    for name in DEVICES {
        fs::write(dev.join(name), "")?;
        mount::mount_bind(Path::new("/dev").join(name), dev.join(name))?;
    }
    DEVICE_LINKS.iter().try_for_each(|(name, destination)| symlink(destination, dev.join(name)))?;
    tmpfs(&dev.join("shm"), &CString::new(format!("mode=1777,size={shared_memory},nr_inodes=65536"))?)?;
    fs::create_dir(dev.join("pts"))?;
    let options = c"newinstance,ptmxmode=0666,mode=0620";
    Ok(mount::mount("devpts", dev.join("pts"), "devpts", MountFlags::NOSUID | MountFlags::NOEXEC, options)?)
}

fn tmpfs(target: &Path, options: &CStr) -> io::Result<()> {
    fs::create_dir_all(target)?;
    Ok(mount::mount("tmpfs", target, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, options)?)
}

/// Unlike a remount, this reaches the mounts beneath, and need not repeat the flags that are locked.
fn restrict(target: &Path, attributes: u64, flags: libc::c_int) -> io::Result<()> {
    let path = CString::new(target.as_os_str().as_bytes())?;
    let request = libc::mount_attr { attr_set: attributes, attr_clr: 0, propagation: 0, userns_fd: 0 };
    // SAFETY: `path` ends in a NUL, and the size is that of `request`. Both outlive the call.
    match unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            &request,
            size_of_val(&request),
        )
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
