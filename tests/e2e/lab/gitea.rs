//! A real Gitea. It listens on a socket in the lab's folder, behind a [`Front`], and asks no other host for anything.

use crate::fakes::forge::{Forge, Front, SeenPull, Team, response};
use crate::fakes::http::Request;
use crate::lab::components::{ordinary_user, output_of};
use crate::lab::{Kind, Lab, Machine, text, until};
use base64::Engine;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

const LOG: &str = "gitea.log";
const PASSWORD: &str = "not-a-secret";
pub(crate) const APP: &str = "/repos/owner/app";
pub(crate) const SCOPES: &[&str] = &["write:repository", "write:issue", "read:user"];

/// Its repository `owner/app` is private. `bot` and `writer` can write to it, and `reader` can read it.
pub(crate) struct Gitea {
    pub front: Front,
    socket: PathBuf,
    process: Child,
}

pub(crate) fn program() -> Result<String, String> {
    output_of("bash", &[concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gitea")])
        .map_err(|why| format!("no Gitea: {why}"))
}

fn forward(socket: &Path, request: &Request) -> std::io::Result<Vec<u8>> {
    let kept =
        request.headers.iter().filter(|(name, _)| !["connection", "content-length"].contains(&name.as_str()));
    let headers: String = kept.map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    let Request { method, target, body, .. } = request;
    // In this version the answer comes in one piece, and ends with the connection.
    let head = format!("{method} {target} HTTP/1.0\r\n{headers}content-length: {}\r\n\r\n", body.len());
    let (mut stream, mut answer) = (UnixStream::connect(socket)?, Vec::new());
    stream.write_all(&[head.as_bytes(), body].concat())?;
    stream.read_to_end(&mut answer).map(|_| answer)
}

/// The queues stay of the default type. Under load, those of the type `channel` can ignore a pull request for ever.
fn settings(socket: &Path, url: &str) -> String {
    format!(
        "[server]\nPROTOCOL = http+unix\nHTTP_ADDR = {}\nROOT_URL = {url}/\nOFFLINE_MODE = true\nDISABLE_SSH = true\nLFS_START_SERVER = true
[database]\nDB_TYPE = sqlite3\nSQLITE_JOURNAL_MODE = WAL\nSQLITE_TIMEOUT = 20000
[security]\nINSTALL_LOCK = true\nPASSWORD_HASH_ALGO = pbkdf2_v1\nDISABLE_WEBHOOKS = true
[api]\nMAX_RESPONSE_ITEMS = 2
[repository]\nDEFAULT_BRANCH = trunk
[cron.update_checker]\nENABLED = false
[picture]\nDISABLE_GRAVATAR = true
[actions]\nENABLED = false
[indexer]\nISSUE_INDEXER_TYPE = db
[log]\nLEVEL = Info\nlogger.router.MODE =\n",
        socket.display()
    )
}

impl Gitea {
    pub(crate) fn start(lab: &Lab, program: &str) -> Self {
        // Gitea does not run as root, and the build folder may be closed to another user.
        // Its start, and that of each of its git hooks, is mostly spent collecting garbage.
        let machine: Machine = lab.machine_of("gitea", ordinary_user()).with_env("GOGC", "800");
        let (socket, copy) = (machine.user_home.join("socket"), machine.user_home.join("gitea"));
        super::install_program(program.as_ref(), &copy);
        let behind = socket.clone();
        let front = Front::new(std::sync::Arc::new(move |request| {
            forward(&behind, request).unwrap_or_else(|_| response(502, &[], &Value::Null))
        }));
        machine.shell(&format!(
            "mkdir -p custom/conf; echo '{}' > custom/conf/app.ini",
            settings(&socket, &front.url)
        ));
        // Making the database takes longer than most tests, so the first one keeps it for the others.
        static DATABASE: std::sync::OnceLock<String> = std::sync::OnceLock::new();
        let database = DATABASE.get_or_init(|| {
            machine.shell(&format!(
                "{{ ./gitea migrate; for name in owner bot writer reader; do ./gitea admin user create --username $name \
                 --password {PASSWORD} --email $name@example.com --must-change-password=false; done; }} >&2
                 tar -cz data | base64"
            ))
        });
        std::fs::write(machine.user_home.join("data.txt"), database).unwrap();
        machine.shell("base64 -d data.txt | tar -xz");
        let log = std::fs::File::create(socket.with_file_name(LOG)).unwrap();
        let process = machine.program(&copy, &["web"]).stdout(log).stderr(Stdio::null()).spawn().unwrap();
        let mut gitea = Self { front, socket, process };
        until("Gitea listens", || {
            assert_eq!(gitea.process.try_wait().unwrap(), None, "Gitea has ended");
            UnixStream::connect(&gitea.socket).is_ok()
        });
        gitea.add_repository("app");
        gitea
    }

    /// A call to the API as that person, which must succeed. `call` is a method and a path.
    #[track_caller]
    pub(crate) fn call(&self, person: &str, call: &str, body: Value) -> Value {
        let (method, path) = call.split_once(' ').unwrap();
        let login = base64::engine::general_purpose::STANDARD.encode(format!("{person}:{PASSWORD}"));
        let headers =
            [("authorization", format!("Basic {login}")), ("content-type", "application/json".to_owned())];
        let request = Request {
            method: method.to_owned(),
            target: format!("/api/v1{path}"),
            headers: headers.map(|(name, value)| (name.to_owned(), value)).into(),
            body: if body.is_null() { Vec::new() } else { body.to_string().into_bytes() },
        };
        let answer = String::from_utf8(forward(&self.socket, &request).unwrap()).unwrap();
        assert!(answer.starts_with("HTTP/1.0 2"), "{call}: {answer}");
        serde_json::from_str(answer.split_once("\r\n\r\n").unwrap().1).unwrap_or_default()
    }

    /// A browser's request. Returns where it is sent next, and the page. `cookies` takes those that are set.
    fn browse(&self, cookies: &mut String, target: &str, form: &[(&str, &str)]) -> (Option<String>, String) {
        let headers =
            [("cookie", cookies.clone()), ("content-type", "application/x-www-form-urlencoded".to_owned())];
        let request = Request {
            method: if form.is_empty() { "GET" } else { "POST" }.to_owned(),
            target: target.to_owned(),
            headers: headers.map(|(name, value)| (name.to_owned(), value)).into(),
            body: form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish().into_bytes(),
        };
        let answer = String::from_utf8(forward(&self.socket, &request).unwrap()).unwrap();
        let (head, page) = answer.split_once("\r\n\r\n").unwrap();
        // The first cookie of a name counts.
        for set in head.lines().filter_map(|line| line.strip_prefix("Set-Cookie: ")) {
            *cookies = format!("{}; {cookies}", set.split(';').next().unwrap());
        }
        (head.lines().find_map(|line| line.strip_prefix("Location: ")).map(str::to_owned), page.to_owned())
    }

    /// Signs in as that person at an application's link, and consents. Returns the link back to the application.
    pub(crate) fn authorize(&self, person: &str, link: &str) -> String {
        let mut cookies = String::new();
        self.browse(&mut cookies, "/user/login", &[("user_name", person), ("password", PASSWORD)]);
        let (back, page) = self.browse(&mut cookies, link.strip_prefix(&self.front.url).unwrap(), &[]);
        back.unwrap_or_else(|| {
            let fields = page.split("<input type=\"hidden\" name=\"").skip(1).map(|field| {
                let (name, rest) = field.split_once("\" value=\"").unwrap();
                (name, rest.split('"').next().unwrap())
            });
            let form = Vec::from_iter(fields.chain([("granted", "true")]));
            let (back, refusal) = self.browse(&mut cookies, "/login/oauth/grant", &form);
            back.unwrap_or_else(|| panic!("{refusal}"))
        })
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        self.call("owner", &format!("GET {path}"), Value::Null)
    }

    pub(crate) fn token(&self, person: &str, name: &str, scopes: &[&str]) -> String {
        let made = self.call(
            person,
            &format!("POST /users/{person}/tokens"),
            json!({"name": name, "scopes": scopes}),
        );
        text(&made["sha1"]).to_owned()
    }

    /// All of `owner/app`'s, newest first.
    pub(crate) fn pulls(&self) -> Vec<Value> {
        self.list(&format!("{APP}/pulls?state=all"))
    }

    /// `path` has a query.
    fn list(&self, path: &str) -> Vec<Value> {
        let pages = (1..).map(|page| self.get(&format!("{path}&page={page}")).as_array().unwrap().clone());
        pages.take_while(|page| !page.is_empty()).flatten().collect()
    }

    /// Gitea notes a push in the background.
    pub(crate) fn await_head(&self, number: u64, commit: &Value) {
        until("the pull request has the commit", || {
            self.get(&format!("{APP}/git/refs/pull/{number}/head")).to_string().contains(text(commit))
        });
    }

    /// A fleet with a checkout of that repository, and a hub that knows neither it nor the forge.
    pub(crate) fn newcomers(&self, lab: &Lab, kind: Kind, path: &str) -> Team {
        let team = Team::new(lab, kind, &self.front, path, &format!("owner:{PASSWORD}"));
        until("Gitea has noted the push", || self.get(&format!("/repos/{path}"))["empty"] == false);
        team
    }

    /// The same for `owner/app`, ready to publish as `bot` with the token named `hub`.
    pub(crate) fn team(&self, lab: &Lab, kind: Kind) -> Team {
        let team = self.newcomers(lab, kind, "owner/app");
        team.add_forge(&self.front, "gitea", &self.token("bot", "hub", SCOPES)).exits(0);
        team.repo.ok(&["repo", "add"]);
        team
    }
}

impl Forge for Gitea {
    fn front(&self) -> &Front {
        &self.front
    }

    fn repository(&self) -> &'static str {
        "owner/app"
    }

    fn add_repository(&self, name: &str) -> String {
        self.call("owner", "POST /user/repos", json!({"name": name, "private": true}));
        for (person, permission) in [("bot", "write"), ("writer", "write"), ("reader", "read")] {
            self.call(
                "owner",
                &format!("PUT /repos/owner/{name}/collaborators/{person}"),
                json!({"permission": permission}),
            );
        }
        self.call(
            "owner",
            &format!("POST /repos/owner/{name}/labels"),
            json!({"name": "Agent", "color": "#00aabb"}),
        );
        format!("owner/{name}")
    }

    fn require_ci(&self, repository: &str) {
        let rule = json!({"rule_name": "trunk", "enable_push": true, "enable_status_check": true, "status_check_contexts": ["ci", "muster/receipt"]});
        self.call("owner", &format!("POST /repos/{repository}/branch_protections"), rule);
    }

    fn open_issue(&self, by: &str, title: &str, text: &str) -> u64 {
        self.call(by, &format!("POST {APP}/issues"), json!({"title": title, "body": text}))["number"]
            .as_u64()
            .unwrap()
    }

    /// Only a writer can label here, so a reader is one for that moment.
    fn label(&self, by: &str, issue: u64, is_on: bool) {
        let let_reader = |permission| {
            (by == "reader").then(|| {
                self.call(
                    "owner",
                    &format!("PUT {APP}/collaborators/reader"),
                    json!({"permission": permission}),
                )
            })
        };
        let _meanwhile = (by == "reader").then(|| self.front.hold());
        let_reader("write");
        let labels: &[&str] = if is_on { &["Agent"] } else { &[] };
        self.call(by, &format!("PUT {APP}/issues/{issue}/labels"), json!({"labels": labels}));
        let_reader("read");
    }

    fn edit(&self, by: &str, issue: u64, text: &str) {
        self.call(by, &format!("PATCH {APP}/issues/{issue}"), json!({"body": text}));
    }

    fn close(&self, issue: u64) {
        self.call("writer", &format!("PATCH {APP}/issues/{issue}"), json!({"state": "closed"}));
    }

    fn is_open(&self, issue: u64) -> bool {
        self.get(&format!("{APP}/issues/{issue}"))["state"] == "open"
    }

    fn comment(&self, by: &str, on: u64, text: &str) {
        self.call(by, &format!("POST {APP}/issues/{on}/comments"), json!({"body": text}));
    }

    fn said_by_the_hub_in(&self, repository: &str, on: u64) -> Vec<String> {
        let base = format!("/repos/{repository}");
        let mut all = self.get(&format!("{base}/issues/{on}/comments")).as_array().unwrap().clone();
        if self.get(&format!("{base}/issues/{on}"))["pull_request"].is_object() {
            for review in self
                .list(&format!("{base}/pulls/{on}/reviews?limit=2"))
                .iter()
                .filter(|review| review["comments_count"] != 0)
            {
                all.extend(
                    self.get(&format!("{base}/pulls/{on}/reviews/{}/comments", review["id"]))
                        .as_array()
                        .unwrap()
                        .clone(),
                );
            }
        }
        all.sort_by_key(|comment| comment["id"].as_u64());
        all.iter()
            .filter(|comment| comment["user"]["login"] == "bot")
            .map(|comment| text(&comment["body"]).to_owned())
            .collect()
    }

    fn pulls(&self, repository: &str) -> Vec<SeenPull> {
        let names = |list: &Value, key: &str| {
            list.as_array().into_iter().flatten().map(|item| text(&item[key]).to_owned()).collect()
        };
        let seen = |pull: &Value| SeenPull {
            number: pull["number"].as_u64().unwrap(),
            head: text(&pull["head"]["sha"]).to_owned(),
            title: text(&pull["title"]).to_owned(),
            description: text(&pull["body"]).to_owned(),
            is_merged: pull["merged"] == true,
            is_draft: pull["draft"] == true,
            labels: names(&pull["labels"], "name"),
            reviewers: names(&pull["requested_reviewers"], "login"),
        };
        self.list(&format!("/repos/{repository}/pulls?state=all")).iter().rev().map(seen).collect()
    }

    fn review(&self, by: &str, repository: &str, pull: u64, text: &str) {
        let review =
            json!({"event": "COMMENT", "comments": [{"path": "a.txt", "new_position": 1, "body": text}]});
        self.call(by, &format!("POST /repos/{repository}/pulls/{pull}/reviews"), review);
    }

    fn report_ci(&self, repository: &str, commit: &str, failure: Option<&str>) {
        let status = json!({"context": "ci", "state": if failure.is_some() { "failure" } else { "success" }, "description": failure});
        self.call("writer", &format!("POST /repos/{repository}/statuses/{commit}"), status);
    }

    fn receipt_holds(&self, commit: &str) -> Option<bool> {
        let all = self.list(&format!("{APP}/commits/{commit}/statuses?limit=2"));
        all.iter()
            .find(|status| status["context"] == "muster/receipt")
            .map(|status| status["status"] == "success")
    }
}

impl Drop for Gitea {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
        let log = self.socket.with_file_name(LOG);
        if std::thread::panicking() {
            #[allow(clippy::print_stderr, reason = "the test runner shows this beside the failure")]
            let () =
                eprintln!("--- {}\n{}", log.display(), std::fs::read_to_string(&log).unwrap_or_default());
        }
    }
}
