//! Events as a person reads them in a chat.

use super::Webhooks;
use super::rows::WebhookRow;
use crate::storage::db::StoreResult;
use muster_common::base::ids::JobId;
use muster_common::base::text::{one_line, shorten};
use muster_common::job::need::Need;
use muster_common::job::publish::PublicationState;
use muster_common::job::{Job, JobState, summary};
use muster_common::json::events::{self, Topic};
use muster_proto::v1::JobStatus;
use muster_proto::v1::event::Status;
use serde_json::{Value, json};

/// What people want to hear of in a chat. A webhook with just these also gets questions, and triggers that pause.
pub(super) const NEWSWORTHY: [&str; 6] =
    ["succeeded", "failed", "timed_out", "lost", "quarantined", "offline"];
/// Slack takes 3000 characters in a block, and escaping can make five of one.
const MAX_LINE: usize = 590;

pub(super) struct Line {
    /// A later line on the same subject outdates this one.
    pub subject: String,
    pub need: Option<Need>,
    text: String,
    /// The hub has made it, and no job or forge.
    link: Option<String>,
}

impl Line {
    pub(super) fn plain(text: String) -> Self {
        Self { subject: String::new(), need: None, text, link: None }
    }

    pub(super) fn linked(self, link: String) -> Self {
        Self { link: Some(link), ..self }
    }
}

pub(super) fn job_of(status: &Status) -> Option<JobId> {
    match status {
        Status::Job(job) => job.id.parse().ok(),
        Status::JobRemoved(job) => job.id.parse().ok(),
        Status::Publication(publication) => publication.job.parse().ok(),
        Status::PullRequest(pull) => pull.job.parse().ok(),
        _ => None,
    }
}

/// `None` for an event about a job.
pub(super) fn subject_of(status: &Status) -> Option<String> {
    let name = match status {
        Status::Node(node) => &node.name,
        Status::Trigger(one) | Status::Campaign(one) => &one.name,
        Status::Container(container) => &container.name,
        _ => return None,
    };
    Some(format!("{} {name}", Topic::of(status)))
}

/// What has become of a job that has ended, in words that follow "job ID of PERSON".
fn outcome(job: &Job) -> String {
    let publication = job.publication.as_ref();
    let told = match job.need() {
        Some((Need::Result, why)) if job.state == JobState::Cancelled => format!("{}; {why}", job.ending()),
        Some((Need::Secret, why)) => format!("needs a person: {why}"),
        Some((Need::Result | Need::PullRequest, why)) => format!("succeeded, and {why}"),
        Some((_, why)) => why.trim_start_matches("it ").to_owned(),
        None => {
            match publication.and_then(|own| own.reason.as_ref()).filter(|_| job.state == JobState::Succeeded)
            {
                Some(why) => format!("succeeded, and is not published: {why}"),
                None => job.ending(),
            }
        }
    };
    let pushed = publication.filter(|own| own.state == PublicationState::Published);
    let place = pushed.and_then(|own| own.url.as_ref().or(own.branch.as_ref()));
    place.map_or(told.clone(), |place| format!("{}; see {place}", shorten(&told, 250)))
}

