//! The console as people use it, in real Chromium.

use super::browser::Browser;
use crate::fakes::web::{Server, Web};
use crate::lab::{Kind, Lab, Repo, assert_has, text};
use serde_json::json;

const ENTER: char = '\u{e007}';

#[test]
fn an_operator_runs_a_job_allows_its_host_reads_its_change_and_drains_its_node() {
    let (kind, mut browser) = (need!(Kind::host()), need!(Browser::start()));
    let (web, server) = (Web::new(kind), Server::plain("127.0.0.2", None));
    web.repo.job(&[], "true");
    browser.sign_in(&web.hub);
    browser.sees("h1", "Inbox");
    assert_eq!(browser.value("document.cookie"), "");

    browser.press("n");
    browser.sees("h1", "New job");
    let script = format!(
        r"printf '\033[32mgreen\033[0m\n1%%\r99%%\n'; until [ -e go ]; do sleep .1; done; rm go; echo la''ter; until curl -sf http://{}/key; do sleep .2; done; echo 'let answer = 42;' > new.rs; echo uno > a.txt",
        server.host
    );
    browser.click("label", "A command");
    browser.fill("command", &script);
    browser.click("summary", "timeout");
    browser.fill("timeout", "soon");
    browser.click("button", "Run the job");
    browser.sees(".fault", "Timeout: soon is not a duration");
    assert_eq!(browser.value("document.querySelector('[name=command]').value"), script);
    assert_eq!(browser.value("document.querySelector('[aria-invalid]').name"), "timeout");
    browser.fill("timeout", "10m");
    browser.click("button", "Run the job");

    browser.sees("#log .fg2", "green");
    browser.sees("#log", "99%");
    browser.sees("#place", "in the host sandbox");
    let (id, lines) =
        (web.latest_job(), "[...document.querySelectorAll('#log [data-at]')].map(line => line.textContent)");
    assert!(browser.value(lines).as_array().unwrap().contains(&json!("99%")));
    browser.value("window.isSamePage = true");
    web.node.let_go(&id);
    browser.sees("#log .section", "later");
    browser.sees(".notice", &format!("It was denied {}", server.host));
    assert_eq!(browser.value("window.isSamePage"), true);
    assert!(server.requests().is_empty());

    browser.click("button", "Allow");
    browser.sees("#contacts", "a rule names it now");
    browser.sees("#state", "succeeded");
    assert_eq!(server.requests().len(), 1);

    browser.click(".tabs a", "Changes");
    browser.sees(".diff .added .keyword", "let");
    browser.sees(".diff .removed", "one");
    browser.sees(".total", "2 files");
    browser.click(".tabs a", "Receipt");
    browser.sees(".notice.good", "Verified");
    browser.click(".tabs a", "Log");
    browser.fill("q", &format!("GREEN{ENTER}"));
    browser.sees("#matches [data-row]", "green");

    browser.open("/");
    browser.sees("#inbox [data-kind=result]", "printf");
    browser.press("gn");
    browser.click("a.title", "worker");
    browser.sees("#canary", "Read a file outside it");
    browser.click("button", "Drain");
    browser.sees("#state", "draining");
    web.hub.await_node("worker", "draining");
    // A change that is made elsewhere arrives by itself.
    web.hub.ok(&["node", "resume", "worker"]);
    browser.sees("#state", "ready");
    browser.click("button", "Host beside sandbox");
    browser.sees(".doctor", "PATH");
    browser.open("/audit");
    browser.sees(".audit li", "by console");

    browser.click("[aria-label='Sign out']", "");
    browser.sees("h1", "Sign in");
    browser.assert_no_errors();
}

#[test]
fn every_job_and_step_says_where_it_runs() {
    let (kind, mut browser, lab) = (need!(Kind::docker()), need!(Browser::start()), Lab::new());
    let hub = lab.hub();
    let _node = lab.node(&hub, "worker", kind, &["--allow-host", &hub.user_name()]);
    let repo = Repo::new(&hub, "repo");
    let file =
        "[[steps]]\ncommand = 'echo outside'\non = 'host'\n[[steps]]\ncommand = 'echo inside; sleep 600'\n";
    std::fs::write(lab.path("job.toml"), file).unwrap();
    let id = repo.ok(&["run", "--detach", "-f", lab.path("job.toml").to_str().unwrap()]);
    hub.await_log(&id, "inside");

    browser.follow(&hub.ok(&["console", &id]));
    browser.sees("#place [data-place=container]", "in a container");
    browser.sees("#place [data-place=unconfined]", "with host steps");
    browser.sees(".steps li:nth-child(1) [data-place=unconfined]", "on the host, unconfined");
    browser.sees(".steps li:nth-child(2) [data-place=container]", "in a container");
    browser.sees("#log .step", "on the host, unconfined");
    browser.sees("#terminal [data-place=unconfined]", "on the host");
    browser.sees("#terminal", "on the node's host, not in the job's container");
    assert_eq!(browser.value("document.querySelector('.notice.unconfined')"), json!(null));
    browser.open("/nodes/worker");
    browser.sees("#place", "in a container");
    browser.sees("#containers", "running");

    browser.open(&format!("/jobs/{id}"));
    browser.click("summary", "Cancel job");
    browser.click("button.danger", "Cancel job");
    browser.sees("#state", "cancelled");
    let unconfined = repo.job(&["--isolation", "host"], "true");
    browser.open(&format!("/jobs/{}/network", text(&unconfined["id"])));
    browser.sees(".notice.unconfined", "No sandbox");
    browser.sees("main", "neither limits nor sees its traffic");
    browser.open("/jobs");
    browser.sees(".jobs li:nth-child(1) [data-place=unconfined]", "on the host, unconfined");
    browser.sees(".jobs li:nth-child(2) [data-place=container]", "in a container");
    browser.assert_no_errors();
}

