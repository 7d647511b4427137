//! `muster campaign`

use super::{Budget, Caps, about, job_file, note, spent_of};
use crate::Context;
use crate::checkout::repository;
use crate::client::Client;
use crate::submit::input;
use crate::ui::{failure, output};
use anyhow::{Context as _, Result};
use muster_common::base::ids::Name;
use muster_common::base::text::quoted;
use muster_common::base::user_text;
use muster_common::git::url;
use muster_common::json::{self, RunState};
use muster_common::require;
use muster_proto::v1::{Campaign, ListCampaignsRequest, StartCampaignRequest};
use serde_json::json;
use std::path::{Path, PathBuf};

/// Run one job file over many repositories, up to merged pull requests
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Start(Start),
    /// List the campaigns, and how far each has come
    #[command(after_help = "Examples:
  muster campaign list")]
    List,
    /// Show how each repository of a campaign stands
    #[command(after_help = "Examples:
  muster campaign show bump
  muster campaign show bump --json")]
    Show {
        name: Name,
    },
    /// Have a campaign start no job. Those under way go on
    #[command(after_help = "Examples:
  muster campaign pause bump")]
    Pause {
        name: Name,
    },
    /// Let a campaign go on. Earlier failures no longer count
    #[command(after_help = "Examples:
  muster campaign resume bump
  muster campaign resume bump --budget 300")]
    Resume {
        name: Name,
        #[command(flatten)]
        budget: Budget,
    },
    /// End a campaign, and cancel its jobs. Its pull requests stay open
    #[command(after_help = "Examples:
  muster campaign cancel bump")]
    Cancel {
        name: Name,
    },
    /// Forget a campaign that is done or cancelled. Its jobs stay
    #[command(after_help = "Examples:
  muster campaign rm bump")]
    Rm {
        name: Name,
    },
}

/// Have the hub run a job file in your name on each repository's target branch
///
/// It tries a few first, then goes on at its pace, and pauses if too many fail or the budget is spent. Each job opens
/// a pull request unless the file has another `publish`. Reviews, failed checks and conflicts there start follow-ups.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster campaign start bump --file job.toml --repo https://example.com/team/app https://example.com/team/api
  muster campaign start bump --file job.toml --repos-from repositories.txt --budget 500")]
pub(crate) struct Start {
    name: Name,
    /// The job file, or `-` for standard input
    #[arg(short, long)]
    file: PathBuf,
    /// A URL, a checkout, or an id from `muster repo list`
    #[arg(long, value_name = "REPO", num_args = 1.., required_unless_present = "repos_from")]
    repo: Vec<String>,
    /// A file with one of those on each line. `#` starts a comment
    #[arg(long, value_name = "FILE")]
    repos_from: Option<PathBuf>,
    /// Try this many repositories before the rest [default: 3]
    #[arg(long, value_name = "N")]
    first: Option<u32>,
    /// Start at most this many in an hour [default: 100]
    #[arg(long, value_name = "N")]
    pace: Option<u32>,
    /// Pause once more than this share of the jobs has failed [default: 25]
    #[arg(long, value_name = "PERCENT", value_parser = |text: &str| text.trim_end_matches('%').parse::<u32>())]
    max_failures: Option<u32>,
    #[command(flatten)]
    caps: Caps,
}

fn listed_in(path: &Path) -> Result<Vec<String>> {
    let text =
        user_text::plain(&path.display().to_string(), &input::bytes_of(path, "the list of repositories")?)?;
    let lines = text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default().trim());
    Ok(lines.filter(|line| !line.is_empty()).map(str::to_owned).collect())
}

