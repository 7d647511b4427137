//! Forges: what Muster asks of one, and a client for each kind.

mod accounts;
mod address;

mod gitea;
mod github;
mod gitlab;
mod http;
mod rows;
mod shapes;

pub(crate) use accounts::{Connection, Forges};
pub(crate) use address::{ForgeUrl, ProjectPath};

pub(crate) use http::{RetryAt, http_status};

use jiff::Timestamp;
use muster_common::Error;
use muster_common::base::ids::{BranchName, CommitId};

#[async_trait::async_trait]
pub(crate) trait Forge: Send + Sync {
    /// Fails if the token lacks a right that publishing needs on every repository.
    async fn account(&self) -> Result<Account, Error>;

    async fn project(&self, path: &ProjectPath) -> Result<Project, Error>;

    /// The branch's pull requests, closed ones too. None is older than `since`.
    async fn pulls(&self, route: &Route, branch: &str, since: Timestamp) -> Result<Vec<Pull>, Error>;

    async fn pull(&self, route: &Route, number: u64) -> Result<Pull, Error>;

    async fn open_pull(&self, route: &Route, pull: &NewPull<'_>) -> Result<Pull, Error>;

    async fn set_description(&self, route: &Route, number: u64, text: &str) -> Result<(), Error>;

    /// All that is neither resolved, dismissed nor a draft, by anybody.
    async fn threads(&self, route: &Route, number: u64) -> Result<Vec<Thread>, Error>;

    /// A forge takes statuses only from those who can write, and from its own CI.
    async fn failed_statuses(
        &self,
        route: &Route,
        pull: u64,
        commit: &CommitId,
    ) -> Result<Vec<FailedStatus>, Error>;

    async fn can_write(&self, route: &Route, pull: u64, person: &Person) -> Result<bool, Error>;
}

pub(crate) struct Account {
    pub login: String,
    pub warnings: Vec<String>,
}

/// A repository on a forge.
#[derive(Clone)]
pub(crate) struct Project {
    pub id: u64,
    pub path: ProjectPath,
    pub default_branch: Option<BranchName>,
    pub is_fork: bool,
    pub is_archived: bool,
    pub takes_pulls: bool,
    /// False only if the forge says that the account may not.
    pub may_push: bool,
}

/// Where pull requests go, and where their branches are: the same project, or a fork of it.
pub(crate) struct Route {
    pub target: Project,
    pub source: Project,
}

impl Route {
    pub(crate) fn is_via_fork(&self) -> bool {
        self.source.id != self.target.id
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PullState {
    Open,
    Closed,
    Merged,
}

pub(crate) struct Pull {
    pub number: u64,
    pub url: String,
    pub state: PullState,
    pub target: BranchName,
    pub head: Option<CommitId>,
    pub description: String,
}

pub(crate) struct NewPull<'a> {
    pub branch: &'a str,
    pub target: &'a BranchName,
    pub title: &'a str,
    pub description: &'a str,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Person {
    pub login: String,
    /// GitLab's, which knows its members by number.
    pub id: Option<u64>,
}

pub(crate) struct Comment {
    /// `None` if the account is gone.
    pub author: Option<Person>,
    pub text: String,
}

pub(crate) struct Thread {
    /// Set if nobody can resolve it, so that it must be known again by this.
    pub remark_id: Option<String>,
    pub path: Option<String>,
    pub line: Option<u64>,
    pub comments: Vec<Comment>,
}

impl Thread {
    /// A comment on the whole pull request, or the text of a review.
    fn remark(id: String, author: Option<Person>, text: String) -> Self {
        Self { remark_id: Some(id), path: None, line: None, comments: vec![Comment { author, text }] }
    }
}

pub(crate) struct FailedStatus {
    pub name: String,
    pub description: Option<String>,
    pub url: Option<String>,
}
