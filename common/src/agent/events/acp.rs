//! What an agent prints that speaks the Agent Client Protocol.

use super::json::{failure, inclusive_tokens, items, name, said, text, tokens, tool_call};
use super::{Event, Spent};
use crate::agent::dialogue::{MESSAGE, SESSION};
use serde_json::Value;

const FIELDS: [&str; 4] = ["inputTokens", "cachedReadTokens", "cachedWriteTokens", "outputTokens"];
const MAX_TEXT: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct State {
    /// Between the answers to `initialize` and to the session's request, a resumed agent repeats its history.
    is_replaying: bool,
    /// The chunks so far, and whether they are reasoning.
    unfinished: (String, bool),
    /// A call is announced before its input is known.
    unshown_call: Option<Value>,
}

impl State {
    pub(super) fn read(&mut self, line: &Value) -> Option<Vec<Event>> {
        line.get("jsonrpc")?;
        let (update, id) = (&line["params"]["update"], text(&line["id"]));
        if line.get("method").is_none() {
            self.is_replaying = id != SESSION && !id.starts_with(MESSAGE);
            return Some([self.flush(), answer(line)].concat());
        }
        Some(match text(&update["sessionUpdate"]) {
            _ if self.is_replaying => Vec::new(),
            kind @ ("agent_message_chunk" | "agent_thought_chunk") => {
                let is_reasoning = kind == "agent_thought_chunk";
                let is_other = self.unfinished.1 != is_reasoning
                    || self.unfinished.0.len() > MAX_TEXT
                    || self.unshown_call.is_some();
                let before = if is_other { self.flush() } else { Vec::new() };
                self.unfinished.0 += text(&update["content"]["text"]);
                self.unfinished.1 = is_reasoning;
                [before, vec![Event::Streaming]].concat()
            }
            "tool_call" | "tool_call_update" => self.tool(update),
            "plan" => {
                let steps = Vec::from_iter(items(&update["entries"]).map(|entry| text(&entry["content"])));
                [self.flush(), vec![Event::ToolCall { tool: "plan".to_owned(), detail: steps.join("\n") }]]
                    .concat()
            }
            _ => Vec::new(),
        })
    }

    fn tool(&mut self, update: &Value) -> Vec<Event> {
        let mut events = Vec::new();
        if update["sessionUpdate"] == "tool_call" {
            events = self.flush();
            self.unshown_call = Some(update.clone());
        }
        let has_ended = update["status"] == "completed" || update["status"] == "failed";
        if let Some(call) =
            self.unshown_call.as_mut().filter(|call| call["toolCallId"] == update["toolCallId"])
        {
            if !update["rawInput"].is_null() {
                call["rawInput"] = update["rawInput"].clone();
            }
            if has_ended || !call["rawInput"].is_null() {
                events.extend(self.flush());
            }
        }
        let parts = || items(&update["content"]).filter(|_| has_ended);
        events.extend(parts().filter(|part| part["type"] == "diff").map(|diff| {
            let [path, old, new] = ["path", "oldText", "newText"].map(|field| text(&diff[field]).to_owned());
            Event::Edit { path, old, new }
        }));
        let output = Vec::from_iter(parts().filter_map(|part| part["content"]["text"].as_str())).join("\n");
        events
            .extend(has_ended.then(|| Event::ToolResult { output, is_error: update["status"] == "failed" }));
        events
    }

    /// What was waiting for more.
    pub(super) fn flush(&mut self) -> Vec<Event> {
        let (words, is_reasoning) = std::mem::take(&mut self.unfinished);
        // A title often has the command after the tool's name.
        let shown = |call: Value| {
            tool_call(
                name(&call["title"]).unwrap_or_default().split(": ").next().unwrap_or_default(),
                &call["rawInput"],
            )
        };
        let call = self.unshown_call.take().map(shown);
        said(if is_reasoning { Event::Reasoning } else { Event::Message }, &words)
            .into_iter()
            .chain(call)
            .collect()
    }
}

fn answer(line: &Value) -> Vec<Event> {
    if line["error"].is_object() {
        return failure(text(&line["error"]["message"]));
    }
    // The protocol leaves open whether the input includes the cache's part, and the total shows which.
    let figures = &line["result"]["usage"];
    let apart = tokens(figures, FIELDS).filter(|apart| figures["totalTokens"] == apart.total());
    let usage =
        apart.or_else(|| inclusive_tokens(figures, FIELDS)).map(Spent::Conversation).map(Event::Usage);
    let end = match line["result"]["stopReason"].as_str() {
        None | Some("cancelled") => None,
        Some("end_turn") => Some(Event::Result { is_error: false, text: String::new() }),
        Some(reason) => Some(Event::Result { is_error: true, text: format!("it stopped early: {reason}") }),
    };
    usage.into_iter().chain(end).collect()
}
