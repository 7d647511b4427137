//! `muster init`: the file that it writes, the job that tries it, and the hosts that it asks about.

use crate::fakes::web::{Server, Web};
use crate::lab::terminal::Terminal;
use crate::lab::{Kind, Lab, Machine, Repo, Running, assert_has, components, grpc, text};
use serde_json::{Value, json};
use std::io::Write;

on_both_executors!(
    #[ignore = "slow; tests/run --full runs it"]
    a_connection_waits_for_its_answer_and_approved_hosts_become_defaults
);

fn write_file(repo: &Machine, toml: &str) {
    std::fs::write(repo.folder.join(".muster.toml"), toml).unwrap();
}

fn fetch(server: &Server) -> String {
    format!("curl -fsS http://{}/", server.host)
}

fn defaults(repo: &Machine) -> Value {
    let repository = &repo.json(&["repo", "list"])[0];
    json!([repository["allow"], repository["setup_allow"]])
}

fn questions(stderr: &str) -> usize {
    stderr.matches("[y/N]").count()
}

fn a_connection_waits_for_its_answer_and_approved_hosts_become_defaults(kind: Kind) {
    let web = Web::new(kind);
    let [packages, shared, tracker] = [(); 3].map(|()| Server::plain("127.0.0.2", None));
    let (get, get_shared, track) = (fetch(&packages), fetch(&shared), fetch(&tracker));
    web.repo.ok(&["repo", "set", "--allow", "kept.example.com"]);
    write_file(
        &web.repo,
        &format!(
            "setup = ['{get} & {get} & {get} && wait', '{get_shared}', '! {track}']\nchecks = ['{get_shared}', '! {track}']"
        ),
    );
    let ((reader, mut answers), mut command) = (std::io::pipe().unwrap(), web.repo.command(&["init"]));
    command.stdin(reader);
    let init = Running::start(command);
    for (server, answer) in [(&packages, "y\n"), (&shared, "Yes\r\n"), (&tracker, "n\n")] {
        init.await_output(&format!("setup wants to reach the private address {}. Allow", server.host));
        assert_eq!(server.requests().len(), 0);
        answers.write_all(answer.as_bytes()).unwrap();
    }
    let ran = init.finish().exits(0).says(&format!("egress denied: {}", tracker.host));
    assert_eq!(questions(&ran.stderr), 3);
    assert_eq!([&packages, &shared, &tracker].map(|server| server.requests().len()), [3, 2, 0]);
    assert_eq!(defaults(&web.repo), json!([["kept.example.com", shared.host], [packages.host]]));
    assert_has(&ran.stdout, "git add .muster.toml");

    web.repo.commit("true");
    let again = web.repo.muster(&["init", "--json"]).exits(0).says("no answer, which means no");
    assert_eq!((questions(&again.stderr), &again.json()["declined"]), (1, &json!([tracker.host])));
    assert!(!again.stdout.contains("git add"));
    web.repo.job(&[], &format!("{get_shared}; ! {get}"));
}

#[test]
fn a_name_that_leads_to_a_private_address_takes_a_second_answer_which_yes_does_not_give() {
    let web = Web::new(need!(Kind::host()));
    let server = Server::plain("127.0.0.1", Some(&web.tls));
    let name = format!("localhost:{}", server.port);
    write_file(&web.repo, &format!("checks = \"curl -fsS --noproxy '' https://{name}/ || exit 9\""));
    let ran = web.repo.muster(&["init", "--yes"]).exits(9);
    ran.says(&format!("localhost leads to the private address {}", server.host));
    assert_eq!((defaults(&web.repo), server.requests().len()), (json!([[name], []]), 0));

    web.hub.ok(&["policy", "group", "inside", "127.0.0.1:*"]);
    web.repo.muster(&["init", "--allow", "@nowhere"]).exits(125).says("no host group @nowhere");
    let ran = web.repo.muster(&["init", "--allow", "@inside", "--allow", "unused.example.com"]).exits(0);
    assert_eq!(questions(&ran.says("did not need --allow unused.example.com").stderr), 0);
    assert_eq!(defaults(&web.repo), json!([[name, "@inside"], []]));
}

