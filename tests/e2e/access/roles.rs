//! Tokens, roles, and what each kind of caller may do.

use crate::lab::grpc::{self, code};
use crate::lab::{Blocked, Kind, Lab, assert_has, files_containing, text, until};
use muster_common::base::home::Daemon;
use muster_common::client::connect;
use muster_common::fleet::token::Token;
use muster_proto::v1::node_link_client::NodeLinkClient;
use muster_proto::v1::{self as proto};
use serde_json::json;
use tokio_stream::{StreamExt, once};
use tonic::Code::{self, PermissionDenied, Unauthenticated};
use tonic::transport::Channel;

#[test]
fn a_token_works_once_for_its_own_purpose_and_is_stored_only_as_a_hash() {
    let lab = Lab::new();
    let (hub, guest) = (lab.hub(), lab.machine("guest"));
    let token = hub.token(&["--role", "viewer"]);
    let parsed: Token = token.parse().unwrap();
    let in_hex: String = parsed.secret.iter().map(|byte| format!("{byte:02x}")).collect();
    for needle in [token.as_bytes(), &parsed.secret, in_hex.as_bytes(), b"PRIVATE KEY"] {
        assert_eq!(files_containing(&hub.state.join("hub"), needle).len(), 0);
    }

    guest.muster(&["login", "hello"]).exits(2).says("not a Muster token");
    guest.muster(&["login", &token[..token.len() - 3]]).exits(2).says("damaged or cut short");
    guest
        .muster(&["login", &Token { secret: [0; 24], ..parsed.clone() }.to_string()])
        .exits(125)
        .says("does not know this token");
    guest
        .muster(&["login", &Token { authority: [0; 32], ..parsed }.to_string()])
        .exits(125)
        .says("a different hub answers");
    guest.muster(&["node", "join", &token]).exits(125).says("use `muster login`");
    guest.muster_with_input(&["login", "-"], &format!("{token}\r\n")).exits(0);
    assert!(guest.user_name() != hub.user_name(), "nobody picks their own name");
    guest.muster(&["login", &token]).exits(125).says("used already");

    let brief = hub.token(&["--role", "viewer", "--ttl", "1ms"]);
    until("the token has expired", || hub.json(&["token", "list"]) == json!([]));
    guest.muster(&["login", &brief]).exits(125).says("expired");
    let withdrawn = hub.json(&["token", "create", "--role", "admin"]);
    hub.ok(&["token", "revoke", text(&withdrawn["id"])]);
    guest.muster(&["login", text(&withdrawn["token"])]).exits(125).says("does not know this token");
}

#[test]
fn a_token_with_several_uses_enrols_exactly_that_many_nodes() {
    let lab = Lab::new();
    let hub = lab.hub();
    lab.joined(&hub, "taken")
        .muster(&["node", "join", &hub.token(&["--role", "node"])])
        .exits(125)
        .says("is node taken already");
    let token = hub.token(&["--role", "node", "--uses", "3"]);
    lab.machine("late")
        .muster(&["node", "join", &token, "--name", "taken"])
        .exits(125)
        .says("named taken already");
    let joins =
        [1, 2, 3, 4, 5].map(|number| lab.machine(&format!("n{number}")).begin(&["node", "join", &token]));
    let mut codes = joins.map(|join| join.finish().code);
    codes.sort();
    assert_eq!(codes, [0, 0, 0, 125, 125]);
    assert_eq!(hub.json(&["status"])["nodes"], json!({"offline": 4}));
}

/// The least role of each call. The first pattern that fits counts, and a call that none fits fails the test.
#[rustfmt::skip]
const ROLES: [(&str, &[&str]); 5] = [
    ("anybody", &["Enrolment/"]),
    ("node", &["NodeLink/", "Shell/Attach", "Events/ReportContainers", "Fleet/CheckSelf", "Fleet/Leave"]),
    ("viewer", &[
        "Access/LogOut", "Access/ListTeams", "ApiTokens/", "Console/", "Events/Read", "Events/ListContainers", "Fleet/Get", "Fleet/ListNodes",
        "Jobs/Get", "Jobs/List", "Jobs/Read", "Jobs/Watch", "Jobs/Explain", "Jobs/TakeCheckpoint", "Policy/GetPolicy",
        "Policy/List", "Schedules/List", "Upkeep/MarkPulled", "AgentContext/List", "Inbox/List", "Triggers/List", "Campaigns/List", "Campaigns/Get",
    ]),
    ("submitter", &[
        "Jobs/Submit", "Jobs/Retry", "Jobs/Continue", "Jobs/Cancel", "Jobs/Remove", "Jobs/AllowEgress", "Schedules/Add",
        "Schedules/Remove", "Repositories/", "Fleet/Diagnose", "Shell/Open", "Events/ReportWorkbench",
        "Publishing/FetchTarget", "Publishing/Publish", "Publishing/Approve", "Policy/RemoveRepository",
        "Jobs/Say", "Jobs/Answer", "AgentContext/Upload", "Triggers/", "Campaigns/", "Inbox/", "Webhooks/List", "Webhooks/Remove", "Webhooks/Test",
    ]),
    ("admin", &[
        "Access/", "Audit/", "Webhooks/", "Fleet/DrainNode", "Fleet/MoveJobs", "Fleet/ResumeNode", "Fleet/RevokeNode",
        "Policy/Set", "Policy/RemoveSecret", "Publishing/AddForge", "Publishing/ListForges", "Publishing/RemoveForge",
        "Upkeep/CollectGarbage", "AgentContext/Set", "AgentContext/Remove",
    ]),
];

