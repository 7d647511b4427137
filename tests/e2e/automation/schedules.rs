//! Job files that the hub runs by the clock. The expressions here have a field for seconds.

use crate::fakes::http;
use crate::lab::gitea::{self, Gitea};
use crate::lab::{Kind, Lab, Machine, Ran, Repo, assert_has, eventually, files_containing, text, until};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

const EACH_SECOND: &str = "* * * * * *";
const NEW_YEAR: &str = "0 0 1 1 *";

fn add(machine: &Machine, name: &str, cron: &str, file: &str) -> Ran {
    machine
        .muster_with_input(&["schedule", "add", name, "--cron", cron, "--time-zone", "UTC", "-f", "-"], file)
}

#[track_caller]
fn await_schedule(hub: &Machine, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    eventually(what, || Some(hub.json(&["schedule", "list"])[0].take()).filter(&holds))
}

fn has_run(schedule: &Value) -> bool {
    schedule["last_jobs"] != json!([])
}

fn job_count(hub: &Machine) -> usize {
    hub.json(&["jobs"]).as_array().unwrap().len()
}

/// A hub that trusts a server of the repository `origin`, and that one's URL. `before` sees each fetch first.
fn hub_and_remote(lab: &Lab, before: impl Fn() + Clone + Send + Sync + 'static) -> (Machine, Repo, String) {
    let tls = http::Tls::new();
    std::fs::write(lab.path("authority.pem"), &tls.authority_pem).unwrap();
    let hub = lab.machine("hub").with_env("GIT_SSL_CAINFO", lab.path("authority.pem").to_str().unwrap());
    hub.start_hub();
    let origin = Repo::new(&hub, "origin");
    origin.shell("git update-server-info");
    let folder = origin.folder.join(".git");
    let port = http::serve(Some(&tls), move |request, mut out| {
        let path = request.path().trim_start_matches("/app.git/");
        if path == "info/refs" {
            before();
        }
        http::send_file(&mut out, &folder, path);
    });
    (hub, origin, format!("https://127.0.0.1:{port}/app.git"))
}

#[test]
fn a_schedule_is_checked_as_a_submit_would_be_and_keeps_its_zone_by_name() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    for (cron, file, code, expected) in [
        ("every day", "command = 'true'", 2, "not a cron expression"),
        ("0 0 30 2 *", "command = 'true'", 2, "never comes due"),
        (NEW_YEAR, "comand = 'true'", 2, "did you mean `command`"),
        (NEW_YEAR, "command = 'true'\ndirty = true", 2, "take `dirty` out"),
        (NEW_YEAR, "command = 'true'\nafter = 'abc'", 2, "take `after` out"),
        (NEW_YEAR, "command = 'true'\nsecrets = 'ABSENT'", 125, "there is no secret ABSENT"),
        (NEW_YEAR, "command = 'true'\nnode = 'absent'", 125, "no node is named absent"),
    ] {
        add(&repo, "yearly", cron, file).exits(code).says(expected);
    }
    assert_eq!(hub.json(&["schedule", "list"]), json!([]));

    let commit = repo.commit("echo \"command = 'true'\" > job.toml");
    let command = ["schedule", "add", "yearly", "--cron", NEW_YEAR, "-f", "job.toml"];
    repo.with_env("TZ", "EST5EDT,M3.2.0,M11.1.0").muster(&command).exits(2).says("--time-zone");
    repo.with_env("TZ", "Asia/Tokyo").muster(&command).exits(0).says("every run starts from commit");
    let listed = hub.json(&["schedule", "list"])[0].take();
    assert_eq!((&listed["time_zone"], &listed["pinned_commit"]), (&json!("Asia/Tokyo"), &json!(commit)));
    assert_has(text(&listed["next_run"]), "-12-31T15:00:00Z");
    assert_has(&hub.ok(&["schedule", "list"]), "-01-01 00:00:00 JST");
    add(&repo, "yearly", NEW_YEAR, "command = 'true'").exits(125).says("named yearly already");
    assert_eq!(job_count(&hub), 0);

    lab.reader(&hub, "dev", "submitter")
        .muster(&["schedule", "rm", "yearly"])
        .exits(125)
        .says("only they or an admin");
    hub.ok(&["schedule", "rm", "yearly"]);
    hub.muster(&["schedule", "rm", "yearly"]).exits(125).says("no schedule is named yearly");
}

