//! Where a job starts from.

pub(crate) mod lfs;
pub(crate) mod sources;
pub(crate) mod submodules;
