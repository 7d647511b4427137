//! Signing in by OpenID Connect. The provider says who somebody is and which groups they are in, and the hub keeps
//! asking it.

mod devices;
mod id_token;
mod provider;
mod renewal;
mod rows;

pub(crate) use provider::CALLBACK;
pub(crate) use renewal::Renewals;

use super::teams::Groups;
use super::{Membership, Teams};
use crate::access::audit::AuditTarget;
use crate::access::people::Principal;
use crate::access::{Action, Actor, RequestInfo};
use crate::background::to_completion;
use crate::repos::forge::Forges;
use crate::storage::Db;
use crate::storage::db::StoreError;
use base64::prelude::*;
use jiff::{SignedDuration, Timestamp};
use muster_common::base::ids::Name;
use muster_common::base::keyed_lock::KeyedLock;
use muster_common::base::sealing::SealingKey;
use muster_common::base::text::{one_line, quoted};
use muster_common::base::wire;
use muster_common::config::settings::Settings;
use muster_common::fleet::role::Role;
use muster_common::{Error, Result};
use provider::{Account, Challenge, Provider};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) const TIME_TO_SIGN_IN: SignedDuration = SignedDuration::from_mins(10);
const ATTEMPT: &str = "attempt to sign in";

pub(crate) struct SignIn {
    db: Db,
    membership: Arc<Membership>,
    teams: Arc<Teams>,
    master_key: Arc<SealingKey>,
    settings: Arc<Settings>,
    provider: Option<Provider>,
    /// By subject. A refresh token may work only once, so a sign-in and a renewal take turns.
    accounts: KeyedLock<String>,
}

/// The browser keeps it, encrypted, so that a stranger costs the hub no memory and a restart spoils no attempt.
#[derive(Serialize, Deserialize)]
struct Attempt {
    challenge: Challenge,
    page: String,
    expires_at: Timestamp,
}

/// What somebody's groups give them.
#[derive(PartialEq)]
struct Rights {
    role: Role,
    teams: BTreeMap<Name, Role>,
}

impl Rights {
    fn target(&self, person: &Name) -> AuditTarget {
        let teams = wire::strings(self.teams.iter().map(|(team, role)| format!("{team}:{role}"))).join(",");
        AuditTarget::named(person)
            .with("role", Some(self.role))
            .with("teams", Some(teams).filter(|teams| !teams.is_empty()))
    }
}

impl SignIn {
    pub(crate) fn new(
        membership: Arc<Membership>,
        teams: Arc<Teams>,
        forges: Arc<Forges>,
        master_key: Arc<SealingKey>,
        settings: Arc<Settings>,
        console_url: &str,
    ) -> anyhow::Result<Self> {
        let (db, provider) = (teams.db.clone(), Provider::new(&settings, forges, console_url)?);
        Ok(Self { db, membership, teams, master_key, settings, provider, accounts: KeyedLock::default() })
    }

    pub(crate) fn has_provider(&self) -> bool {
        self.provider.is_some()
    }

    fn provider(&self) -> Result<&Provider> {
        self.provider.as_ref().ok_or_else(|| {
            Error::not_found("this hub has no sign-in provider")
                .hint("ask an admin for a token, and run `muster login TOKEN`")
        })
    }

    /// Returns where to send the browser, and what it must bring back to [`Self::finish`].
    pub(crate) async fn begin(&self, page: &str) -> Result<(String, String)> {
        let (url, challenge) = self.provider()?.challenge().await?;
        let attempt =
            Attempt { challenge, page: page.to_owned(), expires_at: crate::clock::now() + TIME_TO_SIGN_IN };
        let sealed = self.master_key.seal(ATTEMPT, serde_json::json!(attempt).to_string().as_bytes());
        Ok((url, BASE64_URL_SAFE_NO_PAD.encode(sealed.map_err(StoreError::failed)?)))
    }

