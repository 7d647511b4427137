//! What the node does between and around a job's steps: host steps, checks, stalls, and a daemon that is killed.

use crate::lab::{self, Kind, Lab, assert_has, text};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};

on_both_executors!(
    a_host_step_shares_the_tree_and_the_receipt_says_unconfined,
    #[ignore = "slow; tests/run --full runs it"]
    checks_have_nothing_of_the_work_but_its_commit,
    #[ignore = "slow; tests/run --full runs it"]
    a_new_daemon_finds_its_place_among_fixes,
);

const HOST_STEP: &str = r#"
[[steps]]
command = """echo mine > mine; printf '#!/bin/sh\\ntouch hooked' > .git/hooks/post-commit; chmod +x .git/hooks/*"""
[[steps]]
command = "umask 077; git log --format=%s > history; cat ~/only-here > seen; git add -A; git commit -qm 'From the host' && test ! -e hooked"
on = "host"
[[steps]]
command = "echo more >> seen && git commit -qam 'From the sandbox' && rm hooked && test ! -e ~/only-here"
"#;

fn a_host_step_shares_the_tree_and_the_receipt_says_unconfined(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &["--allow-host", "@admins"]);
    node.shell("echo host > only-here");
    repo.muster_with_input(&["run", "-f", "-"], HOST_STEP).exits(0).says("its host steps run unconfined");
    let job = repo.json(&["jobs"])[0].take();
    assert_eq!(repo.changes(&job), ["A history", "A mine", "A seen"]);
    assert_eq!(
        (repo.file(&job, "history").as_str(), repo.file(&job, "seen").as_str()),
        ("change", "host\nmore")
    );

    std::fs::write(repo.folder.join("receipt.json"), repo.ok(&["receipt", text(&job["id"])])).unwrap();
    repo.ok(&["verify", "receipt.json"]);
    repo.muster(&["verify", "receipt.json", "--require-isolation", "sandbox"]).exits(1).says("unconfined");
    let stranger = lab.person(&hub, "dev", "submitter");
    stranger
        .muster_with_input(&["run", "--no-repo", "-f", "-"], HOST_STEP)
        .exits(125)
        .says("--allow-host dev");
    node.await_clean();
}

fn checks_have_nothing_of_the_work_but_its_commit(kind: Kind) {
    let lab = Lab::new();
    let (_, node, repo) = lab.fleet(kind, &[]);
    let work = "echo work > a.txt; git rm -q docs/b.txt; touch build/left ~/left /tmp/left";
    let clean = "cat a.txt build/seen; git status --short; ls build/left ~/left /tmp/left docs 2>/dev/null; touch litter";
    let flags = [
        "--setup",
        "mkdir build; cp a.txt build/seen",
        "--check",
        "echo tidied > a.txt; touch stray; exit 4",
        "--check",
        clean,
    ];
    let ran = repo.run(&flags, work).exits(4).says("exit 4` failed");
    assert_eq!(ran.stdout, "work\nwork\n");
    assert_eq!(repo.changes(&repo.json(&["jobs"])[0]), ["M a.txt", "D docs/b.txt"]);
    node.await_clean();
}

fn a_new_daemon_finds_its_place_among_fixes(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &[]);
    let wait = "echo waiting >&2; until [ -e /tmp/go ]; do sleep 0.05; done";
    repo.commit(&format!("echo 'echo fix >> turns; {wait}' > fix.sh"));
    let check = format!("grep -q fix turns || {{ {wait}; exit 1; }}");
    let id = repo.ask("scripted", &["--check", &check, "--fix", "1"], "echo first >> turns");
    for waits in 1..=2 {
        lab::until("a step waits", || {
            hub.muster(&["logs", &id]).stderr.lines().filter(|line| *line == "waiting").count() == waits
        });
        node.kill(Daemon::Node);
        let is_waiting = |sandbox: &std::path::PathBuf| sandbox.join("used").exists() == (waits == 2);
        let sandbox = lab::entries(&node.state.join("node/sandboxes")).into_iter().find(is_waiting).unwrap();
        std::fs::write(sandbox.join("tmp/go"), "").unwrap();
        node.start_node(&kind.flags());
    }
    let job = repo.ended(&id, "succeeded");
    let codes: Value = job["runs"].as_array().unwrap().iter().map(|run| run["exit_code"].clone()).collect();
    assert_eq!((codes, repo.file(&job, "turns").as_str()), (json!([0, 1, 0, 0]), "first\nfix"));
    node.await_clean();
}

#[test]
fn a_silent_step_is_stopped_and_a_long_prompt_arrives_whole() {
    let lab = Lab::new();
    let (_, _, repo) = lab.scripted_fleet(need!(Kind::host()), "", &[]);
    let job = repo.ended(&repo.ask("scripted", &["--stall", "2s"], "touch work; sleep 600"), "timed_out");
    assert_has(text(&job["reason"]), "it printed nothing for 2s");
    assert_eq!(repo.changes(&job), ["A work"]);

    std::fs::write(lab.path("prompt"), format!("{}touch end", "filler\n".repeat(100_000))).unwrap();
    let mut command = repo.command(&["run", "--agent", "scripted", "-"]);
    assert!(
        command.stdin(std::fs::File::open(lab.path("prompt")).unwrap()).output().unwrap().status.success()
    );
    assert_eq!(repo.changes(&repo.json(&["jobs"])[0]), ["A end"]);
}
