//! Commands that set up repositories and forges.

pub(crate) mod forge;
pub(crate) mod init;
pub(crate) mod repo;
