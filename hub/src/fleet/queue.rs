//! Limits on the jobs that wait, all of which the hub holds in memory.

use super::{Fleet, JobRecord};
use bytesize::ByteSize;
use muster_common::base::ids::Name;
use muster_common::job::JobState;
use std::collections::HashMap;

const MAX_BYTES: usize = 64 << 20;
/// Somebody whose jobs take less than this part of a full queue may add more, so that nobody can shut the others out.
const FAIR_SHARE: usize = 32;

#[derive(Default, Clone, Copy, PartialEq)]
struct Size {
    jobs: usize,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct QueueSizes {
    total: Size,
    by_submitter: HashMap<Name, Size>,
}

/// Of the text that a submitter chooses. It is `None` for a job that does not wait.
fn bytes_in_queue(record: &JobRecord) -> Option<usize> {
    let spec = &record.job.spec;
    let texts = spec
        .steps
        .iter()
        .flat_map(|step| step.command.iter().chain(step.agent.as_ref().map(|task| &task.prompt)));
    let texts = texts
        .chain(spec.env.keys())
        .chain(&record.sealed_env)
        .chain(spec.source.iter().flat_map(|source| &source.omit));
    (record.job.state == JobState::Queued).then(|| texts.map(|text| text.len() + size_of::<String>()).sum())
}

impl QueueSizes {
    #[cfg(test)]
    pub(super) fn jobs(&self) -> usize {
        self.total.jobs
    }

    pub(super) fn add(&mut self, record: &JobRecord) {
        let Some(bytes) = bytes_in_queue(record) else { return };
        for size in [&mut self.total, self.by_submitter.entry(record.job.submitter.clone()).or_default()] {
            *size = Size { jobs: size.jobs + 1, bytes: size.bytes + bytes };
        }
    }

    pub(super) fn remove(&mut self, record: &JobRecord) {
        let Some(bytes) = bytes_in_queue(record) else { return };
        for size in [&mut self.total, self.by_submitter.entry(record.job.submitter.clone()).or_default()] {
            *size = Size { jobs: size.jobs - 1, bytes: size.bytes - bytes };
        }
    }
}

impl Fleet {
    pub(super) fn check_room_in_queue(&self, submitter: &Name) -> Result<(), String> {
        let (total, own) =
            (self.queue.total, self.queue.by_submitter.get(submitter).copied().unwrap_or_default());
        let is_full = |total, own, limit: usize| total >= limit && own >= limit / FAIR_SHARE;
        let max_jobs = self.settings.max_queued_jobs as usize;
        if is_full(total.jobs, own.jobs, max_jobs) {
            return Err(format!(
                "the queue is full, at the hub's `max_queued_jobs` of {max_jobs}; wait, cancel some jobs, or raise that"
            ));
        }
        if is_full(total.bytes, own.bytes, MAX_BYTES) {
            return Err(format!(
                "the queue is full, with {} of prompts, commands and variables; wait, or cancel some jobs",
                ByteSize(MAX_BYTES as u64)
            ));
        }
        Ok(())
    }
}
