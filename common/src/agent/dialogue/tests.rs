use super::*;

/// The agent's side.
struct Peer(Dialogue);

impl Peer {
    fn new(protocol: Protocol, is_confined: bool) -> Self {
        let opening = json!({
            "protocol": protocol, "prompt": "task", "images": [], "working_folder": "/tree", "is_confined": is_confined,
            "instructions": "", "servers": [],
        });
        let mut peer = Self(Dialogue::new(serde_json::from_value(opening).unwrap(), 0));
        peer.says(json!({"id": INITIALIZE, "result": {}}));
        peer
    }

    /// Returns what Muster has written since the last time.
    fn says(&mut self, line: Value) -> Vec<Value> {
        self.0.feed(format!("{line}\n").as_bytes());
        String::from_utf8(self.0.take_input()).unwrap().lines().map(|line| line.parse().unwrap()).collect()
    }

    fn notifies(&mut self, method: &str, mut params: Value) -> Vec<Value> {
        params["threadId"] = json!("t");
        self.says(json!({"method": method, "params": params}))
    }

    fn codex_takes(&mut self, request: &Value) {
        self.notifies(
            "item/completed",
            json!({"item": {"clientId": request["params"]["clientUserMessageId"]}}),
        );
    }
}

#[test]
fn codex_gets_again_what_an_interrupted_turn_has_lost_and_in_order() {
    let mut peer = Peer::new(Protocol::Codex, true);
    let prompt = peer.says(json!({"id": SESSION, "result": {"thread": {"id": "t"}}})).remove(0);
    peer.notifies("turn/started", json!({"turn": {"id": "one"}}));
    peer.codex_takes(&prompt);
    peer.0.say(1, "first".into(), false);
    let first = peer.says(json!({})).remove(0);
    peer.says(json!({"id": first["id"], "result": {"turn": {"id": "one"}}}));
    peer.0.say(2, "second".into(), true);
    assert_eq!(Vec::from_iter(peer.says(json!({})).iter().map(|line| &line["method"])), ["turn/interrupt"]);

    let again = peer.notifies("turn/completed", json!({"turn": {"status": "interrupted"}}));
    assert_eq!(
        Vec::from_iter(again.iter().map(|line| &line["params"]["input"][0]["text"])),
        ["first", "second"]
    );
    assert_eq!((peer.0.delivered, peer.0.is_over), (Some(0), false));
    assert_eq!(peer.notifies("turn/started", json!({"turn": {"id": "two"}})).len(), 0);
    peer.codex_takes(&again[1]);
    peer.says(json!({"method": "turn/completed", "params": {"threadId": "a sub-agent's"}}));
    assert_eq!((peer.0.delivered, peer.0.is_over), (Some(2), false));
    peer.notifies("turn/completed", json!({"turn": {"status": "completed"}}));
    peer.0.say(3, "late".into(), false);
    assert_eq!((peer.says(json!({})).len(), peer.0.is_over), (0, true));
}

#[test]
fn without_a_sandbox_an_acp_agent_may_only_read_and_edit_its_tree() {
    for (is_confined, kind, path, expected) in [
        (true, "execute", "", "yes"),
        (false, "edit", "/tree/a", "yes"),
        (false, "execute", "/tree/a", "no"),
        (false, "edit", "/tree/../a", "no"),
        (false, "edit", "/tree/.git/hooks/a", "no"),
        (false, "read", "/tree2/a", "no"),
    ] {
        let options = [("allow_always", "ever"), ("allow_once", "yes"), ("reject_once", "no")];
        let answer = Peer::new(Protocol::Acp, is_confined).says(
            json!({"id": 1, "method": "session/request_permission", "params": {
                "toolCall": {"kind": kind, "locations": [{"path": path}]},
                "options": options.map(|(kind, id)| json!({"kind": kind, "optionId": id})),
            }}),
        );
        assert_eq!(answer[0]["result"]["outcome"]["optionId"], expected, "{kind} {path}");
    }
}
