//! Attempts that were given up for lost, and whose nodes came back with them.

use super::NodeLinks;
use crate::fleet::{JobRecord, Late};
use muster_common::Error;
use muster_common::base::ids::{AttemptId, Name};
use std::sync::Arc;

impl NodeLinks {
    /// Finds an attempt that this node has not reported yet. The flag is true if the hub has already given it up.
    pub(crate) async fn attempt_awaiting_report(
        &self,
        node: &Name,
        attempt: &AttemptId,
    ) -> Result<(Arc<JobRecord>, bool), Error> {
        let refusal = match self.assigned(node, attempt).await {
            Ok(record) => return Ok((record, false)),
            Err(refusal) if refusal.kind() == muster_common::Kind::Denied => refusal,
            Err(other) => return Err(other),
        };
        let Some(record) = self.store.job(&attempt.job).await? else { return Err(refusal) };
        let given_up = record.given_up(attempt.number).filter(|given_up| given_up.node == *node);
        match given_up.map(|given_up| given_up.has_reported) {
            None => Err(refusal),
            Some(true) => Err(Error::already_exists(format!("attempt {attempt} has been reported already"))),
            Some(false) => Ok((Arc::new(record), true)),
        }
    }

    /// Fails unless the attempt was that node's when it was given up.
    pub(crate) async fn take_late(&self, node: &Name, attempt: &AttemptId, late: Late) -> Result<(), Error> {
        // The fleet does not keep a job that has ended, so two of these must not each change their own copy.
        let _one_at_a_time = self.late_reports.lock(&attempt.job).await;
        loop {
            let (record, _) = self.attempt_awaiting_report(node, attempt).await?;
            let (stored, number, late) = ((*record).clone(), attempt.number, late.clone());
            if self.fleet.apply(move |fleet, now| fleet.take_late(stored, number, late, now)).await? {
                return Ok(());
            }
        }
    }
}
