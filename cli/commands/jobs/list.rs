//! `muster jobs`

use crate::Context;
use crate::ui::output;
use crate::views::summary;
use anyhow::Result;
use jiff::Timestamp;
use muster_common::base::text::shorten;
use muster_common::base::wire;
use muster_common::job::{Job, JobState};
use muster_proto::v1::ListJobsRequest;
use std::io::IsTerminal;

const ON_A_SCREEN: u32 = 30;

/// List jobs, newest first
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster jobs
  muster jobs --state queued --state running
  muster jobs --repo . --agent claude --cause label
  muster jobs --json | jq -r '.[] | select(.result_commit) | .branch'")]
pub(crate) struct Args {
    /// Only jobs in this state
    #[arg(long, value_parser = |text: &str| wire::word::<JobState>(text, "job state"))]
    state: Vec<JobState>,
    /// Only the jobs of this repository: a path, a URL, its name or its id
    #[arg(long, value_name = "REPO")]
    repo: Option<String>,
    /// Only this person's
    #[arg(long, value_name = "PERSON")]
    by: Option<String>,
    /// Only this agent's
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only those that this started: person, schedule, label, mention, red, campaign, review, ci, conflict, or the name
    /// of a schedule, a trigger or a campaign
    #[arg(long)]
    cause: Option<String>,
    /// At most this many [default: 30 in a table on a terminal, else all]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<u32>,
}

fn row(job: &Job) -> Vec<String> {
    let task = summary::main_step(job).map(|step| match &step.agent {
        Some(task) => format!("{}: {}", task.name, task.prompt.trim().lines().next().unwrap_or_default()),
        None => output::command_line(&step.command),
    });
    vec![
        job.id.to_string(),
        summary::state(job),
        output::or_dash(job.exit_code),
        output::or_dash(job.node.as_ref()),
        job.submitter.to_string(),
        output::span(job.submitted_at, Timestamp::now()),
        output::or_dash(summary::took(job)),
        output::or_dash(summary::cost(job)),
        output::or_dash(job.work.commit.as_ref().map(|commit| commit.short())),
        output::or_dash(job.work.size.map(|size| format!("+{}/-{}", size.additions, size.deletions))),
        output::or_dash(job.repository_name.as_ref().map(|name| shorten(name, 30))),
        output::or_dash(
            job.publication
                .as_ref()
                .and_then(|own| Some(format!("#{}", own.url.as_ref()?.rsplit('/').next()?))),
        ),
        shorten(&task.unwrap_or_default(), 50),
    ]
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let cut =
            (self.limit.is_none() && !context.json && std::io::stdout().is_terminal()).then_some(ON_A_SCREEN);
        let client = context.hub().await?;
        let repositories = match &self.repo {
            Some(typed) => crate::checkout::jobs::repositories_named(&client, typed).await?,
            None => Vec::new(),
        };
        let is_narrowed =
            self.repo.is_some() || self.by.is_some() || self.agent.is_some() || self.cause.is_some();
        let request = ListJobsRequest {
            repositories,
            submitter: self.by,
            agent: self.agent,
            cause: self.cause,
            states: wire::strings(&self.state),
            limit: self.limit.or(cut),
            ..Default::default()
        };
        let mut jobs = client.jobs().list(request).await?.into_inner();
        let (mut array, mut rows) = (output::JsonArray::default(), Vec::new());
        while let Some(job) = jobs.message().await? {
            let job = Job::try_from(job)?;
            if context.json { array.push(&job.to_json())? } else { rows.push(row(&job)) }
        }
        if context.json {
            return array.finish().map(|()| 0);
        }
        let is_cut = cut == Some(rows.len() as u32);
        let hint = if is_narrowed {
            "no job matches"
        } else if self.state.is_empty() {
            "no jobs yet; `muster run -- COMMAND` starts one"
        } else {
            "no job is in that state"
        };
        output::listing("ID STATE EXIT NODE BY AGE TOOK COST RESULT CHANGE REPOSITORY PR TASK", rows, hint)?;
        if is_cut {
            output::say(&format!("these are the newest {ON_A_SCREEN}; --limit shows more"));
        }
        Ok(0)
    }
}
