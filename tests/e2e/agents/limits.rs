//! What the hub grants an agent and holds it to: keys, placement, budgets and parks.

use crate::lab::{Kind, Lab, Machine, assert_has, grpc, text, until};
use muster_common::base::home::Daemon;
use muster_proto::v1::SetSecretRequest;
use muster_proto::v1::policy_client::PolicyClient;
use serde_json::{Value, json};

const VALUE: &str = "a-dummy-key-0123456789";
const SAY_KEYS: &str =
    r#"echo "keys: $(env | grep -E '^(FIRST_KEY|SECOND_KEY|LOGIN)=' | cut -d= -f1 | xargs)." >&2"#;

#[track_caller]
fn refusal(person: &Machine, agent: &str, flags: &[&str]) -> String {
    let ran = person.muster(&[&["run", "--no-repo", "--agent", agent], flags, &["true"]].concat());
    assert_ne!(ran.code, 0);
    ran.stderr
}

fn store(machine: &Machine, name: &str, flags: &[&str]) {
    machine.muster_with_input(&[&["secret", "set", name], flags].concat(), VALUE).exits(0);
}

/// What a run of the agent `keyed` says, with the names of the keys that it finds.
#[track_caller]
fn keys_seen(person: &Machine, flags: &[&str]) -> String {
    let ran =
        person.muster(&[&["run", "--no-repo", "--agent", "keyed"], flags, &[SAY_KEYS]].concat()).exits(0);
    ran.stdout + &ran.stderr
}

#[test]
fn an_agent_gets_the_first_key_that_suits_it() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, _) = lab.scripted_fleet(kind, "", &["--allow-host", "@admins"]);
    let missing = refusal(&hub, "keyed", &[]);
    assert_has(&missing, "muster secret set FIRST_KEY\n");
    assert_has(&missing, "muster secret set LOGIN --on-node");
    assert_has(&keys_seen(&hub, &["--isolation", "any"]), "cannot run in a sandbox");

    store(&hub, "FIRST_KEY", &["--host", "other.example.com"]);
    assert_has(&refusal(&hub, "keyed", &[]), "FIRST_KEY is stored for other.example.com");
    hub.muster_with_input(&["secret", "set", "LOGIN"], VALUE).exits(2).says("--on-node");
    let request = SetSecretRequest { name: "LOGIN".into(), value: VALUE.into(), ..Default::default() };
    let direct = grpc::block_on(async {
        PolicyClient::new(grpc::channel(&grpc::login(&hub))).set_secret(request).await
    });
    assert_has(direct.unwrap_err().message(), "must not reach the hub");
    store(&node, "LOGIN", &["--on-node", "--user", &hub.user_name()]);
    assert_has(&keys_seen(&hub, &[]), "keys: LOGIN.");

    store(&hub, "SECOND_KEY", &[]);
    assert_has(&keys_seen(&hub, &[]), "keys: SECOND_KEY.");
    assert_has(&keys_seen(&hub, &["--secret", "LOGIN"]), "keys: LOGIN.");
    assert_has(&keys_seen(&hub, &["--isolation", "any"]), "keys: SECOND_KEY.");
    assert_has(&keys_seen(&hub, &["--isolation", "host"]), "keys: .");

    // The agent sends nothing to these.
    let (public, private) =
        (["--endpoint", "https://models.example.com"], ["--endpoint", "http://localhost:9"]);
    let keyless = keys_seen(&hub, &public);
    assert_has(&keyless, "keys: .");
    assert_has(
        &keyless,
        "to send it there, store it with: muster secret set SECOND_KEY --host models.example.com",
    );
    assert_has(&keys_seen(&hub, &["--endpoint", "https://other.example.com"]), "keys: FIRST_KEY.");
    assert_has(&keys_seen(&hub, &private), "keys: .");
    assert_has(&keys_seen(&hub, &[&private[..], &["--secret", "SECOND_KEY"]].concat()), "keys: .");

    let dev = lab.person(&hub, "dev", "submitter");
    assert_has(&refusal(&dev, "keyed", &[]), "muster secret set SECOND_KEY --user dev");
    assert_has(&refusal(&dev, "keyed", &private), "names a private address");
    hub.ok(&["policy", "ceiling", "other.example.com"]);
    assert_has(&refusal(&hub, "keyed", &[]), "`api.example.com` is outside the ceiling");
}

