//! Jobs that were unfinished in the backup from which this hub was restored.
//!
//! Any of them may have run since, so none is ever placed. Only a node that still has one can bring it to an end.

use super::jobs::conclude;
use super::{AssignmentState, Fleet, JobRecord};
use crate::fleet::scheduler::Obstacle;
use jiff::Timestamp;
use muster_common::base::ids::{AttemptId, Name};
use muster_common::fleet::posture::Isolation;
use muster_common::job::report::{Ending, Exit};

impl JobRecord {
    /// Takes the place of going back in the queue.
    pub(super) fn mark_lost_after_restore(&mut self, now: Timestamp) {
        let reason = format!(
            "it was unfinished in the backup that the hub was restored from, and may have run since; \
             `muster retry {}` runs it again",
            self.job.id
        );
        self.assignment = AssignmentState::Nobody;
        conclude(self, Exit::because(Ending::Lost, reason), now);
    }

    /// Whether the hub could have made that attempt after the backup. What a waiting job inherited is not known.
    fn may_have_begun(&self, attempt: &AttemptId) -> bool {
        self.is_restored
            && self.assignment == AssignmentState::Nobody
            && !self.is_waiting
            && attempt.number > self.job.attempt
    }
}

impl Fleet {
    /// Makes the attempt that node's, if the job could have been placed there. It stays lost until the node connects.
    pub(crate) fn adopt(&mut self, node: &Name, attempt: &AttemptId, mut record: JobRecord, now: Timestamp) {
        let is_stale = self.current(&attempt.job).is_some();
        if is_stale || !record.may_have_begun(attempt) {
            return;
        }
        let needs = record.needs();
        let suits = self
            .scheduler
            .explain(&needs)
            .any(|(name, obstacles)| name == node && !obstacles.iter().any(Obstacle::is_lasting));
        let attested = self.nodes.get(node).and_then(|node| node.record.attested.as_ref());
        let Some(posture) = attested.map(|attested| attested.posture).filter(|_| suits) else {
            return;
        };
        self.set_attempt_budget(&mut record, now);
        record.assignment = AssignmentState::Accepted;
        let job = &mut record.job;
        (job.attempt, job.node, job.started_at) = (attempt.number, Some(node.clone()), Some(now));
        job.posture = Some(if needs.isolation == Isolation::Host { posture.unconfined() } else { posture });
        self.count_on_node(node, &record);
        self.keep_unannounced(record);
    }
}
