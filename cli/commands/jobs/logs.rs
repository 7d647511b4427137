//! `muster logs`

use crate::Context;
use crate::client::Client;
use crate::commands::JobArg;
use crate::ui::output;
use crate::views::follow;
use crate::views::screen::Screen;
use anyhow::Result;
use muster_common::json::LogEntries;

/// Print a job's output: its stdout on stdout, and its stderr on stderr
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster logs 7f3k
  muster logs 7f3k --follow")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    /// Keep printing until the job has ended
    #[arg(short, long)]
    follow: bool,
    /// Print an agent's output as it is, not made readable
    #[arg(long)]
    raw: bool,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = Client::connect(&context.home)?;
        let job = client.job(&self.job.id).await?;
        if !context.json {
            let mut screen = Screen::new(&job, self.raw);
            follow::log(&client, &job.id, self.follow, |chunk| screen.show(chunk)).await?;
            // The last line of a running agent may be half an event.
            if self.follow || job.state.has_ended() {
                screen.end_step()?;
            }
            return Ok(0);
        }
        let (mut array, mut entries) = (output::JsonArray::default(), LogEntries::of(&job));
        let printed = follow::log(&client, &job.id, self.follow, |chunk| {
            entries.read(&chunk).iter().try_for_each(|entry| array.push(&serde_json::json!(entry)))
        });
        printed.await?;
        entries.rest().iter().try_for_each(|entry| array.push(&serde_json::json!(entry)))?;
        array.finish().map(|()| 0)
    }
}
