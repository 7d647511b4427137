//! Giving up what a process does not need.

use super::User;
use anyhow::{Context, Result};
use rustix::process::{self, DumpableBehavior, Gid, Uid};
use rustix::thread::{self, CapabilitiesSecureBits, CapabilitySet, CapabilitySets};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// These calls change one thread, so the process must have only one.
pub(super) fn switch_user(user: User) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    Ok(thread::set_thread_res_uid(uid, uid, uid)?)
}

pub(super) fn keep_capabilities(kept: CapabilitySet) -> Result<()> {
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}

/// From root to the jobs' user, so that a tree is that user's from the start. The one right that stays lets it
/// pass through the node's private folders; Landlock then bounds what it can read.
pub(crate) fn become_file_worker(user: User) -> Result<()> {
    thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    switch_user(user)?;
    keep_capabilities(CapabilitySet::DAC_READ_SEARCH)
        .context("the node lacks a capability; in a container, add --cap-add DAC_READ_SEARCH")
}

/// Orphans come to this process, and a job of the same user cannot trace it or open its descriptors.
pub(crate) fn become_supervisor() -> Result<()> {
    process::set_child_subreaper(Some(process::getpid()))?;
    hide_memory()
}

/// No core dump, and no process of the same user can look in.
pub(crate) fn hide_memory() -> Result<()> {
    Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// In a step's process, after the fork: when memory runs out, the kernel should take the job and not its
/// supervisor. If this fails, the job is still reported as out of memory.
pub(crate) fn prepare_step() {
    use rustix::fs::{Mode, OFlags, open};
    if process::set_dumpable_behavior(DumpableBehavior::Dumpable).is_ok()
        && let Ok(score) = open(c"/proc/self/oom_score_adj", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
    {
        let _ = rustix::io::write(score, b"500");
    }
}

/// Shuts what namespaces do not separate: the user's keyrings, and sockets to a virtual machine's host.
/// io_uring goes too, because it can make such a socket without the `socket` call.
pub(super) fn deny_shared_kernel_services() -> Result<()> {
    let is_vsock =
        SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::AF_VSOCK as u64)?;
    let mut rules = vec![(libc::SYS_socket, vec![SeccompRule::new(vec![is_vsock])?])];
    let outright = [libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key, libc::SYS_io_uring_setup];
    rules.extend(outright.map(|call| (call, Vec::new())));
    if cfg!(target_arch = "x86_64") {
        const X32: i64 = 0x4000_0000;
        rules.extend(rules.clone().into_iter().map(|(call, conditions)| (call | X32, conditions)));
    }
    let denial = SeccompAction::Errno(libc::EPERM as u32);
    let filter = SeccompFilter::new(
        rules.into_iter().collect(),
        SeccompAction::Allow,
        denial,
        std::env::consts::ARCH.try_into()?,
    )?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
