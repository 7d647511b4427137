//! Which changes to jobs and nodes are events.

use super::{Fleet, JobRecord};
use muster_common::base::ids::Name;
use muster_common::base::text::shorten;
use muster_common::fleet::node::NodeState;
use muster_common::json::events::MAX_REASON;
use muster_proto::v1::NodeStatus;
use muster_proto::v1::event::Status;

impl Fleet {
    /// Before the fleet keeps `record`.
    pub(super) fn announce_job(&mut self, JobRecord { job, .. }: &JobRecord) {
        let before = self.jobs.get(&job.id).map(|before| (before.job.state, before.job.attempt));
        if before != Some((job.state, job.attempt)) {
            self.pending_events.push(Status::Job(job.into()));
            before.into_iter().for_each(|(state, _)| self.timings.observe(state, job));
        }
    }

    /// After a failed write. They alone would fail the next one too, and with it every read and `muster gc`.
    pub(super) fn forget_news_of_nodes(&mut self) {
        self.pending_events.retain(|status| !matches!(status, Status::Node(_)));
    }

    pub(super) fn announce_node(&mut self, name: &Name) {
        let Some(node) = self.nodes.get_mut(name) else { return };
        let (state, reason) = node.state();
        let attested = node.record.attested.as_ref().filter(|_| !node.record.revoked);
        let now = (state, attested.map(|attested| attested.posture));
        let before = node.announced.replace(now);
        // A hub that starts has nothing new to say of a revoked node.
        if before != Some(now) && (before.is_some() || state != NodeState::Revoked) {
            self.pending_events.push(Status::Node(NodeStatus {
                name: name.to_string(),
                state: state.to_string(),
                team: node.record.team.clone().map(String::from),
                reason: reason.map(|reason| shorten(&reason, MAX_REASON)),
                posture: now.1.map(|posture| posture.to_string()),
            }));
        }
    }
}
