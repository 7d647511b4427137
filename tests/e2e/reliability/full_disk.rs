//! A hub or a node whose disk fills, and then has room again.

use crate::lab::disk::SmallDisk;
use crate::lab::{Kind, Lab, Machine, Repo, assert_has, entries, eventually, text, until};
use muster_common::base::home::Daemon;

const SETTINGS: &str = "min_free_disk = '16MiB'";
const WAIT: &str = "echo ready; until [ -e go ]; do sleep 0.05; done; rm go";
const NUMBERS: &str = "awk 'BEGIN { for (n = 0; n < 300000; n++) print n }'";

fn numbers() -> String {
    (0..300_000).map(|number| format!("{number}\n")).collect()
}

/// An empty file takes no room.
fn let_go(node: &Machine, id: &str) {
    std::fs::File::create(node.tree_of(id).join("go")).unwrap();
}

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    a_full_node_takes_no_work_and_loses_no_log_or_result
);

fn a_full_node_takes_no_work_and_loses_no_log_or_result(kind: Kind) {
    let lab = Lab::new();
    let (hub, machine) = (lab.hub(), lab.machine("worker"));
    let disk = need!(SmallDisk::under(&machine));
    machine.configure(SETTINGS);
    let (node, repo) = (lab.node(&hub, "worker", kind, &["--slots", "3"]), Repo::new(&hub, "repo"));
    let prints = repo.detach(&[], &format!("{WAIT}; {NUMBERS}"));
    let ends = repo.detach(&[], &format!("{NUMBERS} > numbers; {WAIT}"));
    [&prints, &ends].iter().for_each(|id| hub.await_log(id, "ready"));
    let (pid, tree) = (node.home().running(Daemon::Node), node.tree_of(&ends));

    disk.fill();
    assert_has(text(&hub.await_node("worker", "draining")["reason"]), "low on disk");
    let queued = repo.detach(&[], "echo later > new");
    assert_has(&hub.ok(&["why", &queued]), "is low on disk: less than 16.0 MiB (`min_free_disk`)");
    [&prints, &ends].iter().for_each(|id| let_go(&node, id));
    // The note fits in the log's last block.
    until("the work waits to be collected", || {
        hub.muster(&["logs", &ends]).stderr.contains("waits for room")
    });
    assert!(tree.join("numbers").exists());
    for (id, state) in [(&prints, "running"), (&ends, "running"), (&queued, "queued")] {
        assert_eq!(hub.json(&["show", id])["state"], state);
    }

    disk.make_room();
    hub.ended(&prints, "succeeded");
    assert!(hub.muster(&["logs", &prints]).stdout == format!("ready\n{}", numbers()));
    assert!(repo.file(&hub.ended(&ends, "succeeded"), "numbers") == numbers().trim());
    assert_eq!(repo.file(&hub.ended(&queued, "succeeded"), "new"), "later");
    assert_eq!(node.home().running(Daemon::Node), pid);
    node.await_clean();
}

#[test]
fn a_node_that_is_low_on_disk_frees_its_mirrors_and_caches() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, machine) = (lab.hub(), lab.machine("worker"));
    let disk = need!(SmallDisk::under(&machine));
    machine.configure(SETTINGS);
    let (node, repo) = (lab.node(&hub, "worker", kind, &[]), Repo::new(&hub, "repo"));
    let cached = [
        "--cache",
        "build",
        "--setup",
        "mkdir -p build; head -c 30000000 /dev/zero | tr '\\0' x > build/big",
    ];
    repo.job(&cached, "true");
    node.await_clean();
    let held = || ["mirrors", "caches"].map(|name| entries(&node.state.join("node").join(name)).len());
    // A cache has one folder for its commit and one for its files.
    assert_eq!(held(), [1, 2]);
    disk.fill();
    until("both are freed", || held() == [0, 0]);
    // The filler may have been quick enough to take that room too.
    disk.make_room();
    assert_eq!(repo.changes(&repo.job(&[], "echo work > new")), ["A new"]);
}

