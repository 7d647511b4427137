//! What every part of the node uses: its folders, its identity, and confining a process.

pub(crate) mod clock;
pub(crate) mod confine;
pub(crate) mod file_worker;
pub(crate) mod folders;
pub(crate) mod identity;
pub(crate) mod ipc;
pub(crate) mod mask;
pub(crate) mod remove;
pub(crate) mod resources;
pub(crate) mod secrets;