impl Webhooks {
    /// `None` unless the webhook wants the event.
    pub(super) async fn line_for(&self, row: &WebhookRow, status: &Status) -> StoreResult<Option<Line>> {
        let plan = &row.plan;
        let is_usual = plan.topics.is_empty() && plan.states == NEWSWORTHY;
        let as_success =
            Status::Job(JobStatus { state: JobState::Succeeded.to_string(), ..Default::default() });
        let is_wanted = match status {
            Status::Job(job) if job.question.is_some() && is_usual => true,
            Status::Trigger(one) | Status::Campaign(one) if one.state == "paused" && is_usual => true,
            Status::Publication(_) => plan.wants(&as_success) || (!is_usual && plan.wants(status)),
            _ => plan.wants(status),
        };
        if !is_wanted || !self.may_have(row, status).await? {
            return Ok(None);
        }
        let job = match job_of(status) {
            Some(id) => self.store.job(&id).await?.map(|record| record.job),
            None => None,
        };
        let Some(job) = job else {
            let need = match (status, events::state(status)) {
                (Status::Node(_), "offline" | "quarantined") => Some(Need::Node),
                (Status::Trigger(_) | Status::Campaign(_), "paused") => Some(Need::Paused),
                _ => None,
            };
            let line = Line {
                subject: subject_of(status).unwrap_or_default(),
                need,
                ..Line::plain(events::sentence(status))
            };
            return Ok(Some(line.linked(format!("{}/", self.console_url))));
        };
        let (id, by, has_succeeded) = (&job.id, &job.submitter, job.state == JobState::Succeeded);
        let what = match status {
            // How it went is known only once the hub has tried to publish it.
            Status::Job(event) if event.state == "succeeded" && job.spec.publish.is_some() => {
                return Ok(None);
            }
            Status::Publication(_) if !has_succeeded && !plan.topics.contains(&Topic::Publications) => {
                return Ok(None);
            }
            // A later event tells how it stands now.
            Status::Publication(event)
                if job.publication.as_ref().is_none_or(|now| now.state.to_string() != event.state) =>
            {
                return Ok(None);
            }
            Status::Job(JobStatus { question: Some(_), .. }) if let Some(question) = job.question() => {
                format!("job {id} of {by} asks: {}", question.sentence())
            }
            Status::Job(JobStatus { question: Some(_), .. }) if is_usual => return Ok(None),
            Status::Job(event) if !job.state.has_ended() || event.state != job.state.to_string() => {
                events::sentence(status)
            }
            Status::Job(_) | Status::Publication(_) => format!("job {id} of {by} {}", outcome(&job)),
            _ => events::sentence(status),
        };
        let place =
            job.repository_name.as_ref().map(|name| format!(" in {}", shorten(name, 80))).unwrap_or_default();
        let text = format!("“{}”{place}: {what}", shorten(&summary::title(&job), 100));
        let need = job.question().map(|_| Need::Question).or(self.store.need_of(id).await?);
        Ok(Some(Line {
            subject: job.branch_of.to_string(),
            need,
            text,
            link: Some(format!("{}/jobs/{id}", self.console_url)),
        }))
    }
}

/// Some chats take a bare `@name` for a mention.
fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('@', "@\u{200b}")
}

/// Slack shows the blocks, whose text knows no markup. `text` is for notifications, and for chats that know no blocks.
pub(super) fn for_slack(lines: &[Line]) -> Value {
    let (mut texts, mut blocks) = (Vec::new(), Vec::new());
    for (place, Line { text, link, .. }) in lines.iter().enumerate() {
        let text = escaped(&shorten(
            &one_line(&format!("{}{text}", if place == 0 { "Muster: " } else { "" })),
            MAX_LINE,
        ));
        blocks.push(json!({"type": "section", "text": {"type": "plain_text", "text": text, "emoji": false}}));
        blocks.extend(link.as_ref().map(|link| {
            json!({"type": "context", "elements": [{"type": "mrkdwn", "text": format!("<{}|Open in the console>", escaped(link))}]})
        }));
        texts.push(link.iter().fold(text, |text, link| format!("{text} {}", escaped(link))));
    }
    json!({"text": texts.join("\n"), "blocks": blocks, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false})
}

#[cfg(test)]
mod tests {
    use super::{Line, for_slack};

    #[test]
    fn text_stays_text_in_slack() {
        let message = for_slack(&[Line::plain(
            "<!channel> <https://example.com|here> &lt; @here\n\u{202e}".to_owned(),
        )]);
        let expected =
            "Muster: &lt;!channel&gt; &lt;https://example.com|here&gt; &amp;lt; @\u{200b}here\\n\\u{202e}";
        assert_eq!([&message["text"], &message["blocks"][0]["text"]["text"]], [expected; 2]);
        assert!(
            for_slack(&[Line::plain("&".repeat(5000))])["text"].as_str().unwrap().chars().count() <= 3000
        );
    }
}
