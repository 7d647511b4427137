//! Events about jobs, nodes and containers.

use crate::lab::grpc::{self, code};
use crate::lab::{Kind, Lab, Machine, assert_has, eventually, text, until};
use muster_common::base::home::Daemon;
use muster_proto::v1::events_client::EventsClient;
use muster_proto::v1::{ContainerPort, ContainerStatus};
use serde_json::{Value, json};

fn events(reader: &Machine, flags: &[&str]) -> Vec<Value> {
    reader.json(&[&["events"], flags].concat()).as_array().unwrap().clone()
}

/// The states in the events of a topic whose data has this value for this field.
fn states(reader: &Machine, topic: &str, field: &str, value: &str) -> Vec<String> {
    let about = events(reader, &["--topic", topic]).into_iter().filter(|event| event["data"][field] == value);
    about.map(|event| text(&event["data"]["state"]).to_owned()).collect()
}

fn ids(events: &[Value]) -> Vec<u64> {
    events.iter().map(|event| event["id"].as_u64().unwrap()).collect()
}

#[test]
fn a_follower_gets_every_event_once_and_in_order_across_a_crash_of_the_hub() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.hub();
    let reader = lab.reader(&hub, "reader", "viewer");
    let follower = reader.begin(&["events", "--follow", "--json"]);
    lab.node(&hub, "worker", kind, &[]);
    let failed = hub.detach(&["--no-repo"], "exit 3");
    follower.await_output("\"failed\"");
    assert_eq!(states(&reader, "jobs.status", "id", &failed), ["queued", "running", "failed"]);
    let ending = events(&reader, &["--last", "1"]).remove(0);
    assert_eq!(ending["topic"], "jobs.status");
    let job = hub.json(&["show", &failed]);
    for (field, value) in ending["data"].as_object().unwrap() {
        assert_eq!(job.get(field), Some(value), "{field}");
    }

    hub.kill(Daemon::Hub);
    hub.start_hub();
    hub.await_node("worker", "ready");
    hub.ok(&["node", "drain", "worker"]);
    follower.await_output("\"draining\"");
    let node = states(&reader, "nodes.status", "name", "worker");
    assert_eq!(node, ["offline", "ready", "offline", "ready", "draining"]);

    let all = events(&reader, &[]);
    assert_eq!(ids(&all), (1..=8).collect::<Vec<_>>());
    assert_eq!(events(&reader, &["--after", "3"]), all[3..]);
    assert_has(&reader.ok(&["events"]), &format!("job {failed} of {} failed on worker", hub.user_name()));
    hub.ok(&["user", "revoke", "reader"]);
    let followed = follower.finish().exits(125).says("revoked");
    assert_eq!(followed.stdout.lines().map(|line| line.parse().unwrap()).collect::<Vec<Value>>(), all);
}

