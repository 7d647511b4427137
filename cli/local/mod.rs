//! This machine's own hub and node.

pub(crate) mod daemons;
pub(crate) mod fleet;
mod logging;
pub(crate) mod start_report;
