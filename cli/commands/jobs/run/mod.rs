//! `muster run`

mod variants;

use crate::Context;
use crate::checkout::jobs::JobName;
use crate::checkout::source::{self, ResolvedSource};
use crate::checkout::{Checkout, misplaced};
use crate::client::Client;
use crate::commands::slips;
use crate::submit::{attachments, flags, input, jobs as submit};
use crate::ui::output;
use crate::views::follow;
use anyhow::Result;
use muster_common::base::text::one_line;
use muster_common::config::job_file::Options;
use muster_common::job::Job;
use muster_common::job::spec::JobSpec;
use muster_common::{Error, require};
use std::path::PathBuf;

/// Run a command or a coding agent on a node, in a worktree of its own
///
/// Streams the job's output, and exits with its exit code: 123 if it went over its budget, 124 if it timed out or
/// stalled, 125 if Muster could not run or publish it, 126 or 127 if the command could not be started, 130 if it was cancelled.
/// Ctrl-C cancels the job. With no hub configured, it starts one as `muster up` does.
#[derive(clap::Args)]
#[command(
    override_usage = "muster run [OPTIONS] -- <COMMAND>...
       muster run [OPTIONS] --agent <NAME> <PROMPT>
       muster run [OPTIONS] --file <FILE>",
    after_help = "Examples:
  muster run -- sh -c 'echo hello > NOTE.md'
  muster run --agent claude --check 'cargo test' --fix 2 --max-cost 5 'Fix the flaky retry test'
  muster run --agent claude --agent codex --variants 2 --detach - < task.md
  muster run --agent claude --publish pr 'Add a --quiet flag'
  muster run --file job.toml --after 7f3k
  muster run --dirty --timeout 10m -- make test
  muster run --allow api.example.com --secret API_KEY --setup 'make deps' -- ./agent.sh
  muster run --image debian:12 --cpus 2 --memory 4GiB --detach -- ./build.sh
  muster run --repo https://example.com/team/app.git --ref v1.2 --label gpu=yes -- ./train.sh"
)]
pub(crate) struct Args {
    /// What the agent should do, or `-` to read that from standard input. The people on its repository can read it
    prompt: Vec<String>,
    /// Read steps and options from this job file, or with `-` from standard input. Flags override it
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[command(flatten)]
    follow_flags: follow::FollowFlags,
    #[command(flatten)]
    flags: flags::Flags,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let Self { prompt, file, follow_flags, flags: flags::Flags(given) } = self;
        require!(
            prompt != [input::STANDARD_INPUT]
                || file.as_deref().is_none_or(|file| file != input::STANDARD_INPUT),
            "standard input can hold the prompt or the job file, not both"
        );
        let slip = || slips::work_in_the_wrong_place(&slips::typed(), false);
        if !prompt.is_empty() && given.agent.is_empty() && file.is_none() {
            return Err(slip().unwrap_or_else(|| Error::invalid("a prompt needs --agent NAME")).into());
        }
        if let [word] = &given.command[..] {
            require!(
                word.contains('/') || !word.to_lowercase().ends_with(".toml"),
                "a job file goes after --file:\n  muster run --file {}",
                one_line(&output::command_line(&given.command))
            );
        }
        if let [prompt] = &prompt[..] {
            let agent = given.agent.first().map_or("NAME", String::as_str);
            input::refuse_file_name(prompt, &format!("muster run --agent {agent}"))?;
        }
        let prompt = input::prompt(&prompt)?;
        // In `muster run make -f Makefile`, the flag was never Muster's.
        let file = file.as_deref().map(input::job_file).transpose().map_err(|fault| match slip() {
            Some(slip) => fault.hint_below(format!("If that is no job file, {slip}")),
            None => fault,
        })?;
        let options = Options { prompt, ..given }.over(file.unwrap_or_default());
        let (client, jobs, interrupts) = submit(&context, &options, follow::interrupts).await?;
        match <[_; 1]>::try_from(jobs) {
            Ok([job]) => follow::submitted(&context, &client, job, follow_flags, interrupts).await,
            Err(jobs) => variants::submitted(&context, &client, jobs, follow_flags.detach, interrupts).await,
        }
    }
}

/// `at_last` runs just before the jobs are sent.
pub(crate) async fn submit<T>(
    context: &Context,
    options: &Options,
    at_last: impl FnOnce() -> Result<T>,
) -> Result<(Client, Vec<Job>, T)> {
    // Mistakes are found before any daemon is started.
    let (mut specs, files) = (options.specs()?, attachments::find(&options.attach)?);
    let (client, warning) = resolve_source(context, options, &mut specs).await?;
    let files = attachments::send(&client, files).await?;
    specs.iter_mut().for_each(|spec| spec.attachments.clone_from(&files));
    let made = at_last()?;
    let jobs = submit::all(&client, specs, options).await?;
    warning.given().await;
    Ok((client, jobs, made))
}

/// Tells each job where it starts, and returns the connection to the hub that now has that.
async fn resolve_source(
    context: &Context,
    options: &Options,
    specs: &mut [JobSpec],
) -> Result<(Client, source::Warning)> {
    if let Some(prefix) = &options.after {
        let client = context.hub().await?;
        let name = JobName::from(prefix.clone());
        let earlier = client.patiently(|| async { client.job(&name.id(&client).await?).await }).await?.id;
        specs.iter_mut().for_each(|spec| spec.after = Some(earlier.clone()));
        return Ok((client, source::Warning::default()));
    }
    let (located, warning) = source::locate(options).await?;
    if let ResolvedSource::Local { checkout: Checkout { git, .. }, .. } | ResolvedSource::Target { git, .. } =
        &located
    {
        misplaced::warn(context, git.folder());
    }
    let client = context.hub_for_jobs(options.image.clone()).await?;
    let mut source = client.patiently(|| located.clone().send(&client, options.omit.clone())).await?;
    source::add_companions(&client, source.as_mut(), &options.with).await?;
    specs.iter_mut().for_each(|spec| spec.source.clone_from(&source));
    Ok((client, warning))
}
