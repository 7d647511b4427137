//! `muster continue`

use crate::Context;
use crate::commands::JobArg;
use crate::submit::{attachments, input};
use crate::ui::output::Spinner;
use crate::views::follow;
use anyhow::Result;
use muster_common::base::ids;
use muster_proto::v1::ContinueRequest;

/// Go on with a job's conversation, as a new job on the same branch
///
/// It has the earlier job's agent, setup, checks, variables, secrets, placement and limits, and the limits count
/// afresh. If that job has not ended, this one waits for it to succeed. If it was published, so is this one, to the
/// same pull request. --from-pr and --update also take up the commits that people have pushed to its branch.
///
/// The options of `muster run` change the job: --setup and --check take the place of its own, and other lists add to its.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster continue 7f3k 'Now cover the empty case too'
  muster continue 7f3k --from-pr --update
  muster continue 7f3k --max-cost 2 --detach - < review.txt")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    /// What the agent should do next, or `-` to read that from standard input
    #[arg(required_unless_present_any = ["from_pr", "update"])]
    prompt: Option<String>,
    /// Hand the agent the pull request's open comments, from people with write access, and its failed statuses
    #[arg(long)]
    from_pr: bool,
    /// Merge the target branch, and hand the agent the conflicts. If there are none, only the checks run
    #[arg(long)]
    update: bool,

    /// Give the agent this image or file with the prompt
    #[arg(long, value_name = "FILE")]
    attach: Vec<String>,
    #[command(flatten)]
    follow_flags: follow::FollowFlags,
    /// Wait even if no enrolled node could take the job
    #[arg(long)]
    queue: bool,
    #[command(flatten)]
    changes: crate::submit::flags::ChangeFlags,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        self.prompt.iter().try_for_each(|prompt| input::refuse_file_name(prompt, "muster continue ID"))?;
        let prompt = input::prompt(self.prompt.as_slice())?.unwrap_or_default();
        let client = context.hub().await?;
        let id = self.job.name.id(&client).await?;
        let files = attachments::send(&client, attachments::find(&self.attach)?).await?;
        let request = ContinueRequest {
            attachments: files.into_iter().map(Into::into).collect(),
            id,
            prompt,
            request_key: ids::random_id(),
            queue: self.queue,
            from_pr: self.from_pr,
            update: self.update,
            changes: self.changes.0.to_json(),
            ..Default::default()
        };
        let interrupts = follow::interrupts()?;
        let spinner =
            (request.from_pr || request.update).then(|| Spinner::new("the hub is asking the forge"));
        let job = client
            .patiently(|| async { Ok(client.jobs().r#continue(request.clone()).await?) })
            .await?
            .into_inner()
            .try_into()?;
        drop(spinner);
        follow::submitted(&context, &client, job, self.follow_flags, interrupts).await
    }
}
