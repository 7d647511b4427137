//! Backing up a live hub, and restoring it.

use crate::lab::{Kind, Lab, Machine, assert_has, entries, files_under, text, until};
use muster_common::base::home::Daemon;
use serde_json::json;
use std::os::unix::fs::PermissionsExt;

const WAIT: &str = "until [ -e go ]; do sleep 0.05; done; rm go";

fn let_go(node: &Machine, id: &str) {
    std::fs::write(node.tree_of(id).join("go"), "").unwrap();
}

fn lose(hub: &Machine) {
    hub.kill(Daemon::Hub);
    std::fs::remove_dir_all(hub.state.join("hub")).unwrap();
}

#[test]
fn a_restored_hub_has_its_jobs_logs_branches_secrets_people_and_nodes() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    lab.machine("hub").configure("lease = '7m'");
    let (hub, _node, repo) = lab.fleet(kind, &[]);
    let viewer = lab.reader(&hub, "auditor", "viewer");
    hub.muster_with_input(&["secret", "set", "KEY"], "sixteen-letters!").exits(0);
    let job = repo.job(&[], "seq 100000; echo work > new");
    let (id, log) = (text(&job["id"]), hub.ok(&["logs", text(&job["id"])]));
    hub.shell("cd $MUSTER_HOME/hub; mkdir blobs/novel; echo blob > blobs/novel/one; echo file > novel");
    let backup = lab.path("backup");
    let folder = backup.to_str().unwrap();
    let made = hub.muster(&["--json", "hub", "backup", folder]).exits(0).says("holds the master key").json();
    assert_eq!((&made["jobs"], &made["unfinished_jobs"]), (&json!(1), &json!(0)));
    for path in files_under(&backup).iter().chain([&backup]) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    }
    hub.muster(&["hub", "backup", folder]).exits(125).says("exists");
    hub.muster(&["hub", "restore", folder]).exits(125).says("already running");
    repo.job(&[], "true");
    hub.kill(Daemon::Hub);
    hub.muster(&["hub", "restore", folder]).exits(125).says("never overwrites");

    let heir = lab.machine("heir");
    heir.ok(&["hub", "restore", folder]);
    assert_eq!(
        heir.shell("cd $MUSTER_HOME; cat hub/blobs/novel/one hub/novel muster.toml"),
        "blob\nfile\nlease = '7m'"
    );
    heir.start_hub();
    heir.await_node("worker", "ready");
    assert_eq!(viewer.json(&["jobs"]), json!([job]));
    assert!(viewer.ok(&["logs", id]) == log);
    assert_eq!(repo.file(&job, "new"), "work");
    assert_eq!(repo.run(&["--secret", "KEY"], "printf %s $KEY | wc -c").exits(0).stdout.trim(), "16");
}

#[test]
fn nothing_that_was_unfinished_starts_again_and_what_still_runs_is_picked_up() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &["--slots", "3"]);
    let retries = ["--retries", "3"];
    let runs_on = repo.detach(&retries, &format!("echo one; {WAIT}; echo two; touch new; {WAIT}"));
    let ends_since = repo.detach(&retries, &format!("echo one; {WAIT}"));
    [&runs_on, &ends_since].iter().for_each(|id| hub.await_log(id, "one"));
    hub.ok(&["node", "drain", "worker"]);
    let ran_since = repo.detach(&retries, "true");
    let began_since = repo
        .detach(&retries, "echo one; until [ -e go ]; do echo busy >&2; sleep 0.05; done; rm go; touch late");
    let backup = lab.path("backup");
    assert_eq!(hub.json(&["hub", "backup", backup.to_str().unwrap()])["unfinished_jobs"], 4);

    hub.ok(&["node", "resume", "worker"]);
    [&runs_on, &ends_since].iter().for_each(|id| let_go(&node, id));
    let unknown = repo.detach(&["--no-repo"], &format!("touch precious; echo one; {WAIT}"));
    [&ends_since, &ran_since].iter().for_each(|id| drop(hub.ended(id, "succeeded")));
    [(&runs_on, "two"), (&began_since, "one"), (&unknown, "one")]
        .iter()
        .for_each(|(id, line)| hub.await_log(id, line));
    until("the node has only the running jobs", || entries(&node.state.join("node/attempts")).len() == 3);
    lose(&hub);
    hub.muster(&["hub", "restore", backup.to_str().unwrap()]).exits(0).says("4 unfinished jobs");
    hub.start_hub();
    hub.ok(&["node", "resume", "worker"]);
    hub.await_node("worker", "ready");

    for (id, log, change) in [(&runs_on, "one\ntwo", "A new"), (&began_since, "one", "A late")] {
        let_go(&node, id);
        let job = hub.ended(id, "succeeded");
        assert_eq!((&job["attempt"], hub.ok(&["logs", id]).as_str()), (&json!(1), log));
        assert_eq!(repo.changes(&job), [change]);
        hub.ok(&["receipt", id]);
    }
    for (id, attempts) in [(&ends_since, 1), (&ran_since, 0)] {
        let job = hub.ended(id, "lost");
        assert_eq!(job["attempt"], attempts);
        assert_has(text(&job["reason"]), &format!("may have run since; `muster retry {id}`"));
    }
    repo.ok(&["retry", &ran_since]);
    let kept = node.state.join(format!("node/kept/{unknown}-1"));
    until("the unknown job's files and log are kept", || {
        kept.join("tree/precious").exists() && kept.join("log").exists()
    });
}

#[test]
fn a_backup_needs_its_own_key_and_all_its_files() {
    let lab = Lab::new();
    let (hub, heir, other) = (lab.hub(), lab.machine("heir"), lab.machine("other"));
    other.start_hub();
    let (backup, inside) = (lab.path("backup"), hub.state.join("hub/backup"));
    let folder = backup.to_str().unwrap();
    heir.muster(&["hub", "backup", folder]).exits(125).says("holds no hub");
    hub.muster(&["hub", "backup", inside.to_str().unwrap()]).exits(125).says("own folder");
    heir.muster(&["hub", "restore", folder]).exits(125).says("is not a backup");
    hub.ok(&["hub", "backup", "--without-key", folder]);
    assert!(!backup.join("hub/master.key").exists());

    let restore_with = |keeper: &Machine| {
        heir.muster(&[
            "hub",
            "restore",
            folder,
            "--master-key",
            keeper.state.join("hub/master.key").to_str().unwrap(),
        ])
    };
    heir.muster(&["hub", "restore", folder]).exits(125).says("give --master-key");
    restore_with(&other).exits(125).says("is not this backup's master key");
    let (database, whole) = (backup.join("hub/hub.db"), std::fs::read(backup.join("hub/hub.db")).unwrap());
    std::fs::write(&database, &whole[..whole.len() / 2]).unwrap();
    restore_with(&hub).exits(125).says("cut short");
    std::fs::write(&database, vec![0; whole.len()]).unwrap();
    restore_with(&hub).exits(125).says("damaged");
    std::fs::write(&database, whole).unwrap();
    restore_with(&hub).exits(0);
    let authority = hub.ok(&["hub", "ca"]);
    hub.kill(Daemon::Hub);
    heir.start_hub();
    assert_eq!(heir.ok(&["hub", "ca"]), authority);
}
