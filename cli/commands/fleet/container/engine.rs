//! The `docker` program and Compose, both pointed at one engine.

use super::workbench::Workbench;
use anyhow::{Context, Result, anyhow, bail, ensure};
use muster_common::base::text::shorten;
use muster_common::config::settings::Settings;
use serde_json::Value;
use std::io::ErrorKind;
use std::process::Stdio;
use std::time::Duration;
use tokio::process::Command;

const DEADLINE: Duration = Duration::from_secs(180);
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(20);
/// The first with `logs --no-log-prefix`. It also reads a file that has no `version`.
const OLDEST_COMPOSE: (u32, u32) = (1, 28);

pub(super) struct Engine {
    /// Given to every program, since the older Compose does not follow Docker's context.
    host: String,
}

pub(super) struct Compose<'a> {
    engine: &'a Engine,
    words: &'static [&'static str],
}

/// The standard output of a program that must succeed. The error is its last words.
pub(super) async fn run(command: &mut Command) -> Result<String> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = match tokio::time::timeout(DEADLINE, output).await {
        Err(_) => bail!("`{program}` did not end within {}", humantime::format_duration(DEADLINE)),
        Ok(Err(error)) if error.kind() == ErrorKind::NotFound => bail!("`{program}` is not on PATH"),
        Ok(output) => output.with_context(|| format!("cannot start `{program}`"))?,
    };
    ensure!(output.status.success(), "{}", last_words(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

pub(super) fn last_words(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    let lines = || text.lines().map(str::trim).filter(|line| !line.is_empty());
    // The cause comes after lines of progress, and before advice on usage.
    let is_cause = |line: &&str| line.to_lowercase().starts_with("error") && line.contains(": ");
    shorten(lines().find(is_cause).or(lines().next_back()).unwrap_or("it failed without a word"), 600)
}

impl Engine {
    /// Fails unless a Docker Engine on this machine answers.
    pub(super) async fn find(settings: &Settings) -> Result<Self> {
        let version = run(Command::new("docker").arg("--version")).await;
        let version =
            version.map_err(|why| anyhow!("engine: {why}; install Docker Engine with its command line"))?;
        ensure!(
            !version.to_lowercase().contains("podman"),
            "engine: `docker` is Podman, which Muster does not support; install Docker Engine"
        );
        let from_environment = std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        let host = match settings.docker_host.clone().or(from_environment) {
            Some(path) if path.starts_with('/') => format!("unix://{path}"),
            Some(host) => host,
            None => {
                let arguments = ["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"];
                run(Command::new("docker").args(arguments))
                    .await
                    .context("engine: Docker's context is unusable")?
            }
        };
        ensure!(
            host.starts_with("unix://"),
            "engine: {host} is not a local unix socket, so it cannot mount this machine's folders; choose another \
             with DOCKER_HOST or `docker context use`"
        );
        let engine = Self { host };
        let server = engine.json(&["version", "--format", "{{json .Server}}"]);
        let server = tokio::time::timeout(HANDSHAKE_DEADLINE, server).await.context("it is silent").flatten();
        let server = server.map_err(|why| {
            anyhow!(
                "engine: no Docker Engine answers at {} ({why}); start it, and let this user use that socket",
                engine.host
            )
        })?;
        let names = format!("{} {}", server["Platform"]["Name"], server["Components"]);
        // A Mac has no other kind of engine than one in a virtual machine.
        let is_refused =
            |product: &&str| names.contains(product) && (*product == "Podman" || cfg!(target_os = "linux"));
        if let Some(product) = ["Podman", "Docker Desktop"].into_iter().find(is_refused) {
            bail!(
                "engine: {} is {product}, which Muster does not support; install Docker Engine",
                engine.host
            );
        }
        Ok(engine)
    }

    fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command.env("DOCKER_HOST", &self.host).env_remove("DOCKER_CONTEXT");
        command
    }

    pub(super) fn docker(&self, arguments: &[&str]) -> Command {
        let mut command = self.program("docker");
        command.args(arguments);
        command
    }

    pub(super) async fn ask(&self, arguments: &[&str]) -> Result<String> {
        run(&mut self.docker(arguments)).await
    }

    pub(super) async fn json(&self, arguments: &[&str]) -> Result<Value> {
        serde_json::from_str(&self.ask(arguments).await?).context("Docker's answer is not JSON")
    }

    pub(super) async fn compose(&self) -> Result<Compose<'_>> {
        for words in [&["docker", "compose"][..], &["docker-compose"]] {
            let compose = Compose { engine: self, words };
            if let Ok(version) = run(compose.bare().args(["version", "--short"])).await {
                let mut numbers =
                    version.trim_start_matches('v').split('.').map(|part| part.parse::<u32>().ok());
                // A build from source may have no number.
                let known = numbers.next().flatten().zip(numbers.next().flatten());
                ensure!(
                    known.is_none_or(|known| known >= OLDEST_COMPOSE),
                    "Compose: version {version} is too old; install Docker's Compose plugin"
                );
                return Ok(compose);
            }
        }
        bail!("Compose: neither `docker compose` nor `docker-compose` works; install Docker's Compose plugin")
    }
}

impl Compose<'_> {
    fn bare(&self) -> Command {
        let mut command = self.engine.program(self.words[0]);
        command.args(&self.words[1..]);
        command
    }

    pub(super) fn command(&self, workbench: &Workbench) -> Command {
        let mut command = self.bare();
        command.current_dir(&workbench.folder).args(["--project-name", &workbench.project]);
        for file in [workbench.compose_file(), workbench.variables_file()] {
            command.arg("--file").arg(file);
        }
        command
    }
}
