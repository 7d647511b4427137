//! `muster retry`

use crate::Context;
use crate::commands::JobArg;
use crate::views::follow;
use anyhow::Result;
use muster_common::base::ids;
use muster_proto::v1::RetryRequest;

/// Run a job that has ended again, as a new job on the same commit
///
/// A job that was lost goes on from its last checkpoint. The options of `muster run` change the job: --setup and --check
/// take the place of its own, and other lists add to its.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster retry 7f3k
  muster retry 7f3k --detach --allow api.example.com --timeout 2h")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    #[command(flatten)]
    follow_flags: follow::FollowFlags,
    /// Wait even if no enrolled node could take the job
    #[arg(long)]
    queue: bool,
    /// Start a lost job from the beginning
    #[arg(long)]
    afresh: bool,
    #[command(flatten)]
    changes: crate::submit::flags::ChangeFlags,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let (client, interrupts) = (context.hub().await?, follow::interrupts()?);
        let request = RetryRequest {
            id: self.job.name.id(&client).await?,
            request_key: ids::random_id(),
            queue: self.queue,
            afresh: self.afresh,
            changes: self.changes.0.to_json(),
        };
        let job = client
            .patiently(|| async { Ok(client.jobs().retry(request.clone()).await?) })
            .await?
            .into_inner()
            .try_into()?;
        follow::submitted(&context, &client, job, self.follow_flags, interrupts).await
    }
}
