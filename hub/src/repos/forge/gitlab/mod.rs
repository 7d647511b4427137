//! GitLab, whose pull requests are merge requests.

mod ci;
mod tracker;

use super::http::{Api, escaped, http_status, unless};
use super::{
    Account, Comment, Forge, NewPull, Person, Project, ProjectPath, Pull, PullState, ReplyTo, Route, Thread,
};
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
    /// Only the answer about one user has it.
    #[serde(default)]
    bot: bool,
}

impl From<User> for Person {
    fn from(user: User) -> Self {
        Self { login: user.username, id: Some(user.id), is_bot: user.bot }
    }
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
    source_branch: String,
    target_branch: BranchName,
    updated_at: Timestamp,
    #[serde(default)]
    has_conflicts: bool,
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
    #[serde(default)]
    r#ref: String,
    source: Option<String>,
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
            branch: request.source_branch,
            source: request.source_project_id,
            updated_at: request.updated_at,
            may_conflict: request.has_conflicts,
            node_id: None,
        }
    }
}

#[derive(Deserialize)]
struct Discussion {
    id: String,
    notes: Vec<Note>,
}

#[derive(Deserialize)]
struct Note {
    id: u64,
    body: String,
    author: Option<User>,
    created_at: Timestamp,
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
            // A reply would turn a plain comment into a thread that somebody must resolve.
            reply_to: first.resolvable.then_some(ReplyTo::Thread(self.id)),
            is_approval: false,
            comments: self.notes.into_iter().map(Comment::from).collect(),
        })
    }
}

impl From<Note> for Comment {
    fn from(note: Note) -> Self {
        Self { author: note.author.map(Into::into), text: note.body }
    }
}

#[derive(Deserialize)]
struct Member {
    access_level: u64,
}

impl Gitlab {
    fn url(&self, rest: &str) -> String {
        format!("{}/api/v4/{rest}", self.0.forge)
    }

    async fn change(&self, route: &Route, number: u64, fields: Value) -> Result<(), Error> {
        self.0
            .send::<Value>(Method::PUT, &self.merge_requests(&route.target, &format!("/{number}")), fields)
            .await
            .map(drop)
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
        Ok(Account { login: user.username, warnings: warning.into_iter().collect(), may_comment: true })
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
            merge_method: None,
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
            "title": pull.title_with("Draft"),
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
        self.change(route, number, json!({"description": text})).await
    }

    async fn close_pull(&self, route: &Route, number: u64) -> Result<(), Error> {
        self.change(route, number, json!({"state_event": "close"})).await
    }

    async fn threads(&self, route: &Route, number: u64) -> Result<Vec<Thread>, Error> {
        let url = self.merge_requests(&route.target, &format!("/{number}/discussions?per_page=100"));
        Ok(self.0.list::<Discussion>(&url).await?.into_iter().filter_map(Discussion::if_open).collect())
    }

    async fn reply(&self, route: &Route, number: u64, to: &ReplyTo, text: &str) -> Result<(), Error> {
        let ReplyTo::Thread(id) = to else { return Err(Error::refused("the thread is another forge's")) };
        let url = self.merge_requests(&route.target, &format!("/{number}/discussions/{}/notes", escaped(id)));
        self.0.send::<Value>(Method::POST, &url, json!({"body": text})).await.map(drop)
    }

    async fn add_labels(&self, route: &Route, number: u64, labels: &[String]) -> Result<(), Error> {
        self.change(route, number, json!({"add_labels": labels.join(",")})).await
    }

    async fn request_reviews(&self, route: &Route, number: u64, logins: &[String]) -> Result<(), Error> {
        let mut ids = Vec::new();
        for login in logins {
            let found: Vec<User> =
                self.0.get(&self.url(&format!("users?username={}", escaped(login)))).await?;
            ids.push(
                found
                    .first()
                    .ok_or_else(|| Error::refused(format!("{} has no user `{login}`", self.0.forge)))?
                    .id,
            );
        }
        self.change(route, number, json!({"reviewer_ids": ids})).await
    }

    /// The second key is for releases before 17.11. GitLab merges at once only what its rules allow.
    async fn merge_when_ready(&self, route: &Route, pull: &Pull, head: &CommitId) -> Result<(), Error> {
        if self.awaits_own_pipeline(route, pull.number, head).await? {
            return Err(Error::upstream("the project's own pipeline has not started"));
        }
        let url = self.merge_requests(&route.target, &format!("/{}/merge", pull.number));
        let body = json!({"sha": head, "auto_merge": true, "merge_when_pipeline_succeeds": true});
        self.0.send::<Value>(Method::PUT, &url, body).await.map(drop).map_err(|fault| {
            match http_status(&fault) {
                Some(401) => Error::refused("the token's account may not merge into the target"),
                Some(405 | 409 | 422) => fault.with_kind(muster_common::Kind::Upstream),
                _ => fault,
            }
        })
    }

    async fn is_bot(&self, person: &Person) -> Result<bool, Error> {
        Ok(self.0.get::<User>(&self.url(&format!("users/{}", person.id.unwrap_or_default()))).await?.bot)
    }

    async fn can_write(&self, route: &Route, _: Option<u64>, person: &Person) -> Result<bool, Error> {
        let Some(id) = person.id else { return Ok(false) };
        let member =
            self.0.get::<Member>(&self.url(&format!("projects/{}/members/all/{id}", route.target.id))).await;
        Ok(unless(&[404], member)?.is_some_and(|member| member.access_level >= DEVELOPER))
    }
}
