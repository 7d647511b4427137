//! Waiting for a result to be published, and saying how that went.

use crate::Context;
use crate::client::Client;
use crate::ui::output::{self, Spinner};
use crate::views::follow::{self, Reconnect};
use anyhow::Result;
use muster_common::Error;
use muster_common::base::wire::{self};
use muster_common::job::publish::{Publication, PublicationState, PublishMode, PullState};
use muster_common::job::{EXIT_MUSTER_FAILED, Job};

pub(crate) fn mode(text: &str) -> Result<PublishMode, Error> {
    wire::word(text, "way to publish")
}

fn state(job: &Job) -> Option<PublicationState> {
    job.publication.as_ref().map(|publication| publication.state)
}

/// Waits for the hub's first try. It makes the later ones whether or not anybody waits.
pub(crate) async fn first_try(client: &Client, job: Job) -> Result<Job> {
    wait_while(client, job, |state| state == PublicationState::Pending).await
}

pub(crate) async fn last_try(client: &Client, job: Job) -> Result<Job> {
    wait_while(client, job, PublicationState::is_under_way).await
}

async fn wait_while(client: &Client, job: Job, goes_on: fn(PublicationState) -> bool) -> Result<Job> {
    let is_over = |job: &Job| !state(job).is_some_and(goes_on);
    if is_over(&job) {
        return Ok(job);
    }
    let (_spinner, mut said) = (Spinner::new(&format!("publishing job {}", job.id)), None);
    let watched = follow::watch_until(client, &job.id, Reconnect::default(), |job| {
        let why = job.publication.as_ref().and_then(|publication| publication.reason.clone());
        if let Some(why) = why.filter(|why| !is_over(job) && said.as_ref() != Some(why)) {
            output::say(&format!("{}; the hub keeps trying to publish job {}", said.insert(why), job.id));
        }
        is_over(job)
    });
    watched.await
}

/// Whether Muster has failed at it so far. A hold is not a failure.
pub(crate) fn has_failed(job: &Job) -> bool {
    matches!(state(job), Some(PublicationState::Failed | PublicationState::Retrying))
}

/// Its pull request, or else its branch.
pub(crate) fn place(publication: &Publication) -> String {
    publication.url.clone().or(publication.branch.clone()).unwrap_or_default()
}

/// Labelled lines on how it stands, and on what to do next.
pub(crate) fn lines(job: &Job) -> Vec<(&'static str, String)> {
    let (id, Some(publication)) = (&job.id, &job.publication) else { return Vec::new() };
    let why = publication.reason.clone().unwrap_or_default();
    let mut lines = match publication.state {
        PublicationState::Pending => vec![("publishing", "under way".to_owned())],
        PublicationState::Published if publication.url.is_some() => {
            let end = publication.pull_request.filter(|state| *state != PullState::Open);
            vec![(
                "pull request",
                place(publication) + &end.map(|state| format!(" ({state})")).unwrap_or_default(),
            )]
        }
        PublicationState::Published => vec![("pushed", place(publication))],
        PublicationState::Skipped => vec![("not published", why)],
        PublicationState::Failed if job.work.secret_found.is_some() => vec![("not published", why)],
        PublicationState::Failed => {
            vec![("not published", why), ("try again", format!("muster publish {id}"))]
        }
        PublicationState::Retrying => {
            vec![
                ("not published", why),
                ("next", format!("the hub keeps trying; `muster wait {id}` waits for it")),
            ]
        }
        PublicationState::AwaitingApproval => {
            let holds = publication.holds.iter().map(|hold| ("held", hold.clone()));
            holds
                .chain([
                    ("see all of it", format!("muster diff {id} --unpublished")),
                    ("publish anyway", format!("muster approve {id}")),
                ])
                .collect()
        }
    };
    lines.extend(publication.notes.iter().map(|note| ("note", note.clone())));
    if !publication.changed_tests.is_empty() {
        lines.push(("changed tests", publication.changed_tests.join(", ")));
    }
    let each_line = |(label, text): (&'static str, String)| {
        let labels = [label].into_iter().chain(std::iter::repeat(""));
        labels.zip(text.lines().map(str::to_owned)).collect::<Vec<_>>()
    };
    lines.into_iter().flat_map(each_line).collect()
}

/// The same, as lines that follow a sentence.
pub(crate) fn indented(job: &Job) -> String {
    let line = |(label, text): (&str, String)| {
        format!("\n  {:<16} {text}", if label.is_empty() { String::new() } else { format!("{label}:") })
    };
    lines(job).into_iter().map(line).collect()
}

/// How `publish` and `approve` end.
pub(crate) async fn report(context: &Context, client: &Client, job: Job) -> Result<u8> {
    let job = first_try(client, job).await?;
    let published =
        job.publication.as_ref().filter(|publication| publication.state == PublicationState::Published);
    match published {
        _ if context.json => output::json(&job.to_json())?,
        Some(publication) => output::line(&place(publication))?,
        None => output::say(&format!("job {}{}", job.id, indented(&job))),
    }
    Ok(if published.is_some() { 0 } else { EXIT_MUSTER_FAILED })
}
