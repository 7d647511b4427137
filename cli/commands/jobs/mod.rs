//! Commands that start, follow and act on jobs.

pub(crate) mod approve;
pub(crate) mod artifacts;
pub(crate) mod cancel;
pub(crate) mod compare;
pub(crate) mod continue_job;
pub(crate) mod diff;
pub(crate) mod egress;
pub(crate) mod forward;
pub(crate) mod inbox;
pub(crate) mod list;
pub(crate) mod logs;
pub(crate) mod publish;
pub(crate) mod pull;
pub(crate) mod receipt;
pub(crate) mod retry;
pub(crate) mod rm;
pub(crate) mod run;
pub(crate) mod say;
pub(crate) mod schedule;
pub(crate) mod shell;
pub(crate) mod show;
pub(crate) mod verify;
pub(crate) mod wait;
pub(crate) mod why;
