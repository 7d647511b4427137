//! Staying with a job: its log as it grows, and its end.

use crate::Context;
use crate::client::Client;
use crate::ui::{failure, output};
use crate::views::screen::Screen;
use crate::views::{publication, summary};
use anyhow::Result;
use muster_common::base::backoff::Backoff;
use muster_common::base::ids::JobId;
use muster_common::client::connect;
use muster_common::job::{EXIT_CANCELLED, EXIT_MUSTER_FAILED, Job, JobState};
use muster_proto::v1::{JobRequest, LogChunk, ReadLogRequest};
use std::time::Duration;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tonic::Status;

/// A job that starts within this long is not worth an explanation.
const TIMEOUT: Duration = Duration::from_millis(1500);

/// Rides out a hub's restart or a broken connection, for as long as it takes.
#[derive(Default)]
pub(crate) struct Reconnect {
    backoff: Backoff,
    is_silent: bool,
}

impl Reconnect {
    /// For a stream beside one that tells of the outage.
    pub(crate) fn silent() -> Self {
        Self { is_silent: true, ..Self::default() }
    }

    pub(crate) async fn after(&mut self, status: Status) -> Result<()> {
        if !connect::is_transient(&status) {
            return Err(status.into());
        }
        if self.backoff.is_fresh() && !self.is_silent {
            output::say(&format!(
                "{}; the job goes on, and this will keep trying",
                connect::explain(&status)
            ));
        }
        self.backoff.pause().await;
        Ok(())
    }
}

/// Gives each chunk of the log to `receive`, with no gap and no repeat.
pub(crate) async fn log(
    client: &Client,
    id: &JobId,
    follow: bool,
    mut receive: impl FnMut(LogChunk) -> Result<()>,
) -> Result<()> {
    let mut request = ReadLogRequest { id: id.to_string(), follow, attempt: 0, offset: 0 };
    let mut reconnect = Reconnect::default();
    loop {
        let broken = match client.jobs().read_log(request.clone()).await {
            Ok(mut chunks) => loop {
                match chunks.get_mut().message().await {
                    Ok(Some(chunk)) => {
                        (request.attempt, request.offset, reconnect) =
                            (chunk.attempt, chunk.next_offset, Reconnect::default());
                        receive(chunk)?;
                    }
                    Ok(None) => return Ok(()),
                    Err(status) => break status,
                }
            },
            Err(status) => status,
        };
        if !follow {
            return Err(broken.into());
        }
        reconnect.after(broken).await?;
    }
}

pub(crate) async fn end(client: &Client, id: &JobId) -> Result<Job> {
    watch(client, id, Reconnect::default(), |_| {}).await
}

/// Gives the job to `changed` now and after each change, and returns it once it has ended.
pub(crate) async fn watch(
    client: &Client,
    id: &JobId,
    reconnect: Reconnect,
    mut changed: impl FnMut(&Job),
) -> Result<Job> {
    let has_ended = |job: &Job| {
        changed(job);
        job.state.has_ended()
    };
    watch_until(client, id, reconnect, has_ended).await
}

pub(crate) async fn watch_until(
    client: &Client,
    id: &JobId,
    mut reconnect: Reconnect,
    mut is_over: impl FnMut(&Job) -> bool,
) -> Result<Job> {
    loop {
        let watched = async {
            let mut changes = client.jobs().watch(JobRequest { id: id.to_string() }).await?.into_inner();
            while let Some(job) = changes.message().await? {
                let job = Job::try_from(job).map_err(muster_common::client::status::from_error)?;
                if is_over(&job) {
                    return Ok(job);
                }
            }
            Err(Status::unavailable("the hub hung up"))
        };
        match watched.await {
            Ok(job) => return Ok(job),
            Err(status) => reconnect.after(status).await?,
        }
    }
}

