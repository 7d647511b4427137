//! The JSON API, events, and what callers may send.

pub(crate) mod bad_input;
pub(crate) mod events;
pub(crate) mod limits;
pub(crate) mod rest;
