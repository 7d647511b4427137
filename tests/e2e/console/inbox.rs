//! The morning after a night's work.

use super::browser::Browser;
use crate::fakes::forge::{Forge, Team};
use crate::fakes::stand_ins::Flavour;
use crate::lab::{Kind, Lab, Machine, Repo, assert_has, eventually, text, until};
use serde_json::{Value, json};
use std::collections::BTreeMap;

const DENIED: &str = "curl -sm 5 http://127.0.0.9:1/ > /dev/null";

/// Each entry's kind, by its title, which is the first line of its prompt.
fn kinds(hub: &Machine) -> BTreeMap<String, String> {
    let entries = hub.json(&["inbox"]);
    let title = |entry: &Value| text(&entry["title"]).trim_end_matches(" …").to_owned();
    entries.as_array().unwrap().iter().map(|entry| (title(entry), text(&entry["kind"]).to_owned())).collect()
}

/// Thirty jobs. Returns the id of each task by its title.
fn play_the_night(Team { hub, repo: app }: &Team) -> BTreeMap<&'static str, String> {
    let [tool, site] = ["tool", "site"].map(|name| Repo::made_by(hub, name, &format!("git init -q {name}")));
    let _ = (tool.commit("touch tool"), site.commit("touch site"));
    hub.muster_with_input(&["secret", "set", "KEY"], "a-long-secret-value").exits(0);
    let (publish, protected) =
        (["--publish", "pr"], "mkdir -p .github/workflows; echo step > .github/workflows/ci.yml");
    let tasks: [(&str, &Repo, &[&str], &str); 17] = [
        ("Approve", app, &publish, protected),
        ("Reject", app, &publish, protected),
        ("Review", app, &publish, "echo two > a.txt"),
        ("Close", app, &publish, "echo three > a.txt"),
        ("Branch", app, &["--publish", "branch"], "touch pushed"),
        (
            "Choose",
            &tool,
            &[],
            r#"spend 1; "$MUSTER_TOOL" ask Which 'spend 1; touch left' 'spend 1; touch right'"#,
        ),
        ("Say", &tool, &[], r#"spend 1; "$MUSTER_TOOL" ask What"#),
        ("Check", &tool, &["--check", "test -e mended", "--fix", "0"], "touch broken"),
        ("Budget", &tool, &["--max-cost", "0.05"], "spend 10; sleep 600"),
        ("Timeout", &tool, &["--timeout", "1s"], "sleep 600"),
        ("Leak", &tool, &["--secret", "KEY"], "echo $KEY > key.txt"),
        ("Denied", &site, &[], &format!("{DENIED}; touch offline")),
        ("Nothing", &site, &[], "true"),
        ("Result", &site, &[], "touch result"),
        ("Pulled", &site, &[], "touch pulled"),
        ("Mended", &site, &[], "exit 1"),
        ("Nowhere", &site, &["--queue", "--label", "gpu=yes"], "true"),
    ];
    let mut ids =
        BTreeMap::from(tasks.map(|(title, repo, flags, line)| {
            (title, repo.ask("scripted", flags, &format!("{title}\n{line}")))
        }));
    let variants = site.ask("scripted", &["--variants", "3"], "Variants\ntouch $MUSTER_JOB_ID");
    ids.insert("Variants", variants.lines().next().unwrap().to_owned());
    for repo in [app, &tool, &site] {
        (0..2).for_each(|_| drop(repo.detach(&[], "true")));
    }
    hub.ok(&["cancel", &tool.detach(&["--queue", "--label", "gpu=yes"], "true")]);
    site.pull(&hub.ended(&ids["Pulled"], "succeeded"));
    hub.ended(&ids["Mended"], "failed");
    site.pull(&hub.json(&["continue", &ids["Mended"], "touch mended"]));
    let retried = tool.run(&["--json"], "exit 3").json();
    hub.ok(&["dismiss", text(&hub.muster(&["retry", "--json", text(&retried["id"])]).json()["id"])]);
    ids
}

