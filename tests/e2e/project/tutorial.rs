//! The tutorial's transcripts, typed into a terminal by an ordinary user with an empty home. The agent is the real claude
//! with a scripted model, and the forge is a real Gitea.

use crate::fakes::forge::Forge;
use crate::fakes::model::{Asked, Model, Reply};
use crate::lab::components::{ordinary_user, system_program};
use crate::lab::gitea::{self, APP, Gitea, SCOPES};
use crate::lab::release::PROJECT;
use crate::lab::terminal::Terminal;
use crate::lab::{Kind, Lab, Machine, agents, assert_has, text, until};
use serde_json::json;

const KEY: &str = "dummy-key-for-a-test";
/// Here the reader leaves the terminal for the forge.
const ON_THE_FORGE: &str = "Now open an issue";
/// In a transcript, what follows one of these is typed.
const QUESTIONS: [&str; 2] = ["[y/N]", "to skip:"];
/// The page's job ids. They stand for any text, as `…` does.
const IDS: [&str; 3] = ["3m8pgpxkcgpt", "7f3k9xq2m8pg", "9t4hv6zsk1ce"];

/// The first try at the first task fails the project's own test, so that `--fix` has work to do.
fn model(asked: &Asked) -> Reply {
    let prompt = asked.prompts.last().unwrap();
    if !asked.results.is_empty() {
        Reply::say("Done.")
    } else if prompt.contains("Say goodbye") {
        Reply::run("echo 'def goodbye(): return \"Goodbye\"' > bye.py")
    } else if prompt.contains("README") {
        Reply::run("echo 'Call greet(name).' > README.md")
    } else if asked.prompts.len() == 1 {
        Reply::run(r#"echo 'def greet(name): return "Hello, " + name' > greet.py"#)
    } else {
        Reply::run(r#"sed -i 's/(name)/(name="world")/' greet.py"#)
    }
}

struct Reader {
    machine: Machine,
    /// What the page has, and what this reader has in its place.
    own: Vec<(&'static str, String)>,
}

impl Reader {
    /// Types each command of the `console` blocks. It must succeed, and show the lines beneath it in their order.
    fn follow(&mut self, page: &str) {
        let page = self.own.iter().fold(page.to_owned(), |page, (example, own)| page.replace(example, own));
        let blocks = page.split("```console").skip(1).map(|rest| rest.split("```").next().unwrap());
        for entry in blocks.flat_map(|block| block.split("\n$ ").skip(1)) {
            let (command, shown) = entry.split_once('\n').unwrap_or((entry, ""));
            if let Some(folder) = command.strip_prefix("cd ") {
                self.machine.folder.push(folder);
                continue;
            }
            let mut terminal = Terminal::run(self.machine.program("sh", &["-c", command]));
            for line in shown.lines() {
                let end = QUESTIONS.iter().find_map(|end| Some(line.find(end)? + end.len()));
                let (output, answer) = line.split_at(end.unwrap_or(line.len()));
                let output = IDS.iter().fold(output.to_owned(), |output, id| output.replace(id, "…"));
                // The width of a table's columns depends on what is in them.
                let pieces = output.split('…').flat_map(|piece| piece.split("  ")).map(str::trim);
                pieces.filter(|piece| !piece.is_empty()).for_each(|piece| terminal.shows(piece));
                if end.is_some() {
                    terminal.press(&format!("{}\n", answer.trim()));
                }
            }
            terminal.exits(0);
        }
    }
}

#[test]
fn its_commands_lead_from_an_empty_home_to_pull_requests() {
    let (_, programs) = (need!(Kind::host()), need!(agents::programs()));
    need!(system_program("make").and(system_program("python3")));
    let lab = Lab::new();
    let gitea = Gitea::start(&lab, &need!(gitea::program()));
    let model = Model::start_at("127.0.0.2", Some(&gitea.front.tls), model);
    let (url, token) = (&gitea.front.url, gitea.token("owner", "muster", SCOPES));

    // What the page asks the reader to have: both programs, and a git that can push.
    let machine = lab.machine_of("laptop", ordinary_user());
    let bin = machine.user_home.join(".local/bin");
    let authority = lab.path("authority.pem");
    std::fs::write(&authority, &gitea.front.tls.authority_pem).unwrap();
    machine.shell(&format!(
        "mkdir -p {bin:?}; ln -s {:?} {bin:?}/muster; echo {} > .git-credentials
         git config --global user.name Reader; git config --global user.email reader@example.com
         git config --global credential.helper store; git config --global http.sslCAInfo {authority:?}",
        &machine.binary,
        url.replace("://", &format!("://owner:{token}@")),
    ));
    crate::lab::install_program(&programs.join("claude"), &bin.join("claude"));
    // These only lead to the lab's servers, and shorten the wait for a poll.
    machine.configure(&format!(
        "extra_ca = [{authority:?}]\npoll_every = '500ms'\n[agents.claude]\nhosts = [{:?}]\ndefault_endpoint = {:?}",
        model.url.trim_start_matches("https://"),
        model.url
    ));

    let page = std::fs::read_to_string(format!("{PROJECT}/docs/tutorial.md")).unwrap();
    SCOPES.iter().for_each(|scope| assert_has(&page, scope));
    let (before, after) = page.split_once(ON_THE_FORGE).unwrap();
    let mut reader = Reader {
        machine: machine
            .with_env("PATH", &format!("{}:/usr/bin:/bin", bin.display()))
            .with_env("NO_COLOR", "1"),
        own: vec![
            ("https://git.example.com", url.clone()),
            ("you/app", "owner/app".to_owned()),
            ("(your key)", KEY.to_owned()),
            ("(your token)", token),
        ],
    };
    reader.follow(before);
    let pulls = gitea.pulls();
    assert_eq!(pulls.len(), 1);
    assert_has(text(&pulls[0]["body"]), "passed: make test");
    assert_has(&model.asked().last().unwrap().prompts[1], "TypeError");
    let branch = text(&pulls[0]["head"]["ref"]);
    let files = format!("git fetch -q origin {branch}; git show FETCH_HEAD:greet.py FETCH_HEAD:README.md");
    assert_eq!(
        reader.machine.shell(&files),
        "def greet(name=\"world\"): return \"Hello, \" + name\nCall greet(name)."
    );
    assert!(model.requests().iter().any(|request| request.header("x-api-key") == Some(KEY)));

    let issue = gitea.open_issue("owner", "Say goodbye", "Add bye.py with a function goodbye().");
    gitea.call("owner", &format!("PUT {APP}/issues/{issue}/labels"), json!({"labels": ["Agent"]}));
    until("the hub has answered on the issue", || {
        gitea.get(&format!("{APP}/issues/{issue}/comments")).to_string().contains("has opened")
    });
    reader.follow(after);
    let newest = &gitea.pulls()[0];
    assert_eq!(newest["title"], "Say goodbye");
    assert_has(text(&newest["body"]), &format!("Closes #{issue}\n"));
    assert!(!machine.state.join("hub").exists(), "the page ends with removing everything");
}
