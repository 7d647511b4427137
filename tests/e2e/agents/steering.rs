//! Messages to a running agent, and its questions.

use super::shop::*;
use crate::fakes::model::{Asked, Reply};
use crate::lab::{self, Kind, Lab, Machine, assert_has, text};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};

cases!(a_message_during_a_long_tool_call_changes_the_result:
    claude_in_a_container = "claude" Container, codex_in_a_container = "codex" Container,
    claude_in_the_host_sandbox = "claude" HostSandbox, codex_in_the_host_sandbox = "codex" HostSandbox);
cases!(an_urgent_message_interrupts_a_tool: claude = "claude" HostSandbox, codex = "codex" PlainHost);
cases!(a_question_waits_through_restarts_with_its_slot_free:
    claude_in_a_container = "claude" Container, codex_in_a_container = "codex" Container,
    claude_in_the_host_sandbox = "claude" HostSandbox, codex_in_the_host_sandbox = "codex" HostSandbox,
    claude_on_a_plain_host = "claude" PlainHost, codex_on_a_plain_host = "codex" PlainHost);

const WAIT: &str = "touch begun; until [ -e go ]; do sleep 0.05; done";

fn states(job: &Value) -> Vec<&str> {
    job["messages"].as_array().unwrap().iter().map(|message| text(&message["state"])).collect()
}

fn await_file(hub: &Machine, node: &Machine, id: &str, name: &str) {
    lab::until("the job has a tree", || hub.json(&["show", id])["runs"][0].is_object());
    lab::until("the tool is running", || node.tree_of(id).join(name).exists());
}

fn restart(shop: &Shop, node: &Machine) {
    node.kill(Daemon::Node);
    shop.hub.kill(Daemon::Hub);
    shop.hub.start_hub();
    shop.start(node, "worker");
}

fn a_message_during_a_long_tool_call_changes_the_result(shop: Shop) {
    let node = shop.node("worker");
    let model = shop.model(|asked| match asked.number {
        0 => Reply::run(WAIT),
        1 if asked.whole.contains("Make it teal") => Reply::run("echo teal > colour"),
        _ => Reply::say("Done."),
    });
    let id = shop.detach(&model, &[], "Paint it");
    await_file(&shop.hub, &node, &id, "begun");
    assert_has(&shop.hub.ok(&["say", &id, "Make it blue"]), "queued");
    node.kill(Daemon::Node);
    assert_eq!(states(&shop.hub.json(&["say", &id, "Make it teal, not that"])), ["queued", "queued"]);
    shop.hub.kill(Daemon::Hub);
    shop.hub.start_hub();
    shop.start(&node, "worker");
    let saved = node.state.join(format!("node/attempts/{id}-1/messages.json"));
    lab::until("the node has both", || std::fs::read_to_string(&saved).is_ok_and(|all| all.contains("teal")));
    restart(&shop, &node);
    node.let_go(&id);

    let (job, last) = (shop.hub.ended(&id, "succeeded"), model.asked().pop().unwrap().whole);
    assert_eq!((shop.repo.file(&job, "colour").as_str(), states(&job)), ("teal", vec!["delivered"; 2]));
    assert_eq!(["Make it blue", "Make it teal"].map(|words| last.matches(words).count()), [1, 1]);
    assert!(last.find("Make it blue") < last.find("Make it teal"));
    assert_paid_for(&job, 3);
    let receipt =
        shop.hub.muster_with_input(&["verify", "--json", "-"], &shop.hub.ok(&["receipt", &id])).json();
    let said = &receipt["receipt"]["messages"][1];
    assert_eq!(
        (text(&said["by"]), text(&said["text"])),
        (shop.hub.user_name().as_str(), "Make it teal, not that")
    );
}

fn an_urgent_message_interrupts_a_tool(shop: Shop) {
    let node = shop.node("worker");
    let model = shop.model(|asked| if asked.number == 0 { Reply::run(WAIT) } else { Reply::say("Stopped.") });
    let id = shop.detach(&model, &[], "Wait");
    await_file(&shop.hub, &node, &id, "begun");
    let attached = shop
        .hub
        .muster_with_input(&["attach", &id], "\u{feff}!Stop waiting\r\n\r\n")
        .exits(0)
        .says("says: Stop waiting");
    assert_has(&attached.stdout, "Stopped.");
    let job = shop.hub.ended(&id, "succeeded");
    assert_eq!(
        (model.asked()[1].whole.matches("Stop waiting").count(), states(&job)),
        (1, vec!["delivered"])
    );
    assert!(!model.asked()[1].whole.contains("Process running"), "the tool returned by itself");
    assert_paid_for(&job, 2);
}

