//! Real toolchains, a real database and the real claude in a sandbox, with every registry on loopback.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;

use super::devcontainers::{commit_files, publish_feature};
use crate::fakes::http;
use crate::fakes::model::{Model, Reply};
use crate::fakes::registry::{self, Registry};
use crate::fakes::web::{Server, Web};
use crate::lab::chromium::Chromium;
use crate::lab::components::{self, output_of};
use crate::lab::shared::Shared;
use crate::lab::{Kind, Lab, Machine, Repo, agents, assert_has, eventually, text, warnings};

on_both_executors!(slow:
    maven_yarn_psql_and_ssh_reach_an_allowed_server_and_no_other,
    claude_adds_a_dependency_and_passes_a_check_that_needs_it_and_postgresql,
    the_screenshot_of_a_browser_test_shows_in_the_console,
);

/// Lets anybody in, runs their command, and prints its port.
const SSH_SERVER: &str = r#"
import asyncio, asyncssh
class Open(asyncssh.SSHServer):
    def begin_auth(self, user): return False
async def run(session):
    child = await asyncio.create_subprocess_shell(session.command, stdin=-1, stdout=-1)
    await session.redirect(stdin=child.stdin, stdout=child.stdout)
    code = await child.wait()
    await session.stdout.drain()
    session.exit(code)
async def main():
    key = asyncssh.generate_private_key("ssh-ed25519")
    server = await asyncssh.listen("127.0.0.1", 0, server_factory=Open, server_host_keys=[key], process_factory=run, encoding=None)
    print(server.get_port(), flush=True)
    await asyncio.to_thread(open(0).read)
asyncio.run(main())
"#;

fn files_server(web: &Web, folder: &str) -> Server {
    let folder = web.hub.user_home.join(folder);
    Server::start("127.0.0.1", Some(&web.tls), move |request, out| {
        http::send_file(out, &folder, request.path())
    })
}

