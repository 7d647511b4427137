//! What this machine is, and how much of it the node offers.

use muster_common::config::settings::Settings;
use muster_common::fleet::node::Resources;
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// Inside a container these are the container's share, not the machine's.
static CPUS_AND_MEMORY: std::sync::LazyLock<(u32, u64)> = std::sync::LazyLock::new(|| {
    let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
    (cpus, system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory()))
});

pub(crate) fn offered(settings: &Settings) -> Resources {
    let (cpus, memory) = *CPUS_AND_MEMORY;
    Resources {
        slots: settings.slots.unwrap_or(cpus),
        millicpus: settings.cpus.unwrap_or(u64::from(cpus) * 1000),
        memory_bytes: settings.memory.unwrap_or(memory),
    }
}

pub(crate) fn kernel() -> String {
    System::kernel_version().unwrap_or_default()
}

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Limits {
    pub millicpus: u64,
    pub memory_bytes: u64,
    pub processes: u32,
}

impl Limits {
    /// The size of `/dev/shm`. Killing a process frees none of its files, so if they could take all the memory, the
    /// supervisor would have none left to end the job with.
    pub(crate) fn shared_memory_bytes(&self) -> u64 {
        (self.memory_bytes / 2).min(1 << 30)
    }
}

/// The devices that lead out, from the routing tables, so that no packet is sent.
pub(crate) fn routes() -> Option<BTreeSet<String>> {
    let ipv4 = std::fs::read_to_string("/proc/net/route").ok()?;
    let ipv6 = std::fs::read_to_string("/proc/net/ipv6_route").unwrap_or_default();
    let ipv4 = ipv4.lines().skip(1).filter_map(|route| route.split_whitespace().next());
    let ipv6 = ipv6.lines().filter_map(|route| route.split_whitespace().last());
    Some(ipv4.chain(ipv6).filter(|device| *device != "lo").map(str::to_owned).collect())
}

/// How many processes the kernel has killed in the group for lack of memory.
pub(crate) fn out_of_memory_kills(group: &Path) -> u64 {
    let count = |file| {
        let text = fs::read_to_string(group.join(file)).ok()?;
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    ["memory.events", "memory.oom_control", "memory/memory.oom_control"]
        .into_iter()
        .find_map(count)
        .unwrap_or(0)
}
