//! What leaves a sandbox: only what a rule allows, only through the proxy, and on record.

use crate::fakes::http::{self, Request};
use crate::fakes::web::{Server, Web, helpers};
use crate::lab::{Kind, assert_has, components, until};
use muster_common::base::home::Daemon;
use std::io::{BufReader, ErrorKind, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, mpsc};

on_both_executors!(
    only_what_a_rule_names_gets_through_and_all_of_it_is_recorded,
    there_is_no_way_round_the_proxy,
    a_name_must_lead_to_an_allowed_address_and_be_the_same_in_every_layer,
    a_host_can_be_allowed_while_the_job_runs,
    a_stream_goes_on_while_the_node_daemon_is_killed_and_restarted,
    without_its_proxy_a_job_has_no_network,
    what_is_for_setup_is_gone_afterwards,
);

fn only_what_a_rule_names_gets_through_and_all_of_it_is_recorded(kind: Kind) {
    let web = Web::new(kind);
    web.repo.shell("git clone -q --bare . ../served/repo.git; git -C ../served/repo.git update-server-info");
    let served = web.hub.user_home.join("served");
    let forge = Server::start("127.0.0.2", Some(&web.tls), move |request, out| {
        http::send_file(out, &served, request.path())
    });
    let [open, narrow, other_port] = [(); 3].map(|()| Server::plain("127.0.0.2", Some(&web.tls)));
    let (insecure, other_host) =
        (Server::plain("127.0.0.2", None), Server::plain("127.0.0.3", Some(&web.tls)));
    let [git, open_at, narrow_at, port_at, plain_at, host_at] =
        [&forge, &open, &narrow, &other_port, &insecure, &other_host].map(|server| &server.host);
    let script = format!(
        "set -e; git clone -q https://{git}/repo.git /tmp/clone; cat /tmp/clone/a.txt
        curl -sS -v https://{open_at}/any 2>/tmp/open; curl -sS -v https://{narrow_at}/v1/a?q=1 2>/tmp/narrow; curl -sS http://{plain_at}/a http://{plain_at}/b
        grep -h issuer: /tmp/open /tmp/narrow | cut -c1-24
        code() {{ curl -s -o /dev/null -w '%{{http_connect}} %{{http_code}}\n' \"$@\" || :; }}
        code https://{host_at}/; code https://{port_at}/; code -X POST https://{narrow_at}/v1/a; code https://{narrow_at}/admin
        code --path-as-is https://{narrow_at}/v1/../admin; code https://unlisted.invalid/; curl -s http://{port_at}/"
    );
    let narrow_rule = format!("GET {narrow_at}/v1/*");
    let flags =
        ["--no-repo", "--allow", git, "--allow", open_at, "--allow", &narrow_rule, "--allow", plain_at];
    let ran = web.hub.run(&flags, &script).exits(0).says("with network only to");
    let id = web.latest_job();
    let denial = format!(
        "egress denied: {port_at} (no rule allows it); to allow it, run with --allow {port_at}, or now: muster egress allow {id} {port_at}"
    );
    let expected = format!(
        "one\nGET /any\nGET /v1/a?q=1\nGET /a\nGET /b\n*  issuer: CN=Test autho\n*  issuer: CN=Muster job\n\
        403 000\n403 000\n200 403\n200 403\n200 403\n403 000\nmuster: {denial}\n"
    );
    assert_eq!(ran.stdout, expected);
    ran.says(&denial).says(&format!("--allow 'POST {narrow_at}/v1/a'"));

    let reached = [git, open_at, narrow_at, plain_at].map(|host| format!("allowed {host}"));
    let denied = [
        host_at,
        port_at,
        &format!("POST {narrow_at}/v1/a"),
        &format!("GET {narrow_at}/admin"),
        &format!("GET {narrow_at}/v1/../admin"),
        "unlisted.invalid:443",
    ];
    let (mut expected, mut contacts) =
        ([&reached[..], &denied.map(|what| format!("denied {what}"))].concat(), web.contacts());
    [&mut expected, &mut contacts].into_iter().for_each(|list| list.sort());
    assert_eq!(contacts, expected);
    let receipt = web.hub.ok(&["receipt", &id]);
    let signed = web.hub.muster_with_input(&["verify", "--json", "-"], &receipt).exits(0).json();
    let those = |list: &str| signed["receipt"]["egress"][list].as_array().unwrap().clone();
    assert_eq!((those("reached").len(), those("denied").len()), (reached.len(), denied.len()));
    assert_eq!(
        &[those("reached"), those("denied")].concat(),
        web.hub.json(&["egress", "list", &id]).as_array().unwrap()
    );
    assert_eq!([&narrow, &other_port, &other_host].map(|server| server.requests().len()), [1, 0, 0]);
    web.node.await_clean();
}

fn there_is_no_way_round_the_proxy(kind: Kind) {
    let web = Web::new(kind.with_languages());
    let (tcp, udp) = (TcpListener::bind("127.0.0.2:0").unwrap(), UdpSocket::bind("127.0.0.2:0").unwrap());
    let (tcp_at, udp_port) = (tcp.local_addr().unwrap().to_string(), udp.local_addr().unwrap().port());
    tcp.set_nonblocking(true).and(udp.set_nonblocking(true)).unwrap();
    let script = format!(
        "curl -s --noproxy '*' http://{tcp_at}/; echo $?
        /usr/bin/python3 -c \"import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.2', {udp_port}))\"; echo $?
        busybox nslookup -timeout=1 -retry=1 -port={udp_port} stolen.invalid 127.0.0.2 >/dev/null 2>&1; echo $?
        tail -n +2 /proc/net/route | wc -l"
    );
    let flags = ["--no-repo", "--allow", &tcp_at, "--allow", &format!("127.0.0.2:{udp_port}")];
    assert_eq!(web.hub.run(&flags, &script).exits(0).stdout, "7\n0\n1\n0\n");
    assert_eq!(tcp.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(udp.recv(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
}

fn a_name_must_lead_to_an_allowed_address_and_be_the_same_in_every_layer(kind: Kind) {
    let web = Web::new(kind);
    let server = Server::plain("127.0.0.1", Some(&web.tls));
    let (name, address) = (format!("localhost:{}", server.port), &server.host);
    let curl = "curl -sS --noproxy ''";
    let by_name = format!("{curl} https://{name}/a");
    web.hub.run(&["--no-repo", "--allow", &name], &by_name).says("which is not a public address");
    web.hub.run(&["--no-repo", "--allow", "*:*"], &by_name).says("which is not a public address");
    assert_eq!(server.requests().len(), 0);

    let other_handshake = format!("{curl} -k --connect-to ::{name} https://other.invalid/a");
    let ran = web
        .hub
        .run(&["--no-repo", "--allow", &name, "--allow", address], &format!("{by_name}; {other_handshake}"));
    assert_eq!(ran.says("its TLS handshake asks for another host, other.invalid").stdout, "GET /a\n");

    let script = format!(
        "{by_name}; {other_handshake}; {curl} -H 'Host: other.invalid' https://{name}/a; {curl} --http1.1 -H 'Host: other.invalid' https://{name}/a"
    );
    let ran = web.hub.run(&["--no-repo", "--allow", &format!("{name}/a"), "--allow", address], &script);
    assert_eq!(ran.stdout.matches("the request is for another host than its connection").count(), 2);
    ran.says("its TLS handshake asks for another host");
    assert_eq!(server.requests().len(), 2);
}

fn a_host_can_be_allowed_while_the_job_runs(kind: Kind) {
    let web = Web::new(kind);
    let server = Server::plain("127.0.0.2", Some(&web.tls));
    let id = web
        .hub
        .detach(&["--no-repo"], &format!("until curl -sf https://{}/late; do sleep 0.1; done", server.host));
    until("the denial shows", || web.hub.muster(&["logs", &id]).stderr.contains("egress denied"));
    assert_eq!(web.contacts(), [format!("denied {}", server.host)]);
    assert_eq!(
        web.hub.json(&["egress", "allow", &id, &format!("GET {}/late", server.host)])["in_effect"],
        true
    );
    web.hub.await_job(&id, "succeeded");
    let log = web.hub.muster(&["logs", &id]);
    assert_eq!((log.stdout.as_str(), log.stderr.matches("egress denied").count()), ("GET /late\n", 1));
    web.hub.muster(&["egress", "allow", &id, "example.com"]).exits(125).says("has ended");
}

/// Sends each line that the test gives it as an event, and ends the response at an empty one.
fn event_source(web: &Web) -> (Server, mpsc::Sender<&'static str>) {
    let (send, events) = mpsc::channel();
    let events = Mutex::new(events);
    let server = Server::start("127.0.0.2", Some(&web.tls), move |_, out| {
        out.write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nConnection: close\r\n\r\n")
            .unwrap();
        for event in events.lock().unwrap().iter().take_while(|event: &&str| !event.is_empty()) {
            write!(out, "data: {event}\n\n").and_then(|()| out.flush()).unwrap();
        }
    });
    (server, send)
}

fn a_stream_goes_on_while_the_node_daemon_is_killed_and_restarted(kind: Kind) {
    let web = Web::new(kind);
    let [(unread, to_unread), (with_key, to_with_key)] = [(); 2].map(|()| event_source(&web));
    web.set_secret("KEY", "real-key-4711", &["--host", &with_key.host]);
    let script = format!(
        "curl -sSN https://{}/ > unread & curl -sSN -H \"X-Key: $KEY\" https://{}/ > with_key || exit; wait $! && curl -sS -H \"X-Key: $KEY\" https://{1}/",
        unread.host, with_key.host
    );
    let id = web.repo.detach(&["--allow", &unread.host, "--secret", "KEY"], &script);
    let tree = web.node.tree_of(&id);
    let stream = |event: &'static str| {
        [&to_unread, &to_with_key].iter().for_each(|source| source.send(event).unwrap());
        let has_arrived =
            |file: &&str| std::fs::read_to_string(tree.join(file)).is_ok_and(|text| text.contains(event));
        until("the event has arrived", || ["unread", "with_key"].iter().all(has_arrived));
    };
    stream("before");
    web.node.kill(Daemon::Node);
    stream("without a daemon");
    web.node.start_node(&kind.flags());
    web.hub.await_node("worker", "ready");
    stream("after");
    [&to_unread, &to_with_key, &to_with_key].iter().for_each(|source| source.send("").unwrap());
    let job = web.hub.await_job(&id, "succeeded");
    for file in ["unread", "with_key"] {
        assert_eq!(web.repo.file(&job, file), "data: before\n\ndata: without a daemon\n\ndata: after");
    }
    assert_eq!(
        (unread.requests().len(), with_key.headers("x-key")),
        (1, vec!["real-key-4711".to_owned(); 2])
    );
    assert_eq!(web.contacts().len(), 2);
    web.node.await_clean();
}

fn without_its_proxy_a_job_has_no_network(kind: Kind) {
    // Only root can tell which proxy is this job's.
    need!(components::root());
    let web = Web::new(kind);
    let server = Server::plain("127.0.0.2", None);
    let script = format!(
        "curl -s http://{0}/; until test -e go; do sleep 0.05; done; curl -s http://{0}/; echo $?",
        server.host
    );
    let id = web.hub.detach(&["--no-repo", "--allow", &server.host], &script);
    web.hub.await_log(&id, "GET /");
    let [proxy] = helpers("proxy", &web.node.state)[..] else { panic!("the job does not have one proxy") };
    rustix::process::kill_process(proxy, rustix::process::Signal::KILL).unwrap();
    until("the log says so", || web.hub.muster(&["logs", &id]).stderr.contains("the egress proxy has died"));
    std::fs::write(web.node.tree_of(&id).join("go"), "").unwrap();
    web.hub.await_job(&id, "succeeded");
    assert_eq!(web.hub.ok(&["logs", &id]), "GET /\n7");
    assert_eq!(web.contacts(), [format!("allowed {}", server.host)]);
}

fn what_is_for_setup_is_gone_afterwards(kind: Kind) {
    let web = Web::new(kind);
    let [packages, api] = [(); 2].map(|()| Server::plain("127.0.0.2", Some(&web.tls)));
    web.set_secret("PACKAGE_TOKEN", "token-for-packages", &[]);
    web.repo.ok(&["repo", "add"]);
    web.repo.ok(&[
        "repo",
        "set",
        "--allow",
        &api.host,
        "--setup-allow",
        &packages.host,
        "--setup-secret",
        "PACKAGE_TOKEN",
    ]);
    let tries = format!(
        "curl -s https://{}/api; curl -s https://{}/packages; echo \"token: $PACKAGE_TOKEN\"",
        api.host, packages.host
    );
    let ran = web.repo.run(
        &["--setup", &format!("{tries}; echo kept > ~/from-setup")],
        &format!("{tries}; cat ~/from-setup"),
    );
    assert_eq!(
        ran.exits(0).stdout,
        "GET /api\nGET /packages\ntoken: ******************\nGET /api\ntoken: \nkept\n"
    );

    let ran =
        web.repo.run(&["--setup", "touch half; exit 3"], "echo never").exits(3).says("its setup failed");
    assert_eq!(
        (ran.stdout.as_str(), web.repo.changes(&web.hub.json(&["jobs"])[0])),
        ("", vec!["A half".to_owned()])
    );
    web.node.await_clean();
}

#[test]
fn a_node_can_narrow_what_its_jobs_reach() {
    let [inside, outside] = [(); 2].map(|()| Server::plain("127.0.0.2", None));
    let web = Web::with_settings(need!(Kind::host()), &format!("egress_ceiling = ['GET {}']", inside.host));
    let script = format!(
        "curl -s http://{0}/; curl -sf -d x http://{0}/; curl -sf http://{1}/",
        inside.host, outside.host
    );
    let ran = web.hub.run(&["--no-repo", "--allow", "127.0.0.2:*"], &script).exits(22);
    assert_eq!(
        (ran.stdout.as_str(), ran.stderr.matches("outside this node's `egress_ceiling`").count()),
        ("GET /\n", 2)
    );
}

/// A proxy of the operator's, which remembers each request, and answers plain ones itself.
fn operators_proxy() -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, seen) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Vec<String>>>::default());
    let answer = (listener.local_addr().unwrap().to_string(), seen.clone());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let request = Request::read(&mut BufReader::new(&client)).unwrap();
            seen.lock().unwrap().push(format!(
                "{} {} {}",
                request.method,
                request.target,
                request.header("proxy-authorization").unwrap()
            ));
            if request.method != "CONNECT" {
                http::respond(&mut client, "200 OK", &[], b"from the proxy\n");
                continue;
            }
            let server = TcpStream::connect(&request.target).unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
            for (mut from, mut to) in
                [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)]
            {
                std::thread::spawn(move || (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Write)));
            }
        }
    });
    answer
}