fn maven_yarn_psql_and_ssh_reach_an_allowed_server_and_no_other(kind: Kind) {
    let (python, yarn, database) = (
        need!(components::python_with_asyncssh()),
        need!(components::fetched("yarn/bin/yarn")),
        need!(Shared::new()),
    );
    need!(components::system_program("mvn").and(components::system_program("ssh")));
    let web = need!(Web::with_names(kind, &["servers"]));
    let mut sshd = web
        .hub
        .program(python, &["-c", SSH_SERVER])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let ssh_port = BufReader::new(sshd.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let packages = files_server(&web, "served");
    let url = database.database().replace("127.0.0.1", "servers.example.com");
    let database_at = url.split(['@', '/']).nth(3).unwrap();
    let [packages_at, ssh_at] =
        [packages.port.to_string(), ssh_port].map(|port| format!("servers.example.com:{port}"));

    let ids = "<groupId>com.example</groupId><artifactId>parent</artifactId><version>1</version>";
    let listing = json!({"name": "left", "versions": {"1.0.0": {"name": "left", "version": "1.0.0", "dist": {"tarball": format!("https://{packages_at}/left.tgz")}}}});
    web.hub.shell(&format!(
        r#"mkdir -p served/com/example/parent/1 package; echo '{listing}' > served/left
        echo '<project><modelVersion>4.0.0</modelVersion>{ids}<packaging>pom</packaging></project>' > served/com/example/parent/1/parent-1.pom
        echo '{{"name": "left", "version": "1.0.0"}}' > package/package.json; tar -czf served/left.tgz package"#
    ));
    web.repo.shell(&format!("cp $(find $(dirname {yarn})/.. -name yarn.js -size +1M) yarn.cjs"));
    let repository = format!(
        "<repositories><repository><id>central</id><url>https://{packages_at}</url></repository></repositories>"
    );
    commit_files(
        &web.repo,
        &[
            (
                "pom.xml",
                &format!(
                    "<project><modelVersion>4.0.0</modelVersion><parent>{ids}</parent><artifactId>app</artifactId>{repository}</project>"
                ),
            ),
            ("package.json", r#"{"dependencies": {"left": "1.0.0"}}"#),
            (
                ".yarnrc.yml",
                &format!(
                    "npmRegistryServer: https://{packages_at}\nnodeLinker: node-modules\nenableTelemetry: false\nhttpRetry: 0\nnpmMinimalAgeGate: 0"
                ),
            ),
        ],
    );
    let script = format!(
        "attempt() {{ \"$@\" >&2 && echo reached || echo refused; }}
        attempt mvn -B -q validate; attempt node yarn.cjs install; attempt psql {url} -c 'SELECT 1'
        attempt git -c core.sshCommand='ssh -o StrictHostKeyChecking=no' clone -q ssh://git@{ssh_at}{} /tmp/clone",
        web.repo.folder.display()
    );
    // A rule with a method has the proxy end TLS, so each program has to trust the step's authority.
    let reading = format!("GET {packages_at}");
    let ran = web
        .repo
        .run(
            &["--allow", "127.0.0.1:*", "--allow", &reading, "--allow", database_at, "--allow", &ssh_at],
            &script,
        )
        .exits(0);
    assert_eq!(ran.stdout, "reached\n".repeat(4), "{}", ran.stderr);
    let asked = packages.requests().len();

    let ran = web.repo.run(&["--allow", "127.0.0.1:*", "--allow", "servers.example.com:9"], &script).exits(0);
    assert_eq!((ran.stdout, packages.requests().len()), ("refused\n".repeat(4), asked));
    let denied = [&packages_at, database_at, &ssh_at].map(|host| format!("denied {host}"));
    assert_eq!(std::collections::BTreeSet::from_iter(web.contacts()), denied.into());
    drop(sshd.stdin.take());
    sshd.wait().unwrap();
}

/// Its only agent is where claude's installer puts it.
fn node_with_claude(lab: &Lab, hub: &Machine, kind: Kind) -> Result<Machine, String> {
    let (programs, node) = (agents::programs()?, lab.joined(hub, "worker").with_env("PATH", "/usr/bin:/bin"));
    node.shell(&format!(
        "at=$PWD/.local/share/claude/versions/1; mkdir -p .local/bin ${{at%/*}}; ln {0}/claude $at || cp {0}/claude $at; ln -s $at .local/bin/claude",
        programs.display()
    ));
    node.start_node(&kind.flags());
    hub.await_node("worker", "ready");
    Ok(node)
}

/// Has the real claude run the command. Returns the job, and what the model was told of its output.
fn have_claude_run(repo: &Repo, command: String) -> (serde_json::Value, String) {
    let model =
        Model::start(
            move |asked| if asked.results.is_empty() { Reply::run(&command) } else { Reply::say("Done.") },
        );
    let job = repo.ended(
        &repo.ask("claude", &["--endpoint", &model.url, "--model", "test-model"], "Do it."),
        "succeeded",
    );
    (job, model.asked().pop().unwrap().results.concat())
}

fn claude_adds_a_dependency_and_passes_a_check_that_needs_it_and_postgresql(kind: Kind) {
    let (postgres, lab) = (need!(components::postgres_programs()), Lab::new());
    let hub = lab.hub();
    let (node, repo) = (need!(node_with_claude(&lab, &hub, kind)), Repo::new(&hub, "repo"));
    hub.shell(
        r#"mkdir -p wheels/answer-1.dist-info; cd wheels; echo 'VALUE = "42"' > answer.py; cd *-info; touch RECORD
        printf 'Metadata-Version: 2.1\nName: answer\nVersion: 1\n' > METADATA; printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\n' > WHEEL
        cd ..; /usr/bin/python3 -m zipfile -c answer-1-py3-none-any.whl answer.py *-info"#,
    );
    let wheels = hub.user_home.join("wheels");
    let index = Server::start("127.0.0.2", None, move |request, out| match request.path() {
        "/answer/" => http::respond(
            out,
            "200 OK",
            &["Content-Type: text/html"],
            b"<a href='/answer-1-py3-none-any.whl'>1</a>",
        ),
        path => http::send_file(out, &wheels, path),
    });
    repo.ok(&["repo", "set", "--setup-allow", &index.host]);
    let test = "import answer, subprocess\nassert subprocess.check_output('psql -h db -U app -Atc \"SELECT 6 * 7\" postgres', shell=True, text=True).strip() == answer.VALUE";
    let file = format!(
        r#"setup = ["/usr/bin/python3 -m venv build/venv", "build/venv/bin/pip install -r requirements.txt"]
        checks = ["build/venv/bin/python test.py"]
        caches = ["build"]
        env = {{ PIP_INDEX_URL = "http://{}", PIP_DISABLE_PIP_VERSION_CHECK = "1" }}
        [services.db]
        command = "{postgres}/initdb -N -U app /var/tmp/db && mkdir /run/postgresql && exec {postgres}/postgres -D /var/tmp/db"
        ready = "pg_isready -h localhost""#,
        index.host
    );
    commit_files(&repo, &[(".muster.toml", &file), ("requirements.txt", ""), ("test.py", test)]);

    let command = "echo answer >> requirements.txt && build/venv/bin/pip install answer && build/venv/bin/python test.py && echo it passes";
    let (job, output) = have_claude_run(&repo, command.to_owned());
    assert_has(&output, "it passes");
    assert_eq!(
        (repo.changes(&job), &job["checks"][0]["passed"]),
        (vec!["M requirements.txt".to_owned()], &json!(true))
    );
    repo.run(&[], "build/venv/bin/python -c 'import answer'").exits(1).says("No module named 'answer'");
    node.await_clean();
}

fn the_screenshot_of_a_browser_test_shows_in_the_console(kind: Kind) {
    let (browser, lab) = (need!(Chromium::start()), Lab::new());
    let (hub, _, repo) = lab.fleet(kind, &[]);
    let file = r#"artifacts = ["build/**"]
        checks = ["mkdir build; chromium --headless --no-sandbox --window-size=640,480 --screenshot=build/home.png http://localhost:8000; exit 1"]
        [services.site]
        command = "/usr/bin/python3 -m http.server"
        ready = "curl -sf localhost:8000""#;
    commit_files(&repo, &[(".muster.toml", file), ("index.html", "<body bgcolor=#00ff00>")]);
    let job = repo.ended(&repo.detach(&["--check", "true"], "true"), "failed");
    let link = hub.ok(&["console"]);
    browser.open(&link);
    browser.open(&format!(
        "http://{}/jobs/{}/artifacts",
        crate::lab::fetch::split(&link).0,
        text(&job["id"])
    ));
    let pixel = "const image = document.querySelector('.gallery img'), canvas = new OffscreenCanvas(9, 9).getContext('2d');
        canvas.drawImage(image, 0, 0); return image.naturalWidth ? [...canvas.getImageData(5, 5, 1, 1).data] : null";
    let colour = eventually("the image shows", || {
        browser.run(pixel, json!([])).ok().filter(|colour| !colour.is_null())
    });
    assert_eq!(colour, json!([0, 255, 0, 255]));
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_devcontainer_with_a_feature_and_a_database_goes_from_init_to_a_green_agent_job() {
    let (image, postgres) = (need!(components::debian_image()), need!(components::postgres_programs()));
    let (program, lab) = (need!(registry::program()), Lab::new());
    let (registry, hub) = (Registry::start(&lab, &program), lab.hub());
    let (node, repo) = (
        need!(node_with_claude(&lab, &hub, Kind::Docker(need!(components::image())))),
        Repo::new(&hub, "repo"),
    );
    registry.log_in(&node);

    // Like the makers' image, it starts as root, gives its folders to its own user, and becomes that user.
    let database = format!("{}/postgres:17", registry.address);
    let start = format!(
        "mkdir -p /data /run/postgresql; chown postgres /data /run/postgresql; chmod 700 /data; exec setpriv --reuid 999 --regid 999 --clear-groups \
        sh -c '{postgres}/initdb -N -U $POSTGRES_USER /data && exec {postgres}/postgres -D /data'"
    );
    std::fs::write(
        hub.user_home.join("Dockerfile"),
        format!("FROM {image}\nENTRYPOINT {}", json!(["sh", "-ec", start])),
    )
    .unwrap();
    hub.shell(&format!("DOCKER_BUILDKIT=0 docker build -q -t {database} - < Dockerfile"));
    let _remove = Untag(database.clone());

    let devcontainer = json!({
        "dockerComposeFile": "compose.yml", "service": "app", "features": {publish_feature(&hub, &registry): {}},
        "postCreateCommand": "psql -c 'CREATE TABLE words (word text)'",
    });
    let compose = format!(
        "services:\n  app:\n    image: {image}\n    command: sleep infinity\n    volumes: ['..:/workspaces/app']\n    \
        environment: {{PGHOST: db, PGUSER: app, PGDATABASE: postgres}}\n  db:\n    image: {database}\n    environment: {{POSTGRES_USER: app}}\n"
    );
    let test = "import subprocess\nsubprocess.check_call('greet && psql -c \"TABLE words\"', shell=True)";
    commit_files(
        &repo,
        &[
            (".devcontainer/devcontainer.json", &devcontainer.to_string()),
            (".devcontainer/compose.yml", &compose),
            ("test.py", test),
            ("package.json", r#"{"scripts": {"test": "python3 test.py"}}"#),
        ],
    );
    repo.muster(&["init", "--yes"]).exits(0).says("1 of 1 passed");
    repo.commit("true");
    let (job, output) = have_claude_run(&repo, "greet > new; psql -c 'TABLE words'".to_owned());
    assert_has(&output, "(0 rows)");
    assert_eq!(
        (repo.file(&job, "new").as_str(), &job["checks"][0]["passed"], warnings(&job)),
        ("hello", &json!(true), vec![])
    );
}

struct Untag(String);

impl Drop for Untag {
    fn drop(&mut self) {
        let _ = output_of("docker", &["image", "rm", &self.0]);
    }
}
