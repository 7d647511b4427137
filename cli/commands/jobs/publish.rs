//! `muster publish`

use crate::Context;
use crate::commands::JobArg;
use crate::views::publication;
use anyhow::Result;
use muster_common::base::ids::BranchName;
use muster_common::job::publish::PublishMode;
use muster_proto::v1::PublishRequest;

/// Push a job's result to its forge and open a pull request, or try that again
///
/// Prints the pull request's URL. Exits with 125 unless the result is published.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster publish 7f3k
  muster publish 7f3k branch
  muster publish 7f3k --base release/2 --allow-unpushed")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    /// `branch` only pushes, and `pr` opens a pull request too [default: as before, else pr]
    #[arg(value_name = "branch|pr", value_parser = publication::mode)]
    mode: Option<PublishMode>,
    /// The target branch [default: as before, else the repository's]
    #[arg(long, value_name = "BRANCH")]
    base: Option<BranchName>,
    /// Also publish the unpushed commits or uncommitted changes that the job started from
    #[arg(long)]
    allow_unpushed: bool,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let request = PublishRequest {
            id: self.job.name.id(&client).await?,
            mode: self.mode.map(|mode| mode.to_string()),
            base: self.base.map(String::from),
            allow_unpushed: self.allow_unpushed,
        };
        let job = client.publishing().publish(request).await?.into_inner().try_into()?;
        publication::report(&context, &client, job).await
    }
}
