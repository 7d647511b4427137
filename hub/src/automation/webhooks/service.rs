//! Adding, listing, testing and removing webhooks.

use crate::access::Action;
use crate::access::integrations::{WebhookPlan, WebhookProgress, WebhookRow};
use crate::api::grpc::{Answer, Services, to_completion};
use crate::automation::webhooks::{self, Message};
use jiff::Timestamp;
use muster_common::base::ids::{Name, random_id};
use muster_common::base::text::quoted;
use muster_common::base::wire;
use muster_common::base::wire::Invalid;
use muster_common::json::events::{Topic, WebhookFormat};
use muster_common::require;
use muster_proto::v1::{self as proto, Webhook, webhooks_server::Webhooks};
use std::collections::BTreeSet;
use tonic::{Request, Response, Status};

const MAX_WEBHOOKS: usize = 32;
const EVERY_TOPIC: [Topic; 4] = [Topic::Jobs, Topic::RemovedJobs, Topic::Nodes, Topic::Containers];
/// What people want to hear of in a chat.
const NEWSWORTHY: [&str; 6] = ["succeeded", "failed", "timed_out", "lost", "quarantined", "offline"];

impl From<WebhookRow> for Webhook {
    fn from(WebhookRow { name, plan, progress, .. }: WebhookRow) -> Self {
        Self {
            name: name.into(),
            origin: plan.origin,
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
fn checked_states(states: Vec<String>, topics: &BTreeSet<Topic>) -> Result<Vec<String>, Invalid> {
    let chosen = EVERY_TOPIC.into_iter().filter(|topic| topics.is_empty() || topics.contains(topic));
    let possible: BTreeSet<&str> = chosen.flat_map(Topic::states).copied().collect();
    if let Some(state) = states.iter().find(|state| !possible.contains(state.as_str())) {
        let possible = wire::strings(possible).join(", ");
        return Err(Invalid(format!("{} is no state of these topics; use one of {possible}", quoted(state))));
    }
    Ok(states.into_iter().collect::<BTreeSet<_>>().into_iter().collect())
}

impl Services {
    async fn webhook(&self, name: String) -> Result<WebhookRow, Status> {
        let name: Name = name.try_into()?;
        let row = self.store.webhooks().await?.into_iter().find(|row| row.name == name);
        row.ok_or_else(|| {
            Status::not_found(format!("no webhook is named {name}; `muster webhook list` shows them"))
        })
    }
}

#[tonic::async_trait]
impl Webhooks for Services {
    async fn add(&self, request: Request<proto::AddWebhookRequest>) -> Answer<proto::AddWebhookResponse> {
        self.audited(Action::AddWebhook, request, |caller, request| async move {
            let (name, url) = (request.name.try_into()?, webhooks::parse_url(&request.url)?);
            let format = wire::word(&request.format, "format of a webhook")?;
            let topics: BTreeSet<_> = Topic::parse_all(&request.topics)?.into_iter().collect();
            let mut states = checked_states(request.states, &topics)?;
            if format == WebhookFormat::Slack && topics.is_empty() && states.is_empty() {
                states = wire::strings(NEWSWORTHY);
            }
            require!(
                self.store.webhooks().await?.len() < MAX_WEBHOOKS,
                "a hub has at most {MAX_WEBHOOKS} webhooks; `muster webhook rm` makes room"
            );
            let (id, origin) = (random_id(), url.origin().ascii_serialization());
            let (sealed, secret) = self.webhooks.seal(&id, &url)?;
            let (topics, added_by) = (topics.into_iter().collect(), caller.name.clone());
            let plan = WebhookPlan { origin, format, topics, states, added_by, added_at: Timestamp::now() };
            let progress = WebhookProgress { cursor: self.store.newest_event().await?, ..Default::default() };
            let (hub, row) = (self.clone(), WebhookRow { id, name, plan, sealed, progress });
            to_completion(async move {
                hub.store.add_webhook(&row).await?;
                hub.webhooks.changed.notify_one();
                Ok(Response::new(proto::AddWebhookResponse { webhook: Some(row.into()), secret }))
            })
            .await
        })
        .await
    }

    async fn list(
        &self,
        request: Request<proto::ListWebhooksRequest>,
    ) -> Answer<proto::ListWebhooksResponse> {
        self.admit(request, Action::ReadAdministration).await?;
        let webhooks = self.store.webhooks().await?.into_iter().map(Into::into).collect();
        Ok(Response::new(proto::ListWebhooksResponse { webhooks }))
    }

    async fn remove(&self, request: Request<proto::WebhookRequest>) -> Answer<Webhook> {
        self.audited(Action::RemoveWebhook, request, |_, request| async move {
            let (hub, row) = (self.clone(), self.webhook(request.name).await?);
            to_completion(async move {
                hub.store.remove_webhook(&row.id).await?;
                hub.webhooks.changed.notify_one();
                Ok(Response::new(row.into()))
            })
            .await
        })
        .await
    }

    async fn test(&self, request: Request<proto::WebhookRequest>) -> Answer<Webhook> {
        self.audited(Action::TestWebhook, request, |caller, request| async move {
            let row = self.webhook(request.name).await?;
            let sent = webhooks::send(self, &row, &Message::test(&row, &caller.name)).await;
            sent.map_err(|failure| Status::failed_precondition(failure.why))?;
            Ok(Response::new(row.into()))
        })
        .await
    }
}
