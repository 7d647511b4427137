//! A running job's work reaches the hub, and another node goes on from it.

use crate::lab::{Kind, Lab, Machine, assert_has, eventually, files_containing, files_under, text, until};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};

const WAIT: &str = "until [ -e go ]; do sleep 0.05; done; rm go";
const SECRET: &str = "a-value-that-must-not-leak";

fn blobs(hub: &Machine, kind: &str) -> usize {
    files_under(&hub.state.join("hub/blobs").join(kind)).len()
}

/// What `muster verify` makes of the job's receipt.
fn verify(hub: &Machine, id: &str, flags: &[&str]) -> Value {
    let arguments = [&["verify", "--json", "-"], flags].concat();
    hub.muster_with_input(&arguments, &hub.ok(&["receipt", id])).json()
}

fn job_file(repo: &Machine, toml: &str) -> String {
    let file = repo.user_home.join("job.toml");
    std::fs::write(&file, toml).unwrap();
    repo.ok(&["run", "--detach", "-f", file.to_str().unwrap()])
}

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    diff_shows_the_work_so_far_and_only_the_latest_checkpoint_is_kept,
    #[ignore = "slow; tests/run --full runs it"]
    a_moved_agent_goes_on_where_it_was
);

fn diff_shows_the_work_so_far_and_only_the_latest_checkpoint_is_kept(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &[]);
    repo.shell("echo uncommitted > mine");
    let first = "echo first > new; git add new; git commit -qm own; mkdir closed; chmod 0 closed; echo one";
    let id = repo.detach(
        &[],
        &format!("{first}; {WAIT}; echo second > new; echo two; {WAIT}; stat -c %a closed; rmdir closed"),
    );
    hub.await_log(&id, "one");
    let packs = blobs(&hub, "packs");
    assert_has(&hub.muster(&["diff", &id]).says("its work as of").stdout, "+first");
    let checkpoint = hub.json(&["show", &id])["checkpoint"].clone();
    hub.ok(&["diff", &id]);
    assert_eq!(hub.json(&["show", &id])["checkpoint"], checkpoint);

    node.let_go(&id);
    hub.await_log(&id, "two");
    assert_has(&hub.ok(&["diff", &id]), "+second");
    until("the first one is deleted", || blobs(&hub, "packs") == packs + 1);
    node.let_go(&id);
    let job = hub.ended(&id, "succeeded");
    assert_eq!(
        (repo.changes(&job), hub.ok(&["logs", &id])),
        (vec!["A new".to_owned()], "one\ntwo\n0".to_owned())
    );
    until("only the result is left", || blobs(&hub, "packs") == packs + 1);
    node.await_clean();
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn checkpoints_beside_a_busy_job_lose_no_file_and_do_not_disturb_it() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    lab.machine("worker").configure("checkpoint_every = '10ms'");
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let churn = "mkdir -p docs/tmp; for f in 1 2 3 4 5 6; do echo $n > docs/t$f; echo $n > docs/tmp/$f; done
        rm -r docs/t?  docs/tmp; echo $n > count; git add count; git commit -qm $n; git repack -adql; n=$((n + 1))";
    let script =
        format!("set -e; n=0; echo kept > docs/kept; echo ready; until [ -e go ]; do {churn}; done; rm go");
    let id = repo.detach(&[], &script);
    hub.await_log(&id, "ready");
    let mut commits = std::collections::BTreeSet::new();
    until("many checkpoints have come unasked", || {
        commits.extend(hub.json(&["show", &id])["checkpoint"]["commit"].as_str().map(str::to_owned));
        commits.len() > 2
    });
    for _ in 0..8 {
        let diff = hub.ok(&["diff", &id]);
        assert!(diff.contains("+kept") && !diff.contains("deleted file"), "{diff}");
    }
    node.let_go(&id);
    let job = hub.ended(&id, "succeeded");
    assert_eq!(
        (repo.changes(&job), &job["reason"]),
        (vec!["A count".to_owned(), "A docs/kept".to_owned()], &Value::Null)
    );
    node.await_clean();
}

