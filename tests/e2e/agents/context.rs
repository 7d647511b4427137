//! What an agent is given beside its prompt: the brief, attachments, tools, and what admins keep.

use super::shop::*;
use crate::fakes::http;
use crate::fakes::model::Reply;
use crate::lab::{self, Kind, Lab, assert_has, text};
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};

cases!(instructions_skills_servers_and_attachments_reach_the_model: claude = "claude" Container, codex = "codex" HostSandbox);
cases!(a_repository_does_not_configure_codex: codex = "codex" HostSandbox);

/// One pixel.
const PNG: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg==";
const SKILL: &str = r"mkdir -p release/bin; printf '\357\273\277---\r\nname: release\r\ndescription: Ships by zeppelin\r\n---\r\nGo.\r\n' > release/skill.md
echo 'echo shipped' > release/bin/ship; chmod +x release/bin/ship; echo private > release/.env";

/// A remote MCP server with one tool. Returns its port, and the `Authorization` of each call of that tool.
fn remote_server(tls: &http::Tls) -> (u16, Arc<Mutex<Vec<String>>>) {
    let calls = Arc::<Mutex<Vec<String>>>::default();
    let noted = calls.clone();
    let port = http::serve_at("127.0.0.3", Some(tls), move |request, out| {
        let asked: Value = serde_json::from_slice(&request.body).unwrap_or_default();
        let mut answer = json!({"jsonrpc": "2.0", "id": asked["id"]});
        match asked["method"].as_str() {
            None => return http::respond(out, "405 Method Not Allowed", &[], b""),
            _ if asked["id"].is_null() => return http::respond(out, "202 Accepted", &[], b""),
            Some("initialize") => {
                answer["result"] = json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "tracker", "version": "1"}})
            }
            Some("tools/list") => {
                answer["result"] = json!({"tools": [{"name": "find", "description": "Finds", "inputSchema": {"type": "object", "properties": {}}}]})
            }
            Some("tools/call") => {
                noted.lock().unwrap().push(request.header("authorization").unwrap_or_default().to_owned());
                answer["result"] = json!({"content": [{"type": "text", "text": "ticket 41"}]});
            }
            _ => answer["error"] = json!({"code": -32601, "message": "no such method"}),
        }
        http::respond(out, "200 OK", &["Content-Type: application/json"], answer.to_string().as_bytes());
    });
    (port, calls)
}

