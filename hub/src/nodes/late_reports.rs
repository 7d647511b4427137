//! Attempts that were given up for lost, and whose nodes came back with them.

use crate::api::grpc::Services;
use crate::fleet::{JobRecord, Late};
use muster_common::base::ids::{AttemptId, Name};
use muster_common::job::JobState;
use muster_common::job::log::LogStream;
use muster_proto::v1::{LogChunk, LogFrame};
use std::sync::Arc;
use tonic::{Code, Status};

impl Services {
    /// Finds an attempt that this node has not reported yet. The flag is true if the hub has already given it up.
    pub(crate) async fn attempt_awaiting_report(
        &self,
        node: &Name,
        attempt: &AttemptId,
    ) -> Result<(Arc<JobRecord>, bool), Status> {
        let refusal = match self.held(node, attempt).await {
            Ok(record) => return Ok((record, false)),
            Err(refusal) if refusal.code() == Code::PermissionDenied => refusal,
            Err(other) => return Err(other),
        };
        let Some(record) = self.store.job(&attempt.job).await? else { return Err(refusal) };
        let given_up = record.given_up(attempt.number).filter(|given_up| given_up.node == *node);
        match given_up.map(|given_up| given_up.has_reported) {
            None => Err(refusal),
            Some(true) => Err(Status::already_exists(format!("attempt {attempt} has been reported already"))),
            Some(false) => Ok((Arc::new(record), true)),
        }
    }

    /// Fails unless the attempt was that node's when it was given up.
    pub(crate) async fn take_late(&self, node: &Name, attempt: &AttemptId, late: Late) -> Result<(), Status> {
        // The fleet does not keep a job that has ended, so two of these must not each change their own copy.
        let _one_at_a_time = self.submits.lock(&attempt.job).await;
        loop {
            let (record, _) = self.attempt_awaiting_report(node, attempt).await?;
            let (stored, number, late) = ((*record).clone(), attempt.number, late.clone());
            if self.fleet.apply(move |fleet, now| fleet.take_late(stored, number, late, now)).await? {
                return Ok(());
            }
        }
    }
}

/// The last words of a log whose end is still on its node. `length` is how much the hub has.
pub(crate) fn cut_short(record: &JobRecord, attempt: u32, length: u64) -> Option<LogChunk> {
    let node = match record.given_up(attempt) {
        Some(given_up) => (!given_up.has_reported).then_some(&given_up.node),
        None => {
            record.holder().filter(|_| record.job.state == JobState::Lost && record.job.attempt == attempt)
        }
    }?;
    let note = format!("the log of attempt {attempt} is cut short: node {node} has not sent its end");
    let frames = vec![LogFrame { stream: LogStream::Note.into(), data: note.into() }];
    Some(LogChunk { attempt, next_offset: length, frames })
}
