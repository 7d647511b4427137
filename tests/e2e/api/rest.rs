//! The JSON API, the metrics, and the hub as other people's tools see it.

use crate::fakes::remotes;
use crate::lab::api::Api;
use crate::lab::gitea::{self, Gitea};
use crate::lab::{
    Kind, Lab, Repo, Running, assert_has, components, eventually, files_containing, grpc, text, until,
};
use muster_common::client::connect::HUB_TLS_NAME;
use serde_json::{Value, json};

#[test]
fn a_program_runs_a_job_and_reads_what_the_command_line_would_print() {
    let (kind, python, lab) = (need!(Kind::host()), need!(components::python_with_openapi()), Lab::new());
    let (hub, server) = remotes::hub_with_remotes(&lab, kind);
    let repo = Repo::new(&hub, "app");
    repo.shell("git update-server-info");
    let api = Api::of(&hub, "submitter");
    let script = "printf 'caf\\303'; sleep 0.1; printf '\\251\\n'; curl -s http://127.0.0.2:9/ >/dev/null; echo new > a.txt";
    let file =
        json!({"repo": format!("{server}/app.git"), "command": script, "checks": ["true"], "timeout": "5m"});
    let submit = || {
        api.call("POST /jobs", &["--data-raw", &file.to_string(), "-H", "Idempotency-Key: once"]).json(200)
    };
    let id = text(&submit()["id"]).to_owned();
    let followed = api.call(&format!("GET /jobs/{id}/log?follow=true"), &[]).body;
    let entries = followed.lines().filter(|line| !line.is_empty()).map(|line| line.parse::<Value>().unwrap());
    let printed =
        entries.filter(|entry| entry["stream"] == "stdout").map(|entry| text(&entry["text"]).to_owned());
    assert_eq!(printed.collect::<String>(), "café\n");
    repo.commit("touch later");
    repo.shell("git update-server-info");
    assert_eq!(submit()["id"], id);

    let job = api.get(&format!("/jobs/{}", &id[..8]));
    assert_eq!((&job["state"], &job["limits"]["timeout_seconds"]), (&json!("succeeded"), &json!(300.0)));
    for (path, command) in [("", "show"), ("/log", "logs"), ("/diff", "diff"), ("/why", "why")] {
        assert_eq!(api.get(&format!("/jobs/{id}{path}")), hub.json(&[command, &id]), "{command}");
    }
    assert_eq!(api.call(&format!("GET /jobs/{id}/patch"), &[]).body, hub.muster(&["diff", &id]).stdout);
    assert_eq!(api.call(&format!("GET /jobs/{id}/receipt"), &[]).body, hub.muster(&["receipt", &id]).stdout);
    let contacts = api.get(&format!("/jobs/{id}/egress"))["contacts"].take();
    assert_eq!((&contacts[0]["verdict"], &contacts), (&json!("denied"), &hub.json(&["egress", "list", &id])));
    for (path, command) in
        [("/jobs", "jobs"), ("/nodes", "nodes"), ("/usage", "usage"), ("/events", "events")]
    {
        assert_eq!(api.get(path), hub.json(&[command]), "{command}");
    }
    assert_eq!(api.get("/nodes/worker"), hub.json(&["node", "show", "worker"]));
    assert_eq!(api.get("/repositories"), hub.json(&["repo", "list"]));
    assert!(api.get("/nodes/worker/doctor")["rows"].is_array());

    let waits =
        json!({"repo": job["repository"], "ref": job["base_commit"], "command": ["true"], "node": "absent"});
    api.send("POST /jobs", waits.clone()).refuses(409, "absent");
    let mut waits = waits;
    waits["queue"] = json!(true);
    let queued = text(&api.send("POST /jobs", waits).json(200)["id"]).to_owned();
    let egress =
        api.send(&format!("POST /jobs/{queued}/egress"), json!({"allow": ["example.com"]})).json(200);
    assert_has(&egress["rules"].to_string(), "example.com");
    assert_eq!(api.call(&format!("POST /jobs/{queued}/cancel"), &[]).json(200)["state"], "cancelled");
    let retry = api.send(&format!("POST /jobs/{queued}/retry"), json!({"queue": true})).json(200);
    assert_eq!(retry["retry_of"], queued);
    assert_eq!(api.get(&format!("/jobs?limit=1&before={}", text(&retry["id"])))[0]["id"], queued);
    assert_eq!(api.get("/jobs?state=cancelled,succeeded").as_array().unwrap().len(), 2);

    let cancel = hub.json(&["audit", "--action", "job.cancel"])[0].take();
    assert_eq!([&cancel["through"], &cancel["api_token"]], [&json!("api"), &api.get("/api-tokens")[0]["id"]]);
    api.check_answers(&python);
}

