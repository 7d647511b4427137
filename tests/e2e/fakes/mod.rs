//! Servers and programs that stand in for the real ones, or in front of them.

pub(crate) mod engine;
pub(crate) mod forge;
pub(crate) mod http;
pub(crate) mod model;
pub(crate) mod registry;
pub(crate) mod relay;
pub(crate) mod remotes;
mod scripted;
pub(crate) mod stand_ins;
pub(crate) mod web;
