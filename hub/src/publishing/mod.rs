//! Gets results to their forge. Each request to publish is a row, which a background task works off.

mod announcement;
mod branch;
mod closing;
mod delivery;
mod description;
mod feedback;
mod holds;
mod lineage;
mod pulls;
mod queue;
mod ranking;
mod rejection;
mod requests;
mod revision;
mod rows;

pub(crate) use branch::PublishedBranch;
pub(crate) use description::quotation;
pub(crate) use feedback::{Feedback, answer_to};
pub(crate) use lineage::Lineage;
pub(crate) use pulls::PullRow;
pub(crate) use queue::Queue;
pub(crate) use revision::{RevisionPlan, Wanted};
pub(crate) use rows::first_publication;

use crate::access::people::People;
use crate::fleet::{JobStore, Watchers};
use crate::repos::Repositories;
use crate::storage::events::EventLog;
use crate::storage::{Db, Storage};
use muster_common::base::ids::JobId;
use muster_common::base::keyed_lock::KeyedLock;
use muster_common::config::settings::Settings;
use std::sync::Arc;
use tokio::sync::Notify;

pub(crate) struct Publisher {
    db: Db,
    store: JobStore,
    people: People,
    repositories: Arc<Repositories>,
    settings: Arc<Settings>,
    watchers: Watchers,
    /// It is notified whenever this hub has written a publication.
    changed: Arc<Notify>,
    /// The jobs that share a branch on a forge publish one at a time. The key is the first of them.
    deliveries: KeyedLock<JobId>,
    events: EventLog,
    console_url: String,
}

impl Publisher {
    pub(crate) fn link_to(&self, job: &JobId) -> String {
        format!("{}/jobs/{job}", self.console_url.trim_end_matches('/'))
    }

    #[expect(clippy::too_many_arguments, reason = "each is a handle of another type")]
    pub(crate) fn new(
        Storage { db, events, .. }: Storage,
        store: JobStore,
        people: People,
        repositories: Arc<Repositories>,
        settings: Arc<Settings>,
        watchers: Watchers,
        changed: Arc<Notify>,
        console_url: String,
    ) -> Self {
        Self {
            events,
            console_url,

            db,
            store,
            people,
            repositories,
            settings,
            watchers,
            changed,
            deliveries: KeyedLock::default(),
        }
    }
}
