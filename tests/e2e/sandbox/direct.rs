//! Programs that know of no proxy reach allowed hosts by plain DNS and TCP, under the same rules.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use crate::fakes::web::{Server, Web};
use crate::lab::{Kind, Lab, assert_has, components};

on_both_executors!(
    the_rules_keys_and_records_hold_without_proxy_variables,
    a_jobs_own_servers_keep_their_ports_and_meet_no_rule,
    an_ordinary_users_node_has_the_same_network,
);

const CURL: &str = "curl -s --noproxy '*'";

/// It speaks first, as ssh and mail servers do, and then answers one line.
fn greeter() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut line = String::new();
            let _ = client.write_all(b"hello\n").and_then(|()| BufReader::new(&client).read_line(&mut line));
            let _ = write!(client, "you said {line}");
        }
    });
    port
}

fn the_rules_keys_and_records_hold_without_proxy_variables(kind: Kind) {
    let web = need!(Web::with_names(kind.with_languages(), &["api"]));
    let [narrow, keyed, other] = [(); 3].map(|()| Server::plain("127.0.0.1", Some(&web.tls)));
    let [narrow_at, keyed_at, other_at, greeter_at] =
        [narrow.port, keyed.port, other.port, greeter()].map(|port| format!("api.example.com:{port}"));
    web.set_secret("KEY", "real-key-4711", &["--host", &keyed_at]);
    let script = format!(
        r#"unset $(env | grep -i _proxy= | cut -d= -f1)
        curl -s https://{narrow_at}/v1/a; curl -s -o /dev/null -w '%{{http_code}}\n' https://{narrow_at}/admin
        /usr/bin/node -e 'fetch("https://{keyed_at}/node", {{headers: {{key: process.env.KEY}}}}).then(r => r.text()).then(t => process.stdout.write(t))'
        /usr/bin/python3 -c 'if 1:
            import asyncio, sys
            async def main():
                reader, writer = await asyncio.open_connection(*sys.argv[1].split(":"))
                print((await reader.readline()).decode(), end=""); writer.write(b"hi\n"); print((await reader.read()).decode(), end="")
            asyncio.run(main())' {greeter_at}
        curl -s https://{other_at}/; echo $?; curl -s https://stolen-words.example.com/; echo $?"#
    );
    let rule = format!("GET {narrow_at}/v1/*");
    let ran = web.hub.run(
        &["--no-repo", "--allow", "127.0.0.1:*", "--allow", &rule, "--allow", &greeter_at, "--secret", "KEY"],
        &script,
    );
    let ran = ran.exits(0).says(&format!("egress denied: {other_at}"));
    assert_eq!(ran.stdout, "GET /v1/a\n403\nGET /node\nhello\nyou said hi\n7\n7\n");
    assert_eq!((keyed.headers("key"), other.requests().len()), (vec!["real-key-4711".to_owned()], 0));
    let contacts = web.contacts();
    for expected in [
        format!("allowed {greeter_at}"),
        format!("denied {other_at}"),
        "denied stolen-words.example.com:443".to_owned(),
    ] {
        assert!(contacts.contains(&expected), "{contacts:?}");
    }
}

fn a_jobs_own_servers_keep_their_ports_and_meet_no_rule(kind: Kind) {
    let web = need!(Web::with_names(kind, &["api"]));
    let server = Server::plain("127.0.0.1", None);
    let (port, outside) = (server.port, format!("api.example.com:{}", server.port));
    let script = format!(
        "set -e; mkdir /tmp/www; echo own > /tmp/www/a; {CURL} http://{outside}/a
        busybox httpd -p {port} -h /tmp/www
        for host in localhost 127.0.0.1 0.0.0.0 127.0.0.9 $(hostname) app.localhost; do curl -sS http://$host:{port}/a; done
        {CURL} http://{outside}/a; {CURL} http://other.example.com:{port}/a || echo $?"
    );
    let ran = web.hub.run(&["--no-repo", "--allow", &outside, "--allow", &server.host], &script).exits(0);
    assert_eq!(ran.stdout, format!("GET /a\n{}GET /a\n7\n", "own\n".repeat(6)));
    assert_eq!(web.contacts().len(), 2, "{:?}", web.contacts());
}

fn an_ordinary_users_node_has_the_same_network(kind: Kind) {
    let (lab, server) = (Lab::new(), Server::plain("127.0.0.1", None));
    let (hub, node) = (lab.hub(), lab.machine_of("worker", components::ordinary_user()));
    node.ok(&["node", "join", &hub.token(&["--role", "node"]), "--name", "worker"]);
    node.start_node(&kind.flags());
    assert_has(&hub.await_node("worker", "ready").to_string(), "allowed_host");
    let outside = format!("node.muster.internal:{}", server.port);
    let script = format!("{CURL} http://{outside}/a && touch /var/tmp/a /run/a");
    assert_eq!(hub.run(&["--no-repo", "--allow", &server.host], &script).exits(0).stdout, "GET /a\n");
}
