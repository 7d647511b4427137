//! A job from its submit to its result.

pub(crate) mod artifacts;
pub(crate) mod caches;
pub(crate) mod checkpoints;
pub(crate) mod dependencies;
pub(crate) mod folders;
pub(crate) mod init;
pub(crate) mod job_files;
pub(crate) mod large_caches;
pub(crate) mod main_job;
pub(crate) mod receipts;
pub(crate) mod removal;
pub(crate) mod results;
pub(crate) mod shell;
pub(crate) mod steps;
pub(crate) mod stopping;
pub(crate) mod true_results;
