//! `muster nodes`, and how a node is shown.

use crate::Context;
use crate::ui::output;
use crate::views::node::{labels, posture, version};
use anyhow::Result;
use muster_common::base::text::shorten;
use muster_common::fleet::node::has;
use muster_common::fleet::posture::Capability;
use muster_common::json;
use muster_proto::v1::Node;

/// List the nodes
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster nodes
  muster nodes --json | jq -r '.[] | select(.state != \"ready\") | .name'")]
pub(crate) struct Args {}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let nodes = context.hub().await?.all_nodes().await?;
        if context.json {
            output::json(&nodes.iter().map(json::Node::value).collect())?;
        } else {
            let hint = "no node is enrolled; `muster token create --role node` invites one";
            output::listing(
                "NAME STATE POSTURE JOBS AGENTS VERSION LABELS NOTE",
                nodes.iter().map(row).collect(),
                hint,
            )?;
        }
        Ok(0)
    }
}

fn row(node: &Node) -> Vec<String> {
    let note = if node.state != muster_common::fleet::node::NodeState::InUse.to_string()
        && node.posture.is_some()
        && !has(node, Capability::Sandbox)
    {
        "no sandbox, so its jobs run unconfined"
    } else {
        node.reason()
    };
    vec![
        node.name.clone(),
        node.state.clone(),
        output::or_dash(posture(node)),
        format!("{}/{}", node.used.unwrap_or_default().slots, node.offered.unwrap_or_default().slots),
        output::or_dash(Some(node.agents.join(",")).filter(|agents| !agents.is_empty())),
        output::or_dash(version(node)),
        output::or_dash(Some(labels(node)).filter(|labels| !labels.is_empty())),
        shorten(note, 100),
    ]
}
