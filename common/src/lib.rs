//! The vocabulary that hub, node and command line share. Internal to Muster: not an API for other programs.
#![doc(hidden)]

pub mod agent;
pub mod base;
pub mod client;
pub mod config;
pub mod fleet;
pub mod git;
pub mod job;
pub mod json;
pub mod network;

pub use base::error::{Error, Kind, Result, describe};
pub use base::wording::Wording;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The version of the conversation between node and hub.
pub const LINK_PROTOCOL: u32 = 2;
