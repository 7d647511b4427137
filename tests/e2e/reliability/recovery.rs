//! Daemons die, and jobs carry on.

use crate::lab::{Kind, Lab, Repo, entries, text, until};
use muster_common::base::home::Daemon;
use serde_json::json;

const WAIT_FOR_GO: &str =
    "echo before; until [ -e go ]; do sleep 0.05; done; rm go; echo after; echo work > new; exit 3";

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    a_new_daemon_reattaches_and_reports_the_true_exit_code,
    #[ignore = "slow; tests/run --full runs it"]
    an_upgrade_ends_no_job
);

fn an_upgrade_ends_no_job(kind: Kind) {
    let lab = Lab::new();
    let hub = lab.hub();
    let (node, repo) = (lab.joined(&hub, "worker"), Repo::new(&hub, "repo"));
    node.with_own_build(&lab.path("muster")).start_node(&kind.flags());
    hub.await_node("worker", "ready");
    let id = repo.detach(&["--check", "grep work new"], &WAIT_FOR_GO.replace("exit 3", "true"));
    hub.await_log(&id, "before");
    let upgraded = node.with_own_build(&lab.path("muster"));
    node.kill(Daemon::Node);
    hub.await_node("worker", "offline");
    upgraded.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    node.let_go(&id);
    assert_eq!(hub.ended(&id, "succeeded")["attempt"], 1);
    assert_eq!(hub.ok(&["logs", &id]), "before\nafter\nwork");
    node.await_clean();
}

#[test]
fn a_daemon_sweeps_its_own_orphans_and_no_other_nodes_containers() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let neighbour = lab.node(&hub, "neighbour", kind, &[]);
    let [orphan, other] = ["worker", "neighbour"].map(|name| repo.detach(&["--node", name], WAIT_FOR_GO));
    [&orphan, &other].iter().for_each(|id| hub.await_log(id, "before"));
    node.kill(Daemon::Node);
    node.shell("rm -r $MUSTER_HOME/node/attempts/*");
    node.start_node(&kind.flags());
    hub.muster(&["wait", &orphan]).exits(125).says("came back without the job");
    until("the orphan is gone", || node.containers().is_empty());
    neighbour.let_go(&other);
    hub.muster(&["wait", &other]).exits(3);
}

fn a_new_daemon_reattaches_and_reports_the_true_exit_code(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &["--slots", "3"]);
    let [ends_meanwhile, ends_later, cancelled] = [(); 3].map(|()| repo.detach(&[], WAIT_FOR_GO));
    [&ends_meanwhile, &ends_later, &cancelled].iter().for_each(|id| hub.await_log(id, "before"));
    node.kill(Daemon::Node);
    hub.await_node("worker", "offline");
    node.let_go(&ends_meanwhile);
    until("the job has ended by itself", || node.tree_of(&ends_meanwhile).join("new").exists());
    hub.ok(&["cancel", "--detach", &cancelled]);

    node.start_node(&kind.flags());
    hub.muster(&["wait", &cancelled]).exits(130);
    node.let_go(&ends_later);
    for id in [ends_meanwhile, ends_later] {
        let job = hub.muster(&["wait", "--json", &id]).exits(3).json();
        assert_eq!((hub.ok(&["logs", &id]).as_str(), &job["attempt"]), ("before\nafter", &json!(1)));
        assert_eq!(repo.changes(&job), ["A new"]);
    }
    node.await_clean();
}

#[test]
fn an_attached_run_rides_out_a_killed_hub_whose_cache_is_gone() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &["--slots", "1"]);
    let run = repo.begin(&["run", "--", "sh", "-c", WAIT_FOR_GO]);
    run.await_output("before");
    let id = text(&hub.json(&["jobs"])[0]["id"]).to_owned();
    repo.commit("echo second > a.txt");
    let queued = repo.detach(&[], "cp a.txt copy");
    hub.kill(Daemon::Hub);
    std::fs::remove_dir_all(hub.state.join("hub/cache")).unwrap();
    node.let_go(&id);
    hub.start_hub();
    assert_eq!(run.finish().exits(3).stdout, "before\nafter\n");
    assert_eq!(repo.changes(&hub.json(&["show", &id])), ["A new"]);
    assert_eq!(repo.file(&hub.await_job(&queued, "succeeded"), "copy"), "second");
}

#[test]
fn a_killed_container_loses_no_work() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let id = repo.detach(&[], "echo work > new; echo ready; sleep 300");
    hub.await_log(&id, "ready");
    crate::lab::components::output_of("docker", &["kill", &node.containers()[0]]).unwrap();
    let job = hub.muster(&["wait", "--json", &id]).exits(125).json();
    assert_eq!((&job["state"], repo.changes(&job)), (&json!("lost"), vec!["A new".to_owned()]));
    hub.muster(&["logs", &id]).says("the log may be cut short here");
    node.await_clean();
}

#[test]
fn an_empty_record_is_set_aside_and_the_daemon_starts() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, _) = lab.fleet(kind, &[]);
    node.kill(Daemon::Node);
    node.shell("cd $MUSTER_HOME/node/attempts; mkdir 000000000000-1; touch 000000000000-1/record.json");
    node.start_node(&kind.flags());
    hub.job(&["--no-repo"], "true");
    assert_eq!(entries(&node.state.join("node/kept")).len(), 1);
}

/// No kill can be timed between two renames, so the test leaves the folders as such a kill does.
#[test]
fn a_daemon_that_died_while_cleaning_up_leaves_nothing_to_keep() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let id = repo.detach(&[], "touch new; echo begun; until [ -e go ]; do sleep 0.05; done");
    hub.await_log(&id, "begun");
    let folder = |name: &str| crate::lab::entries(&node.state.join("node").join(name)).remove(0);
    let attempt = folder("attempts");
    node.kill(Daemon::Node);
    node.let_go(&id);
    until("the step has ended", || std::os::unix::net::UnixStream::connect(attempt.join("control")).is_err());
    std::fs::write(attempt.join("reported"), "").unwrap();
    std::fs::rename(folder("sandboxes"), lab.path("gone")).unwrap();
    node.start_node(&kind.flags());
    node.await_clean();
}
