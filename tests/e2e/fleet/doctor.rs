//! `muster doctor`, and jobs that fail because the sandbox is not the host.

use crate::lab::{Blocked, Kind, Lab, Machine, assert_has, set_mode, text};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};
use std::path::PathBuf;

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    the_daemons_host_is_shown_beside_its_sandbox_with_no_secret,
    a_job_that_fails_for_a_difference_says_so,
);

const HIDDEN: &str = "never-to-be-shown";

/// An enrolled node whose daemon alone has a folder of tools, a cache, and credentials.
fn furnished(lab: &Lab, hub: &Machine) -> (Machine, PathBuf) {
    let (node, tools) = (lab.joined(hub, "worker"), lab.path("tools"));
    std::fs::create_dir(&tools).unwrap();
    for (name, script) in [
        ("cargo", "echo \"cargo 0.4.2 with $DEPLOY_TOKEN\""),
        ("house-linter", "echo linted"),
        ("claude", "touch \"$HOME/agent-was-started\""),
    ] {
        // Not written by this process, whose other threads fork and would keep the file busy.
        node.with_env("SCRIPT", script)
            .shell(&format!("printf '#!/bin/sh\\n%s\\n' \"$SCRIPT\" > {}/{name}", tools.display()));
        set_mode(&tools.join(name), 0o755);
    }
    set_mode(&tools, 0o755);
    node.shell(&format!("mkdir .npm; echo 'password {HIDDEN}' > .netrc"));
    let daemon =
        node.with_env("PATH", &format!("{}:/usr/bin:/bin", tools.display())).with_env("DEPLOY_TOKEN", HIDDEN);
    (daemon, tools)
}

#[track_caller]
fn row<'a>(diagnosis: &'a Value, topic: &str, name: &str) -> &'a Value {
    let found =
        diagnosis["rows"].as_array().unwrap().iter().find(|row| row["topic"] == topic && row["name"] == name);
    found.unwrap_or_else(|| panic!("no {topic} {name} in {diagnosis:#}"))
}

fn the_daemons_host_is_shown_beside_its_sandbox_with_no_secret(kind: Kind) {
    let lab = Lab::new();
    let hub = lab.hub();
    let (node, tools) = furnished(&lab, &hub);
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let node = node.with_env("http_proxy", &format!("http://{HIDDEN}:{HIDDEN}@{address}"));
    node.configure(&format!(
        "upstream_proxy = 'http://ci:{HIDDEN}@{address}'\negress_ceiling = ['*.example.com']"
    ));
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");

    let found = hub.json(&["doctor", "--node", "worker"]);
    assert_eq!((&found["node"], &found["problems"]), (&json!("worker"), &json!([])));
    assert_has(text(&found["sandbox"]), kind.posture());
    let cargo = row(&found, "tool", "cargo");
    assert_eq!(cargo["host"], format!("0.4.2 at {}/cargo", tools.display()));
    assert_has(text(&cargo["next_step"]), if kind == Kind::Host { "`toolchains`" } else { "in the image" });
    let git = row(&found, "tool", "git");
    let version = hub.job(&["--no-repo"], "git --version");
    let version = hub.ok(&["logs", text(&version["id"])]).replace("git version ", "");
    assert_has(text(&git["sandbox"]), &version);
    assert_has(text(&row(&found, "tool", "claude")["host"]), "/tools/claude");
    assert!(!node.user_home.join("agent-was-started").exists());
    assert_has(text(&row(&found, "path", "PATH")["host"]), tools.to_str().unwrap());
    for (name, flag) in [("uid", "-u"), ("gid", "-g")] {
        let (found, id) = (row(&found, "user", name), format!("id {flag}"));
        assert_eq!(found["host"], node.shell(&id));
        assert_eq!(found["sandbox"], hub.run(&["--no-repo"], &id).stdout.trim());
    }
    for (topic, name) in [("cache", "npm"), ("credential", "DEPLOY_TOKEN"), ("credential", "~/.netrc")] {
        let found = row(&found, topic, name);
        assert!(
            found["host"].is_string() && found["sandbox"].is_null() && found["next_step"].is_string(),
            "{found}"
        );
    }
    let proxy = row(&found, "network", "proxy");
    assert_eq!(proxy["host"], format!("http_proxy=http://{address}"));
    assert_has(text(&proxy["sandbox"]), &format!("then {address}"));
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err(), "the survey used the proxy");
    assert_eq!(row(&found, "network", "routes")["sandbox"], "loopback only");
    assert_eq!(row(&found, "network", "egress_ceiling")["sandbox"], "*.example.com");

    // On the node's machine nobody is logged in, and the shell has none of the daemon's variables.
    let mut shell = node.clone();
    shell.env.clear();
    let table = shell.ok(&["doctor"]);
    ["HOST", "SANDBOX", "0.4.2", "DEPLOY_TOKEN", "Differences:"]
        .iter()
        .for_each(|word| assert_has(&table, word));
    assert!(!format!("{table}{found}").contains(HIDDEN), "{table}{found}");

    let for_others = lab.person(&hub, "dev", "submitter").ok(&["doctor", "--node", "worker"]);
    assert!(for_others.contains("0.4.2") && !for_others.contains("DEPLOY_TOKEN"), "{for_others}");
    node.await_clean();
}

