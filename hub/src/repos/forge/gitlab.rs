//! GitLab, whose pull requests are merge requests.

use super::http::{Api, escaped, unless};
use super::{
    Account, Comment, FailedStatus, Forge, NewPull, Person, Project, ProjectPath, Pull, PullState, Route,
    Thread,
};
use crate::repos::forge::http_status;
use jiff::Timestamp;
use muster_common::base::ids::{BranchName, CommitId};
use muster_common::{Error, refuse_unless};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

/// The least role that can push.
const DEVELOPER: u64 = 30;

pub(super) struct Gitlab(pub Api);

#[derive(Deserialize)]
struct User {
    id: u64,
    username: String,
}

#[derive(Deserialize)]
struct AccessToken {
    scopes: Vec<String>,
    expires_at: Option<String>,
}

#[derive(Deserialize)]
struct ProjectDetails {
    id: u64,
    default_branch: Option<String>,
    forked_from_project: Option<Value>,
    archived: Option<bool>,
    merge_requests_access_level: Option<String>,
}

#[derive(Deserialize)]
struct MergeRequest {
    iid: u64,
    web_url: String,
    state: String,
    description: Option<String>,
    source_project_id: Option<u64>,
    target_branch: BranchName,
    sha: Option<CommitId>,
    head_pipeline: Option<Pipeline>,
}

/// GitLab may take most of a minute to learn of a branch that has just been pushed.
fn is_too_early(refusal: &str) -> bool {
    let refusal = refusal.to_lowercase().replace('_', " ");
    (refusal.contains("source branch") && refusal.contains("not exist")) || refusal.contains("resource lock")
}

#[derive(Deserialize)]
struct Pipeline {
    id: u64,
    project_id: u64,
    sha: CommitId,
}

impl From<MergeRequest> for Pull {
    fn from(request: MergeRequest) -> Self {
        Self {
            number: request.iid,
            url: request.web_url,
            state: match request.state.as_str() {
                "opened" => PullState::Open,
                // It is locked while it is being merged.
                "merged" | "locked" => PullState::Merged,
                _ => PullState::Closed,
            },
            target: request.target_branch,
            head: request.sha,
            description: request.description.unwrap_or_default(),
        }
    }
}

#[derive(Deserialize)]
struct Discussion {
    notes: Vec<Note>,
}

#[derive(Deserialize)]
struct Note {
    id: u64,
    body: String,
    author: Option<User>,
    system: bool,
    #[serde(default)]
    internal: bool,
    resolvable: bool,
    resolved: Option<bool>,
    position: Option<Position>,
}

#[derive(Deserialize)]
struct Position {
    new_path: Option<String>,
    new_line: Option<u64>,
    old_line: Option<u64>,
}

impl Discussion {
    fn if_open(mut self) -> Option<Thread> {
        // An internal note is not for all who can read the job's prompt, or the summary that answers it.
        self.notes.retain(|note| !note.system && !note.internal && note.resolved != Some(true));
        let first = self.notes.first()?;
        let position = first.position.as_ref();
        Some(Thread {
            remark_id: (!first.resolvable).then(|| format!("note {}", first.id)),
            path: position.and_then(|position| position.new_path.clone()),
            line: position.and_then(|position| position.new_line.or(position.old_line)),
            comments: self.notes.into_iter().map(Comment::from).collect(),
        })
    }
}

impl From<Note> for Comment {
    fn from(note: Note) -> Self {
        Self {
            author: note.author.map(|user| Person { login: user.username, id: Some(user.id) }),
            text: note.body,
        }
    }
}

#[derive(Deserialize)]
struct Status {
    name: String,
    status: String,
    allow_failure: Option<bool>,
    description: Option<String>,
    target_url: Option<String>,
}

#[derive(Deserialize)]
struct Member {
    access_level: u64,
}

impl Gitlab {
    fn url(&self, rest: &str) -> String {
        format!("{}/api/v4/{rest}", self.0.forge)
    }

    fn merge_requests(&self, project: &Project, rest: &str) -> String {
        self.url(&format!("projects/{}/merge_requests{rest}", project.id))
    }
}

#[async_trait::async_trait]
impl Forge for Gitlab {
    async fn account(&self) -> Result<Account, Error> {
        let token =
            unless(&[400, 404], self.0.get::<AccessToken>(&self.url("personal_access_tokens/self")).await)?;
        let warning = match token {
            Some(AccessToken { scopes, expires_at }) => {
                refuse_unless!(
                    scopes.iter().any(|scope| scope == "api"),
                    "the token lacks the scope `api`; make one that has it"
                );
                expires_at.map(|day| format!("the token expires on {}", self.0.harmless(&day)))
            }
            None => Some("GitLab does not tell this token's scopes; it needs `api`".to_owned()),
        };
        let user: User = self.0.get(&self.url("user")).await?;
        Ok(Account { login: user.username, warnings: warning.into_iter().collect() })
    }

