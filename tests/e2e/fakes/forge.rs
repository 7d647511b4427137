//! A fleet whose repository is on a forge, and the HTTPS server in front of that forge, at which a test can interfere.

use crate::fakes::http::{self, Request, Stream, Tls};
use crate::fakes::web::Server;
use crate::lab::{Kind, Lab, Machine, Ran, Repo, text};
use serde_json::Value;
use std::sync::{Arc, Mutex, RwLock, RwLockWriteGuard};

/// What answers a request, as the bytes of a whole response.
pub(crate) type Backend = Arc<dyn Fn(&Request) -> Vec<u8> + Send + Sync>;
/// Answers in the forge's place, or with `None` lets the request pass.
type Interference = Arc<dyn Fn(&Request, &Backend) -> Option<Vec<u8>> + Send + Sync>;

pub(crate) struct Front {
    pub url: String,
    pub server: Server,
    pub tls: Tls,
    interference: Arc<Mutex<Option<Interference>>>,
    /// Each request has a share of it while it is answered.
    passage: Arc<RwLock<()>>,
}

impl Front {
    pub(crate) fn new(backend: Backend) -> Self {
        let (tls, interference) = (Tls::new(), Arc::<Mutex<Option<Interference>>>::default());
        let (current, passage) = (interference.clone(), Arc::<RwLock<()>>::default());
        let shared = passage.clone();
        let server = Server::start("127.0.0.1", Some(&tls), move |request, out: &mut dyn Stream| {
            let _share = shared.read();
            let interfere = current.lock().unwrap().clone();
            let answer = interfere.and_then(|interfere| interfere(&request, &backend));
            let _ = out.write_all(&answer.unwrap_or_else(|| backend(&request)));
        });
        Self { url: format!("https://{}", server.host), server, tls, interference, passage }
    }

    /// No request is answered while the guard lives, so the hub sees all that is done meanwhile at once.
    pub(crate) fn hold(&self) -> RwLockWriteGuard<'_, ()> {
        self.passage.write().unwrap()
    }

    pub(crate) fn interfere(
        &self,
        how: impl Fn(&Request, &Backend) -> Option<Vec<u8>> + Send + Sync + 'static,
    ) {
        *self.interference.lock().unwrap() = Some(Arc::new(how));
    }

    /// Gives this response to every request that [`is`] like that.
    pub(crate) fn answer(&self, like: &'static str, response: Vec<u8>) {
        self.interfere(move |request, _| is(request, like).then(|| response.clone()));
    }

    pub(crate) fn answer_once(&self, like: &'static str, response: Vec<u8>) {
        let response = Mutex::new(Some(response));
        self.interfere(move |request, _| response.lock().unwrap().take_if(|_| is(request, like)));
    }

    pub(crate) fn leave_alone(&self) {
        *self.interference.lock().unwrap() = None;
    }

    pub(crate) fn count(&self, like: &str) -> usize {
        self.server.requests().iter().filter(|request| is(request, like)).count()
    }
}

/// `like` is a method and the end of a path, as in `POST /pulls`.
pub(crate) fn is(request: &Request, like: &str) -> bool {
    like.split_once(' ')
        .is_some_and(|(method, end)| request.method == method && request.path().ends_with(end))
}

pub(crate) fn response(status: u16, headers: &[&str], body: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    http::respond(&mut bytes, &format!("{status} Status"), headers, body.to_string().as_bytes());
    bytes
}

pub(crate) struct SeenPull {
    pub number: u64,
    pub head: String,
    pub title: String,
    pub description: String,
    pub is_merged: bool,
    pub is_draft: bool,
    pub labels: Vec<String>,
    pub reviewers: Vec<String>,
}