/// Each call with its least role and its answer. Those that end the caller's login come last.
async fn call_everything(channel: Channel) -> Vec<(String, &'static str, Code)> {
    let (mut calls, mut answers) = (grpc::calls(), Vec::new());
    calls.sort_by_key(|(name, _)| ["Fleet/Leave", "Access/LogOut"].iter().position(|last| last == name));
    for (name, _) in calls {
        let listed = ROLES.iter().find(|(_, starts)| starts.iter().any(|start| name.starts_with(start)));
        let (role, _) = listed.unwrap_or_else(|| panic!("{name} is not in ROLES"));
        if *role != "anybody" {
            answers.push((name.clone(), *role, code(grpc::call(channel.clone(), &name, ()).await)));
        }
    }
    answers
}

#[test]
fn every_call_checks_the_role() {
    let lab = Lab::new();
    let hub = lab.hub();
    let callers = [
        (grpc::login(&lab.person(&hub, "reader", "viewer")), &["viewer"][..]),
        (grpc::login(&lab.person(&hub, "dev", "submitter")), &["viewer", "submitter"]),
        (grpc::login(&lab.person(&hub, "boss", "admin")), &["viewer", "submitter", "admin"]),
        (grpc::identity(&lab.joined(&hub, "worker")), &["node"]),
    ];
    let revoked = grpc::login(&lab.person(&hub, "former", "admin"));
    hub.ok(&["user", "revoke", "former"]);
    grpc::block_on(async {
        for (credentials, allowed) in &callers {
            for (name, role, answer) in call_everything(grpc::channel(credentials)).await {
                // A node may sweep itself, and the one here has left by the last call.
                if allowed != &["node"]
                    || !["Upkeep/CollectGarbage", "Access/LogOut"].contains(&name.as_str())
                {
                    assert_eq!(
                        answer != PermissionDenied,
                        allowed.contains(&role),
                        "{name} by {}: {answer}",
                        credentials.role
                    );
                }
            }
        }
        for channel in [connect::anonymous(&revoked.hub).unwrap(), grpc::channel(&revoked)] {
            assert!(call_everything(channel).await.iter().all(|(.., answer)| *answer == Unauthenticated));
        }
    });
    hub.ok(&["user", "revoke", "boss"]);
    hub.muster(&["user", "revoke", &hub.user_name()]).exits(125).says("the only admin");
    assert_has(&hub.ok(&["user", "list"]), "revoked");
}

#[test]
fn a_node_may_touch_only_its_own_attempts_and_a_submitter_only_their_own_jobs() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, worker, repo) = lab.fleet(kind, &[]);
    let id = repo.detach(&[], "echo ready; sleep 300");
    hub.await_log(&id, "ready");
    let other = lab.joined(&hub, "other");
    grpc::block_on(async {
        for (node, number) in [(&other, 1), (&worker, 2)] {
            let attempt = Some(proto::Attempt { job: id.clone(), number });
            let report = Some(proto::Report {
                attempt: attempt.clone(),
                ending: "exited".to_owned(),
                ..Default::default()
            });
            let mut link = NodeLinkClient::new(grpc::channel(&grpc::identity(node)));
            let answers = [
                code(
                    link.fetch_source(proto::FetchSourceRequest {
                        inherited: false,
                        attempt: attempt.clone(),
                        ..Default::default()
                    })
                    .await,
                ),
                code(link.append_log(proto::AppendLogRequest { attempt, ..Default::default() }).await),
                code(link.finish(once(proto::FinishRequest { report, ..Default::default() })).await),
            ];
            assert_eq!(answers, [PermissionDenied; 3]);
        }
    });
    let dev = lab.reader(&hub, "dev", "submitter");
    for command in ["cancel", "retry", "rm"] {
        dev.muster(&[command, &id]).exits(125).says("or an admin may do this");
    }
    lab.person(&hub, "reader", "viewer")
        .run(&["--no-repo"], "true")
        .exits(125)
        .says("needs the submitter role");
    assert_eq!(hub.json(&["show", &id])["state"], "running");

    assert_eq!(hub.json(&["node", "revoke", "worker"])["state"], "revoked");
    hub.muster(&["wait", &id]).exits(125).says("was revoked");
    until("the revoked node has stopped", || worker.home().running(Daemon::Node).is_none());
    worker.ok(&["node", "join", &hub.token(&["--role", "node"]), "--name", "worker"]);
    worker.start_node(&kind.flags());
    hub.await_node("worker", "ready");
}

