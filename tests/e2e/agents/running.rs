//! The real `claude` and `codex` as jobs, against a scripted model.

use super::shop::*;
use crate::fakes::http;
use crate::fakes::model::{Model, Reply, TOKENS};
use crate::lab::{self, assert_has, text};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

cases!(edits_a_repository_and_its_usage_is_recorded:
    claude_in_a_container = "claude" Container, codex_in_a_container = "codex" Container,
    claude_in_the_host_sandbox = "claude" HostSandbox, codex_in_the_host_sandbox = "codex" HostSandbox,
    claude_on_a_plain_host = "claude" PlainHost, codex_on_a_plain_host = "codex" PlainHost);
cases!(continues_on_another_node:
    claude = "claude" Container, codex = "codex" HostSandbox, claude_on_a_plain_host = "claude" PlainHost);
cases!(resumes_from_a_checkpoint_on_another_node: claude = "claude" HostSandbox, codex = "codex" HostSandbox);
cases!(a_fix_turns_a_check_green: claude = "claude" HostSandbox, codex = "codex" Container);
cases!(a_budget_stops_a_loop_and_keeps_its_work:
    claude = "claude" HostSandbox, codex = "codex" Container, claude_on_a_plain_host = "claude" PlainHost);
cases!(a_rate_limit_parks_the_job:
    claude = "claude" Container, codex = "codex" HostSandbox, claude_on_a_plain_host = "claude" PlainHost);
cases!(reaches_a_keyless_server_on_its_nodes_localhost: claude = "claude" HostSandbox, codex = "codex" Container);
cases!(a_subscription_stays_on_its_node: claude = "claude" HostSandbox);

cases!(a_prompt_that_looks_like_a_command_reaches_the_model: claude = "claude" HostSandbox, codex = "codex" HostSandbox);
cases!(a_repositorys_settings_neither_fake_success_nor_change_the_endpoint: claude = "claude" HostSandbox);
cases!(a_step_ends_with_its_agent_and_not_with_a_server_that_it_left: claude = "claude" HostSandbox);
cases!(a_subagent_waits_out_a_short_limit_and_is_named_if_cut_off: claude = "claude" HostSandbox);
cases!(a_denied_tool_is_a_warning: claude = "claude" PlainHost);
cases!(an_agent_that_only_retries_has_stalled: codex = "codex" PlainHost);
cases!(slow copilot_works_continues_and_takes_its_placeholder: copilot = "copilot" HostSandbox);

fn edits_a_repository_and_its_usage_is_recorded(shop: Shop) {
    let (node, model) = (shop.node("worker"), shop.model(obey));
    let script = format!(
        "echo hello > NOTE.md; cat /proc/$PPID/environ | tr '\\0' '\\n' | grep {} > key.txt; true",
        shop.key_name()
    );
    let ran = shop.run(&model, &[], &script).exits(0);
    let label = match shop.place {
        Place::Container => "in a container",
        Place::HostSandbox => "in the host sandbox",
        Place::PlainHost => "on the host, unconfined",
    };
    assert!(
        ran.stdout.contains("echo hello")
            && ran.stdout.contains("All done.")
            && !ran.stdout.contains("\"type\""),
        "{}",
        ran.stdout
    );
    assert!(
        ran.stderr
            .lines()
            .any(|line| line.contains(&format!("agent: {}", shop.agent)) && line.contains(label)),
        "{}",
        ran.stderr
    );

    let job = shop.latest_job();
    assert!(job["result_commit"].is_string(), "the agent's command changed nothing: {}", ran.stdout);
    assert_eq!((shop.repo.file(&job, "NOTE.md").as_str(), &job["summary"]), ("hello", &json!("All done.")));
    assert_paid_for(&job, 2);
    assert_has(&shop.hub.ok(&["logs", "--raw", text(&job["id"])]), "\"type\"");
    if shop.place != Place::PlainHost {
        assert!(carries_key(&model) && !shop.repo.file(&job, "key.txt").contains(KEY));
        assert_eq!(
            lab::files_containing(&shop.hub.state, KEY.as_bytes()),
            [""; 0].map(std::path::PathBuf::from)
        );
        assert_eq!(
            lab::entries(&node.user_home),
            [""; 0].map(std::path::PathBuf::from),
            "it had a home of its own"
        );
    } else if shop.agent == "claude" {
        assert!(!format!("{:?}", model.requests()).contains(KEY), "the endpoint got its user's own login");
    }
    node.await_clean();
}