#[test]
fn each_firing_fetches_the_checkouts_remote_and_a_failure_is_shown_until_it_is_over() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, origin, url) = hub_and_remote(&lab, || ());
    lab.node(&hub, "worker", kind, &[]);
    let with_login = url.replace("://", "://bot:hunter2@");
    add(&hub, "often", EACH_SECOND, &format!("command = 'true'\nrepo = '{with_login}'"))
        .exits(2)
        .says("keep the login");
    let clone = Repo::made_by(
        &hub,
        "clone",
        &format!("git clone -q origin clone; git -C clone remote set-url origin {with_login}"),
    );
    clone.commit("echo unpushed > a.txt");
    add(&clone, "often", EACH_SECOND, "command = 'cat a.txt'").exits(0).says("fetches the default branch");
    let last_output = |schedule: &Value| {
        let id = schedule["last_jobs"][0].as_str()?;
        hub.muster(&["wait", id]);
        Some(hub.muster(&["logs", id]).stdout)
    };
    assert_eq!(last_output(&await_schedule(&hub, "it has run", has_run)).unwrap(), "one\n");

    origin.commit("echo 'timout = 1' > .muster.toml; echo newer > a.txt");
    origin.shell("git update-server-info");
    await_schedule(&hub, "it fails", |schedule| schedule["last_error"].to_string().contains("timout"));
    let seen = lab.reader(&hub, "guest", "viewer").ok(&["schedule", "list"]);
    assert!(seen.contains("it failed") && !seen.contains("timout"), "{seen}");
    origin.commit("rm .muster.toml");
    origin.shell("git update-server-info");
    let mended = await_schedule(&hub, "it runs again", |schedule| schedule["last_error"].is_null());
    assert_eq!(last_output(&mended).unwrap(), "newer\n");
    assert_eq!(files_containing(&hub.state, b"hunter2").len(), 0);
}

#[test]
fn a_hub_that_is_killed_in_a_firing_finishes_that_one_and_no_other() {
    const FETCHES_OF_ADD: usize = 4;
    let (lab, fetches, is_held) =
        (Lab::new(), Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(true)));
    let (counted, held) = (fetches.clone(), is_held.clone());
    let (hub, _, url) = hub_and_remote(&lab, move || {
        if counted.fetch_add(1, SeqCst) == FETCHES_OF_ADD {
            until("the hub is killed", || !held.load(SeqCst));
        }
    });
    add(&hub, "often", EACH_SECOND, &format!("command = 'true'\nqueue = true\nrepo = '{url}'")).exits(0);
    until("a firing fetches", || fetches.load(SeqCst) == FETCHES_OF_ADD + 1);
    let begun = hub.json(&["schedule", "list"])[0]["next_run"].take();
    hub.kill(Daemon::Hub);
    is_held.store(false, SeqCst);
    await_seconds_after(&begun, 2);
    hub.start_hub();
    let schedule = await_schedule(&hub, "it skips", |schedule| schedule["skipped"] != 0);
    assert_eq!((&schedule["last_run"], job_count(&hub)), (&begun, 1));
}

fn await_seconds_after(time: &Value, seconds: i64) {
    let time: jiff::Timestamp = text(time).parse().unwrap();
    until("more firings are due", || jiff::Timestamp::now().as_second() >= time.as_second() + seconds);
}

#[test]
fn firings_that_the_hub_was_down_for_come_to_one_and_no_kill_makes_a_second_job() {
    let lab = Lab::new();
    let hub = lab.hub();
    add(&hub, "often", EACH_SECOND, "command = 'true'\nno_repo = true\nqueue = true\nvariants = 8").exits(0);
    // Most likely between two variants.
    until("a job is there", || job_count(&hub) > 0);
    hub.kill(Daemon::Hub);
    hub.start_hub();
    await_schedule(&hub, "it skips", |schedule| schedule["skipped"] != 0);
    assert_eq!(job_count(&hub), 8);

    let before = hub.json(&["schedule", "list"])[0].take();
    hub.kill(Daemon::Hub);
    let killed = json!(jiff::Timestamp::now());
    await_seconds_after(&killed, 4);
    hub.start_hub();
    let second = |time: &Value| text(time).parse::<jiff::Timestamp>().unwrap().as_second();
    let after =
        await_schedule(&hub, "it has caught up", |now| second(&now["last_skipped"]) >= second(&killed) + 4);
    let firings = after["skipped"].as_i64().unwrap() - before["skipped"].as_i64().unwrap();
    assert!(
        firings <= second(&after["last_skipped"]) - second(&before["last_skipped"]) - 3,
        "{before} {after}"
    );
}

