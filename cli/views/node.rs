//! One node in detail.

use crate::Context;
use crate::ui::output;
use anyhow::Result;
use bytesize::ByteSize;
use muster_common::base::wire;
use muster_common::fleet::node::{cpus, protection};
use muster_common::fleet::posture::Posture;
use muster_common::json;
use muster_proto::v1::{ContainerStatus, Node};
use serde_json::Value;

pub(crate) fn version(node: &Node) -> Option<String> {
    let drift = node.hub_version.as_ref().map(|hub| format!(" (hub: {hub})"));
    node.version.as_ref().map(|version| format!("{version}{}", drift.unwrap_or_default()))
}

pub(crate) fn posture(node: &Node) -> Option<String> {
    node.posture.as_ref().map(|word| word.parse().map_or_else(|_| word.clone(), Posture::explained))
}

pub(crate) fn labels(node: &Node) -> String {
    node.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

pub(crate) fn show(context: &Context, node: &Node, containers: &[ContainerStatus]) -> Result<()> {
    if context.json {
        return output::json(&json::NodeWithContainers::value(node, containers));
    }
    let containers = containers.iter().map(|it| ("container", Some(format!("{}, {}", it.name, it.state))));
    let (used, offered, evidence) =
        (node.used.unwrap_or_default(), node.offered.unwrap_or_default(), json::evidence(node));
    let fact = |name: &str| match &evidence[name] {
        Value::Null => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    };
    let probes = |outcome: &str| {
        let all = evidence["probes"].as_object()?.iter();
        Some(
            all.filter(|(_, found)| *found == outcome)
                .map(|(probe, _)| probe.as_str())
                .collect::<Vec<_>>()
                .join(", "),
        )
    };
    let allow_host =
        if node.allow_host.is_empty() { "nobody".to_owned() } else { node.allow_host.join(", ") };
    output::fields(
        [
            ("name", Some(node.name.clone())),
            ("state", Some(node.state.clone())),
            ("reason", node.reason.clone()),
            ("posture", node.posture.as_ref().map(|posture| format!("{posture}: {}", protection(node)))),
            ("capabilities", Some(node.capabilities.join(", "))),
            ("unconfined for", node.posture.as_ref().map(|_| allow_host)),
            ("agents", node.posture.as_ref().map(|_| output::list_or(&node.agents, "none"))),
            (
                "agents, unconfined",
                (node.host_agents != node.agents).then(|| output::list_or(&node.host_agents, "none")),
            ),
            ("labels", Some(labels(node))),
            ("slots", Some(format!("{} of {} in use", used.slots, offered.slots))),
            ("cpus", Some(format!("{} of {} reserved", cpus(used.millicpus), cpus(offered.millicpus)))),
            (
                "memory",
                Some(format!(
                    "{} of {} reserved",
                    ByteSize(used.memory_bytes),
                    ByteSize(offered.memory_bytes)
                )),
            ),
            ("version", version(node)),
            ("attested", node.attested_at.and_then(|at| wire::timestamp(at).ok()).map(output::moment)),
            ("canary denied", probes("denied")),
            ("canary allowed", probes("allowed")),
            ("limited by", fact("limited_by")),
            ("kernel", fact("kernel")),
            ("landlock abi", fact("landlock_abi")),
            ("engine", fact("engine")),
            ("image", fact("image")),
            ("image digest", fact("image_digest")),
            ("policy digest", fact("policy_digest")),
        ]
        .into_iter()
        .chain(containers),
    )
}
