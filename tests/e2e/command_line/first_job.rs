//! From an empty home to an agent's first pull request, by what `muster init` asks and says.

use crate::fakes::stand_ins::{Flavour, StandIn, TOKEN};
use crate::lab::terminal::Terminal;
use crate::lab::{Kind, Lab, Repo, assert_has, files_containing, text};
use serde_json::json;

const KEY: &str = "dummy-key-0123456789";

#[test]
fn init_asks_for_a_key_and_a_token_and_its_last_step_opens_a_pull_request() {
    let (_, lab) = (need!(Kind::host()), Lab::new());
    let (forge, machine) = (StandIn::start(&lab, Flavour::Github), lab.machine("laptop"));
    let (authority, url) = (lab.path("authority.pem"), &forge.front.url);
    std::fs::write(&authority, &forge.front.tls.authority_pem).unwrap();
    // Whatever agents this machine has are out of the way.
    let absent = ["claude", "codex", "gemini", "opencode", "copilot", "cursor"]
        .map(|name| format!("[agents.{name}]\nprogram = 'absent-{name}'\n"));
    machine.configure(&format!(
        "extra_ca = [{authority:?}]\n{}[agents.mine]\nprogram = 'my-agent'\nkeys = ['MY_KEY']\nhosts = ['api.example.com']",
        absent.concat()
    ));
    let repo = Repo::new(&machine, "repo");
    repo.shell(&format!(
        "git config http.sslCAInfo {authority:?}; git config url.{}/.insteadOf {url}/
         git remote add origin {url}/team/app.git; git push -qu origin trunk",
        url.replace("://", &format!("://owner:{TOKEN}@"))
    ));
    let unattended = repo.muster(&["init"]).exits(0).says("agents that are installed: none").stdout;
    assert_has(&unattended, "muster up && muster init");
    assert_has(&unattended, &format!("muster forge add {url} --kind KIND && muster repo add"));

    machine.shell(
        r"mkdir -p .local/bin; cd .local/bin; printf '#!/bin/sh\ncat > TASK.md' > my-agent; chmod +x *",
    );
    repo.muster(&["up"]).exits(0).says("so that it finds mine");
    let agent = &repo.json(&["agents"])[0];
    assert_eq!(agent["needs"], json!(["store a key with `muster secret set MY_KEY`"]));
    assert_eq!(agent["nodes"][0]["runs_in"], "host_sandbox");

    std::fs::write(repo.folder.join(".muster.toml"), "checks = 'test -f a.txt'").unwrap();
    let mut interrupted = Terminal::run(repo.command(&["init"]));
    interrupted.shows("Paste MY_KEY");
    interrupted.press("half\x03");
    interrupted.exits(130);
    let mut terminal = Terminal::run(repo.command(&["init"]));
    for (question, answer) in [
        ("Paste MY_KEY, or press Enter to skip:", "two words"),
        ("Paste MY_KEY, or press Enter to skip:", &format!("export MY_KEY='{KEY}'")),
        ("[y/N]", "y"),
        ("forgejo? Press Enter to skip:", "GitHub"),
        ("Paste the token, or press Enter to skip:", "not-the-token"),
        ("Paste the token, or press Enter to skip:", TOKEN),
    ] {
        terminal.shows(question);
        terminal.press(&format!("{answer}\n"));
    }
    terminal.shows("--publish pr");
    terminal.exits(0);
    assert_eq!(files_containing(&machine.state, KEY.as_bytes()).len(), 0);

    let report = repo.json(&["init"]);
    assert_eq!((&report["agents"][0]["key"], &report["forge"]["ready"]), (&json!("MY_KEY"), &json!(true)));
    let muster = format!("muster() {{ {:?} \"$@\"; }}", env!("CARGO_BIN_EXE_muster"));
    for step in report["next"].as_array().unwrap() {
        repo.shell(&format!("{muster}; {}", text(step)));
    }
    let job = repo.json(&["show", "last"]);
    assert_eq!(
        (&job["publication"]["state"], &job["checks"][0]["passed"]),
        (&json!("published"), &json!(true))
    );
    assert_has(&repo.file(&job, "TASK.md"), "Fix the flaky test");
}
