//! A node with `when = "idle"` works only while its owner does not.

use crate::lab::components::{ordinary_user, skip};
use crate::lab::{Kind, Lab, Machine, assert_has, entries, sleepers, text, unique_sleep, until};
use muster_common::base::home::Daemon;
use serde_json::json;
use std::fs;

const WAIT: &str = "until [ -e go ]; do sleep 0.05; done; rm go";
const PROBE: &str = r#"when = "idle"
idle_probe = 'if [ -e "$HOME/here" ]; then echo "the owner is here"; exit 1; fi'
idle_on_battery = true
keep_awake = false
"#;

fn owner_comes(node: &Machine) {
    fs::write(node.user_home.join("here"), "").unwrap();
}

fn owner_goes(node: &Machine) {
    fs::remove_file(node.user_home.join("here")).unwrap();
}

/// Three sleepers: a child, one in a session of its own, and one that is an orphan too.
fn scatter(seconds: &str) -> String {
    format!("sleep {seconds} & setsid sleep {seconds} & (setsid sleep {seconds} &)")
}

fn stopped_sleepers(seconds: &str) -> usize {
    let is_stopped = |process: &std::path::PathBuf| {
        let read = |name| fs::read_to_string(process.join(name)).unwrap_or_default();
        read("cmdline") == format!("sleep\0{seconds}\0") && read("stat").contains(") T ")
    };
    entries("/proc".as_ref()).into_iter().filter(is_stopped).count()
}

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    jobs_pause_for_the_owner_and_then_move_or_go_on
);

fn jobs_pause_for_the_owner_and_then_move_or_go_on(kind: Kind) {
    let (lab, seconds) = (Lab::new(), unique_sleep());
    // Longer than the limits below, so the move shows that they have passed.
    lab.machine("worker").configure(&format!("{PROBE}idle_move_after = '13s'"));
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &["--slots", "3"]);
    repo.commit("echo 'echo whole >> work' > fix.sh");
    let agent = repo.ask("scripted", &[], "echo half > work; sleep 300");
    until("the agent has begun", || node.tree_of(&agent).join("work").exists());
    let limits = ["--timeout", "12s", "--stall", "12s", "--check", "test -e done"];
    let command = repo.detach(&limits, &format!("{}; {WAIT}; touch done", scatter(&seconds)));
    until("the command has begun", || sleepers(&seconds) == 3);

    owner_comes(&node);
    until("every process is stopped", || stopped_sleepers(&seconds) == 3);
    node.let_go(&command);
    assert_eq!(hub.await_node("worker", "in_use")["reason"], "the owner is here");
    assert_eq!(hub.json(&["status"])["jobs"], json!({"paused": 2}));
    assert_has(
        &hub.ok(&["why", &command]),
        "(the owner is here); it goes on when that node is idle, and cannot",
    );
    until("the pause has led to a checkpoint", || hub.json(&["show", &agent])["checkpoint"].is_object());
    let queued = repo.detach(&["--node", "worker"], "true");
    assert_has(&hub.ok(&["why", &queued]), "is in use: the owner is here");
    // Whoever upgrades a machine is using it.
    node.ok(&["node", "check", "curl"]);

    lab.node(&hub, "spare", kind, &[]);
    let moved = hub.ended(&agent, "succeeded");
    assert_eq!((text(&moved["node"]), repo.file(&moved, "work").as_str()), ("spare", "half\nwhole"));
    assert_eq!((stopped_sleepers(&seconds), text(&hub.json(&["show", &command])["state"])), (3, "paused"));

    owner_goes(&node);
    let stayed = hub.ended(&command, "succeeded");
    assert_eq!((&stayed["node"], &stayed["attempt"]), (&json!("worker"), &json!(1)));
    hub.muster(&["logs", &command]).says("paused, because its node is in use").says("so it goes on");
    hub.ended(&queued, "succeeded");
    node.await_clean();
}

#[test]
fn an_unconfined_job_pauses_with_no_hub_and_no_daemon_and_can_be_cancelled() {
    let (lab, seconds) = (Lab::new(), unique_sleep());
    let hub = lab.hub();
    let (node, flags) = (lab.joined(&hub, "worker"), ["--executor", "host", "--allow-host", "@admins"]);
    node.configure(PROBE);
    node.start_node(&flags);
    let script = format!("trap 'echo bye; exit' TERM; {}; wait", scatter(&seconds));
    hub.await_node("worker", "ready");
    let id = hub.detach(&["--no-repo", "--isolation", "host"], &script);
    until("it has begun", || sleepers(&seconds) == 3);
    let await_stopped = |count| until("it is paused or goes on", || stopped_sleepers(&seconds) == count);

    hub.kill(Daemon::Hub);
    owner_comes(&node);
    await_stopped(3);
    owner_goes(&node);
    await_stopped(0);

    node.kill(Daemon::Node);
    await_stopped(3);
    node.start_node(&flags);
    await_stopped(0);

    owner_comes(&node);
    await_stopped(3);
    node.kill(Daemon::Node);
    node.start_node(&flags);
    hub.start_hub();
    hub.await_job(&id, "paused");
    assert_eq!(stopped_sleepers(&seconds), 3);
    hub.ok(&["cancel", &id]);
    hub.ended(&id, "cancelled");
    assert_eq!((hub.ok(&["logs", &id]).as_str(), sleepers(&seconds)), ("bye", 0));
}

