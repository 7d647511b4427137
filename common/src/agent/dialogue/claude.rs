//! `claude -p --input-format stream-json`. It queues messages by itself.

use super::Dialogue;
use serde_json::{Value, json};

impl Dialogue {
    pub(super) fn read_claude(&mut self, line: &Value) {
        match line["type"].as_str() {
            Some("command_lifecycle") if line["state"] == "started" => self.note_taken(&line["command_uuid"]),
            Some("user") if line["isReplay"] == true => self.note_taken(&line["uuid"]),
            Some("control_request") => self.write(json!({"type": "control_response", "response": {
                "subtype": "error", "request_id": line["request_id"], "error": "Muster does not offer this",
            }})),
            // The agent has ended a turn, so it has had its prompt, whether or not it has said so.
            Some("result") if self.delivered.is_none() => {
                self.delivered = self.waiting.pop_front().map(|prompt| prompt.number);
            }
            _ => {}
        }
    }

    pub(super) fn send_to_claude(&mut self) {
        for (id, text, images) in self.unsent() {
            let images = String::from_iter(images.iter().map(|path| format!("\n@\"{path}\"")));
            self.write(
                json!({"type": "user", "uuid": id, "message": {"role": "user", "content": text + &images}}),
            );
        }
    }
}
