//! Forges: what Muster asks of one, and a client for each kind.

mod accounts;
mod address;
mod app;
mod ci;
mod gitea;
mod github;
mod gitlab;
mod http;
mod limits;
mod people;
mod rows;
mod shapes;
mod tracker;
mod visible;

pub(crate) use accounts::{Connection, Forges};
pub(crate) use address::{ForgeUrl, ProjectPath};

pub(crate) use ci::{Ci, CiOf, FailedStatus, RECEIPT_STATUS, ReceiptStatus, Statuses};
pub(crate) use http::{RetryAt, http_status};
pub(crate) use muster_common::job::publish::PullState;
pub(crate) use people::{MARK, Person, Writers};
pub(crate) use tracker::{Act, Issue, IssueComment, Labelling, Subject, Tracker};

pub(crate) use visible::{mentions, visible_text};

use jiff::Timestamp;
use muster_common::Error;
use muster_common::base::ids::{BranchName, CommitId};

#[async_trait::async_trait]
pub(crate) trait Forge: Tracker + Ci + Send + Sync {
    /// Fails if the token lacks a right that publishing needs on every repository.
    async fn account(&self) -> Result<Account, Error>;

    async fn project(&self, path: &ProjectPath) -> Result<Project, Error>;

    /// The branch's pull requests, closed ones too. None is older than `since`.
    async fn pulls(&self, route: &Route, branch: &str, since: Timestamp) -> Result<Vec<Pull>, Error>;

    async fn pull(&self, route: &Route, number: u64) -> Result<Pull, Error>;

    async fn open_pull(&self, route: &Route, pull: &NewPull<'_>) -> Result<Pull, Error>;

    async fn set_description(&self, route: &Route, number: u64, text: &str) -> Result<(), Error>;

    async fn close_pull(&self, route: &Route, number: u64) -> Result<(), Error>;

    /// All that is neither resolved, dismissed nor a draft, by anybody.
    async fn threads(&self, route: &Route, number: u64) -> Result<Vec<Thread>, Error>;

    async fn reply(&self, route: &Route, number: u64, to: &ReplyTo, text: &str) -> Result<(), Error>;

    async fn add_labels(&self, route: &Route, number: u64, labels: &[String]) -> Result<(), Error>;

    async fn request_reviews(&self, route: &Route, number: u64, logins: &[String]) -> Result<(), Error>;

    /// Has the forge merge that commit once the forge's own rules are met. A transient error means "not yet".
    async fn merge_when_ready(&self, route: &Route, pull: &Pull, head: &CommitId) -> Result<(), Error>;

    /// With `pull`, a forge may answer for its reviewers where it would not for anybody else.
    async fn can_write(&self, route: &Route, pull: Option<u64>, person: &Person) -> Result<bool, Error>;

    /// For a forge that does not say so wherever it names a person.
    async fn is_bot(&self, person: &Person) -> Result<bool, Error> {
        Ok(person.is_bot)
    }
}

pub(crate) struct Account {
    pub login: String,
    pub warnings: Vec<String>,
    /// False only if the forge says that the token may not.
    pub may_comment: bool,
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
    /// In the forge's own word.
    pub merge_method: Option<String>,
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

pub(crate) struct Pull {
    pub number: u64,
    pub url: String,
    pub state: PullState,
    pub target: BranchName,
    pub head: Option<CommitId>,
    pub description: String,
    pub branch: String,
    /// The id of the project that has the branch, unless that is gone.
    pub source: Option<u64>,
    pub updated_at: Timestamp,
    /// Some forges say so too while they are finding out.
    pub may_conflict: bool,
    /// GitHub's, for GraphQL.
    node_id: Option<String>,
}

pub(crate) struct NewPull<'a> {
    pub branch: &'a str,
    pub target: &'a BranchName,
    pub title: &'a str,
    pub description: &'a str,
    pub is_draft: bool,
}

impl NewPull<'_> {
    /// For the forges that know a draft by its title.
    fn title_with(&self, mark: &str) -> String {
        if self.is_draft { format!("{mark}: {}", self.title) } else { self.title.to_owned() }
    }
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
    pub reply_to: Option<ReplyTo>,
    pub is_approval: bool,
}

/// Where a reply to a thread goes. This is a stored format.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) enum ReplyTo {
    Thread(String),
    /// The number of one of the two lines is 0.
    Line {
        path: String,
        new: u64,
        old: u64,
    },
}

impl Thread {
    /// A comment on the whole pull request, or the text of a review.
    fn remark(id: String, author: Option<Person>, text: String) -> Self {
        let comments = vec![Comment { author, text }];
        Self { remark_id: Some(id), path: None, line: None, comments, reply_to: None, is_approval: false }
    }
}
