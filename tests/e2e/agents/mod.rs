//! Coding agents, real and scripted.

#[macro_use]
mod shop;

mod context;
pub(crate) mod follow_ups;
pub(crate) mod limits;
pub(crate) mod programs;
mod protocols;
mod review;
pub(crate) mod running;
mod steering;
pub(crate) mod variants;
