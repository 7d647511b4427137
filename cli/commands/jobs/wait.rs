//! `muster wait`

use crate::Context;
use crate::commands::JobArg;
use crate::ui::output::Spinner;
use crate::views::follow::{self, Reconnect};
use crate::views::screen::Screen;
use crate::views::{publication, summary};
use anyhow::Result;

/// Wait for a job to end and be published, and exit with its exit code, as `muster run` does
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster wait 7f3k")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let mut job = client.job(&self.job.name.id_to_read(&client).await?).await?;
        if !job.state.has_ended() {
            let spinner = Spinner::new(&format!("waiting for job {}", job.id));
            let tell = |now: &_| spinner.set(&format!("job {} {}", job.id, summary::status(now)));
            job = follow::watch(&client, &job.id, Reconnect::default(), tell).await?;
        }
        follow::conclude(&context, &publication::last_try(&client, job).await?, Screen::default())
    }
}
