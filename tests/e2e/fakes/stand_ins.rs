//! Stand-ins for GitHub Enterprise and GitLab, written from the documentation of their APIs. Git's side of them is
//! the real `git http-backend`. Every list comes two items to a page.

use crate::fakes::forge::{Front, response};
use crate::fakes::http::Request;
use crate::lab::components::output_of;
use crate::lab::{Lab, text};
use base64::Engine;
use serde_json::{Value, json};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};

pub(crate) const TOKEN: &str = "stand-in-token-0123456789";
/// Its account is the same, and it can only read.
pub(crate) const WEAK_TOKEN: &str = "stand-in-weak-0123456789";
/// On GitHub it may read neither check runs, as a fine-grained token, nor permissions, as an account that has only a fork.
pub(crate) const FINE_TOKEN: &str = "stand-in-fine-0123456789";
const PAGE: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Flavour {
    Github,
    Gitlab,
}

impl Flavour {
    pub(crate) fn name(self) -> &'static str {
        if self == Self::Github { "github" } else { "gitlab" }
    }

    /// The repository and its fork. Their ids are 1 and 2.
    pub(crate) fn projects(self) -> [&'static str; 2] {
        [if self == Self::Github { "team/app" } else { "team/tools/app" }, "bot/app"]
    }
}

#[derive(Clone, Default)]
pub(crate) struct Pull {
    /// The id of the project that has the branch.
    pub source: u64,
    pub branch: String,
    pub target: String,
    pub title: String,
    pub description: String,
    pub is_merged: bool,
}

/// The lists are in the API's own form, and are the same for every pull request and commit.
#[derive(Default)]
pub(crate) struct State {
    pub pulls: Vec<Pull>,
    pub threads: Vec<Value>,
    pub reviews: Vec<Value>,
    pub comments: Vec<Value>,
    pub statuses: Vec<Value>,
    pub check_runs: Vec<Value>,
    pub is_token_revoked: bool,
    /// GitLab: the statuses of a pipeline that has been run again since.
    pub old_statuses: Vec<Value>,
    /// GitLab: the branches of which it has heard. It takes a moment after a push.
    known_branches: Vec<String>,
}

struct Site {
    flavour: Flavour,
    folder: PathBuf,
    state: Mutex<State>,
}

pub(crate) struct StandIn {
    pub front: Front,
    site: Arc<Site>,
}

impl StandIn {
    pub(crate) fn start(lab: &Lab, flavour: Flavour) -> Self {
        let site = Arc::new(Site { flavour, folder: lab.path("forge"), state: Mutex::default() });
        for project in flavour.projects() {
            let folder = site.folder.join(format!("{project}.git"));
            output_of("git", &["init", "--bare", "-b", "trunk", folder.to_str().unwrap()]).unwrap();
        }
        let served = site.clone();
        Self { front: Front::new(Arc::new(move |request| served.answer(request))), site }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.site.state.lock().unwrap()
    }

    pub(crate) fn tip(&self, project: u64, branch: &str) -> Option<String> {
        self.site.tip(project, branch)
    }
}

fn query(request: &Request, name: &str) -> Option<String> {
    let pairs = request.target.split_once('?')?.1.split('&').filter_map(|pair| pair.split_once('='));
    pairs.into_iter().find(|(key, _)| *key == name).map(|(_, value)| decoded(value))
}

fn decoded(text: &str) -> String {
    text.replace("%2F", "/").replace("%3A", ":")
}

fn ok(body: Value) -> Vec<u8> {
    response(200, &[], &body)
}

fn error(status: u16, message: impl Into<Value>) -> Vec<u8> {
    response(status, &[], &json!({"message": message.into()}))
}

impl Site {
    fn tip(&self, project: u64, branch: &str) -> Option<String> {
        let folder = self.folder.join(format!("{}.git", self.flavour.projects().get(project as usize - 1)?));
        output_of("git", &["-C", folder.to_str()?, "rev-parse", "--verify", &format!("refs/heads/{branch}")])
            .ok()
    }

