//! Staying with several jobs of one task, whose logs would be unreadable together.

use crate::Context;
use crate::client::Client;
use crate::ui::output;
use crate::views::follow::{self, Reconnect};
use crate::views::{comparison, publication, summary};
use anyhow::Result;
use muster_common::job::{Job, JobState};
use tokio::signal::unix::Signal;

/// Returns 0 if any of them succeeds, and else the first one's exit code.
pub(super) async fn submitted(
    context: &Context,
    client: &Client,
    jobs: Vec<Job>,
    detach: bool,
    interrupts: Signal,
) -> Result<u8> {
    if detach && context.json {
        return output::json(&jobs.iter().map(Job::to_json).collect()).map(|()| 0);
    } else if detach {
        return jobs.iter().try_for_each(|job| output::line(job.id.as_str())).map(|()| 0);
    }
    let ids = jobs.iter().map(|job| job.id.clone()).collect();
    tokio::spawn(follow::cancel_on_interrupt(client.clone(), ids, interrupts));
    output::say(&format!(
        "running {} variants; `muster logs ID --follow` shows the output of one",
        jobs.len()
    ));
    let mut watchers = Vec::new();
    for (index, job) in jobs.into_iter().enumerate() {
        watchers.push(tokio::spawn(report_progress(client.clone(), job, index == 0)));
    }
    let mut ended = Vec::new();
    for watcher in watchers {
        ended.push(watcher.await??);
    }
    comparison::print(context, client, &ended).await?;
    let best = ended.iter().find(|job| job.state == JobState::Succeeded).or(ended.first());
    Ok(best.map_or(0, follow::exit_code))
}

async fn report_progress(client: Client, job: Job, tells_of_outages: bool) -> Result<Job> {
    let reconnect = if tells_of_outages { Reconnect::default() } else { Reconnect::silent() };
    let (name, mut said) = (format!("job {} ({})", job.id, summary::worker(&job)), String::new());
    let watched = follow::watch(&client, &job.id, reconnect, |job| {
        let status = summary::status(job);
        if status != said {
            output::say(&format!("{name} {status}"));
            said = status;
        }
    });
    let job = publication::first_try(&client, watched.await?).await?;
    if job.publication.is_some() {
        output::say(&format!("{name}{}", publication::indented(&job)));
    }
    Ok(job)
}
