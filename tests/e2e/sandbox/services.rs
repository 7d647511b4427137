//! Programs that run beside a job's steps, and `muster forward`.

use muster_common::base::home::Daemon;

use crate::fakes::web::{Server, Web};
use crate::lab::fetch::fetch;
use crate::lab::{Kind, Lab, Repo, assert_has, components, sleepers, text, unique_sleep, until, warnings};

on_both_executors!(
    a_service_lasts_through_the_work_and_starts_afresh_for_the_checks,
    a_service_has_no_way_out_and_no_secret,
    a_service_outlives_the_daemon_and_its_port_can_be_forwarded,
    one_that_dies_or_is_never_ready_is_named,
);

/// A web server on port 8080, whose page `/id` differs with each start.
const WEB: &str = r#"[services.web]
command = "mkdir /tmp/www; cat /proc/sys/kernel/random/uuid > /tmp/www/id; echo started $WORD; sleep 0.3; exec busybox httpd -f -p 8080 -h /tmp/www"
env = { WORD = "gladly" }
ready = "curl -sf --noproxy '*' localhost:8080/id"
"#;

fn commit_file(repo: &Repo, toml: &str) {
    std::fs::write(repo.folder.join(".muster.toml"), toml).unwrap();
    repo.commit("true");
}

fn a_service_lasts_through_the_work_and_starts_afresh_for_the_checks(kind: Kind) {
    let (lab, seconds) = (Lab::new(), unique_sleep());
    let (_, node, repo) = lab.fleet(kind, &[]);
    commit_file(&repo, &format!("{WEB}[services.idle]\ncommand = 'sleep {seconds}'\nafter = 'web'"));
    let get = "curl -fsS web:8080/id";
    let ran = repo
        .run(&["--setup", get, "--check", "curl -fsS localhost:8080/id"], get)
        .exits(0)
        .says("the service web is ready");
    let ids: Vec<_> = ran.stdout.lines().collect();
    assert!(ids.len() == 4 && ids[0] == ids[1] && ids[1] != ids[2] && ids[2] == ids[3], "{ids:?}");
    let job = repo.json(&["jobs"])[0].take();
    assert_eq!(
        (warnings(&job), repo.json(&["egress", "list", text(&job["id"])])),
        (vec![], serde_json::json!([]))
    );
    assert_has(&repo.ok(&["logs", text(&job["id"]), "--service", "web"]), "started gladly");
    repo.muster(&["logs", text(&job["id"]), "--service", "db"]).exits(2).says("web");
    assert_has(
        &repo.muster_with_input(&["verify", "-"], &repo.ok(&["receipt", text(&job["id"])])).exits(0).stdout,
        "web",
    );
    node.await_clean();
    assert_eq!(sleepers(&seconds), 0);
}

fn a_service_has_no_way_out_and_no_secret(kind: Kind) {
    let (web, server) = (Web::new(kind), Server::plain("127.0.0.2", None));
    web.set_secret("KEY", "real-key-4711", &[]);
    // It tries while the step, which may reach that host, has its proxy.
    let tries = format!(
        "until test -s proxy; do sleep 0.05; done; curl -s http://{0}/direct; a=$?; curl -s -x $(cat proxy) http://{0}/proxied; \
        echo $a $? key=$KEY > draft; mv draft tried; sleep 300",
        server.host
    );
    commit_file(&web.repo, &format!("[services.curious]\ncommand = '{tries}'"));
    let script = format!(
        "curl -s http://{}/step; echo $HTTP_PROXY > proxy; until test -e tried; do sleep 0.05; done; cat tried",
        server.host
    );
    let ran = web.repo.run(&["--allow", &server.host, "--secret", "KEY"], &script).exits(0);
    assert_eq!((ran.stdout.as_str(), server.requests().len()), ("GET /step\n7 7 key=\n", 1));
}

fn a_service_outlives_the_daemon_and_its_port_can_be_forwarded(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &[]);
    commit_file(&repo, WEB);
    let id = repo
        .detach(&[], "curl -fsS web:8080/id; until test -e go; do sleep 0.05; done; curl -fsS web:8080/id");
    hub.await_log(&id, "-");
    node.kill(Daemon::Node);
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");

    lab.reader(&hub, "auditor", "viewer").muster(&["forward", &id, "8080:0"]).exits(125);
    let forward = hub.begin(&["forward", &id, "8080:0"]);
    forward.await_output("leads to port 8080");
    let address = forward.stdout_so_far().split(' ').next().unwrap().to_owned();
    let page = fetch("GET", &format!("http://{address}/id"), &[], "").unwrap().body;
    node.let_go(&id);
    let job = hub.ended(&id, "succeeded");
    assert_eq!((hub.muster(&["logs", &id]).stdout, warnings(&job)), (page.repeat(2), vec![]));
    forward.finish().exits(0).says("succeeded");
    node.await_clean();
}

fn one_that_dies_or_is_never_ready_is_named(kind: Kind) {
    let lab = Lab::new();
    let (hub, node, repo) = lab.fleet(kind, &[]);
    commit_file(&repo, "[services.db]\ncommand = 'echo no such socket >&2; exit 4'\nready = 'false'");
    repo.run(&[], "true")
        .exits(1)
        .says("db: no such socket")
        .says("the service db did not start: exited with code 4");
    commit_file(&repo, "[services.db]\ncommand = 'sleep 300'\nready = 'false'\nready_timeout = '200ms'");
    repo.run(&[], "true").exits(1).says("the service db never became ready");

    commit_file(&repo, "[services.db]\ncommand = 'until test -e crash; do sleep 0.05; done; exit 5'");
    let id = repo.detach(&[], "touch crash; until test -e go; do sleep 0.05; done");
    until("its death shows", || warnings(&hub.json(&["show", &id])) == ["service_died"]);
    node.let_go(&id);
    assert_has(
        &hub.ended(&id, "succeeded")["warnings"].to_string(),
        "the service db died: exited with code 5",
    );
    node.await_clean();
}

#[test]
fn an_image_may_start_as_root_and_drop_to_its_own_user_and_sees_nothing_of_the_job() {
    let (image, lab) = (need!(components::image()), Lab::new());
    let (hub, node, repo) = lab.fleet(Kind::Docker(image), &[]);
    let start = "mkdir -p /data; echo app:x:999:999::/data:/bin/sh >> /etc/passwd; echo app:x:999: >> /etc/group; chown app /data; \
        exec su app -c 'id -u > /data/id; ls /job/tree >> /data/id; exec httpd -f -p 80 -h /data'";
    commit_file(
        &repo,
        &format!("[services.db]\nimage = '{image}'\ncommand = \"{start}\"\nready = 'curl -sf localhost/id'"),
    );
    assert_eq!(repo.run(&[], "curl -fsS db/id").exits(0).stdout, "999\n");
    node.await_clean();

    need!(Kind::host());

    lab.node(&hub, "plain", Kind::Host, &[]);
    repo.run(&["--node", "plain"], "true").exits(125).says("plain runs no containers");
}

#[test]
fn a_command_is_a_service_for_an_unconfined_job_too() {
    let (kind, lab, seconds) = (need!(Kind::host()), Lab::new(), unique_sleep());
    let (_, node, repo) = lab.fleet(kind, &["--allow-host", "@admins"]);
    commit_file(
        &repo,
        &format!(
            "[services.db]\ncommand = 'mkdir build; touch build/up; sleep {seconds}'\nready = 'test -e build/up'"
        ),
    );
    repo.run(&["--isolation", "host"], "test -e build/up").exits(0);
    node.await_clean();
    assert_eq!(sleepers(&seconds), 0);
}