// The flags of every command that submits a job.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct FollowFlags {
    /// Print the new job's id and return at once
    #[arg(short, long)]
    pub detach: bool,
    /// Print an agent's output as it is, not made readable
    #[arg(long)]
    raw: bool,
}

/// Catches Ctrl-C from now on. Made before a job is submitted, so that no interrupt leaves one running unseen.
pub(crate) fn interrupts() -> Result<Signal> {
    Ok(signal(SignalKind::interrupt())?)
}

/// What `run` and `retry` do once the hub has the job. Returns the exit code.
pub(crate) async fn submitted(
    context: &Context,
    client: &Client,
    job: Job,
    follow_flags: FollowFlags,
    interrupts: Signal,
) -> Result<u8> {
    if follow_flags.detach {
        return output::either(context.json, &job.to_json(), job.id.as_str());
    }
    tokio::spawn(cancel_on_interrupt(client.clone(), vec![job.id.clone()], interrupts));
    let explainer = tokio::spawn(explain_wait(client.clone(), job.id.clone()));
    let mut screen = Screen::new(&job, follow_flags.raw);
    if !context.json {
        let shown = log(client, &job.id, true, |chunk| {
            explainer.abort();
            screen.show(chunk)
        });
        shown.await.inspect_err(|_| {
            output::say(&format!("job {0} goes on; `muster cancel {0}` stops it", job.id))
        })?;
        screen.end_step()?;
    }
    let job = publication::first_try(client, end(client, &job.id).await?).await?;
    conclude(context, &job, screen)
}

/// Says how a job ended, and returns its exit code.
pub(crate) fn conclude(context: &Context, job: &Job, mut screen: Screen) -> Result<u8> {
    if context.json {
        output::json(&job.to_json())?;
        job.secret_warning().iter().for_each(|warning| screen.say(warning));
    } else {
        screen.say(&summary::closing(job));
    }
    Ok(exit_code(job))
}

pub(crate) fn exit_code(job: &Job) -> u8 {
    let code = job.exit_code.filter(|code| *code != 0 || !publication::has_failed(job));
    code.and_then(|code| code.try_into().ok()).unwrap_or(EXIT_MUSTER_FAILED)
}

pub(crate) async fn explain_wait(client: Client, id: JobId) -> Option<()> {
    tokio::time::sleep(TIMEOUT).await;
    let why = client.jobs().explain(JobRequest { id: id.to_string() }).await.ok()?.into_inner();
    if why.job?.state == JobState::Queued.to_string() {
        let nearest = why.nodes.iter().find(|node| node.could_ever && !node.reasons.is_empty());
        let nearest = nearest.filter(|node| !why.summary.contains(&node.reasons[0]));
        let example =
            nearest.map(|node| format!(" ({} {})", node.node, node.reasons.join("; "))).unwrap_or_default();
        output::say(&format!("job {id} is queued: {}{example}", why.summary));
    }
    Some(())
}

/// Returns whether the hub took all of the requests, and says which it did not.
pub(crate) async fn cancel(client: &Client, ids: &[JobId]) -> bool {
    let mut took_all = true;
    for id in ids {
        if let Err(status) = client.jobs().cancel(JobRequest { id: id.to_string() }).await {
            output::say(&format!("job {id} was not cancelled: {}", failure::describe(&status.into())));
            took_all = false;
        }
    }
    took_all
}

pub(crate) async fn cancel_on_interrupt(client: Client, ids: Vec<JobId>, mut interrupts: Signal) {
    interrupts.recv().await;
    output::say(&match &ids[..] {
        [id] => format!("cancelling job {id}; press Ctrl-C again to stop waiting for its work"),
        ids => format!("cancelling {} jobs; press Ctrl-C again to stop waiting for their work", ids.len()),
    });
    let cancelled = async {
        if cancel(&client, &ids).await {
            std::future::pending().await
        }
    };
    tokio::select! {
        () = cancelled => {}
        _ = interrupts.recv() => {}
    }
    std::process::exit(EXIT_CANCELLED.into())
}
