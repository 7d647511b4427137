//! `muster`: the command line, the hub and the node in one program.

mod checkout;
mod client;
mod commands;
mod local;
mod submit;
mod ui;
mod views;

use anyhow::Result;
use muster_common::base::home::Home;
use muster_common::config::settings::Settings;
use std::os::fd::{BorrowedFd, RawFd};
use std::process::ExitCode;

/// What every command works with.
struct Context {
    home: Home,
    settings: Settings,
    json: bool,
}

fn main() -> ExitCode {
    keep_inherited_files_from_children();
    ExitCode::from(run().unwrap_or_else(|error| ui::failure::report(&error)))
}

fn run() -> Result<u8> {
    let mut arguments = std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    if arguments.next().as_deref() == Some(muster_node::INTERNAL) {
        return muster_node::run_helper(&arguments.collect::<Vec<_>>()).map(|()| 0);
    }
    let cli = commands::Cli::read()?;
    let home = Home::from_environment()?;
    muster_common::client::address_book::keep_in(&home);
    let settings = match Settings::load(&home) {
        Err(fault) if !cli.command.needs_settings() => {
            ui::output::say(&format!("warning: {fault}"));
            Settings::default()
        }
        settings => settings?,
    };
    let context = Context { settings, home, json: cli.json };
    let (daemon, home) = (cli.command.daemon(), context.home.clone());
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if daemon.is_some() {
        muster_common::git::objects::ignore_machine_configuration()?;
        // As much as the main thread has. An unoptimised build copies nested futures onto the stack as it makes them.
        runtime.thread_stack_size(8 << 20);
    } else {
        // The worker keeps the connection alive while the main thread waits for a slow reader of its output.
        runtime.worker_threads(1);
    }
    let runtime = runtime.enable_all().build()?;
    let outcome = runtime.block_on(cli.command.run(context));
    if let (Some(daemon), Err(error)) = (daemon, &outcome) {
        local::start_report::StartReport::Failed(ui::failure::describe(error)).write(&home, daemon);
    }
    runtime.shutdown_background();
    outcome
}

/// A descriptor from the user's shell would otherwise pass through the daemons into every sandbox.
fn keep_inherited_files_from_children() {
    let Ok(listing) = std::fs::read_dir("/dev/fd") else { return };
    for number in listing.flatten().filter_map(|entry| entry.file_name().to_str()?.parse::<RawFd>().ok()) {
        if number > 2 {
            // SAFETY: it was listed as open, and no other thread exists that could close it.
            let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
            let _ = rustix::io::fcntl_setfd(descriptor, rustix::io::FdFlags::CLOEXEC);
        }
    }
}
