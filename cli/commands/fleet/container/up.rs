//! `muster container up`

use super::engine::{self, Engine};
use super::preflight;
use super::state::State;
use super::variables::{self, Variables};
use super::workbench::{CODEX_PORT, Choices, DEFAULT_NAME, IMAGE, Plan, UI_PORT, Workbench};
use crate::Context;
use crate::ui::output;
use crate::ui::output::Spinner;
use crate::ui::terminal::read_hidden;
use anyhow::{Context as _, Result, bail, ensure};
use muster_common::config::settings::values;
use muster_common::require;
use std::io::IsTerminal;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const KEY_VARIABLE: &str = "ANTHROPIC_API_KEY";
const UI_TIMEOUT: Duration = Duration::from_secs(300);
const UI_POLL: Duration = Duration::from_millis(250);

/// Start the workbench, wait for its web UI, and open that on a desktop
///
/// You log in to the agents there. The image, the port and the variables hold until they are given again, and a
/// change to them restarts the container.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster container up
  muster container up --api-key < key.txt
  muster container up --name local --env-file ollama.env")]
pub(super) struct Args {
    /// [default: coderluii/holyclaude:1.2.2]
    #[arg(long, value_name = "REF", value_parser = values::image)]
    image: Option<String>,
    /// The web UI's port on 127.0.0.1. 0 takes a free one [default: 3001, or a free one with --name]
    #[arg(long)]
    port: Option<u16>,
    /// Publish port 1455 too, for Codex's login, until `down`
    #[arg(long)]
    codex_login: bool,
    /// Set ANTHROPIC_API_KEY. Leave KEY out to give it on standard input, where other users cannot see it
    #[arg(long, value_name = "KEY", num_args = 0..=1, default_missing_value = "-")]
    api_key: Option<String>,
    /// Replace all its variables, a key too, with this file's NAME=VALUE lines
    #[arg(long, value_name = "FILE")]
    env_file: Option<PathBuf>,
}

impl Args {
    pub(super) async fn run(self, context: &Context, engine: &Engine, workbench: &Workbench) -> Result<u8> {
        let compose = engine.compose().await?;
        let _turn = workbench.take_turn()?;
        let variables = self.variables(workbench)?;
        let (earlier, state) = (workbench.choices()?, State::of(engine, workbench).await?);
        let usual_port = if workbench.name.as_str() == DEFAULT_NAME { UI_PORT } else { 0 };
        let port = match self.port.or(earlier.port).unwrap_or(usual_port) {
            0 => free_port()?,
            port => port,
        };
        require!(port != CODEX_PORT, "port {CODEX_PORT} is for Codex's login; give --port another");
        let choices = Choices { image: self.image.or(earlier.image), port: Some(port) };
        let codex = (self.codex_login || state.publishes(CODEX_PORT)).then_some((CODEX_PORT, CODEX_PORT));
        let plan = Plan {
            image: choices.image.as_deref().unwrap_or(IMAGE).to_owned(),
            ports: [(port, UI_PORT)].into_iter().chain(codex).collect(),
        };

        let spinner = Spinner::new("checking this machine");
        let findings = preflight::check(engine, &context.settings, workbench, &plan, &state).await?;
        drop(spinner);
        if !findings.has_image {
            pull(engine, &plan.image).await?;
        }
        workbench.write(&choices, &plan, findings.user, &variables)?;

        let spinner = Spinner::new("starting the workbench");
        let started = async {
            let mut up = compose.command(workbench);
            engine::run(up.args(["up", "--detach"])).await.context("Compose cannot start the workbench")?;
            spinner.set("waiting for the web UI");
            await_ui(engine, workbench, port).await
        };
        let started = started.await;
        if started.is_err() && !State::of(engine, workbench).await?.is_running() {
            // The engine would start it again for ever.
            let _ = engine::run(compose.command(workbench).arg("stop")).await;
        }
        drop(spinner);
        let state = State::of(engine, workbench).await?;
        state.publish(&context.home).await;
        started?;

        output::say(
            "a workbench is not a job sandbox: it has SYS_ADMIN, no seccomp filter and the whole network, so run \
             only what you trust there",
        );
        if !variables.is_empty() {
            output::say(&format!("it has {}", variables.into_keys().collect::<Vec<_>>().join(", ")));
        }
        state.show(context, workbench)?;
        state.url().iter().for_each(|url| super::open(context, url));
        Ok(0)
    }

    fn variables(&self, workbench: &Workbench) -> Result<Variables> {
        let mut variables = match &self.env_file {
            Some(file) => variables::read_env_file(file)?,
            None => variables::load(&workbench.variables_file())?,
        };
        let is_local =
            |value: &String| ["://localhost", "://127.0.0.1"].iter().any(|host| value.contains(host));
        for (name, _) in variables.iter().filter(|(_, value)| self.env_file.is_some() && is_local(value)) {
            output::say(&format!(
                "warning: {name} points at the container itself; this machine is host.docker.internal"
            ));
        }
        if let Some(given) = &self.api_key {
            let key = if given == "-" { read_hidden("API key: ")? } else { given.clone() };
            let key = key.trim();
            require!(
                !key.is_empty() && variables::is_plain(key),
                "--api-key: give a key of one line, as in --api-key < key.txt"
            );
            variables.insert(KEY_VARIABLE.to_owned(), key.to_owned());
        }
        Ok(variables)
    }
}

/// It is kept, so it comes from below the ports that systems hand out to whoever asks.
fn free_port() -> Result<u16> {
    let start = u16::from_be_bytes(muster_common::base::keys::random_secret()?) % 10_000;
    let mut ports =
        (20_000 + start..32_768).filter(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok());
    ports.next().context("port: none is free on 127.0.0.1")
}

/// With no deadline: it is long, and shows its progress.
async fn pull(engine: &Engine, image: &str) -> Result<()> {
    output::say(&format!("pulling {image}"));
    let progress = if std::io::stderr().is_terminal() { std::io::stderr().into() } else { Stdio::null() };
    let mut command = engine.docker(&["pull", image]);
    let pulled = command
        .stdin(Stdio::null())
        .stdout(progress)
        .stderr(Stdio::piped())
        .spawn()?
        .wait_with_output()
        .await?;
    ensure!(
        pulled.status.success(),
        "cannot pull {image} ({}); check its name, the network and `docker login`",
        engine::last_words(&pulled.stderr)
    );
    Ok(())
}

async fn await_ui(engine: &Engine, workbench: &Workbench, port: u16) -> Result<()> {
    let began = Instant::now();
    while !matches!(tokio::time::timeout(UI_POLL * 20, answers(port)).await, Ok(Ok(true))) {
        let logs = workbench.command("logs");
        if !State::of(engine, workbench).await?.is_running() {
            bail!("the workbench ended before its web UI answered; {logs} may say why");
        } else if began.elapsed() > UI_TIMEOUT {
            bail!("the workbench runs, but nothing answers on its port {UI_PORT}; {logs} may say why");
        }
        tokio::time::sleep(UI_POLL).await;
    }
    Ok(())
}

/// The engine accepts connections before anything listens inside, so it takes an answer to tell.
async fn answers(port: u16) -> std::io::Result<bool> {
    let mut ui = tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    ui.write_all(format!("GET / HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n\r\n").as_bytes())
        .await?;
    let mut start = [0; b"HTTP/1.1 2".len()];
    ui.read_exact(&mut start).await?;
    Ok(start.starts_with(b"HTTP/") && !start.ends_with(b"5"))
}
