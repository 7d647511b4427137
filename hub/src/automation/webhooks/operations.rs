//! Adding, listing, testing and removing webhooks.

use super::Webhooks;
use super::chat::NEWSWORTHY;
use crate::access::audit::AuditTarget;
use crate::access::{Action, Actor, Resource, authorize};
use crate::automation::webhooks::rows::{WebhookPlan, WebhookProgress, WebhookRow};
use crate::automation::webhooks::{self, Message};
use crate::background::to_completion;
use jiff::Timestamp;
use muster_common::base::cron::Timetable;
use muster_common::base::ids::{Name, random_id};
use muster_common::base::text::{one_line, quoted, shorten};
use muster_common::base::wire;
use muster_common::json::events::{Topic, WebhookFormat};
use muster_common::{Error, require};
use muster_proto::v1::{self as proto, Webhook};
use std::collections::BTreeSet;
use std::sync::Arc;

const MAX_WEBHOOKS: usize = 32;
const MAX_PERSONAL: usize = 256;
const MAX_FOR_ONE: usize = 4;
const SLACK: &str = "https://hooks.slack.com";

impl From<WebhookRow> for Webhook {
    fn from(WebhookRow { name, plan, progress, .. }: WebhookRow) -> Self {
        Self {
            name,
            owner: plan.is_personal.then(|| plan.added_by.to_string()),
            digest: plan.digest.map(|(cron, time_zone)| proto::Digest { cron, time_zone }),
            origin: plan.origin,
            team: plan.team.map(String::from),
            format: plan.format.to_string(),
            topics: wire::strings(plan.topics),
            states: plan.states,
            added_by: plan.added_by.into(),
            added_at: plan.added_at.as_millisecond(),
            delivered: progress.delivered,
            dropped: progress.dropped,
            last_error: progress.last_error,
            retry_at: progress.retry_at.map(Timestamp::as_millisecond),
        }
    }
}

/// A state that none of the topics has would match nothing, for ever and in silence.
fn checked_states(states: Vec<String>, topics: &BTreeSet<Topic>) -> Result<Vec<String>, Error> {
    let every = <Topic as strum::VariantNames>::VARIANTS.iter().filter_map(|name| name.parse::<Topic>().ok());
    let chosen = every.filter(|topic| topics.is_empty() || topics.contains(topic));
    let possible: BTreeSet<&str> = chosen.flat_map(Topic::states).copied().collect();
    if let Some(state) = states.iter().find(|state| !possible.contains(state.as_str())) {
        let possible = wire::strings(possible).join(", ");
        return Err(Error::invalid(format!("{} is not a state of these topics", quoted(state)))
            .hint(format!("use one of {possible}")));
    }
    Ok(states.into_iter().collect::<BTreeSet<_>>().into_iter().collect())
}

impl Webhooks {
    /// How many have failed at their latest try.
    pub(crate) async fn count_failing(&self, caller: &Actor) -> Result<usize, Error> {
        authorize(caller, Action::ReadFleet, Resource::Hub)?;
        let rows = self.rows().await?.into_iter().filter(|row| caller.sees_team(row.plan.team.as_ref()));
        Ok(rows.filter(|row| row.progress.last_error.is_some()).count())
    }

    /// A person's own comes before the hub's. An admin names somebody else's as `OWNER/NAME`.
    async fn webhook(&self, caller: &Actor, name: &str) -> Result<WebhookRow, Error> {
        let mut rows = self.visible_to(caller).await?;
        let named = |name: &str| rows.iter().position(|row| row.name == name);
        let place = named(&format!("{}/{name}", caller.name)).or(named(name)).ok_or_else(|| {
            Error::not_found(format!("no webhook is named {}", one_line(&shorten(name, 200))))
                .hint("`muster webhook list` shows them")
        })?;
        Ok(rows.swap_remove(place))
    }

    async fn visible_to(&self, caller: &Actor) -> Result<Vec<WebhookRow>, Error> {
        let (mut rows, is_admin) =
            (self.rows().await?, caller.may(Action::ReadAdministration, Resource::Hub));
        rows.retain(|row| is_admin || row.is_of(caller));
        Ok(rows)
    }

    /// Otherwise anybody could have the hub post to its own network.
    fn check_personal(caller: &Actor, origin: &str, rows: &[WebhookRow]) -> Result<(), Error> {
        let is_known =
            origin == SLACK || rows.iter().any(|row| !row.plan.is_personal && row.plan.origin == origin);
        if !is_known && !caller.may(Action::AddWebhook, Resource::Hub) {
            return Err(Error::denied(format!(
                "a personal webhook leads to {SLACK}, or to a host that one of the hub's leads to"
            ))
            .hint(format!("ask an admin to add one for {origin}")));
        }
        let personal = || rows.iter().filter(|row| row.plan.is_personal);
        require!(
            personal().filter(|row| row.is_of(caller)).count() < MAX_FOR_ONE
                && personal().count() < MAX_PERSONAL,
            "a person has at most {MAX_FOR_ONE} webhooks, and a hub {MAX_PERSONAL} personal ones; `muster webhook rm` makes room"
        );
        Ok(())
    }

