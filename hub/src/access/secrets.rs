//! The secrets that the hub keeps. A value is decrypted only for the node that runs a job which was granted it.

use crate::access::audit::AuditTarget;
use crate::access::people::{People, Principal};
use crate::access::policy::{Policy, replaced};
use crate::access::secret_rows::SecretRow;
use crate::access::teams::name_in_team;
use crate::access::{Action, Actor, Resource, authorize};
use crate::storage::Db;
use crate::storage::db::{StoreError, StoreResult};
use base64::prelude::*;
use muster_common::base::ids::{Name, SecretName};
use muster_common::base::sealing::SealingKey;
use muster_common::base::wire;
use muster_common::config::settings::Settings;
use muster_common::{Error, require};

use muster_common::job::grant::{Secret, subscription_refusal};
use muster_common::job::spec::JobSpec;
use muster_common::network::{Rule, Selector};
use muster_proto::v1 as proto;
use std::collections::BTreeSet;
use std::sync::Arc;

const MAX_FOR_A_TEAM: usize = 1000;

/// Authenticated with the value, so that editing the database cannot send a secret to another host or team.
fn purpose(team: Option<&Name>, name: &SecretName, hosts: &[Rule]) -> String {
    format!("secret {} for {}", name_in_team(team, name.as_str()), wire::strings(hosts).join(" "))
}

/// The team that a request names. An admin of one team, and not of the hub, can mean no other.
fn team_meant(caller: &Principal, named: Option<String>) -> Result<Option<Name>, Error> {
    match (named, &caller.administered_teams()[..]) {
        (Some(named), _) => Ok(Some(named.parse()?)),
        (None, teams) if teams.is_empty() || caller.is_admin() => Ok(None),
        (None, [only]) => Ok(Some((*only).clone())),
        (None, _) => Err(Error::invalid(muster_common::wording!(
            [team],
            "you are an admin of several teams; name one with {team}"
        ))),
    }
}

fn target(team: &Result<Option<Name>, Error>, name: &str) -> AuditTarget {
    match (team, name.parse::<SecretName>()) {
        (Ok(team), Ok(_)) => AuditTarget::named(name_in_team(team.as_ref(), name)),
        _ => AuditTarget::default(),
    }
}

impl SecretRow {
    fn is_for(&self, person: &Principal) -> bool {
        match &self.team {
            Some(team) => person.submits_for(team),
            None => person.is_admin() || self.users.contains(&person.name),
        }
    }
}

impl From<SecretRow> for proto::Secret {
    fn from(row: SecretRow) -> Self {
        let (hosts, users) = (wire::strings(row.hosts), wire::strings(row.users));
        Self {
            name: row.name.into(),
            hosts,
            users,
            team: row.team.map(String::from),
            node: None,
            updated_at: Some(row.updated_at),
        }
    }
}

pub(crate) struct Secrets {
    pub(super) db: Db,
    pub people: People,
    master_key: Arc<SealingKey>,
    settings: Arc<Settings>,
}

impl Secrets {
    pub(crate) fn new(db: Db, people: People, master_key: Arc<SealingKey>, settings: Arc<Settings>) -> Self {
        Self { db, people, master_key, settings }
    }

    pub(crate) async fn set(
        &self,
        caller: &Actor,
        request: proto::SetSecretRequest,
    ) -> Result<proto::Secret, Error> {
        let team = team_meant(caller, request.team.clone());
        let target = {
            target(&team, &request.name)
                .with_new::<Selector>("hosts", &request.hosts)
                .with_new::<Name>("users", &request.users)
        };
        caller
            .audited(Action::SetSecret, target, async move {
                let team = team?;
                authorize(caller, Action::SetSecret, Resource::Team(team.as_ref()))?;
                let name: SecretName = request.name.try_into()?;
                if self.settings.agents.is_subscription_key(name.as_str()) {
                    return Err(subscription_refusal(&name));
                }
                if self.settings.agents.all().any(|agent| agent.key(name.as_str()).is_some()) {
                    muster_common::job::grant::check_agent_key(&name, &request.value)?;
                }
                let old = self.secret(team.as_ref(), &name).await?;
                if old.is_some() && request.value.is_empty() {
                    return Err(Error::invalid(format!(
                        "the new value is empty, so {name} is left as it was"
                    ))
                    .hint(
                        "give its value on standard input, also to \
             change only its users or hosts",
                    )
                    .in_field("value"));
                }
                // Replacing a value must not quietly turn a key that jobs never see into a variable.
                let (hosts, users) = old.map(|old| (old.hosts, old.users)).unwrap_or_default();
                let hosts = request.hosts.map_or_else(|| wire::strings(hosts), |given| given.words);
                let (secret, users) =
                    (Secret::new(name, request.value, &hosts)?, replaced(users, request.users)?);
                if let Some(team) = &team {
                    require!(users.is_empty(), "a team's secret is for all of its submitters; name no users");
                    self.check_for_team(caller, team, &secret).await?;
                }
                let row = self.seal_and_save(team, secret, users).await?;
                tracing::info!(secret = %row.name, by = %caller.name, "set");
                Ok(row.into())
            })
            .await
    }

