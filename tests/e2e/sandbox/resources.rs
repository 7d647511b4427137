//! No job and no caller can take what the others need.

use crate::lab::api::Api;
use crate::lab::{Kind, Lab, Machine, Repo, Running, assert_has, components, text};
use serde_json::json;
use std::io::{BufRead, BufReader, Write};

const HOG: &str =
    "awk 'BEGIN { text = \"x\"; while (length(text) < 400000000) text = text text; system(\"sleep 60\") }'";

on_both_executors!(memory_and_processes_are_limited_by_default);

fn memory_and_processes_are_limited_by_default(kind: Kind) {
    let lab = Lab::new();
    limits_hold(&lab, lab.machine("worker"), kind, "");
}

#[test]
fn without_a_cgroup_the_supervisor_holds_the_limits() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub =
        limits_hold(&lab, lab.machine_of("worker", components::ordinary_user()), kind, "cgroups = false");
    assert_eq!(hub.json(&["node", "show", "worker"])["evidence"]["limited_by"], "supervisor");
    hub.run(&["--no-repo", "--cpus", "1"], "true").exits(125).says("cannot enforce --cpus");
}

fn limits_hold(lab: &Lab, node: Machine, kind: Kind, settings: &str) -> Machine {
    let hub = lab.hub();
    node.configure(&format!("memory = '200MiB'\nmax_processes = 60\nslots = 2\n{settings}"));
    node.ok(&["node", "join", &hub.token(&["--role", "node"]), "--name", "worker"]);
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    assert_has(&hub.ok(&["node", "show", "worker"]), "limited by");
    let neighbour = hub.detach(&["--no-repo"], "echo ready; until [ -e go ]; do sleep 0.05; done");
    hub.await_log(&neighbour, "ready");

    hub.run(&["--no-repo"], HOG).exits(137).says("memory");
    hub.run(&["--no-repo", "--memory", "50MiB"], &HOG.replace("400", "100")).exits(137).says("memory");
    let filled =
        hub.run(&["--no-repo"], "head -c 300000000 /dev/zero > /dev/shm/big || wc -c < /dev/shm/big");
    assert_eq!(filled.exits(0).stdout.trim(), (75 << 20).to_string());
    let forks = hub.run(&["--no-repo"], "for count in $(seq 100); do sleep 60 & echo $count; done").stdout;
    assert!((20..=60).contains(&forks.lines().count()), "{forks}");

    node.let_go(&neighbour);
    hub.ended(&neighbour, "succeeded");
    hub
}

#[test]
fn an_agent_job_has_a_cap_and_a_timeout_unless_it_or_the_hub_says_otherwise() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (_, _, repo) = lab.scripted_fleet(kind, "agent_timeout = '2h'\nagent_max_tokens = 5000", &[]);
    let run = |flags: &[&str], prompt: &str| {
        repo.muster(&[&["run", "--agent", "scripted"], flags, &[prompt]].concat())
    };
    repo.shell("echo 'max_cost = 1' > .muster.toml");
    run(&[], "spend 1100; sleep 60")
        .exits(123)
        .says("it stops at $10.00 or 2h")
        .says(".muster.toml is not committed");
    run(&["--max-cost", "20"], "spend 1100").exits(0);
    let unpriced = json!({"type": "assistant", "message": {"id": "m", "model": "mine", "usage": {"input_tokens": 0, "output_tokens": 6000}}});
    run(&[], &format!("echo '{unpriced}'; spend 1; sleep 60")).exits(123).says("tokens");
    assert_eq!(repo.job(&[], "true")["limits"]["timeout_seconds"], json!(null));
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn one_person_has_a_share_of_the_streams_and_of_the_queue() {
    let lab = Lab::new();
    let hub = lab.hub();
    let (greedy, other) = (lab.person(&hub, "greedy", "submitter"), lab.person(&hub, "other", "submitter"));
    let api = Api::of(&greedy, "submitter");
    let follow = |_| {
        let address = api.url.trim_start_matches("http://").trim_end_matches('/');
        let mut stream = std::net::TcpStream::connect(address).unwrap();
        write!(
            stream,
            "GET /api/v1/events?follow=true HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {}\r\n\r\n",
            api.token
        )
        .unwrap();
        let mut status = String::new();
        BufReader::new(&stream).read_line(&mut status).unwrap();
        (stream, status)
    };
    let followers: Vec<_> = (0..520).map(follow).collect();
    assert_eq!(followers.iter().filter(|(_, status)| status.contains("200")).count(), 256);
    assert_eq!(api.with_token("").fetch("/healthz", &[]).status, 200);

    let large = json!({"command": vec!["x".repeat(100_000); 10], "queue": true});
    std::fs::write(greedy.folder.join("job.json"), large.to_string()).unwrap();
    let refusal = (0..100)
        .map(|_| api.call("POST /jobs", &["--data-binary", "@job.json"]))
        .find(|answer| answer.status != 200);
    assert_has(&refusal.unwrap().body, "the queue is full");
    other.detach(&["--no-repo", "--queue"], "true");
}

#[test]
fn what_is_too_large_is_refused() {
    let lab = Lab::new();
    let hub = lab.hub();
    for arguments in [
        &["webhook", "add", "hook", "-"][..],
        &["login", "-"],
        &["secret", "set", "KEY"],
        &["run", "-f", "-"],
    ] {
        let mut command = hub.command(arguments);
        command.stdin(std::fs::File::open("/dev/zero").unwrap());
        assert!([2, 125].contains(&Running::start(command).finish().code), "{arguments:?}");
    }
    let file = format!("no_repo = true\nqueue = true\ncommand = ['echo', '{}']", "x".repeat(200_000));
    std::fs::write(hub.folder.join("job.toml"), file).unwrap();
    hub.muster(&["run", "-f", "job.toml"]).exits(2).says("128 KiB");
    std::fs::write(hub.folder.join("job.json"), json!({"k".repeat(1_000_000): 1}).to_string()).unwrap();
    let answer = Api::of(&hub, "admin").call("POST /jobs", &["--data-binary", "@job.json"]).json(400);
    assert!(text(&answer["error"]["message"]).len() < 1000);
}

#[test]
fn a_slow_remote_and_a_sweep_hold_up_no_other_submit() {
    let lab = Lab::new();
    let (hub, silent) = (lab.hub(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("https://{}/app.git", silent.local_addr().unwrap());
    let slow = hub.begin(&["run", "--queue", "--repo", &url, "--", "true"]);
    let fetch = silent.accept().unwrap();
    hub.ok(&["gc"]);
    Repo::new(&hub, "repo").detach(&["--queue"], "true");
    drop((fetch, silent));
    slow.finish().exits(125).says("cannot fetch");
}
