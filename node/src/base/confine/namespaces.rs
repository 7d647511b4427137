//! The host sandbox's user, mount, PID, network, IPC and UTS namespaces.

use super::{NamespacePlan, User, mounts, privileges};
use anyhow::{Context, Result};
use rustix::process::{self, DumpableBehavior, Pid, Resource, Rlimit, Signal, WaitOptions};
use rustix::thread::{CapabilitySet, LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::{fs, io};

/// Returns in a new process, which is PID 1 of the sandbox and has no privilege. The calling process, which must
/// have one thread, stays outside and exits when that one does.
///
/// With `neighbour`, a socket of another sandbox, it shares that one's network.
pub(crate) fn enter_namespaces(plan: &NamespacePlan, neighbour: Option<OwnedFd>) -> Result<()> {
    for file in &plan.cgroups {
        fs::write(file, "0")
            .with_context(|| format!("cannot join the cgroup {}; set `cgroups = false`", file.display()))?;
    }
    // An ordinary user needs the user namespace in order to mount. Root mounts first, while it can still reach
    // the node's folders, and then becomes an ordinary user itself.
    let is_root = User::current().is_root();
    let has_own_network = neighbour.is_none();
    if let Some(socket) = neighbour {
        join_network(&socket, is_root).context("cannot join the network of the job's services")?;
    }
    if !is_root {
        enter_user_namespace(plan.user).map_err(denied)?;
    }
    let mut others = UnshareFlags::NEWNS | UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS;
    others.set(UnshareFlags::NEWNET, has_own_network);
    unshare(others).map_err(denied)?;
    fork_and_wait()?;

    mounts::make_private().map_err(denied)?;
    mounts::build_root(plan).context("cannot build the sandbox's file system")?;
    rustix::system::sethostname(crate::base::sandbox_dir::HOST_NAME.as_bytes())?;
    if has_own_network {
        raise_loopback().context("cannot bring up the sandbox's loopback interface")?;
        // The name server needs its port. Where /proc/sys is read-only, the canary shows that there is none.
        let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    }
    if is_root {
        privileges::switch_user(plan.user)?;
        // A change of user makes /proc/self root's, and the maps are written there.
        process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
        enter_user_namespace(plan.user).map_err(denied)?;
    }
    // The kernel counts this in each user namespace by itself, so it limits the sandbox alone.
    let processes =
        process::getrlimit(Resource::Nproc).maximum.into_iter().chain([plan.limits.processes.into()]).min();
    process::setrlimit(Resource::Nproc, Rlimit { current: processes, maximum: processes })?;
    privileges::keep_capabilities(CapabilitySet::empty())?;
    privileges::deny_shared_kernel_services()?;
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

fn join_network(socket: &OwnedFd, is_root: bool) -> io::Result<()> {
    const NAMESPACE_OF_SOCKET: u32 = 0x894c;
    const OWNER_OF_NAMESPACE: u32 = 0xb701;
    // SAFETY: both requests take no argument, and return a new descriptor.
    let ask = |of: &OwnedFd, request: u32| match unsafe { libc::ioctl(of.as_raw_fd(), request as _) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: nothing else owns that descriptor.
        new => Ok(unsafe { OwnedFd::from_raw_fd(new) }),
    };
    let network = ask(socket, NAMESPACE_OF_SOCKET)?;
    if !is_root {
        // An ordinary user has rights over that network only inside the user namespace that owns it.
        move_into_link_name_space(ask(&network, OWNER_OF_NAMESPACE)?.as_fd(), Some(LinkNameSpaceType::User))?;
    }
    Ok(move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?)
}

fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors could invalidate any, and no caller asks for that.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

fn enter_user_namespace(User { uid, gid }: User) -> io::Result<()> {
    unshare(UnshareFlags::NEWUSER)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    fs::write("/proc/self/uid_map", format!("{uid} {uid} 1"))
}

fn denied(error: io::Error) -> anyhow::Error {
    let is = |setting: &str, value: &str| {
        fs::read_to_string(format!("/proc/sys/{setting}")).is_ok_and(|text| text.trim() == value)
    };
    let mend = if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor restricts them: give muster a profile with `userns,`, as its .deb and bootstrap.sh do, or run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
    } else if is("kernel/unprivileged_userns_clone", "0") {
        "run `sudo sysctl kernel.unprivileged_userns_clone=1`"
    } else if is("user/max_user_namespaces", "0") {
        "run `sudo sysctl user.max_user_namespaces=15000`"
    } else {
        "let the node's service or container use `unshare` and `mount`"
    };
    anyhow::anyhow!("user namespaces are denied ({error}); {mend}, or use the docker executor")
}

/// Only a child enters a new PID namespace.
fn fork_and_wait() -> Result<()> {
    // SAFETY: the process has one thread, so the child inherits no held lock.
    let child = match unsafe { libc::fork() } {
        0 => return Ok(()),
        ..0 => return Err(io::Error::last_os_error().into()),
        child => Pid::from_raw(child),
    };
    // The daemon takes the end of this socket for the end of the sandbox.
    rustix::stdio::dup2_stdin(fs::File::open("/dev/null")?)?;
    while let Err(rustix::io::Errno::INTR) = process::waitpid(child, WaitOptions::empty()) {}
    std::process::exit(0)
}

fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::DGRAM, None)?;
    // SAFETY: all zeroes is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as libc::c_char, b'o' as libc::c_char]);
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as libc::c_short;
    // SAFETY: this request reads one `ifreq`, and `request` is one.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
