//! An agent that speaks the Agent Client Protocol, and a person's own agent that speaks MCP to Muster.

use crate::fakes::http;
use crate::fakes::model::{Model, Reply, TOKENS};
use crate::lab::{self, Kind, Lab, assert_has, components, text};
use serde_json::json;

fn vibe() -> Result<String, String> {
    components::output_of("bash", &[&format!("{}/tests/vibe", lab::release::PROJECT)])
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn vibe_is_steered_asks_and_resumes_with_no_code_of_its_own() {
    let (kind, programs, lab) = (need!(Kind::host()), need!(vibe()), Lab::new());
    let model = Model::start(|asked| match asked.number {
        0 => Reply::run("touch begun; until [ -e go ]; do sleep 0.05; done"),
        // If vibe is cancelled just as it asks its model, it may wait for the answer before it ends the turn.
        _ if !asked.whole.contains("Make it teal") => Reply::RunLate("sleep 600"),
        _ if !asked.whole.contains("answers:") => Reply::run(r#""$MUSTER_TOOL" ask 'Which shade?'"#),
        _ if asked.results.is_empty() => Reply::run(asked.prompts.last().unwrap().lines().last().unwrap()),
        _ => Reply::say("Painted."),
    });
    let (hub, url) = (lab.machine("hub"), &model.url);
    hub.configure(&format!(
        r#"[agents.vibe]
        program = '{programs}/vibe-acp'
        protocol = 'acp'
        hosts = ['{}']
        env = {{ KEY = 'dummy' }}
        state_folder = '.vibe'
        state_files.'config.toml' = """
        active_model = 'm'
        enable_telemetry = false
        enable_update_checks = false
        providers = [{{ name = 'p', api_base = '{url}/v1', api_key_env_var = 'KEY' }}]
        models = [{{ name = 'm', provider = 'p', alias = 'm' }}]""""#,
        url.trim_start_matches("http://")
    ));
    hub.start_hub();
    lab.machine("worker").configure(&format!("toolchains = [{:?}]", programs.trim_end_matches("/bin")));
    let (node, repo) = (lab.node(&hub, "worker", kind, &[]), lab::Repo::new(&hub, "repo"));

    let id = repo.ask("vibe", &[], "Paint the shed");
    lab::until("it runs its tool", || {
        let job = hub.json(&["show", &id]);
        assert!(job["finished_at"].is_null() && model.asked().len() < 2, "{}", hub.ok(&["logs", &id]));
        !model.asked().is_empty() && node.tree_of(&id).join("begun").exists()
    });
    hub.ok(&["say", &id, "Make it teal"]);
    let saved = node.state.join(format!("node/attempts/{id}-1/messages.json"));
    lab::until("the node has it", || saved.exists());
    hub.ok(&["diff", &id]);
    node.let_go(&id);
    assert_eq!(hub.await_job(&id, "paused")["question"]["text"], "Which shade?");
    hub.ok(&["answer", &id, "echo dark > shade"]);
    let job = hub.ended(&id, "succeeded");
    assert_eq!((repo.file(&job, "shade").as_str(), text(&job["summary"])), ("dark", "Painted."));
    assert_eq!(job["usage"]["output_tokens"], 4 * TOKENS.output);
    let transcript = hub.ok(&["logs", &id]);
    assert_eq!(transcript.matches("> bash touch begun").count(), 1, "{transcript}");
    let last = model.asked().pop().unwrap().whole;
    assert_eq!(
        ["You run unattended", "Paint the shed", "Make it teal"].map(|words| last.matches(words).count()),
        [1; 3]
    );
}

const CLIENT: &str = r#"
import asyncio, json, os, sys
from mcp import ClientSession, StdioServerParameters, stdio_client

async def main():
    server = StdioServerParameters(command=sys.argv[1], args=["mcp"], env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        print(*sorted(tool.name for tool in (await session.list_tools()).tools))
        async def call(name, fails=False, **given):
            result = (await session.call_tool(name, given)).model_dump(by_alias=True)
            assert result["isError"] == fails, result
            return result["content"][0]["text"]
        task = 'spend 1; "$MUSTER_TOOL" ask Which'
        ids = [job["id"] for job in json.loads(await call("submit", agent="scripted", prompt=task, variants=2))]
        for id, tool in zip(ids, ["answer", "say"]):
            print(json.loads(await call("watch", id=id))["question"]["text"])
            await call(tool, id=id, text=f"spend 1; echo {tool} > way")
            print(json.loads(await call("watch", id=id))["state"])
        assert ids[1] in await call("compare", ids=ids[:1]) and ids[1] in await call("list", state="succeeded")
        assert "+say" in await call("diff", id=ids[1]) and "answers" in await call("logs", id=ids[0])
        assert "no job" in await call("show", True, id="--help")
        assert "agnet" in await call("submit", True, agnet="scripted")
        print((await call("pull", id=ids[0])).splitlines()[0])

asyncio.run(main())
"#;

#[test]
fn the_reference_client_submits_steers_compares_and_pulls() {
    let (kind, programs, lab) = (need!(Kind::host()), need!(vibe()), Lab::new());
    let (_hub, _node, repo) = lab.scripted_fleet(kind, "", &[]);
    let ran = repo
        .program(format!("{programs}/python"), &["-c", CLIENT, env!("CARGO_BIN_EXE_muster")])
        .output()
        .unwrap();
    let printed = String::from_utf8(ran.stdout).unwrap();
    assert!(ran.status.success(), "{printed}{}", String::from_utf8_lossy(&ran.stderr));
    let (opening, branch) = printed.trim_end().rsplit_once('\n').unwrap();
    assert_eq!(
        opening,
        "answer cancel compare diff inbox list logs pull say show submit watch\nWhich\nsucceeded\nWhich\nsucceeded"
    );
    assert_eq!(repo.shell(&format!("git show {branch}:way")), "answer");
}

#[test]
fn the_real_claude_runs_a_job_with_its_users_rights() {
    let (kind, programs, lab) = (need!(Kind::host()), need!(lab::agents::programs()), Lab::new());
    let (hub, _node, repo) = lab.fleet(kind, &[]);
    let model = Model::start(|asked| {
        let id = || {
            asked.results[0].split(r#"id\":\""#).last().unwrap().split(r#""id":""#).last().unwrap()[..12]
                .to_owned()
        };
        match asked.results.len() {
            0 => Reply::Call("mcp__muster__submit", json!({"command": "echo from-afar > note"})),
            1 => Reply::Call("mcp__muster__watch", json!({"id": id()})),
            2 => Reply::Call("mcp__muster__diff", json!({"id": id()})),
            _ => Reply::say("Done."),
        }
    });
    let server = json!({"mcpServers": {"muster": {"command": env!("CARGO_BIN_EXE_muster"), "args": ["mcp"], "alwaysLoad": true}}});
    let mut claude = repo.program(
        programs.join("claude"),
        &["-p", "Delegate", "--allowedTools=mcp__muster", &format!("--mcp-config={server}")],
    );
    let refuser = format!(
        "http://127.0.0.1:{}",
        http::serve(None, |_, out| http::respond(out, "403 Forbidden", &[], b""))
    );
    claude.envs([
        ("ANTHROPIC_BASE_URL", &*model.url),
        ("ANTHROPIC_API_KEY", "dummy"),
        ("HTTPS_PROXY", &refuser),
        ("NO_PROXY", "127.0.0.1,127.0.0.2"),
    ]);
    assert!(claude.stdin(std::process::Stdio::null()).output().unwrap().status.success());
    assert_has(&model.asked().pop().unwrap().results.concat(), "+from-afar");
    assert_eq!(text(&hub.json(&["jobs"])[0]["submitter"]), hub.user_name());
}
