//! A job, and the jobs that it continues, revises or retries. They share one branch on the forge.

use crate::fleet::JobRecord;
use crate::publishing::JobStore;
use crate::storage::db::StoreResult;
use muster_common::base::ids::JobId;
use muster_common::job::Job;
use muster_common::job::publish::Publish;

pub(crate) struct Lineage {
    pub newest: JobRecord,
    /// Newest first.
    earlier: Vec<JobRecord>,
}

impl Lineage {
    pub(crate) async fn of(store: &JobStore, newest: JobRecord) -> StoreResult<Self> {
        let mut lineage = Self { newest, earlier: Vec::new() };
        loop {
            let Job { retry_of, spec, .. } = &lineage.oldest().job;
            let before = retry_of.as_ref().or(spec.after.as_ref().filter(|_| spec.stays_on_branch()));
            let Some(id) = before else { return Ok(lineage) };
            let Some(record) = store.job(id).await? else { return Ok(lineage) };
            lineage.earlier.push(record);
        }
    }

    pub(super) fn oldest(&self) -> &JobRecord {
        self.earlier.last().unwrap_or(&self.newest)
    }

    /// Newest first.
    pub(crate) fn jobs(&self) -> impl DoubleEndedIterator<Item = &Job> {
        [&self.newest].into_iter().chain(&self.earlier).map(|record| &record.job)
    }

    pub(super) fn has(&self, id: &JobId) -> bool {
        self.jobs().any(|job| job.id == *id)
    }

    /// Those whose work is in the newest one's result, newest first: not the ones that a retry has replaced.
    pub(super) fn contributors(&self) -> impl Iterator<Item = &JobRecord> {
        std::iter::successors(Some(&self.newest), |record| {
            self.earlier.iter().find(|earlier| Some(&earlier.job.id) == record.job.spec.after.as_ref())
        })
    }

    /// How it was last asked to be published.
    pub(crate) fn last_request(&self) -> Option<&Publish> {
        self.jobs().find_map(|job| {
            job.publication.as_ref().map(|asked| &asked.request).or(job.spec.publish.as_ref())
        })
    }
}
