//! `muster hub backup` and `muster hub restore`

use crate::Context;
use crate::ui::output;
use crate::ui::output::Spinner;
use anyhow::Result;
use bytesize::ByteSize;
use muster_common::base::text::count;
use muster_hub::{Backup, Listening};
use std::path::PathBuf;

/// Copy the hub of this MUSTER_HOME, even while it runs, to a new folder that only you can read
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster hub backup /backups/muster-monday
  muster hub backup --without-key /backups/muster-monday")]
pub(crate) struct Make {
    folder: PathBuf,
    /// Leave out the master key, without which the backup cannot be restored, nor its secrets read
    #[arg(long)]
    without_key: bool,
}

/// Put the hub from a backup into this MUSTER_HOME, which must have none
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster hub restore /backups/muster-monday
  muster hub restore /backups/muster-monday --master-key master.key")]
pub(crate) struct Restore {
    folder: PathBuf,
    /// The hub's master.key, for a backup that was made without it
    #[arg(long, value_name = "FILE")]
    master_key: Option<PathBuf>,
}

impl Make {
    pub(crate) fn run(self, context: Context) -> Result<u8> {
        let spinner = Spinner::new("copying the hub");
        let backup = Backup::make(&context.home, &self.folder, !self.without_key)?;
        drop(spinner);
        output::say(if !backup.has_master_key {
            "restoring it takes the master key, by default MUSTER_HOME/hub/master.key; keep a copy of that somewhere else"
        } else {
            "it holds the master key, so whoever reads it has the hub's secrets and can pass for the hub"
        });
        let (jobs, size) = (count(backup.jobs as usize, "job"), ByteSize(backup.bytes));
        let text = format!("backed up {jobs} ({size}) to {}", self.folder.display());
        output::either(context.json, &serde_json::to_value(&backup)?, &text)
    }
}

impl Restore {
    pub(crate) fn run(self, context: Context) -> Result<u8> {
        let spinner = Spinner::new("copying the backup");
        let backup = Backup::restore(&context.home, &self.folder, self.master_key.as_deref())?;
        drop(spinner);
        if backup.unfinished_jobs > 0 {
            output::say(&format!(
                "the backup has {}: each is picked up if its node still has it, and is otherwise lost until `muster retry`",
                count(backup.unfinished_jobs as usize, "unfinished job")
            ));
        }
        if let Some(Listening { advertised, .. }) = Listening::of(&context.home) {
            output::say(&format!("nodes and people look for the hub at {}", advertised.join(", ")));
        }
        let jobs = count(backup.jobs as usize, "job");
        let text =
            format!("restored {jobs} as of {:.0}; start the hub with `muster hub serve`", backup.made_at);
        output::either(context.json, &serde_json::to_value(&backup)?, &text)
    }
}
