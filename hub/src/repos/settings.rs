//! What an admin sets for a repository.

use super::Repositories;
use super::destination::Rules;
use super::rows::RepositoryRow;
use crate::access::audit::{AuditTarget, valid_word};
use crate::access::policy::{list, replaced};
use crate::access::{Action, Actor, Resource, authorize};
use muster_common::Error;
use muster_common::base::ids::{Name, RepositoryId, SecretName};
use muster_common::base::wire::{self};
use muster_common::git::url;
use muster_common::job::publish::PublishMode;
use muster_common::network::Selector;
use muster_proto::v1::{self as proto};
use serde::{Deserialize, Serialize};

/// What every job of a repository gets. This is a stored format: add fields, with defaults.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Defaults {
    #[serde(default)]
    pub allow_build: bool,
    pub allow: Vec<Selector>,
    pub setup_allow: Vec<Selector>,
    pub secrets: Vec<SecretName>,
    pub setup_secrets: Vec<SecretName>,
    pub publishing: Rules,
}

impl From<RepositoryRow> for proto::Repository {
    fn from(row: RepositoryRow) -> Self {
        let (name, added, defaults) = (row.name(), row.defaults.is_some(), row.defaults.unwrap_or_default());
        Self {
            name,
            follow_up: defaults.publishing.follow_up,
            id: row.id.into(),
            origin: row.origin,
            added,
            team: row.team.map(String::from),
            allow_build: defaults.allow_build,
            users: wire::strings(row.users),
            allow: wire::strings(defaults.allow),
            setup_allow: wire::strings(defaults.setup_allow),
            secrets: wire::strings(defaults.secrets),
            setup_secrets: wire::strings(defaults.setup_secrets),
            upstream: defaults.publishing.upstream,
            fork: defaults.publishing.fork.map(|fork| fork.to_string()),
            base: defaults.publishing.base.map(String::from),
            protected: wire::strings(defaults.publishing.protected),
        }
    }
}

/// The same for one value, which an empty text unsets.
fn changed<T>(
    old: Option<T>,
    new: Option<String>,
    parse: impl Fn(&str) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    new.map_or(Ok(old), |new| (!new.is_empty()).then(|| parse(&new)).transpose())
}

fn canonical(text: &str) -> Result<String, Error> {
    let url = url::canonical(text).filter(|url| url.len() <= 2048);
    url.ok_or_else(|| Error::invalid("--upstream takes a URL, as in https://git.example.com/team/app"))
}

/// These would lend a team the hub's own credentials for any repository, or root on nodes that teams share.
fn check_is_for_team_admins(request: &proto::SetRepositoryRequest) -> Result<(), Error> {
    let reserved = [
        ("team", request.team.is_some()),
        ("upstream", request.upstream.is_some()),
        ("fork", request.fork.is_some()),
        ("allow_build", request.allow_build == Some(true)),
    ];
    let Some((key, _)) = reserved.into_iter().find(|(_, is_given)| *is_given) else { return Ok(()) };
    Err(Error::denied(format!("only an admin of the hub may set a repository's `{key}`"))
        .hint("ask one")
        .in_field(key))
}

impl Repositories {
    pub(crate) async fn list(&self, caller: &Actor) -> Result<Vec<proto::Repository>, Error> {
        authorize(caller, Action::ReadFleet, Resource::Hub)?;
        let all = self.all().await?.into_iter();
        Ok(all.filter(|row| caller.may(Action::ReadRepository, row)).map(Into::into).collect())
    }

    pub(crate) async fn set_repository(
        &self,
        caller: &Actor,
        request: proto::SetRepositoryRequest,
    ) -> Result<proto::Repository, Error> {
        let target = {
            AuditTarget::valid::<RepositoryId>(&request.id)
                .with_new::<Name>("users", &request.users)
                .with_new::<Selector>("allow", &request.allow)
                .with_new::<Selector>("setup_allow", &request.setup_allow)
                .with_new::<SecretName>("secrets", &request.secrets)
                .with_new::<SecretName>("setup_secrets", &request.setup_secrets)
                .with_new::<String>("protected", &request.protected)
                .with("allow_build", request.allow_build)
                .with("follow_up", request.follow_up)
                .with(
                    "upstream",
                    request.upstream.as_deref().map(|given| url::canonical(given).unwrap_or_default()),
                )
                .with("fork", request.fork.as_ref())
                .with("base", request.base.as_ref())
                .with(
                    "team",
                    request
                        .team
                        .as_deref()
                        .map(|team| valid_word(team).map(String::from).unwrap_or_default()),
                )
        };
        caller
            .audited(Action::SetRepository, target, async move {
                let row = self.repository_for(caller, Action::SetRepository, &request.id).await?;
                if !caller.is_admin() {
                    check_is_for_team_admins(&request)?;
                }
                let team = changed(row.team.clone(), request.team, str::parse)?;
                if let Some(team) = &team {
                    self.people.check_team(team).await?;
                }
                let (policy, mut defaults) = (self.policy.current().await?, row.defaults.unwrap_or_default());
                for (selectors, given) in
                    [(&mut defaults.allow, request.allow), (&mut defaults.setup_allow, request.setup_allow)]
                {
                    if let Some(given) = given {
                        *selectors = list(&given.words)?;
                        policy.pick_all(selectors, caller.is_admin())?;
                    }
                }
                defaults.allow_build = request.allow_build.unwrap_or(defaults.allow_build);
                defaults.secrets = replaced(defaults.secrets, request.secrets)?;
                defaults.setup_secrets = replaced(defaults.setup_secrets, request.setup_secrets)?;
                let names_a_place = [&request.upstream, &request.fork, &request.base]
                    .into_iter()
                    .flatten()
                    .any(|new| !new.is_empty());
                let rules = defaults.publishing;
                defaults.publishing = Rules {
                    upstream: changed(rules.upstream, request.upstream, canonical)?,
                    fork: changed(rules.fork, request.fork, str::parse)?,
                    base: changed(rules.base, request.base, str::parse)?,
                    protected: replaced(rules.protected, request.protected)?,
                    follow_up: request.follow_up.unwrap_or(rules.follow_up),
                };
                if names_a_place {
                    let (id, origin) = (row.id.clone(), row.origin);
                    let as_asked = RepositoryRow {
                        id,
                        origin,
                        folder: None,
                        defaults: Some(defaults.clone()),
                        users: Vec::new(),
                        team: None,
                    };
                    let destination = self.destination(&as_asked).await?;
                    destination.check_rights(PublishMode::Branch).await?;
                    destination.fetch_target(self, None).await?;
                }
                // The admin stays on the list, or their own jobs would start a separate repository without these defaults.
                let admin = caller.is_admin().then(|| caller.name.clone());
                // Whoever stayed on the list would keep the repository after leaving its new team.
                let kept = if team.is_some() && team != row.team { Vec::new() } else { row.users };
                let users = Vec::from_iter(replaced(kept, request.users)?.into_iter().chain(admin));
                self.save_settings(&row.id, &defaults, &users, team.as_ref()).await?;
                self.people.announce_revocation();
                Ok(self.usable_repository(caller, row.id.as_str()).await?.into())
            })
            .await
    }
}
