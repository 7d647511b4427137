//! The daemon starts its own binary as helper processes.

use anyhow::Result;

/// The first argument of a helper.
pub const INTERNAL: &str = "internal";
/// The target of the log lines that say what a starting node is busy with.
pub const PROGRESS: &str = "muster::progress";

/// This very program, even if an upgrade has replaced its file.
pub(crate) fn own_program() -> Result<std::path::PathBuf> {
    Ok(if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? })
}

/// Starts as `muster internal NAME`, in no folder that it could keep busy.
pub(crate) fn helper_command(name: &str) -> Result<tokio::process::Command> {
    let mut command = tokio::process::Command::new(own_program()?);
    command.arg0("muster").args([INTERNAL, name]).current_dir("/").stderr(std::process::Stdio::null());
    Ok(command)
}
