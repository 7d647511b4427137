//! A job's files: its worktree, its caches, and trees that are checked out ahead.

pub(crate) mod artifacts;
pub(crate) mod caches;
mod copy;
pub(crate) mod pool;
pub(crate) mod spare_trees;
pub(crate) mod worktree;
