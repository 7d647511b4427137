//! Submitting jobs, and reading, following and erasing them.

pub(crate) mod checkpoints;
pub(crate) mod continuation;
pub(crate) mod conversations;
pub(crate) mod defaults;
pub(crate) mod egress;
pub(crate) mod follow_ups;
pub(crate) mod images;
pub(crate) mod log_rows;
pub(crate) mod logs;
pub(crate) mod policy;
pub(crate) mod publishing;
pub(crate) mod receipts;
pub(crate) mod removal;
pub(crate) mod removal_rows;
pub(crate) mod retention;
pub(crate) mod review;
pub(crate) mod service;
pub(crate) mod submit;
pub(crate) mod submodules_and_lfs;
pub(crate) mod usage;
