//! The node daemon, and the helper processes that it starts. Internal to Muster: not an API for other programs.
#![doc(hidden)]

mod agent;
mod attempt;
mod base;
mod daemon;
mod machine;
mod network;
mod sandbox;
mod shell;
mod supervisor;
mod workspace;

pub use base::helper::{INTERNAL, PROGRESS};
pub use base::identity::Identity;
pub use base::secrets::NodeSecrets;
pub use daemon::serve::{serve, undelivered_attempts};
pub use daemon::unenrol::{erase, forget_fleet};
#[cfg(fuzzing)]
pub use network::proxy::fuzz::proxy_request;
pub use sandbox::agents::find as find_agent;
pub use sandbox::executor::{Choice, choose_executor};

use anyhow::{Result, bail};

/// Runs the helper that the arguments after [`INTERNAL`] name. The process must have one thread.
pub fn run_helper(arguments: &[String]) -> Result<()> {
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["supervise"] => supervisor::fork_server::serve(),
        ["supervise", "--socket", socket] => supervisor::serve_socket(socket.as_ref()),
        ["survey"] => machine::doctor::survey::print(),
        ["canary", targets, programs] => machine::attestation::helpers::run(targets, programs),
        ["free-space"] => base::disk::serve(),
        ["use-up-memory"] => machine::attestation::helpers::use_up_memory(),
        ["git", "stage"] => workspace::worktree::job_git::print_staging(),
        ["git", "convert"] => workspace::worktree::job_git::convert_files(),
        ["artifacts"] => workspace::artifacts::serve(),
        ["caches"] => workspace::caches::serve(),
        ["exit"] => Ok(()),
        ["await-ports", ref ports @ ..] => supervisor::await_ports(ports),
        ["wait"] => loop {
            std::thread::park()
        },
        ["conversation"] => agent::conversation::serve(),
        ["context"] => agent::context::serve(),
        ["tool", folder, ref words @ ..] => agent::tools::serve(folder, words),
        ["proxy"] => network::proxy::serve(),
        ["shell"] => supervisor::shell::serve(),
        ["worktree"] => workspace::worktree::helper::serve(),
        _ => bail!("`muster {INTERNAL}` is for the node daemon's own use"),
    }
}
