//! `copilot --output-format json`.

use super::json::{inclusive_tokens, name, rate_limit_in, said, text, tool_call};
use super::{Event, Spent};
use serde_json::Value;

const FIELDS: [&str; 4] = ["inputTokens", "cacheReadTokens", "cacheWriteTokens", "outputTokens"];

pub(super) fn read(event: &Value) -> Option<Vec<Event>> {
    let data = &event["data"];
    Some(match text(&event["type"]) {
        "assistant.message" => said(Event::Message, text(&data["content"])),
        "assistant.reasoning" => said(Event::Reasoning, text(&data["content"])),
        "assistant.usage" => {
            let tokens = inclusive_tokens(data, FIELDS)?;
            vec![Event::Usage(Spent::Request {
                id: name(&event["id"]),
                model: name(&data["model"]),
                tokens,
                cached_for_an_hour: 0,
                cost: None,
            })]
        }
        "tool.execution_start" => vec![tool_call(text(&data["toolName"]), &data["arguments"])],
        "tool.execution_complete" => {
            let output = [text(&data["result"]["content"]), text(&data["error"]["message"])].concat();
            let denial = (data["error"]["code"] == "denied").then(|| super::tool_denied("a tool"));
            [Event::ToolResult { output, is_error: data["success"] == false }]
                .into_iter()
                .chain(denial)
                .collect()
        }
        "session.start" => Vec::from_iter(text(&data["sessionId"]).parse().ok().map(Event::Session)),
        "session.error" => {
            let error = text(&data["message"]);
            let limit =
                rate_limit_in(text(&data["errorType"]), false).or_else(|| rate_limit_in(error, false));
            limit.into_iter().chain(said(Event::Error, error)).collect()
        }
        "result" => {
            let is_error = event["exitCode"].as_i64().is_some_and(|code| code != 0);
            vec![Event::Result { is_error, text: String::new() }]
        }
        "assistant.message_delta" | "assistant.reasoning_delta" => vec![Event::Streaming],
        "user.message" | "assistant.turn_start" | "assistant.turn_end" => Vec::new(),
        // Progress, and pieces of what comes whole later.
        _ if event["ephemeral"] == true => Vec::new(),
        _ => return None,
    })
}
