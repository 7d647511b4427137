//! `muster approve`

use std::io::{IsTerminal, Write};

use crate::Context;
use crate::client::Client;
use crate::commands::JobArg;
use crate::ui::output;
use crate::views::publication;
use anyhow::Result;
use muster_common::job::Job;
use muster_common::job::publish::PublicationState;
use muster_proto::v1::{ApproveRequest, ReadDiffRequest};

/// Let a result that is held be published. The forge's CI then runs it
///
/// `muster show` says why it is held. The approval is recorded, and covers this job's commit and no later one.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster approve 7f3k
  muster approve 7f3k --commit 3b18e512db")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    /// Approve only if this is the commit that is held
    #[arg(long, value_name = "SHA")]
    commit: Option<String>,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let job = client.job(&self.job.name.id(&client).await?).await?;
        let awaiting_approval = job
            .publication
            .as_ref()
            .filter(|publication| publication.state == PublicationState::AwaitingApproval);
        if let Some(publication) = awaiting_approval.filter(|_| self.commit.is_none()) {
            show_commits(&client, &job).await?;
            publication.holds.iter().for_each(|reason| output::say(&format!("held: {reason}")));
            if std::io::stdin().is_terminal() && std::io::stderr().is_terminal() && !context.json {
                write!(std::io::stderr(), "Publish all of this? [y/N] ")?;
                let answer = std::io::stdin().lines().next().transpose()?.unwrap_or_default();
                anyhow::ensure!(
                    ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
                    "nothing is approved"
                );
            }
        }
        // The commit that was shown, so that no other is approved unseen.
        let request = ApproveRequest {
            id: job.id.to_string(),
            commit: self.commit.or(job.tip().map(ToString::to_string)),
        };
        let job: Job = client.publishing().approve(request).await?.into_inner().try_into()?;
        if let Some((publication, commit)) = job.publication.as_ref().zip(job.tip()) {
            output::say(&format!("approved {}, though {}", commit.short(), publication.holds.join("; ")));
        }
        publication::report(&context, &client, job).await
    }
}

/// On standard error, since standard output is for the pull request's address.
async fn show_commits(client: &Client, job: &Job) -> Result<()> {
    let request = ReadDiffRequest { id: job.id.to_string(), unpublished: true, ..Default::default() };
    let (mut chunks, mut unprinted) = (client.jobs().read_diff(request).await?.into_inner(), Vec::new());
    while let Some(chunk) = chunks.message().await? {
        unprinted.extend(chunk.text);
        std::io::stderr().write_all(crate::views::patch::take_whole_lines(&mut unprinted).as_bytes())?;
    }
    Ok(())
}
