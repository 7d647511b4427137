//! Nodes, and placing jobs on them.

pub(crate) mod attestation;
pub(crate) mod doctor;
pub(crate) mod drift;
pub(crate) mod idle;
pub(crate) mod leases;
pub(crate) mod many_nodes;
pub(crate) mod scheduling;
pub(crate) mod shared_hubs;