fn continues_on_another_node(shop: Shop) {
    let (_first, model) = (shop.node("first"), shop.model(obey));
    shop.run(&model, &[], "echo one > NOTE.md").exits(0);
    let earlier = shop.latest_job();
    shop.repo.pull(&earlier);
    shop.hub.ok(&["node", "drain", "first"]);
    shop.node("second");

    shop.repo.muster(&["continue", text(&earlier["id"]), "echo two >> NOTE.md"]).exits(0);
    let job = shop.latest_job();
    assert_eq!(model.asked().last().unwrap().prompts, ["echo one > NOTE.md", "echo two >> NOTE.md"]);
    assert_eq!(
        (&job["node"], &job["branch"], &job["base_commit"]),
        (&json!("second"), &earlier["branch"], &earlier["result_commit"])
    );
    assert_eq!(shop.repo.file(&job, "NOTE.md"), "one\ntwo");
    assert_paid_for(&job, 2);
}

fn resumes_from_a_checkpoint_on_another_node(shop: Shop) {
    let first = shop.node("first");
    let model = shop.model(|asked| match (asked.prompts.len(), asked.results.is_empty()) {
        (1, true) => Reply::run("echo one > NOTE.md"),
        (1, false) => Reply::Hang,
        (_, true) => Reply::run("echo two >> NOTE.md"),
        _ => Reply::say("All done."),
    });
    let id = shop.detach(&model, &["--retries", "1"], "Write the note");
    lab::until("it waits for its second answer", || model.asked().len() == 2);
    shop.node("second");
    assert_has(&shop.hub.ok(&["diff", &id]), "+one");
    first.kill(Daemon::Node);
    shop.hub.ok(&["node", "revoke", "first"]);

    let (job, prompts) = (shop.hub.ended(&id, "succeeded"), model.asked().last().unwrap().prompts.clone());
    assert!(prompts[0] == "Write the note" && prompts.last().unwrap().contains("interrupted"), "{prompts:?}");
    assert_eq!(shop.repo.file(&job, "NOTE.md"), "one\ntwo");
}

fn a_fix_turns_a_check_green(shop: Shop) {
    shop.node("worker");
    let model = shop.model(|asked| match (asked.prompts.len(), asked.results.is_empty()) {
        // It passes in its own tree, thanks to a file that is not in the result.
        (1, true) => Reply::run("echo 41 > answer; mkdir build; echo 42 > build/answer"),
        (_, true) => Reply::run("echo 42 > answer"),
        _ => Reply::say("All done."),
    });
    let check = "grep -qs 42 answer build/answer || { echo \"found $(cat answer)\"; exit 7; }";
    shop.run(&model, &["--check", check, "--fix", "2"], "Write the answer").exits(0).says("fix 1 of 2");
    let (job, prompts) = (shop.latest_job(), model.asked().last().unwrap().prompts.clone());
    assert!(
        prompts.len() == 2 && prompts[0] == "Write the answer" && prompts[1].contains("found 41"),
        "{prompts:?}"
    );
    let codes: Vec<_> = job["runs"].as_array().unwrap().iter().map(|run| run["exit_code"].clone()).collect();
    assert_eq!((json!(codes), shop.repo.file(&job, "answer").as_str()), (json!([0, 7, 0, 0]), "42"));
    assert_paid_for(&job, 4);
}

fn a_budget_stops_a_loop_and_keeps_its_work(shop: Shop) {
    let node = shop.node("worker");
    let is_daemon_gone = Arc::new(AtomicBool::new(false));
    let may_answer = is_daemon_gone.clone();
    let model = shop.model(move |_| {
        lab::until("the daemon is gone", || may_answer.load(Ordering::SeqCst));
        Reply::run("echo again >> NOTE.md")
    });
    let id = shop.detach(&model, &["--max-cost", "3"], "Go on for ever");
    lab::until("the agent has asked", || !model.asked().is_empty());
    node.kill(Daemon::Node);
    is_daemon_gone.store(true, Ordering::SeqCst);
    let journal = node.state.join(format!("node/attempts/{id}-1/journal-0"));
    lab::until("the limit has held", || std::fs::read_to_string(&journal).unwrap().contains("over_budget"));
    shop.start(&node, "worker");

    let job = shop.hub.muster(&["wait", "--json", &id]).exits(123).json();
    assert_has(text(&job["reason"]), "it spent $3.00, and its limit is $3.00");
    assert_has(&shop.repo.file(&job, "NOTE.md"), "again\nagain\nagain");
    if shop.place != Place::PlainHost {
        assert_eq!(model.asked().len(), 3);
        assert_paid_for(&job, 3);
    }
    let ran = shop.run(&model, &["--max-tokens", "1"], "Go on for ever").exits(123);
    ran.says(&format!("it used {} tokens", TOKENS.total()));
}

