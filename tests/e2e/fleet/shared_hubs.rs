//! Several hubs on one PostgreSQL database and one bucket.

use crate::lab::api::Api;
use crate::lab::fetch::{Visitor, fetch};
use crate::lab::shared::Shared;
use crate::lab::{Kind, Lab, Machine, Repo, assert_has, entries, eventually, files_under, text, until};
use muster_common::base::home::Daemon;
use muster_hub::Listening;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use std::sync::atomic::{AtomicBool, Ordering};

const WAIT_FOR_GO: &str = "echo begun; until [ -e go ]; do sleep 0.05; done; rm go";
/// More than the database takes of a log.
const LONG_LOG: &str = "seq 100000";

/// With the default lease.
fn brisk(hub: &Machine) -> Machine {
    hub.with_env("MUSTER_LEADER_LEASE", "")
}

fn address(hub: &Machine) -> String {
    Listening::of(&hub.home()).unwrap().bound.to_string()
}

fn health(hub: &Machine) -> u16 {
    let console = Listening::of(&hub.home()).unwrap().console.unwrap().url;
    fetch("GET", &format!("{console}/healthz"), &[], "").map_or(0, |answer| answer.status)
}

fn await_told_of(hub: &Machine, person: &Machine, node: &Machine) {
    until("both know of the other hub", || {
        person.ok(&["status"]);
        let book =
            |machine: &Machine| std::fs::read_to_string(machine.state.join("hubs.json")).unwrap_or_default();
        book(person).contains(&address(hub)) && book(node).contains(&address(hub))
    });
}

fn check_served(repo: &Repo, job: &Value) {
    assert_eq!(repo.ok(&["logs", text(&job["id"])]).lines().count(), 100_000);
    assert_eq!(repo.file(job, "made"), "early");
    repo.muster_with_input(&["verify", "-"], &repo.ok(&["receipt", text(&job["id"])])).exits(0);
}

