//! Reading a job's state, receipt and log, and cancelling it.

use super::Jobs;
use crate::access::{Actor, Items, Resource, authorize};
use crate::fleet::rows::summaries::{Cursor, JobFilter, repository_key};
use crate::fleet::{VisibleJobs, Watcher};
use crate::jobs::AttemptLog;
use muster_common::Error;
use muster_common::fleet::audit::Via;
use muster_common::job::Job;
use std::sync::Arc;

use crate::access::Action;
use crate::fleet::{AssignmentState, JobRecord};
use muster_common::base::ids::AttemptId;
use muster_common::job::JobState;

use muster_common::base::wire;
use muster_proto::v1::{self as proto};

impl Jobs {
    /// For searching and counting.
    pub(crate) fn visible_to(&self, caller: &Actor) -> Result<VisibleJobs, Error> {
        self.store.visible_to(caller)
    }

    pub(crate) async fn get(&self, caller: &Actor, id: &str) -> Result<Job, Error> {
        Ok(self.record(caller, id).await?.job)
    }

    pub(crate) async fn record(&self, caller: &Actor, id: &str) -> Result<JobRecord, Error> {
        self.store.job_for(caller, Action::ReadJob, id).await
    }

    /// It wakes whenever the job or its log has changed.
    pub(crate) fn watcher(&self, caller: &Actor, job: &Job) -> Result<Watcher, Error> {
        authorize(caller, Action::ReadJob, job).map(|()| self.fleet.watchers.watch(&job.id))
    }

    pub(crate) fn log(&self, caller: &Actor, job: &Job, number: u32) -> Result<AttemptLog, Error> {
        authorize(caller, Action::ReadJob, job)?;
        Ok(AttemptLog { logs: self.logs.clone(), attempt: AttemptId { job: job.id.clone(), number } })
    }

    pub(crate) async fn cancel(&self, caller: &Actor, id: &str) -> Result<Job, Error> {
        caller
            .audited(Action::CancelJob, self.store.audit_target(caller, id).await, async {
                let id = self.store.job_for(caller, Action::CancelJob, id).await?.job.id;
                let (cancelled, by) = (id.clone(), caller.name.clone());
                self.fleet.apply(move |fleet, now| fleet.cancel(&cancelled, &by, now)).await?;
                Ok(self.store.get(&id).await?.job)
            })
            .await
    }

    pub(crate) async fn list(
        &self,
        caller: &Actor,
        request: proto::ListJobsRequest,
    ) -> Result<Items<Job>, Error> {
        authorize(caller, Action::ReadJob, Resource::Hub)?;
        let states = request.states.iter().map(|state| wire::word::<JobState>(state, "job state"));
        let mut states = states.collect::<Result<Vec<_>, _>>()?;
        states.sort();
        states.dedup();
        let start = match &request.before {
            Some(prefix) => self.store.job_for(caller, Action::ReadJob, prefix).await?.sequence,
            None => i64::MAX,
        };
        let visible = self.store.visible_to(caller)?;
        let proto::ListJobsRequest { repositories, submitter, agent, cause, group, .. } = request.clone();
        muster_common::require!(repositories.len() <= 100, "give at most 100 repositories");
        let is_narrow = !repositories.is_empty() || submitter.is_some() || agent.is_some() || cause.is_some();
        let repositories = repositories.iter().map(|typed| repository_key(typed)).collect();
        let filter = JobFilter { states, repositories, submitter, agent, cause, group, ..Default::default() };
        caller.stream(async_stream::try_stream! {
            let (mut before, mut left) = (start, request.limit.map_or(usize::MAX, |limit| limit as usize));
            while left > 0 {
                let page = match is_narrow {
                    true => visible.search_jobs(&filter, Cursor::Before(before), left.min(50)).await?,
                    false => visible.jobs_before(before, &filter.states, filter.group.as_deref()).await?,
                };
                let Some(oldest) = page.last() else { break };
                before = oldest.sequence;
                for record in page.into_iter().take(left) {
                    left -= 1;
                    yield record.job;
                }
            }
        })
    }