fn a_job_that_fails_for_a_difference_says_so(kind: Kind) {
    let lab = Lab::new();
    let hub = lab.hub();
    let (node, tools) = furnished(&lab, &hub);
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    let (tool, place) =
        if kind == Kind::Host { ("house-linter", "the sandbox") } else { ("cargo", "this image") };
    let missing = format!("`{tool}` is on the host but not in {place}; ");
    hub.muster(&["run", "--no-repo", "--", tool]).exits(127).says(&missing);
    hub.muster(&["run", "--no-repo", "--", "env", tool]).exits(127).says(&missing);
    let job = hub.run(&["--no-repo", "--json"], &format!("{tool} || exit 3")).exits(3).json();
    assert_has(text(&job["reason"]), &missing);
    hub.run(&["--no-repo"], "mkdir /usr/extra").exits(1).says("read-only in the sandbox");
    for (script, code) in [("no-such-tool", 127), (&format!("{tool}; true"), 0)] {
        let said = hub.run(&["--no-repo"], script).exits(code).stderr;
        assert!(said.contains("not found") && !said.contains("is on the host"), "{said}");
    }

    if kind == Kind::Host {
        hub.run(&["--no-repo"], tool).says(&format!("add {} to the node's `toolchains`", tools.display()));
        node.kill(Daemon::Node);
        hub.await_node("worker", "offline");
        node.configure(&format!("toolchains = [{tools:?}]"));
        node.start_node(&kind.flags());
        hub.await_node("worker", "ready");
        assert_eq!(hub.run(&["--no-repo"], tool).exits(0).stdout, "linted\n");
        assert_eq!(
            row(&hub.json(&["doctor", "--node", "worker"]), "tool", "cargo")["next_step"],
            Value::Null
        );
    }
}

#[test]
fn a_node_that_cannot_be_examined_or_cannot_confine_gets_a_next_step() {
    let lab = Lab::new();
    let hub = lab.hub();
    hub.muster(&["doctor"]).exits(125).says("holds no node; `muster up`");
    hub.muster(&["doctor", "--node", "nobody"]).exits(125).says("no node is named nobody");
    let (mut node, _) = furnished(&lab, &hub);
    node.muster(&["doctor"]).exits(125).says("is not running; start it with");
    hub.muster(&["doctor", "--node", "worker"]).exits(125).says("does not answer");

    let no_engine = node.with_env("DOCKER_HOST", &format!("unix://{}", lab.path("no-engine").display()));
    no_engine.start_node(&["--executor", "docker", "--image", "unused"]);
    hub.await_node("worker", "quarantined");
    let found = node.muster(&["doctor", "--json"]).exits(1).json();
    assert_has(text(&found["problems"][0]), "it is quarantined");
    assert_has(text(&found["problems"][1]), "no-engine");
    assert_has(text(&row(&found, "tool", "cargo")["host"]), "0.4.2");

    node.kill(Daemon::Node);
    hub.await_node("worker", "offline");
    node.blocked = Some(Blocked::UserNamespaces);
    node.start_node(&["--executor", "host"]);
    hub.await_node("worker", "ready");
    let found = node.muster(&["doctor", "--json"]).exits(1).json();
    assert_eq!(found["sandbox"], Value::Null);
    assert_has(text(&found["problems"][0]), "it has no sandbox");
}
