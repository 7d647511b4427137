//! Who belongs to the fleet: the tokens that invite people and nodes, and the end of a person's rights.

use crate::access::api_tokens::MAX_TTL_MS;
use crate::access::audit::{AuditTarget, valid_id, valid_word};
use crate::access::authority::Authority;
use crate::access::people::{People, TokenRow};
use crate::access::{Access, Action, Actor, Resource, authorize};
use crate::background::to_completion;
use crate::fleet::Dispatcher;
use crate::storage::db::StoreError;
use crate::storage::hub_addresses::HubAddresses;
use jiff::SignedDuration;
use muster_common::base::ids::{Name, random_id};
use muster_common::base::text::quoted;
use muster_common::base::{keys, wire};
use muster_common::fleet::role::Role;
use muster_common::fleet::token::Token;
use muster_common::{Error, require};
use muster_proto::v1::{self as proto};
use std::sync::Arc;

pub(crate) struct Membership {
    pub(super) access: Arc<Access>,
    pub(super) people: People,
    pub(super) authority: Arc<Authority>,
    pub(super) fleet: Dispatcher,
    addresses: Arc<HubAddresses>,
}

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
            team: token.team.map(String::from),
        }
    }
}

impl Membership {
    pub(crate) fn new(
        access: Arc<Access>,
        people: People,
        authority: Arc<Authority>,
        fleet: Dispatcher,
        addresses: Arc<HubAddresses>,
    ) -> Self {
        Self { access, people, authority, fleet, addresses }
    }

    /// The hub cannot take a name off a node's own lists, so a revoked name that is still there must not be given again.
    pub(crate) async fn check_name_is_free(&self, name: &Name) -> Result<(), Error> {
        if !self.people.person(name).await?.is_some_and(|person| person.revoked && !person.has_lapsed()) {
            return Ok(());
        }
        let listed = name.clone();
        let Some((node, list)) = self.fleet.apply(move |fleet, _| fleet.node_that_lists(&listed)).await?
        else {
            return Ok(());
        };
        Err(Error::refused(format!("{name} was revoked, and node {node} still has that name in {list}, so a new {name} would get that right")).hint("take it off there and restart the node, or choose another name"))
    }

    pub(crate) async fn create_token(
        &self,
        caller: &Actor,
        request: proto::CreateTokenRequest,
    ) -> Result<proto::CreateTokenResponse, Error> {
        let target = {
            AuditTarget::default()
                .with("role", valid_word(&request.role))
                .with("name", valid_word(request.name()))
                .with("uses", Some(request.uses))
                .with("team", valid_word(request.team()))
                .with("all_repositories", request.all_repositories.then_some(true))
        };
        caller
            .audited_creation(
                Action::CreateToken,
                target,
                |made: &proto::CreateTokenResponse| Some(made.token.as_ref()?.id.clone()),
                async move {
                    let role: Role = wire::word(&request.role, "role")?;
                    let name: Option<Name> = wire::parse_optional(request.name)?;
                    require!(
                        (1..=MAX_TTL_MS).contains(&request.ttl_ms),
                        [ttl],
                        "{ttl} must be between 1ms and 366days"
                    );
                    let posture =
                        request.posture.map(|posture| wire::word(&posture, "posture")).transpose()?;
                    require!(
                        posture.is_none() || role == Role::Node,
                        [posture, role],
                        "{posture} is for tokens with {role} node"
                    );
                    require!(
                        !request.all_repositories || role != Role::Node,
                        [all_repositories],
                        "{all_repositories} is for people, not nodes"
                    );
                    require!(request.uses > 0, [uses], "{uses} must be at least 1");
                    require!(
                        role != Role::Node || name.is_none() || request.uses == 1,
                        [name, uses],
                        "only one node can have a name; leave out {name} or {uses}"
                    );
                    if let Some(name) = name.as_ref().filter(|_| role != Role::Node)
                        && let Some(person) = self
                            .people
                            .person(name)
                            .await?
                            .filter(|person| !person.revoked && person.role != role)
                    {
                        return Err(Error::refused(format!("{name} has the {} role", person.role))
                            .hint(format!("to give them another, first run `muster user revoke {name}`"))
                            .in_field("role"));
                    }
                    if let Some(name) = name.as_ref().filter(|_| role != Role::Node) {
                        self.check_name_is_free(name).await?;
                    }
                    let team = caller.team_named(request.team).await?;
 require!(team.is_none() || role != Role::Admin, [role], "{role} admin makes an admin of the whole hub; invite a submitter, and then use `muster team add --role admin`");
                    let expires_at = crate::clock::now() + SignedDuration::from_millis(request.ttl_ms as i64);
                    let row = TokenRow {
                        id: random_id(),
                        role,
                        name,
                        uses_left: request.uses,
                        expires_at,
                        created_by: caller.name.clone(),
                        posture,
                        all_repositories: request.all_repositories, team,
                    };
                    let text = self.issue_token(&row).await?;
Ok(proto::CreateTokenResponse { token: Some(row.into()), text })
                },
            )
            .await
    }