#[test]
fn what_cannot_run_or_be_enforced_is_refused_with_its_mend() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, _) = lab.scripted_fleet(kind, "", &[]);
    let agents = hub.json(&["node", "show", "worker"])["agents"].as_array().unwrap().clone();
    assert!(agents.contains(&json!("scripted")) && !agents.contains(&json!("absent")), "{agents:?}");
    for (agent, flags, expected) in [
        ("scriptd", &[][..], "did you mean `scripted`?"),
        ("absent", &[], "worker has no absent in its host sandbox; install `no-such-agent`"),
        ("mute", &["--isolation", "host"], "does not run unconfined"),
        ("mute", &["--max-tokens", "5"], "--max-tokens cannot be enforced"),
        ("scripted", &["--max-cost", "5", "--model", "mine"], r#"[prices."mine"]"#),
        ("scripted", &["--fix", "1"], "--check"),
        ("scripted", &["--check", "true"], "repository"),
    ] {
        assert_has(&refusal(&hub, agent, flags), expected);
    }
    let file = "[[steps]]\ncommand = 'true'\non = 'host'";
    hub.muster_with_input(&["run", "--no-repo", "--file", "-"], file).exits(125).says("--allow-host");
}

#[test]
fn usage_is_summed_and_what_is_unknown_stays_so() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, _, repo) = lab.scripted_fleet(kind, "", &[]);
    let dev = lab.person(&hub, "dev", "submitter");
    let looping =
        repo.ask("scripted", &["--max-cost", "1"], "echo kept > a.txt; spend 60; spend 60; sleep 300");
    let others = [dev.ask("scripted", &["--no-repo"], "spend 5"), repo.ask("mute", &[], "true")];
    let stopped = hub.ended(&looping, "failed");
    assert_eq!((&stopped["exit_code"], &stopped["usage"]["cost_usd"]), (&json!(123), &json!(1.2)));
    assert_eq!(repo.file(&stopped, "a.txt"), "kept");
    others.iter().for_each(|id| drop(hub.ended(id, "succeeded")));

    let figures =
        |row: &Value| json!([row["jobs"], row["output_tokens"], row["cost_usd"], row["cost_partial"]]);
    let report = hub.json(&["usage", "--by", "agent"]);
    assert_eq!(figures(&report["rows"][0]), json!([1, null, null, true]));
    assert_eq!(figures(&report["rows"][1]), json!([2, 125, 1.25, false]));
    assert_eq!(figures(&report["total"]), json!([3, 125, 1.25, true]));
    let rows = hub.json(&["usage", "--by", "person,repository"])["rows"].as_array().unwrap().clone();
    let of_dev = rows.iter().find(|row| row["person"] == "dev").unwrap();
    assert_eq!((&of_dev["repository"], &of_dev["cost_usd"]), (&json!(null), &json!(0.05)));
    let table = hub.ok(&["usage"]);
    assert!(table.contains("unknown") && table.ends_with("$1.25+"), "{table}");
    assert_eq!(hub.json(&["usage", "--since", "2999-01-01"])["rows"], json!([]));
}

#[test]
fn the_hubs_limits_hold_agents_and_no_other_job() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.scripted_fleet(kind, "daily_budget = 1\nmax_agents = 2", &["--slots", "4"]);
    assert_has(&refusal(&hub, "mute", &[]), "daily_budget cannot be enforced");
    let script = "spend 30; until [ -e go ]; do sleep 0.05; done; spend 50; sleep 300";
    let [first, second, third] = [(); 3].map(|()| repo.ask("scripted", &[], script));
    until("both have spent", || hub.json(&["usage"])["total"]["output_tokens"] == 60);
    assert_has(&hub.ok(&["why", &third]), "at most 2 agent jobs at once");
    repo.job(&[], "true");

    // Neither reaches the budget by itself.
    std::fs::write(node.tree_of(&first).join("go"), "").unwrap();
    for id in [first, second] {
        assert_has(text(&hub.ended(&id, "failed")["reason"]), "daily budget of $1.00");
    }
    hub.kill(Daemon::Hub);
    hub.start_hub();
    hub.await_node("worker", "ready");
    repo.job(&[], "true");
    assert_has(&hub.ok(&["why", &third]), "daily budget of $1.00 is used up");
}

