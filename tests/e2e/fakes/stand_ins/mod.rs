//! Stand-ins for GitHub Enterprise and GitLab, written from the descriptions of their APIs. Git's side of them is
//! the real `git http-backend`. Every list comes two items to a page.

mod github;
mod github_app;
mod gitlab;
mod people;

use crate::fakes::forge::{Front, response};
use crate::fakes::http::Request;
use crate::lab::Lab;
use crate::lab::components::output_of;
use base64::Engine;
use jiff::Timestamp;
use serde_json::{Value, json};
use std::collections::HashMap;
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
/// GitHub numbers issues and pull requests together, so the issues start here.
const FIRST_ISSUE: u64 = 1000;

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
    /// The ids of the project that it is in, and of the one that has the branch.
    pub project: u64,
    pub source: u64,
    pub branch: String,
    pub target: String,
    pub title: String,
    pub description: String,
    pub is_merged: bool,
    pub is_closed: bool,
    pub is_draft: bool,
    pub labels: Vec<String>,
    pub reviewers: Vec<String>,
    /// It is merged once its CI has passed.
    pub auto_merge: bool,
    pub updated_at: Timestamp,
}

/// All are in the first project.
struct Issue {
    author: String,
    title: String,
    text: String,
    is_open: bool,
    created_at: Timestamp,
    updated_at: Timestamp,
    /// Each with who put it on or took it off.
    labellings: Vec<(String, bool, String, Timestamp)>,
    edits: Vec<(String, Timestamp)>,
}

impl Issue {
    fn labels(&self) -> Vec<&str> {
        let is_on = |name: &str| {
            self.labellings.iter().rfind(|(other, ..)| other == name).is_some_and(|(_, is_on, ..)| *is_on)
        };
        Vec::from_iter(
            self.labellings.iter().map(|(name, ..)| name.as_str()).filter(|name| is_on(name)).take(1),
        )
    }
}

/// Its id is its index plus 100.
struct Note {
    on: u64,
    author: String,
    text: String,
    at: Timestamp,
    /// The id of the first note of its thread, if it is on a line.
    thread: Option<u64>,
}

/// Its id is its index plus 100.
struct Check {
    commit: String,
    name: String,
    has_passed: bool,
    /// One that has a log is the forge's own.
    log: Option<String>,
}

/// The lists of JSON are in the API's own form, and are added for every pull request and commit.
#[derive(Default)]
pub(crate) struct State {
    pub pulls: Vec<Pull>,
    pub threads: Vec<Value>,
    pub reviews: Vec<Value>,
    pub comments: Vec<Value>,
    pub statuses: Vec<Value>,
    pub check_runs: Vec<Value>,
    pub is_token_revoked: bool,
    /// A pull request needs no check.
    pub has_no_rules: bool,
    /// GitHub: auto-merge joins it, and nothing here leaves it.
    pub has_merge_queue: bool,
    /// GitLab: the project's own pipeline has not started, so a merge request has just the one that a status made.
    pub has_only_statuses: bool,
    /// GitLab: the statuses of a pipeline that has been run again since.
    pub old_statuses: Vec<Value>,
    /// The requests that count towards the rate limit, and those that an `ETag` has spared.
    pub counted: usize,
    pub spared: usize,
    /// GitHub: the private key of the App, and the repository of each token that it has had.
    pub app_key: Option<PathBuf>,
    pub app_tokens: Vec<String>,
    /// GitLab: the branches of which it has heard. It takes a moment after a push.
    known_branches: Vec<String>,
    projects: Vec<String>,
    issues: Vec<Issue>,
    notes: Vec<Note>,
    checks: Vec<Check>,
    /// The tree that two commits merge to.
    merges: HashMap<(String, String), Option<String>>,
}

struct Site {
    flavour: Flavour,
    folder: PathBuf,
    url: std::sync::OnceLock<String>,
    state: Mutex<State>,
}

/// One request, with the state locked.
struct Call<'a> {
    site: &'a Site,
    state: MutexGuard<'a, State>,
    request: &'a Request,
    body: Value,
    token: String,
}

pub(crate) struct StandIn {
    pub front: Front,
    site: Arc<Site>,
}

impl StandIn {
    pub(crate) fn start(lab: &Lab, flavour: Flavour) -> Self {
        let site = Arc::new(Site {
            flavour,
            folder: lab.path("forge"),
            url: Default::default(),
            state: Mutex::default(),
        });
        let served = site.clone();
        let front = Front::new(Arc::new(move |request| served.answer(request)));
        site.url.set(front.url.clone()).unwrap();
        flavour.projects().into_iter().for_each(|path| site.add_project(path));
        Self { front, site }
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.site.state.lock().unwrap()
    }

