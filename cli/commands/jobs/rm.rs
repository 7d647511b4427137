//! `muster rm`

use crate::Context;
use crate::client::Client;
use crate::ui::output;
use anyhow::Result;
use muster_proto::v1::{JobRequest, Removal};

/// Erase jobs that have ended: their prompts, logs, results, snapshots and conversations
///
/// This cannot be undone. The audit log says who did it, and usage still counts what the jobs spent.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster rm 7f3k
  muster rm 7f3k 9xq2")]
pub(crate) struct Args {
    /// The jobs' ids, or any unique start of each
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = Client::connect(&context.home)?;
        let mut jobs = Vec::new();
        for id in &self.ids {
            let job = client.job(id).await?;
            jobs.push((job.submitted_at, job.id));
        }
        // A follow-up must go before the job that it follows.
        jobs.sort_by(|one, other| other.cmp(one));
        jobs.dedup();
        let mut all = Removal::default();
        for (_, id) in jobs {
            let removal = client.jobs().remove(JobRequest { id: id.to_string() }).await?.into_inner();
            if !context.json {
                output::say(&format!("removed job {id}"));
            }
            // An earlier note may be about what this job had too.
            all.notes.retain(|note| !note.contains(id.as_str()));
            all.jobs.extend(removal.jobs);
            all.notes.extend(removal.notes);
        }
        crate::views::removal::report(&context, &all)
    }
}
