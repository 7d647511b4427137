//! `muster agents`

use crate::Context;
use crate::ui::output;
use crate::views::agents::{self, Readiness};
use anyhow::Result;

/// Show which agents are installed, where, and what each still needs
///
/// It answers for your own jobs: a key that you may not use does not count. A job with --endpoint needs no key, and one
/// with --image may bring its agent along.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster agents
  muster agents --json | jq -r '.[] | select(.ready) | .name'")]
pub(crate) struct Args {}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let agents = agents::survey(&context.hub_or_first().await?).await?;
        if context.json {
            return output::json(&serde_json::to_value(&agents)?).map(|()| 0);
        }
        output::listing("AGENT NODES KEY NEEDS", agents.iter().map(Readiness::row).collect(), "")?;
        if let Some(agent) = agents.iter().find(|agent| agent.ready) {
            output::say(&format!("give one a task: {} 'Fix the flaky test'", agent.command()));
        }
        Ok(0)
    }
}
