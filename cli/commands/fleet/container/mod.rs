//! `muster container`

mod engine;
mod preflight;
mod state;
mod up;
mod variables;
mod workbench;

use crate::Context;
use crate::ui::{browser, output};
use anyhow::{Context as _, Result, ensure};
use engine::Engine;
use muster_common::base::ids::Name;
use state::State;
use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use workbench::{SERVICE, Workbench};

/// Run a workbench: a container with coding agents and a web UI, for you to work in. It needs no hub
///
/// A workbench is not a job sandbox. It has the whole network, and privileges that jobs never get.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster container up
  muster container exec -- git clone https://example.com/team/app.git
  muster container up --name client   A separate one, with separate logins")]
pub(crate) struct Args {
    /// Which workbench. Each has its own logins and workspace
    #[arg(long, global = true, default_value = workbench::DEFAULT_NAME)]
    name: Name,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Up(up::Args),
    /// Stop and remove the container. Its logins and workspace stay
    #[command(after_help = "Examples:
  muster container down")]
    Down,
    /// Show whether it runs, and where its files are
    #[command(after_help = "Examples:
  muster container status --json | jq -r .url")]
    Status,
    /// Print the container's log
    #[command(after_help = "Examples:
  muster container logs --follow --tail 20")]
    Logs {
        /// Keep printing as it grows
        #[arg(long, short)]
        follow: bool,
        /// Only the last lines
        #[arg(long, value_name = "N")]
        tail: Option<u32>,
    },
    /// Run a command in /workspace, as the workbench's user, and exit with its code
    #[command(after_help = "Examples:
  muster container exec
  muster container exec -- claude")]
    Exec {
        #[arg(trailing_var_arg = true, default_value = "bash")]
        command: Vec<String>,
    },
    /// Print the web UI's address, and open it on a desktop
    #[command(after_help = "Examples:
  muster container open")]
    Open,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let workbench = Workbench::at(&context.home, self.name);
        let engine = Engine::find(&context.settings).await?;
        match self.command {
            Command::Up(args) => args.run(&context, &engine, &workbench).await,
            Command::Down => down(&context, &engine, &workbench).await,
            Command::Status => {
                let state = State::of(&engine, &workbench).await?;
                state.show(&context, &workbench)?;
                state.publish(&context.home).await;
                Ok(0)
            }
            Command::Logs { follow, tail } => {
                let state = State::of(&engine, &workbench).await?;
                ensure!(
                    state.exists(),
                    "workbench {} is down, so it has no log; {}",
                    workbench.name,
                    workbench.how_to_start()
                );
                let mut words = vec!["logs".to_owned(), "--no-color".into(), "--no-log-prefix".into()];
                words.extend(follow.then(|| "--follow".to_owned()));
                words.extend(tail.map(|lines| format!("--tail={lines}")));
                become_compose(&engine, &workbench, &words).await
            }
            Command::Exec { command } => {
                running(&engine, &workbench).await?;
                let has_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
                let options = ["exec", "--user=claude", "--workdir=/workspace"].into_iter();
                let options = options.chain((!has_terminal).then_some("-T")).chain([SERVICE]);
                let words: Vec<_> = options.map(str::to_owned).chain(command).collect();
                become_compose(&engine, &workbench, &words).await
            }
            Command::Open => {
                let url = running(&engine, &workbench).await?.url().context("it publishes no web UI")?;
                open(&context, &url);
                output::either(context.json, &serde_json::json!({"url": url}), &url)
            }
        }
    }
}

async fn down(context: &Context, engine: &Engine, workbench: &Workbench) -> Result<u8> {
    let name = &workbench.name;
    let mut said = format!("there is no workbench {name}");
    if workbench.is_set_up() {
        let _turn = workbench.take_turn()?;
        let mut command = engine.compose().await?.command(workbench);
        let _spinner = output::Spinner::new("stopping the workbench");
        engine::run(command.arg("down")).await.context("Compose cannot stop the workbench")?;
        said = format!(
            "workbench {name} is down; its logins and workspace stay in {}",
            workbench.folder.display()
        );
    }
    let state = State::of(engine, workbench).await?;
    ensure!(
        !state.exists(),
        "the files of workbench {name} are gone; remove it with `docker rm --force {}`",
        workbench.project
    );
    state.publish(&context.home).await;
    output::either(context.json, &state.to_json(workbench), &said)
}

async fn running(engine: &Engine, workbench: &Workbench) -> Result<State> {
    let state = State::of(engine, workbench).await?;
    ensure!(state.is_running(), "workbench {} is not running; {}", workbench.name, workbench.how_to_start());
    Ok(state)
}

/// Compose takes this process's place, and so its terminal, its signals and its exit code.
async fn become_compose(engine: &Engine, workbench: &Workbench, words: &[String]) -> Result<u8> {
    let error = engine.compose().await?.command(workbench).args(words).as_std_mut().exec();
    Err(error).context("cannot start Compose")
}

fn open(context: &Context, url: &str) {
    if !context.json {
        browser::open(url);
    }
}
