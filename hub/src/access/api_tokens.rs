//! The bearer tokens of the JSON API. One acts as the person who made it, with their role or a lesser one.

use crate::access::audit::{AuditTarget, valid_id, valid_word};
use crate::access::people::Principal;
use crate::access::{Access, Action, Actor, PeerKey, RequestInfo, Resource, authorize};
use crate::background::to_completion;
use crate::storage::db::StoreError;
use muster_common::base::ids::{Name, random_id};
use muster_common::base::{keys, wire};
use muster_common::fleet::audit::Via;
use muster_common::fleet::role::Role;
use muster_common::{Error, require};
use muster_proto::v1::{self as proto, ApiToken};
use std::sync::Arc;

/// So that a person, or a scanner for leaks, knows one on sight.
const PREFIX: &str = "muster_api_";
const MAX_FOR_A_PERSON: usize = 100;

pub(crate) const MAX_TTL_MS: u64 = 366 * 24 * 3600 * 1000;

fn unknown() -> Error {
    Error::unauthenticated("this token is wrong, has expired or was revoked")
        .hint("`muster api-token create NAME` makes one")
}

impl Access {
    async fn working_api_token(&self, sha256: &str) -> Result<Option<ApiToken>, Error> {
        Ok(self
            .api_token(sha256)
            .await?
            .filter(|token| token.expires_at > crate::clock::now().as_millisecond()))
    }

    /// Whoever has presented this token.
    pub(crate) async fn identify_bearer(
        self: &Arc<Self>,
        text: &str,
        request: RequestInfo,
    ) -> Result<Actor, Error> {
        let sha256 = keys::sha256_hex(text.as_bytes());
        let token = self.working_api_token(&sha256).await?;
        self.throttles.try_api_token(request.address, token.as_ref().map(|token| token.id.as_str()))?;
        let ApiToken { id, expires_at, .. } = token.ok_or_else(unknown)?;
        let key =
            PeerKey { sha256, expires: expires_at / 1000 + 1, api_token: Some(id), ..PeerKey::default() };
        self.identify(key.into(), request).await
    }

    /// Its owner, with no more than the token's role.
    pub(crate) async fn holder_of_api_token(&self, sha256: &str) -> Result<Principal, Error> {
        let token = self.working_api_token(sha256).await?.ok_or_else(unknown)?;
        let owner = self.people.person(&token.owner.try_into()?).await?;
        let owner = owner.ok_or_else(unknown)?.active()?;
        // An admin's token with a lesser role still reads what the admin reads.
        let all_repositories = token.all_repositories || owner.all_repositories || owner.is_admin();
        let most: Role = wire::word(&token.role, "role")?;
        Ok(Principal {
            role: owner.role.min(most),
            all_repositories,
            teams: owner.teams.at_most(most).into(),
            ..owner
        })
    }

    async fn api_tokens_for(&self, person: &Principal) -> Result<Vec<ApiToken>, Error> {
        let owner = Some(&person.name).filter(|_| !person.is_admin());
        Ok(self.api_tokens(owner, crate::clock::now()).await?)
    }

    pub(crate) async fn create_api_token(
        &self,
        caller: &Actor,
        request: proto::CreateApiTokenRequest,
    ) -> Result<proto::CreateApiTokenResponse, Error> {
        let target = AuditTarget::default()
            .with("role", valid_word(&request.role))
            .with("name", valid_word(&request.name));
        let id_of = |made: &proto::CreateApiTokenResponse| Some(made.token.as_ref()?.id.clone());
        caller
            .audited_creation(Action::CreateApiToken, target, id_of, async move {
                let (name, role): (Name, Role) =
                    (request.name.try_into()?, wire::word(&request.role, "role")?);
                require!(role != Role::Node, "an API token is for a viewer, a submitter or an admin");
                authorize(caller, Action::CreateApiToken, Resource::Role(role))?;
                require!(
                    (1..=MAX_TTL_MS).contains(&request.ttl_ms),
                    [ttl],
                    "{ttl} must be between 1ms and 366days"
                );
                let now = crate::clock::now();
                require!(
                    self.api_tokens(Some(&caller.name), now).await?.len() < MAX_FOR_A_PERSON,
                    "a person has at most {MAX_FOR_A_PERSON} API tokens; `muster api-token revoke` makes room"
                );
                let text = format!(
                    "{PREFIX}{}",
                    hex::encode(keys::random_secret::<24>().map_err(StoreError::failed)?)
                );
                let token = ApiToken {
                    id: random_id(),
                    name: name.into(),
                    owner: caller.name.to_string(),
                    role: role.to_string(),
                    created_at: now.as_millisecond(),
                    expires_at: now.as_millisecond() + request.ttl_ms as i64,
                    all_repositories: false,
                };
                self.add_api_token(&token, &keys::sha256_hex(text.as_bytes())).await?;
                Ok(proto::CreateApiTokenResponse { token: Some(token), text })
            })
            .await
    }

    pub(crate) async fn list_api_tokens(&self, caller: &Actor) -> Result<Vec<ApiToken>, Error> {
        authorize(caller, Action::ListApiTokens, Resource::Hub)?;
        self.api_tokens_for(caller).await
    }

    pub(crate) async fn revoke_api_token(
        self: &Arc<Self>,
        caller: &Actor,
        id: &str,
    ) -> Result<ApiToken, Error> {
        // A lesser token must not end its owner's others.
        let action = if caller.request.via == Via::Api {
            Action::RevokeAnyApiToken
        } else {
            Action::RevokeOwnApiToken
        };
        let target = AuditTarget::named(valid_id(id).unwrap_or_default());
        caller
            .audited_creation(action, target, |token: &ApiToken| Some(token.id.clone()), async {
                let mut tokens = self.api_tokens_for(caller).await?;
                tokens.retain(|token| !id.is_empty() && token.id.starts_with(id));
                let [token] = <[ApiToken; 1]>::try_from(tokens).map_err(|found| {
                    let found = found.len();
                    Error::not_found(format!("{found} API tokens have an id like that"))
                        .hint("see `muster api-token list`")
                })?;
                let access = self.clone();
                to_completion(async move {
                    access.remove_api_token(&token.id).await?;
                    access.people.announce_revocation();
                    Ok(token)
                })
                .await
            })
            .await
    }
}
