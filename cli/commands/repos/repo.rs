//! `muster repo`

use crate::Context;
use crate::checkout::repository::{open, resolve};
use crate::client::{Client, words, words_if_any};
use crate::ui::output;
use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use muster_common::base::ids::{BranchName, Name, SecretName};
use muster_common::git::url;
use muster_common::network::Selector;
use muster_common::{json, require};
use muster_proto::v1::{RemoveRepositoryRequest, Repository, SetRepositoryRequest};

/// Set who may use a repository, and what its jobs get by default
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Add a repository. The hub then fetches it with its own credentials, for all of its users (admins only)
    #[command(after_help = "Examples:
  muster repo add
  muster repo add https://example.com/team/app.git")]
    Add {
        /// [default: the checkout you are in]
        #[arg(value_name = "PATH|URL")]
        repo: Option<String>,
    },
    /// List the repositories that you may use
    #[command(after_help = "Examples:
  muster repo list")]
    List,
    Set(Box<Set>),
    /// Erase a repository from the hub and the nodes, with all of its jobs
    ///
    /// This cannot be undone. It is for admins, and for the only user of a repository that no admin has added.
    #[command(after_help = "Examples:
  muster repo rm 9xq2")]
    Rm {
        /// A path, a URL, or the start of an id from `muster repo list`
        repo: String,
    },
}

/// Set a repository's users and defaults, adding it if need be (admins only)
///
/// Each list that is given replaces the old one, and the others stay as they are.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster repo set --allow api.example.com --secret API_KEY --user ci
  muster repo set https://example.com/team/app.git --setup-allow @packages --setup-secret REGISTRY_TOKEN
  muster repo set --fork bots/app --base develop --protect /deploy
  muster repo set 9xq2 --clear allow --clear secret")]
pub(crate) struct Set {
    /// A path, a URL, or the start of an id from `muster repo list` [default: the checkout you are in]
    repo: Option<String>,
    /// Let every job reach this
    #[arg(long, value_name = "RULE|@GROUP")]
    allow: Vec<Selector>,
    /// Let setup steps reach this
    #[arg(long, value_name = "RULE|@GROUP")]
    setup_allow: Vec<Selector>,
    /// Give this secret to every job whose submitter may use it
    #[arg(long, value_name = "NAME")]
    secret: Vec<SecretName>,
    /// The same, for setup steps alone
    #[arg(long, value_name = "NAME")]
    setup_secret: Vec<SecretName>,
    /// Let nodes build its Dockerfiles. A build runs as root with the engine's network, outside any job's confinement
    #[arg(long)]
    allow_build: bool,
    /// Take that back
    #[arg(long, conflicts_with = "allow_build")]
    no_allow_build: bool,
    /// Start a follow-up for a review, a failed check or a conflict on any of its jobs' pull requests
    #[arg(long)]
    follow_up: bool,
    /// Do so only for the jobs of triggers and campaigns
    #[arg(long, conflicts_with = "follow_up")]
    no_follow_up: bool,
    /// Who may run jobs on it and read its objects. You stay on the list
    #[arg(long, value_name = "PERSON")]
    user: Vec<Name>,
    /// Give it to this team, whose members then take the place of its users. The team's admins can set the rest,
    /// except --upstream, --fork and --allow-build
    #[arg(long, value_name = "NAME")]
    team: Option<Name>,
    /// Its https address on a forge, if its remote `origin` is not that
    #[arg(long, value_name = "URL", value_parser = NonEmptyStringValueParser::new())]
    upstream: Option<String>,
    /// Push results to this fork, and open pull requests from there
    #[arg(long, value_name = "OWNER/NAME", value_parser = NonEmptyStringValueParser::new())]
    fork: Option<String>,
    /// The target of its pull requests [default: the forge's default branch]
    #[arg(long, value_name = "BRANCH")]
    base: Option<BranchName>,
    /// Hold a result that changes this, as well as CI workflows and .muster.toml. Written as in a .gitignore
    #[arg(long, value_name = "PATTERN")]
    protect: Vec<String>,
    /// Empty one of these lists, or unset one of these values
    #[arg(long, value_name = "WHAT")]
    clear: Vec<List>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum List {
    Allow,
    SetupAllow,
    Secret,
    SetupSecret,
    User,
    Team,
    Upstream,
    Fork,
    Base,
    Protect,
}

/// The lists that are not empty, by name.
fn defaults(repository: &Repository) -> impl Iterator<Item = (&'static str, String)> {
    let values = [
        ("team", &repository.team),
        ("upstream", &repository.upstream),
        ("fork", &repository.fork),
        ("base", &repository.base),
    ];
    let Repository { allow, setup_allow, secrets, setup_secrets, .. } = repository;
    [
        ("allow", allow),
        ("setup allow", setup_allow),
        ("secrets", secrets),
        ("setup secrets", setup_secrets),
        ("protected", &repository.protected),
    ]
    .into_iter()
    .filter(|(_, list)| !list.is_empty())
    .map(|(name, list)| (name, output::list_or(list, "")))
    .chain(values.into_iter().filter_map(|(name, value)| Some((name, value.clone()?))))
    .chain(repository.allow_build.then(|| ("builds", "allowed".to_owned())))
    .chain(repository.follow_up.then(|| ("follow-ups", "on".to_owned())))
}

fn row(repository: &Repository) -> Vec<String> {
    let defaults: Vec<_> = defaults(repository).map(|(name, list)| format!("{name}: {list}")).collect();
    vec![
        repository.id.clone(),
        repository.origin.clone(),
        if repository.added { "yes" } else { "no" }.to_owned(),
        output::list_or(&repository.users, "-"),
        if defaults.is_empty() { "-".to_owned() } else { defaults.join("; ") },
    ]
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = match self {
            Self::Add { .. } | Self::Set(_) => context.hub_or_first().await?,
            Self::List | Self::Rm { .. } => context.hub().await?,
        };
        let request = match self {
            Self::Add { repo } => {
                SetRepositoryRequest { id: open(&client, repo.as_deref()).await?, ..Default::default() }
            }
            Self::Set(set) => set.request(&client).await?,
            Self::Rm { repo } => {
                let id = resolve(&client, Some(&repo)).await?;
                let known = client.all_repositories().await?;
                let removal = client
                    .policy()
                    .remove_repository(RemoveRepositoryRequest { id: id.clone() })
                    .await?
                    .into_inner();
                if !context.json {
                    output::say(&format!(
                        "removed repository {id}, with {}",
                        muster_common::base::text::count(removal.jobs.len(), "job")
                    ));
                }
                // Somebody who is not on a repository's list gets one of their own, with the same commits.
                let origin = known.iter().find(|one| one.id == id).map(|removed| &removed.origin);
                for other in known.iter().filter(|other| other.id != id && Some(&other.origin) == origin) {
                    output::say(&format!(
                        "warning: repository {0} has the same origin, and stays; `muster repo rm {0}` removes it",
                        other.id
                    ));
                }
                return crate::views::removal::report(&context, &removal);
            }
            Self::List => {
                let repositories = client.all_repositories().await?;
                if context.json {
                    return output::json(&repositories.iter().map(json::Repository::value).collect())
                        .map(|()| 0);
                }
                let hint = "no repositories yet; `muster run` or `muster repo add` makes one";
                let rows = repositories.iter().map(row).collect();
                return output::listing("ID ORIGIN ADDED USERS DEFAULTS", rows, hint).map(|()| 0);
            }
        };
        let repository = client.policy().set_repository(request).await?.into_inner();
        if context.json {
            return output::json(&json::Repository::value(&repository)).map(|()| 0);
        }
        let about = [
            ("id", repository.id.clone()),
            ("origin", repository.origin.clone()),
            ("users", output::list_or(&repository.users, "")),
        ];
        output::fields(
            about.into_iter().chain(defaults(&repository)).map(|(name, text)| (name, Some(text))),
        )?;
        Ok(0)
    }
}

