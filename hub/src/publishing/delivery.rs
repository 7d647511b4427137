//! One try at publishing a result. Each step first looks at what the forge has, so a try may end anywhere.

use super::branch::{PublishedBranch, require_open};
use super::lineage::Lineage;
use super::requests::{check_has_no_secret, check_start};
use super::{Publisher, description, holds};
use crate::access::Action;
use crate::fleet::JobRecord;
use crate::repos::forge::{NewPull, Pull, PullState, RetryAt, http_status};
use crate::repos::paths::Paths;
use crate::repos::{Destination, JobObjects};
use jiff::SignedDuration;
use muster_common::base::ids::{BranchName, CommitId};
use muster_common::base::text::quoted;
use muster_common::base::wire;
use muster_common::config::job_file::DEFAULTS_FILE;
use muster_common::job::JobState;
use muster_common::job::publish::{Publication, PublicationState, PublishMode};
use muster_common::{Error, refuse_unless};

/// How long a forge may go on with a request whose sender has gone.
const FORGE_LAG: SignedDuration = SignedDuration::from_secs(10);

const NO_CHANGE: &str = "the job left no change on its branch";

struct Delivery<'a> {
    publisher: &'a Publisher,
    lineage: &'a Lineage,
    destination: &'a Destination,
    branch: PublishedBranch,
    publication: &'a mut Publication,
    result: &'a CommitId,
}

/// How the result gets onto the branch.
enum PushKind {
    /// It is there, perhaps beneath later commits.
    There,
    Forward,
    /// In place of commits that the hub itself has pushed.
    Replace,
}

/// Returns the state that the publication comes to, and notes in it what is learnt on the way.
pub(super) async fn deliver(
    publisher: &Publisher,
    record: JobRecord,
    publication: &mut Publication,
) -> Result<PublicationState, Error> {
    let lineage = Lineage::of(&publisher.store, record).await?;
    let job = &lineage.newest.job;
    let source = job.finished_source()?;
    check_has_no_secret(job)?;
    let Some(result) = job.tip() else {
        publication.reason = Some(NO_CHANGE.to_owned());
        return Ok(PublicationState::Skipped);
    };
    let repository =
        wire::required(publisher.repositories.repository(&source.repository).await?, "repository")?;
    let person = publisher.people.person(&publication.requested_by).await?;
    refuse_unless!(
        person.is_some_and(|person| !person.revoked && person.may(Action::UseRepository, &repository)),
        "{} may no longer use the repository",
        publication.requested_by
    );
    let _one_at_a_time = publisher.deliveries.lock(&lineage.oldest().job.id).await;
    let destination = &publisher.repositories.destination(&repository).await?;
    let branch = PublishedBranch::of(publisher, &lineage, destination).await?;
    let state =
        Delivery { publisher, lineage: &lineage, destination, branch, publication, result }.run().await?;
    // Side branches are not published, so a job that has any is collected only by a pull.
    let job = &lineage.newest.job;
    if state == PublicationState::Published && job.work.side_branches.is_empty() {
        publisher.store.mark_collected(&job.id, &job.work, crate::clock::now()).await?;
    }
    Ok(state)
}

