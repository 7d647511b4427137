//! `muster down`

use crate::Context;
use crate::local::daemons;
use crate::ui::output;
use anyhow::Result;
use muster_common::base::home::Daemon;
use muster_common::base::text::count;
use serde_json::json;

/// Stop the hub and the node that run from this MUSTER_HOME
///
/// Nothing is deleted. Running jobs carry on, and their results arrive after the next `muster up`.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster down")]
pub(crate) struct Args {}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let home = &context.home;
        let _turn = daemons::take_turn(home)?;
        let mut stopped = Vec::new();
        for daemon in [Daemon::Node, Daemon::Hub] {
            stopped.extend(daemons::stop(home, daemon).await?.then(|| daemon.to_string()));
        }
        let _ = std::fs::write(home.stop_mark(), "");
        let unfinished = muster_node::undelivered_attempts(home);
        if context.json {
            output::json(&json!({"stopped": stopped, "unfinished_jobs": unfinished}))?;
        } else if stopped.is_empty() {
            output::say(&format!("nothing was running from {}", home.path().display()));
        } else {
            output::say(&format!("stopped the {}", stopped.join(" and the ")));
        }
        if unfinished > 0 {
            output::say(&format!(
                "{} may still be running here; `muster up` picks up where this left off",
                count(unfinished, "job")
            ));
        }
        Ok(0)
    }
}