    pub(crate) async fn add(
        self: &Arc<Self>,
        caller: &Actor,
        request: proto::AddWebhookRequest,
    ) -> Result<proto::AddWebhookResponse, Error> {
        let origin = webhooks::parse_url(&request.url).ok().map(|url| url.origin().ascii_serialization());
        let target = AuditTarget::valid::<Name>(&request.name).with("origin", origin);
        let action = if request.personal { Action::AddOwnWebhook } else { Action::AddWebhook };
        let work = async move {
            let (name, url): (Name, _) = (request.name.try_into()?, webhooks::parse_url(&request.url)?);
            let format = wire::word(&request.format, "format of a webhook")?;
            let topics: BTreeSet<_> = Topic::parse_all(&request.topics)?.into_iter().collect();
            let mut states = checked_states(request.states, &topics)?;
            if format == WebhookFormat::Slack && topics.is_empty() && states.is_empty() {
                states = wire::strings(NEWSWORTHY);
            }
            let (id, origin, rows) = (random_id(), url.origin().ascii_serialization(), self.rows().await?);
            match request.personal {
                true => Self::check_personal(caller, &origin, &rows)?,
                false => require!(
                    rows.iter().filter(|row| !row.plan.is_personal).count() < MAX_WEBHOOKS,
                    "a hub has at most {MAX_WEBHOOKS} webhooks; `muster webhook rm` makes room"
                ),
            }
            let (mut progress, now) = (
                WebhookProgress { cursor: self.events.newest().await?, ..Default::default() },
                crate::clock::now(),
            );
            if let Some(digest) = &request.digest {
                require!(
                    format == WebhookFormat::Slack,
                    "a digest is for a chat, and needs the format `slack`"
                );
                let first =
                    Timetable::new(&digest.cron, &digest.time_zone).and_then(|times| times.first_after(now));
                progress.digest_at = Some(first.map_err(|fault| fault.in_field("digest"))?);
            }
            let (sealed, secret) = self.seal(&id, &url)?;
            let plan = WebhookPlan {
                team: caller.team_named(request.team).await?,
                origin,
                format,
                topics: topics.into_iter().collect(),
                states,
                added_by: caller.name.clone(),
                added_at: now,
                is_personal: request.personal,
                digest: request.digest.map(|digest| (digest.cron, digest.time_zone)),
            };
            let name = if request.personal { format!("{}/{name}", caller.name) } else { name.into() };
            let (this, row) = (self.clone(), WebhookRow { id, name, plan, sealed, progress });
            to_completion(async move {
                this.add_webhook(&row).await?;
                this.changed.notify_one();
                Ok(proto::AddWebhookResponse { webhook: Some(row.into()), secret })
            })
            .await
        };
        caller.audited(action, target, work).await
    }

    pub(crate) async fn list(&self, caller: &Actor) -> Result<Vec<Webhook>, Error> {
        authorize(caller, Action::AddOwnWebhook, Resource::Hub)?;
        Ok(self.visible_to(caller).await?.into_iter().map(Into::into).collect())
    }

    pub(crate) async fn remove(
        self: &Arc<Self>,
        caller: &Actor,
        request: proto::WebhookRequest,
    ) -> Result<Webhook, Error> {
        caller
            .audited(Action::RemoveWebhook, target(&request), async move {
                let (this, row) = (self.clone(), self.webhook(caller, &request.name).await?);
                to_completion(async move {
                    this.remove_webhook(&row.id).await?;
                    this.changed.notify_one();
                    Ok(row.into())
                })
                .await
            })
            .await
    }

    pub(crate) async fn test(
        &self,
        caller: &Actor,
        request: proto::WebhookRequest,
    ) -> Result<Webhook, Error> {
        caller
            .audited(Action::TestWebhook, target(&request), async move {
                let row = self.webhook(caller, &request.name).await?;
                let sent = webhooks::send(self, &row, &Message::test(&row, &caller.name)).await;
                sent.map_err(|failure| Error::refused(failure.why))?;
                Ok(row.into())
            })
            .await
    }
}

fn target(request: &proto::WebhookRequest) -> AuditTarget {
    let (owner, name) = request.name.split_once('/').unwrap_or(("", &request.name));
    AuditTarget::valid::<Name>(name).with("owner", owner.parse::<Name>().ok())
}
