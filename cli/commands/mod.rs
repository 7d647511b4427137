//! The commands, one module each. Every `run` returns the exit code.

pub(crate) mod admin;
pub(crate) mod automation;
mod completions;
pub(crate) mod fleet;
mod help;
pub(crate) mod jobs;
mod manual;
mod mcp;
pub(crate) mod repos;
mod slips;

use crate::Context;
use crate::checkout::jobs::JobName;
use anyhow::Result;
use clap::Parser;
use muster_common::base::home::Daemon;

const WIDTH: usize = 110;
const EXAMPLES: &str = "\
Examples:
  muster init                                      Set this repository up for an agent
  muster run --agent claude 'Fix the flaky test'   Give it a task on this checkout's commit
  muster run -- sh -c 'echo hello > NOTE.md'       Or run a command
  muster inbox                                     See what needs you
  muster diff last                                 See what your newest job changed
  muster pull last                                 Get the change as a branch

`muster help COMMAND` has each command's flags.
State lives in MUSTER_HOME, and settings in muster.toml there.";

/// Run commands and coding agents, confined, on machines that you own
#[derive(Parser)]
#[command(name = "muster", version, after_help = EXAMPLES, max_term_width = WIDTH)]
pub(crate) struct Cli {
    /// Print JSON
    #[arg(long, global = true, help_heading = "Output")]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    /// For help, and for a mistake that the parser explains well, it prints that and exits.
    pub(crate) fn read() -> Result<Self> {
        let complaint = match Self::try_parse() {
            Ok(cli) => return Ok(cli),
            Err(complaint) => complaint,
        };
        match slips::explain(&slips::typed(), &complaint) {
            Some(slip) => Err(slip.into()),
            None => help::grouped().try_get_matches().err().unwrap_or(complaint).exit(),
        }
    }
}

#[derive(clap::Args)]
struct JobArg {
    /// The job's id or any unique start of it, its branch muster/ID, or `last` for your newest job in this repository
    #[arg(value_name = "ID")]
    name: JobName,
}

/// By name, because an offset would be wrong for half of the year.
fn own_time_zone() -> Result<String, muster_common::Error> {
    let name = jiff::tz::TimeZone::try_system().ok().and_then(|zone| zone.iana_name().map(str::to_owned));
    name.ok_or_else(|| {
        muster_common::Error::invalid(
            "this machine's time zone has no name; give one, as in --time-zone Europe/Berlin",
        )
    })
}

/// Declares each command once, under its heading in the help. Its type has a method `run`.
macro_rules! commands {
    ($($heading:literal { $($(#[$meta:meta])* $name:ident($type:ty),)+ })+) => {
        #[derive(clap::Subcommand)]
        pub(crate) enum Command {
            $($($(#[$meta])* $name($type),)+)+
        }

        /// Each heading with its commands, in the parser's order.
        const GROUPS: &[(&str, &[&str])] = &[$(($heading, &[$(stringify!($name)),+])),+];

        impl Command {
            pub(crate) async fn run(self, context: Context) -> Result<u8> {
                match self {
                    $($(Self::$name(command) => command.run(context).await,)+)+
                }
            }
        }
    };
}

commands! {
    "Everyday commands" {
        Init(repos::init::Args),
        Run(Box<jobs::run::Args>),
        Inbox(jobs::inbox::List),
        Jobs(jobs::list::Args),
        Show(jobs::show::Args),
        Logs(jobs::logs::Args),
        Diff(jobs::diff::Args),
        Pull(jobs::pull::Args),
        Continue(jobs::continue_job::Args),
        Publish(jobs::publish::Args),
        Cancel(jobs::cancel::Args),
        Console(fleet::console::Args),
    }
    "Commands for a job that has not ended" {
        Say(jobs::say::Say),
        Answer(jobs::say::Answer),
        Attach(jobs::say::Attach),
        Wait(jobs::wait::Args),
        Why(jobs::why::Args),
        Shell(jobs::shell::Args),
        Forward(jobs::forward::Args),
        #[command(subcommand)]
        Egress(jobs::egress::Command),
    }
    "Commands for results" {
        Approve(jobs::approve::Args),
        Reject(jobs::inbox::Reject),
        Dismiss(jobs::inbox::Dismiss),
        Artifacts(jobs::artifacts::Args),
        Compare(jobs::compare::Args),
        Retry(jobs::retry::Args),
        Receipt(jobs::receipt::Args),
        Verify(jobs::verify::Args),
        Rm(jobs::rm::Args),
    }
    "Commands for agents and repositories" {
        Agents(fleet::agents::Args),
        #[command(subcommand)]
        Secret(admin::secret::Command),
        #[command(subcommand)]
        Repo(repos::repo::Command),
        #[command(subcommand)]
        Forge(repos::forge::Command),
        #[command(subcommand)]
        Context(admin::context::Command),
        #[command(subcommand)]
        Policy(admin::policy::Command),
        Usage(admin::usage::Args),
    }
    "Commands for automation" {
        #[command(subcommand)]
        Trigger(automation::trigger::Command),
        #[command(subcommand)]
        Campaign(automation::campaign::Command),
        #[command(subcommand)]
        Schedule(jobs::schedule::Command),
        Events(fleet::events::Args),
        #[command(subcommand)]
        Webhook(admin::webhook::Command),
        #[command(subcommand)]
        ApiToken(admin::api_token::Command),
        Mcp(mcp::Args),
    }
    "Commands for machines" {
        Up(fleet::up::Args),
        Down(fleet::down::Args),
        Status(fleet::status::Args),
        Doctor(fleet::doctor::Args),
        Nodes(fleet::nodes::Args),
        #[command(subcommand)]
        Node(fleet::node::Command),
        #[command(subcommand)]
        Hub(fleet::hub::Command),
        Gc(fleet::gc::Args),
        Container(fleet::container::Args),
        Completions(completions::Args),
        #[command(hide = true)]
        Manual(manual::Args),
    }
    "Commands for people" {
        Login(admin::login::Args),
        Logout(admin::logout::Args),
        #[command(subcommand)]
        Token(admin::token::Command),
        #[command(subcommand)]
        User(admin::user::Command),
#[command(subcommand)] Team(admin::team::Command),
        Audit(admin::audit::Args),
    }
}

impl Command {
    /// A mistake in the settings must not keep anybody from seeing or stopping what runs.
    pub(crate) fn needs_settings(&self) -> bool {
        !matches!(
            self,
            Self::Down(fleet::down::Args { erase: false, .. })
                | Self::Cancel(_)
                | Self::Rm(_)
                | Self::Jobs(_)
                | Self::Inbox(_)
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
        let (mut command, mut all) = (super::help::grouped(), String::new());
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