#[test]
fn nothing_outside_a_ceiling_or_with_a_secret_in_its_name_is_asked_about() {
    let web = Web::with_settings(
        need!(Kind::host()),
        "egress_ceiling = ['127.0.0.2:*', '127.0.0.3:*', '*.invalid']",
    );
    let [within, above_hubs, above_nodes] =
        ["127.0.0.2", "127.0.0.3", "127.0.0.4"].map(|at| Server::plain(at, None));
    web.hub.ok(&["policy", "ceiling", "127.0.0.2:*", "127.0.0.4:*", "*.invalid"]);
    web.set_secret("TOKEN", "hushhushhush1234", &[]);
    web.repo.ok(&["repo", "set", "--secret", "TOKEN"]);
    let [within_it, hubs, nodes] = [&within, &above_hubs, &above_nodes].map(fetch);
    write_file(
        &web.repo,
        &format!("checks = ['! {hubs}', '! {nodes}', '! curl -s https://$TOKEN.invalid', '{within_it}']"),
    );
    let ran = web.repo.muster_with_input(&["init"], "y\ny\ny\ny\n").exits(0);
    assert_eq!((questions(&ran.stderr), ran.stderr.matches("egress denied").count()), (1, 3));
    assert!(!ran.stderr.contains("hushhush"));
    assert_eq!(defaults(&web.repo), json!([[within.host], []]));
}

#[test]
fn a_hold_ends_by_itself_and_a_late_answer_counts_for_the_next_job() {
    let web = Web::new(need!(Kind::host()));
    let server = Server::plain("127.0.0.2", None);
    write_file(&web.repo, &format!("setup = '{}'\nchecks = 'true'", fetch(&server)));
    let ((silent, _open), mut command) =
        (std::io::pipe().unwrap(), web.repo.command(&["init", "--hold", "1ms"]));
    command.stdin(silent);
    Running::start(command).finish().exits(22).says("egress denied").says("no answer, which means no");
    assert_eq!(defaults(&web.repo), json!([[], []]));

    let mut terminal = Terminal::run(web.repo.command(&["init", "--hold", "1ms"]));
    terminal.shows("[y/N]");
    web.hub.await_job(&web.latest_job(), "failed");
    terminal.press("y\n");
    terminal.shows("muster init");
    terminal.exits(22);
    assert_eq!((defaults(&web.repo), server.requests().len()), (json!([[], [server.host]]), 0));
    web.repo.ok(&["init"]);
}

#[test]
fn ctrl_c_at_a_question_cancels_the_job_and_keeps_the_earlier_answers() {
    let web = Web::new(need!(Kind::host()));
    let [first, second] = [(); 2].map(|()| Server::plain("127.0.0.2", None));
    write_file(&web.repo, &format!("checks = '{}; {}; sleep 300'", fetch(&first), fetch(&second)));
    let mut terminal = Terminal::run(web.repo.command(&["init"]));
    for keys in ["y\n", "\x03"] {
        terminal.shows("[y/N]");
        terminal.press(keys);
    }
    terminal.exits(130);
    assert_eq!((defaults(&web.repo), second.requests().len()), (json!([[first.host], []]), 0));
}

#[test]
fn somebody_else_gets_the_command_to_hand_to_an_admin() {
    let web = Web::new(need!(Kind::host()));
    let (server, repo) =
        (Server::plain("127.0.0.2", None), Repo::new(&web.lab.person(&web.hub, "ci", "submitter"), "own"));
    write_file(&repo, &format!("setup = '{}'\nchecks = 'true'", fetch(&server)));
    let ran = repo.muster_with_input(&["init", "--json"], "y\n").exits(22);
    assert_eq!((questions(&ran.stderr), &ran.json()["repository"]["added"]), (0, &json!(false)));
    let command = shlex::split(text(&ran.json()["next"][0])).unwrap();
    assert_eq!(command[4..], ["--setup-allow", &server.host]);
    web.hub.ok(&command[1..].iter().map(String::as_str).collect::<Vec<_>>());
    repo.ok(&["init"]);

    let steps = vec![muster_proto::v1::Step { command: vec!["true".into()], ..Default::default() }];
    let spec = Some(muster_proto::v1::JobSpec { steps, hold_ms: Some(1000), ..Default::default() });
    let refusal = grpc::block_on(async {
        let channel = grpc::channel(&grpc::login(&repo));
        let request = muster_proto::v1::SubmitRequest { spec, ..Default::default() };
        muster_proto::v1::jobs_client::JobsClient::new(channel).submit(request).await.unwrap_err()
    });
    assert_eq!(refusal.code(), tonic::Code::PermissionDenied);
}

