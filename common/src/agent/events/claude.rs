//! `claude -p --output-format stream-json`.

use super::json::{content, dollars, items, name, said, text, tokens, tool_call};
use super::{Event, RateLimit, Spent};
use crate::agent::usage::{Money, Usage};
use jiff::Timestamp;
use serde_json::Value;
use std::time::Duration;

const API_FIELDS: [&str; 4] =
    ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"];
const MODEL_FIELDS: [&str; 4] =
    ["inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens"];

#[derive(Debug, Default)]
pub(super) struct State {
    /// The request that is being streamed, which older versions do not name again at its end.
    streaming: Option<String>,
    /// The ids of the tasks that are sub-agents and have not ended.
    subagents: std::collections::BTreeSet<String>,
}

impl State {
    pub(super) fn read(&mut self, event: &Value) -> Option<Vec<Event>> {
        Some(match text(&event["type"]) {
            "system" if event["subtype"] == "api_retry" => vec![retry(event)],
            "system" if event["subtype"] == "session_state_changed" => {
                vec![if event["state"] == "idle" { Event::Idle } else { Event::Streaming }]
            }
            "system" if event["status"] == "requesting" => vec![Event::Streaming],
            "system" if event["subtype"] == "task_started" => {
                let is_agent =
                    ["agent", "workflow"].iter().any(|kind| text(&event["task_type"]).contains(kind))
                        && self.subagents.len() < 1000;
                self.subagents.extend(name(&event["task_id"]).filter(|_| is_agent));
                Vec::new()
            }
            "system" if event["subtype"] == "task_notification" => {
                let is_cut_off =
                    self.subagents.remove(text(&event["task_id"])) && event["status"] != "completed";
                Vec::from_iter(is_cut_off.then(|| super::subagent_cut_off(text(&event["summary"]))))
            }
            "system" | "tool_progress" | "tool_use_summary" | "command_lifecycle" | "control_response" => {
                Vec::new()
            }
            "stream_event" => self.stream(event).into_iter().collect(),
            "assistant" => assistant(event),
            "user" => items(&event["message"]["content"])
                .filter(|block| block["type"] == "tool_result")
                .map(|block| Event::ToolResult {
                    output: content(&block["content"]),
                    is_error: block["is_error"] == true,
                })
                .collect(),
            "rate_limit_event" => {
                let limit = &event["rate_limit_info"];
                let until = limit["resetsAt"].as_i64().and_then(|second| Timestamp::from_second(second).ok());
                let is_refused = limit["status"] == "rejected" && limit["isUsingOverage"] != true;
                Vec::from_iter(
                    is_refused.then_some(Event::RateLimit(RateLimit { until, is_retrying: false })),
                )
            }
            // It says nothing of being idle while a shell runs in the background. Only a sub-agent brings another turn.
            "result" => {
                result(event).into_iter().chain(self.subagents.is_empty().then_some(Event::Idle)).collect()
            }
            _ => return None,
        })
    }

    fn stream(&mut self, event: &Value) -> Option<Event> {
        let part = &event["event"];
        match text(&part["type"]) {
            "message_start" => {
                self.streaming = name(&part["message"]["id"]);
                request(&part["message"])
            }
            "message_delta" => {
                let id = name(&event["api_message_id"]).or_else(|| self.streaming.clone());
                let tokens = tokens(&part["usage"], API_FIELDS)?;
                Some(Event::Usage(Spent::Request {
                    id,
                    model: None,
                    tokens,
                    cached_for_an_hour: 0,
                    cost: None,
                }))
            }
            "content_block_delta" => Some(Event::Streaming),
            _ => None,
        }
    }
}

fn request(message: &Value) -> Option<Event> {
    let tokens = tokens(&message["usage"], API_FIELDS).filter(|tokens| tokens.total() > 0)?;
    Some(Event::Usage(Spent::Request {
        id: name(&message["id"]),
        model: name(&message["model"]),
        tokens,
        cached_for_an_hour: message["usage"]["cache_creation"]["ephemeral_1h_input_tokens"]
            .as_u64()
            .unwrap_or(0),
        cost: None,
    }))
}

fn retry(event: &Value) -> Event {
    if event["error_status"] != 429 {
        return Event::Error(format!(
            "a request to the model failed ({}); trying again",
            text(&event["error"])
        ));
    }
    let until = || {
        let written: Timestamp = text(&event["written_at"]).parse().ok()?;
        written
            .checked_add(Duration::try_from_secs_f64(event["retry_delay_ms"].as_f64()? / 1000.0).ok()?)
            .ok()
    };
    Event::RateLimit(RateLimit { until: until(), is_retrying: true })
}

fn assistant(event: &Value) -> Vec<Event> {
    let message = &event["message"];
    // It reports a failed request as if the model had said so.
    if let Some(error) = event["error"].as_str() {
        let limit = (error == "rate_limit")
            .then_some(Event::RateLimit(RateLimit { until: None, is_retrying: false }));
        let why = content(&message["content"]);
        let cut_off = event["parent_tool_use_id"].is_string().then(|| super::subagent_cut_off(&why));
        return limit.into_iter().chain(cut_off).chain([Event::Error(why)]).collect();
    }
    let blocks = items(&message["content"]).flat_map(|block| match text(&block["type"]) {
        "text" => said(Event::Message, text(&block["text"])),
        "thinking" | "redacted_thinking" => said(Event::Reasoning, text(&block["thinking"])),
        "tool_use" | "server_tool_use" => vec![tool_call(text(&block["name"]), &block["input"])],
        _ => vec![Event::Unknown(block.to_string())],
    });
    blocks.chain(request(message)).collect()
}

fn result(event: &Value) -> Vec<Event> {
    // `modelUsage` and `total_cost_usd` include the runs before a conversation was resumed, and this does not.
    // Without it, the requests are the best count.
    let run = event["model_usage_since_last_result"].as_object().filter(|models| !models.is_empty()).map(
        |models| {
            let mut usage = Usage::default();
            for (model, figures) in models {
                usage += &tokens(figures, MODEL_FIELDS)
                    .map_or_else(Usage::unknown, |tokens| Usage::of(Some(model), tokens));
            }
            let cost =
                models.values().try_fold(Money(0), |sum, figures| Some(sum + dollars(&figures["costUSD"])?));
            Event::Usage(Spent::Run { usage, cost })
        },
    );
    let errors = || items(&event["errors"]).map(text).collect::<Vec<_>>().join("\n");
    let text = event["result"].as_str().map_or_else(errors, str::to_owned);
    // A hook has blocked the prompt, or claude has taken it for a command.
    let end = match event["num_turns"] == 0 && event["is_error"] != true && run.is_none() {
        true => Event::Result { is_error: true, text: format!("it never asked the model: {text}") },
        false => Event::Result { is_error: event["is_error"] == true, text },
    };
    let denials = items(&event["permission_denials"]).map(|denial| {
        super::tool_denied(&format!("the tool {}", denial["tool_name"].as_str().unwrap_or_default()))
    });
    // A message has interrupted the turn, and makes the next.
    let end = Some(end).filter(|_| !self::text(&event["terminal_reason"]).starts_with("aborted_"));
    run.into_iter().chain(denials).chain(end).collect()
}
