//! A node claims only what it enforces, and the hub believes only what is fresh and signed.

use crate::fakes::engine;
use crate::lab::{Blocked, Kind, Lab, Machine, assert_has, components, grpc, text};
use muster_common::base::home::Daemon;
use muster_common::base::keys::PrivateKey;
use muster_common::fleet::attestation::Evidence;
use muster_common::fleet::posture::Posture;
use muster_proto::v1::node_link_client::NodeLinkClient;
use muster_proto::v1::node_message::Message;
use muster_proto::v1::{self as proto, hub_message};
use serde_json::{Value, json};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

/// A docker node whose engine is whatever listens at the lab's `engine` socket.
fn behind_relay(lab: &Lab, hub: &Machine, kind: Kind) -> Machine {
    let node = lab.joined(hub, "worker").with_env("DOCKER_HOST", lab.path("engine").to_str().unwrap());
    node.start_node(&kind.flags());
    node
}

fn assert_quarantined_and_idle(hub: &Machine, reason: &str) {
    let node = hub.await_node("worker", "quarantined");
    assert_has(text(&node["reason"]), reason);
    assert_eq!((&node["posture"], &node["capabilities"]), (&Value::Null, &json!([])));
    hub.run(&["--no-repo"], "true").exits(125).says(reason);
    for isolation in ["sandbox", "any", "host"] {
        let id = hub.detach(&["--no-repo", "--queue", "--isolation", isolation], "true");
        assert_has(&hub.ok(&["why", &id]), "is quarantined");
        assert_eq!(hub.json(&["show", &id])["state"], "queued");
    }
}

#[test]
fn landlock_blocked_in_containers_quarantines_the_docker_node() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    engine::misconfigured(&lab.path("engine"), |host| {
        let names = ["landlock_create_ruleset", "landlock_add_rule", "landlock_restrict_self"];
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": names, "action": "SCMP_ACT_ERRNO"}]});
        host["SecurityOpt"].as_array_mut().unwrap().push(format!("seccomp={profile}").into());
    });
    let hub = lab.hub();
    behind_relay(&lab, &hub, kind);
    assert_quarantined_and_idle(&hub, "Landlock is blocked by a seccomp filter");
}

#[test]
fn landlock_blocked_for_the_daemon_quarantines_the_docker_node() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    let hub = lab.hub();
    let mut node = lab.joined(&hub, "worker");
    node.blocked = Some(Blocked::Landlock);
    node.start_node(&[&kind.flags()[..], &["--allow-host", "@admins"]].concat());
    assert_quarantined_and_idle(&hub, "Landlock is blocked by a seccomp filter");
}

#[test]
fn an_engine_that_drops_a_protection_is_found_out() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    engine::misconfigured(&lab.path("engine"), |host| {
        (host["Memory"], host["MemorySwap"]) = (0.into(), 0.into())
    });
    let hub = lab.hub();
    behind_relay(&lab, &hub, kind);
    let capabilities = hub.await_node("worker", "ready")["capabilities"].to_string();
    assert!(capabilities.contains("cpu_limit") && !capabilities.contains("memory_limit"), "{capabilities}");
    hub.run(&["--no-repo", "--memory", "64MiB"], "true").exits(125).says("cannot enforce --memory");
}

#[test]
fn podman_and_docker_desktop_are_refused_by_name() {
    let podman = json!({"ApiVersion": "1.41", "Components": [{"Name": "Podman Engine", "Version": "4.3.1"}]});
    let desktop = json!({"ApiVersion": "1.41", "Components": [{"Name": "Engine", "Version": "27.0.3"}]});
    for (name, version, system) in
        [("Podman", podman, "debian"), ("Docker Desktop", desktop, "Docker Desktop")]
    {
        let lab = Lab::new();
        engine::look_alike(&lab.path("engine"), version, json!({"OperatingSystem": system}));
        let hub = lab.hub();
        behind_relay(&lab, &hub, Kind::Docker("unused"));
        assert_quarantined_and_idle(&hub, &format!("is {name}, which Muster does not support"));
    }
}

#[test]
fn without_user_namespaces_a_node_is_a_plain_host_and_gets_no_default_job() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.hub();
    for (name, uid) in [("plain", None), ("plain-user", components::ordinary_user())] {
        let mut node = lab.machine_of(name, uid);
        node.blocked = Some(Blocked::UserNamespaces);
        node.ok(&["node", "join", &hub.token(&["--role", "node"]), "--name", name]);
        node.start_node(&kind.flags());
        let shown = hub.await_node(name, "ready");
        assert_eq!((&shown["posture"], &shown["capabilities"]), (&json!("linux_host"), &json!(["host"])));
        assert_eq!(
            (&shown["allow_host"], &shown["evidence"]["probes"]["read"]),
            (&json!(["@admins"]), &json!("allowed"))
        );
    }
    let refusal = hub.muster(&["run", "--no-repo", "--", "echo", "a b"]).exits(125);
    refusal
        .says("has no sandbox: user namespaces are denied")
        .says("muster run --isolation host -- echo 'a b'");
    let waiting = hub.detach(&["--no-repo", "--queue"], "true");
    for isolation in ["host", "any"] {
        assert_eq!(hub.job(&["--no-repo", "--isolation", isolation], "true")["posture"], "linux_host");
    }
    assert_eq!(hub.json(&["show", &waiting])["state"], "queued");
    lab.node(&hub, "safe", kind, &[]);
    assert_eq!(hub.await_job(&waiting, "succeeded")["node"], "safe");
}

