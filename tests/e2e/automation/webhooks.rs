//! Webhooks, against receivers on loopback.

use crate::fakes::http::{self, Request, Tls};
use crate::lab::{Lab, Machine, assert_has, components, eventually, files_containing, text, until};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};

/// Answers with whatever status it was last given, and remembers each request beside that status.
#[derive(Clone)]
struct Receiver {
    port: u16,
    state: Arc<Mutex<State>>,
}

struct State {
    status: &'static str,
    requests: Vec<(&'static str, Request)>,
}

impl Receiver {
    fn start(tls: Option<&Tls>) -> Self {
        let state = Arc::new(Mutex::new(State { status: "200 OK", requests: Vec::new() }));
        let shared = state.clone();
        let port = http::serve(tls, move |request, out| {
            let mut state = shared.lock().unwrap();
            let status = state.status;
            state.requests.push((status, request));
            http::respond(out, status, &["Location: /elsewhere"], b"");
        });
        Self { port, state }
    }

    fn url(&self) -> String {
        format!("http://127.0.0.1:{}/a-hidden-path", self.port)
    }

    fn answer(&self, status: &'static str) {
        self.state.lock().unwrap().status = status;
    }

    /// Waits until it has answered at least so many requests with this status.
    fn answered(&self, status: &str, count: usize) -> Vec<Request> {
        eventually(&format!("{count} requests got {status}"), || {
            let requests = self.state.lock().unwrap().requests.clone();
            let found: Vec<_> = requests.into_iter().filter(|it| it.0 == status).map(|it| it.1).collect();
            (found.len() >= count).then_some(found)
        })
    }
}

fn body(request: &Request) -> Value {
    serde_json::from_slice(&request.body).unwrap()
}

fn queue_job(hub: &Machine) -> String {
    hub.detach(&["--no-repo", "--queue"], "true")
}

fn progress(hub: &Machine) -> Value {
    hub.json(&["webhook", "list"])[0].clone()
}

#[test]
fn events_arrive_signed_and_in_order_though_the_receiver_fails_and_the_hub_crashes() {
    let (python, lab, receiver) =
        (need!(components::python_with_webhooks()), Lab::new(), Receiver::start(None));
    let hub = lab.hub();
    queue_job(&hub);
    let secret = hub.ok(&["webhook", "add", "ci", &receiver.url()]);
    receiver.answer("503 Service Unavailable");
    let id = queue_job(&hub);
    hub.ok(&["cancel", &id]);
    let failed = receiver.answered("503 Service Unavailable", 2);
    assert_has(text(&progress(&hub)["last_error"]), "answered 503");
    hub.kill(Daemon::Hub);
    hub.start_hub();
    receiver.answer("200 OK");
    let taken = receiver.answered("200 OK", 2);
    assert_eq!(taken.iter().map(body).collect::<Value>(), hub.json(&["events", "--after", "1"]));
    assert_eq!(taken[0].header("webhook-id"), failed[0].header("webhook-id"));
    assert_ne!(taken[0].header("webhook-id"), taken[1].header("webhook-id"));
    until("the deliveries are counted", || progress(&hub)["delivered"] == 2);
    assert_eq!(progress(&hub)["last_error"], Value::Null);

    let verify = "import json, sys, standardwebhooks as s; s.Webhook(sys.argv[1]).verify(sys.argv[2], dict(json.loads(sys.argv[3])))";
    let (headers, sent) = (json!(taken[0].headers).to_string(), String::from_utf8_lossy(&taken[0].body));
    components::output_of(&python, &["-c", verify, &secret, &sent, &headers]).unwrap();
    let altered =
        components::output_of(&python, &["-c", verify, &secret, &sent.replace("queued", "failed"), &headers]);
    assert_has(&altered.unwrap_err(), "No matching signature");
    for hidden in [&secret["whsec_".len()..], "a-hidden-path"] {
        assert_eq!(files_containing(&hub.state, hidden.as_bytes()).len(), 0);
        assert!(!hub.ok(&["webhook", "list", "--json"]).contains(hidden));
    }
}

#[test]
fn a_chat_hears_what_has_truly_become_of_a_job() {
    let (lab, kind, chat) = (Lab::new(), need!(crate::lab::Kind::host()), Receiver::start(None));
    let (_forge, team) =
        crate::publishing::forges::team(&lab, kind, crate::fakes::stand_ins::Flavour::Gitlab);
    team.hub.ok(&["webhook", "add", "chat", &chat.url(), "--format", "slack"]);
    let job = team.propose(&[], "Change the CI\necho step > .gitlab-ci.yml");
    let (id, said) = (text(&job["id"]), |count: usize| {
        text(&body(&chat.answered("200 OK", count)[count - 1])["text"]).to_owned()
    });
    for expected in
        ["“Change the CI …” in team/tools/app: ", "awaits approval", ".gitlab-ci.yml", &format!("/jobs/{id}")]
    {
        assert_has(&said(1), expected);
    }
    assert!(!said(1).contains("succeeded"));

    let url = team.hub.ok(&["approve", id]);
    assert_has(
        &said(2),
        &format!("succeeded, and its pull request is ready for review: 1 file +1 -0; see {url}"),
    );
    team.repo.ask("scripted", &[], "spend 1; $MUSTER_TOOL ask 'Which colour?'");
    assert_has(&said(3), "asks: Which colour?");
    assert_has(&team.hub.ok(&["reject", &url]), &format!("and closed {url}"));
    assert_eq!(team.hub.json(&["show", id])["publication"]["pull_request"], "closed");
}

#[test]
fn a_test_message_tells_what_is_wrong_with_a_receiver() {
    let (lab, tls) = (Lab::new(), Tls::new());
    let (hub, plain, secure) = (lab.hub(), Receiver::start(None), Receiver::start(Some(&tls)));
    hub.muster(&["webhook", "add", "bad", "ftp://127.0.0.1/"]).exits(2).says("not a URL for a webhook");
    hub.muster(&["webhook", "add", "bad", &plain.url(), "--topic", "nodes.status", "--state", "failed"])
        .exits(2)
        .says("`failed` is not a state of these topics");
    hub.ok(&["webhook", "add", "plain", &plain.url()]);
    hub.muster(&["webhook", "add", "plain", &plain.url()]).exits(125).says("named plain already");
    hub.ok(&["webhook", "test", "plain"]);
    assert_eq!(body(&plain.answered("200 OK", 1)[0])["topic"], "test");
    plain.answer("307 Temporary Redirect");
    hub.muster(&["webhook", "test", "plain"]).exits(125).says("follows no redirect");
    assert_eq!(plain.state.lock().unwrap().requests.len(), 2);

    hub.ok(&["webhook", "add", "secure", &secure.url().replace("http", "https")]);
    hub.muster(&["webhook", "test", "secure"]).exits(125).says("`extra_ca`");
    hub.kill(Daemon::Hub);
    std::fs::write(lab.path("authority.pem"), &tls.authority_pem).unwrap();
    hub.configure(&format!("extra_ca = [{:?}]", lab.path("authority.pem")));
    hub.start_hub();
    hub.ok(&["webhook", "test", "secure"]);
}
