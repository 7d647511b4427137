//! The vocabulary that hub, node and command line share. Internal to Muster: not an API for other programs.
#![doc(hidden)]

pub mod address_book;
pub mod agent;
pub mod attestation;
pub mod audit;
pub mod backoff;
pub mod cache;
pub mod checkpoint;
pub mod connect;
pub mod credentials;
pub mod disk;
pub mod doctor;
pub mod egress;
pub mod events;
pub mod files;
pub mod git;
pub mod grant;
pub mod home;
mod https_proxy;
pub mod ids;
pub mod job;
pub mod job_file;
pub mod json;
pub mod keyed_lock;
pub mod keys;
pub mod lease;
pub mod log;
pub mod node;
pub mod posture;
pub mod progress;
pub mod publish;
pub mod receipt;
pub mod report;
pub mod role;
pub mod sealing;
pub mod self_check;
pub mod sensitive;
pub mod settings;
pub mod shell;
pub mod spec;
pub mod step;
pub mod text;
pub mod timetable;
pub mod token;
pub mod usage;
pub mod user_text;
pub mod wire;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The version of the conversation between node and hub.
pub const LINK_PROTOCOL: u32 = 2;
