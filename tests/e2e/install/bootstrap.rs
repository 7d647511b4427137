//! All of `deploy/bootstrap.sh` that needs no machine of its own. It never runs as root here.

use crate::fakes::{engine, http};
use crate::lab::release::{self, PROJECT};
use crate::lab::{Kind, Lab, Machine, Ran, Running, assert_has, components, set_mode, text};
use muster_common::VERSION;
use muster_common::base::home::Daemon;
use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};

const DRY: [&str; 3] = ["--dry-run", "--executor", "host"];

fn user(lab: &Lab, name: &str) -> Machine {
    lab.machine_of(name, components::ordinary_user())
}

#[track_caller]
fn bootstrap(machine: &Machine, script: &Path, arguments: &[&str]) -> Ran {
    Running::start(machine.program("/bin/bash", &[&[script.to_str().unwrap()], arguments].concat())).finish()
}

/// The same machine, with these shell scripts first on its `PATH`.
fn with_programs(machine: &Machine, folder: PathBuf, programs: &[(&str, &str)]) -> Machine {
    fs::create_dir(&folder).unwrap();
    set_mode(&folder, 0o755);
    for (name, script) in programs {
        // Another process writes it: a file that this one has open cannot be run while any other test forks.
        let install = r#"printf '#!/bin/sh\n%s\n' "$2" > "$1"; chmod 755 "$1""#;
        components::output_of("sh", &["-ec", install, "sh", folder.join(name).to_str().unwrap(), script])
            .unwrap();
    }
    machine.with_env("PATH", &format!("{}:/usr/local/bin:/usr/bin:/bin", folder.display()))
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn only_the_pinned_release_with_the_right_checksum_is_used() {
    let lab = Lab::new();
    let (dist, machine) = (need!(release::copy_to(lab.path("dist"))), user(&lab, "user"));
    let (released, plain) = (dist.join("bootstrap.sh"), lab.path("bootstrap.sh"));
    fs::copy(format!("{PROJECT}/deploy/bootstrap.sh"), &plain).unwrap();
    set_mode(&plain, 0o644);
    let from = |script: &Path, from: &str, more: &[&str]| {
        bootstrap(&machine, script, &[&DRY, &["--from", from][..], more].concat())
    };
    let served = dist.clone();
    let port = http::serve(None, move |request, out| http::send_file(out, &served, request.path()));
    let url = format!("http://127.0.0.1:{port}");

    let piped = machine
        .shell(&format!("curl -fsS {url}/bootstrap.sh | bash -s -- --from {url} {} 2>&1", DRY.join(" ")));
    assert_has(&piped, "would write: /etc/systemd/system/muster-node.service");
    assert_has(&piped, "nothing was changed");
    let half =
        format!("head -c -8 {} | bash -s -- --from {url} {} 2>&1 || true", released.display(), DRY.join(" "));
    assert!(!machine.shell(&half).contains("bootstrap:"), "a script that is cut short does nothing");
    from(&plain, dist.to_str().unwrap(), &[]).exits(0);
    from(&plain, &url, &[]).exits(1).says("plain HTTP");
    from(&released, &format!("{url}/absent"), &[]).exits(1).says(r#"FAILED at the step "fetch Muster"#);
    from(&released, &url, &["--sha256", &"0".repeat(64)]).exits(1).says("and should be 0000");

    let sum = machine
        .shell("mkdir muster-0.0.1; tar -czf old.tar.gz muster-0.0.1; sha256sum old.tar.gz | cut -c-64");
    from(&released, "old.tar.gz", &[]).exits(1).says("check the release's SHA-256").says("to mend it: fetch");
    from(&released, "old.tar.gz", &["--sha256", &sum])
        .exits(1)
        .says(&format!("does not hold {}", release::name()));
    from(&plain, "old.tar.gz", &[]).exits(1).says("no SHA256SUMS");
}

#[test]
fn bad_options_are_refused_without_repeating_a_token() {
    let lab = Lab::new();
    let (machine, script) = (user(&lab, "user"), lab.path("bootstrap.sh"));
    fs::copy(format!("{PROJECT}/deploy/bootstrap.sh"), &script).unwrap();
    set_mode(&script, 0o644);
    let cases: [(&[&str], i32, &str); 9] = [
        (&["--executor", "podman", "muster1_hush"], 2, "no Podman driver"),
        (&["--token=muster1_hush"], 2, "--token is not an option"),
        (&["muster1_hush", "hush"], 2, "only one token"),
        (&["--hub", "muster1_hush"], 2, "a token is for a node"),
        (&["--name", "--dry-run"], 2, "--name needs a value"),
        (&["--from"], 2, "--from needs a value"),
        (&["--image", "a", "--base", "b"], 2, "builds nothing"),
        (&["hush"], 1, "not a Muster token"),
        (&["--token-file", "absent"], 1, "cannot read absent"),
    ];
    for (arguments, code, why) in cases {
        assert!(!bootstrap(&machine, &script, arguments).exits(code).says(why).stderr.contains("hush"));
    }
    let piped = machine.shell(&format!("! cat {} | bash -s -- - 2>&1", script.display()));
    assert_has(&piped, "standard input holds this script");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn podman_docker_desktop_and_a_system_without_apt_are_each_told_their_step() {
    let lab = Lab::new();
    let script = need!(release::copy_to(lab.path("dist"))).join("bootstrap.sh");
    need!(components::output_of("docker", &["--version"]));
    let machine = user(&lab, "user");
    let disguised = with_programs(&machine, lab.path("podman"), &[("docker", "echo podman version 4.3.1")]);
    bootstrap(&disguised, &script, &["--dry-run"])
        .exits(1)
        .says("podman/docker is Podman")
        .says("Podman itself can stay");

    let look_alikes = [
        ("Podman answers", json!({"Components": [{"Name": "Podman Engine"}]}), json!({})),
        ("Docker Desktop answers", json!({}), json!({"OperatingSystem": "Docker Desktop"})),
    ];
    for (number, (why, version, info)) in look_alikes.into_iter().enumerate() {
        let socket = lab.path(&format!("engine{number}"));
        engine::look_alike(&socket, version, info);
        set_mode(&socket, 0o666);
        bootstrap(&machine, &script, &["--dry-run", "--docker-socket", socket.to_str().unwrap()])
            .exits(1)
            .says(why);
    }

    machine.shell("mkdir bin; for tool in awk cat cut dirname gzip mktemp rm sha256sum tar tr uname; do ln -s $(command -v $tool) bin; done");
    let bare = machine.with_env("PATH", machine.folder.join("bin").to_str().unwrap());
    // The script looks in /usr/sbin too, where this machine may have an engine, but it finds no `docker`.
    bootstrap(&bare, &script, &["--dry-run"])
        .exits(1)
        .says("Docker Engine is missing")
        .says("install it with:");
}

/// As much of launchd as the script uses. It starts the program that the plist names, with only its variables.
const LAUNCHCTL: &str = r#"case $1 in
  print) case $2 in */muster.*) test -e "$HOME/${2##*/}.pid" ;; esac ;;
  bootout)
    pid=$(cat "$HOME/${2##*/}.pid"); kill "$pid"
    while grep -qs . "/proc/$pid/cmdline"; do sleep 0.05; done
    rm "$HOME/${2##*/}.pid" ;;
  bootstrap)
    /usr/bin/python3 -c 'import plistlib, subprocess, sys
