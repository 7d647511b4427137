//! GitHub, and GitHub Enterprise.

mod ci;
mod tracker;

use super::http::{Answer, Api, escaped, header, http_status, unless};
use super::shapes::{self, Permission, PullRequest, Remark, Repository, User};
use super::{
    Account, Comment, Forge, ForgeUrl, NewPull, Person, Project, ProjectPath, Pull, ReplyTo, Route, Thread,
};
use jiff::Timestamp;
use muster_common::base::ids::CommitId;
use muster_common::{Error, refuse_unless};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

/// Only GraphQL tells whether a thread is resolved.
const THREADS: &str = "query($owner: String!, $name: String!, $number: Int!, $after: String) {
  repository(owner: $owner, name: $name) { pullRequest(number: $number) { reviewThreads(first: 50, after: $after) {
    pageInfo { hasNextPage endCursor }
    nodes { id isResolved path line originalLine comments(first: 100) { nodes { state body author { __typename login } } } }
  } } }
}";
/// An account that cannot push may not ask who can, but a review tells of its author.
const REVIEWERS: &str = "query($owner: String!, $name: String!, $number: Int!) {
  repository(owner: $owner, name: $name) { pullRequest(number: $number) { reviews(last: 100) {
    nodes { authorCanPushToRepository author { __typename login } }
  } } }
}";
const REPLY: &str = "mutation($thread: ID!, $body: String!) {
  addPullRequestReviewThreadReply(input: {pullRequestReviewThreadId: $thread, body: $body}) { comment { id } }
}";
const AUTO_MERGE: &str = "mutation($pull: ID!, $head: GitObjectID!, $method: PullRequestMergeMethod!) {
  enablePullRequestAutoMerge(input: {pullRequestId: $pull, expectedHeadOid: $head, mergeMethod: $method}) { clientMutationId }
}";
const MERGE_STATE: &str = "query($owner: String!, $name: String!, $number: Int!) {
  repository(owner: $owner, name: $name) { pullRequest(number: $number) { mergeStateStatus isMergeQueueEnabled } }
}";
const MAX_PAGES_OF_THREADS: usize = 40;

pub(super) struct Github {
    api: Api,
    rest: String,
    graphql: String,
    is_app: bool,
}