#[test]
fn a_program_continues_publishes_and_approves_an_agents_work() {
    let (kind, python, lab) = (need!(Kind::host()), need!(components::python_with_openapi()), Lab::new());
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let team = gitea.team(&lab, kind);
    let api = Api::of(&team.hub, "submitter");
    let publication = |id: &str, state: &str| {
        eventually(state, || {
            Some(api.get(&format!("/jobs/{id}"))).filter(|job| job["publication"]["state"] == state)
        })
    };
    let url = format!("{}/owner/app", gitea.front.url);
    let prompt = "spend 5; mkdir -p .gitea/workflows; echo step > .gitea/workflows/ci.yml";
    let file = json!({"repo": url, "agent": "scripted", "prompt": prompt, "publish": "branch"});
    let id = text(&api.send("POST /jobs", file).json(200)["id"]).to_owned();
    let held = publication(&id, "held");
    let (approve, seen) = (format!("POST /jobs/{id}/approve"), json!({"commit": held["result_commit"]}));
    api.send(&approve, seen.clone()).refuses(403, "you had a hand in it");
    Api::of(&team.hub, "admin").send(&approve, seen).json(200);
    assert_eq!(publication(&id, "published")["publication"]["url"], Value::Null);
    api.send(&format!("POST /jobs/{id}/publish"), json!({"mode": "pr"})).json(200);
    assert_has(text(&publication(&id, "published")["publication"]["url"]), "/pulls/1");

    let next = json!({"prompt": "touch more", "max_cost": 1.5, "timeout": "10m"});
    let next = api.send(&format!("POST /jobs/{id}/continue"), next).json(200);
    assert_eq!((&next["after"], &next["limits"]["max_cost_usd"]), (&json!(id), &json!(1.5)));
    assert_eq!(publication(text(&next["id"]), "published")["result_commit"], team.tip(text(&next["branch"])));
    assert_eq!(api.get("/usage?by=agent"), team.hub.json(&["usage", "--by", "agent"]));
    api.check_answers(&python);
}

#[test]
fn a_program_manages_the_fleet() {
    let (python, lab) = (need!(components::python_with_openapi()), Lab::new());
    let hub = lab.hub();
    let api = Api::of(&hub, "admin");
    let invitation = api.send("POST /tokens", json!({"role": "node", "uses": 2, "ttl": "1day"})).json(200);
    lab.machine("worker").ok(&["node", "join", text(&invitation["token"]), "--name", "worker"]);
    assert_eq!(api.get("/tokens"), hub.json(&["token", "list"]));
    api.call(&format!("DELETE /tokens/{}", text(&invitation["id"])), &[]).json(200);
    assert_eq!(api.send("POST /nodes/worker/drain", json!({"move": true})).json(200)["moving"], json!([]));
    api.call("POST /nodes/worker/resume", &[]).json(200);
    assert_eq!(api.call("POST /nodes/worker/revoke", &[]).json(200)["state"], "revoked");
    assert_eq!(api.get("/status")["nodes"], json!({"revoked": 1}));
    assert_eq!(api.get("/containers"), json!([]));

    lab.person(&hub, "dev", "submitter");
    api.send("PUT /secrets/KEY", json!({"value": "a-hidden-value", "users": ["dev"]})).json(200);
    let job = json!({"command": "true", "queue": true});
    api.send("POST /schedules", json!({"name": "rare", "cron": "0 0 29 2 *", "job": job})).json(200);
    hub.ok(&["webhook", "add", "hook", "http://127.0.0.1:1/", "--topic", "containers.status"]);
    api.call("POST /users/dev/revoke", &[]).json(200);
    for noun in ["secret", "schedule", "user", "webhook", "api-token"] {
        let listed = api.get(&format!("/{noun}s"));
        assert!(listed == hub.json(&[noun, "list"]) && listed != json!([]), "{noun}: {listed}");
    }
    for path in ["/secrets/KEY", "/schedules/rare"] {
        api.call(&format!("DELETE {path}"), &[]).json(200);
        assert_eq!(api.get(path.rsplit_once('/').unwrap().0), json!([]));
    }
    assert_eq!(api.get("/audit"), hub.json(&["audit"]));
    assert_eq!(api.get("/audit?action=node&outcome=ok&limit=1")[0]["action"], "node.revoke");

    let first = api.call("GET /events?topic=nodes.status&limit=1", &[]);
    assert_eq!(first.json(200)[0]["data"]["state"], "offline");
    assert_has(&first.head, "muster-cursor: 1\r\n");
    assert_has(&api.call("GET /events?topic=jobs.status", &[]).head, "muster-cursor: 2\r\n");
    api.call("GET /events?after=99", &[]).refuses(410, "the newest event is 2");
    api.check_answers(&python);
}