impl Start {
    async fn send(self, client: &Client) -> Result<Campaign> {
        let Self { name, file, mut repo, repos_from, first, pace, max_failures, caps } = self;
        let is_input = |path: &Path| path == input::STANDARD_INPUT;
        require!(
            !(is_input(&file) && repos_from.as_deref().is_some_and(is_input)),
            "standard input can hold the job file or the list, not both"
        );
        let ((file, options), mut repositories) = (job_file(&file)?, Vec::new());
        repo.extend(repos_from.as_deref().map(listed_in).transpose()?.into_iter().flatten());
        for given in repo {
            // The canonical spelling, so that no password leaves this machine.
            let named = match url::is_remote(&given) && !Path::new(&given).exists() {
                true => url::check_fetchable(&given)
                    .map(|canonical| format!("https://{canonical}"))
                    .map_err(Into::into),
                false => repository::resolve(client, Some(&given)).await,
            };
            repositories.push(named.with_context(|| quoted(&url::without_login(&given)))?);
        }
        let request = StartCampaignRequest {
            name: name.into(),
            repositories,
            file: Some(file),
            caps: Some(caps.into()),
            first,
            pace,
            max_failures,
        };
        let started = client.campaigns().start(request).await;
        Ok(started.map_err(|refusal| failure::with_file_location(&options, refusal.into()))?.into_inner())
    }
}

/// As in "12 waiting, 3 open, 5 merged".
fn progress(campaign: &Campaign) -> String {
    let mut counts = Vec::from_iter(&campaign.counts);
    counts.sort_by_key(|(state, _)| state.parse::<RunState>().ok());
    Vec::from_iter(counts.iter().map(|(state, count)| format!("{count} {state}"))).join(", ")
}

fn show(campaign: &Campaign) -> Result<()> {
    output::fields([
        ("name", Some(campaign.name.clone())),
        ("owner", Some(campaign.owner.clone())),
        ("state", Some(campaign.state.clone())),
        ("reason", campaign.reason.clone()),
        ("spent", Some(spent_of(campaign.spent, campaign.caps))),
        ("repositories", Some(progress(campaign))),
    ])?;
    let rows = campaign.repositories.iter().map(|run| {
        vec![
            run.repository_name.clone(),
            run.state.clone(),
            output::or_dash(run.job.as_ref()),
            output::or_dash(run.url.as_ref()),
            note(run.reason.as_ref()),
        ]
    });
    output::line("")?;
    output::listing(
        "REPOSITORY STATE JOB PULL-REQUEST NOTE",
        rows.collect(),
        "its repositories have been removed",
    )
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let mut hub = client.campaigns();
        let campaign = match self {
            Self::Start(start) => start.send(&client).await?,
            Self::List => {
                let campaigns = hub.list(ListCampaignsRequest {}).await?.into_inner().campaigns;
                if context.json {
                    return output::json(&campaigns.iter().map(json::Campaign::value).collect()).map(|()| 0);
                }
                let row = |one: &Campaign| {
                    vec![
                        one.name.clone(),
                        one.owner.clone(),
                        one.state.clone(),
                        spent_of(one.spent, one.caps),
                        progress(one),
                        note(one.reason.as_ref()),
                    ]
                };
                let hint = "no campaigns yet; `muster campaign start` makes one";
                return output::listing(
                    "NAME OWNER STATE SPENT REPOSITORIES NOTE",
                    campaigns.iter().map(row).collect(),
                    hint,
                )
                .map(|()| 0);
            }
            Self::Show { name } => {
                let campaign = hub.get(about(&name, None)).await?.into_inner();
                return if context.json {
                    output::json(&json::Campaign::value(&campaign))
                } else {
                    show(&campaign)
                }
                .map(|()| 0);
            }
            Self::Pause { name } => hub.pause(about(&name, None)).await?.into_inner(),
            Self::Resume { name, budget } => hub.resume(about(&name, Some(budget))).await?.into_inner(),
            Self::Cancel { name } => hub.cancel(about(&name, None)).await?.into_inner(),
            Self::Rm { name } => {
                hub.remove(about(&name, None)).await?;
                return output::either(context.json, &json!({"name": name}), &format!("removed {name}"));
            }
        };
        let (name, state) = (&campaign.name, &campaign.state);
        let line = format!(
            "{name} is {state}: {}; `muster campaign show {name}` has each repository",
            progress(&campaign)
        );
        output::either(context.json, &json::Campaign::value(&campaign), &line)
    }
}
