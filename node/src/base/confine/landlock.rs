//! Turns a [`Policy`] into a Landlock ruleset.

use super::Policy;
use anyhow::{Context, Result, bail, ensure};
use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, RulesetAttr,
    RulesetCreatedAttr, Scope,
};
use muster_common::fleet::attestation::MIN_LANDLOCK_ABI;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

/// The newest ABI whose rights have been thought through here. A newer kernel enforces these.
const NEWEST_KNOWN_ABI: u32 = 9;
const ASK_FOR_VERSION: u32 = 1;

/// Asks the kernel itself: `/sys/kernel/security` may be absent, and a seccomp filter may be in the way.
pub(crate) fn landlock_abi() -> Result<u32> {
    // SAFETY: with this flag the call reads no memory.
    let version = unsafe {
        libc::syscall(libc::SYS_landlock_create_ruleset, std::ptr::null::<u8>(), 0usize, ASK_FOR_VERSION)
    };
    let error = io::Error::last_os_error();
    match (u32::try_from(version), error.raw_os_error()) {
        (Ok(abi), _) => Ok(abi),
        (_, Some(libc::EOPNOTSUPP)) => {
            bail!("Landlock is switched off; add `landlock` to the kernel's `lsm=` parameter")
        }
        (_, Some(libc::ENOSYS)) => {
            bail!(
                "Landlock is missing from the kernel, or blocked by a seccomp filter; use Linux 5.19 or later, and allow the landlock_* system calls"
            )
        }
        _ => bail!("Landlock is blocked by a seccomp filter ({error}); allow the landlock_* system calls"),
    }
}

pub(crate) struct Ruleset(OwnedFd);

impl Ruleset {
    pub(crate) fn new(policy: &Policy) -> Result<Self> {
        ensure!(
            policy.abi >= MIN_LANDLOCK_ABI,
            "Landlock's ABI is {} here, and Muster needs {MIN_LANDLOCK_ABI}; use Linux 5.19 or later",
            policy.abi
        );
        let abi = ABI::from(policy.abi.min(NEWEST_KNOWN_ABI) as i32);
        let all = AccessFs::from_all(abi);
        let mut ruleset = landlock::Ruleset::default()
            .set_compatibility(CompatLevel::HardRequirement)
            .handle_access(all)?;
        if !Scope::from_all(abi).is_empty() {
            ruleset = ruleset.scope(Scope::from_all(abi))?;
        }
        let mut ruleset = ruleset.create()?;
        for (path, rights) in grants(policy, all)? {
            let Ok(metadata) = path.metadata() else { continue };
            let rights = if metadata.is_dir() { rights } else { rights & AccessFs::from_file(abi) };
            ruleset = ruleset.add_rule(PathBeneath::new(PathFd::new(&path)?, rights))?;
        }
        Option::from(ruleset).map(Self).context("the kernel made no Landlock ruleset")
    }

    /// Confines the calling thread and all that it starts. It only makes system calls, so it may follow a fork.
    pub(crate) fn enforce(&self) -> io::Result<()> {
        rustix::thread::set_no_new_privs(true)?;
        // SAFETY: the descriptor is an open ruleset, and the call reads no memory.
        match unsafe { libc::syscall(libc::SYS_landlock_restrict_self, self.0.as_raw_fd(), 0u32) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn grants(policy: &Policy, all: BitFlags<AccessFs>) -> Result<Vec<(PathBuf, BitFlags<AccessFs>)>> {
    let read = AccessFs::ReadFile | AccessFs::ReadDir | AccessFs::Execute;
    let write = all & !(AccessFs::MakeChar | AccessFs::MakeBlock);
    let write_existing = all & (read | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev);
    let mut grants = Vec::new();
    if let Some(excepted) = &policy.read_root_except {
        grants.push(("/".into(), AccessFs::ReadDir.into()));
        for entry in std::fs::read_dir("/")? {
            let entry = entry?;
            // A link in an image could point at what is excepted.
            if !entry.file_type()?.is_symlink() && !excepted.contains(&entry.path()) {
                grants.push((entry.path(), read));
            }
        }
    }
    for (paths, rights) in
        [(&policy.read, read), (&policy.write, write), (&policy.write_existing, write_existing)]
    {
        grants.extend(paths.iter().map(|path| (path.clone(), rights)));
    }
    Ok(grants)
}
