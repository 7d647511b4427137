//! Turns an agent's standard output into events as it comes.

use super::{Event, Format, Lines, claude, codex, copilot, cursor, gemini, opencode};
use crate::agent::SessionId;
use crate::base::text::shorten;
use serde_json::Value;

const MAX_UNKNOWN: usize = 2000;

/// The events do not depend on how the bytes were split.
#[derive(Debug)]
pub struct Reader {
    lines: Lines,
    parser: Parser,
}

#[derive(Debug, Default)]
struct Parser {
    format: Format,
    session: Option<SessionId>,
    acp: super::acp::State,
    app_server: super::app_server::State,
    claude: claude::State,
    codex: codex::State,
    gemini: gemini::State,
}

impl Reader {
    pub fn new(format: Format) -> Self {
        Self { lines: Lines::default(), parser: Parser { format, ..Parser::default() } }
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Vec<Event> {
        let mut events = Vec::new();
        if self.parser.format != Format::Text {
            self.lines.feed(bytes, |line| self.parser.read(line, &mut events));
        }
        events
    }

    /// The events that were waiting for more output.
    pub fn finish(&mut self) -> Vec<Event> {
        let mut events = Vec::new();
        self.lines.finish(|line| self.parser.read(line, &mut events));
        events.extend(self.parser.gemini.flush());
        events.extend(self.parser.acp.flush());
        events
    }
}

impl Parser {
    fn read(&mut self, line: &str, events: &mut Vec<Event>) {
        if line.trim().is_empty() {
            return;
        }
        let event: Value = serde_json::from_str(line).unwrap_or_default();
        let places = [
            "/session_id",
            "/thread_id",
            "/sessionID",
            "/sessionId",
            "/result/thread/id",
            "/result/sessionId",
            "/params/sessionId",
        ];
        let session = places.into_iter().find_map(|place| event.pointer(place)?.as_str()?.parse().ok());
        if session.is_some() && session != self.session {
            self.session = session;
            events.extend(self.session.clone().map(Event::Session));
        }
        let known = match self.format {
            Format::Text => None,
            Format::Claude => self.claude.read(&event),
            Format::Codex if event.get("method").or(event.get("id")).is_some() => {
                Some(self.app_server.read(&event))
            }
            Format::Codex => self.codex.read(&event),
            Format::Acp => self.acp.read(&event),
            Format::Gemini => self.gemini.read(&event, events),
            Format::Opencode => opencode::read(&event),
            Format::Copilot => copilot::read(&event),
            Format::Cursor => cursor::read(&event),
        };
        events.extend(known.unwrap_or_else(|| vec![Event::Unknown(shorten(line, MAX_UNKNOWN))]));
    }
}
