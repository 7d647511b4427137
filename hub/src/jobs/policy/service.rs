//! Host groups, the ceiling, secrets and repositories' defaults.

use crate::access::Action;
use crate::access::policy::SecretRow;
use crate::api::grpc::{Answer, Services};
use crate::publishing::Rules;
use crate::repos::rows::RepositoryRow;
use muster_common::base::ids::{Name, SecretName};
use muster_common::base::wire::{self, Invalid};
use muster_common::git::url;
use muster_common::job::grant::{Secret, subscription_refusal};
use muster_common::job::publish::PublishMode;
use muster_common::network::Selector;
use muster_common::require;
use muster_proto::v1::{self as proto, Words, policy_server::Policy};
use std::str::FromStr;
use tonic::{Request, Response, Status};

const MAX_LIST: usize = 1000;

impl From<SecretRow> for proto::Secret {
    fn from(row: SecretRow) -> Self {
        let (hosts, users) = (wire::strings(row.hosts), wire::strings(row.users));
        Self { name: row.name.into(), hosts, users, node: None, updated_at: Some(row.updated_at) }
    }
}

impl From<RepositoryRow> for proto::Repository {
    fn from(row: RepositoryRow) -> Self {
        let (added, defaults) = (row.defaults.is_some(), row.defaults.unwrap_or_default());
        Self {
            id: row.id.into(),
            origin: row.origin,
            added,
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

fn list<T: FromStr<Err = Invalid>>(words: &[String]) -> Result<Vec<T>, Invalid> {
    require!(words.len() <= MAX_LIST, "a list holds at most {MAX_LIST} entries");
    wire::parse_all(words)
}

/// The new list if one is given, and else the old.
fn replaced<T: FromStr<Err = Invalid>>(old: Vec<T>, new: Option<Words>) -> Result<Vec<T>, Invalid> {
    new.map_or(Ok(old), |new| list(&new.words))
}

/// The same for one value, which an empty text unsets.
fn changed<T>(
    old: Option<T>,
    new: Option<String>,
    parse: impl Fn(&str) -> Result<T, Invalid>,
) -> Result<Option<T>, Invalid> {
    new.map_or(Ok(old), |new| (!new.is_empty()).then(|| parse(&new)).transpose())
}

fn canonical(text: &str) -> Result<String, Invalid> {
    let url = url::canonical(text).filter(|url| url.len() <= 2048);
    url.ok_or_else(|| Invalid("--upstream takes a URL, as in https://git.example.com/team/app".to_owned()))
}

impl Services {
    async fn policy(&self) -> Answer<proto::EgressPolicy> {
        let policy = self.store.egress_policy().await?;
        Ok(Response::new(proto::EgressPolicy {
            groups: policy
                .groups
                .into_iter()
                .map(|(name, rules)| (name.into(), Words { words: wire::strings(rules) }))
                .collect(),
            ceiling: policy.ceiling.map(|ceiling| Words { words: wire::strings(ceiling) }),
        }))
    }
}

#[tonic::async_trait]
impl Policy for Services {
    async fn get_policy(&self, request: Request<proto::GetPolicyRequest>) -> Answer<proto::EgressPolicy> {
        self.admit(request, Action::ReadFleet).await?;
        self.policy().await
    }

    async fn set_group(&self, request: Request<proto::SetGroupRequest>) -> Answer<proto::EgressPolicy> {
        self.audited(Action::SetGroup, request, |_, request| async move {
            let (name, rules): (Name, Vec<_>) = (request.name.try_into()?, list(&request.rules)?);
            if rules.is_empty() {
                self.store
                    .egress_policy()
                    .await?
                    .expand(&Selector::Group(name.clone()))
                    .map_err(Status::not_found)?;
            }
            self.store.set_group(&name, &rules).await?;
            self.policy().await
        })
        .await
    }

    async fn set_ceiling(&self, request: Request<proto::SetCeilingRequest>) -> Answer<proto::EgressPolicy> {
        self.audited(Action::SetCeiling, request, |_, request| async move {
            let ceiling: Option<Vec<Selector>> =
                request.ceiling.map(|ceiling| list(&ceiling.words)).transpose()?;
            let policy = self.store.egress_policy().await?;
            ceiling
                .iter()
                .flatten()
                .try_for_each(|selector| policy.expand(selector).map(drop))
                .map_err(Status::not_found)?;
            self.store.set_ceiling(ceiling.as_deref()).await?;
            self.policy().await
        })
        .await
    }

    async fn set_secret(&self, request: Request<proto::SetSecretRequest>) -> Answer<proto::Secret> {
        self.audited(Action::SetSecret, request, |caller, request| async move {
        let name: SecretName = request.name.try_into()?;
        if self.settings.agents.is_subscription_key(name.as_str()) {
            return Err(subscription_refusal(&name).into());
        }
        if self.settings.agents.all().any(|agent| agent.key(name.as_str()).is_some()) { muster_common::job::grant::check_agent_key(&name, &request.value)?; }
let old = self.store.secret(&name).await?;
        require!(
            old.is_none() || !request.value.is_empty(),
            "the new value is empty, so {name} is left as it was; give its value on standard input, also to \
             change only its users or hosts"
        );
        // Replacing a value must not quietly turn a key that jobs never see into a variable.
        let (hosts, users) = old.map(|old| (old.hosts, old.users)).unwrap_or_default();
        let hosts = request.hosts.map_or_else(|| wire::strings(hosts), |given| given.words);
        let row = self
            .secrets
            .set(Secret::new(name, request.value, &hosts)?, replaced(users, request.users)?)
            .await?;
        tracing::info!(secret = %row.name, by = %caller.name, "set");
        Ok(Response::new(row.into()))
        })
        .await
    }

    async fn list_secrets(
        &self,
        request: Request<proto::ListSecretsRequest>,
    ) -> Answer<proto::ListSecretsResponse> {
        self.admit(request, Action::ReadFleet).await?;
        let on_nodes =
            self.fleet.apply(|fleet, _| fleet.node_secrets()).await?.into_iter().map(|(node, secret)| {
                proto::Secret {
                    name: secret.name.into(),
                    users: vec![secret.owner.into()],
                    node: Some(node.into()),
                    ..Default::default()
                }
            });
        let secrets = self.store.secrets().await?.into_iter().map(Into::into).chain(on_nodes).collect();
        let node_only = wire::strings(self.settings.agents.subscription_keys());
        Ok(Response::new(proto::ListSecretsResponse { secrets, node_only }))
    }

    async fn remove_secret(
        &self,
        request: Request<proto::RemoveSecretRequest>,
    ) -> Answer<proto::RemoveSecretResponse> {
        self.audited(Action::RemoveSecret, request, |_, request| async move {
            self.store.remove_secret(&request.name.try_into()?).await?;
            Ok(Response::new(proto::RemoveSecretResponse {}))
        })
        .await
    }

    async fn list_repositories(
        &self,
        request: Request<proto::ListRepositoriesRequest>,
    ) -> Answer<proto::ListRepositoriesResponse> {
        let (caller, _) = self.admit(request, Action::ReadFleet).await?;
        let mut repositories = Vec::new();
        for id in self.store.repository_ids().await? {
            repositories.extend(
                self.store
                    .repository(&id)
                    .await?
                    .filter(|row| caller.may(Action::ReadRepository, row))
                    .map(Into::into),
            );
        }
        Ok(Response::new(proto::ListRepositoriesResponse { repositories }))
    }

    async fn remove_repository(
        &self,
        request: Request<proto::RemoveRepositoryRequest>,
    ) -> Answer<proto::Removal> {
        self.audited(Action::RemoveRepository, request, |caller, request| async move {
            // As for a job, one that the caller may not see is as if it did not exist.
            let row = self.repository_for(&caller, Action::ReadRepository, &request.id).await.map_err(
                |status| match status.code() {
                    tonic::Code::PermissionDenied => tonic::Status::not_found(status.message()),
                    _ => status,
                },
            )?;
            crate::access::authorize(&caller, Action::RemoveRepository, &row)?;
            let services = self.clone();
            crate::api::grpc::to_completion(async move {
                services.erase_repository(&row).await.map(Response::new)
            })
            .await
        })
        .await
    }

    async fn set_repository(
        &self,
        request: Request<proto::SetRepositoryRequest>,
    ) -> Answer<proto::Repository> {
        self.audited(Action::SetRepository, request, |caller, request| async move {
            let row = self.usable_repository(&caller, &request.id).await?;
            let (policy, mut defaults) =
                (self.store.egress_policy().await?, row.defaults.unwrap_or_default());
            for (selectors, given) in
                [(&mut defaults.allow, request.allow), (&mut defaults.setup_allow, request.setup_allow)]
            {
                if let Some(given) = given {
                    *selectors = list(&given.words)?;
                    policy.pick_all(selectors, true)?;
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
            };
            if names_a_place {
                let (id, origin) = (row.id.clone(), row.origin);
                let as_asked =
                    RepositoryRow { id, origin, defaults: Some(defaults.clone()), users: Vec::new() };
                let destination = self.destination(&as_asked).await?;
                destination.check_rights(PublishMode::Branch).await?;
                destination.fetch_target(self, None).await?;
            }
            // The admin stays on the list, or their own jobs would start a separate repository without these defaults.
            let users = [replaced(row.users, request.users)?, vec![caller.name.clone()]].concat();
            self.store.set_repository(&row.id, &defaults, &users).await?;
            self.revocations.send_replace(());
            Ok(Response::new(self.usable_repository(&caller, row.id.as_str()).await?.into()))
        })
        .await
    }
}
