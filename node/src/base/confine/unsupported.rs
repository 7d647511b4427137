//! Stands in for Linux's means of confinement on systems that have none of them.

use super::{NamespacePlan, Policy, User};
use anyhow::{Result, bail};
use std::io;

const NO_SANDBOX: &str = "Muster has no sandbox on this operating system";

pub(crate) enum Ruleset {}

impl Ruleset {
    pub(crate) fn new(_: &Policy) -> Result<Self> {
        bail!(NO_SANDBOX)
    }

    pub(crate) fn enforce(&self) -> io::Result<()> {
        match *self {}
    }
}

pub(crate) fn landlock_abi() -> Result<u32> {
    bail!(NO_SANDBOX)
}

pub(crate) fn enter_namespaces(_: &NamespacePlan, _: Option<std::os::fd::OwnedFd>) -> Result<()> {
    bail!(NO_SANDBOX)
}

pub(crate) fn become_file_worker(_: User) -> Result<()> {
    bail!(NO_SANDBOX)
}

pub(crate) fn become_supervisor() -> Result<()> {
    Ok(())
}

pub(crate) fn prepare_step() {}

/// No core dump.
pub(crate) fn hide_memory() -> Result<()> {
    use rustix::process::{Resource, Rlimit, setrlimit};
    Ok(setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?)
}