/// What people and a CI do on a forge. `writer` can write, `reader` cannot, and the hub is `bot`. Issues are in
/// [`Self::repository`], whose one label is `Agent`.
pub(crate) trait Forge {
    fn front(&self) -> &Front;
    fn repository(&self) -> &'static str;
    /// Returns the path of an empty one.
    fn add_repository(&self, name: &str) -> String;
    /// Nothing is merged into `trunk` before a check named `ci` has passed.
    fn require_ci(&self, repository: &str);
    fn open_issue(&self, by: &str, title: &str, text: &str) -> u64;
    fn label(&self, by: &str, issue: u64, is_on: bool);
    fn edit(&self, by: &str, issue: u64, text: &str);
    fn close(&self, issue: u64);
    fn is_open(&self, issue: u64) -> bool;
    fn comment(&self, by: &str, on: u64, text: &str);
    /// On an issue, or anywhere on a pull request.
    fn said_by_the_hub_in(&self, repository: &str, on: u64) -> Vec<String>;
    fn said_by_the_hub(&self, on: u64) -> Vec<String> {
        self.said_by_the_hub_in(self.repository(), on)
    }
    /// Oldest first.
    fn pulls(&self, repository: &str) -> Vec<SeenPull>;
    /// On the first line of `a.txt`.
    fn review(&self, by: &str, repository: &str, pull: u64, text: &str);
    fn report_ci(&self, repository: &str, commit: &str, failure: Option<&str>);
    fn receipt_holds(&self, commit: &str) -> Option<bool>;
}

/// The agents are the scripted ones. `repo` is an admin's checkout, whose `origin` holds no password.
pub(crate) struct Team {
    pub hub: Machine,
    pub repo: Repo,
}

impl Team {
    /// Pushes a first commit to `trunk` at `path`, as the person with that login, which is `NAME:PASSWORD`.
    pub(crate) fn new(lab: &Lab, kind: Kind, front: &Front, path: &str, login: &str) -> Self {
        let authority = lab.path("authority.pem");
        std::fs::write(&authority, &front.tls.authority_pem).unwrap();
        let (hub, _, repo) =
            lab.scripted_fleet(kind, &format!("extra_ca = [{authority:?}]\npoll_every = '1h'"), &[]);
        let with_login = front.url.replace("://", &format!("://{login}@"));
        // In the checkout's own configuration, where the hub cannot find them.
        repo.shell(&format!(
            "git config http.sslCAInfo {authority:?}; git config url.{with_login}/.insteadOf {0}/
             git remote add origin {0}/{path}.git; git push -q origin trunk",
            front.url
        ));
        Self { hub, repo }
    }

    /// Restarts the hub so that it looks at the forge several times in a second.
    pub(crate) fn poll_often(&self) {
        let settings = std::fs::read_to_string(self.hub.state.join("muster.toml")).unwrap();
        self.hub.kill(muster_common::base::home::Daemon::Hub);
        self.hub.configure(&settings.replace("poll_every = '1h'", "poll_every = '400ms'"));
        self.hub.start_hub();
    }

    pub(crate) fn add_forge(&self, front: &Front, kind: &str, token: &str) -> Ran {
        self.hub.muster_with_input(&["forge", "add", &front.url, "--kind", kind], &format!("{token}\n"))
    }

    /// Has the scripted agent run a line for a pull request, and returns the job once that has been tried.
    #[track_caller]
    pub(crate) fn propose(&self, flags: &[&str], prompt: &str) -> Value {
        let run = ["run", "--json", "--agent", "scripted", "--publish", "pr"];
        self.repo.muster(&[&run[..], flags, &[prompt]].concat()).json()
    }

    #[track_caller]
    pub(crate) fn go_on(&self, job: &Value, arguments: &[&str]) -> Value {
        self.repo.muster(&[&["continue", "--json", text(&job["id"])], arguments].concat()).json()
    }

    /// Where a branch is on the forge, or nothing.
    pub(crate) fn tip(&self, branch: &str) -> String {
        self.repo.shell(&format!("git ls-remote origin refs/heads/{branch} | cut -f1"))
    }

    pub(crate) fn file(&self, branch: &str, path: &str) -> String {
        self.repo.shell(&format!("git fetch -q origin {branch}; git show FETCH_HEAD:{path}"))
    }

    /// A person commits what the script changes, and pushes it.
    pub(crate) fn push_to(&self, branch: &str, script: &str) -> String {
        self.repo.shell(&format!("git fetch -q origin {branch}; git checkout -q --detach FETCH_HEAD"));
        let commit = self.repo.commit(script);
        self.repo.shell(&format!("git push -q origin HEAD:refs/heads/{branch}; git checkout -q trunk"));
        commit
    }
}

/// A job's publication, which must be in that state.
#[track_caller]
pub(crate) fn publication<'a>(job: &'a Value, state: &str) -> &'a Value {
    assert_eq!(job["publication"]["state"], state, "{}\n{}", job["publication"], job["reason"]);
    &job["publication"]
}

pub(crate) fn prompt_of(job: &Value) -> &str {
    job["steps"].as_array().unwrap().iter().find_map(|step| step["prompt"].as_str()).unwrap()
}