#[test]
fn a_full_hub_takes_no_work_and_loses_no_log_or_result() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let machine = lab.machine("hub");
    let disk = need!(SmallDisk::under(&machine));
    machine.configure(SETTINGS);
    let (hub, node, repo) = lab.fleet(kind, &["--slots", "2"]);
    let prints = repo.detach(&[], &format!("{WAIT}; {NUMBERS}; touch done"));
    let ends = repo.detach(&[], &format!("{WAIT}; {NUMBERS} > numbers"));
    [&prints, &ends].iter().for_each(|id| hub.await_log(id, "ready"));
    let (pid, follower) = (hub.home().running(Daemon::Hub), hub.begin(&["logs", "--follow", &prints]));

    disk.fill();
    repo.run(&["--detach"], "true").exits(125).says("the hub takes no new work, because it is low on disk");
    for id in [&prints, &ends] {
        let pack = node.tree_of(id).join("../../git/result.pack");
        let_go(&node, id);
        until("the result waits on the node", || pack.exists());
    }
    eventually("a write to the database fails", || {
        // The hub gives up its reserve first.
        disk.fill();
        let ran = hub.muster(&["token", "create", "--role", "viewer"]);
        (ran.code != 0).then(|| ran.says("disk is full"))
    });
    assert_eq!(hub.json(&["show", &ends])["state"], "running");

    disk.make_room();
    assert!(follower.finish().exits(0).stdout == format!("ready\n{}", numbers()));
    assert_eq!(repo.changes(&hub.ended(&prints, "succeeded")), ["A done"]);
    assert!(repo.file(&hub.ended(&ends, "succeeded"), "numbers") == numbers().trim());
    repo.job(&[], "true");
    assert_eq!(hub.home().running(Daemon::Hub), pid);
    node.await_clean();
}

#[test]
fn empty_state_files_stop_no_daemon_and_an_empty_database_is_not_taken_for_a_new_hub() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    repo.job(&["--cache", "build", "--setup", "mkdir -p build"], "true");
    node.await_clean();
    node.kill(Daemon::Node);
    hub.kill(Daemon::Hub);
    let empty = |files: &str| format!("cd $MUSTER_HOME; truncate --no-create -s 0 $(ls {files})");
    node.shell(&empty("node/lock node/sealing.key node/mirrors/*/packs node/caches/*/cache.json"));
    hub.shell(&empty("login.json hub/lock hub/cache/*/newest-pack"));
    hub.start_hub();
    node.start_node(&kind.flags());
    assert_eq!(repo.changes(&repo.job(&[], "echo work > new")), ["A new"]);

    hub.kill(Daemon::Hub);
    hub.shell(&empty("hub/hub.db"));
    hub.muster(&["hub", "serve"]).exits(125).says("hub.db is empty").says("muster hub restore");
}

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    a_job_that_fills_the_disk_is_stopped_with_its_work_and_its_neighbour_finishes
);

fn a_job_that_fills_the_disk_is_stopped_with_its_work_and_its_neighbour_finishes(kind: Kind) {
    let lab = Lab::new();
    let machine = lab.machine("laptop");
    let disk = need!(SmallDisk::under(&machine));
    machine.configure(SETTINGS);
    machine.ok(&[&["up", "--slots", "2"], &kind.flags()[..]].concat());
    let repo = Repo::new(&machine, "repo");
    let neighbour = repo.detach(&[], &format!("{WAIT}; touch done"));
    repo.await_log(&neighbour, "ready");

    let job = repo.ended(&repo.detach(&[], "echo work > new; cat /dev/zero > /tmp/big; sleep 300"), "failed");
    assert_has(text(&job["reason"]), "filled its node's disk");
    assert_eq!(repo.changes(&job), ["A new"]);
    let_go(&machine, &neighbour);
    assert_eq!(repo.changes(&repo.ended(&neighbour, "succeeded")), ["A done"]);

    let queued = repo.detach(&["--queue", "--node", "absent"], "true");
    until("the hub has its reserve", || machine.state.join("hub/reserve").exists());
    disk.fill();
    for command in [&["cancel", &queued][..], &["rm", &neighbour], &["gc"]] {
        repo.ok(command);
    }
}
