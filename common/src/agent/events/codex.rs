//! `codex exec --json`.

use super::json::{content, failure, inclusive_tokens, items, rate_limit_in, said, text, tool_call};
use super::{Event, Spent};
use serde_json::Value;

const FIELDS: [&str; 4] =
    ["input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens"];

#[derive(Debug, Default)]
pub(super) struct State {
    /// The latest status of each sub-agent.
    subagents: std::collections::BTreeMap<String, String>,
}

impl State {
    pub(super) fn read(&mut self, event: &Value) -> Option<Vec<Event>> {
        let item = &event["item"];
        if item["type"] == "collab_tool_call" {
            for (id, state) in item["agents_states"]
                .as_object()
                .into_iter()
                .flatten()
                .take(1000_usize.saturating_sub(self.subagents.len()))
            {
                let status = self.subagents.entry(id.clone()).or_default();
                if status != "completed" || state["status"] != "shutdown" {
                    text(&state["status"]).clone_into(status);
                }
            }
            // The total at the end leaves out what sub-agents use.
            let unknown =
                Event::Usage(Spent::Run { usage: crate::agent::usage::Usage::unknown(), cost: None });
            return Some(if event["type"] == "item.started" {
                vec![tool_call(text(&item["tool"]), item), unknown]
            } else {
                Vec::new()
            });
        }
        let is_cut_off =
            event["type"] == "turn.completed" && self.subagents.values().any(|status| status != "completed");
        let cut_off = is_cut_off.then(|| super::subagent_cut_off("it had not finished when codex ended"));
        let denial = (event["type"] == "item.completed" && item["status"] == "declined")
            .then(|| super::tool_denied("a command"));
        Some(cut_off.into_iter().chain(denial).chain(read(event)?).collect())
    }
}

fn read(event: &Value) -> Option<Vec<Event>> {
    Some(match text(&event["type"]) {
        "thread.started" | "turn.started" | "item.updated" => Vec::new(),
        "item.started" => started(&event["item"]).into_iter().collect(),
        "item.completed" => completed(&event["item"])?,
        "turn.completed" => {
            let usage = inclusive_tokens(&event["usage"], FIELDS).map(Spent::Conversation).map(Event::Usage);
            usage.into_iter().chain([Event::Result { is_error: false, text: String::new() }]).collect()
        }
        "turn.failed" => failure(text(&event["error"]["message"])),
        "error" => {
            let error = text(&event["message"]);
            let limit = rate_limit_in(error, error.starts_with("Reconnecting"));
            limit.into_iter().chain([Event::Error(error.to_owned())]).collect()
        }
        _ => return None,
    })
}

pub(super) fn started(item: &Value) -> Option<Event> {
    match text(&item["type"]) {
        "command_execution" => Some(tool_call("shell", item)),
        "mcp_tool_call" => Some(tool_call(text(&item["tool"]), &item["arguments"])),
        _ => None,
    }
}

pub(super) fn completed(item: &Value) -> Option<Vec<Event>> {
    let is_error = matches!(text(&item["status"]), "failed" | "declined");
    Some(match text(&item["type"]) {
        "agent_message" => said(Event::Message, text(&item["text"])),
        "reasoning" => said(Event::Reasoning, text(&item["text"])),
        "command_execution" => {
            vec![Event::ToolResult { output: text(&item["aggregated_output"]).to_owned(), is_error }]
        }
        "mcp_tool_call" => {
            let output = content(&item["result"]["content"]) + text(&item["error"]["message"]);
            vec![Event::ToolResult { output, is_error }]
        }
        "file_change" => items(&item["changes"])
            .map(|change| Event::Edit {
                path: text(&change["path"]).to_owned(),
                old: String::new(),
                new: String::new(),
            })
            .chain(is_error.then(|| Event::ToolResult { output: String::new(), is_error }))
            .collect(),
        "web_search" => vec![tool_call("search", item)],
        "todo_list" => {
            let steps: Vec<_> = items(&item["items"]).map(|step| text(&step["text"])).collect();
            vec![Event::ToolCall { tool: "plan".to_owned(), detail: steps.join("\n") }]
        }
        "error" => said(Event::Error, text(&item["message"])),
        _ => return None,
    })
}
