//! How jobs, nodes and usage are stored and searched.

pub(crate) mod activity;
pub(crate) mod jobs;
pub(crate) mod outcomes;
pub(crate) mod spending;
pub(crate) mod summaries;
