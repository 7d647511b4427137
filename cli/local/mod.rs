//! This machine's own hub and node.

pub(crate) mod daemons;
pub(crate) mod erase;
pub(crate) mod fleet;
mod launch;
mod logging;
pub(crate) mod node_flags;
mod on_demand;
pub(crate) mod start_report;
