//! The commands, one module each. Every `run` returns the exit code.

mod api_token;
mod approve;
mod audit;
mod backup;
mod cancel;
mod compare;
mod completions;
mod console;
mod container;
mod continue_job;
mod diff;
mod doctor;
mod down;
mod egress;
mod events;
mod forge;
mod gc;
mod hub;
mod init;
mod jobs;
mod login;
mod logout;
mod logs;
mod manual;
mod node;
mod node_check;
mod node_leave;
mod nodes;
mod policy;
mod publish;
mod pull;
mod receipt;
mod repo;
mod retry;
mod rm;
mod run;
mod schedule;
mod secret;
mod shell;
mod show;
mod status;
mod token;
mod up;
mod usage;
mod user;
mod verify;
mod wait;
mod webhook;
mod why;

use crate::Context;
use anyhow::Result;

const EXAMPLES: &str = "\
Examples:
  muster init                                  Set this repository up for its jobs
  muster run -- sh -c 'echo hello > NOTE.md'   Run a command on this checkout's commit, confined
  muster diff 7f3k                             See what it changed; the start of an id will do
  muster pull 7f3k                             Get the change as a branch

State lives in MUSTER_HOME, and settings in muster.toml there.";

/// Run commands and coding agents, confined, on machines that you own
#[derive(clap::Parser)]
#[command(name = "muster", version, after_help = EXAMPLES, max_term_width = 110)]
pub(crate) struct Cli {
    /// Print JSON
    #[arg(long, global = true, help_heading = "Output")]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(clap::Args)]
struct JobArg {
    /// The job's id, or any unique start of it
    id: String,
}

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    Init(init::Args),
    Run(Box<run::Args>),
    Jobs(jobs::Args),
    Show(show::Args),
    Logs(logs::Args),
    Diff(diff::Args),
    Pull(pull::Args),
    Shell(shell::Args),
    Compare(compare::Args),
    Wait(wait::Args),
    Cancel(cancel::Args),
    Rm(rm::Args),
    Retry(retry::Args),
    Continue(continue_job::Args),
    #[command(subcommand)]
    Schedule(schedule::Command),
    Publish(publish::Args),
    Approve(approve::Args),
    Why(why::Args),
    Usage(usage::Args),
    #[command(subcommand)]
    Egress(egress::Command),
    Receipt(receipt::Args),
    Verify(verify::Args),
    #[command(subcommand)]
    Secret(secret::Command),
    #[command(subcommand)]
    Policy(policy::Command),
    #[command(subcommand)]
    Repo(repo::Command),
    #[command(subcommand)]
    Forge(forge::Command),
    Up(up::Args),
    Down(down::Args),
    Status(status::Args),
    Console(console::Args),
    Doctor(doctor::Args),
    Nodes(nodes::Args),
    Events(events::Args),
    Audit(audit::Args),
    Gc(gc::Args),
    Container(container::Args),
    #[command(subcommand)]
    Node(node::Command),
    #[command(subcommand)]
    Hub(hub::Command),
    #[command(subcommand)]
    Token(token::Command),
    Login(login::Args),
    Logout(logout::Args),
    #[command(subcommand)]
    User(user::Command),
    #[command(subcommand)]
    ApiToken(api_token::Command),
    #[command(subcommand)]
    Webhook(webhook::Command),
    Completions(completions::Args),
    #[command(hide = true)]
    Manual(manual::Args),
}

impl Command {
    /// A mistake in the settings must not keep anybody from seeing or stopping what runs.
    pub(crate) fn needs_settings(&self) -> bool {
        !matches!(
            self,
            Self::Down(_)
                | Self::Cancel(_)
                | Self::Rm(_)
                | Self::Jobs(_)
                | Self::Show(_)
                | Self::Logs(_)
                | Self::Wait(_)
                | Self::Why(_)
                | Self::Diff(_)
                | Self::Pull(_)
                | Self::Logout(_)
                | Self::User(_)
                | Self::Token(_)
                | Self::ApiToken(_)
        )
    }

    pub(crate) fn is_daemon(&self) -> bool {
        matches!(self, Self::Hub(hub::Command::Serve(_)) | Self::Node(node::Command::Serve(_)))
    }

    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        match self {
            Self::Init(args) => args.run(context).await,
            Self::Run(args) => args.run(context).await,
            Self::Jobs(args) => args.run(context).await,
            Self::Show(args) => args.run(context).await,
            Self::Logs(args) => args.run(context).await,
            Self::Diff(args) => args.run(context).await,
            Self::Pull(args) => args.run(context).await,
            Self::Shell(args) => args.run(context).await,
            Self::Compare(args) => args.run(context).await,
            Self::Wait(args) => args.run(context).await,
            Self::Cancel(args) => args.run(context).await,
            Self::Retry(args) => args.run(context).await,
            Self::Continue(args) => args.run(context).await,
            Self::Schedule(command) => command.run(context).await,
            Self::Publish(args) => args.run(context).await,
            Self::Approve(args) => args.run(context).await,
            Self::Why(args) => args.run(context).await,
            Self::Usage(args) => args.run(context).await,
            Self::Egress(command) => command.run(context).await,
            Self::Receipt(args) => args.run(context).await,
            Self::Verify(args) => args.run(context).await,
            Self::Secret(command) => command.run(context).await,
            Self::Policy(command) => command.run(context).await,
            Self::Repo(command) => command.run(context).await,
            Self::Forge(command) => command.run(context).await,
            Self::Up(args) => args.run(context).await,
            Self::Down(args) => args.run(context).await,
            Self::Status(args) => args.run(context).await,
            Self::Console(args) => args.run(context).await,
            Self::Doctor(args) => args.run(context).await,
            Self::Nodes(args) => args.run(context).await,
            Self::Events(args) => args.run(context).await,
            Self::Audit(args) => args.run(context).await,
            Self::ApiToken(command) => command.run(context).await,
            Self::Webhook(command) => command.run(context).await,
            Self::Gc(args) => args.run(context).await,
            Self::Container(args) => args.run(context).await,
            Self::Node(command) => command.run(context).await,
            Self::Hub(command) => command.run(context).await,
            Self::Token(command) => command.run(context).await,
            Self::Login(args) => args.run(context).await,
            Self::Logout(args) => args.run(context).await,
            Self::Rm(args) => args.run(context).await,
            Self::User(command) => command.run(context).await,
            Self::Completions(args) => args.run(),
            Self::Manual(args) => args.run(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Cli;
    use clap::{CommandFactory, Parser};

    fn check_examples(command: &clap::Command) {
        let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
        let examples: Vec<_> = help
            .lines()
            .filter_map(|line| line.trim().split("   ").next())
            .filter(|line| line.starts_with("muster "))
            .collect();
        assert!(command.has_subcommands() || !examples.is_empty(), "`{}` has no example", command.get_name());
        for example in examples {
            let words = shlex::split(example)
                .unwrap()
                .into_iter()
                .take_while(|word| !["|", ">", "<"].contains(&word.as_str()));
            assert!(Cli::try_parse_from(words).is_ok(), "{example}");
        }
        command.get_subcommands().filter(|inner| !inner.is_hide_set()).for_each(check_examples);
    }

    #[test]
    fn every_command_has_examples_that_parse() {
        Cli::command().debug_assert();
        check_examples(&Cli::command());
    }
}
