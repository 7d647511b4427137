//! Submitting jobs, reading and steering them, and freeing what they leave behind.

mod artifacts;
mod caches;
mod context;
mod denials;
mod egress;
pub(crate) mod logs;
mod messages;
mod queries;
mod results;
mod retention;
mod submit;
pub(crate) mod submodules_and_lfs;
mod thread;
mod usage;

pub(crate) use artifacts::Artifacts;
pub(crate) use context::AgentContext;
pub(crate) use denials::{Denial, denial, open_denials, target};
pub(crate) use logs::{AttemptLog, Logs};
pub(crate) use messages::{LateMessages, Messages};
pub(crate) use results::Extent;
pub(crate) use retention::Retention;
pub(crate) use submit::{Prepared, Start, Submitter, Task};

use crate::access::policy::Policy;
use crate::fleet::{Dispatcher, JobStore};
use crate::repos::{Repositories, Reviews};
use muster_common::config::settings::Settings;
use std::sync::Arc;

/// What people can ask of a job that exists.
pub(crate) struct Jobs {
    store: JobStore,
    fleet: Dispatcher,
    logs: Arc<Logs>,
    policy: Policy,
    repositories: Arc<Repositories>,
    settings: Arc<Settings>,
    reviews: Reviews,
}

impl Jobs {
    pub(crate) fn new(
        store: JobStore,
        fleet: Dispatcher,
        logs: Arc<Logs>,
        policy: Policy,
        repositories: Arc<Repositories>,
        settings: Arc<Settings>,
    ) -> Self {
        Self { store, fleet, logs, policy, repositories, settings, reviews: Reviews::default() }
    }
}
