//! However a job ends, no process or container is left, and its work comes back.

use crate::lab::{Kind, Lab, Machine, Repo, assert_has, components, sleepers, text, unique_sleep, until};
use serde_json::json;

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    cancel_and_timeout_leave_nothing_and_keep_the_work,
    a_job_ends_when_its_main_process_does,
    #[ignore = "slow; tests/run --full runs it"]
    cancelling_at_any_moment_leaves_nothing,
);

fn impatient_fleet(lab: &Lab, kind: Kind) -> (Machine, Repo) {
    let hub = lab.hub();
    let node = lab.joined(&hub, "worker");
    node.configure("grace = '2s'\nallow_host = ['@admins']\nslots = 4");
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    (node, Repo::new(&hub, "repo"))
}

fn stubborn(seconds: &str) -> String {
    format!(
        "echo a > committed; git add .; git commit -qm a; echo b > left; trap '' TERM; sleep {seconds} & setsid sleep {seconds} & wait"
    )
}

fn cancel_and_timeout_leave_nothing_and_keep_the_work(kind: Kind) {
    let lab = Lab::new();
    let (node, repo) = impatient_fleet(&lab, kind);
    let isolations: &[&str] = if kind == Kind::Host { &["sandbox", "host"] } else { &["container"] };
    for isolation in isolations {
        let seconds = unique_sleep();
        let id = repo.detach(&["--isolation", isolation], &stubborn(&seconds));
        until("the job is under way", || sleepers(&seconds) == 2);
        let cancelled = repo.json(&["cancel", &id]);
        assert_eq!(sleepers(&seconds), 0);
        node.await_clean();
        assert_eq!(cancelled["state"], "cancelled");
        assert_has(text(&cancelled["reason"]), "killed after 2s of grace");
        assert_eq!(repo.changes(&cancelled), ["A committed", "A left"]);
        repo.muster(&["wait", &id]).exits(130);

        let timed_out = repo
            .run(&["--json", "--timeout", "4s", "--isolation", isolation], &stubborn(&seconds))
            .exits(124)
            .json();
        assert_eq!(sleepers(&seconds), 0);
        node.await_clean();
        assert_eq!(timed_out["state"], "timed_out");
        assert_eq!(repo.changes(&timed_out), ["A committed", "A left"]);
    }
}

fn a_job_ends_when_its_main_process_does(kind: Kind) {
    let lab = Lab::new();
    let (_, repo) = impatient_fleet(&lab, kind);
    for isolation in ["sandbox", "host"] {
        let seconds = unique_sleep();
        let ran = repo.run(
            &["--isolation", isolation],
            &format!("sleep {seconds} & (setsid sleep {seconds} &); echo done"),
        );
        assert_eq!((ran.exits(0).stdout.as_str(), sleepers(&seconds)), ("done\n", 0));
    }
}

fn cancelling_at_any_moment_leaves_nothing(kind: Kind) {
    let lab = Lab::new();
    let (node, repo) = impatient_fleet(&lab, kind);
    let (seconds, rounds) = (unique_sleep(), if components::is_full_run() { 50 } else { 10 });
    for round in 0..rounds {
        let id = repo.detach(&[], &format!("exec sleep {seconds}"));
        // The delay is the input here: it moves the cancel through every stage of a job's start.
        std::thread::sleep(std::time::Duration::from_millis(500 * round * round / (rounds * rounds)));
        assert_eq!(repo.json(&["cancel", &id])["state"], "cancelled");
    }
    node.await_clean();
    assert_eq!(sleepers(&seconds), 0);
}

#[test]
fn ctrl_c_cancels_and_gives_the_job_time_to_save() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    let run = repo.begin(&[
        "run",
        "--",
        "sh",
        "-c",
        "trap 'echo saved > state; exit 0' TERM; echo ready; sleep 300 & wait",
    ]);
    run.await_output("ready");
    run.interrupt();
    run.finish().exits(130).says("muster pull");
    let job = hub.json(&["jobs"])[0].clone();
    assert_eq!(
        (&job["state"], &job["reason"]),
        (&json!("cancelled"), &json!(format!("cancelled by {}", hub.user_name())))
    );
    assert_eq!(repo.file(&job, "state"), "saved");
}
