//! Where a repository's results go, and whether the hub may put them there.

use crate::Hub;
use crate::repos::forge::{Connection, ForgeError, Outcome, Project, ProjectPath, Route};
use crate::repos::paths::PathPattern;
use crate::repos::rows::RepositoryRow;
use muster_common::base::ids::{BranchName, CommitId, RepositoryId};
use muster_common::job::publish::PublishMode;
use muster_common::require;
use serde::{Deserialize, Serialize};

/// What an admin has set for a repository. This is a stored format: add fields, with defaults.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rules {
    /// The canonical URL on the forge, if the repository's origin is not that.
    pub upstream: Option<String>,
    pub fork: Option<ProjectPath>,
    pub base: Option<BranchName>,
    pub protected: Vec<PathPattern>,
}

pub(crate) struct Destination {
    pub repository: RepositoryId,
    pub rules: Rules,
    pub connection: Connection,
    pub route: Route,
}

impl RepositoryRow {
    /// The hub's tokens are only for repositories that an admin has added.
    fn rules(&self) -> Option<&Rules> {
        self.defaults.as_ref().map(|defaults| &defaults.publishing)
    }

    pub(crate) fn forge_address(&self) -> Option<&str> {
        self.rules()?.upstream.as_deref().or(self.origin.strip_prefix("url:"))
    }
}

impl Hub {
    pub(crate) async fn destination(&self, repository: &RepositoryRow) -> Outcome<Destination> {
        let (Some(rules), Some((connection, path))) = (repository.rules(), self.forges.of(repository).await?)
        else {
            return Err(ForgeError::permanent(match (repository.rules(), repository.forge_address()) {
                (None, _) => {
                    "the hub publishes only for repositories that an admin has added, and for the people on \
                              their lists: muster repo add, muster repo set --user PERSON"
                        .to_owned()
                }
                (_, None) => {
                    "the repository has no remote `origin`; an admin can say where it is on a forge: \
                              muster repo set --upstream URL"
                        .to_owned()
                }
                (_, Some(address)) => format!(
                    "the hub knows no forge for {address}; an admin can add one with `muster forge add URL`, or \
                     give the repository's https address with `muster repo set --upstream URL`"
                ),
            }));
        };
        let target = project(&connection, &path).await?;
        let source = match &rules.fork {
            Some(fork) => project(&connection, fork).await?,
            None => target.clone(),
        };
        let route = Route { target, source };
        Ok(Destination { repository: repository.id.clone(), rules: rules.clone(), connection, route })
    }
}

async fn project(connection: &Connection, path: &ProjectPath) -> Outcome<Project> {
    connection.forge.project(path).await.map_err(|fault| match fault.status() {
        Some(404) => ForgeError::permanent(format!(
            "{} has no repository {path} that {} can see with the hub's token",
            connection.url(),
            connection.account
        )),
        _ => fault,
    })
}

impl Destination {
    pub(crate) async fn check_rights(&self, mode: PublishMode) -> Outcome<()> {
        let Route { target, source } = &self.route;
        for project in [target, source] {
            require!(!project.is_archived, "{} is archived", project.path);
        }
        require!(source.is_fork || !self.route.is_via_fork(), "{} is not a fork", source.path);
        require!(
            target.takes_pulls || mode == PublishMode::Branch,
            "{} has pull requests turned off; turn them on, or publish a branch",
            target.path
        );
        require!(
            source.may_push && self.connection.token_may_push(&source.path).await?,
            "{} may not push to {} with the hub's token; allow that on the forge, or have an admin name a fork: \
             muster repo set --fork OWNER/NAME",
            self.connection.account,
            source.path
        );
        Ok(())
    }

    /// Like [`Self::fetch_target`], with all that a job needs to start there.
    pub(crate) async fn fetch_start(
        &self,
        hub: &Hub,
        asked: Option<&BranchName>,
        omit: &[String],
        caller: &crate::access::people::Principal,
    ) -> Outcome<(BranchName, crate::repos::Fetched)> {
        let (branch, project) = (self.target_branch(asked)?, (&self.connection, &self.route.target.path));
        let fetched = hub
            .repositories
            .fetch_source_from(&self.repository, project, branch, omit, caller, &hub.forges)
            .await?;
        Ok((branch.clone(), fetched.ok_or_else(|| self.no_such_branch(branch))?))
    }

    /// The branch that was asked for, or else the default, and where it is now.
    pub(crate) async fn fetch_target(
        &self,
        hub: &Hub,
        asked: Option<&BranchName>,
    ) -> Outcome<(BranchName, CommitId)> {
        let (branch, path) = (self.target_branch(asked)?, &self.route.target.path);
        let commit = hub.repositories.fetch_branch(&self.repository, &self.connection, path, branch).await?;
        Ok((branch.clone(), commit.ok_or_else(|| self.no_such_branch(branch))?))
    }

    fn target_branch<'a>(&'a self, asked: Option<&'a BranchName>) -> Outcome<&'a BranchName> {
        let Project { path, default_branch, .. } = &self.route.target;
        let branch = asked.or(self.rules.base.as_ref()).or(default_branch.as_ref());
        branch.ok_or_else(|| ForgeError::permanent(format!("{path} has no default branch; give --base")))
    }

    fn no_such_branch(&self, branch: &BranchName) -> ForgeError {
        ForgeError::permanent(format!(
            "{} has no branch `{branch}`; push it, or give another with --base",
            self.route.target.path
        ))
    }
}
