//! What this machine is, and how much of it the node offers.

use muster_common::config::settings::Settings;
use muster_common::fleet::node::Resources;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// Inside a container these are the container's share, not the machine's.
pub(crate) fn offered(settings: &Settings) -> Resources {
    let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()));
    let memory =
        system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory).min(system.total_memory());
    Resources {
        slots: settings.slots.unwrap_or(cpus),
        millicpus: settings.cpus.unwrap_or(u64::from(cpus) * 1000),
        memory_bytes: settings.memory.unwrap_or(memory),
    }
}

pub(crate) fn kernel() -> String {
    System::kernel_version().unwrap_or_default()
}
