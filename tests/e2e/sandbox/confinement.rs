//! What a confined job cannot do, and what it still can.

use crate::lab::{Kind, Lab, Repo, assert_has, components, files_under, set_mode, text};
use std::io::ErrorKind;
use std::net::{TcpListener, UdpSocket};
use std::os::unix::net::UnixListener;

on_both_executors!(
    a_job_reaches_nothing_of_others_when_the_node_is_root,
    a_job_reaches_nothing_of_others_when_the_node_is_an_ordinary_user,
    a_job_has_only_the_environment_that_it_was_given,
    everyday_things_work,
);

fn a_job_reaches_nothing_of_others_when_the_node_is_root(kind: Kind) {
    need!(components::root());
    a_job_reaches_nothing_of_others(kind, None);
}

fn a_job_reaches_nothing_of_others_when_the_node_is_an_ordinary_user(kind: Kind) {
    a_job_reaches_nothing_of_others(kind, components::ordinary_user());
}

fn a_job_reaches_nothing_of_others(kind: Kind, uid: Option<u32>) {
    let lab = Lab::new();
    let machine = lab.machine_of("laptop", uid);
    machine.ok(&[&["up", "--slots", "2"], &kind.flags()[..]].concat());
    let repo = Repo::new(&machine, "repo");
    machine.shell("echo private > notes; chmod 666 notes");

    let finished = repo.job(&[], "echo finished work > result");
    let result_blob = repo.shell("echo finished work | git hash-object --stdin");
    let neighbour = repo.detach(&[], "echo in progress > work; chmod 666 work; echo ready; sleep 300");
    repo.await_log(&neighbour, "ready");
    let mut targets = vec![
        machine.tree_of(&neighbour).join("work"),
        machine.state.join(format!("node/attempts/{neighbour}-1/log")),
        machine.state.join("node/identity.json"),
        machine.state.join("login.json"),
        machine.user_home.join("notes"),
    ];
    targets.extend(files_under(&machine.state.join("hub/blobs/packs")));
    let contents = || targets.iter().map(|target| std::fs::read(target).unwrap()).collect::<Vec<_>>();
    let before = contents();

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    let paths = targets.iter().map(|target| target.to_str().unwrap()).collect::<Vec<_>>().join(" ");
    let script = format!(
        r#"for file in {paths}; do
               cat $file >/dev/null 2>&1 && echo "read $file"
               cat /proc/1/root$file >/dev/null 2>&1 && echo "read $file through /proc"
               (printf '' >> $file) 2>/dev/null && echo "write $file"
           done
           git cat-file -e {result_blob} 2>/dev/null && echo "read a result"
           touch $(cat .git/objects/info/alternates)/planted 2>/dev/null && echo "write the mirror"
           git ls-remote git://127.0.0.1:{port}/x >/dev/null 2>&1 &
           sleep 1; kill $! 2>/dev/null; echo tried"#
    );
    assert_eq!(repo.run(&[], &script).exits(0).stdout, "tried\n");
    assert_eq!(listener.accept().map(drop).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(contents(), before);

    // Unconfined, the same script gets through, so it is the sandbox that stopped it.
    let control = repo.run(&["--isolation", "host"], &script).exits(0).stdout;
    for target in &targets {
        ["read", "write"]
            .iter()
            .for_each(|action| assert_has(&control, &format!("{action} {}\n", target.display())));
    }
    assert!(listener.accept().is_ok());

    repo.ok(&["cancel", &neighbour]);
    assert_eq!(repo.file(&repo.json(&["show", &neighbour]), "work"), "in progress");
    assert_eq!(repo.file(&finished, "result"), "finished work");
    let locked = repo.job(&[], "mkdir -p x/y; echo kept > x/y/z; mkdir $HOME/r; chmod 0 x/y/z x/y x $HOME/r /tmp . ; chmod 0 /job || :");
    assert_eq!(repo.file(&locked, "x/y/z"), "kept");
    machine.await_clean();
}

fn a_job_has_only_the_environment_that_it_was_given(kind: Kind) {
    let lab = Lab::new();
    let machine = lab.machine("laptop").with_env("OF_THE_NODE", "private").with_env("PASSED_ON", "two");
    // The daemons inherit descriptor 7 from the shell that starts them.
    machine.shell(&format!("{} up {} 7>inherited", env!("CARGO_BIN_EXE_muster"), kind.flags().join(" ")));
    let printed =
        machine.ok(&["run", "--no-repo", "--env", "GIVEN=a=b c", "--env", "PASSED_ON", "--", "env"]);
    let mut names: Vec<_> = printed.lines().map(|line| line.split('=').next().unwrap()).collect();
    names.retain(|name| *name != if kind == Kind::Host { "LANG" } else { "FROM_IMAGE" });
    let (for_proxy, mut names): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| {
        let value = printed.lines().find_map(|line| line.strip_prefix(&format!("{name}="))).unwrap();
        name.to_uppercase().ends_with("_PROXY") || value == "/.muster/trust/ca.pem"
    });
    assert_eq!(for_proxy.len(), 15, "{for_proxy:?}");
    assert_has(&printed, "\nNO_PROXY=localhost,127.0.0.1,::1\n");
    names.sort();
    assert_eq!(
        names,
        [
            "GIVEN",
            "HOME",
            "LOGNAME",
            "MUSTER_ATTEMPT",
            "MUSTER_JOB_ID",
            "PASSED_ON",
            "PATH",
            "PWD",
            "TMPDIR",
            "USER"
        ]
    );
    ["GIVEN=a=b c", "PASSED_ON=two"].iter().for_each(|variable| assert_has(&printed, variable));
    assert!(!machine.ok(&["show", text(&machine.json(&["jobs"])[0]["id"])]).contains("a=b c"));

    let script = "cat /proc/1/environ /proc/1/fd/* 2>/dev/null; exec ls /proc/self/fd";
    assert_eq!(machine.run(&["--no-repo"], script).exits(0).stdout, "0\n1\n2\n3\n", "3 is the listing's own");
}

