//! Job files that run by cron.

pub(crate) mod rows;
pub(crate) mod runner;
pub(crate) mod service;