/// Where the REST API and GraphQL are: on a host of their own in GitHub's clouds, and else under `/api`.
pub(super) fn endpoints(forge: &ForgeUrl) -> (String, String) {
    match forge.without_scheme() {
        host if host == "github.com" || (host.ends_with(".ghe.com") && !host.contains('/')) => {
            (format!("https://api.{host}"), format!("https://api.{host}/graphql"))
        }
        _ => (format!("{forge}/api/v3"), format!("{forge}/api/graphql")),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ThreadPage {
    page_info: PageInfo,
    nodes: Vec<ReviewThread>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageInfo {
    has_next_page: bool,
    end_cursor: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ReviewThread {
    id: String,
    is_resolved: bool,
    path: String,
    line: Option<u64>,
    original_line: Option<u64>,
    comments: ReviewComments,
}

#[derive(Deserialize)]
struct ReviewComments {
    nodes: Vec<ReviewComment>,
}

#[derive(Deserialize)]
struct ReviewComment {
    state: String,
    body: String,
    author: Option<User>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct MergeState {
    merge_state_status: String,
    is_merge_queue_enabled: bool,
}

impl From<ReviewThread> for Thread {
    fn from(thread: ReviewThread) -> Self {
        let submitted = thread.comments.nodes.into_iter().filter(|comment| comment.state != "PENDING");
        Self {
            remark_id: None,
            path: Some(thread.path),
            // The first stays the same when the branch moves.
            line: thread.original_line.or(thread.line),
            comments: submitted
                .map(|one| Comment { author: one.author.map(Into::into), text: one.body })
                .collect(),
            reply_to: Some(ReplyTo::Thread(thread.id)),
            is_approval: false,
        }
    }
}

impl Github {
    pub(super) fn new(api: Api, is_app: bool) -> Self {
        let (rest, graphql) = endpoints(&api.forge);
        Self { api, rest, graphql, is_app }
    }

    fn url(&self, project: &ProjectPath, rest: &str) -> Result<String, Error> {
        let (owner, name) = project.owner_and_name()?;
        Ok(format!("{}/repos/{owner}/{name}{rest}", self.rest))
    }

    async fn write<T: serde::de::DeserializeOwned>(
        &self,
        method: Method,
        url: &str,
        body: Value,
    ) -> Result<T, Error> {
        self.api.limits.turn_to_write().await;
        self.api.send(method, url, body).await
    }

    /// What lies at `pointer` in the answer's data. `fails_to` completes "the forge does not".
    async fn graphql<T: serde::de::DeserializeOwned>(
        &self,
        query: &str,
        variables: Value,
        pointer: &str,
        fails_to: &str,
    ) -> Result<T, Error> {
        if query.starts_with("mutation") {
            self.api.limits.turn_to_write().await;
        }
        let body = json!({"query": query, "variables": variables});
        let Answer::<Value> { content, headers } =
            self.api.call(Method::POST, &self.graphql, Some(body)).await?;
        let error = &content["errors"][0];
        if error["type"] == "RATE_LIMITED" || error["type"] == "RATE_LIMIT" {
            self.api.limits.note_reached(&headers);
            return Err(self.api.rate_limited());
        }
        let found = match error["message"].as_str() {
            Some(message) => Err(message.to_owned()),
            None => T::deserialize(content["data"].pointer(pointer).unwrap_or(&Value::Null))
                .map_err(|error| error.to_string()),
        };
        found.map_err(|why| {
            Error::refused(format!("{} does not {fails_to}: {}", self.api.forge, self.api.harmless(&why)))
        })
    }

    /// What lies at `pointer` in the pull request that the query asks for.
    async fn query<T: serde::de::DeserializeOwned>(
        &self,
        query: &str,
        pointer: &str,
        route: &Route,
        number: u64,
        after: Option<String>,
    ) -> Result<T, Error> {
        let (owner, name) = route.target.path.owner_and_name()?;
        let variables = json!({"owner": owner, "name": name, "number": number, "after": after});
        self.graphql(query, variables, &format!("/repository/pullRequest{pointer}"), "give the pull request")
            .await
    }
}

#[async_trait::async_trait]
impl Forge for Github {
    async fn account(&self) -> Result<Account, Error> {
        if self.is_app {
            return Ok(Account { login: String::new(), warnings: Vec::new(), may_comment: true });
        }
        let Answer::<User> { content, headers } =
            self.api.call(Method::GET, &format!("{}/user", self.rest), None).await?;
        let mut warnings = Vec::new();
        if let Some(scopes) = header(&headers, "x-oauth-scopes") {
            let has = |wanted: &str| scopes.split(',').any(|scope| scope.trim() == wanted);
            refuse_unless!(
                has("repo") || has("public_repo"),
                "the token lacks the scope `repo`; make one that has it"
            );
            if !has("repo") {
                warnings.push(
                    "without the scope `repo`, the token works for public repositories only".to_owned(),
                );
            }
            if !has("workflow") {
                warnings.push(
                    "without the scope `workflow`, GitHub refuses a changed workflow, approved or not"
                        .to_owned(),
                );
            }
        } else {
            warnings.push(
                "GitHub does not tell a fine-grained token's rights. It needs to write contents, pull requests, issues and \
                 commit statuses, and to read Actions; the right to push is checked for each repository"
                    .to_owned(),
            );
        }
        let expiry = header(&headers, "github-authentication-token-expiration");
        warnings.extend(expiry.map(|when| format!("the token expires on {}", self.api.harmless(when))));
        Ok(Account { login: content.login, warnings, may_comment: true })
    }

    async fn project(&self, path: &ProjectPath) -> Result<Project, Error> {
        let project = self.api.get::<Repository>(&self.url(path, "")?).await?.at(path);
        // The permissions in the answer are those of a person, which an App is not.
        Ok(Project { may_push: project.may_push || self.is_app, ..project })
    }

    async fn pulls(&self, route: &Route, branch: &str, _: Timestamp) -> Result<Vec<Pull>, Error> {
        let head = escaped(&shapes::qualified(route, branch)?);
        let url = self.url(&route.target.path, &format!("/pulls?state=all&head={head}&per_page=100"))?;
        let pulls = self.api.list::<PullRequest>(&url).await?;
        Ok(pulls.into_iter().filter(|pull| pull.is_from(route, branch)).map(Into::into).collect())
    }

    async fn pull(&self, route: &Route, number: u64) -> Result<Pull, Error> {
        Ok(self
            .api
            .get::<PullRequest>(&self.url(&route.target.path, &format!("/pulls/{number}"))?)
            .await?
            .into())
    }

    async fn open_pull(&self, route: &Route, pull: &NewPull<'_>) -> Result<Pull, Error> {
        let head = shapes::qualified(route, pull.branch)?;
        let mut body = json!({"head": head, "base": pull.target, "title": pull.title, "body": pull.description, "draft": pull.is_draft});
        // GitHub refuses the default of this for a fork that an organisation owns.
        body["maintainer_can_modify"] = json!(false);
        // The owner alone does not tell a repository from a fork in the same organisation.
        if route.is_via_fork()
            && route.source.path.owner_and_name()?.0 == route.target.path.owner_and_name()?.0
        {
            body["head_repo"] = json!(route.source.path);
        }
        let url = self.url(&route.target.path, "/pulls")?;
        Ok(self.write::<PullRequest>(Method::POST, &url, body).await?.into())
    }

    async fn set_description(&self, route: &Route, number: u64, text: &str) -> Result<(), Error> {
        let url = self.url(&route.target.path, &format!("/pulls/{number}"))?;
        self.write::<Value>(Method::PATCH, &url, json!({"body": text})).await.map(drop)
    }

    async fn close_pull(&self, route: &Route, number: u64) -> Result<(), Error> {
        let url = self.url(&route.target.path, &format!("/pulls/{number}"))?;
        self.write::<Value>(Method::PATCH, &url, json!({"state": "closed"})).await.map(drop)
    }

    async fn threads(&self, route: &Route, number: u64) -> Result<Vec<Thread>, Error> {
        let mut threads = Vec::new();
        for list in [format!("/pulls/{number}/reviews"), format!("/issues/{number}/comments")] {
            let remarks =
                self.api.list::<Remark>(&self.url(&route.target.path, &(list + "?per_page=100"))?).await?;
            threads.extend(remarks.into_iter().filter(Remark::counts).map(Remark::into_thread));
        }
        let mut after = None;
        for _ in 0..MAX_PAGES_OF_THREADS {
            let ThreadPage { page_info, nodes } =
                self.query(THREADS, "/reviewThreads", route, number, after).await?;
            threads.extend(nodes.into_iter().filter(|thread| !thread.is_resolved).map(Thread::from));
            if !page_info.has_next_page {
                return Ok(threads);
            }
            after = page_info.end_cursor;
        }
        Err(self.api.too_many_pages())
    }

    async fn reply(&self, _: &Route, _: u64, to: &ReplyTo, text: &str) -> Result<(), Error> {
        let ReplyTo::Thread(id) = to else { return Err(Error::refused("the thread is another forge's")) };
        self.graphql::<Value>(REPLY, json!({"thread": id, "body": text}), "", "take the reply")
            .await
            .map(drop)
    }

    async fn add_labels(&self, route: &Route, number: u64, labels: &[String]) -> Result<(), Error> {
        let url = self.url(&route.target.path, &format!("/issues/{number}/labels"))?;
        self.write::<Value>(Method::POST, &url, json!({"labels": labels})).await.map(drop)
    }

    async fn request_reviews(&self, route: &Route, number: u64, logins: &[String]) -> Result<(), Error> {
        let url = self.url(&route.target.path, &format!("/pulls/{number}/requested_reviewers"))?;
        self.write::<Value>(Method::POST, &url, shapes::reviewers(logins)).await.map(drop)
    }

    /// GitHub refuses to wait for a pull request that is ready. It would let an admin's token merge one that is not,
    /// or pass a merge queue, which auto-merge joins instead.
    async fn merge_when_ready(&self, route: &Route, pull: &Pull, head: &CommitId) -> Result<(), Error> {
        let method = route.target.merge_method.as_deref().unwrap_or("merge");
        let state: MergeState = self.query(MERGE_STATE, "", route, pull.number, None).await?;
        match state.merge_state_status.as_str() {
            "CLEAN" | "HAS_HOOKS" if !state.is_merge_queue_enabled => {
                let url = self.url(&route.target.path, &format!("/pulls/{}/merge", pull.number))?;
                self.write::<Value>(Method::PUT, &url, json!({"sha": head, "merge_method": method}))
                    .await
                    .map(drop)
            }
            "UNKNOWN" | "UNSTABLE" | "DIRTY" | "DRAFT" => {
                Err(Error::upstream("the pull request is not ready"))
            }
            _ => {
                let variables = json!({"pull": pull.node_id, "head": head, "method": method.to_uppercase()});
                self.graphql::<Value>(AUTO_MERGE, variables, "", "turn auto-merge on").await.map(drop)
            }
        }
    }

    async fn can_write(&self, route: &Route, pull: Option<u64>, person: &Person) -> Result<bool, Error> {
        let url =
            self.url(&route.target.path, &format!("/collaborators/{}/permission", escaped(&person.login)))?;
        match self.api.get::<Permission>(&url).await {
            Err(fault) if let (Some(403), Some(pull)) = (http_status(&fault), pull) => {
                let reviews: Value = self.query(REVIEWERS, "/reviews", route, pull, None).await?;
                let is_theirs = |review: &&Value| {
                    review["author"]["__typename"] == "User"
                        && review["author"]["login"] == person.login.as_str()
                };
                Ok(reviews["nodes"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter(is_theirs)
                    .any(|review| review["authorCanPushToRepository"] == true))
            }
            answer => Ok(unless(&[404], answer)?.is_some_and(|found| found.is_write())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_is_where_each_edition_has_it() {
        let of = |url: &str| endpoints(&url.parse().unwrap());
        assert_eq!(
            of("github.com"),
            ("https://api.github.com".into(), "https://api.github.com/graphql".into())
        );
        assert_eq!(of("team.ghe.com").0, "https://api.team.ghe.com");
        assert_eq!(of("example.com/a.ghe.com").1, "https://example.com/a.ghe.com/api/graphql");
    }
}