fn a_question_waits_through_restarts_with_its_slot_free(shop: Shop) {
    let node = shop.node("worker");
    let model = shop.model(|asked: &Asked| match asked.number {
        0 => Reply::Call(
            "mcp__muster__ask",
            json!({"question": "Which colour?", "choices": ["Ochre", "Teal"]}),
        ),
        1 if asked.whole.contains(r"answers:\nTeal") => Reply::run("echo teal > colour"),
        _ => Reply::say("Done."),
    });
    let id = shop.detach(&model, &[], "Paint the shed");
    let question = shop.hub.await_job(&id, "paused")["question"].take();
    assert_eq!((text(&question["text"]), &question["choices"]), ("Which colour?", &json!(["Ochre", "Teal"])));
    shop.repo.run(&[], "true").exits(0);
    restart(&shop, &node);
    assert_has(&shop.hub.ok(&["why", &id]), "muster answer");
    assert_has(&shop.hub.ok(&["answer", &id, "2"]), "Teal");

    let job = shop.hub.ended(&id, "succeeded");
    assert_eq!((shop.repo.file(&job, "colour").as_str(), &job["question"]), ("teal", &Value::Null));
    assert_eq!(model.asked()[1].prompts[0], "Paint the shed");
    assert_paid_for(&job, 3);
}

#[test]
fn an_agent_with_no_protocol_is_stopped_at_its_next_tool_and_resumed() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &[]);
    let id = repo.ask("scripted", &[], &format!("spend 1; {WAIT}; spend 1; sleep 600"));
    await_file(&hub, &node, &id, "begun");
    lab.teammate(&repo, "mate").muster(&["say", &id, "true"]).exits(125).says("may");
    hub.muster(&["say", &id, " \n"]).exits(2).says("empty");
    hub.muster(&["answer", &id, "yes"]).exits(125).says("no open question");
    hub.ok(&["say", &id, "spend 1; cp $talk turns"]);
    let saved = node.state.join(format!("node/attempts/{id}-1/messages.json"));
    lab::until("the node has it", || saved.exists());
    hub.ok(&["diff", &id]);
    node.let_go(&id);
    let job = hub.ended(&id, "succeeded");
    assert_eq!(
        (repo.file(&job, "turns").as_str(), &job["usage"]["output_tokens"]),
        ("turn\nturn", &json!(3))
    );
}

#[test]
fn a_late_message_becomes_a_follow_up_unless_the_job_was_cancelled() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &["--slots", "2"]);
    let check = format!("echo checking; test -e second || until [ -e {} ]; do sleep 0.05; done", "go");
    let [id, cancelled] =
        [(); 2].map(|()| repo.ask("scripted", &["--check", &check], "spend 1; touch first"));
    for id in [&id, &cancelled] {
        hub.await_log(id, "checking\n");
        lab::until("the hub knows of the check", || hub.json(&["show", id])["runs"][1].is_object());
        assert_has(&hub.ok(&["say", id, "spend 1; cp $talk second"]), "becomes a follow-up");
    }
    hub.ok(&["cancel", &cancelled]);
    for sandbox in lab::entries(&node.state.join("node/sandboxes")) {
        let _ = std::fs::write(sandbox.join("job/tree/go"), "");
    }
    let settled = |id: &str| {
        lab::eventually("it is settled", || {
            Some(hub.json(&["show", id])).filter(|job| states(job) != ["queued"])
        })
    };
    assert_has(text(&settled(&cancelled)["messages"][0]["reason"]), "cancelled");
    let follow_up = hub.ended(text(&settled(&id)["messages"][0]["follow_up"]), "succeeded");
    assert_eq!(
        (repo.file(&follow_up, "second").as_str(), text(&follow_up["after"])),
        ("turn\nturn", id.as_str())
    );

    // The first job's id stands for the newest on its branch.
    let third = hub.json(&["say", &id, "spend 1; cp $talk third"]);
    assert_eq!(repo.file(&hub.ended(text(&third["id"]), "succeeded"), "third"), "turn\nturn\nturn");
}

