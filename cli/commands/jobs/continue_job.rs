//! `muster continue`

use crate::Context;
use crate::client::Client;
use crate::commands::JobArg;
use crate::submit::input;
use crate::ui::output::Spinner;
use crate::views::follow;
use anyhow::Result;
use muster_common::agent::usage::Money;
use muster_common::base::ids::{self, Name};
use muster_common::config::settings::values;
use muster_proto::v1::ContinueRequest;
use std::time::Duration;

/// Go on with a job's conversation, as a new job on the same branch
///
/// It has the earlier job's agent, setup, checks, variables, secrets, placement and limits, and the limits count
/// afresh. If that job has not ended, this one waits for it to succeed. If it was published, so is this one, to the
/// same pull request. --from-pr and --update also take up the commits that people have pushed to its branch.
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
    /// Go on with this model
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Give a failed check's output back to the agent up to N times
    #[arg(long, value_name = "N")]
    fix: Option<u32>,
    /// Stop the agent once it has spent this much
    #[arg(long, value_name = "DOLLARS", value_parser = values::cost)]
    max_cost: Option<Money>,
    /// Stop the agent once it has used this many tokens, as in 500k
    #[arg(long, value_name = "N", value_parser = values::tokens)]
    max_tokens: Option<u64>,
    /// Stop the job after this long, as in 90s or 2h
    #[arg(long, value_name = "DURATION", value_parser = values::duration)]
    timeout: Option<Duration>,
    /// Run only on this node
    #[arg(long, value_name = "NAME")]
    node: Option<Name>,
    #[command(flatten)]
    follow_flags: follow::FollowFlags,
    /// Wait even if no enrolled node could take the job
    #[arg(long)]
    queue: bool,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = Client::connect(&context.home)?;
        let prompt = input::prompt(self.prompt.as_slice(), true)?.unwrap_or_default();
        let request = ContinueRequest {
            id: self.job.id,
            prompt,
            request_key: ids::random_id(),
            queue: self.queue,
            from_pr: self.from_pr,
            update: self.update,
            model: self.model,
            fix: self.fix,
            max_cost: self.max_cost.map(|cost| cost.0),
            max_tokens: self.max_tokens,
            timeout_ms: self.timeout.map(|timeout| timeout.as_millis() as u64),
            node: self.node.map(String::from),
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
