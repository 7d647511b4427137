//! How a run stands, by its jobs and its pull request.

use super::{Automations, Run};
use crate::fleet::JobRecord;
use muster_common::Result;
use muster_common::job::JobState;
use muster_common::job::publish::{PublicationState, PullState};
use muster_common::json::RunState;

fn state_of(record: &JobRecord, pull: Option<PullState>) -> RunState {
    let (job, publication) =
        (&record.job, record.job.publication.as_ref().map(|publication| publication.state));
    match pull {
        Some(PullState::Merged) => RunState::Merged,
        Some(PullState::Closed) => RunState::Closed,
        _ if job.question().is_some() => RunState::Asking,
        _ if record.is_active() && job.state != JobState::Lost || job.is_publishing() => RunState::Running,
        Some(PullState::Open) if job.awaits_approval() => RunState::Held,
        Some(PullState::Open) => RunState::Open,
        None if job.state == JobState::Cancelled => RunState::Cancelled,
        None if job.publication.as_ref().is_some_and(|own| own.is_rejected) => RunState::Cancelled,
        None if job.state != JobState::Succeeded || publication == Some(PublicationState::Failed) => {
            RunState::Failed
        }
        None if job.awaits_approval() => RunState::Held,
        None if job.work.commit.is_none() || publication == Some(PublicationState::Skipped) => {
            RunState::Unchanged
        }
        None => RunState::Done,
    }
}

/// Of a task's variants, the first in this order stands for the run.
#[rustfmt::skip]
const BY_WEIGHT: [RunState; 9] = [
    RunState::Merged, RunState::Asking, RunState::Running, RunState::Open, RunState::Held, RunState::Done, RunState::Closed,
    RunState::Unchanged, RunState::Failed,
];

impl Automations {
    /// Brings a run that has started up to date, and returns the job that it stands for.
    pub(in crate::automation) async fn follow(&self, run: &mut Run) -> Result<Option<JobRecord>> {
        let Some(current) = &run.job else { return Ok(None) };
        let mut found = Vec::new();
        for id in [current]
            .into_iter()
            .chain(run.record.variants.iter().filter(|id| run.record.variants.len() > 1 && *id != current))
        {
            let Some(record) = self.store.job(id).await? else { continue };
            let url_of = |record: &JobRecord| record.job.publication.as_ref()?.url.clone();
            let (url, newest) = (url_of(&record), self.store.newest_on_branch(record).await?);
            let url = url_of(&newest).or(url).or(run.record.url.clone().filter(|_| id == current));
            let pull = match &url {
                Some(url) => self.publisher.pull_at(url).await?.map(|row| row.state),
                None => None,
            };
            found.push((state_of(&newest, pull), url, newest));
        }
        let weight =
            |state: RunState| BY_WEIGHT.iter().position(|other| *other == state).unwrap_or(BY_WEIGHT.len());
        let Some((state, url, newest)) = found.into_iter().min_by_key(|(state, ..)| weight(*state)) else {
            run.job = None;
            run.settle(RunState::Cancelled, "its job was removed");
            return Ok(None);
        };
        let (record, now) = (&mut run.record, crate::clock::now());
        record.opened_at = record.opened_at.or(url.as_ref().map(|_| now));
        record.settled_at = state.is_settled().then(|| record.settled_at.unwrap_or(now));
        (run.state, record.url, run.job) = (state, url, Some(newest.job.id.clone()));
        if state > RunState::Asking && state != RunState::Cancelled {
            run.decided.get_or_insert((now, state == RunState::Failed));
        }
        Ok(Some(newest))
    }
}
