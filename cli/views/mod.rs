//! How jobs and their results are shown.

pub(crate) mod comparison;
pub(crate) mod follow;
pub(crate) mod publication;
pub(crate) mod summary;
pub(crate) mod transcript;
