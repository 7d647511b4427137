//! A scripted model on loopback that speaks Anthropic's messages, and OpenAI's responses and chat completions.

use crate::fakes::http::{self, Request, Stream, Tls};
use muster_common::agent::usage::Tokens;
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};

/// What each answer counts as.
pub(crate) const TOKENS: Tokens = Tokens { input: 1000, cached_input: 400, cache_write: 100, output: 200 };

/// A request for an answer, in either provider's form.
#[derive(Clone, Debug, Default)]
pub(crate) struct Asked {
    /// How many came before it.
    pub number: usize,
    pub model: String,
    /// What the user has said in the whole conversation, without what the agent adds in their name.
    pub prompts: Vec<String>,
    /// The outputs of the commands that were run since the last prompt.
    pub results: Vec<String>,
    /// The names of the tools that the agent offers.
    pub tools: Vec<String>,
    /// The request's body.
    pub whole: String,
}

pub(crate) enum Reply {
    /// Has the agent run this shell command.
    Run(String),
    /// The same after a few seconds, and for no tokens, since the agent may have hung up by then.
    RunLate(&'static str),
    /// Has the agent call the tool of that name with that input.
    Call(&'static str, Value),
    /// Says this and stops.
    Say(String),
    /// Answers 429. With a `Retry-After`, claude waits by itself for up to a minute and codex for any time.
    /// Without one, claude tries ten times more and codex gives up.
    RateLimited { retry_after: Option<u64> },
    /// Answers 429 as for a subscription that is used up, on which both give up at once.
    UsedUp { until: jiff::Timestamp },
    /// Says nothing until the agent hangs up.
    Hang,
}

impl Reply {
    pub(crate) fn run(command: &str) -> Self {
        Self::Run(command.to_owned())
    }

    pub(crate) fn say(text: &str) -> Self {
        Self::Say(text.to_owned())
    }
}

#[derive(Default)]
struct Seen {
    requests: Vec<Request>,
    asked: Vec<Asked>,
}

pub(crate) struct Model {
    /// For `--endpoint`.
    pub url: String,
    seen: Arc<Mutex<Seen>>,
}

impl Model {
    pub(crate) fn start(script: impl Fn(&Asked) -> Reply + Send + Sync + 'static) -> Self {
        Self::start_at("127.0.0.2", None, script)
    }

    pub(crate) fn start_at(
        address: &str,
        tls: Option<&Tls>,
        script: impl Fn(&Asked) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let seen = Arc::<Mutex<Seen>>::default();
        let shared = seen.clone();
        let port = http::serve_at(address, tls, move |request, stream| {
            shared.lock().unwrap().requests.push(request.clone());
            let events = match (request.method.as_str(), request.path()) {
                ("POST", "/v1/messages") => messages,
                ("POST", "/v1/responses") => responses,
                ("POST", "/v1/chat/completions") => completions,
                _ => return http::respond(stream, "404 Not Found", &[], b""),
            };
            let mut asked = read(&serde_json::from_slice(&request.body).unwrap());
            {
                let mut seen = shared.lock().unwrap();
                asked.number = seen.asked.len();
                seen.asked.push(asked.clone());
            }
            match script(&asked) {
                Reply::Run(command) => {
                    send(stream, events(&asked, Some(shell_call(&asked, &command)), "", TOKENS))
                }
                Reply::RunLate(command) => {
                    std::thread::sleep(std::time::Duration::from_secs(5));
                    send(stream, events(&asked, Some(shell_call(&asked, command)), "", Tokens::default()))
                }
                Reply::Call(tool, input) => send(stream, events(&asked, Some((tool, input)), "", TOKENS)),
                Reply::Say(text) => send(stream, events(&asked, None, &text, TOKENS)),
                Reply::RateLimited { retry_after } => {
                    let header = retry_after.map(|seconds| format!("Retry-After: {seconds}"));
                    refuse(
                        stream,
                        header.as_slice(),
                        json!({"type": "rate_limit_error", "message": "Slow down."}),
                    );
                }
                Reply::UsedUp { until } => used_up(stream, until.as_second()),
                Reply::Hang => drop(stream.read(&mut [0])),
            }
        });
        Self { url: format!("{}://{address}:{port}", if tls.is_some() { "https" } else { "http" }), seen }
    }

    /// All of them, also those for other paths.
    pub(crate) fn requests(&self) -> Vec<Request> {
        self.seen.lock().unwrap().requests.clone()
    }

    pub(crate) fn asked(&self) -> Vec<Asked> {
        self.seen.lock().unwrap().asked.clone()
    }
}

fn read(body: &Value) -> Asked {
    let mut asked = Asked {
        model: body["model"].as_str().unwrap().to_owned(),
        whole: body.to_string(),
        ..Asked::default()
    };
    asked.tools = body["tools"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|tool| Some(tool["name"].as_str().or(tool["function"]["name"].as_str())?.to_owned()))
        .collect();
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    for item in body["messages"].as_array().or(body["input"].as_array()).unwrap() {
        if item["type"] == "function_call_output" {
            asked.results.push(text(&item["output"]));
        } else if item["role"] == "tool" {
            asked.results.push(text(&item["content"]));
        } else if item["role"] == "user" {
            let whole = [json!({"text": item["content"]})];
            for block in item["content"].as_array().map_or(&whole[..], Vec::as_slice) {
                // copilot puts the date before a prompt.
                let is_added = |text: &str| {
                    ["<", "# AGENTS.md"].iter().any(|start| text.starts_with(start))
                        && !text.starts_with("<current_datetime>")
                };
                if block["type"] == "tool_result" {
                    asked.results.push(text(&block["content"]));
                } else if let Some(prompt) = block["text"].as_str().filter(|text| !is_added(text)) {
                    asked.prompts.push(prompt.trim_end().to_owned());
                    asked.results.clear();
                }
            }
        }
    }
    asked
}

/// Each agent has a tool of its own for that.
fn shell_call(asked: &Asked, command: &str) -> (&'static str, Value) {
    match ["Bash", "bash"].into_iter().find(|tool| asked.tools.iter().any(|offered| offered == tool)) {
        // vibe refuses a key that it does not know.
        Some(tool) if asked.tools.iter().any(|offered| offered == "run_typescript") => {
            (tool, json!({"command": command}))
        }
        Some(tool) => (tool, json!({"command": command, "description": "A command"})),
        // By default codex reports back after ten seconds, whether the command has ended or not.
        None => ("exec_command", json!({"cmd": command, "login": false, "yield_time_ms": 30_000})),
    }
}

/// Ids must differ within a conversation, which may have begun with another server.
fn new_id(kind: &str) -> String {
    format!("{kind}_{}", muster_common::base::ids::random_id())
}

fn messages(asked: &Asked, call: Option<(&str, Value)>, text: &str, tokens: Tokens) -> Vec<Value> {
    let (block, delta, stop_reason) = match call {
        Some((tool, input)) => (
            json!({"type": "tool_use", "id": new_id("toolu"), "name": tool, "input": {}}),
            json!({"type": "input_json_delta", "partial_json": input.to_string()}),
            "tool_use",
        ),
        None => {
            (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text}), "end_turn")
        }
    };
    let usage = json!({
        "input_tokens": tokens.input,
        "cache_read_input_tokens": tokens.cached_input,
        "cache_creation_input_tokens": tokens.cache_write,
        "output_tokens": tokens.output.min(1),
    });
    let message = json!({
        "id": new_id("msg"), "type": "message", "role": "assistant", "model": asked.model, "content": [], "usage": usage,
    });
    vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
        json!({"type": "content_block_delta", "index": 0, "delta": delta}),
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": tokens.output}}),
        json!({"type": "message_stop"}),
    ]
}