    pub(crate) fn tip(&self, project: u64, branch: &str) -> Option<String> {
        self.site.tip(&self.state(), project, branch)
    }
}

fn ok(body: Value) -> Vec<u8> {
    response(200, &[], &body)
}

fn error(status: u16, message: impl Into<Value>) -> Vec<u8> {
    response(status, &[], &json!({"message": message.into()}))
}

fn strings(list: &Value) -> Vec<String> {
    serde_json::from_value(list.clone()).unwrap()
}

impl State {
    fn issue(&mut self, number: u64) -> Option<&mut Issue> {
        self.issues.get_mut(number.checked_sub(FIRST_ISSUE)? as usize)
    }

    fn notes_on(&self, number: u64) -> impl Iterator<Item = (u64, &Note)> {
        (100..).zip(&self.notes).filter(move |(_, note)| note.on == number)
    }

    /// The latest of each name.
    fn checks_of(&self, commit: &str) -> Vec<(u64, &Check)> {
        let all = Vec::from_iter((100..).zip(&self.checks).filter(|(_, check)| check.commit == commit));
        all.iter()
            .filter(|(id, check)| !all.iter().any(|(later, other)| later > id && other.name == check.name))
            .copied()
            .collect()
    }
}

impl Site {
    fn add_project(&self, path: &str) {
        output_of(
            "git",
            &["init", "--bare", "-b", "trunk", self.folder.join(format!("{path}.git")).to_str().unwrap()],
        )
        .unwrap();
        self.state.lock().unwrap().projects.push(path.to_owned());
    }

    /// GitHub's times have whole seconds.
    fn now(&self) -> Timestamp {
        let unit = if self.flavour == Flavour::Github { 1000 } else { 1 };
        Timestamp::from_millisecond(Timestamp::now().as_millisecond() / unit * unit).unwrap()
    }

    fn tip(&self, state: &State, project: u64, branch: &str) -> Option<String> {
        let path = format!("{}.git/refs/heads/{branch}", state.projects.get(project as usize - 1)?);
        Some(std::fs::read_to_string(self.folder.join(path)).ok()?.trim().to_owned())
    }

    fn run_git(&self, state: &State, project: u64, arguments: &[&str]) -> Option<String> {
        let folder = self.folder.join(format!("{}.git", state.projects[project as usize - 1]));
        let start = ["-C", folder.to_str()?, "-c", "user.name=forge", "-c", "user.email=forge@example.com"];
        output_of("git", &[&start, arguments].concat()).ok()
    }

    /// `None` for a conflict.
    fn merged_tree(&self, state: &mut State, pull: &Pull) -> Option<String> {
        let tips =
            (self.tip(state, pull.project, &pull.target)?, self.tip(state, pull.source, &pull.branch)?);
        let known = state.merges.get(&tips).cloned();
        let tree = known.unwrap_or_else(|| {
            self.run_git(state, pull.project, &["merge-tree", "--write-tree", &tips.0, &tips.1])
        });
        state.merges.insert(tips, tree.clone());
        tree
    }

    fn has_conflict(&self, state: &mut State, pull: &Pull) -> bool {
        pull.source == pull.project && !pull.is_merged && self.merged_tree(state, pull).is_none()
    }

    /// Whether it meets the rule of every project here: a check named `ci` has passed.
    fn is_ready(&self, state: &State, pull: &Pull) -> bool {
        let head = self.tip(state, pull.source, &pull.branch).unwrap_or_default();
        state.has_no_rules
            || state.checks_of(&head).iter().any(|(_, check)| check.name == "ci" && check.has_passed)
    }

    fn merge(&self, state: &mut State, index: usize) {
        let pull = state.pulls[index].clone();
        let tree = self.merged_tree(state, &pull).expect("it has a conflict");
        let commit = self
            .run_git(
                state,
                pull.project,
                &["commit-tree", &tree, "-p", &pull.target, "-p", &pull.branch, "-m", "Merge"],
            )
            .unwrap();
        self.run_git(state, pull.project, &["update-ref", &format!("refs/heads/{}", pull.target), &commit])
            .unwrap();
        (state.pulls[index].is_merged, state.pulls[index].updated_at) = (true, self.now());
        let closed = pull.description.lines().filter_map(|line| line.strip_prefix("Closes #")?.parse().ok());
        for number in closed {
            let issue = state.issue(number).unwrap();
            (issue.is_open, issue.updated_at) = (false, self.now());
        }
    }

