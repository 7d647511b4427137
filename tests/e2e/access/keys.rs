//! Keys that nobody has declared as secrets, and keys as people save them.

use crate::fakes::web::{Server, Web};
use crate::lab::{Kind, Lab, Running, assert_has, files_containing, text};
use serde_json::json;

/// In two parts, so that this file holds no token.
pub(crate) fn github_token() -> String {
    ["ghp_", "0a1B2c3D4e5F6g7H8i9J0k1L2m3N4o5P6q7R"].concat()
}

#[test]
fn a_snapshot_names_its_untracked_files_and_leaves_out_credentials() {
    let lab = Lab::new();
    let (_, _, repo) = lab.fleet(need!(Kind::host()), &[]);
    repo.shell(&format!(
        "echo A=b | tee .env .env.example id_ed25519 > draft; echo {} > docs/notes",
        github_token()
    ));
    let list = "git diff --name-only HEAD^ HEAD | xargs";
    let ran = repo.run(&["--dirty"], list).exits(0).says("takes 2 untracked files: `.env.example`, `draft`");
    assert_eq!(ran.says("credentials: `.env`, `docs/notes`, `id_ed25519`").stdout, ".env.example draft\n");
    assert_eq!(
        repo.run(&["--dirty", "--include", ".env"], list).exits(0).stdout,
        ".env .env.example draft\n"
    );
}

#[test]
fn variables_are_encrypted_and_those_that_are_credentials_are_masked_and_searched_for() {
    let (kind, lab) = (need!(Kind::host()), Lab::new());
    let (hub, node, repo) = lab.fleet(kind, &[]);
    let (token, plain) = (github_token(), "an-ordinary-value");
    let flags = [
        "-e",
        "GH_TOKEN=known-by-its-name",
        "-e",
        &format!("ANYTHING={token}"),
        "-e",
        &format!("PLAIN={plain}"),
    ];
    let id = repo.detach(&flags, "echo ready; until [ -e go ]; do sleep 0.05; done");
    hub.await_log(&id, "ready");
    for (machine, value) in [&hub, &node]
        .into_iter()
        .flat_map(|machine| ["known-by-its-name", &token, plain].map(|value| (machine, value)))
    {
        assert_eq!(
            files_containing(&machine.state, value.as_bytes()),
            [""; 0].map(std::path::PathBuf::from),
            "{value}"
        );
    }
    node.let_go(&id);

    let job = repo.job(&flags, "echo $GH_TOKEN $ANYTHING $PLAIN; echo $GH_TOKEN > new");
    assert_eq!(hub.ok(&["logs", text(&job["id"])]), format!("{} {} {plain}", "*".repeat(17), "*".repeat(40)));
    assert_has(text(&job["held"]), "GH_TOKEN");
    assert_has(&repo.ok(&["retry", text(&job["id"])]), plain);
}

#[test]
fn an_agents_key_goes_to_no_command_and_no_other_server() {
    let (web, key) = (Web::new(need!(Kind::host())), "a-providers-key");
    let server = Server::plain("127.0.0.2", None);
    web.set_secret("ANTHROPIC_API_KEY", key, &[]);
    let script = format!(
        "echo $ANTHROPIC_API_KEY | rev; curl -sH \"x-api-key: $ANTHROPIC_API_KEY\" http://{}/",
        server.host
    );
    let ran = web.repo.run(&["--secret", "ANTHROPIC_API_KEY", "--allow", &server.host], &script).exits(0);
    assert!(!ran.stdout.contains(&key.chars().rev().collect::<String>()), "{}", ran.stdout);
    assert!(matches!(&server.headers("x-api-key")[..], [sent] if sent != key));
    web.repo.run(&["--secret", "ANTHROPIC_API_KEY", "--isolation", "host"], "true").exits(125);
}

#[test]
fn a_key_as_people_save_it_reaches_its_host_clean_and_its_placeholder_never_does() {
    let web = Web::new(need!(Kind::host()));
    let server = Server::plain("127.0.0.2", Some(&web.tls));
    let utf16: Vec<u8> = "\u{feff}the-key\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let saved = [
        "the-key\n\n",
        "the-key\u{a0}",
        "\r\n the-key  \r\n",
        "\"the-key\"\n",
        "KEY=the-key",
        "export KEY='the-key'\n",
    ];
    let set = |name: &str, bytes: &[u8]| {
        std::fs::write(web.lab.path("key"), bytes).unwrap();
        let mut command = web.hub.command(&["secret", "set", name, "--host", &server.host]);
        command.stdin(std::fs::File::open(web.lab.path("key")).unwrap());
        Running::start(command).finish()
    };
    for bytes in saved.map(str::as_bytes).into_iter().chain([&utf16[..]]) {
        set("KEY", bytes).exits(0);
        web.repo.job(&["--secret", "KEY"], &format!("curl -fsH \"x-key: $KEY\" https://{}/", server.host));
    }
    assert_eq!(server.headers("x-key"), ["the-key"; 7]);
    set("KEY", b"OTHER_TOKEN=the-key").exits(2).says("which is not KEY");
    set("ANTHROPIC_API_KEY", "the\u{a0}key".as_bytes()).exits(2).says("U+00A0");

    web.repo.run(&["--secret", "KEY"], &format!("curl -fs https://{}/?key=$KEY", server.host)).exits(22);
    assert_eq!(server.requests().len(), 7);
}

#[test]
fn files_in_utf16_and_durations_in_any_case_are_read() {
    let lab = Lab::new();
    let hub = lab.hub();
    let write = |path: std::path::PathBuf, text: &str| {
        std::fs::write(
            path,
            format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
        )
        .unwrap();
    };
    write(hub.state.join("muster.toml"), "slots = 2\r\n");
    for (timeout, seconds) in [("1H", 3600.0), ("30S", 30.0), ("90 Minutes", 5400.0)] {
        write(
            hub.folder.join("job.toml"),
            &format!("command = 'echo é'\r\nno_repo = true\r\nqueue = true\r\ntimeout = '{timeout}'\r\n"),
        );
        let job = hub.json(&["show", &hub.ok(&["run", "--detach", "-f", "job.toml"])]);
        assert_eq!(
            (&job["limits"]["timeout_seconds"], &job["steps"][0]["command"][2]),
            (&json!(seconds), &json!("echo é"))
        );
    }
    hub.muster(&["token", "create", "--role", "viewer", "--ttl", "5M"]).exits(2).says("minutes or months");
}