    fn answer(&self, request: &Request) -> Vec<u8> {
        let (scheme, given) =
            request.header("authorization").and_then(|text| text.split_once(' ')).unwrap_or_default();
        let is_git = request.path().contains(".git/");
        let token = match (scheme, is_git) {
            ("Basic", true) => {
                let login =
                    String::from_utf8(base64::engine::general_purpose::STANDARD.decode(given).unwrap())
                        .unwrap();
                login.split_once(':').unwrap().1.to_owned()
            }
            ("Bearer", false) => given.to_owned(),
            _ => String::new(),
        };
        if ![TOKEN, WEAK_TOKEN, FINE_TOKEN].contains(&token.as_str())
            || self.state.lock().unwrap().is_token_revoked
        {
            return response(401, &["WWW-Authenticate: Basic"], &json!({"message": "Bad credentials"}));
        }
        let (is_weak, body): (_, Value) =
            (token == WEAK_TOKEN, serde_json::from_slice(&request.body).unwrap_or_default());
        let path: Vec<_> = request.path().split('/').skip(1).collect();
        match (self.flavour, &path[..]) {
            _ if is_git && is_weak && request.target.contains("receive-pack") => error(403, "denied"),
            _ if is_git => self.git(request),
            (Flavour::Github, _) if request.header("user-agent").is_none() => error(403, "no User-Agent"),
            (Flavour::Github, ["api", "graphql"])
                if text(&body["query"]).contains("authorCanPushToRepository") =>
            {
                let by = |login| json!({"authorCanPushToRepository": login == "writer", "author": {"__typename": "User", "login": login}});
                ok(
                    json!({"data": {"repository": {"pullRequest": {"reviews": {"nodes": [by("reader"), by("writer")]}}}}}),
                )
            }
            (Flavour::Github, ["api", "graphql"]) => self.github_threads(&body),
            (Flavour::Github, [.., "check-runs"]) if token == FINE_TOKEN => {
                error(403, "Resource not accessible by personal access token")
            }
            (Flavour::Github, [.., "permission"]) if token == FINE_TOKEN => {
                error(403, "Must have push access to view collaborator permission.")
            }
            (Flavour::Github, ["api", "v3", "user"]) => {
                // A fine-grained token has no scopes.
                let scopes: &[&str] = if is_weak { &[] } else { &["X-OAuth-Scopes: repo, workflow"] };
                response(200, scopes, &json!({"login": "bot", "id": 7}))
            }
            (Flavour::Github, ["api", "v3", "repos", owner, name, rest @ ..]) => {
                self.github(request, &format!("{owner}/{name}"), rest, &body)
            }
            (Flavour::Gitlab, ["api", "v4", "user"]) => ok(json!({"id": 7, "username": "bot"})),
            (Flavour::Gitlab, ["api", "v4", "personal_access_tokens", "self"]) => {
                ok(json!({"scopes": [if is_weak { "read_api" } else { "api" }], "expires_at": "2099-01-31"}))
            }
            (Flavour::Gitlab, ["api", "v4", "projects", project, rest @ ..]) => {
                self.gitlab(request, project, rest, &body)
            }
            _ => error(404, "Not Found"),
        }
    }

    fn git(&self, request: &Request) -> Vec<u8> {
        let mut backend = Command::new("git");
        backend.arg("http-backend").env_clear().env("PATH", std::env::var("PATH").unwrap());
        backend.env("GIT_PROJECT_ROOT", &self.folder).envs([
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REMOTE_USER", "bot"),
            ("REQUEST_METHOD", &request.method),
            ("PATH_INFO", request.path()),
            ("QUERY_STRING", request.target.split_once('?').unwrap_or_default().1),
            ("CONTENT_TYPE", request.header("content-type").unwrap_or_default()),
            ("HTTP_CONTENT_ENCODING", request.header("content-encoding").unwrap_or_default()),
        ]);
        let mut child =
            backend.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(&request.body).unwrap();
        [&b"HTTP/1.0 200 OK\r\n"[..], &child.wait_with_output().unwrap().stdout].concat()
    }

    fn page(&self, request: &Request, items: &[Value], wrap: impl Fn(&[Value]) -> Value) -> Vec<u8> {
        let page: usize = query(request, "page").map_or(1, |page| page.parse().unwrap());
        let next = (page * PAGE < items.len()).then_some(page + 1);
        let header = match (self.flavour, next) {
            (Flavour::Github, Some(next)) => {
                format!("Link: <https://example.com/?page={next}>; rel=\"next\"")
            }
            (Flavour::Github, None) => "Link: <https://example.com/?page=1>; rel=\"first\"".to_owned(),
            (Flavour::Gitlab, next) => {
                format!("X-Next-Page: {}", next.map(|next| next.to_string()).unwrap_or_default())
            }
        };
        response(200, &[&header], &wrap(items.chunks(PAGE).nth(page - 1).unwrap_or_default()))
    }