    async fn check_for_team(&self, caller: &Principal, team: &Name, secret: &Secret) -> Result<(), Error> {
        self.people.check_team(team).await?;
        let others = self
            .secrets()
            .await?
            .into_iter()
            .filter(|row| row.team.as_ref() == Some(team) && row.name != secret.name);
        require!(
            others.count() < MAX_FOR_A_TEAM,
            "a team has at most {MAX_FOR_A_TEAM} secrets; remove one first"
        );
        // A job reaches the hosts of its secrets, so they must be ones that the caller could allow.
        let hosts = Vec::from_iter(secret.hosts.iter().cloned().map(Selector::Rule));
        let picked = Policy::new(self.db.clone()).current().await?.pick_all(&hosts, caller.is_admin());
        picked.map(drop).map_err(|refusal| refusal.in_field("hosts"))
    }

    async fn seal_and_save(
        &self,
        team: Option<Name>,
        Secret { name, value, hosts }: Secret,
        users: Vec<Name>,
    ) -> StoreResult<SecretRow> {
        let sealed_value = self
            .master_key
            .seal(&purpose(team.as_ref(), &name, &hosts), value.as_bytes())
            .map_err(StoreError::failed)?;
        let row = SecretRow {
            name,
            team,
            sealed_value,
            hosts,
            users,
            updated_at: crate::clock::now().as_millisecond(),
        };
        self.save(&row).await.map(|()| row)
    }

    pub(crate) async fn list(&self, caller: &Actor) -> Result<Vec<proto::Secret>, Error> {
        authorize(caller, Action::ReadFleet, Resource::Hub)?;
        Ok(self
            .secrets()
            .await?
            .into_iter()
            .filter(|row| caller.sees_team(row.team.as_ref()))
            .map(Into::into)
            .collect())
    }

    pub(crate) async fn remove(&self, caller: &Actor, name: &str, team: Option<String>) -> Result<(), Error> {
        let team = team_meant(caller, team);
        let target = target(&team, name);
        let work = async {
            let team = team?;
            authorize(caller, Action::RemoveSecret, Resource::Team(team.as_ref()))?;
            Ok(self.delete(team.as_ref(), &name.parse()?).await?)
        };
        caller.audited(Action::RemoveSecret, target, work).await
    }

    /// `None` if it cannot be decrypted.
    pub(crate) fn value_of(&self, row: &SecretRow) -> Option<String> {
        String::from_utf8(
            self.master_key.unseal(&purpose(row.team.as_ref(), &row.name, &row.hosts), &row.sealed_value)?,
        )
        .ok()
    }

    /// The admins, and those whom they named or the submitters of its team.
    pub(crate) async fn users_of(&self, secret: &SecretRow) -> StoreResult<BTreeSet<Name>> {
        let people = self.people.people().await?.into_iter().filter(|person| !person.revoked);
        Ok(people.filter(|person| secret.is_for(person)).map(|person| person.name).collect())
    }

    /// The same, without a caller who is an admin by name and acts in a lesser role, as an API token may.
    pub(crate) async fn users_for(
        &self,
        secret: &SecretRow,
        caller: &Principal,
    ) -> StoreResult<BTreeSet<Name>> {
        let mut users = self.users_of(secret).await?;
        if !secret.is_for(caller) {
            users.remove(&caller.name);
        }
        Ok(users)
    }
}

const VARIABLES: &str = "variables of a job";

/// The values that jobs are given with `--env`, which the hub stores only encrypted.
impl Secrets {
    pub(crate) fn seal_variables(&self, spec: &JobSpec) -> StoreResult<Option<String>> {
        if spec.env.is_empty() {
            return Ok(None);
        }
        let sealed = self.master_key.seal(VARIABLES, &serde_json::to_vec(&spec.env)?);
        Ok(Some(BASE64_STANDARD.encode(sealed.map_err(StoreError::failed)?)))
    }

    pub(crate) fn with_variables(&self, spec: &JobSpec, sealed: Option<&String>) -> StoreResult<JobSpec> {
        let Some(sealed) = sealed else { return Ok(spec.clone()) };
        let plain =
            BASE64_STANDARD.decode(sealed).ok().and_then(|sealed| self.master_key.unseal(VARIABLES, &sealed));
        let plain = plain.ok_or_else(|| StoreError::failed("a job's variables cannot be decrypted"))?;
        Ok(JobSpec { env: serde_json::from_slice(&plain)?, ..spec.clone() })
    }
}
