//! The state of the fleet: its nodes, the jobs that are not over, and the leases between them.
//!
//! [`Fleet`] is synchronous and pure: events and the time go in, [`Changes`] come out. The [`Dispatcher`]
//! feeds it, and lets nobody see a change before that change is on disk.

pub(crate) mod attestation;
mod checkpoints;
mod dispatcher;
mod events;
mod explain;
mod follow_ups;
mod idle_nodes;
mod jobs;
mod leases;
mod messages;
mod metrics;
pub(crate) mod node_requests;
mod nodes;
mod parking;
mod queue;
mod records;
mod restored;
pub(crate) mod rows;
pub(crate) mod scheduler;
mod self_checks;
mod spending;
mod teams;
#[cfg(test)]
mod tests;
mod watchers;

pub(crate) use checkpoints::{Blob, Upload};
pub(crate) use dispatcher::Dispatcher;
pub(crate) use follow_ups::start_after;
pub(crate) use jobs::Submission;
pub(crate) use leases::Late;

pub(crate) use metrics::Figures;
pub(crate) use nodes::{NodeHello, Session};
pub(crate) use records::{AssignmentState, DefaultLimits, JobRecord, NodeRecord, Stage, TeamNeeds};
pub(crate) use rows::{JobStore, SaveHook, VisibleJobs};
pub(crate) use spending::{UsageEntry, day_of};
pub(crate) use teams::TeamLimits;
pub(crate) use watchers::{Watcher, Watchers};

use crate::fleet::scheduler::Scheduler;
use jiff::Timestamp;
use jiff::civil::Date;
use muster_common::agent::usage::Money;
use muster_common::base::ids::{JobId, Name};
use muster_common::config::settings::Settings;
use muster_common::fleet::node::NodeState;
use muster_common::fleet::posture::Posture;
use muster_proto::v1::event;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

/// What the store gives back at a start.
#[derive(Default)]
pub(crate) struct Saved {
    pub nodes: Vec<(Name, NodeRecord)>,
    pub jobs: Vec<JobRecord>,
    pub last_sequence: i64,
    /// At least today's, each with its job's team.
    pub bookings: Vec<(Option<Name>, UsageEntry)>,
    pub teams: Vec<(Name, TeamLimits)>,
}

/// The jobs that one node should be running.
#[derive(Default)]
pub(crate) struct Desired {
    pub generation: u64,
    pub jobs: Vec<Arc<JobRecord>>,
}

/// A job that has changed since the last write.
pub(crate) struct ChangedJob {
    pub record: Arc<JobRecord>,
    /// As it is on disk, if the job was active then.
    pub stored: Option<Stage>,
}

#[derive(Default)]
struct Changes {
    jobs: Vec<ChangedJob>,
    nodes: Vec<(Name, NodeRecord)>,
    /// `None` for a node whose stream must be closed.
    desired: Vec<(Name, Option<Desired>)>,
    /// To delete once the rest is saved.
    garbage: Vec<Blob>,
    pending_events: Vec<event::Status>,
}

#[derive(Default)]
struct Node {
    record: NodeRecord,
    session: Option<Session>,
    /// Whether it has attested on this session.
    is_attested: bool,
    /// Why it takes no new work for now, in words that follow "is".
    shortage: Option<String>,
    /// Why it counts as its owner's for now.
    in_use: Option<String>,
    /// The jobs whose latest attempt it may have.
    jobs: BTreeSet<JobId>,
    lease_ends: Option<Timestamp>,
    /// What the last event about it said.
    announced: Option<(NodeState, Option<Posture>)>,
}

pub(crate) struct Fleet {
    scheduler: Scheduler,
    nodes: BTreeMap<Name, Node>,
    /// Only the active ones.
    jobs: HashMap<JobId, Arc<JobRecord>>,
    /// Of those, the ones that count towards `max_agents`, and the parked ones by when they may go on.
    running_agents: BTreeSet<JobId>,
    parked: BTreeSet<(Timestamp, JobId)>,
    /// Of the running agents, those that have been halted, and those that are at work and have not.
    halted_agents: BTreeSet<JobId>,
    working_agents: BTreeSet<JobId>,
    queue: queue::QueueSizes,
    /// Who waits for each job, and for those that have just ended.
    followers: HashMap<JobId, Vec<JobId>>,
    endings: Vec<(Arc<JobRecord>, Vec<JobId>)>,
    /// By each team, and with `None` by the whole fleet.
    spent: BTreeMap<(Option<Name>, Date), Money>,
    team_budgets: BTreeMap<Name, Money>,
    settings: Arc<Settings>,
    settled_at: Timestamp,
    timings: metrics::Timings,
    lease_ends: BTreeSet<(Timestamp, Name)>,
    /// The nodes whose jobs should move as soon as they can.
    long_in_use: BTreeSet<Name>,
    last_sequence: i64,
    generation: u64,
    changed_jobs: BTreeMap<JobId, ChangedJob>,
    changed_nodes: BTreeSet<Name>,
    nodes_to_tell: BTreeSet<Name>,
    garbage: Vec<Blob>,
    pending_events: Vec<event::Status>,
}

