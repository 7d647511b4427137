//! What people ask of publishing: at submit, afterwards, and by approving.

use super::Publisher;
use super::lineage::Lineage;
use crate::access::audit::valid_word;
use crate::access::people::Principal;
use crate::access::{Action, Actor, Resource};
use crate::fleet::JobRecord;
use crate::publishing::rows::PublicationRow;
use crate::repos::JobObjects;
use crate::repos::rows::RepositoryRow;
use crate::storage::db::StoreResult;
use muster_common::base::ids::{BranchName, CommitId, Name};
use muster_common::base::text::quoted;
use muster_common::base::wire;
use muster_common::job::Job;
use muster_common::job::publish::{Approval, Publication, PublicationState, Publish, PublishMode};
use muster_common::job::spec::Source;
use muster_common::{Error, refuse_unless, wording};
use muster_proto::v1 as proto;

/// What is unset stays as it was last asked for.
struct PublishOptions {
    pub mode: Option<PublishMode>,
    pub base: Option<BranchName>,
    pub allow_unpushed: bool,
}

pub(super) fn check_has_no_secret(job: &Job) -> Result<(), Error> {
    match job.secret_found() {
        Some(why) => {
            Err(Error::refused(format!("the result of job {} can never be published: {why}", job.id)))
        }
        None => Ok(()),
    }
}

/// Whatever a job started from is published with its result, so the forge must have it already.
pub(super) async fn check_start(
    objects: &JobObjects,
    source: &Source,
    request: &Publish,
    on_forge: &[&CommitId],
) -> Result<(), Error> {
    for tip in on_forge {
        if request.allow_unpushed || objects.reaches(tip, source.base()).await? {
            return Ok(());
        }
    }
    let target = request.base.as_ref().map_or("the target", BranchName::as_str);
    Err(Error::refused(match source.snapshot {
        Some(_) => wording!(
            [allow_unpushed],
            "the job starts from uncommitted changes, which would be published too; {allow_unpushed} allows that"
        ),
        None => wording!(
            [base, allow_unpushed],
            "the job starts from commit {}, which is not on {target} at the forge and would be published too; push it, \
             name its branch with {base}, or give {allow_unpushed}",
            source.commit.short()
        ),
    }))
}

impl Publisher {
    /// Publishes a finished job, or tries again.
    pub(crate) async fn publish(&self, caller: &Actor, request: proto::PublishRequest) -> Result<Job, Error> {
        let target = self.store.audit_target(caller, &request.id).await;
        let target = target.with("mode", valid_word(request.mode())).with("base", request.base.as_ref());
        caller
            .audited(Action::PublishJob, target, async {
                let (record, repository) = self.result_for(caller, Action::PublishJob, &request.id).await?;
                let options = PublishOptions {
                    mode: request.mode.map(|mode| wire::word(&mode, "way to publish")).transpose()?,
                    base: wire::parse_optional(request.base)?,
                    allow_unpushed: request.allow_unpushed,
                };
                self.request_publication(&repository, &record, options, &caller.name).await?;
                Ok(self.store.get(&record.job.id).await?.job)
            })
            .await
    }

    /// `seen` is the commit that the person means, or the start of it.
    pub(crate) async fn approve(&self, caller: &Actor, id: &str, seen: Option<&str>) -> Result<Job, Error> {
        let target = self.store.audit_target(caller, id).await.with("commit", seen.and_then(valid_word));
        caller
            .audited(Action::ApproveJob, target, async {
                let (JobRecord { job, .. }, _) = self.result_for(caller, Action::ApproveJob, id).await?;
                self.check_approver(&job, caller).await?;
                self.record_approval(&job, seen, &caller.name).await?;
                Ok(self.store.get(&job.id).await?.job)
            })
            .await
    }

    /// A finished job of the caller's, in a repository that they may still use.
    pub(crate) async fn result_for(
        &self,
        caller: &Actor,
        action: Action,
        prefix: &str,
    ) -> Result<(JobRecord, RepositoryRow), Error> {
        let record = self.store.job_for(caller, action, prefix).await?;
        let source = record.job.finished_source()?;
        let repository = self.repositories.usable_repository(caller, source.repository.as_str()).await?;
        Ok((record, repository))
    }

    /// Refuses at submit what could not be published, and settles the target.
    pub(crate) async fn check_publishing(
        &self,
        repository: &RepositoryRow,
        source: &Source,
        request: &mut Publish,
    ) -> Result<(), Error> {
        let destination = self.repositories.destination(repository).await?;
        destination.check_rights(request.mode).await?;
        let (target, tip) = destination.fetch_target(&self.repositories, request.base.as_ref()).await?;
        request.base = Some(target);
        check_start(&self.repositories.job_objects(source, &[]).await?, source, request, &[&tip]).await
    }

    /// How a job that continues or retries this one is published.
    pub(crate) async fn last_publish_request(&self, record: &JobRecord) -> StoreResult<Option<Publish>> {
        Ok(Lineage::of(&self.store, record.clone()).await?.last_request().cloned())
    }

