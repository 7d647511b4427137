//! The audit log.

use crate::lab::{Lab, Machine, assert_has, grpc, text};
use muster_common::base::home::Daemon;
use muster_proto::v1::{OpenShell, ShellInput, shell_input};
use serde_json::{Value, json};

/// Every other call of the protocol must leave an entry.
const UNAUDITED: [(&str, &[&str]); 4] = [
    (
        "changes nothing",
        &[
            "*/Get*",
            "*/List*",
            "*/Read*",
            "*/Find*",
            "Jobs/Watch",
            "Jobs/Explain",
            "Jobs/TakeCheckpoint",
            "Fleet/Diagnose",
            "Console/Tunnel",
        ],
    ),
    ("is a report, and no wish", &["NodeLink/*", "Shell/Attach", "Events/Report*", "Enrolment/Renew"]),
    (
        "only brings the source for a submit",
        &["Repositories/Open", "Repositories/Push*", "Publishing/FetchTarget", "AgentContext/Upload"],
    ),
    ("is audited once its token is known to be good", &["Enrolment/Enrol"]),
];

fn matches(pattern: &str, name: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
}

fn entries(hub: &Machine, flags: &[&str]) -> Vec<Value> {
    hub.json(&[&["audit"], flags].concat()).as_array().unwrap().clone()
}

/// Oldest first, each as `ACTOR ACTION TARGET OUTCOME`.
fn lines(hub: &Machine, flags: &[&str]) -> Vec<String> {
    let line =
        |entry: &Value| ["actor", "action", "target", "outcome"].map(|field| text(&entry[field])).join(" ");
    entries(hub, flags).iter().rev().map(line).collect()
}

#[test]
fn every_call_that_changes_something_is_audited() {
    let lab = Lab::new();
    let hub = lab.hub();
    let leaver = lab.person(&hub, "leaver", "viewer");
    let (before, mut audited) = (entries(&hub, &[]).len(), 0);
    for (name, _) in grpc::calls() {
        let (service, method) = name.split_once('/').unwrap();
        let mut exempt =
            UNAUDITED.iter().flat_map(|(_, calls)| *calls).filter_map(|call| call.split_once('/'));
        if exempt.any(|(one, other)| matches(one, service) && matches(other, method)) {
            continue;
        }
        let open = ShellInput { message: Some(shell_input::Message::Open(OpenShell::default())) };
        let _ = grpc::block_on(async {
            let channel = grpc::channel(&grpc::login(if method == "LogOut" { &leaver } else { &hub }));
            if service == "Shell" {
                grpc::call(channel, &name, open).await
            } else {
                grpc::call(channel, &name, ()).await
            }
        });
        audited += 1;
        assert_eq!(
            entries(&hub, &[]).len(),
            before + audited,
            "{name} must use `audited`, or be listed in UNAUDITED"
        );
    }
    assert!(audited > 30, "{audited}");
}

#[test]
fn the_log_tells_who_did_what_and_how_it_ended() {
    let lab = Lab::new();
    let hub = lab.hub();
    let (dev, admin) = (lab.person(&hub, "dev", "submitter"), hub.user_name());
    lab.joined(&hub, "worker");
    let id = dev.detach(&["--no-repo", "--queue", "--env", "KEY=first-hidden-value"], "true");
    // The entry is in the job's own commit.
    hub.kill(Daemon::Hub);
    hub.start_hub();
    dev.ok(&["cancel", &id[..6]]);
    dev.muster(&["node", "drain", "worker"]).exits(125);
    dev.muster(&["audit"]).exits(125).says("needs the admin role");
    hub.muster(&["node", "drain", "nobody"]).exits(125);
    hub.muster_with_input(&["secret", "set", "KEY", "--user", "dev"], "second-hidden-value").exits(0);
    hub.ok(&["webhook", "add", "hook", "http://user:third-hidden-value@127.0.0.1:1/fourth-hidden-value"]);
    let token = hub.token(&["--role", "viewer"]);
    hub.muster(&["token", "revoke", &token]).exits(125);

    let by_dev = lines(&hub, &["--actor", "dev"]);
    assert!(["ok", "unknown"].map(|outcome| format!("dev job.submit {id} {outcome}")).contains(&by_dev[1]));
    assert_eq!(by_dev[0], "dev user.login dev ok");
    assert_eq!(by_dev[2..], [format!("dev job.cancel {id} ok"), "dev node.drain worker denied".to_owned()]);
    assert_eq!(
        lines(&hub, &["--action", "node"]),
        [
            "worker node.join worker ok",
            "dev node.drain worker denied",
            &format!("{admin} node.drain nobody refused")
        ]
    );
    assert_eq!(lines(&hub, &["--outcome", "denied", "--since", "1h"]).len(), 1);
    assert_eq!(lines(&hub, &["--target", &id[..8]]).len(), 2);
    assert_eq!(lines(&hub, &["--since", "2999-01-01"]), [""; 0]);
    let secret = entries(&hub, &["--action", "secret.set"]).remove(0);
    assert_eq!([&secret["target"], &secret["detail"], &secret["through"]], ["KEY", "users=dev", "grpc"]);

    let all = entries(&hub, &[]);
    let whole = json!(all).to_string();
    assert!(!whole.contains("hidden-value") && !whole.contains(&token[..30]), "{whole}");
    assert_eq!(entries(&hub, &["--limit", "3", "--before", &all[1]["id"].to_string()]), all[2..5]);
    let page = hub.muster(&["audit", "--limit", "2"]).exits(0).says(&format!("--before {}", all[1]["id"]));
    assert_has(&page.stdout, "token.revoke");
}
