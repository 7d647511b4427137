//! Finds the job that a person means by `last`, a branch's name, or the start of an id in any letter case.

use super::Checkout;
use crate::client::Client;
use crate::ui::output;
use anyhow::{Result, bail};
use muster_common::base::ids;
use muster_common::git::url;
use muster_common::job::Job;

use muster_proto::v1::ListJobsRequest;
use muster_proto::v1::open_request::Identity;
use std::io::IsTerminal;
use std::path::Path;

/// What a person has typed for a job. Its text is private, so that no command can send it unread.
#[derive(Clone)]
pub(crate) struct JobName(String);

impl From<String> for JobName {
    fn from(typed: String) -> Self {
        Self(ids::typed_id(&typed))
    }
}

impl JobName {
    /// What the hub takes as its id, for a command that changes the job, builds on it or enters it.
    pub(crate) async fn id(&self, client: &Client) -> Result<String> {
        self.id_in(client, Path::new(".")).await
    }

    /// The same, with `last` taken from the repository at that path.
    pub(crate) async fn id_in(&self, client: &Client, folder: &Path) -> Result<String> {
        ids::check_long_enough_to_act(&self.0)?;
        self.find(client, folder).await
    }

    /// For a command that only reads, and so may take one character.
    pub(crate) async fn id_to_read(&self, client: &Client) -> Result<String> {
        self.find(client, Path::new(".")).await
    }

    async fn find(&self, client: &Client, folder: &Path) -> Result<String> {
        if !self.0.trim().eq_ignore_ascii_case("last") {
            return Ok(self.0.clone());
        }
        let id = last(client, folder).await?;
        if std::io::stderr().is_terminal() {
            output::say(&format!("`last` is job {id}"));
        }
        Ok(id)
    }
}

/// Outside any repository it is the caller's newest job of all.
async fn last(client: &Client, folder: &Path) -> Result<String> {
    let repositories = match Checkout::around(folder).await? {
        Some(checkout) => Some(repositories_of(client, &checkout).await?),
        None => None,
    };

    if repositories.as_ref().is_none_or(|ids| !ids.is_empty()) {
        let submitter = Some(client.login.name.to_string());
        let request = ListJobsRequest {
            submitter,
            repositories: repositories.clone().unwrap_or_default(),
            ..Default::default()
        };
        let mut jobs = client.jobs().list(request).await?.into_inner();
        while let Some(job) = jobs.message().await? {
            let job = Job::try_from(job)?;
            if !job.is_the_hubs_own() {
                return Ok(job.id.into());
            }
        }
    }
    let place = if repositories.is_some() { " in this repository" } else { "" };
    bail!("`last` is your newest job{place}, and you have none; `muster jobs` lists all that you may see")
}

/// The ids of the repositories that a path, a URL, a name or the start of an id stands for.
pub(crate) async fn repositories_named(client: &Client, typed: &str) -> Result<Vec<String>> {
    let found = if Path::new(typed).is_dir()
        && let Some(checkout) = Checkout::around(Path::new(typed)).await?
    {
        repositories_of(client, &checkout).await?
    } else {
        let (origin, lower) = (url::canonical(typed).map(|url| format!("url:{url}")), typed.to_lowercase());
        let mut all = client.all_repositories().await?;
        all.retain(|one| {
            let name = one.name.to_lowercase();
            Some(&one.origin) == origin.as_ref()
                || name == lower
                || name.ends_with(&format!("/{lower}"))
                || (lower.len() > 2 && one.id.starts_with(&lower))
        });
        all.into_iter().map(|one| one.id).collect()
    };
    anyhow::ensure!(
        !found.is_empty(),
        "the hub has no such repository of yours; `muster repo list` shows them"
    );
    Ok(found)
}

/// It only looks, whereas opening a repository on the hub would make one.
async fn repositories_of(client: &Client, checkout: &Checkout) -> Result<Vec<String>> {
    let Ok(head) = checkout.resolve(None).await else { return Ok(Vec::new()) };
    let origin = match checkout.identity(&head).await? {
        Identity::RemoteUrl(address) => format!("url:{}", url::canonical(&address).unwrap_or_default()),
        Identity::RootCommit(commit) => format!("root:{commit}"),
    };
    let all = client.all_repositories().await?.into_iter();
    Ok(all.filter(|repository| repository.origin == origin).map(|repository| repository.id).collect())
}