    /// A hold stays until it is approved.
    async fn request_publication(
        &self,
        repository: &RepositoryRow,
        record: &JobRecord,
        options: PublishOptions,
        by: &Name,
    ) -> Result<(), Error> {
        let job = &record.job;
        let source = job.finished_source()?;
        refuse_unless!(
            !record.is_active(),
            "job {} is lost, and its node may still bring back its work",
            job.id
        );
        check_has_no_secret(job)?;
        refuse_unless!(job.tip().is_some(), "{}", job.why_no_commit());
        let last = self.last_publish_request(record).await?;
        let mode = options.mode.or(last.as_ref().map(|last| last.mode)).unwrap_or(PublishMode::Pr);
        let mut request = Publish {
            mode,
            pull_request: last
                .as_ref()
                .filter(|_| mode == PublishMode::Pr)
                .map(|last| last.pull_request.clone())
                .unwrap_or_default(),
            allow_unpushed: options.allow_unpushed || last.as_ref().is_some_and(|last| last.allow_unpushed),
            base: options.base.or(last.and_then(|last| last.base)),
        };
        // What was never asked for is refused as it would be at submit. The rest is the publisher's to find out.
        if job.publication.is_none() {
            self.check_publishing(repository, source, &mut request).await?;
        }
        let mut publication = Publication::pending(request, by.clone());
        let mut version = 0;
        if let Some(PublicationRow { publication: old, version: read, .. }) =
            self.publication(&job.id).await?
        {
            let is_same_target = old.request.base == publication.request.base;
            if let Some(url) = old.url.as_ref().filter(|_| !is_same_target) {
                return Err(
                    Error::refused(format!("the pull request {url} has its target")).hint("change it there")
                );
            } else if old.state == PublicationState::Published && old.request == publication.request {
                return Ok(());
            } else if is_same_target {
                // Against another target, the same commit is another change.
                (publication.approval, publication.holds) = (old.approval, old.holds);
                (publication.commits, publication.commit_count, publication.on_forge) =
                    (old.commits, old.commit_count, old.on_forge);
            }
            (publication.branch, publication.url, publication.changed_tests) =
                (old.branch, old.url, old.changed_tests);
            (publication.pull_request, version) = (old.pull_request, read);
        }
        self.queue(PublicationRow { job: job.id.clone(), publication, failures: 0, version }).await
    }

    async fn check_approver(&self, job: &Job, approver: &Principal) -> Result<(), Error> {
        let by = &approver.name;
        let awaits_approval_for_others = job
            .publication
            .as_ref()
            .is_some_and(|publication| super::holds::need_a_second_person(&publication.holds));
        if awaits_approval_for_others
            && !approver.may(Action::ApproveAlone, Resource::Hub)
            && self.had_a_hand_in(job, by).await?
        {
            return Err(Error::denied(format!(
                "job {} changes a protected path, and you had a hand in it",
                job.id
            ))
            .hint("an admin or somebody else on its repository must approve it"));
        }
        Ok(())
    }

    /// Whether they submitted the job, or one whose work it builds on.
    async fn had_a_hand_in(&self, job: &Job, person: &Name) -> StoreResult<bool> {
        let mut pending = vec![job.clone()];
        let mut seen = std::collections::BTreeSet::new();
        while let Some(Job { submitter, retry_of, spec, .. }) = pending.pop() {
            if submitter == *person {
                return Ok(true);
            }
            for id in retry_of.into_iter().chain(spec.after.clone()).filter(|id| seen.insert(id.clone())) {
                pending.extend(self.store.job(&id).await?.map(|record| record.job));
            }
        }
        Ok(false)
    }

    async fn record_approval(&self, job: &Job, seen: Option<&str>, by: &Name) -> Result<(), Error> {
        check_has_no_secret(job)?;
        let (id, row) = (&job.id, self.publication(&job.id).await?);
        let (Some(mut row), Some(commit)) = (row, job.tip()) else {
            return Err(Error::refused(format!("nothing of job {id} is held"))
                .hint(format!("`muster publish {id}` publishes a result")));
        };
        let publication = &mut row.publication;
        refuse_unless!(
            publication.state == PublicationState::AwaitingApproval,
            "nothing of job {id} is held; its publication is in the state `{}`",
            publication.state
        );
        if let Some(seen) = seen {
            refuse_unless!(
                seen.len() >= 7 && commit.as_str().starts_with(seen),
                "the commit that is held is {commit}, not {}",
                quoted(seen)
            );
        }
        publication.approval =
            Some(Approval { by: by.clone(), at: crate::clock::now(), commit: commit.clone() });
        (publication.state, publication.requested_by) = (PublicationState::Pending, by.clone());
        self.queue(row).await?;
        tracing::info!(job = %id, %commit, %by, "approved");
        Ok(())
    }

    async fn queue(&self, row: PublicationRow) -> Result<(), Error> {
        self.save_publication(&row).await?;
        self.watchers.wake(&row.job);
        Ok(())
    }
}