    fn list(&self, request: &Request, items: &[Value]) -> Vec<u8> {
        self.page(request, items, |page| json!(page))
    }

    /// Returns its index, unless that branch has an open one.
    fn open(&self, state: &mut State, pull: Pull) -> Option<usize> {
        assert!(self.tip(pull.source, &pull.branch).is_some() && self.tip(1, &pull.target).is_some());
        let is_same = |other: &Pull| {
            (other.source, &other.branch, other.is_merged) == (pull.source, &pull.branch, false)
        };
        (!state.pulls.iter().any(is_same)).then(|| {
            state.pulls.push(pull);
            state.pulls.len() - 1
        })
    }

    fn github(&self, request: &Request, project: &str, rest: &[&str], body: &Value) -> Vec<u8> {
        let Some(index) = self.flavour.projects().iter().position(|known| *known == project) else {
            return error(404, "Not Found");
        };
        let mut state = self.state.lock().unwrap();
        let shown = |index: usize, pull: &Pull| {
            json!({
                "number": index + 1,
                "html_url": format!("https://example.com/team/app/pull/{}", index + 1),
                "state": if pull.is_merged { "closed" } else { "open" },
                "body": pull.description,
                "created_at": "2030-01-01T00:00:00Z",
                "merged_at": pull.is_merged.then_some("2030-01-02T00:00:00Z"),
                "base": {"ref": pull.target},
                "head": {"ref": pull.branch, "sha": self.tip(pull.source, &pull.branch).unwrap_or("0".repeat(40)), "repo": {"id": pull.source}},
            })
        };
        let place = |head: &str| {
            let (owner, branch) = head.split_once(':').unwrap_or(("team", head));
            (if owner == "team" { 1 } else { 2 }, branch.to_owned())
        };
        match (request.method.as_str(), index, rest) {
            ("GET", _, []) => ok(json!({
                "id": index + 1, "default_branch": "trunk", "fork": index == 1, "archived": false,
                "permissions": {"admin": false, "push": true, "pull": true},
            })),
            ("GET", 0, ["pulls"]) => {
                let head = place(&query(request, "head").unwrap());
                let all = state
                    .pulls
                    .iter()
                    .enumerate()
                    .rev()
                    .filter(|(_, pull)| (pull.source, pull.branch.clone()) == head);
                self.list(request, &all.map(|(index, pull)| shown(index, pull)).collect::<Vec<_>>())
            }
            // The fork is an organisation's.
            ("POST", 0, ["pulls"])
                if place(text(&body["head"])).0 == 2 && body["maintainer_can_modify"] != false =>
            {
                response(
                    422,
                    &[],
                    &json!({"message": "Validation Failed", "errors": [{"field": "fork_collab", "code": "invalid"}]}),
                )
            }
            ("GET", 0, ["actions", "runs"]) => {
                self.page(request, &state.check_runs, |page| json!({"workflow_runs": page}))
            }
            ("POST", 0, ["pulls"]) => {
                let ((source, branch), field) =
                    (place(text(&body["head"])), |name| text(&body[name]).to_owned());
                let (target, title, description) = (field("base"), field("title"), field("body"));
                match self
                    .open(&mut state, Pull { source, branch, target, title, description, is_merged: false })
                {
                    Some(index) => response(201, &[], &shown(index, &state.pulls[index])),
                    None => response(
                        422,
                        &[],
                        &json!({"message": "Validation Failed", "errors": [{"message": "exists"}]}),
                    ),
                }
            }
            (method @ ("GET" | "PATCH"), 0, ["pulls", number]) => {
                let index = number.parse::<usize>().unwrap() - 1;
                if method == "PATCH" {
                    state.pulls[index].description = text(&body["body"]).to_owned();
                }
                ok(shown(index, &state.pulls[index]))
            }
            ("GET", 0, ["pulls", _, "reviews"]) => self.list(request, &state.reviews),
            ("GET", 0, ["issues", _, "comments"]) => self.list(request, &state.comments),
            ("GET", 0, ["commits", _, "status"]) => {
                self.page(request, &state.statuses, |page| json!({"statuses": page}))
            }
            ("GET", 0, ["commits", _, "check-runs"]) => {
                self.page(request, &state.check_runs, |page| json!({"check_runs": page}))
            }
            ("GET", 0, ["collaborators", "writer", "permission"]) => {
                ok(json!({"permission": "write", "role_name": "maintain"}))
            }
            ("GET", 0, ["collaborators", "reader", "permission"]) => {
                ok(json!({"permission": "read", "role_name": "triage"}))
            }
            _ => error(404, "Not Found"),
        }
    }