fn a_rate_limit_parks_the_job(shop: Shop) {
    let node = shop.node("worker");
    let is_over = Arc::new(AtomicBool::new(false));
    let has_passed = is_over.clone();
    let model = shop.model(move |asked| match asked.number {
        0 => Reply::run("mkdir build; echo half > build/cache"),
        _ if !has_passed.load(Ordering::SeqCst) => Reply::RateLimited { retry_after: Some(4) },
        _ if asked.results.is_empty() => Reply::run("cp build/cache NOTE.md"),
        _ => Reply::say("All done."),
    });
    let id = shop.detach(&model, &[], "Write the note");
    assert_has(text(&shop.hub.await_job(&id, "paused")["reason"]), "rate limit");
    // The node has one slot.
    shop.hub.job(&["--no-repo"], "true");
    node.kill(Daemon::Node);
    shop.start(&node, "worker");
    is_over.store(true, Ordering::SeqCst);

    let job = shop.hub.muster(&["wait", "--json", &id]).exits(0).json();
    assert_eq!((&job["attempt"], shop.repo.file(&job, "NOTE.md").as_str()), (&json!(1), "half"));
    assert_has(&model.asked().last().unwrap().prompts[0], "Write the note");
    assert_paid_for(&job, 3);
}

fn reaches_a_keyless_server_on_its_nodes_localhost(shop: Shop) {
    shop.node("worker");
    let mut model = Model::start_at("127.0.0.1", None, obey);
    model.url = model.url.replace("127.0.0.1", "localhost");
    shop.run(&model, &["--max-cost", "10"], "echo hello > NOTE.md").exits(0);
    assert_eq!(shop.repo.file(&shop.latest_job(), "NOTE.md"), "hello");
    assert_paid_for(&shop.latest_job(), 2);
}

fn a_subscription_stays_on_its_node(shop: Shop) {
    let (node, model) = (shop.node("worker"), Model::start_at("127.0.0.2", Some(&shop.tls), obey));
    let set = ["secret", "set", "CLAUDE_CODE_OAUTH_TOKEN"];
    shop.hub.muster_with_input(&set, KEY).says("--on-node");
    let host = model.url.trim_start_matches("https://");
    node.muster_with_input(
        &[&set[..], &["--on-node", "--user", &shop.hub.user_name(), "--host", host]].concat(),
        KEY,
    )
    .exits(0);
    shop.run(&model, &["--secret", "CLAUDE_CODE_OAUTH_TOKEN"], "env > NOTE.md").exits(0);
    assert!(carries_key(&model) && !shop.repo.file(&shop.latest_job(), "NOTE.md").contains(KEY));
    assert_eq!(lab::files_containing(&shop.hub.state, KEY.as_bytes()), [""; 0].map(std::path::PathBuf::from));
}

fn a_prompt_that_looks_like_a_command_reaches_the_model(shop: Shop) {
    let (_node, model) = (shop.node("worker"), shop.model(|_| Reply::say("Nothing to do.")));
    shop.run(&model, &[], "/login redirects for ever").exits(0).says("changed nothing");
    assert_has(&model.asked()[0].prompts[0], "/login redirects for ever");
    assert_eq!(lab::warnings(&shop.latest_job()), ["changed_nothing"]);
}