#[test]
fn the_inbox_has_exactly_what_needs_a_person_and_a_phone_clears_it() {
    let (lab, kind, mut browser) = (Lab::new(), need!(Kind::host()), need!(Browser::start()));
    let (forge, team) = crate::publishing::forges::team(&lab, kind, Flavour::Github);
    let (hub, ids) = (&team.hub, play_the_night(&team));
    let expected = [
        ("Approve", "approval"),
        ("Reject", "approval"),
        ("Review", "pull_request"),
        ("Close", "pull_request"),
        ("Choose", "question"),
        ("Say", "question"),
        ("Check", "failure"),
        ("Budget", "failure"),
        ("Timeout", "failure"),
        ("Leak", "secret"),
        ("Denied", "warning"),
        ("Nothing", "warning"),
        ("Result", "result"),
        ("Variants", "result"),
        ("Nowhere", "stuck"),
    ];
    let jobs = eventually("the night is over", || {
        let jobs = hub.json(&["jobs"]).as_array().unwrap().clone();
        let is_busy = |job: &&Value| {
            job["state"] == "running" || job["state"] == "queued" || job["publication"]["state"] == "pending"
        };
        (jobs.iter().filter(is_busy).count() == 1).then_some(jobs)
    });
    assert_eq!(
        (jobs.len(), kinds(hub)),
        (30, expected.map(|(title, kind)| (title.to_owned(), kind.to_owned())).into())
    );
    let entries = hub.json(&["inbox"]);
    let entry = |title: &str| {
        entries.as_array().unwrap().iter().find(|entry| text(&entry["title"]).starts_with(title)).unwrap()
    };
    for (title, repository, message, next) in [
        ("Approve", "team/app", ".github/workflows/ci.yml", "muster approve"),
        ("Review", "team/app", "1 file +1 -1", "muster diff"),
        ("Check", "tool", "test -e mended", "muster continue"),
        ("Denied", "site", "127.0.0.9", "muster continue"),
        ("Variants", "site", "3 results to review", "muster compare"),
        ("Nowhere", "site", "gpu", "muster why"),
    ] {
        assert_eq!(entry(title)["repository_name"], repository);
        assert_has(text(&entry(title)["message"]), message);
        assert_has(text(&entry(title)["next"]), next);
    }
    assert_eq!(lab.person(hub, "stranger", "submitter").json(&["inbox"]), json!([]));
    let count = |flags: &[&str]| hub.json(&[&["jobs"], flags].concat()).as_array().unwrap().len();
    assert_eq!(
        [
            count(&["--repo", "App"]),
            count(&["--repo", "tool", "--agent", "scripted"]),
            count(&["--cause", "label"])
        ],
        [7, 6, 0]
    );

    let phone = json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": true}});
    browser.chromium.call("/goog/cdp/execute", phone).unwrap();
    browser.sign_in(hub);
    browser.sees("#inbox", "Variants");
    let shown = browser.value("[...document.querySelectorAll('#inbox > li')].map(row => row.id.slice(6))");
    assert_eq!(shown, Value::from_iter(entries.as_array().unwrap().iter().map(|entry| entry["id"].clone())));
    assert_eq!(browser.value("[innerWidth, document.documentElement.scrollWidth]"), json!([390, 390]));

    let act = |title: &str, steps: &[(&str, &str)], typed: Option<&str>| {
        let row = format!("#entry-{}", text(&entry(title)["id"]));
        for (selector, label) in steps {
            if let Some(typed) = typed.filter(|_| *selector == "button") {
                browser.value(&format!(
                    "document.querySelector('{row} [open] textarea').value = {}",
                    json!(typed)
                ));
            }
            browser.click(&format!("{row} {selector}"), label);
        }
        let is_dealt_with = format!(
            "document.readyState === 'complete' && document.querySelector('{row}')?.dataset.kind !== {}",
            entry(title)["kind"]
        );
        until(&format!("{title} is dealt with"), || browser.value(&is_dealt_with) == true);
    };
    act("Choose", &[("button", "touch right")], None);
    act("Say", &[("summary", "Answer"), ("button", "Send")], Some("spend 1; touch said"));
    act("Check", &[("summary", "Continue"), ("button", "Send")], Some("touch mended"));
    act("Approve", &[("summary", "Approve"), ("button", "Approve")], None);
    ["Reject", "Close", "Variants"]
        .into_iter()
        .for_each(|title| act(title, &[("summary", "Reject"), ("button", "Reject")], None));
    act("Leak", &[("summary", "Remove"), ("button", "Remove")], None);
    act("Nowhere", &[("button", "Cancel job")], None);
    ["Budget", "Timeout", "Denied", "Nothing", "Result", "Review"]
        .into_iter()
        .for_each(|title| act(title, &[("button", "Dismiss")], None));

    let now =
        [("Approve", "pull_request"), ("Choose", "result"), ("Say", "result"), ("touch mended", "result")];
    until("the work has gone on", || {
        kinds(hub) == now.map(|(title, kind)| (title.to_owned(), kind.to_owned())).into()
    });
    for entry in hub.json(&["inbox"]).as_array().unwrap() {
        let row = format!("#entry-{}", text(&entry["id"]));
        browser.click(&format!("{row} button"), "Dismiss");
        until("it has left", || {
            browser.value(&format!("document.readyState === 'complete' && !document.querySelector('{row}')"))
                == true
        });
    }
    browser.sees(".empty", "Nothing needs you");
    browser.assert_no_errors();
    assert_eq!(hub.json(&["inbox"]), json!([]));
    hub.muster(&["approve", &ids["Reject"]]).exits(125).says("nothing of job");
    let closed = Vec::from_iter(
        forge.state().pulls.iter().filter(|pull| pull.is_closed).map(|pull| pull.title.clone()),
    );
    assert_eq!((forge.pulls("team/app").len(), &closed[..]), (3, &["Close".to_owned()][..]));
}
