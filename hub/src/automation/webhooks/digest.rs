//! One message for all that has happened since the last one.

use super::chat::{Line, for_slack};
use super::rows::WebhookRow;
use super::{Message, Webhooks};
use crate::storage::db::StoreResult;
use crate::storage::events::{Read, Subscription};
use muster_common::base::text::count;
use std::collections::HashMap;

/// Slack takes 50 blocks, and a line has two.
const MAX_LINES: usize = 20;

impl Webhooks {
    /// Returns the last event that it covers, too. There is no message if nothing has happened.
    pub(super) async fn digest_for(&self, row: &WebhookRow) -> StoreResult<(Option<Message>, u64)> {
        let mut events = Subscription::new(&self.events, row.progress.cursor, Vec::new());
        let (newest, mut latest) = (self.events.newest().await?, HashMap::new());
        while events.cursor < newest {
            let page = match events.read().await? {
                Read::Page(page) => page,
                Read::Gap(_) => continue,
                Read::End => break,
            };
            for (id, status) in
                page.events.iter().filter_map(|event| Some((event.id, event.status.as_ref()?)))
            {
                // A node that is back, for one, is no news.
                super::chat::subject_of(status).and_then(|subject| latest.remove(&subject));
                latest
                    .extend(self.line_for(row, status).await?.map(|line| (line.subject.clone(), (id, line))));
            }
        }
        let mut lines = Vec::from_iter(latest.into_values());
        lines.sort_by_key(|(id, line)| (line.need.is_none(), line.need, *id));
        let needy = lines.iter().filter(|(_, line)| line.need.is_some()).count();
        let shown = if lines.len() > MAX_LINES {
            format!(" These are the first {MAX_LINES}.")
        } else {
            String::new()
        };
        let heading = format!(
            "{} since the last digest, with {needy} for a person to look at.{shown}",
            count(lines.len(), "outcome")
        );
        let id = format!("{}_digest_{}", row.id, row.progress.digest_at.unwrap_or_default().as_second());
        let message = (!lines.is_empty()).then(|| {
            let heading = Line::plain(heading).linked(format!("{}/", self.console_url));
            let lines = Vec::from_iter(
                [heading].into_iter().chain(lines.into_iter().take(MAX_LINES).map(|(_, line)| line)),
            );
            Message { id, body: for_slack(&lines).to_string() }
        });
        Ok((message, events.cursor))
    }
}
