//! Follow-ups that take up what has happened on the forge: reviews, people's commits, and a target that has moved.

use super::Publisher;
use super::branch::{PublishedBranch, require_open};
use super::feedback::Feedback;
use super::holds::capped;
use super::lineage::Lineage;
use super::requests::check_has_no_secret;
use crate::access::people::Principal;
use crate::fleet::JobRecord;
use crate::repos::Destination;
use crate::repos::forge::{Pull, Route};
use crate::repos::rows::RepositoryRow;
use muster_common::base::text::count;
use muster_common::base::wire;
use muster_common::job::JobState;
use muster_common::job::publish::{Merge, Publish, Revision};
use muster_common::job::spec::Snapshot;
use muster_common::{Error, refuse_unless};

const MAX_CONFLICTS_NAMED: usize = 200;

pub(crate) struct RevisionPlan {
    pub revision: Revision,
    /// What the forge has for an agent to do, if anything.
    pub tasks: Vec<String>,
    /// To say if there is neither a task nor a merge.
    pub why_idle: String,
    /// With the target that the pull request has now.
    pub publish: Option<Publish>,
}

/// What a follow-up is to take up.
pub(crate) struct Wanted {
    pub from_pr: bool,
    pub update: bool,
    /// In place of all that is open.
    pub feedback: Option<Feedback>,
}

impl Publisher {
    /// Whether the target, as it is now, cannot be merged into the job's result.
    pub(crate) async fn conflicts(
        &self,
        record: &JobRecord,
        destination: &Destination,
        pull: &Pull,
    ) -> Result<bool, Error> {
        let (source, tip) = (record.job.source()?, wire::required(record.job.tip(), "result")?);
        let (branch, commit) = destination.fetch_target(&self.repositories, Some(&pull.target)).await?;
        // People may have resolved it on the branch.
        let head = self
            .repositories
            .fetch_branch(
                &source.repository,
                &destination.connection,
                &destination.route.source.path,
                &pull.branch.parse()?,
            )
            .await?;
        let objects = self.repositories.job_objects(source, &record.packs()).await?;
        Ok(!objects
            .merge(head.as_ref().unwrap_or(tip), &[Merge { branch, commit }], &source.author)
            .await?
            .conflicts
            .is_empty())
    }

    pub(crate) async fn plan_revision(
        &self,
        repository: &RepositoryRow,
        earlier: JobRecord,
        Wanted { from_pr, update, feedback }: Wanted,
        caller: &Principal,
    ) -> Result<RevisionPlan, Error> {
        let lineage = Lineage::of(&self.store, earlier).await?;
        let (job, id) = (&lineage.newest.job, &lineage.newest.job.id);
        let source = job.finished_source()?;
        check_has_no_secret(job)?;
        refuse_unless!(job.state != JobState::Lost, "job {id} is lost; `muster retry {id}` runs it again");
        let tip = job.tip().ok_or_else(|| Error::refused(job.why_no_commit()))?;
        let destination = self.repositories.destination(repository).await?;
        let mut branch = PublishedBranch::of(self, &lineage, &destination).await?;
        let pull = branch.find_pull(&destination).await?;
        pull.iter().try_for_each(require_open)?;
        let published = branch.fetch(self, &destination).await?;
        refuse_unless!(
            !from_pr || published.is_some(),
            "job {id} has no pull request; `muster publish {id}` opens one"
        );
        let mut publish = lineage.last_request().cloned();
        if let (Some(publish), Some(pull)) = (&mut publish, &pull) {
            publish.base = Some(pull.target.clone());
        }
        let asked = publish.as_ref().and_then(|publish| publish.base.as_ref());
        let target =
            if update { Some(destination.fetch_target(&self.repositories, asked).await?) } else { None };

        let (mut revision, mut tasks, mut idle) = (Revision::default(), Vec::new(), Vec::new());
        let objects = self.repositories.job_objects(source, &lineage.newest.packs()).await?;
        if let Some(commit) = published
            && !objects.reaches(tip, &commit).await?
            && !branch.may_be_replaced(&objects, &commit, tip).await?
        {
            revision.merges.push(Merge { branch: branch.name().parse()?, commit });
        }
        match target {
            Some((branch, commit)) if objects.reaches(tip, &commit).await? => {
                idle.push(format!("it has all of {branch} already"));
            }
            Some((branch, commit)) => revision.merges.push(Merge { branch, commit }),
            None => {}
        }
        for Merge { branch: merged, commit } in &revision.merges {
            let Route { source: ours, target } = &destination.route;
            let project = (
                &destination.connection,
                if merged.as_str() == branch.name() { &ours.path } else { &target.path },
            );
            // A refusal would leave no way to merge. The job's log names what it lacks.
            if let Err(status) = self
                .repositories
                .fetch_parts_from(&repository.id, project, commit, &source.omit, caller)
                .await
            {
                tracing::warn!(job = %id, %commit, "{}", status);
            }
        }
        let conflicts = objects.merge(tip, &revision.merges, &source.author).await?.conflicts;
        if !conflicts.is_empty() {
            tasks.push(format!(
                "The merge has conflicts, and is committed with them. Resolve each so that what both sides meant \
                 holds, and leave no conflict marker.\n\n  {}",
                capped(conflicts, MAX_CONFLICTS_NAMED).join("\n  ")
            ));
        }
        match &pull {
            Some(pull) if from_pr => {
                let feedback = match feedback {
                    Some(given) => given,
                    None => Feedback::all_open(&destination, pull, &lineage).await?,
                };
                tasks.extend(feedback.prompt(&destination).await?);
                idle.push(format!("{} has no open comment, failed status or new commit", pull.url));
                if feedback.strangers > 0 {
                    idle.push(format!(
                        "left out: {} by people without write access",
                        count(feedback.strangers, "comment")
                    ));
                }
                revision.comments = feedback.points.into_iter().map(|point| point.digest).collect();
            }
            None if from_pr => idle.push(format!("{} has no pull request and no new commit", branch.name())),
            _ => {}
        }
        Ok(RevisionPlan {
            revision,
            tasks,
            why_idle: format!("there is nothing to do for job {id}: {}", idle.join("; ")),
            publish,
        })
    }

    /// The conversations and steps that a follow-up goes on with are those of the latest job that had an agent.
    pub(crate) async fn latest_with_agent(&self, record: &JobRecord) -> Result<Option<JobRecord>, Error> {
        let lineage = Lineage::of(&self.store, record.clone()).await?;
        Ok(lineage.contributors().find(|record| record.job.spec.tasks().next().is_some()).cloned())
    }

    /// The first job's prompt, for an agent that cannot be given its conversation.
    pub(crate) async fn first_prompt(&self, record: &JobRecord) -> Result<Option<String>, Error> {
        let lineage = Lineage::of(&self.store, record.clone()).await?;
        Ok(lineage.oldest().job.spec.tasks().next_back().map(|(_, task)| task.prompt.clone()))
    }

    /// What a revision starts from, if that is not the earlier job's result itself.
    pub(crate) async fn merged_start(
        &self,
        earlier: &JobRecord,
        merges: &[Merge],
    ) -> Result<Option<Snapshot>, Error> {
        if merges.is_empty() {
            return Ok(None);
        }
        let source = earlier.job.finished_source()?;
        let objects = self.repositories.job_objects(source, &earlier.packs()).await?;
        let merged =
            objects.merge(wire::required(earlier.job.tip(), "result")?, merges, &source.author).await?;
        self.repositories.keep(source, objects, merged.commit).await.map(Some)
    }
}
