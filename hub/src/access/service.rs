//! Tokens and people, for admins.

use crate::access::Action;
use crate::access::people::TokenRow;
use crate::api::grpc::{Answer, Services, to_completion};
use crate::storage::store::StoreError;
use jiff::{SignedDuration, Timestamp};
use muster_common::base::ids::{Name, random_id};
use muster_common::base::text::quoted;
use muster_common::base::{keys, wire};
use muster_common::fleet::role::Role;
use muster_common::fleet::token::Token;
use muster_common::require;
use muster_proto::v1::{self as proto, access_server::Access};
use tonic::{Request, Response, Status};

pub(crate) const MAX_TTL_MS: u64 = 366 * 24 * 3600 * 1000;

impl From<TokenRow> for proto::Token {
    fn from(token: TokenRow) -> Self {
        Self {
            id: token.id,
            role: token.role.to_string(),
            name: token.name.map(String::from),
            uses_left: token.uses_left,
            expires_at: token.expires_at.as_millisecond(),
            created_by: token.created_by.into(),
            posture: token.posture.map(|posture| posture.to_string()),
            all_repositories: token.all_repositories,
        }
    }
}

impl Services {
    /// The hub cannot take a name off a node's own lists, so a revoked name that is still there must not be given again.
    pub(crate) async fn check_name_is_free(&self, name: &Name) -> Result<(), Status> {
        if !self.store.person(name).await?.is_some_and(|person| person.revoked) {
            return Ok(());
        }
        let listed = name.clone();
        let Some((node, list)) = self.fleet.apply(move |fleet, _| fleet.node_that_lists(&listed)).await?
        else {
            return Ok(());
        };
        Err(Status::failed_precondition(format!(
            "{name} was revoked, and node {node} still has that name in {list}, so a new {name} would get that right; take it off there and restart the node, or choose another name"
        )))
    }
}

#[tonic::async_trait]
impl Access for Services {
    async fn create_token(
        &self,
        request: Request<proto::CreateTokenRequest>,
    ) -> Answer<proto::CreateTokenResponse> {
        self.audited(Action::CreateToken, request, |caller, request| async move {
            let role: Role = wire::word(&request.role, "role")?;
            let name: Option<Name> = wire::parse_optional(request.name)?;
            require!((1..=MAX_TTL_MS).contains(&request.ttl_ms), "--ttl must be between 1ms and 366days");
            let posture = request.posture.map(|posture| wire::word(&posture, "posture")).transpose()?;
            require!(posture.is_none() || role == Role::Node, "--posture is for tokens with --role node");
            require!(
                !request.all_repositories || role != Role::Node,
                "--all-repositories is for people, not nodes"
            );
            require!(request.uses > 0, "--uses must be at least 1");
            require!(
                role != Role::Node || name.is_none() || request.uses == 1,
                "only one node can have a name; leave out --name or --uses"
            );
            if let Some(name) = name.as_ref().filter(|_| role != Role::Node)
                && let Some(person) =
                    self.store.person(name).await?.filter(|person| !person.revoked && person.role != role)
            {
                return Err(Status::failed_precondition(format!(
                    "{name} has the {} role; to give them another, first run `muster user revoke {name}`",
                    person.role
                )));
            }
            if let Some(name) = name.as_ref().filter(|_| role != Role::Node) {
                self.check_name_is_free(name).await?;
            }
            let secret = keys::random_secret().map_err(StoreError::failed)?;
            let expires_at = Timestamp::now() + SignedDuration::from_millis(request.ttl_ms as i64);
            let row = TokenRow {
                id: random_id(),
                role,
                name,
                uses_left: request.uses,
                expires_at,
                created_by: caller.name.clone(),
                posture,
                all_repositories: request.all_repositories,
            };
            self.store.add_token(&row, &keys::sha256_hex(&secret)).await?;
            let token =
                Token { authority: self.authority.fingerprint(), secret, addresses: self.addresses() };
            Ok(Response::new(proto::CreateTokenResponse { token: Some(row.into()), text: token.to_string() }))
        })
        .await
    }

    async fn list_tokens(
        &self,
        request: Request<proto::ListTokensRequest>,
    ) -> Answer<proto::ListTokensResponse> {
        self.admit(request, Action::ReadAdministration).await?;
        let tokens = self.store.usable_tokens(Timestamp::now()).await?.into_iter().map(Into::into).collect();
        Ok(Response::new(proto::ListTokensResponse { tokens }))
    }

    async fn revoke_token(
        &self,
        request: Request<proto::RevokeTokenRequest>,
    ) -> Answer<proto::RevokeTokenResponse> {
        self.audited(Action::RevokeToken, request, |_, proto::RevokeTokenRequest { id }| async move {
            let mut tokens = self.store.usable_tokens(Timestamp::now()).await?;
            tokens.retain(|token| !id.is_empty() && token.id.starts_with(&id));
            let [token] = &tokens[..] else {
                let (found, id) = (tokens.len(), quoted(&id));
                return Err(Status::not_found(format!(
                    "{found} usable tokens have an id like {id}; see `muster token list`"
                )));
            };
            self.store.remove_token(&token.id).await?;
            Ok(Response::new(proto::RevokeTokenResponse {}))
        })
        .await
    }

    async fn list_users(
        &self,
        request: Request<proto::ListUsersRequest>,
    ) -> Answer<proto::ListUsersResponse> {
        self.admit(request, Action::ReadAdministration).await?;
        let users = self.store.people().await?.into_iter().map(|person| proto::User {
            name: person.name.into(),
            role: person.role.to_string(),
            revoked: person.revoked,
            created_at: person.created_at,
            all_repositories: person.all_repositories,
        });
        Ok(Response::new(proto::ListUsersResponse { users: users.collect() }))
    }

    async fn log_out(&self, request: Request<proto::LogOutRequest>) -> Answer<proto::LogOutResponse> {
        self.audited(Action::LogOut, request, |caller, _| async move {
            let hub = self.clone();
            to_completion(async move {
                hub.store.remove_key(&caller.name, &caller.key.sha256).await?;
                hub.revocations.send_replace(());
                Ok(Response::new(proto::LogOutResponse {}))
            })
            .await
        })
        .await
    }

    async fn revoke_user(
        &self,
        request: Request<proto::RevokeUserRequest>,
    ) -> Answer<proto::RevokeUserResponse> {
        self.audited(Action::RevokeUser, request, |caller, request| async move {
            let name: Name = request.name.try_into()?;
            if self.store.person(&name).await?.is_none() {
                return Err(Status::not_found(format!(
                    "nobody is named {name}; `muster user list` shows who is"
                )));
            }
            let hub = self.clone();
            to_completion(async move {
                hub.store.revoke_person(&name).await?;
                hub.revocations.send_replace(());
                tracing::info!(person = %name, by = %caller.name, "revoked");
                // A running job would go on giving them its secrets and its network.
                hub.fleet.apply(move |fleet, now| fleet.cancel_all_of(&name, &caller.name, now)).await?;
                Ok(Response::new(proto::RevokeUserResponse {}))
            })
            .await
        })
        .await
    }
}
