//! The commands, one module each. Every `run` returns the exit code.

pub(crate) mod admin;
mod completions;
pub(crate) mod fleet;
pub(crate) mod jobs;
mod manual;
mod mcp;
pub(crate) mod repos;

use crate::Context;
use anyhow::Result;
use muster_common::base::home::Daemon;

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
    Init(repos::init::Args),
    Run(Box<jobs::run::Args>),
    Jobs(jobs::list::Args),
    Show(jobs::show::Args),
    Logs(jobs::logs::Args),
    Say(jobs::say::Say),
    Answer(jobs::say::Answer),
    Attach(jobs::say::Attach),
    Diff(jobs::diff::Args),
    Pull(jobs::pull::Args),
    Artifacts(jobs::artifacts::Args),
    Shell(jobs::shell::Args),
    Forward(jobs::forward::Args),
    Compare(jobs::compare::Args),
    Wait(jobs::wait::Args),
    Cancel(jobs::cancel::Args),
    Rm(jobs::rm::Args),
    Retry(jobs::retry::Args),
    Continue(jobs::continue_job::Args),
    #[command(subcommand)]
    Schedule(jobs::schedule::Command),
    Publish(jobs::publish::Args),
    Approve(jobs::approve::Args),
    Why(jobs::why::Args),
    Usage(admin::usage::Args),
    #[command(subcommand)]
    Egress(jobs::egress::Command),
    Receipt(jobs::receipt::Args),
    Verify(jobs::verify::Args),
    #[command(subcommand)]
    Secret(admin::secret::Command),
    #[command(subcommand)]
    Policy(admin::policy::Command),
    #[command(subcommand)]
    Repo(repos::repo::Command),
    #[command(subcommand)]
    Forge(repos::forge::Command),
    #[command(subcommand)]
    Context(admin::context::Command),
    Mcp(mcp::Args),
    Up(fleet::up::Args),
    Down(fleet::down::Args),
    Status(fleet::status::Args),
    Console(fleet::console::Args),
    Doctor(fleet::doctor::Args),
    Nodes(fleet::nodes::Args),
    Events(fleet::events::Args),
    Audit(admin::audit::Args),
    Gc(fleet::gc::Args),
    Container(fleet::container::Args),
    #[command(subcommand)]
    Node(fleet::node::Command),
    #[command(subcommand)]
    Hub(fleet::hub::Command),
    #[command(subcommand)]
    Token(admin::token::Command),
    Login(admin::login::Args),
    Logout(admin::logout::Args),
    #[command(subcommand)]
    User(admin::user::Command),
    #[command(subcommand)]
    ApiToken(admin::api_token::Command),
    #[command(subcommand)]
    Webhook(admin::webhook::Command),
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
                | Self::Artifacts(_)
                | Self::Logout(_)
                | Self::User(_)
                | Self::Token(_)
                | Self::ApiToken(_)
        )
    }

    /// The daemon that this command is, if it is one.
    pub(crate) fn daemon(&self) -> Option<Daemon> {
        match self {
            Self::Hub(fleet::hub::Command::Serve(_)) => Some(Daemon::Hub),
            Self::Node(fleet::node::Command::Serve(_)) => Some(Daemon::Node),
            _ => None,
        }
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
            Self::Artifacts(args) => args.run(context).await,
            Self::Shell(args) => args.run(context).await,
            Self::Forward(args) => args.run(context).await,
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
            Self::Say(args) => args.run(context).await,
            Self::Answer(args) => args.run(context).await,
            Self::Attach(args) => args.run(context).await,
            Self::Context(command) => command.run(context).await,
            Self::Mcp(args) => args.run(context).await,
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

    #[test]
    fn the_help_stays_as_it_was_reviewed() {
        fn add_help(command: &mut clap::Command, all: &mut String) {
            let help = command.clone().term_width(0).render_long_help().to_string();
            all.extend(
                help.lines()
                    .map(str::trim_end)
                    .filter(|line| !line.is_empty())
                    .map(|line| format!("{line}\n")),
            );
            all.push('\n');
            command
                .get_subcommands_mut()
                .filter(|command| command.get_name() != "help")
                .for_each(|command| add_help(command, all));
        }
        let (mut command, mut all) = (Cli::command(), String::new());
        command.build();
        add_help(&mut command, &mut all);
        insta::assert_snapshot!(all);
    }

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