job = plistlib.load(open(sys.argv[1], "rb"))
log = open(job["StandardErrorPath"], "ab")
print(subprocess.Popen(job["ProgramArguments"], env=job["EnvironmentVariables"], stdout=log, stderr=log).pid)
' "$3" > "$HOME/$(basename "$3" .plist).pid" ;;
esac"#;

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn on_a_stand_in_for_macos_a_hub_and_a_node_are_installed_upgraded_and_rolled_back() {
    let (_, python, lab) = (need!(Kind::host()), need!(components::system_program("python3")), Lab::new());
    let dist = need!(release::copy_to(lab.path("dist")));
    let programs = [
        ("uname", r#"[ "$1" = -s ] && echo Darwin || echo arm64"#),
        ("launchctl", LAUNCHCTL),
        ("docker", r#"touch "$HOME/looked-for-docker""#),
    ];
    let mac = with_programs(&user(&lab, "R&D <mac>"), lab.path("bin"), &programs);
    mac.shell(&format!(
        "tar -xzf {}/*.tar.gz; mv {} {mac}; cp {mac}/deploy/bootstrap.sh .
         tar -cf - {mac} | gzip -1 > {mac}.tar.gz; sha256sum *.tar.gz > SHA256SUMS",
        dist.display(),
        release::name(),
        mac = format_args!("muster-{VERSION}-macos-aarch64")
    ));
    let install = |arguments: &[&str]| bootstrap(&mac, "./bootstrap.sh".as_ref(), arguments);

    let hub = install(&["--hub", "--listen", "127.0.0.1:0"]).exits(0);
    let address = text(&mac.json(&["status"])["hub"]["address"]).to_owned();
    assert_has(&hub.stdout, &format!("Open TCP port {} ", address.rsplit(':').next().unwrap()));
    install(&[]).exits(1).says("no token was given");
    install(&["--executor", "docker"]).exits(1).says("runs no job in a container");
    let token = mac.token(&["--role", "node"]);
    fs::write(lab.path("token"), format!("\u{feff}{token}\r\n")).unwrap();
    set_mode(&lab.path("token"), 0o644);
    let first = install(&[
        "--token-file",
        lab.path("token").to_str().unwrap(),
        "--name",
        "mac",
        "--require",
        "sh,curl",
    ]);
    let first = first.exits(0).says("found /usr/bin/curl");
    assert_has(&first.stdout, "NO SANDBOX");
    assert!(!format!("{}{}", first.stdout, first.stderr).contains(&token));

    let as_json = "import json, plistlib; print(json.dumps(plistlib.load(open('Library/LaunchAgents/muster.node.plist', 'rb'))))";
    let plist: Value = Running::start(mac.program(&python, &["-c", as_json])).finish().exits(0).json();
    let program = mac.user_home.join(".local/bin/muster");
    assert_eq!(plist["ProgramArguments"], json!([program, "node", "serve"]));
    assert_eq!(
        plist["EnvironmentVariables"],
        json!({"PATH": mac.shell("echo $PATH"), "MUSTER_HOME": mac.state, "MUSTER_EXECUTOR": "host"})
    );
    assert_eq!(plist["KeepAlive"]["PathState"][mac.state.join("node/identity.json").to_str().unwrap()], true);
    assert_eq!(plist["AbandonProcessGroup"], true);

    let id = mac.detach(&["--no-repo"], "echo begun; until [ -e go ]; do sleep 0.05; done");
    mac.await_log(&id, "begun");
    install(&["--require", "absent-tool"])
        .exits(1)
        .says(r#"FAILED at the step "run a job through the hub""#)
        .says("back as it was, and works");
    let before = mac.home().running(Daemon::Node);
    mac.configure("slotts = 1");
    install(&[]).exits(1).says(r#"FAILED at the step "read the settings""#);
    mac.configure("");
    assert_eq!(mac.home().running(Daemon::Node), before);

    mac.shell("rm .local/bin/muster; echo another version > .local/bin/muster");
    install(&[]).exits(0).says("found /usr/bin/curl");
    assert_eq!(mac.shell(".local/bin/muster --version"), format!("muster {VERSION}"));
    assert_ne!(mac.home().running(Daemon::Node), before);
    mac.let_go(&id);
    assert_eq!(mac.await_job(&id, "succeeded")["attempt"], 1);
    assert!(!mac.user_home.join("looked-for-docker").exists());
}
