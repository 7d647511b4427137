//! Work on files that a job has touched. It happens in a helper process, as the job's user, which Landlock confines
//! to that one job, so that a link which the job made leads nowhere.

use crate::base::confine::{self, Policy, Ruleset, User};
use anyhow::{Context, Result};
use muster_common::describe;
use muster_common::fleet::attestation::MIN_LANDLOCK_ABI;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::AsyncWriteExt;

/// A job can make a reader wait for ever, with a FIFO where it expects a file.
const DEADLINE: Duration = Duration::from_secs(30 * 60);

#[derive(Serialize, Deserialize)]
pub(crate) struct Reach {
    pub user: User,
    /// Whether the job was.
    pub is_confined: bool,
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
}

/// The daemon's side.
pub(crate) async fn run<T: DeserializeOwned>(helper: &str, reach: Reach, task: &impl Serialize) -> Result<T> {
    let mut command = crate::base::helper::helper_command(helper)?;
    let mut helper =
        command.env_clear().kill_on_drop(true).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut input = helper.stdin.take().context("the helper has no input")?;
    input.write_all(&serde_json::to_vec(&(reach, task))?).await?;
    // The input stays open: the helper gives up when it closes, as it does if this daemon dies.
    let output =
        tokio::time::timeout(DEADLINE, helper.wait_with_output()).await.context("it took too long")??;
    let answer: Result<T, String> = serde_json::from_slice(&output.stdout)
        .with_context(|| format!("its helper died ({})", output.status))?;
    answer.map_err(anyhow::Error::msg)
}

/// The helper's side: it confines itself, does one task, and prints the answer.
pub(crate) fn serve<T: DeserializeOwned>(work: impl FnOnce(T) -> Result<serde_json::Value>) -> Result<()> {
    // A task may hold secrets.
    confine::hide_memory()?;
    let (reach, task) = <(Reach, T)>::deserialize(&mut serde_json::Deserializer::from_reader(io::stdin()))?;
    let answer = reach.enforce().and_then(|()| {
        // Only now, because a thread that is started earlier would not be confined.
        std::thread::spawn(|| {
            let _ = io::stdin().read(&mut [0]);
            std::process::exit(1)
        });
        work(task)
    });
    let mut output = io::stdout();
    output.write_all(&serde_json::to_vec(&answer.map_err(|error| describe(&error)))?)?;
    Ok(output.flush()?)
}

impl Reach {
    fn enforce(self) -> Result<()> {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        if self.user != User::current() {
            confine::become_file_worker(self.user)?;
            // A change of user resets it to the machine's default.
            confine::hide_memory()?;
        }
        let abi = confine::landlock_abi();
        // An unconfined job had all of the user's rights, so tricking this helper would gain it nothing.
        if !self.is_confined && !abi.as_ref().is_ok_and(|abi| *abi >= MIN_LANDLOCK_ABI) {
            return Ok(());
        }
        let policy = Policy { abi: abi?, read: self.read, write: self.write, ..Policy::default() };
        Ok(Ruleset::new(&policy)?.enforce()?)
    }
}
