//! `muster cancel`

use crate::Context;
use crate::client::Client;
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
        let client = Client::connect(&context.home)?;
        let mut job: Job =
            client.jobs().cancel(JobRequest { id: self.job.id }).await?.into_inner().try_into()?;
        if !job.state.has_ended() && !self.detach {
            let _spinner = Spinner::new(&format!("stopping job {}", job.id));
            job = tokio::time::timeout(TIMEOUT, follow::end(&client, &job.id)).await.unwrap_or(Ok(job))?;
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