fn responses(asked: &Asked, call: Option<(&str, Value)>, text: &str, tokens: Tokens) -> Vec<Value> {
    let item = match call {
        Some((tool, input)) => {
            // codex has each MCP server's tools in a namespace.
            let (namespace, tool) =
                tool.rsplit_once("__").map_or((None, tool), |(server, tool)| (Some(server), tool));
            json!({
                "type": "function_call", "id": new_id("fc"), "call_id": new_id("call"),
                "namespace": namespace, "name": tool, "arguments": input.to_string(),
            })
        }
        None => json!({
            "type": "message", "id": new_id("msg"), "role": "assistant", "content": [{"type": "output_text", "text": text}],
        }),
    };
    let usage = json!({
        "input_tokens": tokens.all_input(),
        "input_tokens_details": {"cached_tokens": tokens.cached_input, "cache_write_tokens": tokens.cache_write},
        "output_tokens": tokens.output,
        "total_tokens": tokens.total(),
    });
    let id = new_id("resp");
    vec![
        json!({"type": "response.created", "response": {"id": id, "model": asked.model, "output": []}}),
        json!({"type": "response.output_item.done", "item": item}),
        json!({"type": "response.completed", "response": {"id": id, "model": asked.model, "status": "completed", "output": [item], "usage": usage}}),
    ]
}

fn completions(asked: &Asked, call: Option<(&str, Value)>, text: &str, tokens: Tokens) -> Vec<Value> {
    let reason = if call.is_some() { "tool_calls" } else { "stop" };
    let call = call.map(|(tool, input)| {
        json!([{"index": 0, "id": new_id("call"), "type": "function", "function": {"name": tool, "arguments": input.to_string()}}])
    });
    vec![json!({
        "type": "chunk", "id": new_id("chat"), "model": asked.model, "object": "chat.completion.chunk",
        "choices": [{"index": 0, "delta": {"role": "assistant", "content": text, "tool_calls": call}, "finish_reason": reason}],
        "usage": {"prompt_tokens": tokens.all_input(), "completion_tokens": tokens.output, "total_tokens": tokens.total()},
    })]
}

fn send(stream: &mut dyn Stream, events: Vec<Value>) {
    let body: String = events
        .iter()
        .map(|event| format!("event: {}\ndata: {event}\n\n", crate::lab::text(&event["type"])))
        .collect();
    http::respond(stream, "200 OK", &["Content-Type: text/event-stream"], body.as_bytes());
}

fn refuse(stream: &mut dyn Stream, headers: &[String], error: Value) {
    let headers: Vec<&str> =
        headers.iter().map(String::as_str).chain(["Content-Type: application/json"]).collect();
    let body = json!({"type": "error", "error": error}).to_string();
    http::respond(stream, "429 Too Many Requests", &headers, body.as_bytes());
}

fn used_up(stream: &mut dyn Stream, until: i64) {
    let headers = [
        "x-should-retry: false".to_owned(),
        "anthropic-ratelimit-unified-status: rejected".to_owned(),
        "anthropic-ratelimit-unified-representative-claim: five_hour".to_owned(),
        format!("anthropic-ratelimit-unified-reset: {until}"),
        "x-codex-primary-used-percent: 100".to_owned(),
        format!("x-codex-primary-reset-at: {until}"),
    ];
    refuse(
        stream,
        &headers,
        json!({"type": "usage_limit_reached", "message": "Used up.", "resets_at": until}),
    );
}