    fn github_threads(&self, body: &Value) -> Vec<u8> {
        let (state, asked) = (self.state.lock().unwrap(), &body["variables"]);
        assert!(
            text(&body["query"]).contains("reviewThreads")
                && asked["owner"] == "team"
                && asked["number"].is_u64()
        );
        let start = asked["after"].as_str().map_or(0, |cursor| cursor.parse().unwrap());
        let end = state.threads.len().min(start + PAGE);
        let page_info = json!({"hasNextPage": end < state.threads.len(), "endCursor": end.to_string()});
        let threads = json!({"pageInfo": page_info, "nodes": state.threads[start..end]});
        ok(json!({"data": {"repository": {"pullRequest": {"reviewThreads": threads}}}}))
    }

    fn gitlab(&self, request: &Request, project: &str, rest: &[&str], body: &Value) -> Vec<u8> {
        let by_path = self.flavour.projects().iter().position(|known| *known == decoded(project));
        let Some(id) = by_path.map(|index| index as u64 + 1).or(project.parse().ok()) else {
            return error(404, "404 Project Not Found");
        };
        let mut state = self.state.lock().unwrap();
        let shown = |index: usize, pull: &Pull| {
            json!({
                            "id": 900 + index,
                            "iid": index + 1,
                            "web_url": format!("https://example.com/team/tools/app/-/merge_requests/{}", index + 1),
                            "state": if pull.is_merged { "merged" } else { "opened" },
                            "description": pull.description,
                            "source_project_id": pull.source,
                            "target_branch": pull.target,
                            "sha": self.tip(pull.source, &pull.branch),
            // That of the merged result, which has a commit of its own.
            "head_pipeline": {"id": 5, "project_id": 1, "sha": "5".repeat(40)},
                        })
        };
        match (request.method.as_str(), id, rest) {
            ("GET", 1, []) => ok(json!({"id": 1, "default_branch": "trunk", "archived": false})),
            ("GET", 2, []) => {
                ok(json!({"id": 2, "default_branch": "trunk", "forked_from_project": {"id": 1}}))
            }
            ("GET", 1, ["merge_requests"]) => {
                let branch = query(request, "source_branch").unwrap();
                let all = state.pulls.iter().enumerate().rev().filter(|(_, pull)| pull.branch == branch);
                self.list(request, &all.map(|(index, pull)| shown(index, pull)).collect::<Vec<_>>())
            }
            ("POST", source, ["merge_requests"]) => {
                assert_eq!(body["target_project_id"].as_u64().unwrap_or(source), 1);
                let field = |name| text(&body[name]).to_owned();
                let (branch, target) = (field("source_branch"), field("target_branch"));
                if !state.known_branches.contains(&branch) {
                    state.known_branches.push(branch);
                    return error(400, json!({"source_branch": ["does not exist"]}));
                }
                let (title, description) = (field("title"), field("description"));
                match self
                    .open(&mut state, Pull { source, branch, target, title, description, is_merged: false })
                {
                    Some(index) => response(201, &[], &shown(index, &state.pulls[index])),
                    None => error(409, ["there is an open one for this source branch"]),
                }
            }
            (method @ ("GET" | "PUT"), 1, ["merge_requests", number]) => {
                let index = number.parse::<usize>().unwrap() - 1;
                if method == "PUT" {
                    state.pulls[index].description = text(&body["description"]).to_owned();
                }
                ok(shown(index, &state.pulls[index]))
            }
            ("GET", 1, ["merge_requests", _, "discussions"]) => self.list(request, &state.threads),
            ("GET", 1, ["repository", "commits", commit, "statuses"]) if commit.starts_with("5555") => {
                let old = if query(request, "pipeline_id").is_some() { &[][..] } else { &state.old_statuses };
                self.list(request, &[old, &state.statuses].concat())
            }
            ("GET", _, ["repository", "commits", _, "statuses"]) => self.list(request, &state.old_statuses),
            // The users 30 and 20 have the roles of those numbers: developer and reporter.
            ("GET", 1, ["members", "all", user @ ("30" | "20")]) => {
                ok(json!({"access_level": user.parse::<u64>().unwrap()}))
            }
            _ => error(404, "404 Not found"),
        }
    }
}
