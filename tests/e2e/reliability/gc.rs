//! What retention and `muster gc` free, and what they never do.

use crate::lab::{Kind, Lab, Machine, Repo, assert_has, entries, files_under, text, until};
use serde_json::{Value, json};

const ALL: [&str; 3] = ["gc", "--older-than", "1ms"];

/// The counts of what was freed or kept in one place.
fn counts(sweep: &Value, outcome: &str) -> Value {
    sweep[outcome].as_object().unwrap().iter().map(|(kind, total)| (kind, total["count"].clone())).collect()
}

fn blobs(hub: &Machine, kind: &str) -> usize {
    files_under(&hub.state.join("hub/blobs").join(kind)).len()
}

#[test]
fn the_hub_frees_old_logs_and_pulled_results_and_says_so_when_they_are_asked_for() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _node, repo) = lab.fleet(kind, &[]);
    repo.shell("echo changed > a.txt");
    let pulled = repo.job(&["--dirty"], "head -c 1000000 /dev/zero; echo work > new");
    let unpulled = repo.job(&["--dirty"], "echo other > new");
    let id = text(&pulled["id"]);
    repo.pull(&pulled);
    let viewer = lab.reader(&hub, "auditor", "viewer");
    Repo::made_by(&viewer, "clone", &format!("git clone -q {} clone", repo.folder.display())).pull(&unpulled);
    viewer.muster(&ALL).exits(125).says("needs the admin role");
    hub.shell("cd $MUSTER_HOME/hub/blobs; mkdir -p novel packs/00; touch novel/one packs/00/stranger");
    let stored = || ["logs", "packs", "novel"].map(|kind| blobs(&hub, kind));
    let before = stored();
    assert!(before[0] > 0);

    hub.muster(&["gc"]).exits(0).says("nothing is old enough");
    assert_has(&hub.ok(&[&ALL[..], &["--dry-run"]].concat()), "would be freed");
    assert_eq!(stored(), before);
    let sweep = &hub.json(&ALL)[0];
    assert_eq!(counts(sweep, "freed"), json!({"logs": 2, "results": 1, "snapshots": 1}));
    assert_eq!(counts(sweep, "kept"), json!({"uncollected_results": 1}));
    assert_eq!(stored(), [0, before[1] - 2, 1]);
    assert_eq!(counts(&hub.json(&ALL)[0], "freed"), json!({}));

    assert_eq!(hub.json(&["show", id]), pulled);
    hub.ok(&["receipt", id]);
    hub.muster(&["logs", id]).exits(125).says("freed the log").says("keep_logs");
    for command in ["diff", "pull", "retry"] {
        repo.muster(&[command, id]).exits(125).says("the hub freed").says("keep_results");
    }
    repo.run(&["--after", id], "true").exits(125).says("the hub freed");
    assert_eq!(
        (repo.file(&unpulled, "new"), repo.file(&unpulled, "a.txt")),
        ("other".into(), "changed".into())
    );
}

#[test]
fn a_result_and_a_conversation_stay_while_a_follow_up_needs_them() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _node, repo) = lab.scripted_fleet(kind, "", &[]);
    let first = repo.ask("scripted", &[], "echo one > first");
    repo.pull(&hub.ended(&first, "succeeded"));
    hub.ok(&["node", "drain", "worker"]);
    let second = repo.ok(&["continue", "--detach", &first, "cat first $talk > second"]);
    assert_eq!(counts(&hub.json(&ALL)[0], "freed"), json!({"logs": 1}));

    hub.ok(&["node", "resume", "worker"]);
    let job = hub.ended(&second, "succeeded");
    assert_eq!(counts(&hub.json(&ALL)[0], "freed"), json!({"logs": 1}));
    assert_has(&hub.ok(&["diff", &second]), "second");
    assert_eq!(repo.file(&job, "second"), "one\nturn\nturn");
    assert_eq!(counts(&hub.json(&ALL)[0], "freed"), json!({"results": 2, "conversations": 2}));
    assert_eq!(blobs(&hub, "conversations"), 0);
    repo.muster(&["continue", &second, "true"]).exits(125).says("the hub freed");
}

