//! `deploy/bootstrap.sh` on a bare Debian machine. Only `tests/run --full` runs these.

use crate::lab::booted::Booted;
use crate::lab::components::{self, output_of};
use crate::lab::release::{self, PROJECT};
use crate::lab::{Lab, assert_has, text, until};
use serde_json::Value;

const BOOTSTRAP: &str = "bash /srv/dist/bootstrap.sh";
const ADMIN: &str = "cd /; runuser -u muster-hub -- muster";

fn made() -> Result<String, String> {
    components::root()?;
    output_of("debootstrap", &["--version"])?;
    Ok(output_of(&format!("{PROJECT}/tests/bare-machine"), &[]).unwrap())
}

fn ask(machine: &Booted, command: &str) -> Value {
    serde_json::from_str(&machine.ok(&format!("{ADMIN} --json {command}"))).unwrap()
}

#[track_caller]
fn assert_ready(machine: &Booted, posture: &str) -> Value {
    let node = ask(machine, "node show bare");
    assert_eq!([&node["state"], &node["posture"]], ["ready", posture], "{node}");
    node
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_machine_with_podman_docker_becomes_a_ready_node_and_stays_one() {
    let (_, made, lab) = (need!(components::image()), need!(made()), Lab::new());
    let machine = Booted::start(&made, &need!(release::copy_to(lab.path("dist"))));
    assert_has(&machine.ok("docker --version"), "podman");
    assert_has(&machine.ok("readlink /run/docker.sock"), "podman");
    machine.ok("systemd-run busybox httpd -f -p 8000 -h /srv/packages");

    // Podman makes that lock in the background, soon after the boot.
    let installed = "dpkg-query --show; getent passwd; ls -R --ignore=cni.lock /etc /usr/local";
    let before = machine.ok(installed);
    assert_has(&machine.ok(&format!("{BOOTSTRAP} --dry-run 2>&1")), "docker.io ca-certificates");
    assert_eq!(machine.ok(installed), before);

    assert_has(&machine.ok(&format!("{BOOTSTRAP} --hub")), "Open TCP port 7411");
    machine.ok(&format!("{ADMIN} token create --role node > /root/token"));

    // No image can be imported until there is an engine, so the first run gets that far, and then lacks its base.
    let registry = "127.0.0.1:1/debian";
    let first = machine.run(&format!("{BOOTSTRAP} --base {registry} - < /root/token"));
    assert_has(&first.stderr, &format!("FAILED at the step \"get the image {registry}\""));
    assert_has(&machine.ok("docker --version"), "Docker version");
    machine.ok("! dpkg-query --status podman-docker; podman --version; apt-mark showmanual | grep -x podman");
    machine.ok(&format!("docker import /srv/packages/base.tar {registry}"));

    let second = machine.ok(&format!("{BOOTSTRAP} --base {registry} - < /root/token 2>&1"));
    assert_has(&second, "found /usr/local/bin/codex, found /usr/bin/gh");
    let image = text(&assert_ready(&machine, "linux_docker_landlock")["evidence"]["image"]).to_owned();
    let versions = "git --version; gh --version; codex --version; claude --version";
    let versions = machine.ok(&format!("{ADMIN} run --no-repo -- sh -ec '{versions}'"));
    ["git version 2.39.5", "gh version 2.23.0", "0.169.0", "Claude Code"]
        .iter()
        .for_each(|pin| assert_has(&versions, pin));
    // This machine's systemd is older than that key.
    let verify = "systemd-analyze verify /etc/systemd/system/muster-*.service 2>&1 | sed /DelegateSubgroup/d";
    assert_eq!(machine.ok(verify), "");
    machine.ok("! { journalctl; cat /etc/muster/*; } | grep -Ff /root/token");

    // Nothing from here on may end this job.
    let start_job = || {
        let id = machine.ok(&format!(
            "{ADMIN} run --detach --no-repo -- sh -c 'echo begun; until [ -e go ]; do sleep 0.2; done'"
        ));
        until("the job has begun", || machine.ok(&format!("{ADMIN} logs {id}")).contains("begun"));
        id
    };
    let mut jobs = vec![start_job()];
    machine.ok("rm /usr/local/bin/muster; printf '#!/bin/sh\necho muster 0.0.1' | install /dev/stdin /usr/local/bin/muster");
    machine.ok(BOOTSTRAP);
    assert_eq!(assert_ready(&machine, "linux_docker_landlock")["evidence"]["image"], image.as_str());

    let derive = |tag: &str, change: &str| {
        machine.ok(&format!("printf 'FROM {image}\nRUN {change}' | docker build --quiet --tag {tag} -"));
        machine.run(&format!("{BOOTSTRAP} --image {tag}")).exits(1)
    };
    derive("no-gh", "rm /usr/bin/gh").says("it lacks gh");
    derive("gh-for-root", "chmod 700 /usr/bin/gh")
        .says("jobs on bare lack gh")
        .says("back as it was, and works");
    assert_eq!(assert_ready(&machine, "linux_docker_landlock")["evidence"]["image"], image.as_str());

    machine.ok("echo 'slots = 2' > /var/lib/muster/state/muster.toml");
    machine.ok(&format!("{BOOTSTRAP} --executor host --require git"));
    assert_ready(&machine, "linux_landlock");
    jobs.push(start_job());
    machine.ok(BOOTSTRAP);
    machine.ok(&format!("{BOOTSTRAP} --hub"));
    machine.ok(&format!("{BOOTSTRAP} --executor docker"));

    machine.ok("for tree in /var/lib/muster/state/node/sandboxes/*/job/tree; do touch $tree/go; done");
    for id in jobs {
        assert_eq!(ask(&machine, &format!("wait {id}"))["attempt"], 1);
    }
    machine.ok("cd /; runuser -u muster -- muster node leave");
    assert_eq!(ask(&machine, "node show bare")["state"], "revoked");
    until("systemd has given the service up", || {
        machine.run("systemctl is-active muster-node").stdout == "inactive\n"
    });

    machine.ok("dpkg --install /srv/dist/*.deb; /usr/bin/muster --version; dpkg --purge muster");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn apparmor_accepts_the_profile() {
    let root = format!("{}/apparmor", need!(made()));
    let script = r#"libraries=$(echo "$1"/usr/lib/*-linux-gnu)
        "$libraries"/ld-linux*.so.? --library-path "$libraries" "$1/usr/sbin/apparmor_parser" --config-file /dev/null \
          --skip-kernel-load --skip-cache --base "$1/etc/apparmor.d" --debug "$2""#;
    let parsed =
        output_of("sh", &["-ec", script, "sh", &root, &format!("{PROJECT}/deploy/apparmor/muster")]).unwrap();
    assert_has(&parsed, "userns");
}