impl Set {
    async fn request(self, client: &Client) -> Result<SetRepositoryRequest> {
        let or_cleared = |list, given: Option<_>| -> Result<_> {
            let is_cleared = self.clear.contains(&list);
            require!(
                !(is_cleared && given.is_some()),
                "a list is both given and named by --clear; leave one out"
            );
            Ok(given.or(is_cleared.then(|| words::<String>(&[]))))
        };
        let or_unset = |what, given: Option<String>| -> Result<_> {
            let is_cleared = self.clear.contains(&what);
            require!(
                !(is_cleared && given.is_some()),
                "a value is both given and named by --clear; leave one out"
            );
            Ok(given.or(is_cleared.then(String::new)))
        };
        // The canonical spelling, so that no password leaves this machine.
        let upstream = self
            .upstream
            .as_ref()
            .map(|given| format!("https://{}", url::canonical(given).unwrap_or(given.clone())));
        let request = SetRepositoryRequest {
            id: String::new(),
            team: or_unset(List::Team, self.team.clone().map(String::from))?,
            allow_build: (self.allow_build || self.no_allow_build).then_some(self.allow_build),
            follow_up: (self.follow_up || self.no_follow_up).then_some(self.follow_up),
            upstream: or_unset(List::Upstream, upstream)?,
            fork: or_unset(List::Fork, self.fork.clone())?,
            base: or_unset(List::Base, self.base.clone().map(String::from))?,
            protected: or_cleared(List::Protect, words_if_any(&self.protect))?,
            users: or_cleared(List::User, words_if_any(&self.user))?,
            allow: or_cleared(List::Allow, words_if_any(&self.allow))?,
            setup_allow: or_cleared(List::SetupAllow, words_if_any(&self.setup_allow))?,
            secrets: or_cleared(List::Secret, words_if_any(&self.secret))?,
            setup_secrets: or_cleared(List::SetupSecret, words_if_any(&self.setup_secret))?,
        };
        require!(
            request != SetRepositoryRequest::default(),
            "nothing to set; `muster repo set --help` lists what can be"
        );
        Ok(SetRepositoryRequest { id: resolve(client, self.repo.as_deref()).await?, ..request })
    }
}
