//! What a job and a command make of signals, restarts and broken settings.

use crate::fakes::engine;
use crate::lab::{Kind, Lab, Repo, Running, components, until};
use muster_common::base::home::Daemon;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

#[test]
fn a_job_inherits_no_signal_state() {
    let (_, lab) = (need!(Kind::host()), Lab::new());
    let machine = lab.machine("laptop").with_env("PROGRAM", env!("CARGO_BIN_EXE_muster"));
    machine.shell("trap '' HUP QUIT INT USR1; \"$PROGRAM\" up --executor host");
    for isolation in ["sandbox", "host"] {
        let masks = machine.run(
            &["--no-repo", "--isolation", isolation],
            "exec awk '/^Sig(Ign|Blk)/ { print $2 }' /proc/self/status",
        );
        assert_eq!(masks.exits(0).stdout, "0000000000000000\n".repeat(2), "{isolation}");
    }
}

#[test]
fn a_cancel_ends_a_job_whose_container_is_never_made() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    let [is_hung, has_waited] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let (hung, waited) = (is_hung.clone(), has_waited.clone());
    engine::relay(&lab.path("engine"), move |request| {
        let hangs = request.path().ends_with("/containers/create") && hung.load(SeqCst);
        waited.fetch_or(hangs, SeqCst);
        while hangs && hung.load(SeqCst) {
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        !hangs
    });
    lab.machine("worker").configure(&format!("docker_host = {:?}\nspares = 0", lab.path("engine")));
    let (hub, _, repo) = lab.fleet(kind, &[]);
    is_hung.store(true, SeqCst);
    let id = repo.detach(&[], "true");
    until("the node waits for the engine", || has_waited.load(SeqCst));
    hub.ok(&["cancel", &id]);
    hub.ended(&id, "cancelled");
    is_hung.store(false, SeqCst);
}

#[test]
fn a_submit_waits_for_a_hub_that_restarts() {
    let lab = Lab::new();
    let hub = lab.hub();
    let repo = Repo::new(&hub, "repo");
    hub.kill(Daemon::Hub);
    let submit = repo.begin(&["run", "--detach", "--queue", "--", "true"]);
    submit.await_output("trying again");
    hub.start_hub();
    hub.await_job(submit.finish().exits(0).stdout.trim(), "queued");
}

#[test]
fn a_first_run_that_is_interrupted_is_finished_by_the_next() {
    let (_, lab) = (need!(Kind::host()), Lab::new());
    let machine = lab.machine("laptop");
    let mut first = machine
        .command(&["run", "--no-repo", "--", "sleep", "300"])
        .stderr(std::process::Stdio::null())
        .spawn()
        .unwrap();
    while !machine.home().login_file().exists() && first.try_wait().unwrap().is_none() {
        std::thread::yield_now();
    }
    // A command that comes at this moment must know the login for one to its own hub.
    let listening = muster_hub::Listening::of(&machine.home());
    first.kill().and_then(|()| first.wait()).unwrap();
    assert!(listening.is_some());
    Running::start(machine.command(&["run", "--no-repo", "--", "true"])).finish().exits(0);
}

#[test]
fn a_hub_that_an_interrupted_command_left_starting_is_replaced() {
    let (_, python, lab) = (need!(Kind::host()), need!(components::system_program("python3")), Lab::new());
    let machine = lab.machine("laptop");
    // It takes the hub's locks when the command reads the last launch, which is after it has looked for a running hub.
    let slow_hub = "import fcntl, os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
os.makedirs(sys.argv[1] + '/hub', 0o700)
os.chdir(sys.argv[1])
os.mkfifo('hub-launch.json')
print('starting', flush=True)
with open('hub-launch.json', 'w'):
    lock = open('hub/lock', 'a')
    fcntl.flock(lock, fcntl.LOCK_EX)
    fcntl.lockf(lock, fcntl.LOCK_EX)
    os.remove('hub-launch.json')
time.sleep(300)";
    let left =
        Running::start(machine.program(python, &["-c", slow_hub, machine.home().path().to_str().unwrap()]));
    left.await_output("starting");
    machine.run(&["--no-repo"], "true").exits(0);
    left.finish().exits(0);
}

#[test]
fn a_mistake_in_the_settings_keeps_nobody_from_stopping_things() {
    let lab = Lab::new();
    let hub = lab.hub();
    let id = hub.detach(&["--no-repo", "--queue"], "true");
    hub.configure("slost = 2");
    hub.muster(&["cancel", &id]).exits(0).says("slost");
    hub.ok(&["down"]);
    assert_eq!(hub.home().running(Daemon::Hub), None);
    hub.muster(&["up"]).exits(2).says("slots");
}
