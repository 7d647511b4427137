//! The hub: it enrols nodes and people, keeps jobs, and decides where they run.
//! Internal to Muster: not an API for other programs.
#![doc(hidden)]

mod access;
mod api;
mod automation;
mod daemon;
mod fleet;
mod jobs;
mod nodes;
mod publishing;
mod repos;
mod storage;
#[cfg(test)]
mod test_servers;

pub use daemon::backup::Backup;
pub use daemon::listen::Listening;
pub use daemon::move_storage::Migration;
pub use daemon::start::{Ending, serve};

use muster_common::base::keyed_lock;
use muster_common::config::settings::Settings;
use std::sync::Arc;

const BLOBS: &str = "blobs";
const DATABASE: &str = "hub.db";
const MASTER_KEY: &str = "master.key";

/// What every service works with.
struct Hub {
    advertised: Vec<String>,
    authority: access::authority::Authority,
    blobs: storage::blobs::Blobs,
    /// Keeps two jobs from continuing one branch at once.
    branches: keyed_lock::KeyedLock<muster_common::base::ids::JobId>,
    /// One report at a time from each node or person.
    container_reports: keyed_lock::KeyedLock<muster_common::base::ids::Name>,
    console: Arc<api::console::Site>,
    /// One publication at a time for the jobs that share a branch on a forge, by the first of them.
    deliveries: keyed_lock::KeyedLock<muster_common::base::ids::JobId>,
    doctors: nodes::doctors::Doctors,
    fleet: fleet::Dispatcher,
    folder: std::path::PathBuf,
    forges: repos::forge::Forges,
    logs: jobs::logs::Logs,
    repositories: repos::Repositories,
    retention: jobs::retention::Retention,
    reviews: repos::Reviews,
    /// Changes whenever somebody is revoked.
    revocations: tokio::sync::watch::Sender<()>,
    /// Empty on SQLite.
    hub_addresses: tokio::sync::watch::Sender<Vec<String>>,
    schedules: automation::schedules::runner::ScheduleRunner,
    secrets: access::secrets::Secrets,
    shells: nodes::shell::Shells,
    settings: Arc<Settings>,
    store: storage::store::Store,
    submits: keyed_lock::KeyedLock<muster_common::base::ids::JobId>,
    sweepers: nodes::gc::Sweepers,
    throttles: access::throttle::Throttles,
    webhooks: automation::webhooks::Webhooks,
}
