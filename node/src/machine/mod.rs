//! The state of the machine: what it enforces, whether it is idle, and its disk.

pub(crate) mod attestation;
pub(crate) mod doctor;
pub(crate) mod gc;
pub(crate) mod idle;
pub(crate) mod removal;
