//! Machines as they are in the field: wrong clocks, proxies, mute engines, stale files and bare environments.

use crate::fakes::{engine, http};
use crate::lab::{Kind, Lab, Repo, assert_has, components, eventually, text};
use muster_common::base::home::Daemon;
use serde_json::json;
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

#[test]
fn a_node_reaches_the_hub_through_https_proxy() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.hub();
    let real = text(&hub.json(&["status"])["hub"]["address"]).to_owned();
    let (listener, tunnels) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let (proxy, count) = (listener.local_addr().unwrap(), tunnels.clone());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let Some(request) = http::Request::read(&mut std::io::BufReader::new(&client)) else { continue };
            if request.header("proxy-authorization") != Some("Basic bWU6cGFzcw==")
                || request.target != "0.0.0.0:1"
            {
                http::respond(&mut client, "407 Proxy Authentication Required", &[], b"");
                continue;
            }
            std::io::Write::write_all(&mut client, b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            count.fetch_add(1, Ordering::SeqCst);
            let hub = TcpStream::connect(&real).unwrap();
            for (mut from, mut to) in [(client.try_clone().unwrap(), hub.try_clone().unwrap()), (hub, client)]
            {
                std::thread::spawn(move || {
                    (std::io::copy(&mut from, &mut to), to.shutdown(std::net::Shutdown::Both))
                });
            }
        }
    });
    // This machine itself, where nothing listens, under an address that does not count as loopback.
    let join = ["node", "join", &hub.token(&["--role", "node"]), "--name", "worker", "--hub", "0.0.0.0:1"];
    let node = lab.machine("worker");
    node.muster(&join).exits(125).says("cannot reach the hub");
    let refused = node.with_env("HTTPS_PROXY", &format!("http://me:wrong@{proxy}")).muster(&join).exits(125);
    assert!(!refused.says("through HTTPS_PROXY").stderr.contains("wrong"));
    let node = node.with_env("https_proxy", &format!("http://me:pass@{proxy}"));
    node.ok(&join);
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    let repo = Repo::new(&hub, "repo");
    assert_eq!(repo.file(&repo.job(&[], "echo far > note"), "note"), "far");
    assert!(tunnels.load(Ordering::SeqCst) >= 2);
}

#[test]
fn a_node_whose_clock_is_twenty_minutes_off_works() {
    let (kind, library) = (need!(Kind::host()), need!(components::faketime()));
    let lab = Lab::new();
    let hub = lab.hub();
    let repo = Repo::new(&hub, "repo");
    for (name, offset) in [("early", "+20m"), ("late", "-20m")] {
        let node = lab.machine(name).with_env("LD_PRELOAD", &library).with_env("FAKETIME", offset);
        let node = node.with_env("FAKETIME_DONT_FAKE_MONOTONIC", "1").with_env("NO_FAKE_STAT", "1");
        let skew = node.shell("date +%s").parse::<i64>().unwrap() - jiff::Timestamp::now().as_second();
        assert!(skew.abs() > 1000, "the clock is not off");
        node.ok(&["node", "join", &hub.token(&["--role", "node"]), "--name", name]);
        node.start_node(&kind.flags());
        hub.await_node(name, "ready");
        let flags = ["--node", name, "--timeout", "1m", "--setup", "true", "--check", "test -e note"];
        let job = repo.job(&flags, "echo done > note");
        assert_eq!(repo.file(&job, "note"), "done");
        std::fs::write(lab.path("receipt"), repo.ok(&["receipt", text(&job["id"])])).unwrap();
        repo.ok(&["verify", lab.path("receipt").to_str().unwrap()]);
    }
}

#[test]
fn an_engine_that_never_answers_keeps_the_node_online_and_is_named() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    let hub = lab.hub();
    let _mute = std::os::unix::net::UnixListener::bind(lab.path("engine")).unwrap();
    let node = lab.joined(&hub, "worker");
    node.configure(&format!("docker_host = {:?}", lab.path("engine")));
    node.start_node(&kind.flags());
    assert_has(text(&hub.await_node("worker", "quarantined")["reason"]), "silent for 10 s");
    hub.run(&["--no-repo"], "true").exits(125).says("silent for 10 s");
    assert_eq!(
        std::fs::read_to_string(hub.home().log_file(Daemon::Hub)).unwrap().matches("disconnected").count(),
        0
    );
}