    async fn project(&self, path: &ProjectPath) -> Result<Project, Error> {
        let found: ProjectDetails =
            self.0.get(&self.url(&format!("projects/{}", escaped(&path.to_string())))).await?;
        Ok(Project {
            id: found.id,
            path: path.clone(),
            default_branch: found.default_branch.and_then(|name| name.parse().ok()),
            is_fork: found.forked_from_project.is_some(),
            is_archived: found.archived == Some(true),
            takes_pulls: found.merge_requests_access_level.as_deref() != Some("disabled"),
            // Its `permissions` can leave out what comes through an invited group.
            may_push: true,
        })
    }

    async fn pulls(&self, route: &Route, branch: &str, _: Timestamp) -> Result<Vec<Pull>, Error> {
        let query = format!("?state=all&source_branch={}&per_page=100", escaped(branch));
        let requests: Vec<MergeRequest> = self.0.list(&self.merge_requests(&route.target, &query)).await?;
        let ours = requests.into_iter().filter(|request| request.source_project_id == Some(route.source.id));
        Ok(ours.map(Into::into).collect())
    }

    async fn pull(&self, route: &Route, number: u64) -> Result<Pull, Error> {
        Ok(self
            .0
            .get::<MergeRequest>(&self.merge_requests(&route.target, &format!("/{number}")))
            .await?
            .into())
    }

    /// It is made in the project that has the branch.
    async fn open_pull(&self, route: &Route, pull: &NewPull<'_>) -> Result<Pull, Error> {
        let body = json!({
            "source_branch": pull.branch,
            "target_branch": pull.target,
            "target_project_id": route.target.id,
            "title": pull.title,
            "description": pull.description,
        });
        let mut pauses = [1, 2, 4, 8, 15, 30].map(std::time::Duration::from_secs).into_iter();
        loop {
            match self
                .0
                .send::<MergeRequest>(Method::POST, &self.merge_requests(&route.source, ""), body.clone())
                .await
            {
                Err(refusal)
                    if matches!(http_status(&refusal), Some(400 | 409 | 422))
                        && is_too_early(&refusal.to_string()) =>
                {
                    match pauses.next() {
                        Some(pause) => tokio::time::sleep(pause).await,
                        None => return Err(refusal.with_kind(muster_common::Kind::Upstream)),
                    }
                }
                opened => return Ok(opened?.into()),
            }
        }
    }

    async fn set_description(&self, route: &Route, number: u64, text: &str) -> Result<(), Error> {
        let url = self.merge_requests(&route.target, &format!("/{number}"));
        self.0.send::<Value>(Method::PUT, &url, json!({"description": text})).await.map(drop)
    }

    async fn threads(&self, route: &Route, number: u64) -> Result<Vec<Thread>, Error> {
        let url = self.merge_requests(&route.target, &format!("/{number}/discussions?per_page=100"));
        Ok(self.0.list::<Discussion>(&url).await?.into_iter().filter_map(Discussion::if_open).collect())
    }

    /// A fork's pipeline runs in the fork, unless a member starts it in the target.
    async fn failed_statuses(
        &self,
        route: &Route,
        pull: u64,
        commit: &CommitId,
    ) -> Result<Vec<FailedStatus>, Error> {
        let request: MergeRequest =
            self.0.get(&self.merge_requests(&route.target, &format!("/{pull}"))).await?;
        // A commit has the statuses of all its pipelines, and a pipeline of the merged result has another commit.
        let lists = match request.head_pipeline {
            Some(Pipeline { id, project_id, sha }) => vec![(project_id, sha, format!("&pipeline_id={id}"))],
            None => {
                let projects =
                    [&route.target].into_iter().chain(route.is_via_fork().then_some(&route.source));
                projects.map(|project| (project.id, commit.clone(), String::new())).collect()
            }
        };
        let mut failed = Vec::new();
        for (project, commit, filter) in lists {
            let url = self.url(&format!(
                "projects/{project}/repository/commits/{commit}/statuses?per_page=100{filter}"
            ));
            for status in unless(&[404], self.0.list::<Status>(&url).await)?.unwrap_or_default() {
                if status.status == "failed" && status.allow_failure != Some(true) {
                    failed.push(FailedStatus {
                        name: status.name,
                        description: status.description,
                        url: status.target_url,
                    });
                }
            }
        }
        Ok(failed)
    }

    async fn can_write(&self, route: &Route, _: u64, person: &Person) -> Result<bool, Error> {
        let Some(id) = person.id else { return Ok(false) };
        let member =
            self.0.get::<Member>(&self.url(&format!("projects/{}/members/all/{id}", route.target.id))).await;
        Ok(unless(&[404], member)?.is_some_and(|member| member.access_level >= DEVELOPER))
    }
}
