//! This machine's own hub and node.

pub(crate) mod daemons;
