//! Erasing jobs and repositories.

use crate::lab::{Kind, Lab, Machine, assert_has, entries, files_containing, text, until};
use muster_common::base::home::Daemon;
use serde_json::json;

const LEAK: &str = "a-leaked-value";

fn holding(machines: [&Machine; 2]) -> Vec<std::path::PathBuf> {
    machines.iter().flat_map(|machine| files_containing(&machine.state, LEAK.as_bytes())).collect()
}

fn blobs(hub: &Machine) -> usize {
    crate::lab::files_under(&hub.state.join("hub/blobs")).len()
}

#[test]
fn a_removed_job_leaves_only_an_audit_entry_and_its_cost() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &[]);
    let other = repo.job(&[], "touch other");
    let before = blobs(&hub);
    repo.shell(&format!("echo {LEAK} > untracked"));
    let id = repo.ask(
        "scripted",
        &["--dirty"],
        &format!("spend 7; seq 100000 >&2; echo {LEAK} | tee new $talk >&2"),
    );
    repo.ended(&id, "succeeded");
    let later = text(&repo.json(&["continue", &id, "touch more"])["id"]).to_owned();
    assert!(!holding([&hub, &node]).is_empty() && blobs(&hub) > before);

    hub.muster(&["rm", &id]).exits(125).says(&format!("muster rm {later} {id}"));
    hub.ok(&["rm", &id, &later]);
    until("no file holds it", || holding([&hub, &node]).is_empty());
    assert_eq!((blobs(&hub), hub.json(&["jobs"])), (before, json!([other])));
    hub.muster(&["logs", &id]).exits(125).says("no job has the id");
    assert_eq!(hub.json(&["audit", "--action", "job.remove", "--outcome", "ok"])[0]["target"], id);
    assert_has(&hub.ok(&["usage"]), "$0.07");
    assert_eq!(repo.changes(&other), ["A other"]);

    let running = repo.detach(&[], "sleep 300");
    hub.muster(&["rm", &running]).exits(125).says("muster cancel");
}

#[test]
fn a_node_that_was_away_erases_the_work_and_the_mirror_that_it_kept() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    node.muster_with_input(&["secret", "set", "KEY", "--on-node", "--user", &hub.user_name()], LEAK).exits(0);
    let job = hub.ended(&repo.detach(&["--secret", "KEY"], "echo $KEY > new"), "failed");
    let held = || ["kept", "mirrors"].map(|name| entries(&node.state.join("node").join(name)).len());
    until("the tree is kept", || held() == [1, 1]);
    node.kill(Daemon::Node);
    hub.await_node("worker", "offline");

    assert_eq!(hub.json(&["repo", "rm", text(&job["repository"])])["jobs"], json!([job["id"]]));
    assert_eq!((hub.json(&["jobs"]), hub.json(&["repo", "list"]), blobs(&hub)), (json!([]), json!([]), 0));
    node.start_node(&kind.flags());
    until("the node has erased both", || held() == [0, 0] && holding([&hub, &node]).is_empty());
    assert_eq!(repo.changes(&repo.job(&[], "touch again")), ["A again"]);
}

#[test]
fn removing_a_repository_names_the_others_with_its_origin() {
    let lab = Lab::new();
    let hub = lab.hub();
    let ids = [&hub, &lab.person(&hub, "dev", "submitter")].map(|person| {
        let repo = crate::lab::Repo::new(person, "repo");
        repo.shell("git remote add origin https://example.com/team/app");
        let id = repo.detach(&["--queue"], "true");
        repo.ok(&["cancel", &id]);
        text(&repo.json(&["show", &id])["repository"]).to_owned()
    });
    hub.muster(&["repo", "rm", &ids[0]]).exits(0).says(&format!("muster repo rm {}", ids[1]));
    assert!(!hub.muster(&["repo", "rm", &ids[1]]).exits(0).stderr.contains("same origin"));
}
