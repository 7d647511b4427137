//! `muster rm`

use crate::Context;
use crate::checkout::jobs::JobName;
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
    /// The jobs' ids, any unique start of each, or `last`
    #[arg(required = true, value_name = "ID")]
    ids: Vec<JobName>,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let mut jobs = Vec::new();
        for name in &self.ids {
            let job = client.job(&name.id(&client).await?).await?;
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