#[test]
fn a_cursor_that_the_hub_cannot_go_on_from_is_refused_and_no_id_is_given_twice() {
    let lab = Lab::new();
    let hub = lab.machine("hub");
    hub.configure("keep_events = '1ms'");
    hub.start_hub();
    assert_eq!(hub.json(&["events"]), json!([]));
    for _ in 0..3 {
        hub.detach(&["--no-repo", "--queue"], "true");
    }
    until("old events are freed", || ids(&events(&hub, &[])) == [3]);
    hub.muster(&["events", "--after", "0"]).exits(125).says("events from 1 to 2 have been freed");
    hub.muster(&["events", "--after", "4", "--follow"]).exits(125).says("the newest event is 3");
    hub.muster(&["events", "--topic", "jobs"]).exits(2).says("jobs.status, nodes.status");
    hub.detach(&["--no-repo", "--queue"], "true");
    assert_eq!(ids(&events(&hub, &["--after", "3"])), [4]);
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_node_reports_its_containers_and_catches_up_after_a_restart() {
    let (kind, lab) = (need!(Kind::docker()), Lab::new());
    let (hub, node, _) = lab.fleet(kind, &[]);
    let id = hub.detach(&["--no-repo"], "echo ready; sleep 600");
    hub.await_log(&id, "ready");
    let listed = || hub.json(&["node", "show", "worker"])["containers"].as_array().unwrap().clone();
    // The hub is told of spares too, and one may start at any moment.
    let is_real = |container: &Value| {
        node.all_containers().iter().any(|(id, _)| text(&container["id"]).starts_with(id))
    };
    let running = eventually("the hub knows as many running containers as there are", || {
        let listed = listed();
        let is_settled = listed.iter().all(|it| it["state"] == "running" && is_real(it));
        (is_settled && listed.len() == node.all_containers().len()).then_some(listed)
    });
    let first = &running[0];
    assert_eq!(
        (&first["version"], &first["kind"], &first["node"]),
        (&json!(1), &json!("job"), &json!("worker"))
    );
    assert!(first["ports"] == json!([]) && !text(&first["image"]).is_empty(), "{first}");
    text(&first["started_at"]).parse::<jiff::Timestamp>().unwrap();
    assert_has(&hub.ok(&["node", "show", "worker"]), &format!("{}, running", text(&first["name"])));

    until("a container is known as the job's", || listed().iter().any(|it| it["job"] == id.as_str()));

    node.kill(Daemon::Node);
    hub.ok(&["cancel", &id]);
    node.start_node(&kind.flags());
    hub.await_job(&id, "cancelled");
    until("a container that ran is reported as removed", || {
        running.iter().any(|it| {
            let states = states(&hub, "containers.status", "id", text(&it["id"]));
            states.contains(&"running".to_owned()) && states.last().unwrap() == "removed"
        })
    });
    until("the hub lists only containers that exist", || listed().iter().all(is_real));
}

#[test]
fn a_workbench_is_reported_in_the_name_of_whoever_reports_it() {
    let lab = Lab::new();
    let hub = lab.hub();
    let dev = grpc::login(&lab.person(&hub, "dev", "submitter"));
    let port = ContainerPort {
        host_ip: "127.0.0.1".into(),
        host_port: 4000,
        container_port: 3001,
        protocol: "tcp".into(),
    };
    let running = ContainerStatus {
        version: 1,
        id: "abc".into(),
        name: "bench\x1b[2J\n".into(),
        image: "bench:1".into(),
        state: "running".into(),
        ports: vec![port],
        started_at: Some(1_000),
        node: Some("somebody-else".into()),
        ..Default::default()
    };
    let reports = [
        running.clone(),
        running.clone(),
        ContainerStatus { version: 2, ..running.clone() },
        ContainerStatus { state: "asleep".into(), ..running.clone() },
        ContainerStatus { state: "removed".into(), id: String::new(), ..running },
    ];
    let answers = reports.map(|report| {
        grpc::block_on(async { code(EventsClient::new(grpc::channel(&dev)).report_workbench(report).await) })
    });
    use tonic::Code::{InvalidArgument, Ok};
    assert_eq!(answers, [Ok, Ok, InvalidArgument, InvalidArgument, Ok]);
    assert_eq!(states(&hub, "containers.status", "id", "abc"), ["running", "removed"]);
    assert_eq!(
        events(&hub, &[])[0]["data"],
        json!({
            "version": 1, "id": "abc", "name": "bench\x1b[2J\n", "image": "bench:1", "state": "running",
            "ports": [{"host_ip": "127.0.0.1", "host_port": 4000, "container_port": 3001, "protocol": "tcp"}],
            "started_at": "1970-01-01T00:00:01Z", "kind": "workbench", "node": null, "person": "dev", "job": null,
        })
    );
    assert_has(&hub.ok(&["events"]), r"container bench\u{1b}[2J\n of dev is running");
}

#[test]
fn daemons_log_json_with_the_job_and_its_request_and_rotate_their_logs() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let hub = lab.machine("hub");
    hub.configure("log_level = 'debug'\nlog_format = 'json'\nmax_daemon_log_size = '1MB'");
    std::fs::write(hub.home().log_file(Daemon::Hub), "old\n".repeat(300_000)).unwrap();
    hub.start_hub();
    let node = lab.joined(&hub, "worker").with_env("MUSTER_LOG_FORMAT", "json");
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    let id = hub.job(&["--no-repo"], "true")["id"].take();
    let requests = [(&hub, Daemon::Hub), (&node, Daemon::Node)].map(|(machine, daemon)| {
        let log = std::fs::read_to_string(machine.home().log_file(daemon)).unwrap();
        let mut spans = log.lines().map(|line| line.parse::<Value>().unwrap()["spans"][0].clone());
        spans.find(|span| span["job"] == id).unwrap_or_else(|| panic!("{log}"))["request"].take()
    });
    assert!(requests[0].is_string() && requests[0] == requests[1], "{requests:?}");
    assert!(hub.state.join("hub.log.1").metadata().unwrap().len() > 1_000_000);
}
