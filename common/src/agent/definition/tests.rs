//! Reading definitions, and the commands that come of them.

use super::*;
use crate::Error;
use figment::providers::{Format as _, Toml};

fn read(toml: &str) -> Result<Agents, Error> {
    Agents::read(&figment::Figment::from(Toml::string(toml)).extract::<figment::value::Value>().unwrap())
}

fn built_in(name: &str) -> Agent {
    Agents::default().get(name).unwrap()
}

fn ask(prompt: &str) -> Ask<'_> {
    Ask { prompt, is_confined: true, ..Ask::default() }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, expected: &str) {
    let fault = outcome.unwrap_err().to_string();
    assert!(fault.contains(expected), "{fault}");
}

#[test]
fn the_built_in_agents_are_sound_and_can_be_stored() {
    let agents = catalogue::built_in().unwrap();
    assert_eq!(
        agents.keys().collect::<Vec<_>>(),
        ["claude", "codex", "copilot", "cursor", "gemini", "opencode"]
    );
    for agent in agents.values() {
        assert_eq!(&serde_json::from_value::<Agent>(serde_json::json!(agent)).unwrap(), agent);
        assert!(agent.keys.iter().all(|key| !agent.hosts_of(key).is_empty()), "{}", agent.name);
        assert_eq!(agent.check_host().is_ok(), agent.name != "opencode", "{}", agent.name);
        let careless = Agent { host_arguments: Some(agent.sandbox_arguments.clone()), ..agent.clone() };
        assert_refused(
            careless.invocation(&Ask { is_confined: false, ..ask("go") }),
            "skips its permission checks",
        );
    }
}

#[test]
fn blanket_permission_is_found_however_it_is_written() {
    for toml in [
        "claude.host_arguments = ['--permission-mode=bypassPermissions']",
        "claude.arguments = ['--dangerously-skip-permissions']",
        r#"claude.host_arguments = ['-c', 'sandbox_mode="danger-full-access"']"#,
        "claude.env.COPILOT_ALLOW_ALL = 'true'",
    ] {
        let agent = read(toml).unwrap().get("claude").unwrap();
        assert_refused(agent.check_host(), "skips its permission checks");
        assert!(agent.invocation(&ask("go")).is_ok());
    }
}

#[test]
fn an_operator_changes_single_keys_and_adds_agents() {
    let agents = read(
        "[claude]\nprogram = '/opt/claude'\nenv = { A = 'b' }\nkeys = ['MINE']\n\
         [mine]\nprogram = 'mine'\narguments = ['${x}', '{\"a\":1}']\nprompt_arguments = ['{prompt}']",
    )
    .unwrap();
    let claude = agents.get("claude").unwrap();
    assert_eq!(
        (claude.program.as_str(), claude.env.len()),
        ("/opt/claude", built_in("claude").env.len() + 1)
    );
    assert_eq!(claude.arguments, built_in("claude").arguments);
    assert!(agents.is_subscription_key("CLAUDE_CODE_OAUTH_TOKEN") && !agents.is_subscription_key("MINE"));

    let invocation = agents.get("mine").unwrap().invocation(&ask("--help {prompt}")).unwrap();
    assert_eq!(invocation.command, ["mine", "${x}", "{\"a\":1}", " --help {prompt}"]);
    assert_eq!(invocation.stdin, None);
    assert_refused(agents.get("cluade"), "did you mean `claude`?");
}

#[test]
fn a_mistake_in_a_definition_is_named_with_its_key() {
    for (toml, expected) in [
        (
            "claude.host-argumnets = []",
            "`claude`: `host-argumnets` is not a known key of an agent; did you mean `host_arguments`?",
        ),
        ("mine.arguments = []", "`program` is missing"),
        ("claude.arguments = '-p'", "arguments: invalid type: string \"-p\", expected a list"),
        ("claude.events = 'codx'", "events: `codx` is not a known format of events; did you mean `codex`?"),
        ("claude.keys = [{ name = 'A', subscripton = true }]", "did you mean `subscription`?"),
        ("claude.hosts = ['https://example.com']", "hosts: "),
        ("claude.hosts = ['*']", "not a host for a secret"),
        ("claude.arguments = ['{prompt}']", "prompt_arguments"),
        ("claude.resume_arguments = ['{sesion}']", "did you mean `session`?"),
        ("claude.conversation = ['*']", "so that no login"),
        ("claude.conversation = ['../{session}']", "must lie in the state folder"),
        ("claude.env = { 'A=B' = '' }", "not a name of a variable"),
    ] {
        assert_refused(read(toml), expected);
    }
}