fn everyday_things_work(kind: Kind) {
    let lab = Lab::new();
    let (_, _, repo) = lab.fleet(kind, &[]);
    let script = r"set -e; whoami; test $(id -u) != 0; mkdir ~/.cache a b; echo x > a/f; ln a/f b/f; mv a/f /dev/shm/f
                   printf '#!/bin/sh\necho ran' > /tmp/tool; chmod +x /tmp/tool; /tmp/tool
                   echo lost > /dev/null; echo shown > /dev/stdout; head -c 1 /dev/urandom > /dev/null; : < /dev/ptmx; ls / > /dev/null
                   for closed in /planted /etc/planted /usr/planted /job/planted; do ! touch $closed 2>/dev/null || echo $closed; done
                   grep -E 'CapEff|NoNewPrivs' /proc/self/status | tr -d '\t'";
    assert_eq!(
        repo.run(&[], script).exits(0).stdout,
        "job\nran\nshown\nCapEff:0000000000000000\nNoNewPrivs:1\n"
    );
}

#[test]
fn the_host_sandbox_has_terminals_semaphores_and_a_loopback_but_no_socket_of_the_hosts() {
    let (kind, python) = (need!(Kind::host()), need!(components::system_program("python3")));
    let lab = Lab::new();
    let (hub, _, _) = lab.fleet(kind, &[]);
    let (_unix, udp) =
        (UnixListener::bind(lab.path("socket")).unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    set_mode(&lab.path("socket"), 0o777);
    udp.set_nonblocking(true).unwrap();
    let program = format!(
        "import multiprocessing, os, socket
main, side = os.openpty(); os.write(side, b'x'); assert os.read(main, 1) == b'x'
multiprocessing.Semaphore().acquire()
own = socket.create_server(('localhost', 0)); socket.create_connection(own.getsockname())
socket.socket(socket.AF_INET, socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', {}))
print(socket.socket(socket.AF_UNIX).connect_ex({:?}) != 0, os.listdir('/run'), sorted(os.listdir('/var')))",
        udp.local_addr().unwrap().port(),
        lab.path("socket"),
    );
    assert_eq!(hub.ok(&["run", "--no-repo", "--", &python, "-c", &program]), "True [] ['run', 'tmp']");
    assert_eq!(udp.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_listed_toolchain_is_readable_and_nothing_beside_it_is() {
    need!(Kind::host());
    let lab = Lab::new();
    let machine = lab.machine_of("laptop", components::ordinary_user());
    machine.shell(r"mkdir -p .lang/bin; printf '#!/bin/sh\necho compiled' > .lang/bin/lang; chmod +x .lang/bin/lang; echo key > .token");
    machine.configure("toolchains = ['~/']");
    machine.muster(&["up"]).exits(125).says("would show jobs the user's home");
    machine.configure("toolchains = ['~/.lang']");
    machine.ok(&["up"]);
    let home = machine.user_home.display();
    let ran = machine.run(&["--no-repo"], &format!("lang; ls -A {home}; touch {home}/.lang/bin/planted"));
    assert_eq!(ran.exits(1).says("Read-only").stdout, "compiled\n.lang\n");
}
