//! Muster's side of a conversation with a running agent. Lines of its output go in, and lines for its input come out.

mod acp;
mod claude;
mod codex;
#[cfg(test)]
mod tests;

use crate::agent::events::Lines;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::VecDeque;

/// The id of the request that starts or resumes the conversation. What comes before its answer is history.
pub(super) const SESSION: &str = "session";
/// The id of each request that carries a message starts with this.
pub(super) const MESSAGE: &str = "message-";
const INITIALIZE: &str = "initialize";

crate::string_enum! {
    pub enum Protocol { Claude, Codex, Acp }
}

/// What a dialogue starts with. Paths are as the agent sees them.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Opening {
    pub protocol: Protocol,
    pub prompt: String,
    pub images: Vec<String>,
    pub session: Option<String>,
    pub model: Option<String>,
    pub working_folder: String,
    pub is_confined: bool,
    pub instructions: String,
    pub skills: Option<String>,
    /// As the Agent Client Protocol lists them.
    pub servers: Value,
}

/// The prompt or a message, until the agent has taken it up.
struct Waiting {
    /// How many of the job's messages have been delivered once this is.
    number: u32,
    id: String,
    text: String,
    images: Vec<String>,
    is_urgent: bool,
    is_sent: bool,
    /// The turn that has accepted it.
    turn: Option<String>,
}

pub struct Dialogue {
    opening: Opening,
    lines: Lines,
    input: Vec<u8>,
    waiting: VecDeque<Waiting>,
    /// Set once the agent has opened the conversation.
    session: Option<String>,
    /// The turn that is under way.
    turn: Option<String>,
    /// The latest tool calls, of which a request for permission may give only the id.
    calls: VecDeque<Value>,
    is_interrupting: bool,
    is_ending: bool,
    /// The number of the latest message that the agent has taken up, with the prompt's.
    pub delivered: Option<u32>,
    /// The agent has nothing more to do, so its input can be closed.
    pub is_over: bool,
}

impl Dialogue {
    /// The prompt holds the job's messages up to `number`.
    pub fn new(opening: Opening, number: u32) -> Self {
        let (prompt, images) = (opening.prompt.clone(), opening.images.clone());
        let mut dialogue = Self {
            opening,
            lines: Lines::default(),
            input: Vec::new(),
            waiting: VecDeque::new(),
            session: None,
            turn: None,
            calls: VecDeque::new(),
            is_interrupting: false,
            is_ending: false,
            delivered: None,
            is_over: false,
        };
        let client = json!({"name": "muster", "version": env!("CARGO_PKG_VERSION")});
        match dialogue.opening.protocol {
            Protocol::Claude => {}
            Protocol::Codex => dialogue.request(INITIALIZE, INITIALIZE, json!({"clientInfo": client})),
            Protocol::Acp => dialogue.request(
                INITIALIZE,
                INITIALIZE,
                json!({"protocolVersion": 1, "clientCapabilities": {}, "clientInfo": client}),
            ),
        }
        dialogue.add(number, prompt, images, false);
        dialogue
    }

    /// One that comes after the end is not delivered.
    pub fn say(&mut self, number: u32, text: String, is_urgent: bool) {
        self.add(number, text, Vec::new(), is_urgent);
    }

    fn add(&mut self, number: u32, text: String, images: Vec<String>, is_urgent: bool) {
        // claude takes only a UUID, and passes over one that its conversation has seen.
        let [a, b, c] = [(); 3].map(|()| fastrand::u64(..));
        let id = format!(
            "{:08x}-{:04x}-4{:03x}-8{:03x}-{:012x}",
            a >> 32,
            a & 0xffff,
            b >> 52,
            b & 0xfff,
            c >> 16
        );
        self.waiting.push_back(Waiting { number, id, text, images, is_urgent, is_sent: false, turn: None });
        self.advance();
    }

    pub fn feed(&mut self, output: &[u8]) {
        let mut read = Vec::new();
        self.lines.feed(output, |line| read.extend(serde_json::from_str::<Value>(line)));
        for line in read {
            match self.opening.protocol {
                Protocol::Claude => self.read_claude(&line),
                Protocol::Codex => self.read_codex(&line),
                Protocol::Acp => self.read_acp(&line),
            }
            self.advance();
        }
    }

    /// For when the agent's events say that it has nothing to do.
    pub fn note_idle(&mut self) {
        self.is_over |= self.waiting.is_empty() && self.opening.protocol == Protocol::Claude;
    }

    /// Has the agent end its turn, so that it saves the conversation and reports its usage. Returns false for one that
    /// does so best on TERM.
    pub fn wind_down(&mut self) -> bool {
        self.is_ending = true;
        let is_asked = self.opening.protocol != Protocol::Claude && self.turn.is_some();
        if is_asked {
            self.interrupt();
        }
        is_asked
    }

    /// What to write to the agent next.
    pub fn take_input(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.input)
    }

    fn advance(&mut self) {
        if self.is_over || self.is_ending {
            return;
        }
        // An agent that has not taken up its prompt yet has nothing to interrupt, and might lose it.
        let is_at_work =
            self.delivered.is_some() && (self.turn.is_some() || self.opening.protocol == Protocol::Claude);
        if is_at_work && self.waiting.iter().any(|message| message.is_urgent && !message.is_sent) {
            self.interrupt();
        }
        match self.opening.protocol {
            Protocol::Claude => self.send_to_claude(),
            Protocol::Codex => self.send_to_codex(),
            Protocol::Acp => self.send_to_acp(),
        }
    }

    fn interrupt(&mut self) {
        let (session, turn) = (self.session.clone(), self.turn.clone());
        match self.opening.protocol {
            Protocol::Claude => self.write(json!({"type": "control_request", "request_id": crate::base::ids::random_id(), "request": {"subtype": "interrupt"}})),
            _ if std::mem::replace(&mut self.is_interrupting, true) => {}
            Protocol::Codex => self.request("interrupt", "turn/interrupt", json!({"threadId": session, "turnId": turn})),
            Protocol::Acp => self.write(json!({"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": session}})),
        }
    }

    fn end_turn(&mut self, has_failed: bool) {
        (self.turn, self.is_interrupting) = (None, false);
        self.is_over |= has_failed || self.is_ending || self.waiting.is_empty();
    }

    /// Marks as sent what has not been, and gives the id, the text and the images of each.
    fn unsent(&mut self) -> Vec<(String, String, Vec<String>)> {
        let unsent = self.waiting.iter_mut().filter(|message| !message.is_sent);
        let send = |message: &mut Waiting| {
            (message.is_sent, message.is_urgent) = (true, false);
            (message.id.clone(), message.text.clone(), message.images.clone())
        };
        unsent.map(send).collect()
    }

    /// An agent takes messages up in order, so this covers those before it too.
    fn note_taken(&mut self, id: &Value) {
        if let Some(place) = self.waiting.iter().position(|message| id == message.id.as_str()) {
            self.delivered = self.waiting.drain(..=place).next_back().map(|message| message.number);
        }
    }

    fn request(&mut self, id: &str, method: &str, params: Value) {
        self.write(json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params}));
    }

    /// Nobody is there to ask, and an agent must not wait for an answer.
    fn refuse(&mut self, request: &Value) {
        self.write(json!({"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "Muster does not offer this"}}));
    }

    fn write(&mut self, line: Value) {
        self.input.extend(format!("{line}\n").into_bytes());
    }
}
