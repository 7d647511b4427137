//! The JSON that GitHub and Gitea have in common.

use super::ci::Outcome;
use super::{
    Act, FailedStatus, Issue, IssueComment, Person, Project, ProjectPath, Pull, PullState, Route, Statuses,
    Subject, Thread,
};
use jiff::Timestamp;
use muster_common::Error;
use muster_common::base::ids::BranchName;
use serde::Deserialize;

#[derive(Deserialize)]
pub(super) struct User {
    pub login: String,
    #[serde(alias = "__typename")]
    r#type: Option<String>,
}

impl From<User> for Person {
    fn from(user: User) -> Self {
        // In GraphQL an app's name lacks its `[bot]`, and may be that of a person too.
        Self { login: user.login, id: None, is_bot: user.r#type.is_some_and(|kind| kind != "User") }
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
    /// Gitea's. GitHub says only which are allowed.
    default_merge_style: Option<String>,
    allow_merge_commit: Option<bool>,
    allow_squash_merge: Option<bool>,
}

#[derive(Deserialize)]
struct Permissions {
    push: bool,
}

impl Repository {
    pub(super) fn at(self, path: &ProjectPath) -> Project {
        let allowed = match (self.allow_merge_commit, self.allow_squash_merge) {
            (Some(false), Some(false)) => "rebase",
            (Some(false), _) => "squash",
            _ => "merge",
        };
        Project {
            merge_method: self.default_merge_style.or(Some(allowed.to_owned())),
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
    updated_at: Timestamp,
    merged_at: Option<Timestamp>,
    mergeable: Option<bool>,
    node_id: Option<String>,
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
            branch: pull.head.r#ref,
            source: pull.head.repo.map(|repository| repository.id),
            updated_at: pull.updated_at,
            may_conflict: pull.mergeable == Some(false),
            node_id: pull.node_id,
        }
    }
}

/// `OWNER:BRANCH`, which names a branch in a fork.
pub(super) fn qualified(route: &Route, branch: &str) -> Result<String, Error> {
    Ok(format!("{}:{branch}", route.source.path.owner_and_name()?.0))
}

/// The body of a request for reviews. A name with a slash is a team's.
pub(super) fn reviewers(logins: &[String]) -> serde_json::Value {
    let people = Vec::from_iter(logins.iter().filter(|login| !login.contains('/')));
    let teams = Vec::from_iter(logins.iter().filter_map(|login| Some(login.split_once('/')?.1)));
    serde_json::json!({"reviewers": people, "team_reviewers": teams})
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
        let is_approval = self.state.as_deref() == Some("APPROVED");
        Thread { is_approval, ..Thread::remark(id, self.user.map(Into::into), self.body.unwrap_or_default()) }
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

impl Statuses {
    pub(super) fn of_commit(all: Vec<Status>) -> Self {
        let mut statuses = Self::default();
        for Status { state, context: name, description, target_url: url } in all {
            let outcome = match state.as_str() {
                "failure" | "error" => Outcome::Failed,
                "pending" => Outcome::Running,
                _ => Outcome::Passed,
            };
            statuses.add(outcome, FailedStatus { name, description, url, job: None });
        }
        statuses
    }
}

#[derive(Deserialize)]
pub(super) struct Label {
    pub name: String,
}

#[derive(Deserialize)]
pub(super) struct IssueShape {
    number: u64,
    html_url: String,
    state: String,
    title: String,
    body: Option<String>,
    user: Option<User>,
    labels: Option<Vec<Label>>,
    pull_request: Option<serde::de::IgnoredAny>,
    created_at: Timestamp,
    updated_at: Timestamp,
}

impl From<IssueShape> for Issue {
    fn from(issue: IssueShape) -> Self {
        Self {
            subject: Subject { number: issue.number, is_pull: issue.pull_request.is_some() },
            url: issue.html_url,
            is_open: issue.state == "open",
            title: issue.title,
            text: issue.body.unwrap_or_default(),
            labels: issue.labels.into_iter().flatten().map(|label| label.name).collect(),
            opened: Act { by: issue.user.map(Into::into), at: issue.created_at },
            updated_at: issue.updated_at,
        }
    }
}

/// A comment, or an entry in an issue's history.
#[derive(Deserialize)]
pub(super) struct Entry {
    pub id: u64,
    #[serde(alias = "actor")]
    user: Option<User>,
    created_at: Timestamp,
    pub body: Option<String>,
    #[serde(alias = "event")]
    pub r#type: Option<String>,
    pub label: Option<Label>,
}

impl Entry {
    pub(super) fn take_act(&mut self) -> Act {
        Act { by: self.user.take().map(Into::into), at: self.created_at }
    }

    pub(super) fn into_labelling(mut self) -> Option<super::Labelling> {
        Some(super::Labelling { id: self.id, act: self.take_act(), label: self.label?.name })
    }
}

impl From<Entry> for IssueComment {
    fn from(mut entry: Entry) -> Self {
        Self { id: entry.id, written: entry.take_act(), text: entry.body.unwrap_or_default() }
    }
}