#[test]
fn traffic_can_go_on_through_the_operators_own_proxy() {
    let (address, seen) = operators_proxy();
    let web =
        Web::with_settings(need!(Kind::host()), &format!("upstream_proxy = 'http://ops:p%40ss@{address}'"));
    let [unread, read] = [(); 2].map(|()| Server::plain("127.0.0.2", Some(&web.tls)).host);
    let script = format!(
        "curl -s https://{unread}/a https://{read}/b http://127.0.0.2:9/c http://127.0.0.2:10/d; env"
    );
    let ran = web.hub.run(
        &["--no-repo", "--allow", &unread, "--allow", &format!("{read}/b"), "--allow", "127.0.0.2:9"],
        &script,
    );
    assert_has(&ran.stdout, "GET /a\nGET /b\nfrom the proxy\nmuster: egress denied");
    assert!(!ran.stdout.contains(&address));
    let requests =
        [format!("CONNECT {unread}"), format!("CONNECT {read}"), "GET http://127.0.0.2:9/c".to_owned()];
    assert_eq!(*seen.lock().unwrap(), requests.map(|request| format!("{request} Basic b3BzOnBAc3M=")));
}

#[test]
fn what_cannot_be_reached_or_understood_is_explained() {
    let web = Web::new(need!(Kind::host()));
    let closed = TcpListener::bind("127.0.0.3:0").unwrap().local_addr().unwrap().to_string();
    let script = format!(
        "curl -s https://{closed}/; curl -s $HTTP_PROXY/; printf 'nonsense\\0\\r\\n\\r\\n' | busybox nc 127.0.0.1 ${{HTTP_PROXY##*:}}"
    );
    let ran = web
        .hub
        .run(&["--no-repo", "--allow", &closed], &script)
        .says(&format!("cannot reach {closed} (Connection refused"));
    ["this is the job's egress proxy", "400 Bad Request"]
        .iter()
        .for_each(|words| assert_has(&ran.stdout, words));
    assert_eq!(web.contacts(), [format!("failed {closed}")]);
}

#[test]
fn a_rule_for_every_public_address_leaves_out_the_nodes_own() {
    const OWN: &str = "93.184.216.34";
    let (kind, ()) = (need!(Kind::host()), need!(crate::lab::components::root()));
    // A namespace is a thread's own, and this one ends with the test. In it that address leads nowhere but to loopback.
    let in_own_network = move || {
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        let addresses = format!("busybox ip link set lo up; busybox ip address add {OWN}/32 dev lo");
        crate::lab::components::output_of("sh", &["-ec", &addresses]).unwrap();
        let (web, server) = (Web::new(kind), Server::plain(OWN, None));
        let fetch = format!("curl -fs http://{}/", server.host);
        web.repo.run(&["--allow", "*:*"], &fetch).exits(22).says("the node's own address");
        assert_eq!(server.requests().len(), 0);
        web.repo.run(&["--allow", &server.host], &fetch).exits(0);
    };
    std::thread::spawn(in_own_network).join().unwrap();
}
