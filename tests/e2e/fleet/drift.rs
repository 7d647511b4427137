//! An attestation stays true, or its node stops taking work.

use crate::fakes::engine;
use crate::lab::{Kind, Lab, Machine, assert_has, components, eventually, grpc, text, until};
use muster_common::base::home::Daemon;
use serde_json::Value;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

/// A docker node behind a relay. While the switch is on, `fault` gets each request.
fn with_switch(
    lab: &Lab,
    kind: Kind,
    fault: fn(&mut crate::fakes::http::Request) -> bool,
) -> (Machine, Machine, Arc<AtomicBool>) {
    let switch = Arc::new(AtomicBool::new(false));
    let is_on = switch.clone();
    engine::relay(&lab.path("engine"), move |request| !is_on.load(SeqCst) || fault(request));
    let hub = lab.hub();
    let node = lab.joined(&hub, "worker").with_env("DOCKER_HOST", lab.path("engine").to_str().unwrap());
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    (hub, node, switch)
}

#[test]
fn stopping_the_engine_quarantines_its_node_and_starting_it_brings_the_node_back() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    // The timer is at its ten minutes, far beyond the tests' patience, so this is the watch on the engine at work.
    let (hub, node, is_stopped) = with_switch(&lab, kind, |_| false);
    let running = hub.detach(&["--no-repo"], "echo started; until test -e go; do sleep 0.05; done");
    hub.await_log(&running, "started");
    is_stopped.store(true, SeqCst);
    assert_has(text(&hub.await_node("worker", "quarantined")["reason"]), "no Docker Engine answers");
    let waiting = hub.detach(&["--no-repo", "--queue"], "true");
    std::fs::write(node.tree_of(&running).join("go"), "").unwrap();
    hub.await_job(&running, "succeeded");
    assert_eq!(hub.json(&["show", &waiting])["state"], "queued");
    is_stopped.store(false, SeqCst);
    hub.await_job(&waiting, "succeeded");
    node.await_clean();
}

#[test]
fn a_sandbox_that_enforces_less_than_was_attested_runs_no_job() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    let (hub, node, is_lax) = with_switch(&lab, kind, |request| {
        engine::change_container(request, |host| (host["Memory"], host["MemorySwap"]) = (0.into(), 0.into()));
        true
    });
    is_lax.store(true, SeqCst);
    let id = hub.detach(&["--no-repo"], "echo ran");
    assert_has(text(&hub.await_node("worker", "quarantined")["reason"]), "it has drifted");
    assert_has(text(&hub.await_job(&id, "queued")["reason"]), "exceed_memory");
    assert_eq!(hub.ok(&["logs", &id]), "");
    is_lax.store(false, SeqCst);
    assert_eq!(
        (&hub.await_job(&id, "succeeded")["attempt"], hub.ok(&["logs", &id])),
        (&Value::from(2), "ran".to_owned())
    );
    node.await_clean();
}

#[test]
fn a_new_image_under_the_same_name_is_attested() {
    let (image, lab) = (need!(components::image()), Lab::new());
    let tag = format!("muster-test:moving-{}", std::process::id());
    let point_at = |image: &str| {
        components::output_of("docker", &["tag", image, &tag]).unwrap();
        components::output_of("docker", &["inspect", "--format", "{{.Id}}", image]).unwrap()
    };
    let (first, hub) = (point_at(image), lab.hub());
    lab.node(&hub, "worker", Kind::Docker(tag.clone().leak()), &[]);
    let attested = || hub.json(&["node", "show", "worker"])["evidence"]["image_digest"].clone();
    assert_eq!(attested(), first);
    let second = point_at(&format!("{image}-empty"));
    until("the new image is attested", || attested() == second);
    components::output_of("docker", &["rmi", &tag]).unwrap();
}

#[test]
fn a_node_attests_again_on_a_timer_and_when_it_reconnects() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.hub();
    lab.joined(&hub, "often").with_env("MUSTER_ATTEST_EVERY", "200ms").start_node(&kind.flags());
    lab.node(&hub, "seldom", kind, &[]);
    let nonce = |name| hub.await_node(name, "ready")["evidence"]["nonce"].clone();
    let (often, seldom) = (nonce("often"), nonce("seldom"));
    until("the timer has run", || nonce("often") != often);
    assert_eq!(nonce("seldom"), seldom);
    hub.kill(Daemon::Hub);
    hub.start_hub();
    assert_ne!(nonce("seldom"), seldom);
}

#[test]
fn a_nodes_certificate_renews_itself_also_after_it_has_expired() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.machine("hub").with_env("MUSTER_NODE_CERTIFICATE_LIFETIME", "4s");
    hub.start_hub();
    let node = lab.node(&hub, "worker", kind, &[]);
    let await_expiry = |credentials| {
        let is_accepted = || {
            grpc::block_on(async {
                let mut link =
                    muster_proto::v1::node_link_client::NodeLinkClient::new(grpc::channel(&credentials));
                link.announce_secrets(muster_proto::v1::AnnounceSecretsRequest::default()).await.is_ok()
            })
        };
        until("the certificate has expired", || !is_accepted());
    };
    let id = hub.detach(&["--no-repo"], "until test -e go; do sleep 0.05; done; echo done");
    await_expiry(grpc::identity(&node));
    std::fs::write(node.tree_of(&id).join("go"), "").unwrap();
    hub.await_job(&id, "succeeded");

    node.kill(Daemon::Node);
    await_expiry(grpc::identity(&node));
    node.start_node(&kind.flags());
    assert_eq!(hub.job(&["--no-repo"], "true")["node"], "worker");

    hub.ok(&["node", "revoke", "worker"]);
    eventually("the node has stopped", || node.home().running(Daemon::Node).is_none().then_some(()));
    assert!(grpc::block_on(grpc::identity(&node).renew()).is_err());
}
