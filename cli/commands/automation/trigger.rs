//! `muster trigger`

use super::{Budget, Caps, about, job_file, note, spent_of};
use crate::Context;
use crate::checkout::repository;
use crate::ui::{failure, output};
use anyhow::Result;
use muster_common::base::ids::Name;
use muster_common::git::url;
use muster_common::json;
use muster_proto::v1::{AddTriggerRequest, ListTriggersRequest, Trigger};
use serde_json::json;
use std::path::PathBuf;

/// Run a job file when an issue gets a label, when the hub is mentioned, or when a branch turns red
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Add(Add),
    /// List the triggers, with what each has spent and what has gone wrong
    #[command(after_help = "Examples:
  muster trigger list
  muster trigger list --json")]
    List,
    /// Have a trigger start no job. It still notes each cause, and jobs under way go on
    #[command(after_help = "Examples:
  muster trigger pause fixer")]
    Pause {
        name: Name,
    },
    /// Let a trigger go on, also with the causes that have waited
    #[command(after_help = "Examples:
  muster trigger resume fixer
  muster trigger resume fixer --budget 100")]
    Resume {
        name: Name,
        #[command(flatten)]
        budget: Budget,
    },
    /// Remove a trigger. A job that it has started goes on, and gets no follow-up
    #[command(after_help = "Examples:
  muster trigger rm fixer")]
    Rm {
        name: Name,
    },
}

/// Have the hub watch a repository on its forge, and run a job file in your name
///
/// Only people who can write to the repository set it off. Each job gets the issue or the failed log with its prompt,
/// and opens a pull request unless the file has another `publish`. Reviews, failed checks and conflicts there start follow-ups.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster trigger add fixer --on label:agent --file job.toml
  muster trigger add helper --on mention --file job.toml --budget 20
  muster trigger add mender --on red:main --file job.toml --repo https://example.com/team/app")]
pub(crate) struct Add {
    name: Name,
    /// What sets it off
    #[arg(long, value_name = "label:LABEL|mention|red:BRANCH")]
    on: String,
    /// The job file, or `-` for standard input. It needs no prompt
    #[arg(short, long)]
    file: PathBuf,
    /// The repository to watch [default: the file's `repo`, or the checkout you are in]
    #[arg(long, value_name = "PATH|URL")]
    repo: Option<String>,
    #[command(flatten)]
    caps: Caps,
}

fn row(trigger: &Trigger) -> Vec<String> {
    let refused = trigger.runs.first().filter(|run| run.job.is_none()).and_then(|run| run.reason.as_ref());
    let problems = Vec::from_iter(
        [trigger.reason.as_ref(), trigger.last_error.as_ref(), refused].into_iter().flatten().cloned(),
    );
    vec![
        trigger.name.clone(),
        trigger.owner.clone(),
        trigger.repository_name.clone(),
        trigger.on.clone(),
        trigger.state.clone(),
        spent_of(trigger.spent, trigger.caps),
        output::or_dash(trigger.runs.iter().find_map(|run| run.job.as_ref())),
        note(Some(&problems.join("; ")).filter(|_| !problems.is_empty())),
    ]
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let mut hub = client.triggers();
        let trigger = match self {
            Self::Add(Add { name, on, file: path, repo, caps }) => {
                let (file, options) = job_file(&path)?;
                let beside_the_file = |repo: &String| match url::is_remote(repo) {
                    true => repo.clone(),
                    false => path.with_file_name("").join(repo).display().to_string(),
                };
                let repository = repository::resolve(
                    &client,
                    repo.or(options.repo.as_ref().map(beside_the_file)).as_deref(),
                )
                .await?;
                let request = AddTriggerRequest {
                    name: name.into(),
                    on,
                    repository,
                    file: Some(file),
                    caps: Some(caps.into()),
                };
                hub.add(request)
                    .await
                    .map_err(|refusal| failure::with_file_location(&options, refusal.into()))?
            }
            Self::List => {
                let triggers = hub.list(ListTriggersRequest {}).await?.into_inner().triggers;
                if context.json {
                    return output::json(&triggers.iter().map(json::Trigger::value).collect()).map(|()| 0);
                }
                let (heading, hint) = (
                    "NAME OWNER REPOSITORY ON STATE SPENT-IN-24H LAST-JOB NOTE",
                    "no triggers yet; `muster trigger add` makes one",
                );
                return output::listing(heading, triggers.iter().map(row).collect(), hint).map(|()| 0);
            }
            Self::Pause { name } => hub.pause(about(&name, None)).await?,
            Self::Resume { name, budget } => hub.resume(about(&name, Some(budget))).await?,
            Self::Rm { name } => {
                hub.remove(about(&name, None)).await?;
                return output::either(context.json, &json!({"name": name}), &format!("removed {name}"));
            }
        };
        let trigger @ Trigger { name, state, on, repository_name, spent, caps, .. } = trigger.get_ref();
        let line = format!(
            "{name} is {state}, on {on} in {repository_name}; it has spent {} in 24 hours",
            spent_of(*spent, *caps)
        );
        output::either(context.json, &json::Trigger::value(trigger), &line)
    }
}