#[test]
fn a_checkpoint_is_searched_for_secrets_like_a_result() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let script = format!("echo $KEY > leak; echo ready; {WAIT}; rm leak");
    node.muster_with_input(&["secret", "set", "KEY", "--on-node", "--user", &hub.user_name()], SECRET)
        .exits(0);
    let (id, packs) = (repo.detach(&["--secret", "KEY"], &script), blobs(&hub, "packs"));
    hub.await_log(&id, "ready");
    assert_eq!(hub.muster(&["diff", &id]).says("must not leave the node").stdout, "");
    assert_eq!((blobs(&hub, "packs"), files_containing(&hub.state, SECRET.as_bytes()).len()), (packs, 0));
    node.let_go(&id);
    hub.ended(&id, "succeeded");

    hub.muster_with_input(&["secret", "set", "SHARED"], SECRET).exits(0);
    let id = repo.detach(&["--secret", "SHARED"], &script.replace("KEY", "SHARED"));
    hub.await_log(&id, "ready");
    lab.reader(&hub, "reader", "submitter").muster(&["diff", &id]).exits(125).says("only they or an admin");
    assert_has(&hub.muster(&["diff", &id]).says("held back").stdout, SECRET);
    node.let_go(&id);
    assert_eq!(hub.ended(&id, "succeeded")["held"], Value::Null);
}

fn a_moved_agent_goes_on_where_it_was(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &["--slots", "3"]);
    repo.commit("echo 'spend 5; cp $talk turns; echo whole >> work' > fix.sh");
    let id = job_file(
        &repo,
        r#"setup = ["mkdir build; ls > build/seen"]
        checks = ["grep whole work"]
        max_tokens = 100
        [[steps]]
        command = "echo $MUSTER_ATTEMPT >> first; git stash -qu; git stash apply -q"
        [[steps]]
        agent = "scripted"
        prompt = "spend 7; echo half > work; echo ready; sleep 300"
        [[steps]]
        command = "cp build/seen seen"
        "#,
    );
    let (command, pinned) =
        (repo.detach(&[], WAIT), repo.detach(&["--retries", "1", "--node", "worker"], WAIT));
    until("the agent has begun", || node.tree_of(&id).join("work").exists());
    lab.node(&hub, "spare", kind, &[]);
    let moves = hub.json(&["node", "drain", "worker", "--move"]);
    assert_eq!(moves["moving"], json!([id]));
    assert_has(text(&moves["staying"][&command]), "no --retries");
    assert_has(text(&moves["staying"][&pinned]), "no other node");

    let job = hub.ended(&id, "succeeded");
    assert_eq!((&job["node"], &job["attempt"]), (&json!("spare"), &json!(2)));
    assert_eq!(job["usage"]["output_tokens"], 12);
    assert_eq!(
        ["first", "work", "turns"].map(|name| repo.file(&job, name)),
        ["1", "half\nwhole", "turn\nturn"]
    );
    assert!(!repo.file(&job, "seen").contains("work"), "its setup ran on the agent's work");
    assert_eq!(job["side_branches"][0]["branch"], format!("muster/{id}-attempt1-stash"));
    let verdict = verify(&hub, &id, &["--require-isolation", "sandbox", "--require-success"]);
    let earlier = &verdict["receipt"]["earlier_attempts"][0];
    assert_eq!((&verdict["verified"], &earlier["node"]), (&json!(true), &json!("worker")));
    assert_eq!(earlier["steps"].as_array().unwrap().len(), 3);
    until("one conversation is left", || blobs(&hub, "conversations") == 1);
    [command, pinned].iter().for_each(|id| node.let_go(id));
    node.await_clean();
}

