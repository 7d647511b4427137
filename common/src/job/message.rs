//! What people say to a job's agent, and what it asks them. These are stored formats: add fields, with defaults.

use crate::base::ids::{JobId, Name};
use crate::base::keys::sha256_hex;
use crate::base::text::shorten;
use crate::base::wire;
use crate::job::{Job, JobState};
use crate::{Error, require};
use jiff::Timestamp;
use muster_proto::v1 as proto;
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub const MAX_MESSAGE: usize = 32 << 10;
/// A job's messages are part of its record, which is written whole at each change.
const MAX_BYTES: usize = 256 << 10;
const MAX_MESSAGES: usize = 200;
const MAX_QUESTION: usize = 4000;
const MAX_CHOICES: usize = 10;
const MAX_CHOICE: usize = 300;
pub const DEFAULT_ANSWER_TIMEOUT: Duration = Duration::from_secs(12 * 3600);
pub const ALLOW: &str = "allow";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub by: Name,
    pub at: Timestamp,
    pub text: String,
    /// Whether it interrupts what the agent is doing.
    pub is_urgent: bool,
    /// The question, if it is an answer.
    pub answers: Option<String>,
    pub follow_up: Option<JobId>,
    pub why_undelivered: Option<String>,
    /// Of the request that added it. Only the hub has it.
    pub request_sha256: Option<String>,
}

crate::string_enum! {
    pub enum Delivery { Queued, Delivered, FollowUp, Undelivered }
}

/// A message in a receipt.
#[derive(Serialize, Deserialize)]
pub struct Quote {
    pub by: Name,
    pub at: Timestamp,
    /// With the job's secrets masked.
    pub text: String,
    /// Of the text as it was sent.
    pub sha256: String,
}

/// All its text is the job's.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Question {
    pub text: String,
    pub choices: Vec<String>,
    /// The rule that it asks for.
    pub host: Option<String>,
    pub is_answered: bool,
}

impl Message {
    /// As the model reads it.
    pub fn for_agent(&self) -> String {
        let Self { by, text, .. } = self;
        match &self.answers {
            Some(question) => format!("You asked: {question}\n\n{by} answers:\n{text}"),
            None => format!("Message from {by}:\n{text}"),
        }
    }

    pub fn quote(&self, mask: impl Fn(&str) -> String) -> Quote {
        Quote {
            by: self.by.clone(),
            at: self.at,
            text: mask(&self.text),
            sha256: sha256_hex(self.text.as_bytes()),
        }
    }

    /// For a person.
    pub fn outcome(&self, state: Delivery) -> String {
        match (state, &self.follow_up, &self.why_undelivered) {
            (Delivery::FollowUp, Some(job), _) => format!("too late, so it became the follow-up {job}"),
            (Delivery::Undelivered, _, Some(why)) => format!("not delivered: {why}"),
            _ => state.to_string(),
        }
    }
}

pub fn check_text(text: &str) -> Result<(), Error> {
    require!(!text.trim().is_empty(), "the message is empty; say what the agent should know");
    require!(
        text.len() <= MAX_MESSAGE && !text.contains('\0'),
        "a message holds at most {} KiB, and no NUL; `muster continue` takes a longer prompt",
        MAX_MESSAGE >> 10
    );
    Ok(())
}

impl Question {
    /// Within the limits, and with the only choices that a request for a host has.
    pub fn bounded(self) -> Self {
        let choices = match self.host {
            Some(_) => wire::strings([ALLOW, "deny"]),
            None => self.choices.iter().take(MAX_CHOICES).map(|choice| shorten(choice, MAX_CHOICE)).collect(),
        };
        let host = self.host.map(|host| shorten(&host, MAX_CHOICE));
        Self { text: shorten(&self.text, MAX_QUESTION), choices, host, ..self }
    }

    /// The rule comes first, where the job's own words cannot stand in for it.
    pub fn sentence(&self) -> String {
        match &self.host {
            Some(host) => format!("May I reach {host}? {}", self.text),
            None => self.text.clone(),
        }
    }

