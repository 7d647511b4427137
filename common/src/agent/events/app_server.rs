//! `codex app-server`. Its items are those of `codex exec` under other names.

use super::json::{failure, inclusive_tokens, items, name, rate_limit_in, text, tool_call};
use super::{Event, Spent, codex};
use crate::agent::dialogue::{MESSAGE, SESSION};
use crate::agent::usage::Tokens;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const FIELDS: [&str; 4] = ["inputTokens", "cachedInputTokens", "cacheWriteInputTokens", "outputTokens"];
const MAX_THREADS: usize = 1000;

#[derive(Debug, Default)]
pub(super) struct State {
    own_thread: Option<String>,
    model: Option<String>,
    threads: BTreeMap<String, Thread>,
}

#[derive(Debug, Default)]
struct Thread {
    /// The latest that has started in this run.
    turn: Option<String>,
    is_working: bool,
    total: Option<Tokens>,
}

impl State {
    pub(super) fn read(&mut self, line: &Value) -> Vec<Event> {
        let (params, id) = (&line["params"], text(&line["id"]));
        if line["error"].is_object() && (id == SESSION || id == "initialize" || id.starts_with(MESSAGE)) {
            return failure(text(&line["error"]["message"]));
        } else if id == SESSION {
            (self.own_thread, self.model) =
                (name(&line["result"]["thread"]["id"]), name(&line["result"]["model"]));
        }
        let Some(id) = name(&params["threadId"])
            .filter(|id| self.threads.len() < MAX_THREADS || self.threads.contains_key(id))
        else {
            return Vec::new();
        };
        let is_own = self.own_thread.as_ref().is_none_or(|own| *own == id);
        let (thread, item) = (self.threads.entry(id).or_default(), &params["item"]);
        match text(&line["method"]) {
            "turn/started" => {
                (thread.turn, thread.is_working) = (name(&params["turn"]["id"]), true);
                vec![Event::Streaming]
            }
            "item/started" if item["type"] == "collabAgentToolCall" => {
                vec![tool_call(text(&item["tool"]), item)]
            }
            "item/started" => Vec::from_iter(codex::started(&as_in_exec(item))),
            // A sub-agent's last message is not the agent's.
            "item/completed" if is_own || item["type"] != "agentMessage" => {
                let denial = (item["status"] == "declined").then(|| super::tool_denied("a command"));
                denial.into_iter().chain(codex::completed(&as_in_exec(item)).unwrap_or_default()).collect()
            }
            "thread/tokenUsage/updated" => {
                let [total, last] =
                    ["total", "last"].map(|part| inclusive_tokens(&params["tokenUsage"][part], FIELDS));
                let tokens = match (std::mem::replace(&mut thread.total, total), total) {
                    (Some(earlier), Some(total)) => Some(total.combine(earlier, u64::saturating_sub)),
                    // A resumed thread first repeats its old figures.
                    _ => last.filter(|_| thread.turn.as_deref() == params["turnId"].as_str()),
                };
                let request = |tokens| Spent::Request {
                    id: None,
                    model: self.model.clone(),
                    tokens,
                    cached_for_an_hour: 0,
                    cost: None,
                };
                Vec::from_iter(tokens.filter(|tokens| tokens.total() > 0).map(request).map(Event::Usage))
            }
            "error" => {
                let error = text(&params["error"]["message"]);
                let whole = format!("{error} {}", text(&params["error"]["additionalDetails"]));
                rate_limit_in(&whole, params["willRetry"] == true)
                    .into_iter()
                    .chain([Event::Error(error.to_owned())])
                    .collect()
            }
            "turn/completed" => {
                thread.is_working = false;
                let is_cut_off = self.threads.values().any(|thread| thread.is_working);
                let cut_off =
                    is_cut_off.then(|| super::subagent_cut_off("it had not finished when codex ended"));
                match text(&params["turn"]["status"]) {
                    "failed" if is_own => failure(text(&params["turn"]["error"]["message"])),
                    "completed" if is_own => cut_off
                        .into_iter()
                        .chain([Event::Result { is_error: false, text: String::new() }])
                        .collect(),
                    _ => Vec::new(),
                }
            }
            method => Vec::from_iter(method.to_lowercase().ends_with("delta").then_some(Event::Streaming)),
        }
    }
}

fn as_in_exec(item: &Value) -> Value {
    let kind = match text(&item["type"]) {
        "agentMessage" => "agent_message",
        "commandExecution" => "command_execution",
        "mcpToolCall" => "mcp_tool_call",
        "fileChange" => "file_change",
        "webSearch" => "web_search",
        "reasoning" => {
            return json!({"type": "reasoning", "text": Vec::from_iter(items(&item["summary"]).map(text)).join("\n")});
        }
        _ => return Value::Null,
    };
    let mut item = item.clone();
    (item["type"], item["aggregated_output"]) = (kind.into(), item["aggregatedOutput"].take());
    item
}
