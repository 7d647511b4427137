//! Keeps asking the provider about everybody who has signed in, and ends what it no longer vouches for.

use super::rows::{self, Identity};
use super::{Rights, SignIn};
use crate::access::audit::AuditTarget;
use crate::access::people::{Principal, end_logins};
use crate::access::{Action, Actor, RequestInfo};
use crate::background::Task;
use crate::nodes::teams::news;
use crate::storage::db::engine::{Statement, sql};
use muster_common::base::ids::Name;
use muster_common::fleet::audit::Via;
use muster_common::fleet::role::Role;
use muster_common::json::events::TeamState;
use muster_common::{Error, Kind, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

const AT_ONCE: u32 = 16;
/// A sign-in or a change to a team's groups brings a renewal forward, and wakes nothing.
const MAX_PAUSE: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_secs(60);

fn in_a_while(time: Duration) -> i64 {
    crate::clock::now().as_millisecond() + time.as_millis() as i64
}

pub(crate) struct Renewals(pub Arc<SignIn>);

impl Task for Renewals {
    async fn run_once(&mut self) -> Result<Duration> {
        let (next, now) = (self.0.next_to_renew(AT_ONCE).await?, crate::clock::now().as_millisecond());
        let most = MAX_PAUSE.min(self.0.settings.oidc_renew_every);
        let Some(first) = next.first() else {
            return Ok(if self.0.has_provider() { most } else { Duration::MAX });
        };
        let pause = Duration::from_millis((first.renew_at - now).try_into().unwrap_or(0)).min(most);
        let mut due = Vec::new();
        for identity in next.iter().filter(|identity| identity.renew_at <= now) {
            due.push(self.0.renew(identity));
        }
        futures_util::future::join_all(due).await.into_iter().collect::<Result<()>>().map(|()| pause)
    }
}

impl SignIn {
    async fn renew(&self, Identity { person, subject, .. }: &Identity) -> Result<()> {
        let _turn = self.accounts.lock(subject).await;
        let Some(identity) = self.identity(person).await? else { return Ok(()) };
        let has_run_out = identity.valid_until <= crate::clock::now().as_millisecond();
        let Some(token) = self.token_of(&identity) else {
            return if has_run_out {
                self.lapse(person, "not_renewable").await
            } else {
                self.put_off(&identity).await
            };
        };
        match Box::pin(self.ask_provider(&identity, token)).await {
            Ok(Some(rights)) => self.keep_rights(person, rights).await,
            Ok(None) => self.lapse(person, "no_group").await,
            Err(error) if error.kind() == Kind::Unauthenticated => self.lapse(person, "refused").await,
            // An outage ends nothing for good. Rights that run out meanwhile come back with the provider.
            Err(error) => {
                tracing::warn!(%person, "cannot renew a sign-in: {error}");
                if has_run_out {
                    self.membership.people.announce_revocation();
                }
                self.put_off(&identity).await
            }
        }
    }

    async fn ask_provider(&self, identity: &Identity, token: String) -> Result<Option<Rights>> {
        let provider = self.provider()?;
        // Another provider must not be handed this one's token.
        if provider.issuer.as_str() != identity.issuer {
            return Err(Error::unavailable(format!(
                "it is from {}, which is no longer `oidc_issuer`",
                identity.issuer
            )));
        }
        let tokens = provider.refresh(token).await?;
        // The old one may be spent, so the new one is saved before anything else can fail.
        if let Some(token) = tokens.refresh_token() {
            self.db.write(vec![self.save_token(&identity.person, Some(token))?]).await?;
        }
        self.rights_of(&provider.renewed(&tokens, identity.subject.clone()).await?).await
    }

    /// The next try comes no later than the end of the sign-in, so that open streams end on time.
    async fn put_off(&self, Identity { person, valid_until, .. }: &Identity) -> Result<()> {
        let retry = in_a_while(RETRY_AFTER.min(self.settings.oidc_renew_every));
        let at =
            if *valid_until > crate::clock::now().as_millisecond() { retry.min(*valid_until) } else { retry };
        let update = sql("UPDATE identities SET renew_at = $2 WHERE person = $1 AND renew_at IS NOT NULL");
        Ok(self.db.write(vec![update.text(person).integer(at)]).await?)
    }

    fn acting_for(&self, person: &Name, role: Role) -> Actor {
        self.membership
            .access
            .act_as(Principal::new(person.clone(), role), RequestInfo::internal(Via::Automation))
    }

    /// Only a renewal that changes something is audited.
    async fn keep_rights(&self, person: &Name, rights: Rights) -> Result<()> {
        let role = self.membership.people.person(person).await?.map(|person| person.role);
        let granted = self.grant(person, &rights, Vec::new());
        if role == Some(rights.role) && self.teams_by_provider(person).await? == rights.teams {
            return granted.await;
        }
        self.acting_for(person, rights.role)
            .audited(Action::ChangeRights, rights.target(person), granted)
            .await
    }

    /// Gives them those rights for another `oidc_lifetime`, in one write with `statements`.
    pub(super) async fn grant(
        &self,
        person: &Name,
        rights: &Rights,
        mut statements: Vec<Statement>,
    ) -> Result<()> {
        let extend =
            sql("UPDATE identities SET renew_at = $2, valid_until = $3 WHERE person = $1").text(person);
        statements.extend(rows::set_rights(person, rights));
        statements.push(
            extend
                .integer(in_a_while(self.settings.oidc_renew_every))
                .integer(in_a_while(self.settings.oidc_lifetime)),
        );
        let before = self.membership.people.person(person).await?;
        self.write_rights(person, &rights.teams, statements).await?;
        if before
            .zip(self.membership.people.person(person).await?)
            .is_some_and(|(before, now)| !now.has_rights_of(&before))
        {
            self.membership.people.announce_revocation();
        }
        Ok(())
    }

    /// Ends their logins. Their API tokens, schedules and triggers do nothing until they sign in again, since a
    /// refresh token also runs out for somebody who is only on holiday.
    pub(super) async fn lapse(&self, person: &Name, why: &str) -> Result<()> {
        let end = sql("UPDATE identities SET sealed_token = NULL, renew_at = NULL, valid_until = $2
             WHERE person = $1 AND renew_at IS NOT NULL");
        let mut statements =
            vec![end.text(person).integer(in_a_while(Duration::ZERO) - 1000), rows::leave_teams(person)];
        statements.extend(end_logins(person));
        let work = async {
            self.write_rights(person, &BTreeMap::new(), statements).await?;
            self.membership.people.announce_revocation();
            tracing::info!(%person, why, "a sign-in has lapsed");
            Ok(())
        };
        let target = AuditTarget::named(person).with("why", Some(why));
        self.acting_for(person, Role::Viewer).audited(Action::Lapse, target, work).await
    }

    /// `teams` are those that the statements leave them in. Each team that changes gets an event.
    async fn write_rights(
        &self,
        person: &Name,
        teams: &BTreeMap<Name, Role>,
        mut statements: Vec<Statement>,
    ) -> Result<()> {
        let before = self.teams_by_provider(person).await?;
        let changed = BTreeSet::from_iter(
            before.keys().chain(teams.keys()).filter(|team| before.get(*team) != teams.get(*team)),
        );
        let has_news = !changed.is_empty();
        statements.extend(news(changed, TeamState::Changed));
        self.membership.people.change_rights(Some(person), statements).await?;
        if has_news {
            self.teams.events.wake_readers();
        }
        Ok(())
    }
}