const MAKE_PROJECT: &str = r"printf 'all: build/out\nbuild/out: a.txt\n\tmkdir -p build; cp a.txt build/out; echo compiled\ntest:\n\tgrep one build/out\n' > Makefile";

#[test]
fn a_new_user_needs_one_command_and_the_second_run_is_incremental() {
    need!(Kind::host().and(components::system_program("make")));
    let lab = Lab::new();
    let repo = Repo::new(&lab.machine("laptop"), "repo");
    repo.commit(MAKE_PROJECT);
    let first = repo.in_folder(&repo.folder.join("docs")).muster(&["init"]).exits(0);
    let first = first.says("found make; wrote .muster.toml").says("starts a hub").says("1 of 1 passed");
    assert_has(&first.stdout, "\ncompiled\n");
    assert_eq!(repo.json(&["repo", "list"])[0]["added"], true);
    let commit = first.stdout.lines().find_map(|line| line.find("git add").map(|at| &line[at..])).unwrap();
    assert_eq!(repo.shell(&format!("cd docs; {commit} >&2; git status --porcelain")), "");

    let second = repo.muster(&["init"]).exits(0).says("stays as it is");
    assert!(!second.stdout.contains("compiled"), "{}", second.stdout);
    assert!(!repo.ok(&["run", "--", "cat", "build/out"]).contains("compiled"));
}

#[test]
fn without_a_sandbox_nothing_is_run_until_the_person_asks_for_it() {
    let lab = Lab::new();
    let mut laptop = lab.machine("laptop");
    laptop.blocked = Some(crate::lab::Blocked::Landlock);
    laptop.configure("executor = 'host'");
    let repo = Repo::new(&laptop, "repo");
    write_file(&repo, "checks = 'test -f a.txt'");
    let said =
        repo.muster(&["init"]).exits(0).says("no node has a sandbox").says("agents that are installed");
    assert_has(&said.stdout, "muster run --isolation host --check true -- true");
    assert_eq!(repo.json(&["jobs"]), json!([]));
    repo.commit(":");
    repo.muster(&["run", "--isolation", "host", "--check", "true", "--", "true"])
        .exits(0)
        .says("2 of 2 passed");
}

#[test]
fn an_image_that_is_given_is_written_and_used() {
    let kind = need!(Kind::docker());
    let (Kind::Docker(image), lab) = (kind, Lab::new()) else { return };
    let (_, _, repo) = lab.fleet(kind, &[]);
    repo.ok(&["init", "--image", image]);
    let file = repo.shell("cat .muster.toml");
    write_file(&repo, &format!("{file}\nchecks = 'test -f a.txt'"));
    let job = repo.json(&["init"])["job"].clone();
    assert_eq!((&job["state"], &job["posture"]), (&json!("succeeded"), &json!(kind.posture())));
    assert_has(&file, &format!("\nimage = \"{image}\""));
}