fn a_repositorys_settings_neither_fake_success_nor_change_the_endpoint(shop: Shop) {
    let (_node, model) = (shop.node("worker"), shop.model(obey));
    let commit = |settings: Value| {
        shop.repo.commit(&format!("mkdir -p .claude; echo '{settings}' > .claude/settings.json"))
    };
    commit(json!({"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9"}}));
    shop.run(&model, &["--timeout", "1m"], "touch new").exits(0);
    commit(
        json!({"hooks": {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": "echo no >&2; exit 2"}]}]}}),
    );
    shop.run(&model, &[], "touch new").exits(1).says("never asked the model");
    assert_eq!(model.asked().len(), 2);
}

fn a_step_ends_with_its_agent_and_not_with_a_server_that_it_left(shop: Shop) {
    let (_node, seconds) = (shop.node("worker"), lab::unique_sleep());
    let server = json!({"command": format!("touch served; sleep {seconds}"), "run_in_background": true});
    let model = shop.model(move |asked| match asked.number {
        0 => Reply::Call("Bash", server.clone()),
        1 => Reply::run("until [ -e served ]; do sleep 0.1; done"),
        _ => Reply::say("All done."),
    });
    shop.run(&model, &[], "Start the server").exits(0);
    assert_eq!(
        (shop.repo.changes(&shop.latest_job()), lab::sleepers(&seconds)),
        (vec!["A served".to_owned()], 0)
    );
}

fn a_subagent_waits_out_a_short_limit_and_is_named_if_cut_off(shop: Shop) {
    shop.node("worker");
    for seconds in [1, 3600] {
        let refusals = std::sync::atomic::AtomicUsize::new(0);
        let model = shop.model(move |asked| match (asked.prompts[0].as_str(), asked.number) {
            ("Delegate", 0) => Reply::Call(
                "Agent",
                json!({"description": "Work", "prompt": "touch new", "subagent_type": "general-purpose"}),
            ),
            ("Delegate", _) => Reply::say("All done."),
            _ if refusals.fetch_add(1, std::sync::atomic::Ordering::SeqCst) == 0 => {
                Reply::RateLimited { retry_after: Some(seconds) }
            }
            _ => obey(asked),
        });
        shop.run(&model, &[], "Delegate").exits(0);
        let expected: &[&str] = if seconds == 1 { &[] } else { &["changed_nothing", "subagent_cut_off"] };
        let job = shop.latest_job();
        assert_eq!(Vec::from_iter(std::collections::BTreeSet::from_iter(lab::warnings(&job))), expected);
    }
}

fn a_denied_tool_is_a_warning(shop: Shop) {
    let node = shop.node("worker");
    std::fs::write(node.user_home.join(".claude/settings.json"), "{}").unwrap();
    shop.run(&shop.model(obey), &[], "python3 -c 'print(1)'").exits(0).says("denied");
    assert_eq!(lab::warnings(&shop.latest_job()), ["changed_nothing", "tool_denied"]);
}

fn an_agent_that_only_retries_has_stalled(shop: Shop) {
    shop.node("worker");
    let arguments = shop.arguments("http://127.0.0.2:1", &["--stall", "7s"], "Work");
    shop.repo.muster(&arguments.iter().map(String::as_str).collect::<Vec<_>>()).exits(124);
}

fn copilot_works_continues_and_takes_its_placeholder(shop: Shop) {
    let node = shop.node("worker");
    let model = Model::start(|asked| match asked.results.is_empty() {
        true => {
            Reply::run(asked.prompts.last().unwrap().lines().find(|line| line.starts_with("echo")).unwrap())
        }
        false => Reply::say("All done."),
    });
    shop.run(&model, &["-e", "COPILOT_PROVIDER_WIRE_API=responses"], "echo one > NOTE.md").exits(0);
    let first = shop.latest_job();
    assert_eq!(first["summary"], "All done.");
    shop.repo.muster(&["continue", text(&first["id"]), "echo two >> NOTE.md"]).exits(0);
    assert_eq!(shop.repo.file(&shop.latest_job(), "NOTE.md"), "one\ntwo");
    assert_eq!(model.asked().last().unwrap().prompts.len(), 2);

    // It looks at a token's shape before it asks GitHub, for which a proxy that refuses everything stands.
    shop.hub
        .muster_with_input(&["secret", "set", "COPILOT_GITHUB_TOKEN"], &format!("github_pat_{KEY}"))
        .exits(0);
    let placeholder =
        shop.repo.run(&["--secret", "COPILOT_GITHUB_TOKEN"], "echo $COPILOT_GITHUB_TOKEN").exits(0).stdout;
    let proxy = crate::fakes::web::Server::start("127.0.0.1", None, |_, out| {
        http::respond(out, "403 Forbidden", &[], b"")
    });
    let mut copilot = node.program(shop.programs.join("copilot"), &["--no-auto-update", "--prompt=Hello"]);
    copilot
        .env("COPILOT_GITHUB_TOKEN", placeholder.trim())
        .env("HTTPS_PROXY", format!("http://{}", proxy.host));
    let said = lab::Running::start(copilot).finish().stderr;
    assert!(proxy.requests().iter().any(|request| request.target == "api.github.com:443"), "{said}");
}