    /// Returns the secret of a new session, and the page that the attempt began at.
    pub(crate) async fn finish(
        self: &Arc<Self>,
        origin: RequestInfo,
        attempt: &str,
        (state, code): (&str, &str),
    ) -> Result<(String, String)> {
        let plain = BASE64_URL_SAFE_NO_PAD
            .decode(attempt)
            .ok()
            .and_then(|sealed| self.master_key.unseal(ATTEMPT, &sealed));
        let Attempt { challenge, page, .. } = (plain
            .and_then(|plain| serde_json::from_slice::<Attempt>(&plain).ok()))
        .filter(|attempt| attempt.challenge.state == state && attempt.expires_at > crate::clock::now())
        .ok_or_else(|| {
            Error::unauthenticated("that sign-in began in another browser, or more than 10 minutes ago")
                .hint("sign in again")
        })?;
        let (this, code) = (self.clone(), code.to_owned());
        to_completion(async move {
            let (account, tokens) = this.provider()?.redeem(&code, challenge).await?;
            let person = this.admit(origin, &account, tokens.refresh_token()).await?;
            Ok((this.membership.access.start_session_of(&person).await?, page))
        })
        .await
    }

    /// `None` for a stranger. No team's group makes an admin of the hub.
    async fn rights_of(&self, account: &Account) -> Result<Option<Rights>> {
        let Settings { oidc_viewers, oidc_submitters, oidc_admins, .. } = &*self.settings;
        let of_hub = Groups {
            viewers: oidc_viewers.clone(),
            submitters: oidc_submitters.clone(),
            admins: oidc_admins.clone(),
        };
        let rows = self.teams.rows().await?.into_iter();
        let teams = BTreeMap::from_iter(
            rows.filter_map(|row| Some((row.name, row.groups.role_of(&account.groups)?))),
        );
        let role = teams
            .values()
            .map(|role| Role::Submitter.min(*role))
            .chain(of_hub.role_of(&account.groups))
            .max();
        Ok(role.map(|role| Rights { role, teams }))
    }

    async fn admit(
        &self,
        origin: RequestInfo,
        account: &Account,
        refresh_token: Option<&str>,
    ) -> Result<Name> {
        let (issuer, _turn) = (self.provider()?.issuer.as_str(), self.accounts.lock(&account.subject).await);
        let known = self.person_of(issuer, &account.subject).await?;
        let name = known.clone().map_or_else(|| self.name_for(account), Ok)?;
        let rights = self.rights_of(account).await?;
        let target = rights.as_ref().map_or_else(|| AuditTarget::named(&name), |rights| rights.target(&name));
        let newcomer =
            Principal::new(name.clone(), rights.as_ref().map_or(Role::Viewer, |rights| rights.role));
        let work = async {
            let Some(rights) = rights else {
                if known.is_some() {
                    self.lapse(&name, "no_group").await?;
                }
                return Err(Error::denied(format!("{name} is in no group that may use this hub"))
                    .hint("ask an admin for one"));
            };
            let mut statements = Vec::new();
            if known.is_none() {
                self.membership.check_name_is_free(&name).await?;
                statements = rows::claim_name(&name, issuer, &account.subject, rights.role);
            }
            statements.push(self.save_token(&name, refresh_token)?);
            self.grant(&name, &rights, statements).await.map_err(|error| match error.cause() {
                Some(StoreError::Conflict(_)) => error.with_kind(muster_common::Kind::Denied),
                _ => error,
            })
        };
        let target = target.with("subject", Some(one_line(&account.subject)));
        self.membership.access.act_as(newcomer, origin).audited(Action::LogIn, target, work).await?;
        Ok(name)
    }

    /// The name is settled at the first sign-in. After that only the subject counts.
    fn name_for(&self, account: &Account) -> Result<Name> {
        let claim = &self.settings.oidc_name_claim;
        let step = "an admin can choose another claim with the hub's `oidc_name_claim`";
        let given = account
            .name
            .as_ref()
            .ok_or_else(|| Error::denied(format!("the provider gives no `{claim}`")).hint(step))?;
        given.replace('@', "_").parse().map_err(|_| {
            Error::denied(format!(
                "the provider's `{claim}` is {}, which cannot be a name here",
                quoted(given)
            ))
            .hint(step)
        })
    }

    /// Lets the next account of that name at the provider become this person.
    pub(crate) async fn allow(&self, caller: &Actor, name: &str) -> Result<()> {
        let work = async {
            let name: Name = name.parse()?;
            if self.membership.people.person(&name).await?.is_none() {
                return Err(Error::not_found(format!("nobody is named {name}"))
                    .hint("a newcomer needs only a group, and `muster user list` shows the others"));
            }
            self.provider()?;
            self.membership.check_name_is_free(&name).await?;
            Ok(self.db.write(vec![rows::offer_name(&name)]).await?)
        };
        caller.audited(Action::AllowUser, AuditTarget::valid::<Name>(name), work).await
    }
}
