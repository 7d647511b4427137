//! The hub and the node of `muster up`: started on demand, kept up with their settings, and erased.

use crate::lab::components::{self, output_of};
use crate::lab::terminal::Terminal;
use crate::lab::{Kind, Lab, Machine, Repo, entries, sleepers, unique_sleep, until};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};

fn daemons(machine: &Machine) -> [Option<u32>; 2] {
    [Daemon::Hub, Daemon::Node].map(|daemon| machine.home().running(daemon))
}

fn offer(machine: &Machine) -> Value {
    let node = &machine.json(&["nodes"])[0];
    json!([node["state"], node["offered"]["slots"], node["labels"]])
}

#[test]
fn up_applies_new_settings_and_any_command_brings_back_what_it_ran() {
    let (_, lab) = (need!(Kind::host()), Lab::new());
    let machine = lab.machine("laptop");
    machine.muster(&["up", "--label", "gpu=yes"]).exits(0).says("jobs run in the host sandbox");
    let first = daemons(&machine);
    machine.ok(&["up"]);
    assert_eq!(daemons(&machine), first);

    machine.configure("slots = 7\n[labels]\ngpu = 'no'\n[agents.mine]\nprogram = 'sh'");
    machine.muster(&["up"]).exits(0).says("muster.toml has changed").says("keeps --label gpu=yes");
    let expected = json!(["ready", 7, {"gpu": "yes"}]);
    assert_eq!((offer(&machine), &machine.json(&["agents"])[0]["name"]), (expected.clone(), &json!("mine")));

    machine.ok(&["down"]);
    let together = [(); 3].map(|()| machine.begin(&["jobs"]));
    let said = together.map(|command| command.finish().exits(0).stderr).concat();
    assert_eq!((said.matches("so this starts it").count(), offer(&machine)), (1, expected));

    // A setting that only a variable gave may be a limit, and must not lapse unseen.
    machine.ok(&["down"]);
    let limited = machine.with_env("MUSTER_EGRESS_CEILING", "example.com");
    limited.ok(&["up"]);
    assert_eq!(offer(&machine), json!(["ready", 7, {"gpu": "no"}]));
    [Daemon::Node, Daemon::Hub].into_iter().for_each(|daemon| machine.kill(daemon));
    machine.muster(&["jobs"]).exits(125).says("last started with MUSTER_EGRESS_CEILING");
    assert_eq!(daemons(&machine), [None, None]);
    limited.ok(&["jobs"]);
}

#[test]
fn no_command_starts_a_hub_for_another_hubs_login_or_one_that_was_run_by_hand() {
    let lab = Lab::new();
    let (remote, machine) = (lab.hub(), lab.machine("laptop"));
    machine.muster_with_input(&["secret", "set", "KEY"], "a-long-value").exits(0).says("starts a hub");
    machine.ok(&["down"]);
    machine.ok(&["login", &remote.token(&["--role", "submitter"])]);
    remote.ok(&["down"]);
    for place in [&remote, &machine] {
        place.muster(&["jobs"]).exits(125).says("cannot reach the hub");
        assert_eq!(daemons(place), [None, None]);
    }
    remote.muster(&["down", "--erase", "--yes"]).exits(125).says("not last started by `muster up`");

    machine.start_hub();
    machine.kill(Daemon::Hub);
    machine.muster(&["jobs"]).exits(125).says("cannot reach the hub");

    machine.ok(&["up"]);
    let kept = machine.json(&["down", "--erase", "--yes"])["kept"].clone();
    assert!(kept.as_array().unwrap().contains(&json!(machine.home().login_file())), "{kept}");
    remote.start_hub();
    assert_eq!(machine.json(&["status"])["user"]["role"], "submitter");
}

on_both_executors!(erasing_asks_first_and_leaves_only_the_users_own_files);

fn erasing_asks_first_and_leaves_only_the_users_own_files(kind: Kind) {
    let lab = Lab::new();
    let machine = lab.machine_of("laptop", components::ordinary_user().filter(|_| kind == Kind::Host));
    machine.ok(&[&["up"], &kind.flags()[..]].concat());
    let (repo, seconds) = (Repo::new(&machine, "repo"), unique_sleep());
    repo.detach(&[], &format!("mkdir -p shut/in; chmod 0 shut; exec sleep {seconds}"));
    until("the job sleeps", || sleepers(&seconds) == 1);
    let label = format!("label={}", machine.container_label().unwrap());

    machine.muster(&["down", "--erase"]).exits(2).says("add --yes");
    let answer = |keys, code| {
        let mut terminal = Terminal::run(machine.command(&["down", "--erase"]));
        terminal.shows("[y/N]");
        terminal.press(keys);
        terminal.exits(code);
    };
    answer("\n", 125);
    assert!(daemons(&machine).iter().all(Option::is_some));
    machine.configure("# mine");
    answer("y\n", 0);
    assert_eq!((entries(&machine.state), sleepers(&seconds)), (vec![machine.home().settings_file()], 0));
    if kind != Kind::Host {
        until("its containers are gone", || {
            output_of("docker", &["ps", "-aq", "--filter", &label]).unwrap().is_empty()
        });
    }
    std::fs::remove_file(machine.home().settings_file()).unwrap();
    machine.muster(&["down", "--erase"]).exits(0).says("there was no hub or node");
    assert!(!machine.state.exists());
}