#[test]
fn a_token_is_stored_as_a_hash_and_ends_with_its_time_its_revocation_or_its_owners() {
    let lab = Lab::new();
    let hub = lab.hub();
    let dev = lab.reader(&hub, "dev", "submitter");
    dev.muster(&["api-token", "create", "greedy", "--role", "admin"]).exits(125).says("needs the admin role");
    let (api, other, admins) = (Api::of(&dev, "viewer"), Api::of(&dev, "submitter"), Api::of(&hub, "admin"));
    assert_eq!(api.get("/status")["user"], json!({"name": "dev", "role": "viewer"}));
    assert_eq!(files_containing(&hub.state, &api.token.as_bytes()[15..]).len(), 0);
    let id = |api: &Api, place: usize| text(&api.get("/api-tokens")[place]["id"]).to_owned();
    dev.muster(&["api-token", "revoke", &id(&admins, 2)]).exits(125).says("0 API tokens");

    let follower = api.begin("/api/v1/events?follow=true", &[]);
    let job = hub.detach(&["--no-repo", "--queue"], "true");
    follower.await_output(&job);
    other.call(&format!("POST /jobs/{job}/cancel"), &[]).refuses(403, "only they or an admin");
    dev.ok(&["api-token", "revoke", &id(&api, 0)]);
    assert_has(follower.finish().exits(0).stdout.lines().last().unwrap(), "unauthenticated");
    api.call("GET /jobs", &[]).refuses(401, "muster api-token create");

    let brief = api.with_token(&dev.ok(&["api-token", "create", "brief", "--ttl", "1ms"]));
    until("it has expired", || dev.json(&["api-token", "list"]).as_array().unwrap().len() == 1);
    brief.call("GET /jobs", &[]).refuses(401, "expired");
    hub.ok(&["user", "revoke", "dev"]);
    lab.machine("successor").ok(&["login", &hub.token(&["--role", "submitter", "--name", "dev"])]);
    other.call("GET /jobs", &[]).refuses(401, "revoked");

    let wrong = api.with_token("muster_api_mistyped");
    until("wrong tokens are throttled", || wrong.call("GET /jobs", &[]).status == 429);
    admins.get("/jobs");
}

#[test]
fn promtool_accepts_the_metrics_and_they_tell_the_truth() {
    let (kind, promtool, lab) =
        (need!(Kind::host()), need!(components::fetched("prometheus/usr/bin/promtool")), Lab::new());
    let (hub, _, _) = lab.fleet(kind, &["--slots", "3"]);
    hub.run(&["--no-repo"], "exit 1").exits(1);
    hub.detach(&["--no-repo", "--queue", "--node", "absent"], "true");
    let api = Api::of(&hub, "viewer");
    let health = api.with_token("").fetch("/healthz", &[]);
    assert_eq!((health.status, health.body.as_str()), (200, "ok\n"));
    api.with_token("").fetch("/metrics", &[]).refuses(401, "Authorization: Bearer");
    let metrics = api.fetch("/metrics", &[]).body;
    std::fs::write(hub.folder.join("metrics"), &metrics).unwrap();
    hub.shell(&format!("{promtool:?} check metrics < metrics"));
    for sample in [
        r#"jobs{state="failed"} 1"#,
        r#"jobs{state="queued"} 1"#,
        r#"jobs{state="running"} 0"#,
        r#"nodes{state="ready"} 1"#,
        "slots 3",
        "slots_used 0",
        "job_wait_seconds_count 1",
        r#"job_run_seconds_bucket{le="3600"} 1"#,
    ] {
        assert_has(&metrics, &format!("\nmuster_{sample}\n"));
    }
    assert!(!metrics.contains("\nmuster_oldest_queued_job_age_seconds 0\n"), "{metrics}");
}

#[test]
fn grpcurl_finds_the_services_and_calls_them() {
    let (program, lab) = (need!(components::fetched("grpcurl/bin/grpcurl")), Lab::new());
    let hub = lab.hub();
    let login = grpc::login(&hub);
    for (file, pem) in
        [("ca", &login.authority_pem), ("cert", &login.certificate_pem), ("key", &login.key_pem)]
    {
        std::fs::write(hub.folder.join(file), pem).unwrap();
    }
    let grpcurl = |flags: &[&str], what: &str| {
        let trust = ["-cacert", "ca", "-authority", HUB_TLS_NAME];
        Running::start(hub.program(&program, &[&trust, flags, &[&login.hub.addresses[0], what]].concat()))
            .finish()
    };
    let as_admin = |request: &str, what: &str| {
        grpcurl(&["-cert", "cert", "-key", "key", "-d", request], what).exits(0).json()
    };
    let listed = grpcurl(&[], "list").exits(0).stdout;
    assert_has(&listed, "muster.v1.Events\n");
    for service in listed.lines().filter(|service| service.starts_with("muster.")) {
        let health =
            grpcurl(&["-d", &json!({"service": service}).to_string()], "grpc.health.v1.Health/Check");
        assert_eq!(health.exits(0).json()["status"], "SERVING", "{service}");
    }
    assert_has(&grpcurl(&[], "describe").exits(0).stdout, "rpc ReportWorkbench");
    grpcurl(&[], "muster.v1.Fleet/GetStatus").says("Unauthenticated");
    let job =
        as_admin(r#"{"spec": {"steps": [{"command": ["true"]}]}, "queue": true}"#, "muster.v1.Jobs/Submit");
    assert_eq!(as_admin("{}", "muster.v1.Events/Read")["events"][0]["job"]["id"], job["id"]);
    assert_eq!(hub.json(&["audit"])[0]["target"], job["id"]);
}