#[test]
fn a_move_waits_for_a_command_that_may_not_run_twice_and_a_job_in_its_checks_keeps_its_work() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &[]);
    repo.commit("echo 'cp $talk fixed' > fix.sh");
    let toml = format!(
        r#"checks = ["echo checking $MUSTER_ATTEMPT; [ $MUSTER_ATTEMPT != 2 ] || sleep 300; test -e fixed"]
        fix = 1
        [[steps]]
        agent = "scripted"
        prompt = "echo work > work"
        [[steps]]
        command = "echo $MUSTER_ATTEMPT >> runs; echo ready; {WAIT}; echo done >> runs"
        "#
    );
    let id = job_file(&repo, &toml);
    hub.await_log(&id, "ready");
    lab.node(&hub, "spare", kind, &[]);
    hub.ok(&["node", "drain", "worker", "--move"]);
    // Its answer shows that the node has heard of the move.
    hub.ok(&["diff", &id]);
    node.let_go(&id);
    hub.await_log(&id, "checking 2");
    hub.ok(&["node", "resume", "worker"]);
    hub.ok(&["node", "drain", "spare", "--move"]);
    let job = hub.ended(&id, "succeeded");
    assert_eq!(
        ["work", "runs", "fixed"].map(|name| repo.file(&job, name)),
        ["work", "1\ndone", "turn\nturn"]
    );
    assert_eq!(verify(&hub, &id, &[])["receipt"]["earlier_attempts"].as_array().unwrap().len(), 2);
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_retry_goes_on_from_the_checkpoint_of_a_drain_and_its_receipt_owns_up_to_a_shell() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.scripted_fleet(kind, "lease = '8s'", &["--allow-host", "@admins"]);
    repo.commit("echo 'spend 1; cp $talk turns' > fix.sh");
    let id = repo.ask(
        "scripted",
        &["--retries", "1"],
        &format!("spend 2; echo half > work; {WAIT}; spend 4; touch late"),
    );
    until("the agent has begun", || node.tree_of(&id).join("work").exists());
    hub.ok(&["shell", "--host", &id, "--", "true"]);
    lab.node(&hub, "spare", kind, &[]);
    hub.ok(&["node", "drain", "worker"]);
    until("the drain has brought a checkpoint", || {
        hub.json(&["show", &id])["checkpoint"]["commit"].is_string()
    });
    node.kill(Daemon::Node);
    node.let_go(&id);
    let job = hub.ended(&id, "succeeded");
    assert_eq!(
        (repo.changes(&job), repo.file(&job, "turns")),
        (vec!["A turns".to_owned(), "A work".to_owned()], "turn\nturn".to_owned())
    );
    let verdict = verify(&hub, &id, &["--require-isolation", "sandbox"]);
    assert_has(text(&verdict["reasons"][0]), "had an unconfined shell");

    node.start_node(&kind.flags());
    let job = eventually("the late work has come", || {
        Some(hub.json(&["show", &id])).filter(|job| job["side_branches"] != json!([]))
    });
    assert_eq!(job["usage"]["output_tokens"], 7);
}

#[test]
fn work_from_an_unconfined_attempt_fails_the_gate_though_a_sandbox_finished_it() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.hub();
    let mut plain = lab.joined(&hub, "plain");
    plain.blocked = Some(crate::lab::Blocked::Landlock);
    plain.start_node(&["--executor", "host", "--allow-host", "@admins"]);
    let repo = crate::lab::Repo::new(&hub, "repo");
    hub.await_node("plain", "ready");
    let script = "[ -e work ] || { touch work; echo ready; sleep 300; }";
    let id = repo.detach(&["--isolation", "any", "--retries", "1"], script);
    hub.await_log(&id, "ready");
    lab.node(&hub, "confined", kind, &[]);
    hub.ok(&["node", "drain", "plain", "--move"]);
    let job = hub.ended(&id, "succeeded");
    assert_eq!((text(&job["posture"]), repo.changes(&job)), (kind.posture(), vec!["A work".to_owned()]));
    assert_has(text(&verify(&hub, &id, &["--require-isolation", "sandbox"])["reasons"][0]), "ran unconfined");
}
