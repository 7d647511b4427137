//! How jobs and their results are shown.

pub(crate) mod agents;
pub(crate) mod comparison;
pub(crate) mod follow;
pub(crate) mod node;
pub(crate) mod patch;
pub(crate) mod publication;
pub(crate) mod removal;
pub(crate) mod screen;
pub(crate) mod status;
pub(crate) mod summary;
pub(crate) mod transcript;
