//! A mistake gets its cause, a next step and the right exit code.

use crate::lab::{Lab, Repo, assert_has};

#[test]
fn mistakes_about_the_source_are_found_before_any_daemon_starts() {
    let lab = Lab::new();
    let machine = lab.machine("laptop");
    let repo = Repo::new(&machine, "repo");
    repo.run(&["--ref", "absent"], "true").exits(125).says("no branch, tag or commit `absent`");
    repo.run(&["--ref=--output=x"], "true").exits(125).says("no branch, tag or commit");
    repo.run(&["--ref", "HEAD:a.txt"], "true").exits(125).says("no branch, tag or commit");
    repo.run(&["--repo", "absent"], "true").exits(125).says("is not a folder");
    machine.run(&[], "true").exits(125).says("not in a git repository").says("--no-repo");
    Repo::made_by(&machine, "new", "git init -q new").run(&[], "true").exits(125).says("has no commit yet");
    Repo::made_by(&machine, "sha", "git init -q --object-format=sha256 sha")
        .run(&[], "true")
        .exits(125)
        .says("SHA-256");
    assert!(!machine.state.exists());
}

#[test]
fn bad_usage_exits_with_2() {
    let lab = Lab::new();
    let machine = lab.machine("laptop");
    for (flags, expected) in [
        (&["--timeout", "30"][..], "give a unit"),
        (&["--memory", "512"], "give a unit"),
        (&["--cpus", "NaN"], "not a number of CPUs"),
        (&["--isolation", "vm"], "sandbox, container, host, any"),
        (&["--label", "gpu"], "KEY=VALUE"),
        (&["--image", "../x"], "is not an image"),
        (&["--env", "UNSET"], "not set here"),
        (&["--isolation", "host", "--image", "x"], "without a container"),
        (&["--dirty", "--no-repo"], "cannot be used with"),
    ] {
        machine.run(flags, "true").exits(2).says(expected);
    }
    machine.muster(&["run"]).exits(2);
    machine.muster(&["up", "--executor", "podman"]).exits(2).says("Podman is not supported");
    machine.with_env("MUSTER_SLOT", "2").muster(&["up"]).exits(2).says("did you mean MUSTER_SLOTS?");
    machine.configure("exector = 'host'");
    machine.muster(&["up"]).exits(2).says("muster.toml").says("did you mean `executor`?");
}

#[test]
fn an_absent_or_silent_hub_is_named_and_nothing_hangs() {
    let lab = Lab::new();
    let (hub, guest) = (lab.hub(), lab.machine("guest"));
    guest.muster(&["jobs"]).exits(125).says("no hub is configured");
    guest.muster(&["node", "serve"]).exits(125).says("muster node join");
    hub.muster(&["show", "absent"]).exits(125).says("no job has the id `absent`");
    hub.muster(&["hub", "serve"]).exits(125).says("already running");

    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, token) = (silent.local_addr().unwrap().to_string(), hub.token(&["--role", "submitter"]));
    guest.muster(&["hub", "serve", "--listen", &address]).exits(125).says("cannot listen on");
    guest.muster(&["login", &token, "--hub", &address]).exits(125).says("no answer within");
    let real = crate::lab::text(&hub.json(&["status"])["hub"]["address"]).to_owned();
    guest.ok(&["login", &token, "--hub", &address, "--hub", &real]);

    drop(silent);
    hub.ok(&["down"]);
    guest.run(&["--no-repo"], "true").exits(125).says("cannot reach the hub at").says(&real);
    std::fs::remove_file(hub.state.join("hub/master.key")).unwrap();
    hub.muster(&["up"]).exits(125).says("master.key is missing");
}

#[test]
fn a_jobs_text_stays_text_in_a_table() {
    let lab = Lab::new();
    let hub = lab.hub();
    let id = hub.ok(&["run", "--no-repo", "--queue", "--detach", "--", "echo", "\x1b[2J\nforged\trow"]);
    let (table, shown) = (hub.ok(&["jobs"]), hub.ok(&["show", &id]));
    assert_eq!(table.lines().count(), 2);
    assert!(!table.contains('\x1b') && !shown.contains('\x1b'));
}

#[test]
fn text_from_a_job_a_node_or_a_repository_stays_text_in_every_report() {
    let (kind, lab) = (need!(crate::lab::Kind::host()), Lab::new());
    let odd = "x\x1b[2J\u{9b}2J\x7f\u{202e}\u{200f}\u{2028}\u{e0041}\rforged";
    let label = format!("note={}", odd.replace(char::is_control, ""));
    let (_, _, repo) = lab.fleet(kind, &["--label", &label]);
    let id = repo.detach(&["--check", &format!("true '{odd}'")], &format!("touch '{odd}'"));
    repo.ok(&["wait", &id]);
    let reports: [&[&str]; 5] =
        [&["jobs"], &["show", &id], &["nodes"], &["node", "show", "worker"], &["--json", "diff", &id]];
    for report in reports {
        for flags in [&[][..], &["--json"]] {
            let shown = repo.ok(&[report, flags].concat());
            assert!(shown.contains("1b") || shown.contains("202e"), "{report:?} lacks the text: {shown}");
            let active =
                shown.chars().find(|character| odd.contains(*character) && !character.is_ascii_graphic());
            assert_eq!(active, None, "{report:?} {flags:?}: {shown}");
        }
    }
    assert_eq!(repo.json(&["diff", &id])[0]["path"], odd);
}

#[test]
fn completions_are_scripts_that_know_the_commands() {
    let lab = Lab::new();
    let machine = lab.machine("laptop");
    std::fs::write(machine.user_home.join("completions"), machine.ok(&["completions", "bash"])).unwrap();
    let complete = "bash -c '. ./completions; COMP_WORDS=(muster node dr); COMP_CWORD=2; _muster muster dr node; echo $COMPREPLY'";
    assert_eq!(machine.shell(complete), "drain");
    ["zsh", "fish"].iter().for_each(|shell| assert_has(&machine.ok(&["completions", shell]), "isolation"));
}
