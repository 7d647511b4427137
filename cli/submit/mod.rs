//! From what a person types to submitted jobs.

pub(crate) mod attachments;
pub(crate) mod flags;
pub(crate) mod input;
pub(crate) mod jobs;
