//! Coding agents, real and scripted.

pub(crate) mod follow_ups;
pub(crate) mod limits;
pub(crate) mod programs;
pub(crate) mod running;
pub(crate) mod variants;
