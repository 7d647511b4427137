//! `muster logs`

use crate::Context;
use crate::client::Client;
use crate::commands::JobArg;
use crate::ui::output;
use crate::views::follow;
use crate::views::screen::Screen;
use anyhow::Result;
use muster_common::job::Job;
use muster_common::job::artifact::ArtifactKind;
use muster_common::json::LogEntries;

/// Print a job's output: its stdout on stdout, and its stderr on stderr
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster logs 7f3k
  muster logs 7f3k --follow
  muster logs 7f3k --service db")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    /// Keep printing until the job has ended
    #[arg(short, long)]
    follow: bool,
    /// Print an agent's output as it is, not made readable
    #[arg(long)]
    raw: bool,
    /// Print the output of this service of the job's, up to its last MiB
    #[arg(long, value_name = "NAME", conflicts_with_all = ["follow", "raw"])]
    service: Option<String>,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let job = client.job(&self.job.name.id_to_read(&client).await?).await?;
        if let Some(name) = &self.service {
            return print_service(&client, &job, name, context.json).await.map(|()| 0);
        }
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

async fn print_service(client: &Client, job: &Job, name: &str, as_json: bool) -> Result<()> {
    let names: Vec<_> = job.spec.services.iter().map(|service| service.name.as_str()).collect();
    muster_common::require!(
        names.contains(&name),
        "job {} has no such service; it has {}",
        job.id,
        output::list_or(&names, "none")
    );
    let mut entries = Vec::new();
    for log in job.artifacts.iter().filter(|log| log.kind != ArtifactKind::File && log.path == name) {
        let (is_for_checks, mut bytes) = (log.kind == ArtifactKind::ServiceLogOfChecks, Vec::new());
        super::artifacts::read(client, job, log, |piece| Ok(std::io::Write::write_all(&mut bytes, piece)?))
            .await?;
        if as_json {
            entries.push(serde_json::json!({"service": name, "checks": is_for_checks, "text": String::from_utf8_lossy(&bytes)}));
            continue;
        } else if is_for_checks {
            output::say(&format!("the service {name}, started afresh for the checks:"));
        }
        output::bytes(&bytes)?;
    }
    if as_json { output::json(&entries.into()) } else { Ok(()) }
}