#[test]
fn only_those_whom_a_node_lists_run_unconfined_on_it() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.hub();
    let (listed, unlisted) =
        (lab.person(&hub, "listed", "submitter"), lab.person(&hub, "unlisted", "submitter"));
    lab.node(&hub, "strict", kind, &[]);
    lab.node(&hub, "shared", kind, &["--allow-host", "listed"]);
    let mut owned = lab.machine("owned");
    owned.blocked = Some(Blocked::UserNamespaces);
    owned.ok(&["node", "join", &hub.token(&["--role", "node", "--name", "owned"]), "--owner", "listed"]);
    owned.start_node(&kind.flags());
    hub.await_node("owned", "ready");

    for node in ["strict", "shared", "owned"] {
        let flags = ["--no-repo", "--isolation", "host", "--node", node];
        listed.run(&flags, "true").exits(if node == "strict" { 125 } else { 0 });
        [&hub, &unlisted]
            .iter()
            .for_each(|person| drop(person.run(&flags, "true").exits(125).says("run unconfined")));
    }
    unlisted.run(&["--no-repo", "--isolation", "any", "--node", "owned"], "true").exits(125);
    assert_eq!(unlisted.job(&["--no-repo", "--isolation", "any"], "true")["posture"], "linux_landlock");
}

#[test]
fn revoking_a_person_cancels_their_jobs_and_nobody_elses() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, ..) = lab.fleet(kind, &["--slots", "2"]);
    let dev = lab.person(&hub, "dev", "submitter");
    let [theirs, ours] = [&dev, &hub].map(|person| person.detach(&["--no-repo"], "echo ready; sleep 300"));
    [&theirs, &ours].iter().for_each(|id| hub.await_log(id, "ready"));
    let queued = dev.detach(&["--no-repo"], "true");
    hub.ok(&["user", "revoke", "dev"]);
    hub.await_job(&theirs, "cancelled");
    assert_eq!(hub.await_job(&queued, "cancelled")["attempt"], 0);
    assert_eq!(hub.json(&["show", &ours])["state"], "running");
    dev.muster(&["jobs"]).exits(125).says("revoked");
}

#[test]
fn a_token_can_demand_a_posture() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.hub();
    hub.muster(&["token", "create", "--role", "viewer", "--posture", "linux_host"])
        .exits(2)
        .says("--role node");
    hub.muster(&["token", "create", "--role", "node", "--posture", "strong"]).exits(2).says("linux_landlock");
    for (name, posture) in [("met", kind.posture()), ("unmet", "linux_docker_landlock")] {
        let (node, token) = (lab.machine(name), hub.token(&["--role", "node", "--posture", posture]));
        assert_eq!(hub.json(&["token", "list"])[0]["posture"], posture);
        assert_has(&hub.ok(&["token", "list"]), posture);
        node.ok(&["node", "join", &token, "--name", name]);
        node.start_node(&kind.flags());
    }
    hub.await_node("met", "ready");
    assert_has(
        text(&hub.await_node("unmet", "quarantined")["reason"]),
        "demands the posture linux_docker_landlock",
    );
}

#[test]
fn a_node_whose_certificate_has_expired_is_still_enrolled() {
    let lab = Lab::new();
    let hub = lab.machine("hub");
    hub.configure("node_certificate_lifetime = '1s'");
    hub.start_hub();
    let node = lab.joined(&hub, "worker");
    let (_, pem) =
        x509_parser::pem::parse_x509_pem(grpc::identity(&node).certificate_pem.as_bytes()).unwrap();
    until("the certificate has expired", || !pem.parse_x509().unwrap().validity().is_valid());
    let join = ["node", "join", &hub.token(&["--role", "node"]), "--name", "again"];
    node.muster(&join).exits(125).says("is node worker already");
    hub.ok(&["node", "revoke", "worker"]);
    node.ok(&join);
}

#[test]
fn the_hub_has_the_standard_health_and_reflection_services() {
    use tonic_health::pb::HealthCheckRequest;
    use tonic_health::pb::health_check_response::ServingStatus;
    use tonic_health::pb::health_client::HealthClient;
    use tonic_reflection::pb::v1::ServerReflectionRequest;
    use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
    use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
    let lab = Lab::new();
    let hub = grpc::login(&lab.hub()).hub;
    grpc::block_on(async {
        let channel = connect::anonymous(&hub).unwrap();
        for service in ["", "muster.v1.Jobs"] {
            let health = HealthClient::new(channel.clone())
                .check(HealthCheckRequest { service: service.to_owned() })
                .await;
            assert_eq!(health.unwrap().into_inner().status(), ServingStatus::Serving);
        }
        let request = ServerReflectionRequest {
            host: String::new(),
            message_request: Some(MessageRequest::ListServices(String::new())),
        };
        let mut answers = ServerReflectionClient::new(channel)
            .server_reflection_info(once(request))
            .await
            .unwrap()
            .into_inner();
        let listed = format!("{:?}", answers.next().await.unwrap().unwrap());
        ["muster.v1.Jobs", "muster.v1.NodeLink", "grpc.health.v1.Health"]
            .iter()
            .for_each(|service| assert_has(&listed, service));
    });
}
