//! The node's connection to the hub and its membership in the fleet.

pub(crate) mod certificate;
pub(crate) mod link;
pub(crate) mod serve;
pub(crate) mod unenrol;