on_both_executors!(at_landlock_abi_2_a_node_claims_less_and_still_confines);

fn at_landlock_abi_2_a_node_claims_less_and_still_confines(kind: Kind) {
    let lab = Lab::new();
    let hub = lab.hub();
    let node = lab.joined(&hub, "worker");
    node.with_env("MUSTER_MAX_LANDLOCK_ABI", "2").start_node(&kind.flags());
    let shown = hub.await_node("worker", "ready");
    let (capabilities, evidence) = (shown["capabilities"].to_string(), &shown["evidence"]);
    assert!(capabilities.contains("sandbox") && !capabilities.contains("landlock_"), "{capabilities}");
    assert_eq!(evidence["landlock_abi"], 2);
    let outcomes =
        ["read", "write", "connect", "truncate", "unix_socket"].map(|probe| text(&evidence["probes"][probe]));
    assert_eq!(outcomes, ["denied", "denied", "denied", "allowed", "allowed"]);
    let key = node.state.join("node/identity.json");
    hub.job(
        &["--no-repo"],
        &format!("mkdir a b; touch a/f; ln a/f b/f; test ! -e {}; ! touch /job/planted", key.display()),
    );

    node.kill(Daemon::Node);
    hub.await_node("worker", "offline");
    node.with_env("MUSTER_MAX_LANDLOCK_ABI", "1").start_node(&kind.flags());
    let shown = hub.await_node("worker", if kind == Kind::Host { "ready" } else { "quarantined" });
    assert_has(text(&shown["reason"]), "Landlock's ABI is 1");
    assert!(!shown["capabilities"].to_string().contains("sandbox"));
}

/// Connects as the node, answers the challenge, and returns the hub's verdict and the node's state.
fn attest_as(
    hub: &Machine,
    node: &Machine,
    answer: impl FnOnce(String) -> proto::Attestation,
) -> (String, Value) {
    grpc::block_on(async {
        let (send, queue) = tokio::sync::mpsc::channel(4);
        let offered = Some(proto::Resources { slots: 1, ..Default::default() });
        send.send(Message::Hello(proto::Hello {
            protocol: muster_common::LINK_PROTOCOL,
            offered,
            ..Default::default()
        }))
        .await
        .unwrap();
        let messages =
            ReceiverStream::new(queue).map(|message| proto::NodeMessage { message: Some(message) });
        let mut client = NodeLinkClient::new(grpc::channel(&grpc::identity(node)));
        let (mut incoming, mut answer) = (client.link(messages).await.unwrap().into_inner(), Some(answer));
        loop {
            match incoming.message().await.unwrap().unwrap().message.unwrap() {
                hub_message::Message::Challenge(challenge) => {
                    send.send(Message::Attestation(answer.take().unwrap()(challenge.nonce))).await.unwrap();
                }
                hub_message::Message::Verdict(verdict) => {
                    return (
                        verdict.reason().to_owned(),
                        hub.json(&["node", "show", "worker"])["state"].clone(),
                    );
                }
                _ => {}
            }
        }
    })
}

#[test]
fn a_replayed_altered_or_impossible_attestation_is_refused() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, _) = lab.fleet(kind, &[]);
    let real: Evidence =
        serde_json::from_value(hub.json(&["node", "show", "worker"])["evidence"].clone()).unwrap();
    node.kill(Daemon::Node);
    let key = PrivateKey::from_pem(&grpc::identity(&node).key_pem).unwrap();
    let fresh = |nonce| Evidence { nonce, ..real.clone() };
    let assert_refused = |why: &str, (reason, state): (String, Value)| {
        assert_has(&reason, why);
        assert_eq!(state, "quarantined");
    };

    let mut accepted = None;
    let verdict = attest_as(&hub, &node, |nonce| accepted.insert(fresh(nonce).sign(&key).unwrap()).clone());
    assert_eq!(verdict, (String::new(), json!("ready")));
    assert_refused("replay", attest_as(&hub, &node, |_| accepted.unwrap()));

    let altered = attest_as(&hub, &node, |nonce| {
        let signed = fresh(nonce).sign(&key).unwrap();
        proto::Attestation {
            evidence_json: signed.evidence_json.replace(r#""allow_host":[]"#, r#""allow_host":["x"]"#),
            ..signed
        }
    });
    assert_refused("signature does not match", altered);
    assert_refused(
        "signature does not match",
        attest_as(&hub, &node, |nonce| fresh(nonce).sign(&PrivateKey::generate().unwrap()).unwrap()),
    );

    let on_macos =
        |nonce, posture| Evidence { os: "macos".to_owned(), posture, ..fresh(nonce) }.sign(&key).unwrap();
    assert_refused(
        "macOS runs no job in a container",
        attest_as(&hub, &node, |nonce| on_macos(nonce, Posture::LinuxDockerLandlock)),
    );
    assert_eq!(attest_as(&hub, &node, |nonce| on_macos(nonce, Posture::MacosHost)).1, "ready");
    hub.run(&["--no-repo"], "true").exits(125).says("worker has no sandbox");
}
