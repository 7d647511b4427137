//! `muster diff`

use crate::Context;
use crate::commands::JobArg;
use crate::ui::output;
use crate::views::patch::take_whole_lines;
use anyhow::Result;
use muster_common::base::wire;
use muster_proto::v1::{DiffFormat, JobRequest, ReadDiffRequest};
use std::io::IsTerminal;

/// Print what a job changed, or has changed so far, as a patch. With --json, list the changed files
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster diff 7f3k
  muster diff 7f3k --stat
  muster diff 7f3k | git apply")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    /// Only the number of changed lines in each file
    #[arg(long)]
    stat: bool,
    /// For a held result: show each commit that approving would push, with its message
    #[arg(long, conflicts_with = "stat")]
    unpublished: bool,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let format = match (context.json, self.stat) {
            (true, _) => DiffFormat::Files,
            (false, true) => DiffFormat::Stat,
            (false, false) => DiffFormat::Unspecified,
        };
        let client = context.hub().await?;
        let mut job = client.job(&self.job.name.id_to_read(&client).await?).await?;
        job.source().map_err(anyhow::Error::msg)?;
        if !job.state.has_ended() {
            let taken =
                client.jobs().take_checkpoint(JobRequest { id: job.id.to_string() }).await?.into_inner();
            taken
                .warning
                .iter()
                .for_each(|why| output::say(&format!("warning: this may be out of date: {why}")));
            job = wire::required(taken.job, "job")?.try_into()?;
        }
        if let Some(checkpoint) = job.unfinished_work() {
            let (id, state, at) = (&job.id, job.state, output::moment(checkpoint.taken_at));
            output::say(&format!("job {id} is {state}; this is its work as of {at}"));
        }
        job.result_warnings().iter().for_each(|warning| output::say(warning));
        muster_common::require!(
            !(self.unpublished && context.json),
            "--unpublished prints patches; leave out --json"
        );
        let request =
            ReadDiffRequest { id: job.id.to_string(), format: format.into(), unpublished: self.unpublished };
        let mut chunks = client.jobs().read_diff(request).await?.into_inner();
        let (mut array, mut unprinted, mut is_empty) = (output::JsonArray::default(), Vec::new(), true);
        while let Some(chunk) = chunks.message().await? {
            is_empty = false;
            for file in chunk.files {
                array.push(&muster_common::json::ChangedFile::value(&file))?;
            }
            if std::io::stdout().is_terminal() {
                unprinted.extend(chunk.text);
                output::bytes(take_whole_lines(&mut unprinted).as_bytes())?;
            } else {
                output::bytes(&chunk.text)?;
            }
        }
        if context.json {
            array.finish()?;
        }
        if self.unpublished {
            return Ok(0);
        }
        if job.latest_commit().is_none() && !job.state.has_ended() {
            output::say(&format!("job {} is {}, and no change has come from it so far", job.id, job.state));
        } else if job.latest_commit().is_none() {
            output::say(&job.why_no_commit());
        } else if is_empty {
            output::say(&format!("the commits of job {} leave every file as it was", job.id));
        }
        Ok(0)
    }
}
