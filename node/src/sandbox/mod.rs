//! Where a step runs: in a container, in the host sandbox or unconfined.

pub(crate) mod containers;
pub(crate) mod executor;
pub(crate) mod helper_job;
pub(crate) mod spares;
