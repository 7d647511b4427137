//! Turns a token into a certificate.

use super::Membership;
use crate::access::audit::AuditTarget;
use crate::access::people::{Principal, TokenRow};
use crate::access::{Action, RequestInfo, authority};
use crate::background::to_completion;
use jiff::Timestamp;
use muster_common::Error;
use muster_common::base::ids::Name;
use muster_common::base::{keys, wire};
use muster_common::fleet::role::Role;
use muster_proto::v1::{EnrolRequest, EnrolResponse, RenewResponse};
use rcgen::PublicKeyData;
use std::sync::Arc;

impl Membership {
    pub(crate) async fn enrol(
        self: &Arc<Self>,
        origin: RequestInfo,
        request: EnrolRequest,
    ) -> Result<EnrolResponse, Error> {
        self.access.throttles.may_try_token(origin.address)?;
        let membership = self.clone();
        to_completion(async move {
            let redeemed = membership.redeem(&origin, request).await;
            if redeemed.as_ref().is_err_and(|refusal| refusal.kind() == muster_common::Kind::Unauthenticated)
            {
                membership.access.throttles.token_failed(origin.address);
            }
            redeemed
        })
        .await
    }

    /// Needs no client certificate, since the last one may have expired. The request is signed with the node's
    /// key, and what it gets is of no use to anybody without that key.
    pub(crate) async fn renew(
        &self,
        origin: RequestInfo,
        signing_request: Vec<u8>,
    ) -> Result<RenewResponse, Error> {
        self.access.throttles.anonymous_request(origin.address)?;
        let key = authority::requested_key(&signing_request).map_err(unusable)?;
        let holder = self
            .people
            .key_holder(&keys::sha256_hex(key.der_bytes()))
            .await?
            .filter(|holder| holder.role == Role::Node);
        let node = holder.ok_or_else(|| {
            Error::unauthenticated("this key is not an enrolled node's").hint("it may have been revoked")
        })?;
        let certificate_pem =
            self.authority.issue(&signing_request, &node.name, Role::Node).map_err(unusable)?.pem;
        Ok(RenewResponse { certificate_pem, lifetime_ms: self.authority.node_lifetime.as_millis() as u64 })
    }
}

fn unusable(error: anyhow::Error) -> Error {
    Error::invalid(format!("the signing request is unusable: {error}"))
}

impl Membership {
    async fn redeem(&self, origin: &RequestInfo, request: EnrolRequest) -> Result<EnrolResponse, Error> {
        let now = crate::clock::now();
        let token = self.people.token(&keys::sha256_hex(&request.secret)).await?;
        let token = check_token(token, request.as_node, now).map_err(Error::unauthenticated)?;
        let register = async |name: Name| {
            let issued =
                self.authority.issue(&request.signing_request, &name, token.role).map_err(unusable)?;
            if token.role != Role::Node {
                self.check_name_is_free(&name).await?;
            }
            let newcomer = self.access.act_as(Principal::new(name.clone(), token.role), origin.clone());
            let action = if token.role == Role::Node { Action::JoinFleet } else { Action::LogIn };
            let enrolled = async {
                Ok(self.people.enrol(Some(&token), &name, token.role, &issued.key_sha256, now).await?)
            };
            newcomer
                .audited(action, AuditTarget::named(&name).with("token", Some(&token.id)), enrolled)
                .await?;
            Ok::<_, Error>((name, issued))
        };
        let hint = Name::from_hint(&request.name_hint);
        let (name, issued) = match (token.name.clone(), wire::parse_optional::<Name>(request.name.clone())?) {
            (Some(given), Some(asked)) if given != asked => {
                return Err(
                    Error::refused(format!("this token is for the name {given}")).hint("leave out --name")
                );
            }
            (Some(given), _) => register(given).await?,
            // Nodes grant rights to people by name, so no person may pick their own.
            (None, _) if token.role != Role::Node => register(hint.with_random_suffix()).await?,
            (None, Some(asked)) => register(asked).await?,
            // Machines from one image often share a host name.
            (None, None) => match register(hint.clone()).await {
                Ok(registered) => registered,
                Err(_) => register(hint.with_random_suffix()).await?,
            },
        };
        if token.role == Role::Node {
            let (name, team) = (name.clone(), token.team.clone());
            self.fleet.apply(move |fleet, _| fleet.enrol(&name, team)).await?;
        }
        tracing::info!(%name, role = %token.role, token = token.id, "enrolled");
        Ok(EnrolResponse {
            name: name.into(),
            role: token.role.to_string(),
            certificate_pem: issued.pem,
            authority_pem: self.authority.pem(),
        })
    }
}

fn check_token(token: Option<TokenRow>, as_node: bool, now: Timestamp) -> Result<TokenRow, String> {
    let next_step = "ask an admin for a new one (`muster token create`)";
    match token {
        None => Err(format!("the hub does not know this token, which may have been revoked; {next_step}")),
        Some(token) if token.uses_left == 0 => Err(format!("the token has been used already; {next_step}")),
        Some(token) if token.expires_at <= now => {
            Err(format!("the token expired at {:.0}; {next_step}", token.expires_at))
        }
        Some(token) if token.role == Role::Node && !as_node => {
            Err("this token is for a node; use `muster node join`".into())
        }
        Some(token) if token.role != Role::Node && as_node => {
            Err("this token is for a person; use `muster login`".into())
        }
        Some(token) => Ok(token),
    }
}
