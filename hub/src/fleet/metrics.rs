//! What the metrics tell of the fleet.

use super::Fleet;
use crate::access::Action;
use crate::access::people::Principal;
use jiff::Timestamp;
use muster_common::fleet::node::NodeState;
use muster_common::job::{Job, JobState};
use prometheus::Histogram;

/// Since the hub started.
#[derive(Clone)]
pub(crate) struct Timings {
    pub waited: Histogram,
    pub ran: Histogram,
}

impl Default for Timings {
    fn default() -> Self {
        let bounds = [0.01, 0.1, 1.0, 10.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 86_400.0];
        let histogram = |name, help| {
            crate::telemetry::histograms(name, help, &[], &bounds).with_label_values::<&str>(&[])
        };
        Self {
            waited: histogram("job_wait_seconds", "From a job's submit to its first placement."),
            ran: histogram("job_run_seconds", "From the start of a job to its end."),
        }
    }
}

/// Times are in seconds.
pub(crate) struct Figures {
    pub slots: u64,
    pub slots_used: u64,
    pub oldest_queued: f64,
    pub timings: Timings,
}

fn seconds(from: Timestamp, to: Timestamp) -> f64 {
    to.duration_since(from).as_secs_f64().max(0.0)
}

impl Timings {
    /// Of a job whose state has changed.
    pub(super) fn observe(&mut self, before: JobState, job: &Job) {
        match (job.started_at, job.finished_at) {
            (Some(start), Some(end)) if !before.has_ended() => self.ran.observe(seconds(start, end)),
            (Some(start), None) if before == JobState::Queued && job.attempt == 1 => {
                self.waited.observe(seconds(job.submitted_at, start));
            }
            _ => {}
        }
    }
}

impl Fleet {
    pub(crate) fn figures(&self, reader: &Principal, now: Timestamp) -> Figures {
        let ready = || self.visible_nodes(reader).filter(|(_, node)| node.state().0 == NodeState::Ready);
        let queued = self.jobs.values().filter(|record| record.job.state == JobState::Queued);
        let is_visible = |job: &Job| {
            (job.team.is_none() && !reader.sees_only_their_teams()) || reader.may(Action::ReadJob, job)
        };
        let queued = queued.filter(|record| is_visible(&record.job));
        Figures {
            slots: ready().map(|(_, node)| u64::from(node.record.offered.slots)).sum(),
            slots_used: ready().map(|(name, _)| u64::from(self.scheduler.used(name).slots)).sum(),
            oldest_queued: queued
                .map(|record| record.job.submitted_at)
                .min()
                .map_or(0.0, |at| seconds(at, now)),
            timings: self.timings.clone(),
        }
    }
}
