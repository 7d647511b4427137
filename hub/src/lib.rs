//! The hub: it enrols nodes and people, keeps jobs, and decides where they run.
//! Internal to Muster: not an API for other programs.
#![doc(hidden)]

mod access;
mod api;
mod automation;
mod background;
mod clock;
mod daemon;
mod fleet;
mod inbox;
mod jobs;
mod nodes;
mod publishing;
mod repos;
mod storage;
mod telemetry;
#[cfg(test)]
mod test_servers;
#[cfg(test)]
mod tests;

pub use daemon::backup::Backup;
pub use daemon::listen::Listening;
pub use daemon::move_storage::Migration;
pub use daemon::start::{Ending, serve};

const BLOBS: &str = "blobs";
const DATABASE: &str = "hub.db";
const MASTER_KEY: &str = "master.key";
