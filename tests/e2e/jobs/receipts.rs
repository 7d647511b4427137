//! Receipts, checked by `muster verify` and by a DSSE library that owes nothing to Muster.

use crate::lab::components::{self, output_of};
use crate::lab::{Kind, Lab, Machine, Repo, assert_has, text, until};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use muster_common::base::home::Daemon;
use muster_common::base::keys::sha256_hex;
use serde_json::{Value, json};

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    only_an_unchanged_receipt_with_both_signatures_is_accepted,
    a_receipt_outlives_its_hub_and_its_nodes_certificate,
    #[ignore = "slow; tests/run --full runs it"]
    the_gate_holds_a_receipt_to_an_isolation_a_commit_and_success,
);

/// Prints whether both the hub and a node that it certified have signed.
const INDEPENDENT_CHECK: &str = "
import json, sys
from cryptography.x509 import load_pem_x509_certificate as load
from securesystemslib.dsse import Envelope
from securesystemslib.exceptions import VerificationError
from securesystemslib.signer import SSlibKey
hub, receipt = load(open(sys.argv[1], 'rb').read()), json.load(open(sys.argv[2]))
by_node, by_hub = receipt['signatures']
node = load(by_node['cert'].encode())
node.verify_directly_issued_by(hub)
keys = [SSlibKey.from_crypto(c.public_key(), keyid=s['keyid']) for c, s in [(node, by_node), (hub, by_hub)]]
try:
    print('accepted', len(Envelope.from_dict(receipt).verify(keys, 2)))
except VerificationError:
    print('rejected')
";

fn receipt(hub: &Machine, job: &Value) -> Value {
    hub.muster(&["receipt", text(&job["id"])]).exits(0).json()
}

fn statement(receipt: &Value) -> Value {
    serde_json::from_slice(&STANDARD.decode(text(&receipt["payload"])).unwrap()).unwrap()
}

/// Returns the file's path.
fn save(lab: &Lab, name: &str, content: impl ToString) -> String {
    std::fs::write(lab.path(name), content.to_string()).unwrap();
    lab.path(name).display().to_string()
}