#[test]
fn another_hub_takes_over_from_a_killed_leader_and_no_job_is_lost_or_run_twice() {
    let (kind, shared, lab) = (need!(Kind::host()), need!(Shared::new()), Lab::new());
    let [first, second] = ["first", "second"].map(|name| brisk(&shared.machine(&lab, name)));
    first.configure("daily_budget = 7");
    first.start_hub();
    let person = lab.person(&first, "ops", "admin");
    let (node, repo) = (
        lab.node(&first, "worker", kind, &["--slots", "4", "--allow-host", "ops"]),
        Repo::new(&person, "repo"),
    );
    person.muster_with_input(&["secret", "set", "KEY"], "a-long-value").exits(0);
    let early = repo.job(&[], &format!("{LONG_LOG}; echo early > made"));
    let running =
        repo.begin(&["run", "--json", "--", "sh", "-c", &format!("{WAIT_FOR_GO}; echo late > made")]);
    let late = eventually("it runs", || {
        person.json(&["jobs", "--state", "running"])[0]["id"].as_str().map(str::to_owned)
    });
    person.await_log(&late, "begun");
    second.start_hub();
    await_told_of(&second, &person, &node);
    assert_eq!((health(&first), health(&second)), (200, 503));

    let (tally, is_over) = (lab.path("tally"), AtomicBool::new(false));
    let runs =
        || std::fs::read_to_string(&tally).unwrap_or_default().lines().map(str::to_owned).collect::<Vec<_>>();
    let script = format!("echo $MUSTER_JOB_ID >> {}", tally.display());
    let mut submitted: Vec<String> = std::thread::scope(|scope| {
        let submit = || {
            let turns = (0..400).take_while(|_| !is_over.load(Ordering::Relaxed));
            turns.map(|_| person.detach(&["--no-repo", "--isolation", "host"], &script)).collect::<Vec<_>>()
        };
        let submitters = [scope.spawn(submit), scope.spawn(submit)];
        until("jobs flow", || runs().len() > 10);
        first.kill(Daemon::Hub);
        second.await_state("leads now");
        let before = runs().len();
        until("jobs flow again", || runs().len() > before + 10);
        is_over.store(true, Ordering::Relaxed);
        submitters.into_iter().flat_map(|submitter| submitter.join().unwrap()).collect()
    });
    node.let_go(&late);
    assert_eq!(repo.file(&running.finish().exits(0).json(), "made"), "late");
    until("all have ended", || person.json(&["status"])["jobs"] == json!({"succeeded": submitted.len() + 2}));
    let mut ran = runs();
    ran.sort();
    submitted.sort();
    assert_eq!(ran, submitted);

    check_served(&repo, &early);
    repo.job(&["--secret", "KEY"], "test $KEY = a-long-value");
    assert_eq!(person.json(&["usage"])["daily_budget_usd"], 7.0);
    assert_eq!(files_under(&second.state.join("hub/blobs")).len(), 0);
    // A hub that is told to stop hands over.
    first.start_hub();
    first.await_state("stands by");
    second.ok(&["down"]);
    repo.job(&[], "true");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_leader_that_is_frozen_and_thawed_changes_nothing_and_stands_by() {
    let (kind, shared, lab) = (need!(Kind::host()), need!(Shared::new()), Lab::new());
    let (first, second) = (brisk(&shared.machine(&lab, "first")), shared.machine(&lab, "second"));
    first.start_hub();
    let person = lab.person(&first, "ops", "admin");
    let (node, repo) = (lab.node(&first, "worker", kind, &[]), Repo::new(&person, "repo"));
    let (id, api) = (repo.detach(&[], WAIT_FOR_GO), Api::of(&first, "admin"));
    person.await_log(&id, "begun");
    second.start_hub();
    await_told_of(&second, &person, &node);

    let pid = Pid::from_raw(first.home().running(Daemon::Hub).unwrap() as i32).unwrap();
    kill_process(pid, Signal::STOP).unwrap();
    // These wait for it in its sockets.
    let stale = api.begin(&format!("/api/v1/jobs/{id}/cancel"), &["-X", "POST"]);
    node.let_go(&id);
    second.await_state("leads now");
    assert_eq!(person.await_job(&id, "succeeded")["attempt"], 1);
    person.await_node("worker", "ready");

    let rows = || {
        shared.query("SELECT record FROM jobs UNION ALL SELECT action FROM audit UNION ALL SELECT epoch::text FROM leader ORDER BY 1")
    };
    let before =
        eventually("the audit log is written", || Some(rows()).filter(|rows| rows.contains("job.submit")));
    kill_process(pid, Signal::CONT).unwrap();
    first.await_state("stands by");
    assert!(!stale.finish().stdout.contains(&id));
    assert_eq!(rows(), before);
    assert_eq!((health(&first), health(&second)), (503, 200));
    first.job(&["--no-repo"], "true");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn jobs_go_on_while_the_database_or_the_bucket_is_away() {
    let (kind, shared, lab) = (need!(Kind::host()), need!(Shared::new()), Lab::new());
    let (hub, to_database, to_bucket) = shared.relayed(&brisk(&shared.machine(&lab, "hub")));
    hub.start_hub();
    let (node, repo) = (lab.node(&hub, "worker", kind, &[]), Repo::new(&hub, "repo"));
    let script = format!("{WAIT_FOR_GO}; {LONG_LOG}; echo early > made");
    for (relay, why) in [(&to_bucket, "the bucket does not answer"), (&to_database, "database")] {
        let id = repo.detach(&[], &script);
        hub.await_log(&id, "begun");
        relay.cut();
        repo.commit("echo more >> a.txt");
        node.let_go(&id);
        until("the job has worked on", || node.tree_of(&id).join("made").exists());
        repo.run(&[], "true").exits(125).says(why);
        relay.heal();
        until("the hub is back", || hub.muster(&["status"]).code == 0);
        let job = hub.await_job(&id, "succeeded");
        assert_eq!(
            (hub.ok(&["logs", &id]).lines().count(), repo.file(&job, "made").as_str()),
            (100_001, "early")
        );
    }

    to_database.freeze();
    hub.await_state("no longer leads");
    to_database.heal();
    hub.await_state("leads now");
    repo.job(&[], "true");
}

#[test]
fn a_hub_that_is_set_up_wrongly_says_how_and_takes_no_lease() {
    let (shared, other, lab) = (need!(Shared::new()), need!(Shared::new()), Lab::new());
    let port = shared.server.rsplit(':').next().unwrap();
    let by_name = format!("postgres://muster@localhost:{port}/{}", shared.name);
    let trusting = format!("{by_name}?sslrootcert={}", std::env::var("TEST_POSTGRES_CA").unwrap());
    let hub = shared
        .machine(&lab, "hub")
        .with_env("MUSTER_DATABASE", &trusting)
        .with_env("PGPASSWORD", "test-password");
    hub.start_hub();
    let over_tls = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid), lease WHERE application_name = holder";
    assert_eq!(shared.query(over_tls), "t");
    hub.ok(&["down"]);
    let stranger = other.machine(&lab, "stranger");
    stranger.start_hub();

    shared.query(&format!(
        "CREATE DATABASE {}_latin ENCODING 'LATIN1' LOCALE 'C' LOCALE_PROVIDER libc TEMPLATE template0",
        shared.name
    ));
    let newcomer = shared.machine(&lab, "newcomer");
    for (variable, value, why) in [
        ("MUSTER_DATABASE", format!("{}_latin", shared.database()), "encoding is LATIN1"),
        ("MUSTER_MASTER_KEY", "0".repeat(64), "is not this database's key"),
        ("MUSTER_MASTER_KEY", String::new(), "need the same master key"),
        (
            "MUSTER_DATABASE",
            shared.database().replace("test-password", "hush"),
            "password authentication failed",
        ),
        ("MUSTER_DATABASE", format!("{}/absent", shared.server), "does not exist"),
        ("MUSTER_DATABASE", format!("{by_name}?sslmode=require"), "add sslrootcert"),
        ("MUSTER_BLOBS", String::new(), "lacks this hub's blobs"),
        ("MUSTER_BLOBS", format!("s3://muster/{}", other.name), "another hub's blobs"),
        ("AWS_SECRET_ACCESS_KEY", "hush".to_owned(), "the bucket refuses the hub"),
        ("AWS_ALLOW_HTTP", "false".to_owned(), "AWS_ALLOW_HTTP"),
    ] {
        let ran = newcomer.with_env(variable, &value).muster(&["hub", "serve", "--listen", "127.0.0.1:0"]);
        assert!(!ran.exits(125).says(why).stderr.contains("hush"));
    }
    let mistyped = newcomer.muster(&["hub", "serve", "--database", "mysql://u:hush@db.example.com/m"]);
    assert!(!mistyped.exits(2).says("postgres://").stderr.contains("hush"));
    assert_eq!(shared.query("SELECT epoch FROM leader"), "1");
    newcomer.configure("master_key = 0hush");
    assert!(!newcomer.muster(&["hub", "serve"]).exits(2).says("is it in quotes?").stderr.contains("hush"));
    hub.with_env("MUSTER_DATABASE", "").muster(&["hub", "serve"]).exits(125).says("give --database");
    hub.muster(&["hub", "backup", "copy"]).exits(125).says("their own tools");
}

#[test]
fn a_hub_moves_from_sqlite_whole_and_nobody_enrols_again() {
    let (kind, shared, lab) = (need!(Kind::host()), need!(Shared::new()), Lab::new());
    let (hub, node, _) = lab.fleet(kind, &[]);
    let person = lab.person(&hub, "ops", "admin");
    let repo = Repo::new(&person, "own");
    person.muster_with_input(&["secret", "set", "KEY"], "a-long-value").exits(0);
    repo.shell("echo 'command = \"true\"' > nightly.toml");
    repo.ok(&["schedule", "add", "nightly", "--cron", "0 0 1 1 *", "--file", "nightly.toml"]);
    let early = repo.job(&[], &format!("{LONG_LOG}; echo early > made"));
    let running = repo.detach(&[], WAIT_FOR_GO);
    person.await_log(&running, "begun");
    let lists: [&[&str]; 4] =
        [&["jobs", "--state", "succeeded"], &["secret", "list"], &["schedule", "list"], &["user", "list"]];
    let before = lists.map(|list| person.json(list));

    let moved = shared.reached_from(&hub);
    moved.muster(&["hub", "migrate"]).exits(125).says("stop it first");
    hub.kill(Daemon::Hub);
    moved.muster(&["hub", "serve"]).exits(125).says("muster hub migrate");
    moved.with_env("AWS_SECRET_ACCESS_KEY", "wrong").muster(&["hub", "migrate"]).exits(125).says("refuses");
    let (only_database, blobs) =
        (moved.with_env("MUSTER_BLOBS", ""), files_under(&hub.state.join("hub/blobs")));
    only_database.ok(&["hub", "migrate"]);
    // As if it had been killed just after its commit.
    let interrupted = json!({"format": 1, "database": false, "blobs": false, "is_moving": true});
    std::fs::write(hub.state.join("hub/elsewhere.json"), interrupted.to_string()).unwrap();
    hub.muster(&["hub", "serve"]).exits(125).says("was interrupted");
    assert_eq!(only_database.json(&["hub", "migrate"])["rows"], 0);
    assert_eq!(moved.json(&["hub", "migrate"])["blobs"], blobs.len());
    moved.muster(&["hub", "migrate"]).exits(125).says("on PostgreSQL already");
    hub.muster(&["hub", "serve"]).exits(125).says("give --database");
    hub.shell("cd $MUSTER_HOME/hub; rm -r hub.db* blobs cache");
    moved.start_hub();
    assert_eq!(lists.map(|list| person.json(list)), before);

    let key = hub.state.join("hub/master.key");
    let second =
        shared.reached_from(&lab.machine("second")).with_env("MUSTER_MASTER_KEY_FILE", key.to_str().unwrap());
    second.start_hub();
    await_told_of(&second, &person, &node);
    moved.ok(&["down"]);
    node.let_go(&running);
    assert_eq!(person.await_job(&running, "succeeded")["attempt"], 1);
    check_served(&repo, &early);
    repo.job(&["--secret", "KEY"], "test $KEY = a-long-value");

    let other = lab.machine("other");
    other.start_hub();
    other.kill(Daemon::Hub);
    shared.reached_from(&other).muster(&["hub", "migrate"]).exits(125).says("holds a hub already");
}

#[test]
fn lists_pages_and_retention_work_on_postgresql() {
    let (kind, shared, lab) = (need!(Kind::host()), need!(Shared::new()), Lab::new());
    let hub = shared.machine(&lab, "hub");
    hub.configure("keep_logs = '1ms'\nkeep_results = '1ms'");
    hub.start_hub();
    let (_node, repo) = (lab.node(&hub, "worker", kind, &[]), Repo::new(&hub, "repo"));
    repo.shell("echo dirty > a.txt");
    let job = repo.job(&["--dirty"], &format!("{LONG_LOG}; echo 100% > made"));
    let (id, failed) = (text(&job["id"]), repo.detach(&[], "false"));
    hub.await_job(&failed, "failed");
    assert_eq!(hub.json(&["show", &id[..5]])["id"], id);
    assert_eq!(hub.json(&["jobs", "--state", "failed"])[0]["id"], failed);

    let visitor = Visitor::by_link(&hub.ok(&["console"]));
    for (path, expected) in [
        ("/", failed.as_str()),
        ("/jobs?q=100%25+SEQ&node=worker&state=succeeded,lost&review=1", id),
        ("/jobs?review=held", "No job"),
        ("/jobs/new", "like its last job"),
        ("/nodes/worker", id),
        (&format!("/jobs/{id}/changes?wait=1"), "100%"),
        (&format!("/jobs/{id}/network"), "Hosts"),
        ("/audit", "job.submit"),
        ("/usage", "Days are in UTC"),
    ] {
        assert_has(&visitor.get(path).body, expected);
    }
    assert_has(&Api::of(&hub, "viewer").fetch("/metrics", &[]).body, "muster_");
    assert_has(&hub.ok(&["events"]), id);
    hub.ok(&["usage"]);

    repo.pull(&job);
    hub.ok(&["gc"]);
    hub.muster(&["diff", id]).exits(125).says("freed");
    assert_eq!(shared.query("SELECT COUNT(*) FROM (SELECT blob FROM discarded_blobs UNION ALL SELECT blob FROM log_chunks WHERE blob IS NOT NULL) AS kept"), "0");
    assert_eq!(entries(&hub.state.join("hub/blobs/incoming")).len(), 0);
}
