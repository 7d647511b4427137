//! Fetches a job's source from a URL.

use super::Repositories;
use super::addresses::NamedAddresses;
use super::clone::{Login, ScratchClone};
use super::lfs_client::Http;
use crate::access::people::Principal;
use crate::storage::db::StoreError;
use anyhow::Result;
use muster_common::base::ids::{BranchName, CommitId, RepositoryId};
use muster_common::base::text::shorten;
use muster_common::git::refs::{self, SourceRefs};
use muster_common::git::url;
use muster_common::{Error, Wording, describe};

/// A source that the hub now has.
pub(crate) struct Fetched {
    pub repository: RepositoryId,
    pub commit: CommitId,
    pub refs: SourceRefs,
}

/// One fetch of a source, and who it is for.
pub(super) struct Fetch<'a> {
    pub id: &'a RepositoryId,
    pub clone: ScratchClone<'a>,
    pub http: Http<'a>,
    pub omit: &'a [String],
    pub caller: &'a Principal,
}

impl Repositories {
    /// Pins `reference`, or the remote's default branch, to a commit that the hub then has.
    pub(crate) async fn fetch_remote(
        &self,
        url: &str,
        reference: Option<&str>,
        omit: &[String],
        caller: &Principal,
    ) -> Result<Fetched, Error> {
        let canonical = url::check_fetchable(url)?;
        let id = &self.find_or_add(format!("url:{canonical}"), &caller.name).await?;
        let repository = self.repository(id).await?;
        let is_trusted =
            repository.as_ref().is_some_and(|found| found.defaults.is_some()) || caller.is_admin();
        let forge = match &repository {
            Some(repository) => self.forges.of(repository, false).await?,
            None => None,
        };
        let mut named = NamedAddresses::read(self).await?;
        let (url, login, hint) = match &forge {
            Some((forge, project)) => (forge.git_url(project), Login::Forge(forge), ""),
            None if is_trusted => {
                named.add(&canonical);
                (
                    url.to_owned(),
                    Login::Own,
                    " The hub uses a token from `muster forge add` only where an admin has run `muster repo add`.",
                )
            }
            None => (
                url.to_owned(),
                Login::Anonymous,
                " The hub uses its own credentials only where an admin has run `muster repo add`.",
            ),
        };
        let mut fetch = Fetch {
            id,
            clone: self.scratch_clone(id, &url, login).await?,
            http: Http::new(&self.forges, named),
            omit,
            caller,
        };
        let fetched = async {
            let mut target = None;
            if let Some(branch) = fetch.clone.connect(&fetch.http).await? {
                target = fetch.clone.fetch_branch(&branch, true).await?.map(|tip| (branch, tip));
            }
            let commit = match (reference, &target) {
                (None, Some((_, tip))) => tip.clone(),
                _ => fetch.clone.fetch(reference.unwrap_or("HEAD")).await?,
            };
            anyhow::Ok((commit, target))
        };
        let (commit, target) = fetched.await.map_err(|error| {
            let cause = forge.iter().fold(describe(&error), |said, (forge, _)| forge.without_token(&said));
            let cause = shorten(&cause, 1200);
            let step = |key| format!("Check the URL and {key}, or run the job from a clone.{hint}");
            Error::refused(format!("the hub cannot fetch {canonical}: {cause}"))
                .hint_below(Wording::new(step("`ref`"), step("--ref")))
        })?;
        self.complete(&fetch, commit, target).await
    }

    /// Adds a commit that the clone has fetched, with all that a job needs beside it.
    pub(super) async fn complete(
        &self,
        fetch: &Fetch<'_>,
        commit: CommitId,
        target: Option<(BranchName, CommitId)>,
    ) -> Result<Fetched, Error> {
        let (id, git) = (fetch.id, &fetch.clone.git);
        for tip in target.iter().map(|(_, tip)| tip).filter(|tip| **tip != commit).chain([&commit]) {
            self.import(id, git, tip).await?;
        }
        let mut tags = None;
        if let Some((object, file)) =
            refs::list_tags(git, &commit, &self.blobs.incoming()).await.map_err(StoreError::failed)?
        {
            self.add_lfs(id, tags.insert(object), file).await?;
        }
        self.fetch_parts(fetch, &commit).await?;
        let url = url::canonical(&fetch.clone.url).map(|canonical| format!("https://{canonical}"));
        Ok(Fetched { repository: id.clone(), commit, refs: SourceRefs { target, tags, url } })
    }
}

impl ScratchClone<'_> {
    /// Makes the first request, and returns the remote's default branch. Each redirect is checked as the URL was.
    pub(super) async fn connect(&mut self, http: &Http<'_>) -> Result<Option<BranchName>> {
        self.pin(&http.named).await?;
        match self.default_branch().await {
            Err(error)
                if matches!(self.login, Login::Anonymous)
                    && error.to_string().contains("returned error: 30") =>
            {
                self.url = http.new_place_of(&self.url).await?;
                self.pin(&http.named).await?;
                self.default_branch().await
            }
            branch => branch,
        }
    }
}
