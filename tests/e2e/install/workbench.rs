//! `muster container`, with both kinds of Compose, on a stand-in for the real image.

use crate::fakes::engine;
use crate::fakes::registry::{self, Registry};
use crate::lab::components::{self, ordinary_user, output_of};
use crate::lab::{Lab, Machine, assert_has, files_containing, text, until};
use muster_common::base::home::Daemon;
use serde_json::{Value, json};
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

const KEY: &str = "sk-$HOME \"${odd}\" #'key'";

/// Like the real one, it gives its user the ids that it is told, and takes a while before it listens.
const START: &str = r#"[ -z "$CRASH" ] || { echo "crashed on purpose"; exit 3; }
echo "claude:x:$PUID:$PGID::/home/claude:/bin/sh" > /etc/passwd
chown "$PUID:$PGID" /home/claude/.cloudcli
trap exit TERM; echo "stand-in starts"; sleep 1
httpd -f -p 3001 -h /www & wait"#;

#[derive(Clone, Copy)]
enum Compose {
    Plugin,
    Standalone,
}

/// A user with Compose and a stand-in image. Dropping it removes the image, and what Compose made for that user.
struct Bench {
    user: Machine,
    image: String,
    lab: Lab,
}

impl Bench {
    fn new(compose: Compose) -> Result<Self, String> {
        components::image()?;
        let lab = Lab::new();
        let (user, maker) = (lab.machine_of("user", ordinary_user()), lab.machine("maker"));
        match compose {
            Compose::Plugin => {
                let program = concat!(env!("CARGO_MANIFEST_DIR"), "/target/compose/bin/docker-compose");
                let plugins = user.shell("mkdir -p .docker/cli-plugins; echo $PWD/.docker/cli-plugins");
                // A copy, since the build folder may be closed to that user.
                output_of("install", &[program, &format!("{plugins}/docker-compose")])
                    .map_err(|why| format!("no Compose plugin; tests/run installs it: {why}"))?;
                user.shell("docker compose version");
            }
            Compose::Standalone => drop(components::system_program("docker-compose")?),
        }
        let image = format!("muster-test-workbench:{}", crate::lab::unique_sleep());
        maker.with_env("START", START).shell(&format!(
            r#"umask 022; mkdir -p root/bin root/etc root/www; cd root; cp "$(command -v busybox)" bin
            for tool in sh cat chown httpd id sleep; do ln -s busybox bin/$tool; done
            echo "the web UI" > www/index.html; printf %s "$START" > start; echo root:x:0:0::/:/bin/sh > etc/passwd
            tar --owner=0 --group=0 -c . | docker import --change 'CMD ["/bin/sh", "/start"]' - {image}"#
        ));
        let user = match compose {
            Compose::Plugin => user,
            Compose::Standalone => with_docker(&user, r#"[ "$1" != compose ] || exit 1"#),
        };
        Ok(Self { user, image, lab })
    }

    fn up(&self, flags: &[&str]) -> Value {
        self.user.json(&[&["container", "up", "--image", &self.image], flags].concat())
    }

    fn exec(&self, name: &str, script: &str) -> String {
        self.user.ok(&["container", "exec", "--name", name, "--", "sh", "-ec", script])
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        for name in ["default", "other"] {
            let down = self.user.muster(&["container", "down", "--json", "--name", name]);
            if let Ok(down) = serde_json::from_str::<Value>(&down.stdout) {
                let _ = output_of("docker", &["volume", "rm", text(&down["volume"])]);
            }
        }
        let _ = output_of("docker", &["image", "rm", &self.image]);
    }
}

/// With a `docker` that runs these lines first.
fn with_docker(user: &Machine, lines: &str) -> Machine {
    let real = user.shell("command -v docker");
    user.with_program("docker", &format!("{lines}\nexec {real} \"$@\""))
}

fn inspect(workbench: &Value) -> Value {
    let found = output_of("docker", &["inspect", text(&workbench["id"])]).unwrap();
    serde_json::from_str::<Value>(&found).unwrap()[0].take()
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn the_whole_cycle_with_the_compose_plugin() {
    the_whole_cycle(&need!(Bench::new(Compose::Plugin)));
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn the_whole_cycle_with_standalone_compose() {
    the_whole_cycle(&need!(Bench::new(Compose::Standalone)));
}

fn the_whole_cycle(bench: &Bench) {
    let user =
        bench.user.with_program("xdg-open", r#"echo "$1" >> "$HOME/opened""#).with_env("DISPLAY", ":9");
    user.muster(&["container", "exec", "true"]).exits(125).says("`muster container up` starts it");
    user.shell(
        "mkdir .claude; echo own > .claude/login; echo ANTHROPIC_BASE_URL=http://localhost:11434 > env",
    );
    let up = ["container", "up", "--image", &bench.image, "--port", "0", "--env-file", "env", "--api-key"];
    let up = user.with_env("TZ", "Asia/Tokyo").muster_with_input(&up, &format!("{KEY}\n")).exits(0);
    up.says("not a job sandbox").says("this machine is host.docker.internal");

    let first = user.json(&["container", "status"]);
    let url = text(&first["url"]);
    assert_eq!(user.shell(&format!("curl --silent {url}")), "the web UI");
    assert_eq!(user.ok(&["container", "open"]), url);
    let opened = || fs::read_to_string(user.user_home.join("opened")).unwrap_or_default();
    until("the browser has been opened twice", || opened() == format!("{url}\n{url}\n"));
    assert_has(&user.ok(&["container", "logs", "--tail", "5"]), "stand-in starts");

    let (container, folder) = (inspect(&first), user.state.join("workbenches/default"));
    let host = &container["HostConfig"];
    assert_eq!(
        (&host["ShmSize"], &host["SecurityOpt"]),
        (&json!(2u64 << 30), &json!(["seccomp=unconfined"]))
    );
    ["SYS_ADMIN", "SYS_PTRACE"].iter().for_each(|name| assert_has(&host["CapAdd"].to_string(), name));
    assert_eq!(
        (first["ports"].as_array().unwrap().len(), text(&first["ports"][0]["host_ip"])),
        (1, "127.0.0.1")
    );
    assert_eq!(container["Mounts"].as_array().unwrap().len(), 3);
    let holders = files_containing(&user.state, b"{odd}");
    assert_eq!(holders, [folder.join("variables.yaml")]);
    assert_eq!(holders[0].metadata().unwrap().mode() & 0o777, 0o600);

    let seen = r#"echo "$ANTHROPIC_API_KEY|$ANTHROPIC_BASE_URL|$TZ|$PWD|$(id -u)"; test ! -e ~/.claude/login
        echo a > ~/.claude/login; echo b > ~/.cloudcli/account; echo c > work"#;
    let uid = user.shell("id -u");
    assert_eq!(
        bench.exec("default", seen),
        format!("{KEY}|http://localhost:11434|Asia/Tokyo|/workspace|{uid}")
    );
    assert_eq!(folder.join("workspace/work").metadata().unwrap().uid().to_string(), uid);
    let piped = user.muster_with_input(&["container", "exec", "sh", "-c", "cat; exit 7"], "piped\n").exits(7);
    assert_eq!(piped.stdout, "piped\n");

    let elsewhere = user.in_folder(&bench.lab.path("")).with_env("TZ", "Asia/Tokyo");
    assert_eq!(elsewhere.json(&["container", "up", "--image", &bench.image])["id"], first["id"]);
    assert_eq!(user.json(&["container", "down"])["state"], "removed");
    let second = bench.up(&[]);
    assert_eq!((&second["url"], second["id"] != first["id"]), (&first["url"], true));
    let kept = r#"cat ~/.claude/login ~/.cloudcli/account work; echo "$ANTHROPIC_API_KEY""#;
    assert_eq!(bench.exec("default", kept), format!("a\nb\nc\n{KEY}"));
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_named_workbench_is_separate_and_the_hub_hears_of_it_when_it_can() {
    let mut bench = need!(Bench::new(Compose::Plugin));
    let odd = bench.user.user_home.join("a $b: c");
    bench.user.shell("mkdir state");
    symlink("state", &odd).unwrap();
    bench.user.state = odd;
    let (hub, user) = (bench.lab.hub(), &bench.user);
    user.ok(&["login", &hub.token(&["--role", "submitter", "--name", "tester"])]);
    let usual = bench.up(&["--port", "0", "--api-key", "sk-usual"]);
    bench.exec("default", "echo a > ~/.claude/login; echo b > ~/.cloudcli/account");
    let other = bench.up(&["--name", "other", "--codex-login"]);
    assert_eq!(
        other["ports"][0],
        json!({"host_ip": "127.0.0.1", "host_port": 1455, "container_port": 1455, "protocol": "tcp"})
    );
    assert_eq!(
        bench.exec("other", r#"cat ~/.claude/* ~/.cloudcli/* || echo "none$ANTHROPIC_API_KEY""#),
        "none"
    );

    let await_event = |name: &str, id: &Value, state: &str| {
        until(&format!("the hub knows that {name} is {state}"), || {
            let events = hub.json(&["events", "--topic", "containers.status"]);
            let mut all = events.as_array().unwrap().iter().map(|event| &event["data"]);
            let Some(told) = all.find(|data| data["id"] == *id && data["state"] == state) else {
                // A report is dropped if the hub is slow, and the next command sends it again.
                user.ok(&["container", "status", "--name", name]);
                return false;
            };
            assert_eq!((text(&told["image"]), text(&told["person"])), (bench.image.as_str(), "tester"));
            told["started_at"].is_string() && told["ports"][0]["host_ip"] == "127.0.0.1"
        });
    };
    await_event("default", &usual["id"], "running");
    await_event("other", &other["id"], "running");
    hub.kill(Daemon::Hub);
    user.ok(&["container", "down", "--name", "other"]);
    assert_eq!(user.json(&["container", "status"])["state"], "running");
    hub.start_hub();
    await_event("other", &other["id"], "removed");
}

#[test]
#[ignore = "slow; tests/run --full runs it"]
fn a_failed_preflight_names_its_step_and_comes_before_the_pull() {
    let (bench, program) = (need!(Bench::new(Compose::Plugin)), need!(registry::program()));
    let (user, registry) = (&bench.user, Registry::start(&bench.lab, &program));
    registry.log_in(user);
    user.shell(&format!(
        "docker tag {0} {1}; docker push {1}; docker image rm {1}",
        bench.image, registry.image
    ));
    let up = |user: &Machine, flags: &[&str]| {
        user.muster(&[&["container", "up", "--name", "other", "--image", &registry.image], flags].concat())
    };
    let fails =
        |user: &Machine, flags: &[&str], expected: &str| drop(up(user, flags).exits(125).says(expected));

    let socket = bench.lab.path("engine");
    let at_socket =
        bench.lab.machine("stranger").with_env("DOCKER_HOST", &format!("unix://{}", socket.display()));
    fails(&at_socket, &[], "engine: no Docker Engine answers");
    engine::look_alike(&socket, json!({"Components": [{"Name": "Podman Engine"}]}), json!({}));
    fails(&at_socket, &[], "is Podman, which Muster does not support");
    fails(&user.with_env("DOCKER_HOST", "tcp://127.0.0.1:1"), &[], "not a local unix socket");
    let without_compose = with_docker(user, r#"[ "$1" != compose ] || exit 1"#);
    fails(&without_compose.with_program("docker-compose", "exit 1"), &[], "Compose: neither");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    fails(user, &["--port", &taken.local_addr().unwrap().port().to_string()], "give another with --port");
    fails(&user.with_env("MUSTER_MIN_FREE_DISK", "1000PB"), &[], "disk: ");
    let refusing =
        with_docker(user, r#"[ "$1" != create ] || { shift; set -- create --cap-add=NO_SUCH "$@"; }"#);
    fails(&refusing, &[], "privileges: the engine does not start");
    up(user, &["--env-file", "absent"]).exits(2).says("--env-file absent");
    assert!(output_of("docker", &["image", "inspect", &registry.image]).is_err());

    user.shell("echo CRASH=yes > env");
    up(user, &["--env-file", "env"]).exits(125).says("pulling").says("ended before its web UI answered");
    assert_has(&user.ok(&["container", "logs", "--name", "other"]), "crashed on purpose");
    up(user, &["--env-file", "/dev/null"]).exits(0);

    let running = user.json(&["container", "status", "--name", "other"]);
    let absent = format!("{}/team/absent:1", registry.address);
    user.muster(&["container", "up", "--name", "other", "--image", &absent]).exits(125).says("cannot pull");
    assert_eq!(user.json(&["container", "status", "--name", "other"]), running);
    user.ok(&["container", "down", "--name", "other"]);
}
