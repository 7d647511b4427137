//! Of a task's reviewed variants, only the best is published.

use super::Publisher;
use crate::fleet::JobRecord;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::sql;
use muster_common::base::ids::JobId;
use muster_common::job::publish::PublicationState;
use muster_common::job::{Job, JobState};

/// Variants are submitted one by one. Whoever submits them may have gone for good after this long.
const MAX_WAIT_FOR_THE_REST: jiff::SignedDuration = jiff::SignedDuration::from_mins(10);

pub(super) enum Rank {
    /// Another variant has not ended.
    Open,
    Best,
    Behind(JobId),
}

/// Greater is better. Among equals, the one that was submitted first is.
fn merit(JobRecord { job, sequence, .. }: &JobRecord) -> impl Ord + use<> {
    let is_usable = job.tip().is_some() && job.secret_found().is_none();
    let score = job.review().and_then(|review| review.score);
    (
        is_usable,
        job.state == JobState::Succeeded,
        job.open_review().is_none(),
        score,
        std::cmp::Reverse(*sequence),
    )
}

impl Publisher {
    pub(super) async fn rank(&self, job: &Job) -> StoreResult<Rank> {
        let (group, mut variants) =
            (job.spec.group.as_ref().map_or("", |group| group.as_str()), Vec::<JobRecord>::new());
        while let page = self
            .store
            .all()
            .jobs_before(variants.last().map_or(i64::MAX, |last| last.sequence), &[], Some(group))
            .await?
            && !page.is_empty()
        {
            variants.extend(page);
        }
        variants.retain(|other| other.job.submitter == job.submitter);
        // A retry of a variant may end after another has been chosen.
        let is_chosen = |other: &&JobRecord| {
            other.job.publication.as_ref().is_some_and(|publication| {
                let has_failed =
                    matches!(publication.state, PublicationState::Skipped | PublicationState::Failed);
                !publication.awaits_ranking && !has_failed && other.job.state == JobState::Succeeded
            })
        };
        let lacks_some = variants.len() < job.spec.group_size.unwrap_or(0) as usize
            && variants
                .iter()
                .any(|other| other.job.submitted_at > crate::clock::now() - MAX_WAIT_FOR_THE_REST);
        let best = match variants.iter().find(is_chosen) {
            None if lacks_some || variants.iter().any(|other| !other.job.state.has_ended()) => {
                return Ok(Rank::Open);
            }
            chosen => chosen.or(variants.iter().max_by_key(|other| merit(other))),
        };
        // The others need not wait for their next look.
        let wake = sql(
            "UPDATE publications SET due_at = 0 WHERE under_way AND failures = 0 AND job IN (SELECT id FROM jobs WHERE job_group = $1)",
        );
        self.db.write(vec![wake.text(group)]).await?;
        Ok(best
            .map(|best| best.job.id.clone())
            .filter(|best| *best != job.id)
            .map_or(Rank::Best, Rank::Behind))
    }
}
