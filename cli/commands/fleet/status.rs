//! `muster status`

use crate::Context;
use crate::ui::output;
use anyhow::Result;
use muster_common::base::text::count;
use muster_proto::v1::GetStatusResponse;
use std::collections::BTreeMap;

/// Show the fleet at a glance
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster status
  muster status --json | jq -r .hub.address")]
pub(crate) struct Args {}

fn tally(counts: &BTreeMap<String, u64>, if_none: &str) -> Option<String> {
    let parts: Vec<_> = counts.iter().map(|(state, count)| format!("{count} {state}")).collect();
    Some(if parts.is_empty() { if_none.to_owned() } else { parts.join(", ") })
}

fn version_drift(status: &GetStatusResponse) -> Option<String> {
    let on = |(version, nodes): (&String, &u64)| format!("{} on {version}", count(*nodes as usize, "node"));
    let parts: Vec<_> = status.version_drift.iter().map(on).collect();
    (!parts.is_empty()).then(|| format!("{}; `muster nodes` names them", parts.join(", ")))
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let status = client.status().await?;
        if context.json {
            output::json(&crate::views::status::to_json(&client, &status))?;
        } else {
            output::fields([
                (
                    "hub",
                    Some(format!("{} (version {})", client.login.hub.addresses.join(", "), status.version)),
                ),
                (
                    "console",
                    Some(&status.console_url)
                        .filter(|url| !url.is_empty())
                        .map(|url| format!("{url} (`muster console` signs you in)")),
                ),
                ("you", Some(format!("{} ({})", status.caller_name, status.caller_role))),
                (
                    "nodes",
                    tally(&status.nodes_by_state, "none; `muster token create --role node` invites one"),
                ),
                ("version drift", version_drift(&status)),
                ("jobs", tally(&status.jobs_by_state, "none; `muster run -- COMMAND` starts one")),
            ])?;
        }
        Ok(0)
    }
}
