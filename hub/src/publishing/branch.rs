//! A branch on a forge: what the hub has pushed to it, and its one pull request.

use super::Publisher;
use super::lineage::Lineage;
use crate::repos::forge::{Pull, PullState};
use crate::repos::{Destination, JobObjects};
use jiff::{SignedDuration, Timestamp};
use muster_common::base::ids::{CommitId, JobId};
use muster_common::{Error, refuse_unless};
use serde::{Deserialize, Serialize};

/// How far a forge's clock may be behind the hub's.
const CLOCK_SKEW: SignedDuration = SignedDuration::from_hours(24);

/// This is a stored format: add fields, with defaults.
#[derive(Serialize, Deserialize)]
pub(crate) struct PublishedBranch {
    /// The job whose id names it.
    pub of: JobId,
    /// The URL of the repository that it is in.
    remote: String,
    created_at: Timestamp,
    /// Each is written before it is made, so that a hub knows its own commit after a crash. Oldest first.
    pushes: Vec<Push>,
    /// The newest commit on it that somebody else has pushed, and that the hub has then built on.
    pub foreign: Option<CommitId>,
    pub pull: Option<u64>,
    /// Set while a request for a pull request has had no answer.
    pub opening_since: Option<Timestamp>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Push {
    job: JobId,
    commit: CommitId,
}

impl PublishedBranch {
    pub(super) fn new(of: JobId, destination: &Destination) -> Self {
        let remote = destination.connection.git_url(&destination.route.source.path);
        Self {
            of,
            remote,
            created_at: crate::clock::now(),
            pushes: Vec::new(),
            foreign: None,
            pull: None,
            opening_since: None,
        }
    }

    /// The branch that a job's result belongs on.
    pub(super) async fn of(
        publisher: &Publisher,
        lineage: &Lineage,
        destination: &Destination,
    ) -> Result<Self, Error> {
        for job in lineage.jobs() {
            let Some(known) = publisher.published_branch(&job.branch_of).await? else { continue };
            let fresh = Self::new(known.of.clone(), destination);
            if known.remote == fresh.remote {
                return Ok(known);
            }
            refuse_unless!(
                known.pull.is_none(),
                "its pull request has its branch in {}, and the repository now publishes to {}; an admin can set that back",
                known.remote,
                fresh.remote
            );
            return Ok(fresh);
        }
        let first = lineage.jobs().rfind(|job| job.publication.is_some()).unwrap_or(&lineage.newest.job);
        Ok(Self::new(first.branch_of.clone(), destination))
    }

    pub(super) fn name(&self) -> String {
        self.of.branch()
    }

    /// The job for which the hub last pushed that commit.
    pub(super) fn pusher_of(&self, commit: &CommitId) -> Option<&JobId> {
        self.pushes.iter().rfind(|push| push.commit == *commit).map(|push| &push.job)
    }

    pub(super) fn has_push_of(&self, job: &JobId) -> bool {
        self.pushes.iter().any(|push| push.job == *job)
    }

    /// Whether `result` can take the place of `tip` without the loss of a commit that somebody else pushed.
    pub(super) async fn may_be_replaced(
        &self,
        objects: &JobObjects,
        tip: &CommitId,
        result: &CommitId,
    ) -> Result<bool, Error> {
        Ok(self.pusher_of(tip).is_some()
            && match &self.foreign {
                Some(foreign) => objects.reaches(result, foreign).await?,
                None => true,
            })
    }

    pub(super) fn note_push(&mut self, job: &JobId, commit: &CommitId) {
        let push = Push { job: job.clone(), commit: commit.clone() };
        self.pushes.retain(|earlier| *earlier != push);
        self.pushes.push(push);
    }

    pub(super) async fn fetch(
        &self,
        publisher: &Publisher,
        destination: &Destination,
    ) -> Result<Option<CommitId>, Error> {
        let Destination { repository, connection, route, .. } = destination;
        publisher
            .repositories
            .fetch_branch(repository, connection, &route.source.path, &self.name().parse()?)
            .await
    }

    /// Asks the forge, since a person may have opened it, or a hub that died before it could note that.
    pub(super) async fn find_pull(&mut self, destination: &Destination) -> Result<Option<Pull>, Error> {
        let (forge, route) = (&destination.connection.forge, &destination.route);
        let found = match self.pull {
            Some(number) => Some(forge.pull(route, number).await?),
            None if self.pushes.is_empty() || !route.target.takes_pulls => None,
            None => {
                let pulls = forge.pulls(route, &self.name(), self.created_at - CLOCK_SKEW).await?;
                pulls.into_iter().min_by_key(|pull| (pull.state != PullState::Open, pull.number))
            }
        };
        self.pull = found.as_ref().map(|pull| pull.number);
        Ok(found)
    }
}

pub(super) fn require_open(pull: &Pull) -> Result<(), Error> {
    let url = &pull.url;
    match pull.state {
        PullState::Open => Ok(()),
        PullState::Closed => {
            Err(Error::refused(format!("the pull request {url} is closed")).hint("reopen it first"))
        }
        PullState::Merged => Err(Error::refused(format!("the pull request {url} is merged"))
            .hint("further work needs a new job: muster run")),
    }
}