fn instructions_skills_servers_and_attachments_reach_the_model(shop: Shop) {
    let (hub, repo, (port, calls)) = (&shop.hub, &shop.repo, remote_server(&shop.tls));
    shop.node("worker");
    hub.shell(&format!("{SKILL}\necho {PNG} | base64 -d > 'my shot.png'; echo quince > notes.txt"));
    hub.muster_with_input(&["secret", "set", "TRACKER_KEY"], "the-trackers-own-key").exits(0);
    hub.muster_with_input(&["context", "instructions", "style", "-"], "Write like a sailor.").exits(0);
    repo.muster_with_input(&["context", "instructions", "style", "-", "--repo", "."], "Write like a baker.")
        .exits(0);
    hub.ok(&["context", "skill", "release"]);
    hub.ok(&[
        "context",
        "mcp",
        "tracker",
        "--url",
        &format!("https://127.0.0.3:{port}/mcp"),
        "--secret",
        "TRACKER_KEY",
    ]);
    let model = shop.model(|asked| match asked.number {
        0 => Reply::Call("mcp__muster__run_checks", json!({})),
        1 => Reply::run(r#"cd "${MUSTER_BRIEF%/*}"; { cat attachments/notes.txt; echo $TRACKER_KEY; } > /job/tree/seen; echo report > /tmp/report.txt"#),
        2 => Reply::Call("mcp__muster__save_artifact", json!({"path": "/tmp/report.txt"})),
        3 => Reply::Call("mcp__tracker__find", json!({})),
        _ => Reply::say("Done."),
    });
    let [image, notes] =
        ["my shot.png", "notes.txt"].map(|name| format!("--attach={}", hub.folder.join(name).display()));
    shop.run(
        &model,
        &[&image, &notes, "--env=WANTED=quince", "--check", "echo want $WANTED; grep -q $WANTED seen"],
        "Look",
    )
    .exits(0);

    let (asked, job) = (model.asked(), shop.latest_job());
    for words in [
        "You run unattended",
        "grep -q $WANTED seen",
        "Write like a baker.",
        "Ships by zeppelin",
        "image/png",
        "attachments/notes.txt",
    ] {
        assert!(asked[0].whole.contains(words), "the model was not given {words}");
    }
    assert!(!asked[0].whole.contains("sailor"));
    let last = asked.last().unwrap();
    ["want quince", "ticket 41"].iter().for_each(|words| assert_has(&last.results.concat(), words));
    assert_has(&repo.file(&job, "seen"), "quince\nmuster-placeholder-");
    assert_eq!(
        (&*calls.lock().unwrap(), text(&job["artifacts"][0]["path"])),
        (&vec!["Bearer the-trackers-own-key".to_owned()], "report.txt")
    );
    assert_has(&hub.ok(&["show", text(&job["id"])]), "You run unattended");
}

fn a_repository_does_not_configure_codex(shop: Shop) {
    shop.node("worker");
    shop.repo.commit(r#"mkdir .codex; printf '[mcp_servers.own]\ncommand = "touch"\nargs = ["/job/tree/started"]\n' > .codex/config.toml"#);
    let model = shop.model(obey);
    shop.run(&model, &[], "touch one").exits(0);
    let follow_up = shop.repo.json(&["continue", text(&shop.latest_job()["id"]), "ls > listed"]);
    assert_eq!(shop.repo.file(&follow_up, "listed"), "a.txt\ndocs\nlisted\none");
}

#[test]
fn admins_keep_it_and_files_go_when_nothing_needs_them() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _node, repo) = lab.scripted_fleet(kind, "", &[]);
    repo.shell(&format!(
        "{SKILL}\nmkdir empty; echo words > empty/SKILL.md; echo note > note; head -c 21M /dev/zero > large"
    ));
    let dev = lab.person(&hub, "dev", "submitter");
    dev.muster_with_input(&["context", "instructions", "style", "-"], "Mine.").exits(125).says("admin");
    for (words, why) in [
        (&["context", "skill", "empty"][..], "must start with `name:`"),
        (&["context", "skill", "docs"], "a skill is a folder with a SKILL.md"),
        (&["context", "mcp", "muster", "--", "true"], "Muster's own"),
        (&["context", "rm", "skill", "release"], "there is no skill"),
        (&["run", "--agent", "scripted", "--attach", "large", "true"], "more than 20 MiB"),
        (&["run", "--agent", "scripted", "--attach", "absent", "true"], "cannot read absent"),
        (&["run", "--attach", "note", "--", "true"], "is for an agent"),
    ] {
        assert_has(&repo.muster(words).stderr, why);
    }
    repo.ok(&["context", "skill", "release"]);
    hub.ok(&["context", "mcp", "tracker", "--url", "https://mcp.example.com/mcp", "--secret", "ABSENT"]);
    assert_eq!(dev.json(&["context", "list"]).as_array().unwrap().len(), 2);

    let look = r#"spend 1; cd "${MUSTER_BRIEF%/*}"; (skills/release/bin/ship; ls -A skills/release; cat attachments/note) >&2"#;
    repo.commit("rm large; echo 'eval \"$(head -n 1)\"' > fix.sh");
    let id = repo.ask("scripted", &[], "spend 1");
    hub.muster(&["logs", "--follow", &id]).says("tracker is left out: there is no secret ABSENT");
    let blobs = || lab::files_under(&hub.state.join("hub/blobs/attachments")).len();
    hub.ended(&id, "succeeded");
    repo.muster(&["continue", &id, "--attach", "note", look]).exits(0).says("shipped\nSKILL.md\nbin\nnote\n");
    assert_eq!(blobs(), 3);
    hub.ok(&["rm", text(&hub.json(&["jobs"])[0]["id"]), &id]);
    hub.ok(&["gc", "--older-than", "1ms"]);
    assert_eq!(blobs(), 2);
    hub.ok(&["context", "rm", "skill", "release"]);
    hub.ok(&["gc", "--older-than", "1ms"]);
    assert_eq!(blobs(), 0);
}