#[test]
fn without_an_answer_the_agent_goes_on_and_its_clock_has_stood_still() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _node, repo) = lab.scripted_fleet(kind, "", &[]);
    hub.muster_with_input(&["secret", "set", "KEY"], "a-key-for-a-test").exits(0);
    repo.commit("echo 'spend 1; cat > told' > fix.sh");
    let events = hub.begin(&["events", "--follow", "--json"]);
    let id = repo.ask(
        "scripted",
        &["--answer-timeout", "1s", "--secret", "KEY"],
        r#"spend 1; "$MUSTER_TOOL" ask "Is $KEY right?""#,
    );
    let job = hub.ended(&id, "succeeded");
    assert_eq!(lab::warnings(&job), ["question_unanswered"]);
    assert_has(&repo.file(&job, "told"), "Use your own judgement");
    events.await_output(r#""question":"Is "#);
    assert!(!(events.stdout_so_far() + &hub.muster(&["logs", &id]).stderr).contains("a-key-for-a-test"));
}

on_both_executors!(only_a_persons_answer_grants_a_host);

fn only_a_persons_answer_grants_a_host(kind: Kind) {
    let lab = Lab::new();
    let (hub, _node, repo) = lab.scripted_fleet(kind, "", &[]);
    let server = crate::fakes::web::Server::plain("127.0.0.2", None);
    let host = server.host.as_str();
    let script = format!(
        r#"spend 1; if curl -sf http://{host}/ >&2; then touch reached; else "$MUSTER_TOOL" ask_for_host {host} For the docs; fi"#
    );
    std::fs::write(repo.folder.join("fix.sh"), &script).unwrap();
    repo.commit("true");
    let id = repo.ask("scripted", &[], &script);
    for (command, words) in [("say", "allow"), ("answer", "deny"), ("answer", "ALLOW")] {
        let job = lab::eventually("it asks", || {
            Some(hub.json(&["show", &id])).filter(|job| job["question"].is_object())
        });
        assert_eq!((text(&job["question"]["host"]), server.requests().len()), (host, 0));
        hub.ok(&[command, &id, words]);
    }
    assert_eq!(repo.changes(&hub.ended(&id, "succeeded")), ["A reached"]);
}

#[test]
fn in_chromium_a_person_sends_a_message_and_picks_an_answer() {
    let (kind, lab, browser) = (need!(Kind::host()), Lab::new(), need!(lab::chromium::Chromium::start()));
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &[]);
    let id = repo.ask("scripted", &[], &format!("spend 1; {WAIT}"));
    await_file(&hub, &node, &id, "begun");
    let link = hub.ok(&["console"]);
    browser.open(&link);
    let holds =
        |what: &str, script: &str| lab::until(what, || browser.run(script, json!([])) == Ok(json!(true)));
    holds("it is signed in", "return location.pathname === '/'");
    browser.run("location.assign('/jobs/' + arguments[0])", json!([id])).unwrap();
    holds("it has the box", "return !!document.querySelector('#say textarea')");
    let message = r#""$MUSTER_TOOL" ask '<b>Which?</b>' 'spend 1; touch left' 'spend 1; touch right'"#;
    let send = "document.querySelector('#say textarea').value = arguments[0]; document.querySelector('#say [name=now]').click()";
    browser.run(send, json!([message])).unwrap();
    holds(
        "it shows the question as text",
        "return document.querySelector('#question')?.textContent.includes('<b>Which?</b>')",
    );
    browser.run("document.querySelector('button[value$=right]').click()", json!([])).unwrap();
    assert_eq!(repo.changes(&hub.ended(&id, "succeeded")), ["A begun", "A right"]);
    holds(
        "both are delivered",
        "return [...document.querySelectorAll('.message')].filter((item) => item.textContent.includes('delivered')).length === 2",
    );
}

#[test]
fn a_message_to_an_agent_whose_conversation_is_gone_starts_a_new_one_on_the_result() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _node, repo) = lab.scripted_fleet(kind, "", &[]);
    let first = repo.ask("mute", &[], "echo one > note");
    hub.ended(&first, "succeeded");
    let second = hub.ended(text(&hub.json(&["say", &first, "echo two >> note"])["id"]), "succeeded");
    assert_eq!(repo.file(&second, "note"), "one\ntwo");
    assert_has(text(&second["steps"][0]["prompt"]), "echo one > note");
}
