//! The jobs of one task: the first, and those that went on with it on its branch.

use super::Jobs;
use crate::access::{Action, Actor, authorize};
use muster_common::Error;
use muster_common::base::ids::CommitId;
use muster_common::job::Job;

impl Jobs {
    /// Oldest first, and only those that the caller may read. `job` is among them.
    pub(crate) async fn thread(&self, caller: &Actor, job: &Job) -> Result<Vec<Job>, Error> {
        authorize(caller, Action::ReadJob, job)?;
        let mut turns = self.jobs_on_branch(job).await?;
        turns.retain(|turn| caller.may(Action::ReadJob, turn));
        Ok(turns)
    }

    async fn jobs_on_branch(&self, job: &Job) -> Result<Vec<Job>, Error> {
        let first = match job.branch_of == job.id {
            true => Some(job.clone()),
            false => self.store.job(&job.branch_of).await?.map(|record| record.job),
        };
        let later = self.store.jobs_on_branch_after(&job.branch_of, 0).await?;
        Ok(first.into_iter().chain(later.into_iter().map(|record| record.job)).collect())
    }

    /// The commit that the whole change of a task is measured from, as of this job. Once the target branch has been
    /// merged in, that is the commit that was merged, so that other people's work does not count as the task's.
    pub(super) async fn start_of_task(&self, job: &Job) -> Result<Option<CommitId>, Error> {
        let (turns, mut turn) = (self.jobs_on_branch(job).await?, job);
        loop {
            let target = turn.spec.publish.as_ref().and_then(|publish| publish.base.as_ref());
            let mut merges = turn.spec.revision.iter().flat_map(|revision| &revision.merges);
            if let Some(merge) = merges.rfind(|merge| Some(&merge.branch) == target) {
                return Ok(Some(merge.commit.clone()));
            } else if turn.id == turn.branch_of {
                return Ok(turn.base().cloned());
            }
            match turns.iter().find(|earlier| Some(&earlier.id) == turn.spec.after.as_ref()) {
                Some(earlier) => turn = earlier,
                // The earlier job has been removed, and its work is still in this one's.
                None => return Ok(job.spec.source.as_ref().map(|source| source.base().clone())),
            }
        }
    }
}
