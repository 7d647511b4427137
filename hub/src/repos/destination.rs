//! Where a repository's results go, and whether the hub may put them there.

use crate::repos::Repositories;
use crate::repos::forge::{Connection, Project, ProjectPath, Route, http_status};
use crate::repos::paths::PathPattern;
use crate::repos::rows::RepositoryRow;
use muster_common::base::ids::{BranchName, CommitId, RepositoryId};
use muster_common::job::publish::PublishMode;
use muster_common::{Error, Wording, refuse_unless, wording};
use serde::{Deserialize, Serialize};

/// What an admin has set for a repository. This is a stored format: add fields, with defaults.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rules {
    /// The canonical URL on the forge, if the repository's origin is not that.
    pub upstream: Option<String>,
    pub fork: Option<ProjectPath>,
    pub base: Option<BranchName>,
    pub protected: Vec<PathPattern>,
    /// Whether feedback starts a follow-up even for a job that a person submitted.
    #[serde(default)]
    pub follow_up: bool,
}

pub(crate) struct Destination {
    pub repository: RepositoryId,
    pub rules: Rules,
    pub connection: Connection,
    pub route: Route,
}

impl RepositoryRow {
    /// The hub's tokens are only for repositories that an admin has added.
    pub(crate) fn rules(&self) -> Option<&Rules> {
        self.defaults.as_ref().map(|defaults| &defaults.publishing)
    }

    pub(crate) fn forge_address(&self) -> Option<&str> {
        self.rules()?.upstream.as_deref().or(self.origin.strip_prefix("url:"))
    }
}

impl Repositories {
    pub(crate) async fn destination(&self, repository: &RepositoryRow) -> Result<Destination, Error> {
        self.connect(repository, false).await
    }

    /// For work that nobody waits for. Its calls give way to others as the forge's rate limit comes near.
    pub(crate) async fn destination_to_poll(&self, repository: &RepositoryRow) -> Result<Destination, Error> {
        self.connect(repository, true).await
    }

    /// Refuses, without a call to any forge, a repository that the hub cannot publish to.
    pub(crate) async fn check_has_forge(&self, repository: &RepositoryRow) -> Result<(), Error> {
        match self.forges.row_of(repository).await? {
            Some(_) => Ok(()),
            None => Err(no_forge(repository)),
        }
    }

    async fn connect(&self, repository: &RepositoryRow, is_polling: bool) -> Result<Destination, Error> {
        let (Some(rules), Some((connection, path))) =
            (repository.rules(), self.forges.of(repository, is_polling).await?)
        else {
            return Err(no_forge(repository).in_field("publish"));
        };
        refuse_unless!(
            rules.fork.is_none() || !connection.is_app,
            "an App's token opens one repository, so it cannot publish through a fork; `muster repo set --clear fork` unsets that"
        );
        let target = project(&connection, &path).await?;
        let source = match &rules.fork {
            Some(fork) => project(&connection, fork).await?,
            None => target.clone(),
        };
        let route = Route { target, source };
        Ok(Destination { repository: repository.id.clone(), rules: rules.clone(), connection, route })
    }
}

fn no_forge(repository: &RepositoryRow) -> Error {
    match (repository.rules(), repository.forge_address()) {
        (None, _) => {
            let why = "the hub publishes only for repositories that an admin has added, and for the people on their lists";
            Error::refused(Wording::new(
                why,
                format!("{why}: muster repo add, muster repo set --user PERSON"),
            ))
        }
        (_, None) => Error::refused("the repository has no remote `origin` on a forge")
            .hint(Wording::command("an admin can say where it is on a forge", "repo set", "--upstream URL")),
        (_, Some(address)) => {
            let step = "an admin can add one with `muster forge add URL`, or give the repository's https address with";
            Error::refused(format!("the hub knows no forge for {address}")).hint(Wording::new(
                format!("{step} `muster repo set`"),
                format!("{step} `muster repo set --upstream URL`"),
            ))
        }
    }
}

async fn project(connection: &Connection, path: &ProjectPath) -> Result<Project, Error> {
    connection.forge.project(path).await.map_err(|fault| match http_status(&fault) {
        Some(404) => Error::refused(format!(
            "{} has no repository {path} that {} can see with the hub's token",
            connection.url(),
            connection.account
        )),
        _ => fault,
    })
}

impl Destination {
    pub(crate) async fn check_rights(&self, mode: PublishMode) -> Result<(), Error> {
        let Route { target, source } = &self.route;
        for project in [target, source] {
            refuse_unless!(!project.is_archived, "{} is archived", project.path);
        }
        refuse_unless!(source.is_fork || !self.route.is_via_fork(), "{} is not a fork", source.path);
        refuse_unless!(
            target.takes_pulls || mode == PublishMode::Branch,
            "{} has pull requests turned off; turn them on, or publish a branch",
            target.path
        );
        if !source.may_push || !self.connection.token_may_push(&source.path).await? {
            let why =
                format!("{} may not push to {} with the hub's token", self.connection.account, source.path);
            let step = "allow that on the forge, or have an admin name a fork";
            return Err(Error::refused(why).hint(Wording::command(step, "repo set", "--fork OWNER/NAME")));
        }
        Ok(())
    }

    /// Like [`Self::fetch_target`], with all that a job needs to start there.
    pub(crate) async fn fetch_start(
        &self,
        repositories: &Repositories,
        asked: Option<&BranchName>,
        omit: &[String],
        caller: &crate::access::people::Principal,
    ) -> Result<(BranchName, crate::repos::Fetched), Error> {
        let (branch, project) = (self.target_branch(asked)?, (&self.connection, &self.route.target.path));
        let fetched = repositories.fetch_source_from(&self.repository, project, branch, omit, caller).await?;
        Ok((branch.clone(), fetched.ok_or_else(|| self.no_such_branch(branch))?))
    }

    /// The branch that was asked for, or else the default, and where it is now.
    pub(crate) async fn fetch_target(
        &self,
        repositories: &Repositories,
        asked: Option<&BranchName>,
    ) -> Result<(BranchName, CommitId), Error> {
        let (branch, path) = (self.target_branch(asked)?, &self.route.target.path);
        let commit = repositories.fetch_branch(&self.repository, &self.connection, path, branch).await?;
        Ok((branch.clone(), commit.ok_or_else(|| self.no_such_branch(branch))?))
    }

    fn target_branch<'a>(&'a self, asked: Option<&'a BranchName>) -> Result<&'a BranchName, Error> {
        let Project { path, default_branch, .. } = &self.route.target;
        let branch = asked.or(self.rules.base.as_ref()).or(default_branch.as_ref());
        branch.ok_or_else(|| Error::refused(wording!([base], "{path} has no default branch; give {base}")))
    }

    fn no_such_branch(&self, branch: &BranchName) -> Error {
        Error::refused(wording!(
            [base],
            "{} has no branch `{branch}`; push it, or give another with {base}",
            self.route.target.path
        ))
    }
}