    /// Stores the token with a new secret, and returns its text.
    pub(super) async fn issue_token(&self, row: &TokenRow) -> Result<String, Error> {
        let secret = keys::random_secret().map_err(StoreError::failed)?;
        self.people.add_token(row, &keys::sha256_hex(&secret)).await?;
        Ok(Token { authority: self.authority.fingerprint(), secret, addresses: self.addresses.all() }
            .to_string())
    }

    pub(crate) async fn list_tokens(&self, caller: &Actor) -> Result<Vec<proto::Token>, Error> {
        authorize(caller, Action::ReadAdministration, Resource::Hub)?;
        Ok(self.people.usable_tokens(crate::clock::now()).await?.into_iter().map(Into::into).collect())
    }

    pub(crate) async fn revoke_token(&self, caller: &Actor, id: &str) -> Result<(), Error> {
        let target = AuditTarget::named(valid_id(id).unwrap_or_default());
        caller
            .audited(Action::RevokeToken, target, async move {
                let mut tokens = self.people.usable_tokens(crate::clock::now()).await?;
                tokens.retain(|token| !id.is_empty() && token.id.starts_with(id));
                let [token] = &tokens[..] else {
                    let (found, id) = (tokens.len(), quoted(id));
                    return Err(Error::not_found(format!("{found} usable tokens have an id like {id}"))
                        .hint("see `muster token list`"));
                };
                self.people.remove_token(&token.id).await?;
                Ok(())
            })
            .await
    }

    pub(crate) async fn list_users(&self, caller: &Actor) -> Result<Vec<proto::User>, Error> {
        authorize(caller, Action::ReadAdministration, Resource::Hub)?;
        let users = self.people.people().await?.into_iter().map(|person| proto::User {
            teams: wire::strings(person.team_names()),
            lapses_at: person.valid_until,
            has_lapsed: person.has_lapsed(),
            revoked: person.revoked && !person.has_lapsed(),
            name: person.name.into(),
            role: person.role.to_string(),
            created_at: person.created_at,
            all_repositories: person.all_repositories,
        });
        Ok(users.collect())
    }

    pub(crate) async fn log_out(&self, caller: &Actor) -> Result<(), Error> {
        let (people, name, key) = (self.people.clone(), caller.name.clone(), caller.key.clone());
        let work = to_completion(async move {
            people.remove_key(&name, &key.sha256).await?;
            people.announce_revocation();
            Ok(())
        });
        caller.audited(Action::LogOut, AuditTarget::named(&caller.name), work).await
    }

    pub(crate) async fn revoke_user(self: &Arc<Self>, caller: &Actor, name: &str) -> Result<(), Error> {
        caller
            .audited(Action::RevokeUser, AuditTarget::valid::<Name>(name), async {
                let name: Name = name.parse()?;
                if self.people.person(&name).await?.is_none() {
                    return Err(Error::not_found(format!("nobody is named {name}"))
                        .hint("`muster user list` shows who is"));
                }
                let (membership, by) = (self.clone(), caller.name.clone());
                to_completion(async move {
                    membership.people.revoke_person(&name).await?;
                    membership.people.announce_revocation();
                    tracing::info!(person = %name, %by, "revoked");
                    // A running job would go on giving them its secrets and its network.
                    Ok(membership.fleet.apply(move |fleet, now| fleet.cancel_all_of(&name, &by, now)).await?)
                })
                .await
            })
            .await
    }
}