#[test]
fn a_canary_that_fails_under_a_rootless_engine_names_that() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    let hub = lab.hub();
    let version = json!({"Version": "27.0.0", "ApiVersion": "1.41", "Components": [{"Name": "Engine", "Version": "27.0.0"}]});
    let info = json!({"SecurityOptions": ["name=rootless", "name=userns", "name=selinux"]});
    engine::look_alike(&lab.path("engine"), version, info);
    let node = lab.joined(&hub, "worker");
    node.configure(&format!("docker_host = {:?}", lab.path("engine")));
    node.start_node(&kind.flags());
    assert_has(
        text(&hub.await_node("worker", "quarantined")["reason"]),
        "rootless mode and user remapping and SELinux",
    );
}

#[test]
fn a_saved_process_id_that_is_now_anothers_is_left_alone() {
    need!(Kind::host());
    let lab = Lab::new();
    let machine = lab.machine("laptop");
    machine.ok(&["up"]);
    [Daemon::Node, Daemon::Hub].into_iter().for_each(|daemon| machine.kill(daemon));
    let mut bystander = std::process::Command::new("sleep").arg("300").spawn().unwrap();
    for daemon in ["hub", "node"] {
        std::fs::write(machine.state.join(daemon).join("lock"), format!("{}\n", bystander.id())).unwrap();
    }
    for command in ["down", "up", "down"] {
        machine.ok(&[command]);
    }
    let is_alive = bystander.try_wait().unwrap().is_none();
    bystander.kill().and_then(|()| bystander.wait()).unwrap();
    assert!(is_alive);
}

#[test]
fn under_a_bare_path_a_node_advertises_only_what_it_finds() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.machine("hub");
    hub.configure("[agents.mine]\nprogram = 'my-own-agent'\nhost_arguments = []");
    hub.start_hub();
    let node = lab.joined(&hub, "worker");
    node.shell("mkdir bin; printf '#!/bin/sh\\necho here' > bin/my-own-agent; chmod +x bin/*");
    let ask = ["run", "--no-repo", "--isolation", "host", "--agent", "mine", "Say where you are"];
    let flags = [&kind.flags()[..], &["--allow-host", "@admins"]].concat();
    node.with_env("PATH", "/usr/bin:/bin").start_node(&flags);
    hub.await_node("worker", "ready");
    hub.muster(&ask).exits(125).says("has no mine on its host");

    node.kill(Daemon::Node);
    hub.await_node("worker", "offline");
    node.with_env("PATH", &format!("{}/bin:/usr/bin:/bin", node.user_home.display())).start_node(&flags);
    hub.await_node("worker", "ready");
    assert_eq!(hub.ok(&ask), "here");
}

#[test]
fn a_path_that_does_not_exist_weakens_no_policy() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let machine = lab.machine("laptop");
    machine.configure(&format!("toolchains = [{:?}]", lab.path("absent")));
    machine.muster(&["up"]).exits(125).says("it cannot be found");
    // The policy always names the mirror's objects, and a job with no repository has none.
    let (hub, _, _) = lab.fleet(kind, &[]);
    let job = hub.job(&["--no-repo"], "test ! -e /.muster/objects; ! touch /job/planted");
    assert_eq!(job["posture"], "linux_landlock");
}

#[test]
fn a_node_in_a_container_offers_the_containers_share() {
    let (image, lab) = (need!(components::image()), Lab::new());
    let hub = lab.hub();
    let (node, binary) = (lab.joined(&hub, "worker"), env!("CARGO_BIN_EXE_muster"));
    let libraries = components::output_of("ldd", &[binary]).unwrap();
    let files = libraries.split_whitespace().filter(|word| word.starts_with('/')).chain([binary]);
    let mounts: String = files.map(|file| format!("--volume {file}:{file}:ro ")).collect();
    node.shell(&format!(
        "docker run --detach --label {} --network host --cpus 1 --memory 512m --user $(id -u) {mounts} \
         --volume $MUSTER_HOME:/state --env MUSTER_HOME=/state {image} {binary} node serve --executor host",
        node.container_label().unwrap()
    ));
    let offered = eventually("the node has said what it offers", || {
        Some(hub.json(&["node", "show", "worker"])["offered"].take())
            .filter(|offered| offered["slots"] != 0 && !offered.is_null())
    });
    assert_eq!(
        (&offered["slots"], offered["cpus"].as_f64(), &offered["memory_bytes"]),
        (&json!(1), Some(1.0), &json!(512 << 20))
    );
}
