//! `opencode run --format json`.

use super::json::{dollars, first, name, number, rate_limit_in, said, text, tool_call};
use super::{Event, RateLimit, Spent};
use crate::agent::usage::Tokens;
use serde_json::Value;

pub(super) fn read(event: &Value) -> Option<Vec<Event>> {
    let part = &event["part"];
    Some(match text(&event["type"]) {
        "step_start" => Vec::new(),
        "text" => said(Event::Message, text(&part["text"])),
        "reasoning" => said(Event::Reasoning, text(&part["text"])),
        "tool_use" => {
            let state = &part["state"];
            let output = first(state, &["output", "error"]).unwrap_or_default().to_owned();
            let result = Event::ToolResult { output, is_error: state["status"] == "error" };
            vec![tool_call(text(&part["tool"]), &state["input"]), result]
        }
        "step_finish" => {
            let figures = &part["tokens"];
            let tokens = Tokens {
                input: number(&figures["input"]),
                cached_input: number(&figures["cache"]["read"]),
                cache_write: number(&figures["cache"]["write"]),
                output: number(&figures["output"]).saturating_add(number(&figures["reasoning"])),
            };
            // It reports 0 for a model whose price it does not know.
            let cost = dollars(&part["cost"]).filter(|cost| cost.0 > 0);
            let usage = Event::Usage(Spent::Request {
                id: name(&part["id"]),
                model: None,
                tokens,
                cached_for_an_hour: 0,
                cost,
            });
            let end = Event::Result { is_error: false, text: String::new() };
            figures
                .is_object()
                .then_some(usage)
                .into_iter()
                .chain((part["reason"] == "stop").then_some(end))
                .collect()
        }
        "error" => {
            let error = &event["error"];
            let message = error["data"]["message"].as_str().or(first(error, &["message", "name"]))?;
            let limit = match error["data"]["statusCode"] == 429 || error["status"] == 429 {
                true => Some(Event::RateLimit(RateLimit { until: None, is_retrying: false })),
                false => rate_limit_in(message, false),
            };
            limit.into_iter().chain([Event::Error(message.to_owned())]).collect()
        }
        _ => return None,
    })
}
