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
  muster jobs --json | jq -r '.[] | select(.result_commit) | .branch'")]
pub(crate) struct Args {
    /// Only jobs in this state
    #[arg(long, value_parser = |text: &str| wire::word::<JobState>(text, "job state"))]
    state: Vec<JobState>,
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
        shorten(&task.unwrap_or_default(), 50),
    ]
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let cut =
            (self.limit.is_none() && !context.json && std::io::stdout().is_terminal()).then_some(ON_A_SCREEN);
        let request = ListJobsRequest {
            states: wire::strings(&self.state),
            limit: self.limit.or(cut),
            ..Default::default()
        };
        let mut jobs = context.hub().await?.jobs().list(request).await?.into_inner();
        let (mut array, mut rows) = (output::JsonArray::default(), Vec::new());
        while let Some(job) = jobs.message().await? {
            let job = Job::try_from(job)?;
            if context.json { array.push(&job.to_json())? } else { rows.push(row(&job)) }
        }
        if context.json {
            return array.finish().map(|()| 0);
        }
        let is_cut = cut == Some(rows.len() as u32);
        let hint = if self.state.is_empty() {
            "no jobs yet; `muster run -- COMMAND` starts one"
        } else {
            "no job is in that state"
        };
        output::listing("ID STATE EXIT NODE BY AGE TOOK COST RESULT TASK", rows, hint)?;
        if is_cut {
            output::say(&format!("these are the newest {ON_A_SCREEN}; --limit shows more"));
        }
        Ok(0)
    }
}