    fn add_note(&self, state: &mut State, on: u64, author: &str, text: &str, thread: Option<u64>) -> u64 {
        let now = self.now();
        state.notes.push(Note { on, author: author.to_owned(), text: text.to_owned(), at: now, thread });
        match state.issue(on) {
            // GitLab touches an issue for a note at most once in a minute.
            Some(issue)
                if self.flavour == Flavour::Gitlab
                    && now < issue.updated_at + jiff::SignedDuration::from_mins(1) => {}
            Some(issue) => issue.updated_at = now,
            None => state.pulls[on as usize - 1].updated_at = now,
        }
        state.notes.len() as u64 + 99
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
        let body = serde_json::from_slice(&request.body).unwrap_or_default();
        let mut call = Call { site: self, state: self.state.lock().unwrap(), request, body, token };
        let path = Vec::from_iter(request.path().split('/').skip(1));
        if let Some(answer) = call.without_a_token(&path) {
            return answer;
        } else if call.state.is_token_revoked
            || !([TOKEN, WEAK_TOKEN, FINE_TOKEN].contains(&call.token.as_str()) || call.is_app())
        {
            return response(401, &["WWW-Authenticate: Basic"], &json!({"message": "Bad credentials"}));
        }
        match self.flavour {
            _ if is_git && call.token == WEAK_TOKEN && request.target.contains("receive-pack") => {
                error(403, "denied")
            }
            _ if is_git => {
                drop(call);
                self.git(request)
            }
            Flavour::Github => call.github(&path),
            Flavour::Gitlab => call.gitlab(&path),
        }
    }

    fn git(&self, request: &Request) -> Vec<u8> {
        // With a path, `Command` need not fork.
        let mut backend = Command::new("/usr/bin/env");
        backend.args(["git", "http-backend"]).env_clear().env("PATH", std::env::var("PATH").unwrap());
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
}

impl Call<'_> {
    fn query(&self, name: &str) -> Option<String> {
        let pairs = form_urlencoded::parse(self.request.target.split_once('?')?.1.as_bytes());
        pairs.into_iter().find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    fn field(&self, name: &str) -> String {
        crate::lab::text(&self.body[name]).to_owned()
    }

    fn tip(&self, project: u64, branch: &str) -> Option<String> {
        self.site.tip(&self.state, project, &branch.replace("%2F", "/"))
    }

    fn page(&self, items: &[Value], wrap: impl Fn(&[Value]) -> Value) -> Vec<u8> {
        let page: usize = self.query("page").map_or(1, |page| page.parse().unwrap());
        let next = (page * PAGE < items.len()).then_some(page + 1);
        let header = match (self.site.flavour, next) {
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

    fn list(&self, items: impl IntoIterator<Item = Value>) -> Vec<u8> {
        self.page(&Vec::from_iter(items), |page| json!(page))
    }

    /// Those that have changed since the time in that parameter, newest first.
    fn changed(&self, parameter: &str, mut items: Vec<Value>) -> Vec<u8> {
        let (since, at) = (self.query(parameter).unwrap().parse::<Timestamp>().unwrap(), |item: &Value| {
            crate::lab::text(&item["updated_at"]).parse::<Timestamp>().unwrap()
        });
        items.retain(|item| at(item) >= since);
        items.sort_by_key(|item| std::cmp::Reverse(at(item)));
        self.list(items)
    }

    /// Returns its index, unless that branch has an open one.
    fn open(&mut self, pull: Pull) -> Option<usize> {
        assert!(
            self.tip(pull.source, &pull.branch).is_some() && self.tip(pull.project, &pull.target).is_some()
        );
        let is_same = |other: &Pull| {
            (other.source, &other.branch, other.is_merged || other.is_closed)
                == (pull.source, &pull.branch, false)
        };
        (!self.state.pulls.iter().any(is_same)).then(|| {
            self.state.pulls.push(Pull { updated_at: self.site.now(), ..pull });
            self.state.pulls.len() - 1
        })
    }

    fn add_check(&mut self, commit: &str, name: String, has_passed: bool) -> Vec<u8> {
        self.state.checks.push(Check { commit: commit.to_owned(), name, has_passed, log: None });
        response(201, &[], &json!({"id": self.state.checks.len() + 99}))
    }

    fn log(&self, id: &str) -> Option<Vec<u8>> {
        let log = self.state.checks.get(id.parse::<usize>().ok()?.checked_sub(100)?)?.log.as_ref()?;
        let mut bytes = Vec::new();
        crate::fakes::http::respond(&mut bytes, "200 OK", &["Content-Type: text/plain"], log.as_bytes());
        Some(bytes)
    }
}
