//! `gemini --output-format stream-json`.

use super::json::{failure, inclusive_tokens, rate_limit_in, said, text, tool_call};
use super::{Event, Spent};
use crate::agent::usage::Usage;
use serde_json::Value;

const FIELDS: [&str; 4] = ["input_tokens", "cached", "cache_write", "output_tokens"];
const MAX_MESSAGE: usize = 64 * 1024;

#[derive(Debug, Default)]
pub(super) struct State {
    /// A message comes in pieces, and only the next event shows that it is whole.
    message: String,
}

impl State {
    /// A message that this event ends goes to `earlier`, even if the event is unknown.
    pub(super) fn read(&mut self, event: &Value, earlier: &mut Vec<Event>) -> Option<Vec<Event>> {
        if event["type"] == "message" && event["role"] == "assistant" {
            self.message.push_str(text(&event["content"]));
            let is_unfinished = event["delta"] == true && self.message.len() < MAX_MESSAGE;
            return Some(if is_unfinished { vec![Event::Streaming] } else { self.flush() });
        }
        earlier.extend(self.flush());
        let error = text(&event["error"]["message"]);
        Some(match text(&event["type"]) {
            "init" | "message" => Vec::new(),
            "tool_use" => vec![tool_call(text(&event["tool_name"]), &event["parameters"])],
            "tool_result" => {
                let output = event["output"].as_str().unwrap_or(error).to_owned();
                vec![Event::ToolResult { output, is_error: event["status"] == "error" }]
            }
            "error" => {
                let error = text(&event["message"]);
                rate_limit_in(error, true).into_iter().chain(said(Event::Error, error)).collect()
            }
            "result" => {
                let end = match event["status"] == "success" {
                    true => vec![Event::Result { is_error: false, text: String::new() }],
                    false => failure(error),
                };
                usage(&event["stats"]).into_iter().chain(end).collect()
            }
            _ => return None,
        })
    }

    pub(super) fn flush(&mut self) -> Vec<Event> {
        said(Event::Message, &std::mem::take(&mut self.message))
    }
}

fn usage(stats: &Value) -> Option<Event> {
    let of = |model: Option<&str>, figures: &Value| {
        let mut tokens = inclusive_tokens(figures, FIELDS)?;
        // Thoughts are billed as output, and are counted only in the total.
        let beyond_input = figures["total_tokens"].as_u64().unwrap_or(0).saturating_sub(tokens.all_input());
        tokens.output = tokens.output.max(beyond_input);
        Some(Usage::of(model, tokens))
    };
    let models = stats["models"].as_object().into_iter().flatten();
    let models: Vec<Usage> = models.filter_map(|(model, figures)| of(Some(model), figures)).collect();
    let usage = if models.is_empty() { of(None, stats)? } else { models.iter().sum() };
    Some(Event::Usage(Spent::Run { usage, cost: None }))
}
