//! `codex app-server`. A message joins the turn that is under way, or starts one.

use super::{Dialogue, INITIALIZE, MESSAGE, SESSION};
use serde_json::{Value, json};

impl Dialogue {
    pub(super) fn read_codex(&mut self, line: &Value) {
        let (params, id) = (&line["params"], line["id"].as_str().unwrap_or_default());
        let is_ours = self.session.as_deref().is_some_and(|thread| params["threadId"] == thread);
        match line["method"].as_str() {
            Some(_) if !line["id"].is_null() => self.refuse(line),
            Some("turn/started") if is_ours => self.turn = params["turn"]["id"].as_str().map(str::to_owned),
            Some("item/completed") if is_ours => self.note_taken(&params["item"]["clientId"]),
            Some("turn/completed") if is_ours => {
                // What a turn has accepted and not taken up is lost with it.
                for message in self
                    .waiting
                    .iter_mut()
                    .filter(|message| message.turn.is_some() && message.turn == self.turn)
                {
                    (message.is_sent, message.turn) = (false, None);
                }
                self.end_turn(params["turn"]["status"] == "failed");
            }
            Some(_) => {}
            None if line["error"].is_object() => {
                // A turn that is under way goes on without the message, which then comes too late.
                self.is_ending |= id.starts_with(MESSAGE);
                self.is_over |=
                    [INITIALIZE, SESSION].contains(&id) || (self.is_ending && self.turn.is_none());
            }
            None if id == INITIALIZE => self.open_thread(),
            None if id == SESSION => {
                self.session = line["result"]["thread"]["id"].as_str().map(str::to_owned)
            }
            None => {
                let answered =
                    self.waiting.iter_mut().filter(|message| id.strip_prefix(MESSAGE) == Some(&message.id));
                answered.for_each(|message| {
                    message.turn = line["result"]["turn"]["id"].as_str().map(str::to_owned)
                });
            }
        }
    }

    fn open_thread(&mut self) {
        let opening = self.opening.clone();
        self.write(json!({"method": "initialized"}));
        if let Some(folder) = opening.skills {
            self.request("skills", "skills/extraRoots/set", json!({"extraRoots": [folder]}));
        }
        match opening.session {
            Some(thread) => {
                let params = json!({"threadId": thread, "cwd": opening.working_folder, "model": opening.model, "excludeTurns": true});
                self.request(SESSION, "thread/resume", params);
            }
            // With a `cwd` it would trust the repository's own configuration.
            None => {
                self.request(SESSION, "thread/start", json!({"developerInstructions": opening.instructions}))
            }
        }
    }

    pub(super) fn send_to_codex(&mut self) {
        let Some(thread) = self.session.clone().filter(|_| !self.is_interrupting) else { return };
        // Until the prompt is taken up, there may be no turn to join.
        if self.delivered.is_none() && self.waiting.iter().any(|message| message.is_sent) {
            return;
        }
        let later = if self.delivered.is_none() { self.waiting.split_off(1) } else { Default::default() };
        for (id, text, images) in self.unsent() {
            let images = images.iter().map(|path| json!({"type": "localImage", "path": path}));
            let input = Vec::from_iter([json!({"type": "text", "text": text})].into_iter().chain(images));
            self.request(
                &format!("{MESSAGE}{id}"),
                "turn/start",
                json!({"threadId": thread, "input": input, "clientUserMessageId": id}),
            );
        }
        self.waiting.extend(later);
    }
}
