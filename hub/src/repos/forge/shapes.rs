//! The JSON that GitHub and Gitea have in common.

use super::{Person, Project, ProjectPath, Pull, PullState, Route, Thread};
use jiff::Timestamp;
use muster_common::Error;
use muster_common::base::ids::BranchName;
use serde::Deserialize;

#[derive(Deserialize)]
pub(super) struct User {
    pub login: String,
}

impl From<User> for Person {
    fn from(user: User) -> Self {
        Self { login: user.login, id: None }
    }
}

#[derive(Deserialize)]
pub(super) struct Repository {
    id: u64,
    default_branch: Option<String>,
    fork: bool,
    archived: bool,
    has_pull_requests: Option<bool>,
    permissions: Option<Permissions>,
}

#[derive(Deserialize)]
struct Permissions {
    push: bool,
}

impl Repository {
    pub(super) fn at(self, path: &ProjectPath) -> Project {
        Project {
            id: self.id,
            path: path.clone(),
            default_branch: self.default_branch.and_then(|name| name.parse().ok()),
            is_fork: self.fork,
            is_archived: self.archived,
            takes_pulls: self.has_pull_requests != Some(false),
            may_push: self.permissions.is_none_or(|may| may.push),
        }
    }
}

#[derive(Deserialize)]
pub(super) struct PullRequest {
    number: u64,
    html_url: String,
    state: String,
    body: Option<String>,
    pub created_at: Timestamp,
    merged_at: Option<Timestamp>,
    base: Base,
    head: Head,
}

#[derive(Deserialize)]
struct Base {
    r#ref: BranchName,
}

#[derive(Deserialize)]
struct Head {
    r#ref: String,
    /// Gitea keeps the name here once the branch is deleted.
    label: Option<String>,
    sha: String,
    repo: Option<Id>,
}

#[derive(Deserialize)]
struct Id {
    id: u64,
}

impl PullRequest {
    /// Anybody can open one from a branch of the same name in a fork of their own.
    pub(super) fn is_from(&self, route: &Route, branch: &str) -> bool {
        let Head { r#ref, label, repo, .. } = &self.head;
        (r#ref == branch || label.as_deref() == Some(branch))
            && repo.as_ref().is_some_and(|repository| repository.id == route.source.id)
    }
}

impl From<PullRequest> for Pull {
    fn from(pull: PullRequest) -> Self {
        Self {
            number: pull.number,
            url: pull.html_url,
            state: match (pull.state.as_str(), pull.merged_at) {
                ("open", _) => PullState::Open,
                (_, Some(_)) => PullState::Merged,
                (_, None) => PullState::Closed,
            },
            target: pull.base.r#ref,
            head: pull.head.sha.parse().ok(),
            description: pull.body.unwrap_or_default(),
        }
    }
}

/// `OWNER:BRANCH`, which names a branch in a fork.
pub(super) fn qualified(route: &Route, branch: &str) -> Result<String, Error> {
    Ok(format!("{}:{branch}", route.source.path.owner_and_name()?.0))
}

/// A comment on a whole pull request, or a review.
#[derive(Deserialize)]
pub(super) struct Remark {
    pub id: u64,
    pub user: Option<User>,
    body: Option<String>,
    state: Option<String>,
    #[serde(default)]
    dismissed: bool,
    #[serde(default)]
    pub comments_count: u64,
}

impl Remark {
    pub(super) fn counts(&self) -> bool {
        !self.dismissed && !matches!(self.state.as_deref(), Some("PENDING" | "DISMISSED" | "REQUEST_REVIEW"))
    }

    pub(super) fn into_thread(self) -> Thread {
        let id = format!("{} {}", if self.state.is_some() { "review" } else { "comment" }, self.id);
        Thread::remark(id, self.user.map(Into::into), self.body.unwrap_or_default())
    }
}

#[derive(Deserialize)]
pub(super) struct Permission {
    permission: String,
}

impl Permission {
    pub(super) fn is_write(&self) -> bool {
        is_write(&self.permission)
    }
}

pub(super) fn is_write(level: &str) -> bool {
    ["write", "maintain", "admin", "owner"].contains(&level)
}

/// The latest status of each name.
#[derive(Deserialize)]
pub(super) struct CombinedStatus {
    statuses: Option<Vec<Status>>,
}

impl CombinedStatus {
    pub(super) fn statuses(self) -> Vec<Status> {
        self.statuses.unwrap_or_default()
    }
}

#[derive(Deserialize)]
pub(super) struct Status {
    #[serde(alias = "status")]
    state: String,
    context: String,
    description: Option<String>,
    target_url: Option<String>,
}

impl Status {
    pub(super) fn if_failed(self) -> Option<super::FailedStatus> {
        let Self { state, context: name, description, target_url: url } = self;
        ["failure", "error"].contains(&state.as_str()).then_some(super::FailedStatus {
            name,
            description,
            url,
        })
    }
}