impl Delivery<'_> {
    async fn run(mut self) -> Result<PublicationState, Error> {
        let (publisher, record, result) = (self.publisher, &self.lineage.newest, self.result);
        let (job, source) = (&record.job, record.job.finished_source()?);
        let pull = self.find_pull().await?;
        if let Some(pull) = &pull {
            if pull.state == PullState::Merged && pull.head.as_ref() == Some(result) {
                return Ok(PublicationState::Published);
            }
            require_open(pull)?;
        }
        // People may have given the pull request another target.
        let asked = pull.as_ref().map(|pull| &pull.target).or(self.publication.request.base.as_ref());
        let (target, target_tip) = self.destination.fetch_target(&publisher.repositories, asked).await?;
        if self.publication.request.base.replace(target.clone()).is_some_and(|earlier| earlier != target) {
            // Against another target, the same commit is another change.
            self.publication.approval = None;
        }
        let published = self.branch.fetch(publisher, self.destination).await?;
        let objects = publisher.repositories.job_objects(source, &record.packs()).await?;
        if objects.reaches(&target_tip, result).await? {
            self.publication.reason = Some(format!("{target} has all of it already"));
            return Ok(PublicationState::Skipped);
        }
        let on_forge: Vec<_> = published.iter().chain([&target_tip]).collect();
        check_start(&objects, source, &self.publication.request, &on_forge).await?;
        let Some(way) = self.way(&objects, published.as_ref()).await? else {
            self.publication.reason = Some(NO_CHANGE.to_owned());
            return Ok(PublicationState::Skipped);
        };
        let lfs_objects = match way {
            PushKind::There => Vec::new(),
            _ => objects.beside_commits(result, &on_forge).await?.map_err(|submodule| {
                Error::refused(format!(
                    "it moves the submodule {}, and the hub pushes no submodule commits; `muster pull {}` and push it yourself",
                    quoted(&submodule.to_string_lossy()),
                    job.id
                ))
            })?,
        };

        let unpublished = objects.unpublished(result, &target_tip, published.as_ref()).await?;
        self.publication.changed_tests = holds::changed_tests(&unpublished);
        let replaced = published.iter().filter(|_| matches!(way, PushKind::Replace));
        let replaced = replaced.filter_map(|tip| self.branch.pusher_of(tip)).find(|id| !self.lineage.has(id));
        let replacing = replaced.map(|id| format!("it would replace what job {id} has published"));
        let mut holds = holds::of_job(job, result);
        holds.extend(holds::of_merged_work(self.lineage));
        holds.extend(holds::of_change(&unpublished, &Paths::protected(&self.destination.rules.protected)));
        holds.extend(holds::of_closed_issues(&unpublished, self.lineage));
        holds.extend(match publisher.repositories.defaults_of(source, &publisher.settings.agents).await? {
            Some(Ok(defaults)) => holds::of_skipped_checks(job, defaults.checks()),
            Some(Err(_)) => vec![format!(
                "the repository's checks are unknown, because its {DEFAULTS_FILE} cannot be read"
            )],
            None => Vec::new(),
        });
        let edits = objects
            .edited_checks(&job.spec, &target_tip, result)
            .await?
            .into_iter()
            .filter(|(path, _)| unpublished.touched.contains(path));
        holds.extend(holds::capped(edits.map(|(_, what)| format!("it {what}")).collect(), 20));
        // It could bring back an old workflow without changing one.
        if !objects.reaches(result, &source.commit).await? {
            holds.push(format!("it does not build on {}, where the job started", source.commit.short()));
        }
        holds.extend(replacing);
        // The forge may have moved since, so an approval counts only if it was given for all of this.
        let (publication, commits) = (&mut *self.publication, holds::commit_lines(&unpublished));
        let is_approved = publication.approval.as_ref().is_some_and(|approval| approval.commit == *result)
            && holds.iter().all(|hold| publication.holds.contains(hold))
            && (publication.on_forge.is_empty() || unpublished.commits.len() <= publication.commit_count);
        if !is_approved {
            (publication.holds, publication.approval) = (holds, None);
            if !publication.holds.is_empty() {
                (publication.commits, publication.commit_count) = (commits, unpublished.commits.len());
                publication.on_forge = on_forge.into_iter().cloned().collect();
                return Ok(PublicationState::AwaitingApproval);
            }
        }

        if !lfs_objects.is_empty() {
            let Destination { repository, connection, route, .. } = self.destination;
            publisher
                .repositories
                .push_lfs_objects(repository, (connection, &route.source.path), &lfs_objects)
                .await?;
        }
        let is_on_top = self.push(&objects, way, published).await?;
        let pull = match pull {
            pull if self.publication.request.mode == PublishMode::Branch => pull,
            Some(pull) if is_on_top => self.describe(&pull).await.map(|()| Some(pull))?,
            Some(pull) => Some(pull),
            None => Some(self.open_pull(&target).await?),
        };
        if is_on_top {
            let pushed = (result, pull.as_ref().map(|pull| pull.number));
            publisher.announce(self.destination, self.lineage, pushed, self.publication).await?;
            if let Some(pull) = &pull {
                publisher.note_published(&self.branch.of, &job.id, pull).await?;
            }
        }
        Ok(PublicationState::Published)
    }

    async fn find_pull(&mut self) -> Result<Option<Pull>, Error> {
        let mut pull = self.branch.find_pull(self.destination).await?;
        let own = &self.lineage.newest.job.branch_of;
        let was_on_it = self.branch.of == *own
            || self.lineage.jobs().any(|job| job.branch_of == *own && self.branch.has_push_of(&job.id));
        // A retry of work that was turned down starts afresh.
        if pull.take_if(|pull| pull.state == PullState::Closed && !was_on_it).is_some() {
            self.branch = PublishedBranch::new(own.clone(), self.destination);
        }
        self.publication.branch = Some(self.branch.name());
        self.publication.url = pull.as_ref().map(|pull| pull.url.clone());
        self.publication.pull_request = pull.as_ref().map(|pull| pull.state);
        Ok(pull)
    }

    /// `None` if the job has nothing to put on the branch, or to say about what is there.
    async fn way(
        &self,
        objects: &JobObjects,
        published: Option<&CommitId>,
    ) -> Result<Option<PushKind>, Error> {
        let Some(published) = published else { return Ok(Some(PushKind::Forward)) };
        if objects.reaches(published, self.result).await? {
            let job = &self.lineage.newest.job;
            // The tip is then of a job that this one retries.
            let is_behind = published != self.result
                && self.branch.pusher_of(published).is_some_and(|id| self.lineage.has(id));
            if job.new_tip().is_none() && (is_behind || job.state != JobState::Succeeded) {
                return Ok(None);
            } else if !is_behind {
                return Ok(Some(PushKind::There));
            }
        } else if objects.reaches(self.result, published).await? {
            return Ok(Some(PushKind::Forward));
        }
        refuse_unless!(
            self.branch.may_be_replaced(objects, published, self.result).await?,
            "{} has commits that somebody else pushed, and the hub overwrites none; this merges them in: \
             muster continue {} --from-pr",
            self.branch.name(),
            self.lineage.newest.job.id
        );
        Ok(Some(PushKind::Replace))
    }

    /// Returns whether this job is now the latest on the branch.
    async fn push(
        &mut self,
        objects: &JobObjects,
        way: PushKind,
        published: Option<CommitId>,
    ) -> Result<bool, Error> {
        let pusher = published.as_ref().and_then(|tip| self.branch.pusher_of(tip));
        let (is_foreign, is_there) =
            (published.is_some() && pusher.is_none(), matches!(way, PushKind::There));
        if is_there && pusher.is_some_and(|id| !self.lineage.has(id)) {
            return Ok(false);
        }
        if is_foreign {
            self.branch.foreign.clone_from(&published);
        }
        self.branch.note_push(&self.lineage.newest.job.id, self.result);
        self.save().await?;
        if !is_there {
            let Destination { connection, route, .. } = self.destination;
            objects
                .push(connection, &route.source.path, &self.branch.of, self.result, published.as_ref())
                .await?;
        }
        Ok(true)
    }

    async fn open_pull(&mut self, target: &BranchName) -> Result<Pull, Error> {
        let now = crate::clock::now();
        // Not every forge refuses a second pull request while it is still making the first.
        if let Some(visible_at) =
            self.branch.opening_since.map(|since| since + FORGE_LAG).filter(|visible_at| *visible_at > now)
        {
            let why = "the forge has not said whether it opened the pull request".to_owned();
            return Err(Error::upstream(why).caused_by(RetryAt(visible_at)));
        }
        let (branch, title, description) =
            (self.branch.name(), description::title(self.lineage), self.section().await?);
        self.branch.opening_since = Some(now);
        self.save().await?;
        let Destination { connection, route, .. } = self.destination;
        let new = NewPull {
            branch: &branch,
            target,
            title: &title,
            description: &description,
            is_draft: self.publication.request.pull_request.draft,
        };
        let opened = match connection.forge.open_pull(route, &new).await {
            Err(fault) if matches!(http_status(&fault), Some(409 | 422)) => {
                match self.branch.find_pull(self.destination).await? {
                    Some(pull) => self.describe(&pull).await.map(|()| pull),
                    None => Err(fault),
                }
            }
            opened => opened,
        };
        if let Ok(pull) = &opened {
            (self.branch.pull, self.publication.url) = (Some(pull.number), Some(pull.url.clone()));
            self.publication.pull_request = Some(pull.state);
        }
        let is_unanswered =
            opened.as_ref().is_err_and(|fault| fault.is_transient() && fault.cause::<RetryAt>().is_none());
        self.branch.opening_since = is_unanswered.then(crate::clock::now);
        self.save().await?;
        opened
    }

    async fn describe(&self, pull: &Pull) -> Result<(), Error> {
        let Destination { connection, route, .. } = self.destination;
        let text = description::with_section(&pull.description, &self.section().await?);
        if text == pull.description {
            Ok(())
        } else {
            self.publisher.db.check_leading()?;
            connection.forge.set_description(route, pull.number, &text).await
        }
    }

    async fn section(&self) -> Result<String, Error> {
        let (digest, link) = (
            self.publisher.receipt_digest(self.lineage).await?,
            self.publisher.link_to(&self.lineage.newest.job.id),
        );
        Ok(description::section(self.lineage, self.publication, digest.as_deref(), &link))
    }

    async fn save(&self) -> Result<(), Error> {
        Ok(self.publisher.save_published_branch(&self.branch).await?)
    }
}
