//! Adding, listing, testing and removing webhooks.

use super::Webhooks;
use crate::access::audit::AuditTarget;
use crate::access::{Action, Actor, Resource, authorize};
use crate::automation::webhooks::rows::{WebhookPlan, WebhookProgress, WebhookRow};
use crate::automation::webhooks::{self, Message};
use crate::background::to_completion;
use jiff::Timestamp;
use muster_common::base::ids::{Name, random_id};
use muster_common::base::text::quoted;
use muster_common::base::wire;
use muster_common::json::events::{Topic, WebhookFormat};
use muster_common::{Error, require};
use muster_proto::v1::{self as proto, Webhook};
use std::collections::BTreeSet;
use std::sync::Arc;

const MAX_WEBHOOKS: usize = 32;

/// What people want to hear of in a chat.
const NEWSWORTHY: [&str; 6] = ["succeeded", "failed", "timed_out", "lost", "quarantined", "offline"];

impl From<WebhookRow> for Webhook {
    fn from(WebhookRow { name, plan, progress, .. }: WebhookRow) -> Self {
        Self {
            name: name.into(),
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

    async fn webhook(&self, name: String) -> Result<WebhookRow, Error> {
        let name: Name = name.try_into()?;
        let row = self.rows().await?.into_iter().find(|row| row.name == name);
        row.ok_or_else(|| {
            Error::not_found(format!("no webhook is named {name}")).hint("`muster webhook list` shows them")
        })
    }

    pub(crate) async fn add(
        self: &Arc<Self>,
        caller: &Actor,
        request: proto::AddWebhookRequest,
    ) -> Result<proto::AddWebhookResponse, Error> {
        let target = {
            let origin = crate::automation::webhooks::parse_url(&request.url)
                .ok()
                .map(|url| url.origin().ascii_serialization());
            AuditTarget::valid::<Name>(&request.name).with("origin", origin)
        };
        caller
            .audited(Action::AddWebhook, target, async move {
                let (name, url) = (request.name.try_into()?, webhooks::parse_url(&request.url)?);
                let format = wire::word(&request.format, "format of a webhook")?;
                let topics: BTreeSet<_> = Topic::parse_all(&request.topics)?.into_iter().collect();
                let mut states = checked_states(request.states, &topics)?;
                if format == WebhookFormat::Slack && topics.is_empty() && states.is_empty() {
                    states = wire::strings(NEWSWORTHY);
                }
                require!(
                    self.rows().await?.len() < MAX_WEBHOOKS,
                    "a hub has at most {MAX_WEBHOOKS} webhooks; `muster webhook rm` makes room"
                );
                let (id, origin) = (random_id(), url.origin().ascii_serialization());
                let (sealed, secret) = self.seal(&id, &url)?;
                let (topics, added_by) = (topics.into_iter().collect(), caller.name.clone());
                let team = caller.team_named(request.team).await?;
                let plan = WebhookPlan {
                    team,
                    origin,
                    format,
                    topics,
                    states,
                    added_by,
                    added_at: crate::clock::now(),
                };
                let progress = WebhookProgress { cursor: self.events.newest().await?, ..Default::default() };
                let (this, row) = (self.clone(), WebhookRow { id, name, plan, sealed, progress });
                to_completion(async move {
                    this.add_webhook(&row).await?;
                    this.changed.notify_one();
                    Ok(proto::AddWebhookResponse { webhook: Some(row.into()), secret })
                })
                .await
            })
            .await
    }

    pub(crate) async fn list(&self, caller: &Actor) -> Result<Vec<Webhook>, Error> {
        authorize(caller, Action::ReadAdministration, Resource::Hub)?;
        Ok(self.rows().await?.into_iter().map(Into::into).collect())
    }

    pub(crate) async fn remove(
        self: &Arc<Self>,
        caller: &Actor,
        request: proto::WebhookRequest,
    ) -> Result<Webhook, Error> {
        let target = AuditTarget::valid::<Name>(&request.name);
        caller
            .audited(Action::RemoveWebhook, target, async move {
                let (this, row) = (self.clone(), self.webhook(request.name).await?);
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
        let target = AuditTarget::valid::<Name>(&request.name);
        caller
            .audited(Action::TestWebhook, target, async move {
                let row = self.webhook(request.name).await?;
                let sent = webhooks::send(self, &row, &Message::test(&row, &caller.name)).await;
                sent.map_err(|failure| Error::refused(failure.why))?;
                Ok(row.into())
            })
            .await
    }
}
