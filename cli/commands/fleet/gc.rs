//! `muster gc`

use crate::Context;
use crate::client::connect_as;
use crate::ui::output;
use crate::ui::output::Spinner;
use anyhow::Result;
use bytesize::ByteSize;
use muster_common::config::settings::values;
use muster_common::fleet::role::Role;
use muster_common::job::EXIT_MUSTER_FAILED;
use muster_node::Identity;
use muster_proto::v1::{Pile, Sweep, SweepRequest};
use serde_json::{Value, json};
use std::time::Duration;

/// Free old logs, results and caches on the hub and its nodes (admins only, or on a node for that node)
///
/// The hub and the nodes do this by themselves, by the settings keep_logs, keep_results and keep_unused. A result that
/// has not been pulled or published is never freed, nor is work that a node could not deliver.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster gc --dry-run
  muster gc --older-than 7days")]
pub(crate) struct Args {
    /// Say what would be freed, and free nothing
    #[arg(long)]
    dry_run: bool,
    /// Free what is older than this [default: as the settings say]
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    older_than: Option<Duration>,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let older_than_ms = self.older_than.map(|age| age.as_millis() as u64);
        let client = match context.hub().await {
            Ok(client) if client.login.role == Role::Admin => client,
            person => match Identity::load(&context.home)? {
                Some(node) => connect_as(&node.credentials).await?,
                None => person?,
            },
        };
        let spinner = Spinner::new("looking for what is old");
        let request = SweepRequest { dry_run: self.dry_run, older_than_ms };
        let (mut answers, mut sweeps) =
            (client.upkeep().collect_garbage(request).await?.into_inner(), Vec::new());
        while let Some(sweep) = answers.message().await? {
            sweeps.push(sweep);
        }
        drop(spinner);
        sweeps.sort_by(|one, other| one.node.cmp(&other.node));
        if context.json {
            output::json(&sweeps.iter().map(|sweep| self.to_json(sweep)).collect())?;
        } else {
            let rows = sweeps.iter().flat_map(|sweep| self.rows(sweep)).collect();
            output::listing("WHERE WHAT COUNT SIZE OUTCOME", rows, "nothing is old enough to be freed")?;
        }
        for sweep in &sweeps {
            sweep
                .failure
                .iter()
                .for_each(|why| output::say(&format!("{} was not swept: {why}", place(sweep))));
        }
        // One node that sleeps is not a failure of the whole.
        let has_failed = sweeps.first().is_some_and(|first| first.failure.is_some());
        Ok(if has_failed { EXIT_MUSTER_FAILED } else { 0 })
    }

    fn rows(&self, sweep: &Sweep) -> Vec<Vec<String>> {
        let row = |Pile { kind, count, bytes }: &Pile, outcome: &str| {
            vec![
                place(sweep),
                kind.replace('_', " "),
                count.to_string(),
                ByteSize(*bytes).to_string(),
                outcome.into(),
            ]
        };
        let freed =
            sweep.freed.iter().map(|total| row(total, if self.dry_run { "would be freed" } else { "freed" }));
        freed.chain(sweep.kept.iter().map(|total| row(total, "kept"))).collect()
    }

    fn to_json(&self, Sweep { node, freed, kept, failure }: &Sweep) -> Value {
        let by_kind = |totals: &[Pile]| -> Value {
            totals
                .iter()
                .map(|total| (&total.kind, json!({"count": total.count, "bytes": total.bytes})))
                .collect()
        };
        json!({"node": node, "dry_run": self.dry_run, "freed": by_kind(freed), "kept": by_kind(kept), "failure": failure})
    }
}

fn place(sweep: &Sweep) -> String {
    sweep.node.as_ref().map_or_else(|| "the hub".to_owned(), |node| format!("node {node}"))
}
