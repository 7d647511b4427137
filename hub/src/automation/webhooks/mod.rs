//! Webhooks: where they lead, and one try at sending a message there.

mod chat;
mod digest;
mod message;
mod operations;
mod rows;
mod sender;

pub(crate) use message::Message;
pub(crate) use sender::Senders;

use crate::automation::webhooks::rows::WebhookRow;
use crate::repos::forge::Forges;
use crate::storage::Db;
use crate::storage::db::{StoreError, StoreResult};
use crate::storage::events::EventLog;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use muster_common::base::keys;
use muster_common::base::sealing::SealingKey;
use muster_common::base::text::shorten;
use muster_common::{Error, require};
use reqwest::Url;
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;

const KEY_LENGTH: usize = 32;
const DEADLINE: Duration = Duration::from_secs(15);

pub(crate) struct Webhooks {
    pub db: Db,
    pub events: EventLog,
    /// It knows whose each event is.
    pub owners: Arc<crate::nodes::Events>,
    /// Its HTTP client trusts what the hub trusts.
    pub forges: Arc<Forges>,
    pub master_key: Arc<SealingKey>,
    pub people: crate::access::people::People,
    pub store: crate::fleet::JobStore,
    pub console_url: String,
    /// It is notified when a webhook has been added or removed.
    pub changed: Notify,
}

pub(crate) struct Failure {
    pub why: String,
    /// The receiver objects to this message, and may take the next.
    is_about_the_message: bool,
    asked_pause: Option<Duration>,
}

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Self { why, is_about_the_message: false, asked_pause: None }
    }
}

/// No error repeats the text: a URL may be all that it takes to post to a chat.
pub(crate) fn parse_url(text: &str) -> Result<Url, Error> {
    let url = Url::parse(text).ok().filter(|url| ["https", "http"].contains(&url.scheme()));
    let url = url.filter(|_| text.len() <= 2048).ok_or_else(|| {
        Error::invalid("that is not a URL for a webhook")
            .hint("one looks like https://example.com/hooks/muster")
    })?;
    require!(url.port() != Some(0), "a webhook's URL needs a real port, not 0");
    Ok(url)
}

fn purpose(id: &str) -> String {
    format!("webhook {id}")
}

/// As Standard Webhooks has it.
fn signature(key: &[u8], id: &str, timestamp: i64, body: &str) -> String {
    format!("v1,{}", STANDARD.encode(keys::hmac_sha256(key, format!("{id}.{timestamp}.{body}").as_bytes())))
}

impl Webhooks {
    /// Makes a signing key. Returns it encrypted together with the URL, and as the receiver is to have it.
    pub(crate) fn seal(&self, id: &str, url: &Url) -> StoreResult<(Vec<u8>, String)> {
        let key = keys::random_secret::<KEY_LENGTH>().map_err(StoreError::failed)?;
        let sealed = self.master_key.seal(&purpose(id), &[&key[..], url.as_str().as_bytes()].concat());
        Ok((sealed.map_err(StoreError::failed)?, format!("whsec_{}", STANDARD.encode(key))))
    }

    fn unseal(&self, row: &WebhookRow) -> Option<([u8; KEY_LENGTH], Url)> {
        let plain = self.master_key.unseal(&purpose(&row.id), &row.sealed)?;
        let (key, url) = plain.split_first_chunk()?;
        Some((*key, str::from_utf8(url).ok()?.parse().ok()?))
    }
}

/// Nothing of the answer is read but its status and `Retry-After`, and no redirect is followed.
pub(crate) async fn send(
    webhooks: &Webhooks,
    row: &WebhookRow,
    Message { id, body }: &Message,
) -> Result<(), Failure> {
    let (name, origin) = (&row.name, &row.plan.origin);
    let (key, url) = (webhooks.unseal(row))
        .ok_or_else(|| format!("webhook {name} cannot be decrypted; remove it, and add it again"))?;
    let client = webhooks.forges.http_client().await.map_err(|error| error.to_string())?;
    let now = crate::clock::now().as_second();
    let request = (client.post(url).timeout(DEADLINE).header(CONTENT_TYPE, "application/json"))
        .header("webhook-id", id)
        .header("webhook-timestamp", now)
        .header("webhook-signature", signature(&key, id, now, body));
    let response = request.body(body.clone()).send().await.map_err(|error| {
        let cause = shorten(&anyhow::Error::from(error.without_url()).root_cause().to_string(), 300);
        let mend = "; the hub's `extra_ca` setting names further authorities";
        format!(
            "{origin} cannot be reached: {cause}{}",
            if cause.contains("certificate") { mend } else { "" }
        )
    })?;
    let status = response.status();
    if status.is_success() {
        return Ok(());
    }
    let seconds = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let note = if status.is_redirection() { ", and the hub follows no redirect" } else { "" };
    Err(Failure {
        why: format!("{origin} answered {status}{note}"),
        is_about_the_message: matches!(status.as_u16(), 400 | 413 | 422),
        asked_pause: seconds.map(Duration::from_secs),
    })
}