#[test]
fn no_blob_goes_while_a_backup_is_being_made() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _node, repo) = lab.fleet(kind, &[]);
    repo.pull(&repo.job(&[], "echo work > new"));
    // The lock that a backup holds.
    let backup = std::fs::File::open(hub.state.join("hub/blobs")).unwrap();
    backup.lock_shared().unwrap();
    assert_eq!((&hub.json(&ALL)[0]["freed"]["results"]["count"], blobs(&hub, "packs")), (&json!(1), 2));
    backup.unlock().unwrap();
    hub.ok(&ALL);
    assert_eq!(blobs(&hub, "packs"), 1);
}

#[test]
fn a_node_frees_mirrors_caches_and_runtimes_but_nothing_that_a_tree_borrows() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    lab.machine("hub").configure("max_result_size = '1MB'");
    let (hub, node, idle) = lab.fleet(kind, &["--slots", "2"]);
    let other = |name: &str| {
        let repo = Repo::made_by(&hub, name, &format!("git init -q {name}"));
        repo.commit(&format!("echo {name} > name"));
        repo
    };
    let (busy, stuck) = (other("busy"), other("stuck"));
    idle.job(&["--cache", "build", "--setup", "mkdir -p build; echo warm > build/file"], "true");
    stuck.run(&[], "head -c 2000000 /dev/urandom > large").exits(125);
    let running = busy.detach(&[], "echo ready; until [ -e go ]; do sleep 0.05; done; git show HEAD:name");
    hub.await_log(&running, "ready");
    let in_node = |name: &str| entries(&node.state.join("node").join(name)).len();
    until("only that job is on the node", || in_node("attempts") == 1);
    node.shell("mkdir $MUSTER_HOME/node/runtimes/older");
    lab.joined(&hub, "asleep");

    let sweeps = hub.json(&[&ALL[..], &["--dry-run"]].concat());
    assert_eq!((&sweeps[1]["node"], &sweeps[2]["node"]), (&json!("asleep"), &json!("worker")));
    assert_has(text(&sweeps[1]["failure"]), "offline");
    assert_eq!((in_node("mirrors"), in_node("caches")), (3, 2));
    let own = node.json(&ALL);
    assert_eq!((own.as_array().unwrap().len(), &own[0]["freed"]), (1, &sweeps[2]["freed"]));
    assert_eq!(counts(&own[0], "freed"), json!({"mirrors": 1, "caches": 1}));
    assert_eq!(counts(&own[0], "kept"), json!({"undelivered_work": 1}));
    assert_eq!(["mirrors", "caches", "kept", "runtimes"].map(in_node), [2, 0, 1, 2]);

    std::fs::write(node.tree_of(&running).join("go"), "").unwrap();
    hub.ended(&running, "succeeded");
    assert_eq!(hub.ok(&["logs", &running]), "ready\nbusy");
    until("the node is idle", || in_node("attempts") == 0);
    node.shell("mkdir $MUSTER_HOME/node/kept/nameless");
    assert_eq!(counts(&node.json(&ALL)[0], "freed"), json!({"runtimes": 1}));
    node.shell("rmdir $MUSTER_HOME/node/kept/nameless");
    assert_eq!(counts(&node.json(&ALL)[0], "freed"), json!({"mirrors": 1}));
    assert_eq!(idle.run(&[], "cat a.txt").exits(0).stdout, "one\n");
}

#[test]
fn retention_needs_no_command() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    lab.machine("hub").configure("keep_logs = '1s'\nkeep_results = '1s'");
    lab.machine("worker").configure("keep_unused = '1s'");
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let job = repo.job(&[], "echo work | tee new");
    let id = text(&job["id"]);
    until("the log is freed", || hub.muster(&["logs", id]).stderr.contains("freed the log"));
    until("the mirror is freed", || entries(&node.state.join("node/mirrors")).is_empty());
    assert_eq!(repo.changes(&job), ["A new"]);
    until("the result is freed", || hub.muster(&["diff", id]).stderr.contains("the hub freed"));
}