    pub(crate) async fn watch(self: &Arc<Self>, caller: &Actor, id: &str) -> Result<Items<Job>, Error> {
        authorize(caller, Action::ReadJob, Resource::Hub)?;
        let (jobs, id) = (self.clone(), self.store.job_for(caller, Action::ReadJob, id).await?.job.id);
        caller.stream(async_stream::try_stream! {
            let mut watcher = jobs.fleet.watchers.watch(&id);
            let mut sent = None;
            loop {
                let job = jobs.store.get(&id).await?.job;
                let is_over = job.state.has_ended() && !job.is_publishing();
                if sent.as_ref() != Some(&job) {
                    yield sent.insert(job).clone();
                }
                if is_over {
                    break;
                }
                watcher.changed().await;
            }
        })
    }

    pub(crate) async fn receipt(&self, caller: &Actor, id: &str) -> Result<String, Error> {
        authorize(caller, Action::ReadJob, Resource::Hub)?;
        let record = self.store.job_for(caller, Action::ReadJob, id).await?;
        let (id, state) = (&record.job.id, record.job.state);
        let why_none = match self
            .store
            .receipt(&record.attempt())
            .await?
            .filter(|_| record.assignment == AssignmentState::Reported)
        {
            Some(Ok(json)) => return Ok(json),
            Some(Err(refusal)) => format!("the hub did not countersign it: {refusal}"),
            None if !state.has_ended() => format!("it is still {state}; `muster wait {id}` waits for it"),
            None => "it never started, or its node never reported its end".to_owned(),
        };
        Err(Error::refused(format!("job {id} has no receipt: {why_none}")))
    }

    pub(crate) async fn explain(&self, caller: &Actor, id: &str) -> Result<proto::Explanation, Error> {
        authorize(caller, Action::ReadJob, Resource::Hub)?;
        let record = self.store.job_for(caller, Action::ReadJob, id).await?;
        let with_flags = caller.request.via != Via::Api;
        Ok(self.fleet.apply(move |fleet, now| fleet.explain(&record, now, with_flags)).await?)
    }

    pub(crate) async fn read_log(
        self: &Arc<Self>,
        caller: &Actor,
        request: proto::ReadLogRequest,
    ) -> Result<Items<proto::LogChunk>, Error> {
        authorize(caller, Action::ReadJob, Resource::Hub)?;
        let (jobs, id) =
            (self.clone(), self.store.job_for(caller, Action::ReadJob, &request.id).await?.job.id);
        caller.stream(async_stream::try_stream! {
            let mut watcher = jobs.fleet.watchers.watch(&id);
            let (mut attempt, mut offset) = (AttemptId { job: id, number: request.attempt.max(1) }, request.offset);
            loop {
                // Read before the log, since a node sends all of a log before it reports the end.
                let record = jobs.store.get(&attempt.job).await?;
                let job = &record.job;
                // A follower that waits for more holds nothing, so it does not count.
                let reader = jobs.logs.reader();
                while let Some(chunk) = reader.read(&attempt, offset).await? {
                    offset = chunk.next_offset;
                    yield chunk;
                }
                drop(reader);
                let waits = attempt.number >= job.attempt && request.follow && !job.state.has_ended();
                if let Some(note) = super::logs::cut_short(&record, attempt.number, offset).filter(|_| !waits) {
                    yield note;
                }
                if attempt.number < job.attempt {
                    (attempt.number, offset) = (attempt.number + 1, 0);
                } else if waits {
                    watcher.changed().await;
                } else {
                    // Last, so that a log which is freed while it is read does not pass for whole.
                    jobs.logs.check_kept(&attempt.job).await?;
                    break;
                }
            }
        })
    }
}
