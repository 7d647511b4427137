//! The Agent Client Protocol. It has no message in mid turn, so the turn is cancelled once a tool has returned.

use super::{Dialogue, INITIALIZE, MESSAGE, SESSION};
use serde_json::{Value, json};
use std::path::{Component, Path};

const MAX_CALLS: usize = 16;

impl Dialogue {
    pub(super) fn read_acp(&mut self, line: &Value) {
        let (params, id) = (&line["params"], line["id"].as_str().unwrap_or_default());
        match line["method"].as_str() {
            Some("session/request_permission") => {
                let kind = if self.permits(&params["toolCall"]) { "allow_once" } else { "reject_once" };
                let option =
                    params["options"].as_array().into_iter().flatten().find(|option| option["kind"] == kind);
                let outcome = match option.filter(|_| !self.is_interrupting) {
                    Some(option) => json!({"outcome": "selected", "optionId": option["optionId"]}),
                    None => json!({"outcome": "cancelled"}),
                };
                self.write(json!({"jsonrpc": "2.0", "id": line["id"], "result": {"outcome": outcome}}));
            }
            Some(_) if !line["id"].is_null() => self.refuse(line),
            Some("session/update") if self.turn.is_some() => {
                let update = &params["update"];
                let kind = update["sessionUpdate"].as_str().unwrap_or_default();
                if kind == "tool_call" {
                    self.calls.truncate(MAX_CALLS - 1);
                    self.calls.push_front(Value::from_iter(
                        ["toolCallId", "kind", "title", "locations"]
                            .map(|field| (field, update[field].clone())),
                    ));
                }
                if kind.starts_with("agent_") || kind.starts_with("tool_call") {
                    self.note_taken(&json!(self.turn));
                }
                if (update["status"] == "completed" || update["status"] == "failed")
                    && !self.waiting.is_empty()
                {
                    self.interrupt();
                }
            }
            Some(_) => {}
            None if line["error"].is_object() => self.end_turn(true),
            None if id == INITIALIZE => {
                let opening = &self.opening;
                let takes_http = line["result"]["agentCapabilities"]["mcpCapabilities"]["http"] == true;
                let servers = opening
                    .servers
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter(|server| takes_http || server["url"].is_null());
                let mut params =
                    json!({"cwd": opening.working_folder, "mcpServers": Vec::from_iter(servers)});
                opening.session.iter().for_each(|session| params["sessionId"] = json!(session));
                self.request(
                    SESSION,
                    if opening.session.is_some() { "session/load" } else { "session/new" },
                    params,
                );
            }
            None if id == SESSION => {
                self.session =
                    line["result"]["sessionId"].as_str().map(str::to_owned).or(self.opening.session.clone());
                self.is_over |= self.session.is_none();
            }
            None if id.starts_with(MESSAGE) => {
                self.note_taken(&json!(self.turn));
                self.end_turn(false);
            }
            None => {}
        }
    }

    /// Without a sandbox, it may only read and edit in its working folder, and call Muster's own tools.
    fn permits(&self, asked: &Value) -> bool {
        let announced =
            self.calls.iter().find(|call| call["toolCallId"] == asked["toolCallId"]).unwrap_or(asked);
        let field = |name: &str| asked.get(name).unwrap_or(&announced[name]);
        let mut title = field("title")
            .as_str()
            .unwrap_or_default()
            .split(|character: char| !character.is_ascii_alphanumeric());
        let is_own_tool = field("kind") == "other"
            && title.find(|word| !["", "mcp"].contains(word)) == Some(crate::agent::context::OWN_SERVER);
        let is_inside = |place: &Value| {
            let path = Path::new(place["path"].as_str().unwrap_or_default());
            let is_plain =
                |part| matches!(part, Component::Normal(name) if !name.eq_ignore_ascii_case(".git"));
            path.strip_prefix(&self.opening.working_folder).is_ok_and(|rest| rest.components().all(is_plain))
        };
        let places = field("locations").as_array().filter(|places| !places.is_empty());
        self.opening.is_confined
            || is_own_tool
            || (["read", "search", "edit"].iter().any(|kind| field("kind") == *kind)
                && places.is_some_and(|places| places.iter().all(is_inside)))
    }

    pub(super) fn send_to_acp(&mut self) {
        let Some(session) = self.session.clone().filter(|_| self.turn.is_none()) else { return };
        let (mut prompt, mut last) = (Vec::new(), None);
        for (id, text, images) in self.unsent() {
            prompt.push(json!({"type": "text", "text": text}));
            prompt.extend(
                images.iter().map(
                    |path| json!({"type": "resource_link", "uri": format!("file://{path}"), "name": path}),
                ),
            );
            last = Some(id);
        }
        if let Some(id) = last {
            self.request(
                &format!("{MESSAGE}{id}"),
                "session/prompt",
                json!({"sessionId": session, "prompt": prompt}),
            );
            self.turn = Some(id);
        }
    }
}
