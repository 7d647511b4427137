//! Runs the `git` program: never with a prompt, always with a deadline.

use anyhow::{Context, Result, anyhow, bail};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// Long enough to pack or fetch a very large repository.
const DEADLINE: Duration = Duration::from_secs(30 * 60);

#[derive(Clone)]
pub struct Git {
    folder: PathBuf,
    /// `None` removes the variable.
    env: Vec<(OsString, Option<OsString>)>,
}

/// Ends git's helpers (ssh, index-pack) too when a call is given up.
struct KillGroup(Option<rustix::process::Pid>);

impl Drop for KillGroup {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            let _ = rustix::process::kill_process_group(group, rustix::process::Signal::TERM);
        }
    }
}

impl Git {
    pub fn in_folder(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), env: Vec::new() }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn with_env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), Some(value.as_ref().to_owned())));
        self
    }

    /// They go through the environment, so they may be secret. They replace those of an earlier call.
    pub fn with_settings(self, settings: &[(&str, String)]) -> Self {
        settings.iter().enumerate().fold(
            self.with_env("GIT_CONFIG_COUNT", settings.len().to_string()),
            |git, (index, (key, value))| {
                git.with_env(&format!("GIT_CONFIG_KEY_{index}"), key)
                    .with_env(&format!("GIT_CONFIG_VALUE_{index}"), value)
            },
        )
    }

    pub fn without_env(mut self, name: impl AsRef<OsStr>) -> Self {
        self.env.push((name.as_ref().to_owned(), None));
        self
    }

    /// Standard output without its last line break. A failure is an error that holds git's own words.
    pub async fn run(&self, arguments: &[&str]) -> Result<String> {
        self.run_with_input(arguments, "").await
    }

    pub async fn run_with_input(&self, arguments: &[&str], input: &str) -> Result<String> {
        succeeded(arguments, self.call(arguments, Stdio::piped(), input, Stdio::piped()).await?)
    }

    /// `None` if git says no.
    pub async fn ask(&self, arguments: &[&str]) -> Result<Option<String>> {
        Ok(succeeded(arguments, self.call(arguments, Stdio::null(), "", Stdio::piped()).await?).ok())
    }

    pub async fn run_into_file(&self, arguments: &[&str], input: &str, file: std::fs::File) -> Result<()> {
        succeeded(arguments, self.call(arguments, Stdio::piped(), input, file.into()).await?).map(drop)
    }

    pub async fn run_from_file(&self, arguments: &[&str], file: std::fs::File) -> Result<()> {
        succeeded(arguments, self.call(arguments, file.into(), "", Stdio::piped()).await?).map(drop)
    }

    async fn call(&self, arguments: &[&str], stdin: Stdio, input: &str, stdout: Stdio) -> Result<Output> {
        let mut command = Command::new("git");
        command
            .arg("-C")
            .arg(&self.folder)
            .args(arguments)
            .stdin(stdin)
            .stdout(stdout)
            .stderr(Stdio::piped());
        command.envs([
            ("GIT_TERMINAL_PROMPT", "0"),
            ("GIT_ASKPASS", ""),
            ("GCM_INTERACTIVE", "never"),
            ("SSH_ASKPASS_REQUIRE", "never"),
            // Without this even `git status` rewrites the index.
            ("GIT_OPTIONAL_LOCKS", "0"),
            ("GIT_NO_REPLACE_OBJECTS", "1"),
            ("LC_ALL", "C"),
        ]);
        for (name, value) in &self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        // SAFETY: setsid is async-signal-safe. It leaves ssh no terminal to prompt on.
        unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
        let mut child = command.spawn().context("cannot run `git`; install it, or add it to PATH")?;
        let mut group = KillGroup(child.id().and_then(|pid| rustix::process::Pid::from_raw(pid as i32)));
        let stdin = child.stdin.take();
        let feed = async move {
            if let Some(mut stdin) = stdin {
                // If git stops reading, its exit status says why.
                let _ = stdin.write_all(input.as_bytes()).await;
            }
        };
        let finished = async { tokio::join!(feed, child.wait_with_output()).1 };
        let output = tokio::time::timeout(DEADLINE, finished).await.map_err(|_| {
            anyhow!(
                "`git {}` did not finish within {} minutes",
                subcommand(arguments),
                DEADLINE.as_secs() / 60
            )
        })??;
        group.0 = None;
        Ok(output)
    }
}

fn subcommand<'a>(arguments: &[&'a str]) -> &'a str {
    arguments.iter().find(|word| !word.starts_with('-') && !word.contains('=')).unwrap_or(&"")
}

fn succeeded(arguments: &[&str], output: Output) -> Result<String> {
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        bail!(
            "`git {}` failed: {}",
            subcommand(arguments),
            crate::base::text::shorten(complaint.trim(), 2000)
        );
    }
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}