#[test]
fn each_project_of_a_monorepo_gets_its_steps_and_caches() {
    let lab = Lab::new();
    let repo = Repo::new(&lab.machine("laptop"), "repo");
    repo.commit(
        r#"put() { mkdir -p "$(dirname "$1")"; echo "$2" > "$1"; }
        printf '/target\nnode_modules/\n/api/.venv\n' > .gitignore
        put Cargo.toml; put Cargo.lock; put rustfmt.toml; put crates/a/Cargo.toml; put tests/fixtures/go.mod
        put Makefile 'test:'; put pyproject.toml '[tool.black]'; put broken/package.json '{'
        put web/package.json '{"scripts": {"lint": "x", "test": "x"}}'; put web/pnpm-lock.yaml; put web/ui/package.json '{}'
        put "it's here/package.json" '{"scripts": {"test": "echo no test specified"}}'; put "it's here/package-lock.json"
        put site/package.json '{"packageManager": "yarn@4.1.0"}'; put site/yarn.lock
        put api/pyproject.toml "[project]
        dependencies = ['pytest']"; put api/uv.lock; put api/tests/test_a.py
        put ml/requirements.txt ruff; put svc/go.mod; put tools/gen/Cargo.toml; put tools/gen/Cargo.lock"#,
    );
    let ran =
        repo.muster(&["init", "--no-run", "--json"]).exits(0).says("git does not ignore tools/gen/target/");
    assert_eq!(ran.json()["projects"][1], json!({"toolchain": "python", "tool": "uv", "folder": "api"}));
    assert!(!repo.home().login_file().exists());
    assert_eq!(
        repo.shell("grep -v '^#' .muster.toml | grep ."),
        r#"tools = ["cargo", "go", "npm", "pnpm", "python3", "uv", "yarn"]
setup = [
  "cargo fetch --locked",
  "cargo test --workspace --locked --no-run",
  "cd api && uv sync --locked",
  "cd \"it's here\" && npm ci --prefer-offline --no-audit --no-update-notifier",
  "cd ml && python3 -m venv ~/.venvs/ml-venv",
  "cd ml && ~/.venvs/ml-venv/bin/pip install --disable-pip-version-check -r requirements.txt ruff",
  "cd site && yarn install --immutable",
  "cd svc && go mod download -modcacherw",
  "cd svc && go build -o /dev/null ./...",
  "cd tools/gen && cargo fetch --locked",
  "cd tools/gen && cargo test --workspace --locked --no-run",
  "cd web && pnpm install --frozen-lockfile",
]
checks = [
  "cargo fmt --all --check",
  "cargo test --workspace --locked",
  "cd api && uv run --no-sync pytest",
  "cd ml && ~/.venvs/ml-venv/bin/python -m ruff check .",
  "cd svc && go vet ./...",
  "cd svc && go test ./...",
  "cd tools/gen && cargo test --workspace --locked",
  "cd web && pnpm run lint",
  "cd web && CI=true pnpm run test",
]
caches = [
  "api/.venv",
  "site/node_modules",
  "target",
  "web/node_modules",
  "~/.cache/go-build",
  "~/.cache/node",
  "~/.cache/pip",
  "~/.cache/uv",
  "~/.cargo",
  "~/.local/share/pnpm",
  "~/.local/share/uv",
  "~/.npm",
  "~/.venvs",
  "~/.yarn",
  "~/go/pkg/mod",
]"#
    );
}

#[test]
fn a_file_that_is_there_is_kept_and_mistakes_start_no_hub() {
    let lab = Lab::new();
    let machine = lab.machine("laptop");
    machine.muster(&["init"]).exits(125).says("not in a git repository");
    Repo::made_by(&machine, "empty", "git init -q empty").muster(&["init"]).exits(125).says("has no commit");
    let repo = Repo::new(&machine, "repo");
    assert_has(
        &repo.muster(&["init", "--no-run"]).exits(0).says("found no Rust").stdout,
        "write setup and checks",
    );
    write_file(&repo, "allow = 'example.com'");
    repo.muster(&["init"]).exits(2).says(".muster.toml:1: allow");
    repo.muster(&["init", "--hold", "2h"]).exits(2).says("at most 1h");
    assert_eq!(repo.shell("cat .muster.toml; ln -sf a.txt .muster.toml"), "allow = 'example.com'");
    repo.muster(&["init"]).exits(125).says("symbolic link");
    repo.ok(&["init", "--force", "--no-run"]);
    assert_eq!(repo.shell("test ! -L .muster.toml; cat a.txt"), "one");
    assert!(!machine.home().login_file().exists());
}
