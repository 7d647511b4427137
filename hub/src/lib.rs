//! The hub: it enrols nodes and people, keeps jobs, and decides where they run.
//! Internal to Muster: not an API for other programs.
#![doc(hidden)]

mod access;
mod attestation;
mod authority;
mod backup;
mod blobs;
mod events;
mod fleet;
mod forge;
mod listen;
mod logs;
mod master_key;
mod migration;
mod own_login;
mod places;
mod policy;
mod publishing;
mod receipts;
mod repositories;
mod retention;
mod roster;
mod scheduler;
mod secrets;
mod services;
mod standby;
mod start;
mod store;
#[cfg(test)]
mod test_servers;
mod throttle;
mod tls;
mod web;
mod webhooks;

pub use backup::Backup;
pub use listen::Listening;
pub use migration::Migration;
pub use start::{Ending, serve};

use muster_common::keyed_lock;
use muster_common::settings::Settings;
use std::sync::Arc;

const BLOBS: &str = "blobs";
const DATABASE: &str = "hub.db";
const MASTER_KEY: &str = "master.key";

/// What every service works with.
struct Hub {
    advertised: Vec<String>,
    authority: authority::Authority,
    blobs: blobs::Blobs,
    /// Keeps two jobs from continuing one branch at once.
    branches: keyed_lock::KeyedLock<muster_common::ids::JobId>,
    /// One report at a time from each node or person.
    container_reports: keyed_lock::KeyedLock<muster_common::ids::Name>,
    console: Arc<web::Site>,
    /// One publication at a time for the jobs that share a branch on a forge, by the first of them.
    deliveries: keyed_lock::KeyedLock<muster_common::ids::JobId>,
    doctors: services::Doctors,
    fleet: fleet::Dispatcher,
    folder: std::path::PathBuf,
    forges: forge::Forges,
    logs: logs::Logs,
    repositories: repositories::Repositories,
    retention: retention::Retention,
    reviews: repositories::Reviews,
    /// Changes whenever somebody is revoked.
    revocations: tokio::sync::watch::Sender<()>,
    /// Empty on SQLite.
    roster: tokio::sync::watch::Sender<Vec<String>>,
    schedules: services::Timekeeping,
    secrets: secrets::Secrets,
    shells: services::Shells,
    settings: Arc<Settings>,
    store: store::Store,
    submits: keyed_lock::KeyedLock<muster_common::ids::JobId>,
    sweepers: services::Sweepers,
    throttles: throttle::Throttles,
    webhooks: webhooks::Webhooks,
}
