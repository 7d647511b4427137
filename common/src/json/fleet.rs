//! Nodes, containers and the fleet's status in JSON.

use super::events::ContainerState;
use super::{at, json_struct};
use crate::fleet::node::{NodeState, cpus};
use jiff::Timestamp;
use muster_proto::v1 as proto;
use serde_json::Value;
use std::collections::BTreeMap;

pub fn evidence(node: &proto::Node) -> Value {
    serde_json::from_str(node.evidence_json()).unwrap_or_default()
}

json_struct! {
    Size(size: proto::Resources) {
        slots: u32,
        cpus: f64 = cpus(size.millicpus),
        memory_bytes: u64,
    }
}

json_struct! {
    Node(node: &proto::Node) {
        name: String,
        #[schemars(with = "NodeState")]
        state: String,
        reason: Option<String>,
        posture: Option<String>,
        capabilities: Vec<String>,
        /// What its version of Muster can do.
        features: Vec<String>,
        agents: Vec<String>,
        host_agents: Vec<String>,
        labels: BTreeMap<String, String>,
        version: Option<String>,
        version_drift: bool = node.hub_version.is_some(),
        allow_host: Vec<String>,
        /// Set if it runs the jobs of that team alone.
        team: Option<String>,
        offered: Option<Size> = node.offered.map(Size::of),
        used: Option<Size> = node.used.map(Size::of),
        attested_at: Option<Timestamp> = node.attested_at.map(at),
        evidence: Value = evidence(node),
    }
}

json_struct! {
    NodeWithContainers(node: &proto::Node, containers: &[proto::ContainerStatus]) {
        #[serde(flatten)]
        node: Node = Node::of(node),
        containers: Vec<Container> = containers.iter().map(Container::of).collect(),
    }
}

json_struct! {
    DrainedNode(answer: &proto::MoveJobsResponse) {
        #[serde(flatten)]
        node: Node = Node::of(&answer.node.clone().unwrap_or_default()),
        /// The jobs that move.
        moving: Vec<String>,
        /// Why each other job stays.
        staying: BTreeMap<String, String>,
    }
}

json_struct! {
    Port(port: &proto::ContainerPort) {
        host_ip: String,
        host_port: u32,
        container_port: u32,
        protocol: String,
    }
}

json_struct! {
    Container(container: &proto::ContainerStatus) {
        version: u32,
        id: String,
        name: String,
        image: String,
        #[schemars(with = "ContainerState")]
        state: String,
        ports: Vec<Port> = container.ports.iter().map(Port::of).collect(),
        started_at: Option<Timestamp> = container.started_at.map(at),
        kind: String,
        node: Option<String>,
        person: Option<String>,
        job: Option<String>,
    }
}

json_struct! {
    Hub(status: &proto::GetStatusResponse) {
        advertised: Vec<String> = status.addresses.clone(),
        version: String,
    }
}

json_struct! {
    Caller(status: &proto::GetStatusResponse) {
        name: String = status.caller_name.clone(),
        role: String = status.caller_role.clone(),
    }
}

json_struct! {
    Status(status: &proto::GetStatusResponse) {
        hub: Hub = Hub::of(status),
        user: Caller = Caller::of(status),
        nodes: BTreeMap<String, u64> = status.nodes_by_state.clone(),
        version_drift: BTreeMap<String, u64>,
        jobs: BTreeMap<String, u64> = status.jobs_by_state.clone(),
    }
}
