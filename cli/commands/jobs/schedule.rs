//! `muster schedule`

use crate::checkout::source::{self, ResolvedSource};
use crate::client::Client;
use crate::commands::own_time_zone;
use crate::submit::input;
use crate::ui::{failure, output};
use crate::{Context, checkout};
use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use muster_common::base::cron::Timetable;
use muster_common::base::ids::Name;
use muster_common::base::text::{one_line, shorten};
use muster_common::config::job_file::Options;
use muster_common::git::program::Git;
use muster_common::git::url;
use muster_common::job::spec::{JobSpec, Source};
use muster_common::{json, require};
use muster_proto::v1::{AddScheduleRequest, ListSchedulesRequest, RemoveScheduleRequest, Schedule};
use serde_json::json;
use std::path::{Path, PathBuf};

/// Run a job file by the clock
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Add(Add),
    /// List the schedules, with each one's next run, last job and last error
    #[command(after_help = "Examples:
  muster schedule list
  muster schedule list --json")]
    List,
    /// Remove a schedule. A job that it has started goes on
    #[command(after_help = "Examples:
  muster schedule rm nightly")]
    Rm {
        name: Name,
    },
}

/// Have the hub submit a job file in your name, whenever a cron expression comes due
///
/// The file is read and checked now. A repository with a remote is fetched afresh for each run. A run is skipped while
/// the last one's job has not ended. Runs that are missed while the hub is down come to one, when it is back.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster schedule add nightly --cron '30 2 * * *' --file job.toml
  muster schedule add triage --cron '0 9 * * MON-FRI' --time-zone Europe/Berlin --file triage.toml")]
pub(crate) struct Add {
    name: Name,
    /// Minute, hour, day, month and weekday; or @hourly, @daily, @weekly or @monthly
    #[arg(long, value_name = "EXPRESSION")]
    cron: String,
    /// The job file, or `-` for standard input
    #[arg(short, long)]
    file: PathBuf,
    /// As in Europe/Berlin or UTC [default: this machine's]
    #[arg(long, value_name = "NAME")]
    time_zone: Option<String>,
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        match self {
            Self::Add(add) => add.run(&context).await,
            Self::List => {
                let listed = context.hub().await?.schedules().list(ListSchedulesRequest {}).await?;
                let schedules = listed.into_inner().schedules;
                if context.json {
                    return output::json(&schedules.iter().map(json::Schedule::value).collect()).map(|()| 0);
                }
                let heading = "NAME OWNER CRON ZONE NEXT LAST-JOB SKIPPED LAST-ERROR";
                let hint = "no schedules yet; `muster schedule add` makes one";
                output::listing(heading, schedules.iter().map(row).collect(), hint).map(|()| 0)
            }
            Self::Rm { name } => {
                let request = RemoveScheduleRequest { name: name.to_string() };
                context.hub().await?.schedules().remove(request).await?;
                output::either(context.json, &json!({"name": name}), &format!("removed {name}"))
            }
        }
    }
}

impl Add {
    async fn run(self, context: &Context) -> Result<u8> {
        let time_zone = self.time_zone.map_or_else(own_time_zone, Ok)?;
        Timetable::new(&self.cron, &time_zone)?.first_after(Timestamp::now())?;
        let options = input::job_file(&self.file)?;
        let specs = options.specs()?;
        require!(options.after.is_none(), "a schedule cannot follow a job; take `after` out of the file");
        require!(
            options.attach.is_empty(),
            "a schedule keeps no files; commit them, and take `attach` out of the file"
        );
        require!(!options.dirty, "a schedule cannot see your checkout; take `dirty` out of the file");
        let client = context.hub_or_first().await?;
        let (mut source, refresh) = resolve_source(&client, &options).await?;
        crate::checkout::source::add_companions(&client, source.as_mut(), &options.with).await?;
        let (remote_url, remote_ref) = match &refresh {
            Refresh::Remote { url, reference } => (Some(url.clone()), reference.clone()),
            Refresh::Never | Refresh::Target => (None, None),
        };
        let request = AddScheduleRequest {
            name: self.name.into(),
            cron: self.cron,
            time_zone,
            specs: specs.into_iter().map(|spec| JobSpec { source: source.clone(), ..spec }.into()).collect(),
            queue: options.queue,
            remote_url,
            remote_ref,
            from_target: matches!(refresh, Refresh::Target),
        };
        let added = client
            .schedules()
            .add(request)
            .await
            .map_err(|refusal| failure::with_file_location(&options, refusal.into()));
        let schedule = added?.into_inner();
        match (refresh, source) {
            (Refresh::Target, _) => output::say("each run fetches the target branch from the forge"),
            (Refresh::Remote { url, reference }, _) => {
                let reference = reference.as_deref().unwrap_or("the default branch");
                output::say(&format!("each run fetches {reference} of {url}"));
            }
            (Refresh::Never, Some(source)) => output::say(&format!(
                "warning: the checkout has no https or ssh `origin`, so every run starts from commit {}",
                source.commit.short()
            )),
            (Refresh::Never, None) => {}
        }
        let line = format!(
            "added {}; it first runs at {} ({})",
            schedule.name,
            next_run(&schedule),
            schedule.time_zone
        );
        output::either(context.json, &json::Schedule::value(&schedule), &line)
    }
}

/// Where each run gets its commit.
enum Refresh {
    Never,
    Remote { url: String, reference: Option<String> },
    Target,
}

/// The source as it is now. A checkout stands for its `origin`.
async fn resolve_source(client: &Client, options: &Options) -> Result<(Option<Source>, Refresh)> {
    let (mut options, mut author) = (options.clone(), None);
    let place = options.repo.as_deref().unwrap_or(".");
    let folder = Path::new(place.strip_prefix("file://").unwrap_or(place));
    let git = Git::in_folder(folder);
    if !options.no_repo
        && folder.is_dir()
        && let Ok(Some(origin)) = git.ask(&["config", "--local", "--get", "remote.origin.url"]).await
        && url::check_fetchable(&origin).is_ok()
    {
        author = Some(checkout::author(&git, &client.login.name).await);
        options.repo = Some(url::without_login(&origin));
    }
    let (located, warning) = source::locate(&options).await?;
    warning.given().await;
    let refresh = match &located {
        ResolvedSource::Remote { url, reference } => {
            Refresh::Remote { url: url.clone(), reference: reference.clone() }
        }
        ResolvedSource::Target { .. } => Refresh::Target,
        ResolvedSource::Nothing | ResolvedSource::Local { .. } => Refresh::Never,
    };
    let source = located.send(client, options.omit.clone()).await?;
    Ok((source.map(|source| Source { author: author.unwrap_or(source.author), ..source }), refresh))
}

/// On the schedule's own clock.
fn next_run(schedule: &Schedule) -> String {
    let zone = TimeZone::get(&schedule.time_zone).unwrap_or(TimeZone::UTC);
    schedule
        .next_run
        .and_then(json::time)
        .map_or("stopped".to_owned(), |next| next.to_zoned(zone).strftime("%F %T %Z").to_string())
}

fn row(schedule: &Schedule) -> Vec<String> {
    vec![
        schedule.name.clone(),
        schedule.owner.clone(),
        schedule.cron.clone(),
        schedule.time_zone.clone(),
        next_run(schedule),
        output::list_or(&schedule.last_jobs, "-"),
        schedule.skipped.to_string(),
        output::or_dash(
            schedule.last_error.as_ref().map(|error| shorten(&one_line(&error.replace('\n', " ")), 200)),
        ),
    ]
}
