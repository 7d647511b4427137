//! Nodes fall silent, and come back.

use crate::fakes::relay::Relay;
use crate::lab::{Kind, Lab, Machine, Repo, entries, eventually, sleepers, text, unique_sleep, until};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};

/// Long enough for a busy machine to renew it.
const LEASE: &str = "lease = '8s'";
const WAIT: &str = "until [ -e go ]; do sleep 0.05; done; rm go";

/// A hub, and a node named `worker` behind a relay.
fn relayed(lab: &Lab, kind: Kind, settings: &str) -> (Machine, Machine, Relay, Repo) {
    lab.machine("hub").configure(settings);
    let hub = lab.hub();
    let (node, relay) = lab.joined_through_relay(&hub, "worker");
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    let repo = Repo::new(&hub, "repo");
    (hub, node, relay, repo)
}

fn with_late_work(hub: &Machine, id: &str) -> Value {
    eventually("the late work has come", || {
        Some(hub.json(&["show", id])).filter(|job| job["side_branches"] != json!([]))
    })
}

#[test]
fn without_retries_a_job_behind_a_frozen_link_runs_on_and_comes_back_from_lost() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, relay, repo) = relayed(&lab, kind, "lease = '1s'");
    let id = repo.detach(
        &[],
        &format!("echo one > early; echo before; {WAIT}; echo after; {WAIT}; echo two > late; exit 3"),
    );
    hub.await_log(&id, "before");
    hub.ok(&["diff", &id]);
    relay.freeze();
    node.let_go(&id);
    hub.await_node("worker", "offline");
    hub.muster(&["wait", &id]).exits(125).says("did not come back within the lease");
    assert_eq!(hub.muster(&["logs", &id]).says("is cut short").stdout, "before\n");
    assert_eq!(repo.ok(&["pull", &id]), format!("muster/{id}-checkpoint"));
    assert_eq!(repo.shell(&format!("git show muster/{id}-checkpoint:early")), "one");

    relay.heal();
    hub.await_job(&id, "running");
    node.let_go(&id);
    let (job, log) = (hub.muster(&["wait", "--json", &id]).exits(3).json(), hub.muster(&["logs", &id]));
    assert_eq!((&job["attempt"], &job["checkpoint"]), (&json!(1), &Value::Null));
    assert_eq!((log.stdout.as_str(), log.stderr.contains("cut short")), ("before\nafter\n", false));
    assert_eq!(repo.changes(&job), ["A early", "A late"]);
    node.await_clean();
}

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    with_retries_the_supervisor_kills_a_job_before_its_next_attempt_and_its_work_comes_later
);

fn with_retries_the_supervisor_kills_a_job_before_its_next_attempt_and_its_work_comes_later(kind: Kind) {
    let (lab, seconds) = (Lab::new(), unique_sleep());
    lab.machine("worker").configure("grace = '1h'");
    let (hub, node, _relay, repo) = relayed(&lab, kind, LEASE);
    let first = format!("trap '' TERM; echo ready; {WAIT}; echo late | tee late; sleep {seconds}");
    let id = repo
        .detach(&["--retries", "1"], &format!("if [ $MUSTER_ATTEMPT = 1 ]; then {first}; fi; touch second"));
    hub.await_log(&id, "ready");
    lab.node(&hub, "spare", kind, &[]);
    node.let_go(&id);
    until("it sleeps", || sleepers(&seconds) == 1);
    node.kill(Daemon::Node);
    until("the next attempt is placed", || hub.json(&["show", &id])["attempt"] == 2);
    assert_eq!(sleepers(&seconds), 0);
    let retried = hub.await_job(&id, "succeeded");
    hub.muster(&["logs", &id]).says("the log of attempt 1 is cut short");

    node.start_node(&kind.flags());
    let job = with_late_work(&hub, &id);
    assert_eq!((&job["state"], &job["result_commit"]), (&retried["state"], &retried["result_commit"]));
    assert_eq!(repo.changes(&job), ["A second"]);
    let events = hub.json(&["events", "--topic", "jobs.status"]);
    assert_eq!(
        events.as_array().unwrap().iter().filter(|event| event["data"]["state"] == "succeeded").count(),
        1
    );
    assert_eq!(repo.shell(&format!("git show muster/{id}-attempt1:late")), "late");
    let log = hub.muster(&["logs", &id]);
    assert_eq!((log.stdout.as_str(), log.stderr.contains("cut short")), ("ready\nlate\n", false));
    node.await_clean();
}

