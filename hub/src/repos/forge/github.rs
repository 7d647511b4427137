//! GitHub, and GitHub Enterprise.

use super::http::{Answer, Api, escaped, header, unless};
use super::shapes::{self, CombinedStatus, Permission, PullRequest, Remark, Repository, Status, User};
use super::{
    Account, Comment, FailedStatus, Forge, ForgeUrl, NewPull, Person, Project, ProjectPath, Pull, Route,
    Thread,
};
use crate::repos::forge::http_status;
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
    nodes { isResolved path line originalLine comments(first: 100) { nodes { state body author { __typename login } } } }
  } } }
}";
/// An account that cannot push may not ask who can, but a review tells of its author.
const REVIEWERS: &str = "query($owner: String!, $name: String!, $number: Int!) {
  repository(owner: $owner, name: $name) { pullRequest(number: $number) { reviews(last: 100) {
    nodes { authorCanPushToRepository author { __typename login } }
  } } }
}";
const MAX_PAGES_OF_THREADS: usize = 40;

pub(super) struct Github {
    api: Api,
    rest: String,
    graphql: String,
}

/// Where the REST API and GraphQL are: on a host of their own in GitHub's clouds, and else under `/api`.
fn endpoints(forge: &ForgeUrl) -> (String, String) {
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
    author: Option<Actor>,
}

#[derive(Deserialize)]
struct Actor {
    #[serde(rename = "__typename")]
    kind: String,
    login: String,
}

impl From<ReviewThread> for Thread {
    fn from(thread: ReviewThread) -> Self {
        let submitted = thread.comments.nodes.into_iter().filter(|comment| comment.state != "PENDING");
        let comments = submitted.map(|ReviewComment { body, author, .. }| {
            // Here an app's name lacks its `[bot]`, and may be that of a person too.
            let person = author.filter(|actor| actor.kind == "User");
            Comment { author: person.map(|actor| Person { login: actor.login, id: None }), text: body }
        });
        let line = thread.line.or(thread.original_line);
        Self { remark_id: None, path: Some(thread.path), line, comments: comments.collect() }
    }
}

#[derive(Deserialize)]
struct CheckRuns {
    check_runs: Vec<CheckRun>,
}

#[derive(Deserialize)]
struct CheckRun {
    name: String,
    conclusion: Option<String>,
    html_url: Option<String>,
    #[serde(default)]
    output: CheckOutput,
}

#[derive(Deserialize)]
struct WorkflowRuns {
    workflow_runs: Vec<CheckRun>,
}

#[derive(Default, Deserialize)]
struct CheckOutput {
    title: Option<String>,
    summary: Option<String>,
}

impl Github {
    pub(super) fn new(api: Api) -> Self {
        let (rest, graphql) = endpoints(&api.forge);
        Self { api, rest, graphql }
    }

    fn url(&self, project: &ProjectPath, rest: &str) -> Result<String, Error> {
        let (owner, name) = project.owner_and_name()?;
        Ok(format!("{}/repos/{owner}/{name}{rest}", self.rest))
    }

    /// The one field of a pull request that the query asks for.
    async fn query<T: serde::de::DeserializeOwned>(
        &self,
        query: &str,
        field: &str,
        route: &Route,
        number: u64,
        after: Option<String>,
    ) -> Result<T, Error> {
        let (owner, name) = route.target.path.owner_and_name()?;
        let query = json!({"query": query, "variables": {"owner": owner, "name": name, "number": number, "after": after}});
        let Answer::<Value> { content, headers } =
            self.api.call(Method::POST, &self.graphql, Some(query)).await?;
        let error = &content["errors"][0];
        if error["type"] == "RATE_LIMITED" || error["type"] == "RATE_LIMIT" {
            self.api.note_limit(&headers);
            return Err(self.api.rate_limited());
        }
        let page = match error["message"].as_str() {
            Some(message) => Err(message.to_owned()),
            None => T::deserialize(&content["data"]["repository"]["pullRequest"][field])
                .map_err(|error| error.to_string()),
        };
        page.map_err(|why| {
            Error::refused(format!(
                "{} does not give the reviews: {}",
                self.api.forge,
                self.api.harmless(&why)
            ))
        })
    }
}

