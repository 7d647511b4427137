//! The bearer tokens of the JSON API. One acts as the person who made it, with their role or a lesser one.

use crate::access::Action;
use crate::access::http::Visitor;
use crate::access::people::Principal;
use crate::access::service::MAX_TTL_MS;
use crate::access::{Resource, authorize};
use crate::api::grpc::{Answer, Services, to_completion};
use crate::storage::store::StoreError;
use jiff::Timestamp;
use muster_common::base::ids::{Name, random_id};
use muster_common::base::{keys, wire};
use muster_common::fleet::audit::Via;
use muster_common::fleet::role::Role;
use muster_common::require;
use muster_proto::v1::{self as proto, ApiToken, api_tokens_server::ApiTokens};
use tonic::{Request, Response, Status};

/// So that a person, or a scanner for leaks, knows one on sight.
const PREFIX: &str = "muster_api_";
const MAX_FOR_A_PERSON: usize = 100;

fn unknown() -> Status {
    Status::unauthenticated(
        "this token is wrong, has expired or was revoked; `muster api-token create NAME` makes one",
    )
}

impl Services {
    async fn working_api_token(&self, sha256: &str) -> Result<Option<ApiToken>, Status> {
        Ok(self
            .store
            .api_token(sha256)
            .await?
            .filter(|token| token.expires_at > Timestamp::now().as_millisecond()))
    }

    /// Whoever has presented this token, from that address.
    pub(crate) async fn bearer_of(&self, text: &str, address: std::net::IpAddr) -> Result<Visitor, Status> {
        let sha256 = keys::sha256_hex(text.as_bytes());
        let token = self.working_api_token(&sha256).await?;
        self.throttles.try_api_token(address, token.as_ref().map(|token| token.id.as_str()))?;
        Ok(Visitor::bearer(sha256, token.ok_or_else(unknown)?))
    }

    /// Its owner, with no more than the token's role.
    pub(crate) async fn holder_of_api_token(&self, sha256: &str) -> Result<Principal, Status> {
        let token = self.working_api_token(sha256).await?.ok_or_else(unknown)?;
        let owner = self.store.person(&token.owner.try_into()?).await?.filter(|owner| !owner.revoked);
        let owner = owner.ok_or_else(unknown)?;
        // An admin's token with a lesser role still reads what the admin reads.
        let all_repositories = token.all_repositories || owner.all_repositories || owner.is_admin();
        Ok(Principal { role: owner.role.min(wire::word(&token.role, "role")?), all_repositories, ..owner })
    }

    pub(crate) async fn person_behind(&self, visitor: &Visitor) -> Result<Principal, Status> {
        self.holder_of(&visitor.key()).await
    }

    async fn api_tokens_for(&self, person: &Principal) -> Result<Vec<ApiToken>, Status> {
        let owner = Some(&person.name).filter(|_| !person.is_admin());
        Ok(self.store.api_tokens(owner, Timestamp::now()).await?)
    }
}

#[tonic::async_trait]
impl ApiTokens for Services {
    async fn create(
        &self,
        request: Request<proto::CreateApiTokenRequest>,
    ) -> Answer<proto::CreateApiTokenResponse> {
        self.audited(Action::CreateApiToken, request, |caller, request| async move {
            let (name, role): (Name, Role) = (request.name.try_into()?, wire::word(&request.role, "role")?);
            require!(role != Role::Node, "an API token is for a viewer, a submitter or an admin");
            authorize(&caller, Action::CreateApiToken, Resource::Role(role))?;
            require!((1..=MAX_TTL_MS).contains(&request.ttl_ms), "--ttl must be between 1ms and 366days");
            let now = Timestamp::now();
            require!(
                self.store.api_tokens(Some(&caller.name), now).await?.len() < MAX_FOR_A_PERSON,
                "a person has at most {MAX_FOR_A_PERSON} API tokens; `muster api-token revoke` makes room"
            );
            let text =
                format!("{PREFIX}{}", hex::encode(keys::random_secret::<24>().map_err(StoreError::failed)?));
            let token = ApiToken {
                id: random_id(),
                name: name.into(),
                owner: caller.name.to_string(),
                role: role.to_string(),
                created_at: now.as_millisecond(),
                expires_at: now.as_millisecond() + request.ttl_ms as i64,
                all_repositories: false,
            };
            self.store.add_api_token(&token, &keys::sha256_hex(text.as_bytes())).await?;
            Ok(Response::new(proto::CreateApiTokenResponse { token: Some(token), text }))
        })
        .await
    }

    async fn list(
        &self,
        request: Request<proto::ListApiTokensRequest>,
    ) -> Answer<proto::ListApiTokensResponse> {
        let (caller, _) = self.admit(request, Action::ListApiTokens).await?;
        Ok(Response::new(proto::ListApiTokensResponse { tokens: self.api_tokens_for(&caller).await? }))
    }

    async fn revoke(&self, request: Request<proto::RevokeApiTokenRequest>) -> Answer<ApiToken> {
        // A lesser token must not end its owner's others.
        let action = match request.extensions().get::<Visitor>().map(|visitor| visitor.via) {
            Some(Via::Api) => Action::RevokeAnyApiToken,
            _ => Action::RevokeOwnApiToken,
        };
        self.audited(action, request, |caller, request| async move {
            let mut tokens = self.api_tokens_for(&caller).await?;
            tokens.retain(|token| !request.id.is_empty() && token.id.starts_with(&request.id));
            let [token] = <[ApiToken; 1]>::try_from(tokens).map_err(|found| {
                let found = found.len();
                Status::not_found(format!(
                    "{found} API tokens have an id like that; see `muster api-token list`"
                ))
            })?;
            let hub = self.clone();
            to_completion(async move {
                hub.store.remove_api_token(&token.id).await?;
                hub.revocations.send_replace(());
                Ok(Response::new(token))
            })
            .await
        })
        .await
    }
}