#[test]
fn no_step_starts_past_the_lease() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, relay, repo) = relayed(&lab, kind, LEASE);
    let setup = format!("touch first; echo ready; [ $MUSTER_ATTEMPT = 2 ] || {{ {WAIT}; }}");
    let id = repo.detach(&["--retries", "1", "--setup", &setup], "touch second");
    hub.await_log(&id, "ready");
    lab.node(&hub, "spare", kind, &[]);
    node.kill(Daemon::Node);
    relay.cut();
    node.let_go(&id);
    hub.await_job(&id, "succeeded");

    node.start_node(&kind.flags());
    until("the step is held back", || {
        let log = std::fs::read_to_string(node.home().log_file(Daemon::Node)).unwrap();
        log.rsplit("picking up").next().unwrap().contains("waits for the hub to renew its lease")
    });
    relay.heal();
    let job = with_late_work(&hub, &id);
    repo.pull(&job);
    assert_eq!(repo.shell(&format!("git diff --name-only HEAD muster/{id}-attempt1")), "first");
}

#[test]
fn a_lease_is_renewed_across_restarts_of_the_hub_and_the_daemon() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, _relay, repo) = relayed(&lab, kind, "lease = '15s'");
    let id = repo.detach(&["--retries", "1"], &format!("echo ready; sleep 16; echo outlived; {WAIT}"));
    hub.await_log(&id, "ready");
    hub.kill(Daemon::Hub);
    node.kill(Daemon::Node);
    hub.start_hub();
    node.start_node(&kind.flags());
    hub.await_log(&id, "outlived");
    node.let_go(&id);
    assert_eq!(hub.await_job(&id, "succeeded")["attempt"], 1);
}

#[test]
fn a_job_that_a_long_outage_of_the_hub_has_stopped_goes_on_from_its_tree() {
    let (kind, lab, seconds) = (need!(Kind::host()), Lab::new(), unique_sleep());
    let (hub, node, _relay, repo) = relayed(&lab, kind, LEASE);
    let id = repo.detach(
        &["--retries", "1"],
        &format!("echo $MUSTER_ATTEMPT >> runs; [ $MUSTER_ATTEMPT = 2 ] || sleep {seconds}"),
    );
    until("it sleeps", || sleepers(&seconds) == 1);
    hub.kill(Daemon::Hub);
    until("it is stopped", || sleepers(&seconds) == 0);
    hub.configure("lease = '5m'");
    hub.start_hub();
    let job = hub.await_job(&id, "succeeded");
    assert_eq!((repo.file(&job, "runs").as_str(), &job["side_branches"]), ("1\n2", &json!([])));
    node.await_clean();
}

on_both_executors!(after_a_reboot_the_tree_comes_back_and_a_retry_goes_on_from_it);

fn after_a_reboot_the_tree_comes_back_and_a_retry_goes_on_from_it(kind: Kind) {
    let (lab, seconds) = (Lab::new(), unique_sleep());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let script = format!("if [ -e half ]; then touch whole; else touch half; exec sleep {seconds}; fi");
    let id = repo.detach(&[], &script);
    until("it sleeps", || sleepers(&seconds) == 1);
    node.kill(Daemon::Node);
    kill_supervisor_of(&seconds);
    node.start_node(&kind.flags());
    let lost = hub.muster(&["wait", "--json", &id]).exits(125).json();
    assert_eq!((&lost["state"], repo.changes(&lost)), (&json!("lost"), vec!["A half".to_owned()]));
    hub.muster(&["logs", &id]).says("may be cut short");

    let retried = repo.json(&["retry", &id]);
    assert_eq!(repo.changes(&retried), ["A half", "A whole"]);
    let afresh = text(&repo.json(&["retry", &id, "--afresh", "--detach"])["id"]).to_owned();
    until("it starts over", || sleepers(&seconds) == 1);
    hub.muster(&["cancel", &afresh]);
    assert_eq!(repo.changes(&lost), ["A half"]);
    node.await_clean();
}

/// It is the first process of the job's namespace, so all the others die with it.
fn kill_supervisor_of(seconds: &str) {
    let read =
        |process: &std::path::Path, name| std::fs::read_to_string(process.join(name)).unwrap_or_default();
    let mut processes = entries("/proc".as_ref()).into_iter();
    let sleeper =
        processes.find(|process| read(process, "cmdline") == format!("sleep\0{seconds}\0")).unwrap();
    let parent =
        read(&sleeper, "status").lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok());
    let parent = rustix::process::Pid::from_raw(parent.unwrap()).unwrap();
    rustix::process::kill_process(parent, rustix::process::Signal::KILL).unwrap();
    until("the job is dead", || sleepers(seconds) == 0);
}
