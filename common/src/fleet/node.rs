//! A node's state and size.

use crate::fleet::posture::Capability;
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};

crate::string_enum! {
    pub enum NodeState { Ready, Draining, InUse, Quarantined, Offline, Revoked }
}

/// What a node offers, or what jobs take of it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Resources {
    pub slots: u32,
    pub millicpus: u64,
    pub memory_bytes: u64,
}

impl Resources {
    pub fn plus(self, other: Self) -> Self {
        Self {
            slots: self.slots.saturating_add(other.slots),
            millicpus: self.millicpus.saturating_add(other.millicpus),
            memory_bytes: self.memory_bytes.saturating_add(other.memory_bytes),
        }
    }

    /// Stops at zero.
    pub fn minus(self, other: Self) -> Self {
        Self {
            slots: self.slots.saturating_sub(other.slots),
            millicpus: self.millicpus.saturating_sub(other.millicpus),
            memory_bytes: self.memory_bytes.saturating_sub(other.memory_bytes),
        }
    }

    pub fn covers(self, demand: Self) -> bool {
        demand.minus(self) == Self::default()
    }
}

pub fn cpus(millicpus: u64) -> f64 {
    millicpus as f64 / 1000.0
}

pub fn has(node: &proto::Node, capability: Capability) -> bool {
    node.capabilities.contains(&capability.to_string())
}

/// What a job gets on this node, told from its capabilities.
pub fn protection(node: &proto::Node) -> String {
    match (has(node, Capability::Sandbox), has(node, Capability::Container)) {
        (true, true) => "jobs run in containers, confined by Landlock".to_owned(),
        (true, false) => "jobs run in the host sandbox, confined by Landlock and namespaces".to_owned(),
        (false, _) => {
            "it has no sandbox, so jobs run unconfined, and only if they ask for --isolation host or any"
                .to_owned()
        }
    }
}

impl From<Resources> for proto::Resources {
    fn from(Resources { slots, millicpus, memory_bytes }: Resources) -> Self {
        Self { slots, millicpus, memory_bytes }
    }
}

impl From<proto::Resources> for Resources {
    fn from(proto::Resources { slots, millicpus, memory_bytes }: proto::Resources) -> Self {
        Self { slots, millicpus, memory_bytes }
    }
}
