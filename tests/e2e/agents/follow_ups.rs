//! Jobs that start from another's result, and conversations that go on.

use crate::lab::{Kind, Lab, Machine, assert_has, text};
use serde_json::json;

#[track_caller]
fn go_on(person: &Machine, id: &str, flags: &[&str], prompt: &str) -> String {
    person.ok(&[&["continue", "--detach", id], flags, &[prompt]].concat()).trim().to_owned()
}

#[test]
fn a_job_waits_for_the_one_that_it_follows() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    hub.ok(&["node", "drain", "worker"]);
    let first = repo.detach(&[], "echo first > first.txt");
    let idle = hub.detach(&["--after", &first[..8]], "test -e first.txt");
    let failing = hub.detach(&["--after", &idle], "cp first.txt copy.txt; exit 3");
    let doomed = hub.detach(&["--after", &failing], "true");
    assert_has(&hub.ok(&["why", &idle]), &format!("waits for job {first}"));
    hub.ok(&["node", "resume", "worker"]);

    assert_has(
        text(&hub.ended(&doomed, "failed")["reason"]),
        &format!("waited for job {failing}, which failed"),
    );
    let (first, failed) = (hub.ended(&first, "succeeded"), hub.ended(&failing, "failed"));
    assert_eq!(failed["base_commit"], first["result_commit"]);
    assert_eq!(repo.changes(&failed), ["A copy.txt"]);
    assert!(!hub.ok(&["diff", &failing, "--stat"]).contains("first.txt"));

    hub.muster(&["retry", &doomed]).exits(125).says("did not succeed");
    hub.run(&["--after", &doomed], "true").exits(125).says("follow that one instead");
    hub.run(&["--after", &failing], "test -e copy.txt").exits(0).says("starts from what it left");
    hub.muster(&["continue", &failing, "more"]).exits(125).says("ran no agent");
    lab.reader(&hub, "dev", "submitter")
        .run(&["--after", &failing], "true")
        .exits(125)
        .says("may use no repository");
}

#[test]
fn a_conversation_goes_on_elsewhere_and_its_branch_only_moves_forward() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.scripted_fleet(kind, "", &[]);
    let flags = ["--env", "WORD=kept", "--check", "test -e a.txt"];
    let first = repo.ask("scripted", &flags, r#"echo "$WORD one" >> "$talk"; echo 1 > n"#);
    let branch = repo.pull(&hub.ended(&first, "succeeded"));
    hub.ok(&["node", "drain", "worker"]);

    // One that never reaches its agent passes on what it was given.
    let cancelled = go_on(&hub, &first, &[], "true");
    hub.muster(&["continue", &first, "true"]).exits(125).says(&format!("muster continue {cancelled}"));
    hub.ok(&["cancel", &cancelled]);
    let second =
        go_on(&hub, &cancelled, &["--max-tokens", "9k"], r#"echo "$WORD two" >> "$talk"; echo 2 >> n"#);
    let piped = hub.muster_with_input(&["continue", "--detach", &second, "-"], r#"grep kept "$talk" >> n"#);
    lab.node(&hub, "other", kind, &[]);
    let third = hub.ended(piped.exits(0).stdout.trim(), "succeeded");
    assert_eq!((&third["node"], &third["branch"]), (&json!("other"), &json!(branch)));
    assert_eq!((&third["limits"]["max_tokens"], &third["checks"][0]["passed"]), (&json!(9000), &json!(true)));
    assert_eq!(repo.file(&third, "n"), "1\n2\nkept one\nkept two");

    hub.muster(&["continue", &first, "true"])
        .exits(125)
        .says(&format!("muster continue {}", text(&third["id"])));
    let again = hub.json(&["retry", &second]);
    assert_ne!(again["branch"], json!(branch));
    assert_eq!(repo.file(&again, "n"), "1\n2");
    let dev = lab.reader(&hub, "dev", "submitter");
    dev.muster(&["continue", text(&third["id"]), "true"]).exits(125).says("the people on its repository");
}

#[test]
fn a_conversation_that_is_not_there_is_refused() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.scripted_fleet(kind, "", &[]);
    let (mute, early) = (repo.ask("mute", &[], "true"), repo.ask("scripted", &["--setup", "false"], "true"));
    hub.ended(&early, "failed");
    hub.muster(&["continue", &mute, "more"]).exits(125).says("cannot move a conversation of mute");
    hub.muster(&["continue", &early, "more"]).exits(125).says("no conversation came back");
    hub.muster(&["continue", &early, " "]).exits(2).says("the prompt is empty");
}

#[test]
fn what_builds_on_a_held_result_is_held_in_its_receipt_too() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    hub.muster_with_input(&["secret", "set", "KEY"], "a-dummy-key-0123456789").exits(0);
    let leaky = repo.job(&["--secret", "KEY"], "echo $KEY > key.txt");
    let later = hub.job(&["--after", text(&leaky["id"])], "git rm -q key.txt");
    assert_has(text(&later["held"]), "KEY");
    let receipt = lab.path("receipt.json");
    std::fs::write(&receipt, hub.ok(&["receipt", text(&later["id"])])).unwrap();
    let verified =
        hub.muster(&["verify", "--commit", text(&later["result_commit"]), receipt.to_str().unwrap()]);
    assert_ne!(verified.code, 0);
    assert_has(&(verified.stdout + &verified.stderr), "held back");
}
