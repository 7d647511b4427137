//! What a webhook is sent.

use crate::automation::webhooks::rows::WebhookRow;
use muster_common::base::ids::{Name, random_id};
use muster_common::base::text::{one_line, shorten};
use muster_common::json::events::{self, WebhookFormat};
use muster_proto::v1::Event;
use serde_json::{Value, json};

/// Slack takes 3000 characters in a block, and escaping can make five of one.
const MAX_LINE: usize = 590;

pub(crate) struct Message {
    /// The same at every try.
    pub(super) id: String,
    pub(super) body: String,
}

impl Message {
    /// `None` unless the webhook wants the event's state.
    pub(super) fn of(row: &WebhookRow, event: &Event) -> Option<Self> {
        let (status, wanted) = (event.status.as_ref()?, &row.plan.states);
        // A restored hub gives an id again, at another time.
        let id = format!("{}_{}_{}", row.id, event.id, event.at);
        (wanted.is_empty() || wanted.iter().any(|state| state == events::state(status)))
            .then(|| Self::new(row, id, events::Event::value(event), &events::sentence(status)))
    }

    pub(crate) fn test(row: &WebhookRow, by: &Name) -> Self {
        let data = json!({"webhook": row.name, "by": by});
        let event = json!({"id": 0, "at": crate::clock::now(), "topic": "test", "data": data});
        Self::new(
            row,
            format!("{}_{}", row.id, random_id()),
            event,
            &format!("{by} is testing webhook {}", row.name),
        )
    }

    fn new(row: &WebhookRow, id: String, event: Value, sentence: &str) -> Self {
        let body = match row.plan.format {
            WebhookFormat::Json => event,
            WebhookFormat::Slack => for_slack(sentence),
        };
        Self { id, body: body.to_string() }
    }
}

/// Slack shows the block, which knows no markup. `text` is for notifications, and for chats that know no blocks.
fn for_slack(sentence: &str) -> Value {
    let text = shorten(&one_line(&format!("Muster: {sentence}")), MAX_LINE);
    // Some of those chats take a bare `@name` for a mention.
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('@', "@\u{200b}");
    json!({
        "text": text,
        "blocks": [{"type": "section", "text": {"type": "plain_text", "text": text, "emoji": false}}],
        "mrkdwn": false,
        "unfurl_links": false,
        "unfurl_media": false,
    })
}

#[cfg(test)]
mod tests {
    use super::for_slack;

    #[test]
    fn text_stays_text_in_slack() {
        let message = for_slack("<!channel> <https://example.com|here> &lt; @here\n\u{202e}");
        let expected =
            "Muster: &lt;!channel&gt; &lt;https://example.com|here&gt; &amp;lt; @\u{200b}here\\n\\u{202e}";
        assert_eq!([&message["text"], &message["blocks"][0]["text"]["text"]], [expected; 2]);
        assert!(for_slack(&"&".repeat(5000))["text"].as_str().unwrap().chars().count() <= 3000);
    }
}
