//! Placement, and the reasons for waiting, as a user meets them.

use crate::lab::{Kind, Lab, assert_has, grpc, text};
use muster_proto::v1::jobs_client::JobsClient;
use muster_proto::v1::{JobSpec, Step, SubmitRequest};
use serde_json::json;

#[test]
fn why_names_what_keeps_a_job_from_each_node() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.hub();
    hub.run(&["--no-repo"], "true").exits(125).says("no node is enrolled");
    lab.node(&hub, "busy", kind, &["--slots", "1", "--label", "gpu=yes"]);
    lab.node(&hub, "drained", kind, &["--label", "gpu=yes"]);
    lab.node(&hub, "plain", kind, &[]);
    lab.joined(&hub, "silent");
    assert_eq!(hub.json(&["node", "drain", "drained"])["state"], "draining");
    let blocker = hub.detach(&["--no-repo", "--node", "busy"], "sleep 300");
    let waiting = hub.detach(&["--no-repo", "--label", "gpu=yes"], "true");

    let verdicts = json!([
        {"node": "busy", "could_ever": true, "reasons": ["has no free slot (1 in all)"]},
        {"node": "drained", "could_ever": true, "reasons": ["is draining"]},
        {"node": "silent", "could_ever": true, "reasons": ["has not attested yet; start it with `muster node serve`"]},
        {"node": "plain", "could_ever": false, "reasons": ["lacks the label gpu=yes"]},
    ]);
    assert_eq!(hub.json(&["why", &waiting])["nodes"], verdicts);
    assert_has(&hub.ok(&["why", &blocker]), "running on busy");
    hub.muster(&["retry", &waiting]).exits(125).says("still queued");
    hub.ok(&["node", "revoke", "silent"]);
    hub.run(&["--no-repo", "--node", "absent"], "true").exits(125).says("no node is named absent");

    hub.run(&["--no-repo", "--isolation", "container"], "true").exits(125).says("runs no containers");

    hub.ok(&["node", "resume", "drained"]);
    assert_eq!(hub.await_job(&waiting, "succeeded")["node"], "drained");
}

#[test]
fn jobs_start_by_priority_and_then_in_turns() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, _) = lab.fleet(kind, &["--slots", "1"]);
    let dev = lab.person(&hub, "dev", "submitter");
    hub.ok(&["node", "drain", "worker"]);
    let submits =
        [(&hub, "-1"), (&hub, "0"), (&hub, "0"), (&hub, "0"), (&dev, "0"), (&dev, "5"), (&dev, "0")];
    let ids = submits.map(|(person, priority)| person.detach(&["--no-repo", "--priority", priority], "true"));
    assert_eq!(hub.json(&["cancel", &ids[3]])["state"], "cancelled");
    assert_eq!(hub.json(&["jobs", "--state", "queued"]).as_array().unwrap().len(), 6);
    hub.ok(&["node", "resume", "worker"]);
    let started = [5, 1, 4, 2, 6, 0].map(|number| {
        text(&hub.await_job(&ids[number], "succeeded")["started_at"]).parse::<jiff::Timestamp>().unwrap()
    });
    assert!(started.is_sorted(), "{started:?}");

    let again = hub.json(&["retry", &ids[3]]);
    assert_eq!((&again["state"], &again["retry_of"]), (&json!("succeeded"), &json!(ids[3])));
}

#[test]
fn a_repeated_submit_makes_one_job_and_long_lists_are_whole() {
    let lab = Lab::new();
    let hub = lab.hub();
    let spec = JobSpec {
        steps: vec![Step { command: vec!["echo".to_owned(), "x".repeat(10_000)], ..Step::default() }],
        ..Default::default()
    };
    grpc::block_on(async {
        let (client, mut submits) =
            (JobsClient::new(grpc::channel(&grpc::login(&hub))), tokio::task::JoinSet::new());
        for number in 0..900 {
            let (mut client, request_key) = (client.clone(), (number / 2).to_string());
            let request = SubmitRequest { spec: Some(spec.clone()), request_key, queue: true };
            submits.spawn(async move { client.submit(request).await.unwrap() });
        }
        submits.join_all().await;
    });
    assert_eq!(hub.json(&["jobs"]).as_array().unwrap().len(), 450);
    assert_eq!(hub.ok(&["jobs", "--limit", "3"]).lines().count(), 4);
    let ids = hub
        .json(&["jobs"])
        .as_array()
        .unwrap()
        .iter()
        .map(|job| text(&job["id"])[..1].to_owned())
        .collect::<Vec<_>>();
    let shared = ids.iter().find(|first| ids.iter().filter(|other| other == first).count() > 1).unwrap();
    hub.muster(&["show", shared]).exits(125).says("give more of the id");
}