impl Fleet {
    /// Every node starts out offline, with a whole lease in which to come back.
    fn restore(saved: Saved, settings: Arc<Settings>, now: Timestamp) -> Self {
        let mut fleet = Self {
            scheduler: Scheduler::default(),
            nodes: saved
                .nodes
                .into_iter()
                .map(|(name, record)| (name, Node { record, ..Node::default() }))
                .collect(),
            jobs: HashMap::new(),
            running_agents: BTreeSet::new(),
            parked: BTreeSet::new(),
            halted_agents: BTreeSet::new(),
            working_agents: BTreeSet::new(),
            queue: Default::default(),
            followers: HashMap::new(),
            endings: Vec::new(),
            spent: BTreeMap::new(),
            team_budgets: BTreeMap::new(),
            settings,
            settled_at: now,
            timings: metrics::Timings::default(),
            lease_ends: BTreeSet::new(),
            long_in_use: BTreeSet::new(),
            last_sequence: saved.last_sequence,
            generation: 0,
            changed_jobs: BTreeMap::new(),
            changed_nodes: BTreeSet::new(),
            nodes_to_tell: BTreeSet::new(),
            garbage: Vec::new(),
            pending_events: Vec::new(),
        };
        for (team, UsageEntry { day, cost, .. }) in saved.bookings {
            fleet.add_spending(team.as_ref(), day, None, cost);
        }
        saved.teams.iter().for_each(|(name, limits)| fleet.set_team(name, Some(*limits)));
        let names: Vec<Name> = fleet.nodes.keys().cloned().collect();
        names.iter().for_each(|name| fleet.refresh_node(name));
        saved.jobs.into_iter().for_each(|record| fleet.restore_job(record));
        for name in &names {
            if fleet.nodes.get(name).is_some_and(|node| node.record.revoked) {
                fleet.abandon_jobs(name, now);
            } else {
                fleet.start_lease(name, now);
            }
        }
        fleet
    }

    /// When [`Self::schedule`] must next be called even if nothing happens.
    fn next_deadline(&self) -> Option<Timestamp> {
        let lease = self.lease_ends.first().map(|(end, _)| *end);
        let park = self.parked.iter().map(|(until, _)| *until).find(|until| *until > self.settled_at);
        [lease, park, self.next_budget(self.settled_at)].into_iter().flatten().min()
    }

    /// Ends the leases and parks that are due, places what can be placed, and hands over all that has changed.
    fn schedule(&mut self, now: Timestamp) -> Changes {
        while let Some((_, name)) = self.lease_ends.first().filter(|(end, _)| *end <= now).cloned() {
            self.set_lease_end(&name, None);
            self.end_lease(&name, now);
        }
        self.settled_at = now;
        self.release_followers(now);
        self.wake_parked(now);
        self.halt_agents(now);
        for placement in self.scheduler.place() {
            self.assign(placement, now);
        }
        self.generation += 1;
        let (changed_nodes, to_tell) =
            (std::mem::take(&mut self.changed_nodes), std::mem::take(&mut self.nodes_to_tell));
        let record = |name: Name| self.nodes.get(&name).map(|node| (name, node.record.clone()));
        Changes {
            nodes: changed_nodes.into_iter().filter_map(record).collect(),
            desired: to_tell.into_iter().map(|name| (name.clone(), self.desired(&name))).collect(),
            jobs: std::mem::take(&mut self.changed_jobs).into_values().collect(),
            garbage: std::mem::take(&mut self.garbage),
            pending_events: std::mem::take(&mut self.pending_events),
        }
    }

    /// The job if it is active, or has changed since the last write.
    fn current(&self, id: &JobId) -> Option<&JobRecord> {
        self.jobs.get(id).or_else(|| Some(&self.changed_jobs.get(id)?.record)).map(|record| &**record)
    }

    fn desired(&self, name: &Name) -> Option<Desired> {
        let node = self.nodes.get(name).filter(|node| node.session.is_some())?;
        let jobs = node.jobs.iter().filter_map(|id| self.jobs.get(id).cloned()).collect();
        Some(Desired { generation: self.generation, jobs })
    }
}
