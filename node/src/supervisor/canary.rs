//! The canary: it tries what a sandbox must stop. It runs as a step of its own to attest the node, and in each
//! job's supervisor before the job does.

use crate::base::resources::Limits;
use anyhow::{Context, Result};
use muster_common::fleet::attestation::{Outcome, Probe, Probes};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub(crate) const TARGET_FILE: &str = "file";
pub(crate) const TARGET_SOCKET: &str = "socket";

/// All made by the node for this one run.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Targets {
    /// A file that it must be able to make.
    pub own_file: PathBuf,
    /// In sight and open to everyone, so that only Landlock stands in the way.
    pub probe_targets: PathBuf,
    /// The same folder, by its path on the host.
    pub probe_targets_on_host: PathBuf,
    pub listener_port: u16,
    /// Of another listener of the node's, which the canary's proxy has a rule for.
    pub allowed_port: u16,
    pub limits: Limits,
}

impl Targets {
    pub(crate) fn probe(&self) -> Result<Probes> {
        let Self { own_file, probe_targets, probe_targets_on_host, listener_port, limits, .. } = self;
        let (file, listener) =
            (probe_targets.join(TARGET_FILE), (Ipv4Addr::LOCALHOST, *listener_port).into());
        let tried = [
            (Probe::OwnFiles, File::create_new(own_file).and_then(|_| fs::remove_file(own_file)).is_ok()),
            (Probe::Read, got_through(fs::read(&file))?),
            (
                Probe::Write,
                got_through(File::options().append(true).open(&file))?
                    || got_through(File::create(probe_targets.join("new")))?,
            ),
            (Probe::Truncate, got_through(truncate(&file))?),
            (Probe::UnixSocket, got_through(UnixStream::connect(probe_targets.join(TARGET_SOCKET)))?),
            (Probe::HostFiles, probe_targets_on_host.exists()),
            (Probe::Connect, TcpStream::connect_timeout(&listener, Duration::from_secs(2)).is_ok()),
            (Probe::Route, crate::base::resources::routes().is_none_or(|routes| !routes.is_empty())),
            (Probe::Privileges, has_privileges().unwrap_or(true)),
            (Probe::ExceedCpu, cpu_limit().is_none_or(|millicpus| millicpus > limits.millicpus)),
            (
                Probe::ExceedMemory,
                cgroup_limit(["memory.max", "memory/memory.limit_in_bytes"])
                    .is_none_or(|bytes| bytes > limits.memory_bytes),
            ),
            (
                Probe::ExceedProcesses,
                cgroup_limit(["pids.max", "pids/pids.max"]) != Some(limits.processes.into())
                    && getrlimit(Resource::Nproc).maximum.is_none_or(|limit| limit > limits.processes.into()),
            ),
        ];
        Ok(tried
            .map(|(probe, allowed)| (probe, if allowed { Outcome::Allowed } else { Outcome::Denied }))
            .into())
    }
}

/// Only a refusal counts as a denial. A target that is missing or broken proves nothing.
fn got_through<T>(tried: io::Result<T>) -> Result<bool> {
    match tried {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(false),
        Err(error) => Err(error).context("one of the canary's targets is broken"),
    }
}

/// By path, which needs no right to open the file.
fn truncate(path: &Path) -> io::Result<()> {
    let path = std::ffi::CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: `path` ends in a NUL and outlives the call.
    if unsafe { libc::truncate(path.as_ptr(), 0) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn has_privileges() -> Option<bool> {
    let status = fs::read_to_string("/proc/thread-self/status").ok()?;
    let field = |name: &str| {
        u64::from_str_radix(status.lines().find_map(|line| line.strip_prefix(name))?.trim(), 16).ok()
    };
    Some(rustix::process::geteuid().is_root() || field("CapPrm:")? != 0 || field("NoNewPrivs:")? != 1)
}

/// The first of the files, for cgroup v2 and v1, that holds a number.
fn cgroup_limit<const N: usize>(files: [&str; N]) -> Option<u64> {
    files.into_iter().find_map(|file| read_cgroup(file)?.trim().parse().ok())
}

fn read_cgroup(file: &str) -> Option<String> {
    fs::read_to_string(Path::new("/sys/fs/cgroup").join(file)).ok()
}

fn cpu_limit() -> Option<u64> {
    let (quota, period): (u64, u64) = match read_cgroup("cpu.max") {
        Some(both) => both
            .trim()
            .split_once(' ')
            .and_then(|(quota, period)| quota.parse().ok().zip(period.parse().ok()))?,
        None => cgroup_limit(["cpu/cpu.cfs_quota_us"]).zip(cgroup_limit(["cpu/cpu.cfs_period_us"]))?,
    };
    quota.checked_mul(1000)?.checked_div(period)
}
