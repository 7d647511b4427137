//! What a webhook is sent.

use super::Webhooks;
use super::chat::{self, Line};
use super::rows::WebhookRow;
use crate::storage::db::StoreResult;
use muster_common::base::ids::{Name, random_id};
use muster_common::json::events::{self, WebhookFormat};
use muster_proto::v1::Event;
use muster_proto::v1::event::Status;
use serde_json::json;

pub(crate) struct Message {
    /// The same at every try.
    pub(super) id: String,
    pub(super) body: String,
}

impl Message {
    pub(crate) fn test(row: &WebhookRow, by: &Name) -> Self {
        let data = json!({"webhook": row.name, "by": by});
        let body = match row.plan.format {
            WebhookFormat::Json => json!({"id": 0, "at": crate::clock::now(), "topic": "test", "data": data}),
            WebhookFormat::Slack => {
                chat::for_slack(&[Line::plain(format!("{by} is testing webhook {}", row.name))])
            }
        };
        Self { id: format!("{}_{}", row.id, random_id()), body: body.to_string() }
    }
}

impl Webhooks {
    /// `None` unless the webhook wants the event.
    pub(super) async fn message_for(&self, row: &WebhookRow, event: &Event) -> StoreResult<Option<Message>> {
        let Some(status) = &event.status else { return Ok(None) };
        let body = match row.plan.format {
            WebhookFormat::Slack => self.line_for(row, status).await?.map(|line| chat::for_slack(&[line])),
            WebhookFormat::Json if row.plan.wants(status) && self.may_have(row, status).await? => {
                Some(events::Event::value(event))
            }
            WebhookFormat::Json => None,
        };
        // A restored hub gives an id again, at another time.
        Ok(body.map(|body| Message {
            id: format!("{}_{}_{}", row.id, event.id, event.at),
            body: body.to_string(),
        }))
    }

    /// A personal webhook gets only what is its owner's own, and nothing once they are revoked.
    pub(super) async fn may_have(&self, row: &WebhookRow, status: &Status) -> StoreResult<bool> {
        if let Some(team) = &row.plan.team
            && !self.owners.is_of_team(status, team).await?
        {
            return Ok(false);
        }
        let owner = &row.plan.added_by;
        let since = match status {
            _ if !row.plan.is_personal => return Ok(true),
            Status::Job(job) if job.submitter != owner.as_str() => None,
            Status::Trigger(one) | Status::Campaign(one) => {
                (one.owner == owner.as_str()).then_some(one.created_at)
            }
            _ => match chat::job_of(status) {
                Some(id) => self
                    .store
                    .ownership(&id)
                    .await?
                    .filter(|whose| whose.owner == *owner)
                    .map(|whose| whose.since),
                None => None,
            },
        };
        let Some(since) = since else { return Ok(false) };
        let person = self.people.person(owner).await?;
        let Some(person) =
            person.filter(|person| !person.revoked && row.is_of(person) && since >= person.owns_since)
        else {
            return Ok(false);
        };
        // They may have left the job's team.
        self.owners.may_see(&person, status).await.map_err(crate::storage::db::StoreError::failed)
    }
}