/// It would show as an element, a changed title, or a complaint from the security policy.
const MARKUP: &str =
    "\"></pre></title><img class=evil src=x onerror=document.title=1><script>document.title=1</script>";
/// A file's name has no slash.
const FILE_NAME: &str = "\"><img class=evil src=x onerror=document.title=1>.rs";

#[test]
fn markup_in_a_log_prompt_file_name_or_label_is_inert_and_a_viewer_is_offered_nothing() {
    let (kind, mut browser, lab) = (need!(Kind::host()), need!(Browser::start()), Lab::new());
    let label = format!("team={MARKUP}");
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &["--label", &label]);
    let said = json!({"type": "assistant", "message": {"content": [{"type": "text", "text": format!("said {MARKUP}")}]}});
    let prompt = format!(
        "asked {MARKUP}\nprintf '%s\\n' '{said}'; echo 'wrote {MARKUP}' > '{FILE_NAME}'; \
         until [ -e go ]; do sleep .1; done; rm go; printf 'live''ly %s\\n' '{MARKUP}' >&2"
    );
    let id = repo.ask("scripted", &["--label", &label], &prompt);
    let viewer = lab.reader(&hub, "reader", "viewer");
    browser.sign_in(&viewer);

    let is_inert = || {
        let found =
            "[document.querySelectorAll('.evil, main script').length, document.title.endsWith('Muster')]";
        assert_eq!(browser.value(found), json!([0, true]));
        assert_eq!(
            browser.value("document.querySelectorAll('main form[method=post], [href$=\"/new\"]').length"),
            0
        );
    };
    browser.open(&format!("/jobs/{id}/log"));
    browser.sees("#log", "said");
    is_inert();
    node.let_go(&id);
    browser.sees("#log", &format!("lively {MARKUP}"));
    browser.sees("#state", "succeeded");
    is_inert();
    let search = form_urlencoded::Serializer::new(String::new()).append_pair("q", MARKUP).finish();
    for (path, selector, shown) in [
        (format!("/jobs/{id}"), ".said:not(.prompt)", format!("said {MARKUP}")),
        (format!("/jobs/{id}/log?{search}"), "#matches [data-row]", MARKUP.to_owned()),
        (format!("/jobs/{id}/changes"), ".file summary", FILE_NAME.to_owned()),
        (format!("/jobs/{id}/changes"), ".diff .added", format!("wrote {MARKUP}")),
        (format!("/jobs/{id}/details"), ".chip", label.clone()),
        ("/jobs".to_owned(), ".title", format!("asked {MARKUP}")),
        ("/".to_owned(), "#inbox .title", format!("asked {MARKUP}")),
        ("/overview".to_owned(), ".timeline", format!("asked {MARKUP}")),
        ("/nodes".to_owned(), ".chip", label.clone()),
        ("/nodes/worker".to_owned(), ".chip", label.clone()),
    ] {
        browser.open(&path);
        browser.sees(selector, &shown);
        is_inert();
    }
    browser.assert_no_errors();

    // The page that is open finds out by itself.
    hub.ok(&["user", "revoke", "reader"]);
    browser.sees("h1", "Sign in");
}

#[test]
fn one_browser_keeps_two_consoles_apart_and_one_of_them_is_tunnelled() {
    let (mut browser, labs) = (need!(Browser::start()), [Lab::new(), Lab::new()]);
    let [near, far] = [labs[0].hub(), labs[1].hub()];
    let person = labs[1].person(&far, "remote", "submitter");
    let tunnel = person.begin(&["console", "--tunnel", "0"]);
    tunnel.await_output("tunnelled");
    let link = tunnel.stdout_so_far();
    assert!(!link.starts_with(&format!("{}/", text(&far.json(&["status"])["console"]["url"]))));

    browser.follow(link.trim());
    browser.sees(".who", "remote");
    browser.open("/jobs/new");
    browser.click("label", "A command");
    browser.fill("command", "echo through the tunnel");
    browser.click("summary", "Placement");
    browser.click("label", "Wait even if");
    browser.click("button", "Run the job");
    browser.sees("#why", "It waits for a node that suits it");
    far.ok(&["cancel", text(&far.json(&["jobs"])[0]["id"])]);
    browser.sees("#state", "cancelled");

    let tunnelled = browser.value("location.href");
    browser.sign_in(&near);
    browser.sees(".who", &near.user_name());
    browser.sees(".empty", "No nodes yet");
    browser.chromium.open(text(&tunnelled));
    browser.sees(".who", "remote");
    browser.assert_no_errors();
    tunnel.interrupt();
    assert_has(&tunnel.finish().exits(0).stderr, "Ctrl-C");
}