#[test]
fn what_an_agent_cannot_do_or_could_mistake_for_a_flag_is_refused() {
    let (codex, cursor) = (built_in("codex"), built_in("cursor"));
    assert_refused(codex.invocation(&ask(" ")), "empty");
    assert_refused(codex.invocation(&Ask { model: Some("--yolo"), ..ask("go") }), "not a name of a model");
    assert_refused(
        codex.invocation(&Ask { session: Some("--last"), ..ask("go") }),
        "not an id of a conversation",
    );
    for endpoint in
        ["example.com", "http://a:b@example.com", "http://example.com/\"", "ftp://example.com", "http://"]
    {
        assert_refused(
            codex.invocation(&Ask { endpoint: Some(endpoint), ..ask("go") }),
            "write the endpoint as",
        );
    }
    assert_refused(
        cursor.invocation(&Ask { endpoint: Some("http://example.com"), ..ask("go") }),
        "endpoint_env",
    );
    assert_refused(cursor.invocation(&ask(&"a".repeat(200_000))), "at most 120 KiB");
}

#[test]
fn one_endpoint_suits_agents_that_want_the_version_in_it_and_agents_that_do_not() {
    for endpoint in ["http://example.com:11434", "http://example.com:11434/v1/"] {
        let ask = Ask { endpoint: Some(endpoint), ..ask("go") };
        assert_eq!(
            built_in("claude").invocation(&ask).unwrap().env["ANTHROPIC_BASE_URL"],
            "http://example.com:11434"
        );
        let command = built_in("codex").invocation(&ask).unwrap().command.join(" ");
        assert!(
            command.contains("\"http://example.com:11434/v1\"") && !command.contains("env_key"),
            "{command}"
        );
    }
    let endpoint = "http://example.com/v1".parse().unwrap();
    assert_eq!(built_in("claude").egress(None, Some(&endpoint)), ["example.com:80".parse().unwrap()]);
}

#[test]
fn gemini_is_told_its_kind_of_login_and_opencode_reaches_its_catalogue() {
    let settings: serde_json::Value =
        built_in("gemini").state_files[".gemini/settings.json"].parse().unwrap();
    assert_eq!(settings["security"]["auth"]["selectedType"], "gemini-api-key");
    assert!(built_in("opencode").egress(None, None).contains(&"models.opencode.ai".parse().unwrap()));
}

#[test]
fn only_an_api_key_moves_codex_off_its_own_provider() {
    for (key, is_moved) in
        [(Some("OPENAI_API_KEY"), true), (Some("CODEX_ACCESS_TOKEN"), false), (None, false)]
    {
        let command = built_in("codex").invocation(&Ask { key, ..ask("go") }).unwrap().command.join(" ");
        assert_eq!(command.contains("https://api.openai.com/v1"), is_moved, "{command}");
    }
}

#[test]
fn an_agent_is_talked_to_only_where_its_arguments_allow_that() {
    let briefing = super::Briefing { instructions: "The brief.".to_owned(), ..Default::default() };
    for (name, table, is_talked_to, is_in_prompt) in [
        ("claude", serde_json::json!({}), true, false),
        ("claude", serde_json::json!({"protocol": "none"}), false, true),
        ("claude", serde_json::json!({"sandbox_arguments": ["--append-system-prompt=Mine."]}), true, true),
        ("codex", serde_json::json!({"sandbox_arguments": ["-s", "read-only", "--config=a=1"]}), true, false),
        ("codex", serde_json::json!({"sandbox_arguments": ["--profile=mine"]}), false, true),
        ("gemini", serde_json::json!({}), false, true),
        ("mine", serde_json::json!({"program": "mine"}), false, false),
        ("mine", serde_json::json!({"program": "mine", "protocol": "acp"}), true, true),
    ] {
        let agent = Agents::read(&serde_json::json!({name: table})).unwrap().get(name).unwrap();
        let (plain, opening) = agent
            .briefed(&Ask { prompt: "The task.", is_confined: true, ..Ask::default() }, &briefing)
            .unwrap();
        assert_eq!(opening.is_some(), is_talked_to, "{table}");
        let prompt = opening.map(|opening| opening.prompt).or(plain.stdin).unwrap();
        assert_eq!(
            (prompt.starts_with("The brief."), prompt.ends_with("The task.")),
            (is_in_prompt, true),
            "{table}"
        );
    }
}
