//! What an agent's standard output means, in the same terms for all of them.

mod acp;
mod app_server;
mod claude;
mod codex;
mod copilot;
mod cursor;
mod gemini;
mod json;
mod lines;
mod opencode;
mod reader;
mod summary;
#[cfg(test)]
mod tests;

pub use lines::Lines;
pub use reader::Reader;
pub use summary::Summary;

use super::SessionId;
use crate::agent::usage::{Money, Tokens, Usage};
use crate::base::warning::{Warning, WarningKind};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

crate::string_enum! {
    #[derive(Default)]
    pub enum Format {
        /// Output without events.
        #[default]
        Text,
        Claude,
        Codex,
        Gemini,
        Opencode,
        Copilot,
        Cursor,
        Acp,
    }
}

impl Format {
    /// Whether usage comes after each request to the model, so that a budget can be held from events alone.
    /// Codex, Gemini and Cursor report it only at the end, and Copilot is not known to print it at all.
    pub fn reports_usage_live(self) -> bool {
        matches!(self, Self::Claude | Self::Opencode)
    }
}

/// All text in an event is the job's, and may hold anything.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Event {
    Session(SessionId),
    Message(String),
    Reasoning(String),
    /// `detail` is the command, path or pattern, or else the whole input.
    ToolCall {
        tool: String,
        detail: String,
    },
    ToolResult {
        output: String,
        is_error: bool,
    },
    /// Both texts are empty where the agent names only the file.
    Edit {
        path: String,
        old: String,
        new: String,
    },
    Usage(Spent),
    RateLimit(RateLimit),
    /// A part of an answer that is still coming.
    Streaming,
    /// The agent has nothing more to do, though a process that it started may keep it from exiting.
    Idle,
    Warning(Warning),
    /// Something went wrong, and the agent may go on.
    Error(String),
    /// The agent has finished. `text` is its answer or its error, and may repeat an earlier event.
    Result {
        is_error: bool,
        text: String,
    },
    /// A line that is not a known event.
    Unknown(String),
}

/// The ways in which agents count. [`Summary`] adds them up.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Spent {
    /// One request so far. Later figures with the same id include these.
    Request {
        id: Option<String>,
        model: Option<String>,
        tokens: Tokens,
        cached_for_an_hour: u64,
        cost: Option<Money>,
    },
    /// All requests since the start or the last of these, whether they were reported or not.
    Run { usage: Usage, cost: Option<Money> },
    /// The whole conversation, with the runs before it was resumed.
    Conversation(Tokens),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RateLimit {
    /// The agent's word: pass it through [`crate::agent::usage::reset_time`].
    pub until: Option<Timestamp>,
    /// Whether the agent is waiting to try again by itself.
    pub is_retrying: bool,
}

impl std::fmt::Display for RateLimit {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let until = self.until.map(|time| format!(" until {time:.0}")).unwrap_or_default();
        write!(out, "rate limited{until}{}", if self.is_retrying { "; the agent is waiting" } else { "" })
    }
}

/// The two texts of an [`Event::Edit`], without the lines that both begin and end with.
pub fn changed_lines<'a>(old: &'a str, new: &'a str) -> (Vec<&'a str>, Vec<&'a str>) {
    let (old, new): (Vec<_>, Vec<_>) = (old.lines().collect(), new.lines().collect());
    let start = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
    let (old, new) = (&old[start..], &new[start..]);
    let end = old.iter().rev().zip(new.iter().rev()).take_while(|(old, new)| old == new).count();
    (old[..old.len() - end].to_vec(), new[..new.len() - end].to_vec())
}

fn tool_denied(tool: &str) -> Event {
    Event::Warning(Warning::new(
        WarningKind::ToolDenied,
        format!("the agent was denied {}", crate::base::text::shorten(tool, 100)),
    ))
}

fn subagent_cut_off(why: &str) -> Event {
    Event::Warning(Warning::new(
        WarningKind::SubagentCutOff,
        format!("a sub-agent was cut off: {}", crate::base::text::shorten(why, 200)),
    ))
}
