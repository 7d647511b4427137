//! One task done in several ways, and branches that several jobs share.

use crate::lab::{Kind, Lab, assert_has, text, unique_sleep, until};
use serde_json::{Value, json};

#[test]
fn variants_run_side_by_side_and_end_in_a_comparison() {
    let lab = Lab::new();
    let (_, _, repo) = lab.scripted_fleet(need!(Kind::host()), "", &["--slots", "4"]);
    let outsider = repo.job(&[], "true");
    let flags =
        ["run", "--agent", "scripted", "--agent", "mute", "--variants", "2", "--check", "test -e mute", "-"];
    let ran = repo
        .muster_with_input(&flags, "[ $0 = mute ] || spend 10; seq 3 > $0; rm a.txt")
        .exits(0)
        .says("(mute) succeeded");
    let rows: Vec<_> =
        ran.stdout.lines().skip(1).map(|row| row.split_whitespace().collect::<Vec<_>>()).collect();
    let figures: Vec<_> = rows.iter().map(|row| [&row[1..11], &row[12..]].concat().join(" ")).collect();
    let expected = [
        "scripted failed 0 of 1 passed 2 files +3 -1 10 $0.10",
        "mute succeeded 1 of 1 passed 2 files +3 -1 unknown unknown",
    ];
    assert_eq!(figures, expected.repeat(2));

    assert_eq!(repo.ok(&["compare", rows[2][0]]), ran.stdout.trim());
    let pair = repo.json(&["compare", rows[1][0], text(&outsider["id"])]);
    assert_eq!(pair.as_array().unwrap().len(), 2);
    assert_eq!(pair[0]["diff"], json!({"files": 2, "additions": 3, "deletions": 1}));
    assert_eq!((&pair[1]["diff"]["files"], &pair[1]["group"]), (&json!(0), &Value::Null));
    repo.run(&["--variants", "2"], "exit 7").exits(7);
}

#[test]
fn a_refusal_or_an_interrupt_leaves_no_variant_running() {
    let lab = Lab::new();
    let (_, _, repo) = lab.scripted_fleet(need!(Kind::host()), "", &["--slots", "2"]);
    let prompt = format!("sleep {}", unique_sleep());
    let count = |state| repo.json(&["jobs", "--state", state]).as_array().unwrap().len();
    let refused = repo.muster(&["run", "--agent", "scripted", "--agent", "mutee", &prompt]);
    assert_ne!(refused.says("did you mean `mute`?").says("cancelled the 1 variant").code, 0);
    until("the first variant is cancelled", || count("cancelled") == 1);

    let run = repo.begin(&["run", "--agent", "scripted", "--variants", "3", &prompt]);
    run.await_output("is running [in the host sandbox] agent: scripted");
    run.interrupt();
    assert_eq!(run.finish().exits(130).stdout.matches("cancelled").count(), 3);
    assert_eq!(count("cancelled"), 4);

    let ids = repo.ok(&["run", "--detach", "--variants", "2", "--", "true"]);
    let groups: Vec<_> = ids.lines().map(|id| repo.json(&["show", id])["group"].take()).collect();
    assert!(matches!(&groups[..], [one, other] if one.is_string() && one == other), "{groups:?}");
}

#[test]
fn pulling_a_follow_up_moves_the_branch_forward_unless_it_is_in_use_or_has_diverged() {
    let lab = Lab::new();
    let (_, _, repo) = lab.scripted_fleet(need!(Kind::host()), "", &[]);
    let first = repo.json(&["run", "--agent", "scripted", "touch first"]);
    let second = repo.json(&["continue", text(&first["id"]), "touch second"]);
    let (branch, id) = (repo.pull(&first), text(&second["id"]));
    let tip = || repo.shell(&format!("git rev-parse {branch}"));

    repo.shell(&format!("git worktree add -q ../other {branch}"));
    repo.muster(&["pull", id]).exits(125).says("git merge --ff-only");
    assert_eq!(tip(), first["result_commit"]);
    repo.shell("git worktree remove ../other; echo staged > a.txt; git add a.txt");
    assert_eq!(repo.pull(&second), branch);
    assert_eq!(repo.shell("git status --porcelain"), "M  a.txt");
    assert_has(&repo.shell(&format!("git ls-tree --name-only {branch}")), "first\nsecond");

    repo.ok(&["pull", text(&first["id"])]);
    assert_eq!(tip(), second["result_commit"]);
    let third = repo.json(&["continue", id, "touch third"]);
    let mine = repo.commit(&format!("git checkout -q {branch}"));
    repo.shell("git checkout -q trunk");
    repo.muster(&["pull", text(&third["id"])]).exits(125).says("holds something else");
    assert_eq!(tip(), mine);
}
