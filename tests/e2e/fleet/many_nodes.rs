//! A small run of the scale benchmark's simulated fleet, and the calls that it ends its jobs with.

#[path = "../../bench/scale/simulation/mod.rs"]
mod simulation;

use crate::lab::{Kind, Lab, grpc};
use muster_common::base::home::Daemon;
use muster_common::job::log::{self, LogStream};
use muster_proto::v1::node_link_client::NodeLinkClient;
use muster_proto::v1::{self as proto};
use simulation::{Fleet, Latency};
use std::time::Duration;
use tonic::Code;

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn every_job_of_many_nodes_ends_once_with_its_log_and_a_receipt_that_verifies() {
    for has_long_jobs in [false, true] {
        let lab = Lab::new();
        let admin = grpc::login(&lab.hub());
        grpc::block_on(async {
            let mut fleet = Fleet::connect(&admin, 20, has_long_jobs).await.unwrap();
            let (ids, _) = fleet.submit(200).await.unwrap();
            fleet.open();
            fleet.await_ends(&ids).await.unwrap();
            assert_eq!(ids.len(), 200);
            fleet.check(&ids, ids.len()).await.unwrap();
        });
    }
}

#[test]
fn a_watcher_sees_the_end_and_a_follower_all_of_a_log_that_was_sent_ahead() {
    let lab = Lab::new();
    let admin = grpc::login(&lab.hub());
    grpc::block_on(async {
        let mut fleet = Fleet::connect(&admin, 1, false).await.unwrap();
        fleet.open();
        let Latency { to_assignment, to_watcher } = fleet.run_one().await.unwrap();
        assert!(
            to_assignment > Duration::ZERO && to_watcher > Duration::ZERO,
            "an effect came before its cause"
        );
        fleet.follow_long_log(12).await.unwrap();
    });
}

#[test]
fn a_report_is_refused_for_a_gap_in_its_log_and_not_for_unreadable_progress() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, _) = lab.fleet(kind, &[]);
    let id = hub.detach(&["--no-repo"], "echo ready; sleep 300");
    hub.await_log(&id, "ready");
    node.kill(Daemon::Node);
    grpc::block_on(async {
        let mut link = NodeLinkClient::new(grpc::channel(&grpc::identity(&node)));
        let attempt = Some(proto::Attempt { job: id.clone(), number: 1 });
        let ask = proto::AppendLogRequest { attempt: attempt.clone(), ..Default::default() };
        let length = link.append_log(ask).await.unwrap().into_inner().length;
        let contact = proto::Contact {
            verdict: "denied".into(),
            host: "example.com".into(),
            port: 443,
            count: 1,
            ..Default::default()
        };
        let last = log::encode(LogStream::Stdout, b"last\n");
        for (offset, frames, answer) in [
            (length + 1, last.clone(), Code::OutOfRange),
            (u64::MAX, last.clone(), Code::OutOfRange),
            (length, last[..6].to_vec(), Code::InvalidArgument),
            (length, last.clone(), Code::Ok),
            (length, last.clone(), Code::AlreadyExists),
        ] {
            let request = proto::FinishRequest {
                report: Some(proto::Report {
                    attempt: attempt.clone(),
                    ending: "exited".into(),
                    ..Default::default()
                }),
                log: Some(proto::AppendLogRequest { offset, frames: frames.into(), ..Default::default() }),
                progress: Some(proto::ReportProgressRequest::default()),
                egress: Some(proto::ReportEgressRequest {
                    contacts: vec![contact.clone()],
                    ..Default::default()
                }),
                ..Default::default()
            };
            assert_eq!(grpc::code(link.finish(tokio_stream::once(request)).await), answer);
        }
    });
    assert_eq!(hub.json(&["show", &id])["state"], "succeeded");
    assert_eq!(hub.ok(&["logs", &id]), "ready\nlast");
    crate::lab::assert_has(&hub.ok(&["egress", "list", &id]), "example.com");
}
