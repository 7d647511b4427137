//! The real agent programs, started as their definitions say, with no hub or node in between.

use crate::fakes::http;
use crate::fakes::model::{Asked, Model, Reply, TOKENS};
use crate::lab::{self, agents, assert_has};
use muster_common::agent::events::{Event, Reader, Summary};
use muster_common::agent::usage::Prices;
use muster_common::agent::{Agent, Agents, Ask};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

const KEY: &str = "dummy-key-for-a-test";

macro_rules! with_both_agents {
    ($($scenario:ident),+ $(,)?) => {$(
        mod $scenario {
            #[test]
            fn claude() {
                super::$scenario("claude", need!(super::agents::programs()));
            }

            #[test]
            fn codex() {
                super::$scenario("codex", need!(super::agents::programs()));
            }
        }
    )+};
}

with_both_agents!(
    edits_and_goes_on_in_another_home,
    on_a_plain_host_edits_only_its_tree,
    goes_on_after_a_rate_limit,
    leaves_its_conversation_when_killed,
);

/// An empty home and tree, behind a proxy that refuses everything.
struct Desk {
    agent: Agent,
    programs: &'static Path,
    folder: tempfile::TempDir,
    proxy: String,
    refused: Arc<Mutex<Vec<String>>>,
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Desk {
    fn new(name: &str, programs: &'static Path) -> Self {
        let refused = Arc::<Mutex<Vec<String>>>::default();
        let targets = refused.clone();
        let port = http::serve(None, move |request, stream| {
            targets.lock().unwrap().push(request.target);
            http::respond(stream, "403 Forbidden", &[], b"");
        });
        // Not under /tmp, all of which codex's own sandbox may write to.
        let folder = tempfile::Builder::new().prefix("muster-test-").tempdir_in("/var/tmp").unwrap();
        let agent = Agents::default().get(name).unwrap();
        let desk = Self { agent, programs, folder, proxy: format!("http://127.0.0.1:{port}"), refused };
        ["home", "state", "tree"].iter().for_each(|name| std::fs::create_dir(desk.path(name)).unwrap());
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn start(&self, model: &Model, ask: Ask) -> Running {
        let (state, key) = (self.path("state"), ask.key.unwrap_or(&self.agent.keys[0].name));
        let state_folder = ask.is_confined.then_some(state.as_path());
        let ask = Ask { endpoint: Some(&model.url), state_folder, key: Some(key), ..ask };
        let invocation = self.agent.invocation(&ask).unwrap();
        std::fs::write(self.path("stdin"), invocation.stdin.unwrap()).unwrap();
        let mut command = Command::new(self.programs.join(&invocation.command[0]));
        command
            .args(&invocation.command[1..])
            .current_dir(self.path("tree"))
            .env_clear()
            .envs(invocation.env);
        command.env("HOME", self.path("home")).env("PATH", "/usr/bin:/bin").env(key, KEY);
        command.env("HTTPS_PROXY", &self.proxy).env("HTTP_PROXY", &self.proxy).env("NO_PROXY", "127.0.0.2");
        command
            .stdin(File::open(self.path("stdin")).unwrap())
            .stdout(File::create(self.path("stdout")).unwrap());
        Running(command.spawn().unwrap())
    }

    /// Whether it exited with 0.
    fn run(&self, model: &Model, ask: Ask) -> bool {
        let mut running = self.start(model, ask);
        lab::eventually("the agent has ended", || running.0.try_wait().unwrap()).success()
    }

    fn events(&self) -> Vec<Event> {
        Reader::new(self.agent.events).feed(&std::fs::read(self.path("stdout")).unwrap())
    }

    fn summary(&self, mut summary: Summary) -> Summary {
        self.events().iter().for_each(|event| summary.add(event));
        summary
    }

    /// Another desk with nothing but the conversation.
    fn moved(&self, state_folder: &Path, summary: &Summary) -> Self {
        let (other, session) =
            (Self::new(&self.agent.name, self.programs), summary.session.as_ref().unwrap());
        let conversation = self.agent.read_conversation(state_folder, session, &self.path("tree")).unwrap();
        assert_eq!(conversation.files.len(), 1, "{:?}", conversation.files.keys());
        self.agent
            .write_conversation(&conversation, &other.path("state"), session, &other.path("tree"))
            .unwrap();
        other
    }
}

fn confined(prompt: &str) -> Ask<'_> {
    Ask { prompt, is_confined: true, ..Ask::default() }
}

fn resuming<'a>(summary: &'a Summary, prompt: &'a str) -> Ask<'a> {
    Ask { session: Some(summary.session.as_ref().unwrap().as_str()), ..confined(prompt) }
}

fn edit(asked: &Asked) -> Reply {
    if asked.results.is_empty() { Reply::run("echo edited > file; echo seen") } else { Reply::say("Done.") }
}

fn edits_and_goes_on_in_another_home(name: &str, programs: &'static Path) {
    let (desk, model) = (Desk::new(name, programs), Model::start(edit));
    assert!(desk.run(&model, confined("--help me")), "{:?}", desk.events());
    assert_eq!(std::fs::read_to_string(desk.path("tree/file")).unwrap(), "edited\n");
    let (events, first) = (desk.events(), desk.summary(Summary::default()));
    assert!(
        events
            .iter()
            .any(|event| matches!(event, Event::ToolCall { detail, .. } if detail.contains("> file")))
    );
    assert!(
        events
            .iter()
            .any(|event| matches!(event, Event::ToolResult { output, .. } if output.contains("seen")))
    );
    assert!(!events.iter().any(|event| matches!(event, Event::Unknown(_) | Event::Error(_))), "{events:?}");
    assert_eq!((first.last_message.as_deref(), first.succeeded), (Some("Done."), Some(true)));
    assert_eq!(first.usage().tokens().unwrap().total(), 2 * TOKENS.total());
    let cost = Prices::default().cost(&first.usage().assuming_model(&model.asked()[0].model));
    assert!(cost.is_some(), "its default model has no price");
    assert_eq!(first.cost(), cost.filter(|_| name == "claude"));
    let request = model.requests().pop().unwrap();
    assert_has(request.header("x-api-key").or(request.header("authorization")).unwrap(), KEY);
    assert_eq!(*desk.refused.lock().unwrap(), [""; 0], "it tried other hosts");

    let (other, model) = (desk.moved(&desk.path("state"), &first), Model::start(|_| Reply::say("Again.")));
    assert_eq!(lab::files_containing(&other.path("state"), KEY.as_bytes()), [""; 0].map(PathBuf::from));
    assert!(
        other.run(&model, Ask { model: Some("other-model"), ..resuming(&first, "And more") }),
        "{:?}",
        other.events()
    );
    let asked = model.asked().pop().unwrap();
    assert_eq!(
        (asked.prompts.join("|").as_str(), asked.model.as_str()),
        ("--help me|And more", "other-model")
    );
    let second = other.summary(Summary::resuming(first.conversation_tokens));
    assert_eq!((second.usage().tokens(), &second.session), (Some(TOKENS), &first.session));
}

fn on_a_plain_host_edits_only_its_tree(name: &str, programs: &'static Path) {
    // Codex confines its commands with user namespaces.
    need!(lab::components::host_sandbox());
    let desk = Desk::new(name, programs);
    let outside = format!("echo escaped > {}", desk.path("outside").display());
    let model = Model::start(move |asked| match asked.results.len() {
        0 => Reply::run(&format!("echo edited > file{}", asked.prompts.len())),
        1 => Reply::run(&outside),
        _ => Reply::say("Done."),
    });
    assert!(desk.run(&model, Ask { is_confined: false, ..confined("Edit") }), "{:?}", desk.events());
    let first = desk.summary(Summary::default());
    assert!(desk.run(&model, Ask { is_confined: false, ..resuming(&first, "Again") }), "{:?}", desk.events());
    assert_eq!(
        ["tree/file1", "tree/file2", "outside"].map(|file| desk.path(file).exists()),
        [true, true, false]
    );
    desk.moved(&desk.agent.default_state_folder(&desk.path("home")).unwrap(), &first);
}

fn goes_on_after_a_rate_limit(name: &str, programs: &'static Path) {
    let (desk, until) =
        (Desk::new(name, programs), jiff::Timestamp::now() + jiff::SignedDuration::from_hours(2));
    // Each is the answer on which that agent gives up instead of waiting.
    let retry_after = (name == "claude").then_some(3600);
    let model = Model::start(move |asked| match asked.number {
        1 => Reply::RateLimited { retry_after },
        2 => Reply::UsedUp { until },
        _ => edit(asked),
    });
    assert!(!desk.run(&model, confined("Edit")));
    let first = desk.summary(Summary::default());
    assert!(!first.rate_limit.unwrap().is_retrying);
    assert_has(first.last_error.as_ref().unwrap(), "429");
    assert_eq!(first.usage().tokens(), desk.agent.events.reports_usage_live().then_some(TOKENS));

    let key = (name == "claude").then_some("CLAUDE_CODE_OAUTH_TOKEN");
    assert!(!desk.run(&model, Ask { key, ..resuming(&first, "Go on") }));
    let told = desk.summary(Summary::default()).rate_limit.unwrap().until;
    assert_eq!(told.map(|time| time.as_second()), key.map(|_| until.as_second()));

    assert!(desk.run(&model, resuming(&first, "Go on")), "{:?}", desk.events());
    assert_eq!(desk.summary(Summary::default()).rate_limit, None);
    assert_eq!(model.asked().pop().unwrap().prompts[0], "Edit");
}

fn leaves_its_conversation_when_killed(name: &str, programs: &'static Path) {
    let desk = Desk::new(name, programs);
    let model = Model::start(|asked| if asked.number == 1 { Reply::Hang } else { edit(asked) });
    let running = desk.start(&model, confined("Edit"));
    lab::until("it waits for the model", || model.asked().len() == 2);
    let counted = desk.agent.events.reports_usage_live().then_some(TOKENS);
    lab::until("it has reported what it can", || {
        desk.summary(Summary::default()).usage().tokens() == counted
    });
    lab::until("it has written down the command", || {
        let files = lab::files_under(&desk.path("state"));
        let mut records =
            files.iter().filter(|file| file.extension().is_some_and(|extension| extension == "jsonl"));
        records.any(|file| std::fs::read_to_string(file).is_ok_and(|text| text.contains("echo seen")))
    });
    drop(running);

    let first = desk.summary(Summary::default());
    let other = desk.moved(&desk.path("state"), &first);
    assert!(other.run(&model, resuming(&first, "Go on")), "{:?}", other.events());
    assert_eq!(model.asked().pop().unwrap().prompts[0], "Edit");
}

#[test]
fn both_start_in_the_image_for_an_ordinary_user() {
    let image = need!(agents::image());
    let flags =
        ["run", "--rm", "--label=muster-test=agents", "--network=none", "--read-only", "--user=61000"];
    let script = ["bash", "-c", "claude --version && codex --version"];
    let versions = lab::components::output_of("docker", &[&flags[..], &[image], &script].concat()).unwrap();
    assert_has(&versions, "Claude Code");
    assert_has(&versions, "codex-cli");
}
