//! Starting a hub, standing by for another, and moving or backing up its storage.

pub(crate) mod backup;
pub(crate) mod bootstrap_admin;
pub(crate) mod listen;
pub(crate) mod move_storage;
pub(crate) mod standby;
pub(crate) mod start;
pub(crate) mod storage_check;
pub(crate) mod wiring;
