//! How long a node may keep an attempt without word, and what becomes of one that it brings back too late.

use super::jobs::set_aside;
use super::{Fleet, JobRecord};
use jiff::Timestamp;
use muster_common::agent::usage::Usage;
use muster_common::base::ids::{AttemptId, Name, PackId};
use muster_common::job::report::Work;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// This is a stored format, as is [`GivenUp`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Leases {
    /// What the latest attempt was promised, if another may follow it. The setting may have changed since.
    pub length: Option<Duration>,
    given_up: Vec<GivenUp>,
}

/// An attempt that was taken from its node before it had reported its end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct GivenUp {
    attempt: u32,
    pub node: Name,
    booked: Usage,
    pub has_reported: bool,
}

/// What such an attempt sends.
#[derive(Clone)]
pub(crate) enum Late {
    Usage(Usage),
    Report(Work, Option<PackId>),
}

impl JobRecord {
    pub(crate) fn given_up(&self, attempt: u32) -> Option<&GivenUp> {
        self.leases.given_up.iter().find(|given_up| given_up.attempt == attempt)
    }

    /// Must come before the attempt is released.
    pub(super) fn note_given_up(&mut self) {
        let (attempt, booked) = (self.job.attempt, self.job.progress.usage());
        let node = self.assigned_node().cloned();
        self.leases.given_up.extend(node.map(|node| GivenUp { attempt, node, booked, has_reported: false }));
    }
}

impl Fleet {
    /// Returns false if the attempt is stale or another node's.
    pub(crate) fn renew_lease(&mut self, name: &Name, attempt: &AttemptId, now: Timestamp) -> bool {
        let is_assigned_to = self.assigned(name, attempt).is_some();
        if is_assigned_to {
            self.start_lease(name, now);
        }
        is_assigned_to
    }

    /// For when the hub cannot tell how much time has passed.
    pub(super) fn restart_leases(&mut self, now: Timestamp) {
        for (_, name) in self.lease_ends.clone() {
            self.start_lease(&name, now);
        }
    }

    /// A lease runs only while its node has no stream.
    pub(super) fn start_lease(&mut self, name: &Name, now: Timestamp) {
        let Some(node) = self.nodes.get(name).filter(|node| node.session.is_none()) else { return };
        let promised = node.jobs.iter().filter_map(|id| self.jobs.get(id)?.leases.length);
        self.set_lease_end(name, now.checked_add(promised.fold(self.settings.lease, Duration::max)).ok());
    }

    pub(super) fn set_lease_end(&mut self, name: &Name, end: Option<Timestamp>) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        if let Some(earlier) = std::mem::replace(&mut node.lease_ends, end) {
            self.lease_ends.remove(&(earlier, name.clone()));
        }
        self.lease_ends.extend(end.map(|end| (end, name.clone())));
    }

    /// Records what an attempt that was given up has spent, or keeps its work on side branches. Neither changes the
    /// job's state or result. Returns false if `stored` is out of date, and must be read again.
    pub(crate) fn take_late(&mut self, stored: JobRecord, attempt: u32, late: Late, now: Timestamp) -> bool {
        let id = &stored.job.id;
        let mut record = match self.current(id) {
            Some(current) => current.clone(),
            None if stored.is_active() => return false,
            None => stored,
        };
        let mut all = record.leases.given_up.iter_mut();
        let Some(given_up) = all.find(|given_up| given_up.attempt == attempt && !given_up.has_reported)
        else {
            return true;
        };
        match late {
            Late::Usage(usage) => {
                let more = usage.beyond(&given_up.booked);
                given_up.booked += &more;
                self.book_late(&mut record, attempt, more, now);
            }
            Late::Report(work, pack) => {
                given_up.has_reported = true;
                set_aside(&mut record, work, pack, attempt);
            }
        }
        self.keep_unannounced(record);
        true
    }
}