#[test]
fn a_paused_job_still_ends_with_its_lease_and_one_that_goes_on_with_its_timeout() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    lab.machine("worker").configure(PROBE);
    let (hub, node, repo) = lab.scripted_fleet(kind, "lease = '10s'", &["--slots", "2"]);
    let (leased, timed) = (unique_sleep(), unique_sleep());
    repo.detach(&["--retries", "1"], &format!("[ $MUSTER_ATTEMPT != 1 ] || sleep {leased}"));
    until("the first has begun", || sleepers(&leased) == 1);
    let id = repo.detach(&["--timeout", "8s"], &format!("sleep {timed}"));
    until("the second has begun", || sleepers(&timed) == 1);
    owner_comes(&node);
    until("both are paused", || stopped_sleepers(&leased) + stopped_sleepers(&timed) == 2);

    hub.kill(Daemon::Hub);
    until("the lease has ended the first", || sleepers(&leased) == 0);
    assert_eq!(stopped_sleepers(&timed), 1);
    owner_goes(&node);
    hub.start_hub();
    until("the second has timed out", || hub.json(&["show", &id])["state"] == "timed_out");
}

#[test]
fn a_node_that_cannot_tell_takes_no_work_and_says_why() {
    let lab = Lab::new();
    let hub = lab.hub();
    // Not root, who could read the input devices of the machine that runs this.
    let node = lab.machine_of("worker", ordinary_user());
    node.ok(&["node", "join", &hub.token(&["--role", "node"]), "--name", "worker"]);
    let await_reason = |expected: &str| {
        until(expected, || hub.json(&["node", "show", "worker"])["reason"].to_string().contains(expected));
        assert_eq!(hub.json(&["nodes"])[0]["state"], "in_use");
    };
    let restart = |node: &Machine, settings: &str| {
        node.kill(Daemon::Node);
        node.configure(&format!("when = 'idle'\nidle_on_battery = true\nkeep_awake = false\n{settings}"));
        node.start_node(&["--executor", "host"]);
    };

    restart(&node, "idle_probe = 'echo no display >&2; exit 3'");
    await_reason("cannot tell whether its owner is there: its idle_probe must exit with 0 or 1");
    assert_has(&hub.muster(&["doctor", "--node", "worker"]).exits(1).stdout, "exited with 3: no display");

    let day = jiff::Timestamp::now().in_tz("UTC").unwrap().weekday().wrapping_add(3);
    restart(&node, &format!("idle_probe = 'true'\nidle_hours = ['{day:?}']"));
    await_reason(&format!("it works only {day:?}"));

    if ordinary_user().is_none() && fs::File::open("/dev/input/event0").is_ok() {
        return skip("this user can read input devices, so the node would not ask logind");
    }
    let logind = r#"[ "$1" = list-sessions ] && echo "2 1000 owner seat0 tty2" || cat "$HOME/session""#;
    let node = node.with_program("loginctl", logind).with_program("who", r#"cat "$HOME/logins""#);
    let set = |name: &str, text: &str| node.shell(&format!("printf '{text}' > new; mv new {name}"));
    set("logins", "");
    restart(&node, "");
    await_reason("or ask logind (`loginctl` exited with 1");
    set("session", r"Type=wayland\nClass=user\nActive=yes\nIdleHint=no\nIdleSinceHint=0\n");
    await_reason("its desktop was in use in the last 10m");
    set("session", r"Type=wayland\nClass=user\nActive=yes\nIdleHint=yes\nIdleSinceHint=1000000\n");
    hub.await_node("worker", "ready");
    set("terminal", "");
    set("logins", &format!(r"owner ..{}/terminal 2024-01-01 09:00\n", node.user_home.display()));
    await_reason("somebody typed in a terminal");
}

#[test]
fn the_machine_is_kept_awake_only_while_it_works() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.hub();
    // As for a service's user, whom polkit refuses the sleep lock.
    let inhibit = r#"[ "$1" = --what=idle ] || exit 1; shift 3; touch "$HOME/lock"; "$@"; rm "$HOME/lock""#;
    let node = lab.joined(&hub, "worker").with_program("systemd-inhibit", inhibit);
    node.configure(&PROBE.replace("keep_awake = false", ""));
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    let await_lock =
        |is_held| until("the lock is taken or gone", || node.user_home.join("lock").exists() == is_held);
    assert_has(&hub.muster(&["doctor", "--node", "worker"]).stdout, "inhibit-block-sleep");
    await_lock(false);

    let id = hub.detach(&["--no-repo"], &format!("echo ready; {WAIT}"));
    hub.await_log(&id, "ready");
    await_lock(true);
    owner_comes(&node);
    await_lock(false);
    owner_goes(&node);
    await_lock(true);
    node.kill(Daemon::Node);
    await_lock(false);
    node.start_node(&kind.flags());
    await_lock(true);
    node.let_go(&id);
    hub.ended(&id, "succeeded");
    await_lock(false);
}