#[test]
fn a_schedule_has_its_owners_rights_as_they_are_now_and_stops_for_good_with_them() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, _) = lab.fleet(kind, &[]);
    let person = lab.person(&hub, "dev", "submitter");
    hub.muster_with_input(&["secret", "set", "TOKEN", "--user", "dev"], "a-value-of-some-length").exits(0);
    add(&person, "theirs", EACH_SECOND, "command = 'true'\nno_repo = true\nsecrets = 'TOKEN'").exits(0);
    let id = await_schedule(&hub, "it has run", has_run)["last_jobs"][0].take();
    assert_eq!(hub.await_job(text(&id), "succeeded")["submitter"], "dev");

    hub.muster_with_input(&["secret", "set", "TOKEN", "--user", "other"], "a-value-of-some-length").exits(0);
    await_schedule(&hub, "it is refused", |schedule| {
        schedule["last_error"].to_string().contains("dev may not use")
    });
    hub.ok(&["user", "revoke", "dev"]);
    lab.machine("successor").ok(&["login", &hub.token(&["--role", "submitter", "--name", "dev"])]);
    let stopped = hub.json(&["schedule", "list"])[0].take();
    assert!(stopped["next_run"].is_null() && text(&stopped["last_error"]).contains("dev was revoked"));
    hub.ok(&["schedule", "rm", "theirs"]);
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_file_that_publishes_starts_from_the_fresh_target_and_opens_a_pull_request() {
    let (lab, kind) = (Lab::new(), need!(Kind::host()));
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    team.hub.ok(&["node", "drain", "worker"]);
    let file = "command = 'echo routine > a.txt'\npublish = 'pr'";
    add(&team.repo, "often", EACH_SECOND, file).exits(0).says("fetches the target branch");
    let first = await_schedule(&team.hub, "it has run", has_run)["last_jobs"].take();
    let fresh = team.push_to("trunk", "touch newer");
    team.hub.ok(&["cancel", text(&first[0])]);
    let second =
        await_schedule(&team.hub, "it runs again", |now| now["last_jobs"] != first)["last_jobs"].take();
    team.hub.ok(&["schedule", "rm", "often"]);
    team.hub.ok(&["node", "resume", "worker"]);
    let job = team.hub.await_job(text(&second[0]), "succeeded");
    assert_eq!(job["base_commit"], fresh);
    until("there is a pull request", || gitea.pulls().len() == 1);
    assert_eq!(team.file(text(&job["branch"]), "a.txt"), "routine");
}

#[test]
fn a_restored_hub_does_not_repeat_a_firing_from_after_its_backup() {
    let lab = Lab::new();
    let (hub, backup) = (lab.hub(), lab.path("backup"));
    add(&hub, "yearly", NEW_YEAR, "command = 'true'\nno_repo = true\nqueue = true").exits(0);
    hub.kill(Daemon::Hub);
    let new_year_2026 = "UPDATE schedules SET next_at = 1767225600000";
    rusqlite::Connection::open(hub.state.join("hub/hub.db")).unwrap().execute(new_year_2026, []).unwrap();
    hub.ok(&["hub", "backup", backup.to_str().unwrap()]);
    hub.start_hub();
    await_schedule(&hub, "it has run", has_run);
    hub.kill(Daemon::Hub);
    hub.shell("rm -r $MUSTER_HOME/hub");
    hub.ok(&["hub", "restore", backup.to_str().unwrap()]);
    hub.start_hub();
    await_schedule(&hub, "it has skipped", |schedule| schedule["skipped"] == 1);
    assert_eq!(job_count(&hub), 0);
}