#[test]
fn a_parked_job_frees_its_slot_and_goes_on_before_the_queue() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &["--slots", "1"]);
    let for_long = repo.ask("scripted", &[], "echo half > a.txt; limit 3000");
    assert_has(text(&hub.await_job(&for_long, "paused")["reason"]), "rate limit until 2");

    hub.ok(&["node", "drain", "worker"]);
    let brief = repo.ask("scripted", &[], "spend 1; [ -e go ] || limit 1; echo whole > a.txt");
    let [blocker, queued] = ["sleep 300", "true"].map(|script| repo.detach(&[], script));
    hub.ok(&["node", "resume", "worker"]);
    hub.await_job(&blocker, "running");
    std::fs::write(node.tree_of(&brief).join("go"), "").unwrap();
    hub.kill(Daemon::Hub);
    hub.start_hub();
    until("its time has come", || hub.ok(&["why", &brief]).contains("no room"));
    hub.ok(&["cancel", &blocker]);
    let (resumed, last) = (hub.ended(&brief, "succeeded"), hub.ended(&queued, "succeeded"));
    assert_eq!(resumed["attempt"], 1);
    assert_eq!(resumed["usage"]["output_tokens"], resumed["runs"].as_array().unwrap().len());
    assert_eq!(repo.file(&resumed, "a.txt"), "whole");
    let time = |at: &Value| text(at).parse::<jiff::Timestamp>().unwrap();
    assert!(time(&resumed["finished_at"]) <= time(&last["started_at"]));

    hub.ok(&["cancel", &for_long]);
    assert_eq!(repo.file(&hub.ended(&for_long, "cancelled"), "a.txt"), "half");
}

#[test]
fn no_fix_starts_once_the_budget_is_spent() {
    let lab = Lab::new();
    let (_, _, repo) = lab.scripted_fleet(need!(Kind::host()), "", &[]);
    let last_answer = r#"touch work; echo '{"type": "assistant", "message": {"usage": {"input_tokens": 0, "output_tokens": 12}}}'"#;
    let id = repo.ask("scripted", &["--max-tokens", "10", "--check", "false", "--fix", "2"], last_answer);
    let job = repo.ended(&id, "failed");
    assert_eq!((&job["exit_code"], job["runs"].as_array().unwrap().len()), (&123.into(), 2));
    assert_eq!(repo.changes(&job), ["A work"]);
}

#[test]
fn a_limit_holds_when_tokens_go_past_the_proxy_or_are_never_reported() {
    let lab = Lab::new();
    let (hub, _, repo) = lab.scripted_fleet(need!(Kind::host()), "", &[]);
    hub.muster_with_input(&["secret", "set", "FIRST_KEY"], VALUE).exits(0);
    let id = repo.ask("keyed", &["--max-tokens", "10"], "spend 12; sleep 600");
    assert_has(text(&repo.ended(&id, "failed")["reason"]), "it used 12 tokens");
    assert_eq!(
        repo.json(&["verify", &save_receipt(&lab, &hub, &id)])["receipt"]["egress"]["agent_rules"],
        json!(["api.example.com"])
    );

    let tool =
        r#"echo '{"type": "user", "message": {"content": [{"type": "tool_result", "content": "x"}]}}'"#;
    let id = repo.ask("scripted", &["--max-tokens", "10"], &format!("while :; do {tool}; sleep 0.01; done"));
    assert_has(text(&repo.ended(&id, "failed")["reason"]), "show no usage");
}

fn save_receipt(lab: &Lab, hub: &Machine, id: &str) -> String {
    std::fs::write(lab.path("receipt"), hub.ok(&["receipt", id])).unwrap();
    lab.path("receipt").display().to_string()
}

#[test]
fn an_agent_with_an_endpoint_finds_no_key_but_the_one_chosen_for_it() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.scripted_fleet(kind, "", &[]);
    node.kill(Daemon::Node);
    hub.await_node("worker", "offline");
    node.with_env("SECOND_KEY", VALUE)
        .start_node(&[&kind.flags()[..], &["--allow-host", "@admins"]].concat());
    hub.await_node("worker", "ready");
    hub.muster_with_input(&["secret", "set", "FIRST_KEY"], VALUE).exits(0);
    repo.ok(&["repo", "add"]);
    repo.ok(&["repo", "set", "--secret", "FIRST_KEY"]);
    for isolation in ["sandbox", "host"] {
        let flags = [
            "run",
            "--agent",
            "keyed",
            "--isolation",
            isolation,
            "--endpoint",
            "https://other.example.com",
            SAY_KEYS,
        ];
        repo.muster(&flags).exits(0).says("keys: .");
    }
    repo.muster(&["run", "--agent", "keyed", "--isolation", "host", SAY_KEYS]).exits(0).says("SECOND_KEY");
}