impl Github {
    /// A fine-grained token cannot read check runs, but it can read those of Actions. The newest of each workflow counts.
    async fn workflow_runs(&self, route: &Route, commit: &CommitId) -> Result<Vec<CheckRun>, Error> {
        let url = self.url(&route.target.path, &format!("/actions/runs?head_sha={commit}&per_page=100"))?;
        let runs =
            unless(&[403], self.api.pages(&url, |page: WorkflowRuns| page.workflow_runs, |_| false).await)?;
        let mut runs = runs.ok_or_else(|| {
            Error::refused("the hub's token cannot read the results of CI")
                .hint("give it the right to read Actions")
        })?;
        let mut seen = std::collections::HashSet::new();
        runs.retain(|run| seen.insert(run.name.clone()));
        Ok(runs)
    }
}

#[async_trait::async_trait]
impl Forge for Github {
    async fn account(&self) -> Result<Account, Error> {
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
                "GitHub does not tell a fine-grained token's rights. It needs to write contents and pull requests, and \
                 to read commit statuses and Actions; the right to push is checked for each repository"
                    .to_owned(),
            );
        }
        let expiry = header(&headers, "github-authentication-token-expiration");
        warnings.extend(expiry.map(|when| format!("the token expires on {}", self.api.harmless(when))));
        Ok(Account { login: content.login, warnings })
    }

    async fn project(&self, path: &ProjectPath) -> Result<Project, Error> {
        Ok(self.api.get::<Repository>(&self.url(path, "")?).await?.at(path))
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
        let mut body =
            json!({"head": head, "base": pull.target, "title": pull.title, "body": pull.description});
        // GitHub refuses the default of this for a fork that an organisation owns.
        body["maintainer_can_modify"] = json!(false);
        // The owner alone does not tell a repository from a fork in the same organisation.
        if route.is_via_fork()
            && route.source.path.owner_and_name()?.0 == route.target.path.owner_and_name()?.0
        {
            body["head_repo"] = json!(route.source.path);
        }
        let url = self.url(&route.target.path, "/pulls")?;
        Ok(self.api.send::<PullRequest>(Method::POST, &url, body).await?.into())
    }

    async fn set_description(&self, route: &Route, number: u64, text: &str) -> Result<(), Error> {
        let url = self.url(&route.target.path, &format!("/pulls/{number}"))?;
        self.api.send::<Value>(Method::PATCH, &url, json!({"body": text})).await.map(drop)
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
                self.query(THREADS, "reviewThreads", route, number, after).await?;
            threads.extend(nodes.into_iter().filter(|thread| !thread.is_resolved).map(Thread::from));
            if !page_info.has_next_page {
                return Ok(threads);
            }
            after = page_info.end_cursor;
        }
        Err(self.api.too_many_pages())
    }

    async fn failed_statuses(
        &self,
        route: &Route,
        _: u64,
        commit: &CommitId,
    ) -> Result<Vec<FailedStatus>, Error> {
        let url = |list| self.url(&route.target.path, &format!("/commits/{commit}/{list}?per_page=100"));
        let statuses = self.api.pages(&url("status")?, CombinedStatus::statuses, |_| false).await?;
        let mut failed: Vec<_> = statuses.into_iter().filter_map(Status::if_failed).collect();
        let runs = self.api.pages(&url("check-runs")?, |page: CheckRuns| page.check_runs, |_| false).await;
        let runs = match unless(&[403], runs)? {
            Some(runs) => runs,
            None => self.workflow_runs(route, commit).await?,
        };
        for CheckRun { name, conclusion, html_url: url, output } in runs {
            if matches!(conclusion.as_deref(), Some("failure" | "timed_out" | "startup_failure")) {
                let said: Vec<_> = output.title.into_iter().chain(output.summary).collect();
                failed.push(FailedStatus { name, description: Some(said.join("\n")), url });
            }
        }
        Ok(failed)
    }

    async fn can_write(&self, route: &Route, pull: u64, person: &Person) -> Result<bool, Error> {
        let url =
            self.url(&route.target.path, &format!("/collaborators/{}/permission", escaped(&person.login)))?;
        match self.api.get::<Permission>(&url).await {
            Err(fault) if http_status(&fault) == Some(403) => {
                let reviews: Value = self.query(REVIEWERS, "reviews", route, pull, None).await?;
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
