//! `cursor-agent -p --output-format stream-json`.

use super::json::{content, failure, first, said, text, tokens, tool_call};
use super::{Event, Spent};
use crate::agent::usage::Usage;
use serde_json::Value;

const FIELDS: [&str; 4] = ["inputTokens", "cacheReadTokens", "cacheWriteTokens", "outputTokens"];

pub(super) fn read(event: &Value) -> Option<Vec<Event>> {
    Some(match text(&event["type"]) {
        "system" | "user" | "thinking" => Vec::new(),
        "assistant" => said(Event::Message, &content(&event["message"]["content"])),
        "tool_call" => {
            let mut calls = event["tool_call"].as_object()?.iter();
            let (kind, call) = calls.find(|(kind, _)| kind.ends_with("ToolCall") || *kind == "function")?;
            let tool = call["name"].as_str().unwrap_or(kind.trim_end_matches("ToolCall"));
            match text(&event["subtype"]) {
                "started" => vec![tool_call(tool, call.get("args").unwrap_or(&call["arguments"]))],
                "completed" => vec![tool_result(&call["result"])],
                _ => return None,
            }
        }
        "result" => {
            let usage = tokens(&event["usage"], FIELDS)
                .map(|tokens| Event::Usage(Spent::Run { usage: Usage::of(None, tokens), cost: None }));
            // On success `result` is all of its messages run together.
            let end = match event["is_error"] == true {
                true => failure(text(&event["result"])),
                false => vec![Event::Result { is_error: false, text: String::new() }],
            };
            usage.into_iter().chain(end).collect()
        }
        _ => return None,
    })
}

fn tool_result(result: &Value) -> Event {
    let is_error = result.is_object() && result.get("success").is_none();
    let output = match is_error {
        true => result.to_string(),
        false => first(&result["success"], &["stdout", "content", "message"]).unwrap_or_default().to_owned(),
    };
    Event::ToolResult { output, is_error }
}
