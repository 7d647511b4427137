//! Jobs that start from another job's result, and wait for it if they must.

use super::jobs::conclude;
use super::{AssignmentState, Fleet, JobRecord};
use jiff::Timestamp;
use muster_common::base::ids::{AttemptId, Name};
use muster_common::base::text::shorten;
use muster_common::job::report::{Ending, Exit};
use muster_common::job::spec::{Snapshot, Source};
use muster_common::job::{Job, JobState};
use muster_common::{Error, Wording};

/// The next step for somebody who cannot continue a job.
pub(crate) fn start_after(step: &str, id: impl std::fmt::Display, agent: &str) -> Wording {
    Wording::new(
        format!("{step}, with `after`"),
        format!("{step}: muster run --after {id} --agent {agent} PROMPT"),
    )
}

impl JobRecord {
    /// Takes over what a job that has ended left. The error says why it cannot.
    pub(super) fn inherit(&mut self, earlier: &Self) -> Result<(), Error> {
        let Job { id, submitter, work, spec, .. } = &earlier.job;
        if let Some(awaited) = earlier.awaited() {
            return Err(Error::refused(format!("job {id} ended while it waited for job {awaited}"))
                .hint("follow that one instead"));
        }
        if earlier.job.secret_found().is_some()
            && *submitter != self.job.submitter
            && !self.submitter_is_admin
        {
            return Err(Error::refused(format!("the result of job {id} is held back"))
                .hint(format!("only {submitter} or an admin may build on it")));
        }
        if self.job.spec.continues {
            self.continued = Some(earlier.conversation_to_pass_on().ok_or_else(|| {
                Error::refused(format!("no conversation came back from job {id}")).hint(start_after(
                    "start a new one on its result",
                    id,
                    "NAME",
                ))
            })?);
        } else if self.job.spec.stays_on_branch() {
            self.continued = earlier.conversation_to_pass_on();
        }
        self.has_merges = earlier.has_merges;
        let own = work.commit.clone().zip(earlier.result_packs.last().cloned());
        let result = own.map(|(commit, pack)| Snapshot { pack, commit }).or(earlier.starting_point());
        let base = spec.source.as_ref().map(Source::base);
        self.job.inherited = result.filter(|result| Some(&result.commit) != base);
        self.job.work.secret_found = earlier.job.secret_found().cloned();
        self.manifest.clone_from(&earlier.manifest);
        (self.is_waiting, self.job.reason) = (false, None);
        Ok(())
    }

    pub(crate) fn conversation_to_pass_on(&self) -> Option<String> {
        let reached_agent = self.job.progress.runs.iter().any(|run| self.is_agents(run));
        // Until its node has reported, `conversation` is no newer than the checkpoint's.
        let own = match self.assignment {
            AssignmentState::Reported => self.conversation.clone(),
            _ => None,
        };
        own.or(self.last_agents_conversation()).or(self.continued.clone().filter(|_| !reached_agent))
    }
}

impl Fleet {
    /// Whether a record from the store is fresh enough to be followed: a job can wait only for an end that is to come.
    pub(crate) fn can_follow(&self, earlier: &JobRecord) -> bool {
        earlier.job.state.has_ended()
            || self.jobs.get(&earlier.job.id).is_some_and(|current| !current.job.state.has_ended())
    }

    /// Returns false if the attempt is stale or another node's.
    pub(crate) fn set_conversation(&mut self, node: &Name, attempt: &AttemptId, blob: String) -> bool {
        let Some(assigned) = self.assigned(node, attempt) else { return false };
        self.save_job(JobRecord { conversation: Some(blob), ..(*assigned).clone() });
        true
    }

    /// Queues or fails those that waited for a job which has ended. Both jobs are saved in one write.
    pub(super) fn release_followers(&mut self, now: Timestamp) {
        while let Some((earlier, followers)) = self.endings.pop() {
            for id in followers {
                let Some(mut record) = self.copy(&id) else { continue };
                let inherited = match earlier.job.state {
                    JobState::Succeeded => record.inherit(&earlier).map_err(|refusal| refusal.to_string()),
                    _ => Err(format!(
                        "it waited for job {}, which {}",
                        earlier.job.id,
                        shorten(&earlier.job.ending(), 300)
                    )),
                };
                match inherited {
                    Ok(()) => self.enqueue(&record),
                    Err(why) => conclude(&mut record, Exit::because(Ending::NotRun, why), now),
                }
                self.save_job(record);
            }
        }
    }
}
