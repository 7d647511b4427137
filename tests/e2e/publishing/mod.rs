//! Branches and pull requests.

pub(crate) mod forges;
pub(crate) mod holds;
pub(crate) mod pull_requests;