    /// The choice that a person has typed in any letter case, or by its number.
    pub fn choice(&self, typed: &str) -> Option<&String> {
        let typed = typed.trim();
        let named = self.choices.iter().find(|choice| choice.trim().to_lowercase() == typed.to_lowercase());
        // Among numbers, one that is not listed is an answer of its own.
        let has_numbers =
            self.choices.iter().any(|choice| choice.trim().starts_with(|first: char| first.is_ascii_digit()));
        named.or_else(|| {
            self.choices.get(typed.parse::<usize>().ok().filter(|_| !has_numbers)?.checked_sub(1)?)
        })
    }
}

impl Job {
    /// The one that the job is paused for.
    pub fn question(&self) -> Option<&Question> {
        let is_parked = self.state == JobState::Paused && self.progress.parked_until.is_some();
        self.progress.question.as_ref().filter(|question| is_parked && !question.is_answered)
    }

    pub fn messages_with_states(&self) -> impl Iterator<Item = (&Message, Delivery)> {
        self.messages.iter().enumerate().map(|(index, message)| {
            let state = match message {
                _ if index < self.progress.delivered as usize => Delivery::Delivered,
                Message { follow_up: Some(_), .. } => Delivery::FollowUp,
                Message { why_undelivered: Some(_), .. } => Delivery::Undelivered,
                _ => Delivery::Queued,
            };
            (message, state)
        })
    }

    pub fn queued_messages(&self) -> impl Iterator<Item = &Message> {
        self.messages_with_states()
            .filter(|(_, state)| *state == Delivery::Queued)
            .map(|(message, _)| message)
    }

    pub fn check_room_for(&self, text: &str) -> Result<(), Error> {
        let bytes = text.len() + self.messages.iter().map(|message| message.text.len()).sum::<usize>();
        if self.messages.len() >= MAX_MESSAGES || bytes > MAX_BYTES {
            let why =
                format!("a job takes at most {MAX_MESSAGES} messages, of {} KiB in all", MAX_BYTES >> 10);
            return Err(
                Error::refused(why).hint(format!("`muster continue {} PROMPT` goes on after it", self.id))
            );
        }
        Ok(())
    }

    /// Whether its last agent has finished, unless a fix brings it back.
    pub fn is_past_its_agents(&self) -> bool {
        let last_agent = self.spec.tasks().next_back().map(|(step, _)| step);
        self.progress
            .runs
            .last()
            .is_some_and(|run| Some(run.step) > last_agent || run.checked_commit.is_some())
    }
}

impl From<Message> for proto::Message {
    fn from(Message { by, at, text, is_urgent, answers, follow_up, why_undelivered, .. }: Message) -> Self {
        let follow_up = follow_up.map(String::from);
        Self {
            by: by.into(),
            at: at.as_millisecond(),
            text,
            now: is_urgent,
            answers,
            follow_up,
            why_undelivered,
        }
    }
}

impl TryFrom<proto::Message> for Message {
    type Error = Error;

    fn try_from(
        proto::Message { by, at, text, now, answers, follow_up, why_undelivered }: proto::Message,
    ) -> Result<Self, Error> {
        let (by, at, follow_up) = (by.try_into()?, wire::timestamp(at)?, wire::parse_optional(follow_up)?);
        Ok(Self { by, at, text, is_urgent: now, answers, follow_up, why_undelivered, request_sha256: None })
    }
}

impl From<Question> for proto::AgentQuestion {
    fn from(Question { text, choices, host, is_answered }: Question) -> Self {
        Self { text, choices, host, is_answered }
    }
}

impl From<proto::AgentQuestion> for Question {
    fn from(proto::AgentQuestion { text, choices, host, is_answered }: proto::AgentQuestion) -> Self {
        Self { text, choices, host, is_answered }.bounded()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_is_typed_by_name_or_by_number() {
        for (choices, typed, expected) in [
            (["Red", "Blue"], " blue\r\n", Some("Blue")),
            (["Red", "Blue"], "1", Some("Red")),
            (["Red", "Blue"], "0", None),
            (["Red", "Blue"], "3", None),
            (["2", "1"], "1", Some("1")),
            (["5 tries", "10 tries"], "2", None),
        ] {
            let question = Question { choices: wire::strings(choices), ..Question::default() };
            assert_eq!(question.choice(typed).map(String::as_str), expected, "{typed}");
        }
    }
}
