//! End-to-end tests: the real binary, as separate processes, with real git and a real Docker Engine.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "this is how a test fails")]

#[macro_use]
mod lab;

mod access;
mod agents;
mod api;
mod automation;
mod command_line;
mod console;
mod fakes;
mod fleet;
mod install;
mod jobs;
mod project;
mod publishing;
mod reliability;
mod repos;
mod sandbox;
