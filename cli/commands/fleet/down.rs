//! `muster down`

use crate::Context;
use crate::local::{daemons, erase};
use crate::ui::{output, terminal};
use anyhow::{Result, ensure};
use muster_common::base::home::Daemon;
use muster_common::base::text::count;
use muster_common::require;
use serde_json::json;

/// Stop the hub and the node that run from this MUSTER_HOME, or erase them
///
/// Nothing is deleted without --erase. Running jobs carry on, and their results arrive once a command has started the
/// hub again.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster down
  muster down --erase")]
pub(crate) struct Args {
    /// Also stop the jobs, and delete all that `muster up` has made: jobs, results, secrets, keys, caches, containers
    /// and built images. muster.toml, workbenches and the branches that you have pulled stay
    #[arg(long)]
    pub erase: bool,
    /// Erase without asking
    #[arg(short, long, requires = "erase")]
    yes: bool,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let home = &context.home;
        if self.erase && erase::check(home)? && !self.yes {
            let loss = format!(
                "this erases the hub and the node in {}, with every job, every result that you have not pulled, and every secret",
                home.path().display()
            );
            require!(terminal::is_attended(), "{loss}; add --yes if you mean that");
            output::say(&loss);
            ensure!(terminal::confirm("Erase them for good?").await?, "nothing is stopped or erased");
        }
        let _turn = daemons::take_turn(home)?;
        // Again, since the question may have been open for long.
        let had_any = self.erase && erase::check(home)?;
        let mut stopped = Vec::new();
        for daemon in [Daemon::Node, Daemon::Hub] {
            stopped.extend(daemons::stop(home, daemon).await?.then(|| daemon.to_string()));
        }
        let _ = std::fs::write(home.stop_mark(), "");
        if self.erase {
            if had_any {
                erase::run(&context).await?;
            }
            let (kept, place) = (erase::clear_marks(home)?, home.path().display());
            if context.json {
                output::json(
                    &json!({"stopped": stopped, "unfinished_jobs": 0, "erased": had_any, "kept": kept}),
                )?;
            } else {
                let done = if had_any { "erased the hub and the node" } else { "there was no hub or node" };
                output::say(&format!("{done} in {place}"));
                kept.iter().for_each(|path| output::say(&format!("kept {}", path.display())));
            }
            return Ok(0);
        }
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