fn only_an_unchanged_receipt_with_both_signatures_is_accepted(kind: Kind) {
    let (python, lab) = (need!(components::python_with_dsse()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    let job = repo.job(&["--setup", "echo first", "--allow", "example.com"], "echo second; echo new > c.txt");
    let (genuine, ca) = (receipt(&hub, &job), save(&lab, "ca.pem", hub.ok(&["hub", "ca"])));
    let independent = |file: &str| output_of(&python, &["-c", INDEPENDENT_CHECK, &ca, file]).unwrap();
    let file = save(&lab, "genuine.json", &genuine);
    assert_eq!(independent(&file), "accepted 2");
    assert_has(&hub.ok(&["verify", &file]), text(&job["result_commit"]));

    let mut said = statement(&genuine);
    assert_eq!(said["_type"], "https://in-toto.io/Statement/v1");
    assert_eq!(
        said["subject"][0],
        json!({"name": job["branch"], "digest": {"gitCommit": job["result_commit"]}})
    );
    let facts = &said["predicate"];
    assert_eq!(hub.json(&["verify", &file]), json!({"verified": true, "reasons": [], "receipt": facts}));
    for field in ["spec_sha256", "base_commit", "result_commit", "posture", "node", "submitter", "exit_code"]
    {
        assert_eq!(facts[field], job[field], "{field}");
    }
    let place = if kind == Kind::Host { "host_sandbox" } else { "container" };
    assert_eq!(
        facts["steps"][0],
        json!({"kind": "setup", "command": ["sh", "-c", "echo first"], "ran_in": place,
            "step": 0, "agent": null, "checked_commit": null, "exit_code": 0})
    );
    assert_eq!(facts["steps"][1]["ran_in"], place);
    assert_eq!(
        (&facts["evidence"]["probes"]["read"], &facts["enforcement"]["read"]),
        (&json!("denied"), &json!("denied"))
    );
    assert_eq!(facts["egress"]["rules"], json!(["example.com"]));
    assert_eq!(facts["log"]["stdout_sha256"], sha256_hex(b"first\nsecond\n"));
    assert!(facts["policy_digest"].is_string());
    match kind {
        Kind::Docker(image) => {
            assert_eq!(
                facts["image_digest"],
                output_of("docker", &["image", "inspect", "-f", "{{.Id}}", image]).unwrap()
            );
        }
        Kind::Host => assert_eq!(facts["image_digest"], Value::Null),
    }

    let with = |field: &str, value: Value| {
        let mut changed = genuine.clone();
        changed[field] = value;
        save(&lab, "changed.json", changed)
    };
    let rejects = |file: &str, why: &str| {
        let answer = hub.muster(&["verify", "--json", file]).exits(1).says(why).json();
        assert_eq!((&answer["verified"], &answer["receipt"]), (&json!(false), &Value::Null));
    };
    said["predicate"]["submitter"] = "somebody-else".into();
    let altered = with("payload", STANDARD.encode(said.to_string()).into());
    assert_eq!(independent(&altered), "rejected");
    rejects(&altered, "it was altered");
    let (by_node, by_hub) = (&genuine["signatures"][0], &genuine["signatures"][1]);
    rejects(&with("signatures", json!([by_node])), "lacks this hub's signature");
    rejects(&with("signatures", json!([by_node, by_node])), "lacks this hub's signature");
    rejects(&with("signatures", json!([by_hub])), "lacks a valid signature from node worker");
    let as_a_node = json!({"sig": by_hub["sig"], "cert": hub.ok(&["hub", "ca"])});
    rejects(&with("signatures", json!([as_a_node, by_hub])), "lacks a valid signature from node worker");
    rejects(&with("payloadType", "text/plain".into()), "not an in-toto statement");
    rejects(&with("payload", "*".into()), "not base64");
    rejects(&save(&lab, "empty.json", ""), "not a DSSE envelope");

    // To another hub this receipt is a stranger's, though it carries all that a forger would add.
    let other = lab.machine("other-hub");
    other.start_hub();
    other.muster(&["verify", &file]).exits(1).says("another hub");
    let with_its_ca = json!({"sig": by_hub["sig"], "cert": std::fs::read_to_string(&ca).unwrap()});
    other
        .muster(&["verify", &with("signatures", json!([by_node, with_its_ca]))])
        .exits(1)
        .says("another hub");
    other.ok(&["verify", &file, "--ca", &ca]);
    hub.muster(&["verify", &file, "--ca", &save(&lab, "other.pem", other.ok(&["hub", "ca"]))]).exits(1);
    hub.muster(&["verify", &file, "--ca", &file]).exits(2).says("no PEM certificate");
}

fn a_receipt_outlives_its_hub_and_its_nodes_certificate(kind: Kind) {
    let lab = Lab::new();
    let hub = lab.machine("hub");
    hub.configure("node_certificate_lifetime = '5s'");
    hub.start_hub();
    let worker = lab.node(&hub, "worker", kind, &[]);
    let genuine = receipt(&hub, &hub.job(&["--no-repo"], "true"));
    let ca = save(&lab, "ca.pem", hub.ok(&["hub", "ca"]));
    worker.kill(Daemon::Node);
    let (_, pem) =
        x509_parser::pem::parse_x509_pem(text(&genuine["signatures"][0]["cert"]).as_bytes()).unwrap();
    until("the certificate in the receipt has expired", || !pem.parse_x509().unwrap().validity().is_valid());
    hub.kill(Daemon::Hub);

    let (stranger, input) = (lab.machine("stranger"), genuine.to_string());
    stranger.muster_with_input(&["verify", "-"], &input).exits(125).says("--ca");
    assert_has(
        &stranger.muster_with_input(&["verify", "-", "--ca", &ca], &input).exits(0).stdout,
        "verified",
    );
    hub.muster_with_input(&["verify", "-"], &format!("\u{feff}{input}")).exits(0);
}

fn the_gate_holds_a_receipt_to_an_isolation_a_commit_and_success(kind: Kind) {
    let lab = Lab::new();
    let (hub, _, repo) = lab.fleet(kind, &["--allow-host", "@admins"]);
    let saved = |name: &str, job: &Value| save(&lab, name, receipt(&hub, job));
    let verify =
        |machine: &Machine, file: &str, flags: &[&str]| machine.muster(&[&["verify", file], flags].concat());
    let job = repo.job(&[], "echo new > c.txt");
    let (good, commit) = (saved("good.json", &job), text(&job["result_commit"]));
    verify(&hub, &good, &["--require-isolation", "sandbox", "--require-success", "--commit", commit])
        .exits(0);
    verify(&hub, &good, &["--require-isolation", "container"]).exits(i32::from(kind == Kind::Host));
    verify(&hub, &good, &["--require-isolation", "any"]).exits(2);

    verify(&repo, &good, &["--commit", "HEAD"]).exits(1).says(&format!("ended at commit {commit}"));
    verify(&hub, &good, &["--commit", &commit[..39]]).exits(125).says("not a full commit id");
    verify(&repo, &good, &["--commit", &commit[..12]]).exits(125).says("has no branch, tag or commit");
    let branch = repo.pull(&job);
    [&branch, &commit[..12]]
        .iter()
        .for_each(|revision| drop(verify(&repo, &good, &["--commit", revision]).exits(0)));
    let on_top = Repo::made_by(&hub, "later", &format!("git clone -q -b {branch} repo later"));
    on_top.commit("echo more > d.txt");
    verify(&on_top, &good, &["--commit", "HEAD"]).exits(1);

    let unchanged = saved("failed.json", &repo.run(&["--json"], "exit 3").exits(3).json());
    verify(&repo, &unchanged, &["--commit", "HEAD"]).exits(0);
    verify(&repo, &unchanged, &["--require-success"]).exits(1).says("exited with 3");
    let unconfined = saved("unconfined.json", &hub.job(&["--no-repo", "--isolation", "host"], "true"));
    assert_has(&verify(&hub, &unconfined, &["--require-success"]).exits(0).stdout, "the job was unconfined");
    verify(&hub, &unconfined, &["--require-isolation", "sandbox"]).exits(1).says("ran unconfined");
    verify(&hub, &unconfined, &["--commit", commit]).exits(1).says("had no repository");

    hub.muster_with_input(&["secret", "set", "KEY"], "s3cr3t-Value-0123456789").exits(0);
    let held = repo.run(&["--json", "--secret", "KEY"], "echo $KEY > c.txt").json();
    assert_has(&hub.ok(&["show", text(&held["id"])]), text(&held["held"]));
    verify(&hub, &saved("held.json", &held), &["--commit", text(&held["result_commit"])])
        .exits(1)
        .says("held back");

    let id = hub.detach(&["--no-repo"], "trap 'exit 0' TERM; echo ready; sleep 300 & wait");
    hub.await_log(&id, "ready");
    hub.muster(&["receipt", &id]).exits(125).says("it is still running");
    hub.ok(&["cancel", &id]);
    let cancelled = saved("cancelled.json", &hub.await_job(&id, "cancelled"));
    verify(&hub, &cancelled, &["--require-success"]).exits(1).says("cancelled");
}
