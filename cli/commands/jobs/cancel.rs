//! `muster cancel`

use crate::Context;
use crate::commands::JobArg;
use crate::ui::output;
use crate::ui::output::Spinner;
use crate::views::{follow, summary};
use anyhow::Result;
use muster_common::job::Job;
use muster_proto::v1::JobRequest;
use std::time::Duration;

/// Enough for the usual grace period, and for collecting the work.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Stop a job, and keep the work that it has done
///
/// Its processes get TERM, and KILL after the node's grace period. This waits up to 30 seconds for that.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster cancel 7f3k")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    /// Return as soon as the hub has recorded the request
    #[arg(short, long)]
    detach: bool,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let id = self.job.name.id(&client).await?;
        // Any refusal is left to the request itself, which the hub records.
        let had_ended = client.job(&id).await.is_ok_and(|job| job.state.has_ended());
        let mut job: Job = client.jobs().cancel(JobRequest { id }).await?.into_inner().try_into()?;
        if !job.state.has_ended() && !self.detach {
            let _spinner = Spinner::new(&format!("stopping job {}", job.id));
            job = tokio::time::timeout(TIMEOUT, follow::end(&client, &job.id)).await.unwrap_or(Ok(job))?;
        }
        if had_ended {
            output::say(&format!("job {} had already ended, so there was nothing to cancel", job.id));
        }
        if context.json {
            output::json(&job.to_json())?;
        } else if job.state.has_ended() {
            output::say(&summary::closing(&job));
        } else {
            output::say(&format!(
                "job {0} will stop as soon as its node hears of this; `muster wait {0}` waits for that",
                job.id
            ));
        }
        Ok(0)
    }
}
