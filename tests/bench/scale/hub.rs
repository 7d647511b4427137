//! A hub of the benchmark's own, and what Linux says that it has used.

use crate::Options;
use anyhow::{Context, Result, bail};
use muster_common::base::files::StateFile;
use muster_common::base::home::Home;
use muster_common::client::credentials::Credentials;
use muster_hub::Listening;
use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

/// The unit of the times in `/proc`.
const TICKS_A_SECOND: f64 = 100.0;

pub(crate) struct Hub {
    pub admin: Credentials,
    process: Process,
    _folder: tempfile::TempDir,
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

impl Hub {
    pub(crate) async fn start(options: &Options, run: &str) -> Result<Self> {
        fs::create_dir_all(&options.folder)?;
        let folder = tempfile::Builder::new().prefix("scale-").tempdir_in(&options.folder)?;
        let (home, log) = (Home::at(folder.path())?, folder.path().join("hub.log"));
        let mut command = Command::new(&options.muster);
        command.args(["hub", "serve", "--listen", "127.0.0.1:0"]);
        command.args(options.hub_arg.iter().map(|argument| argument.replace("{run}", run)));
        command.env("MUSTER_HOME", home.path()).env("MUSTER_MAX_QUEUED_JOBS", options.jobs.to_string());
        // A few callers stand in for many.
        command.env("MUSTER_MAX_REQUEST_RATE", "10000000");
        let child = command.stdout(Stdio::null()).stderr(File::create(&log)?).spawn();
        let mut process =
            Process(child.with_context(|| format!("cannot start {}", options.muster.display()))?);
        while Listening::of(&home).is_none_or(|hub| hub.pid.is_none()) {
            if process.0.try_wait()?.is_some() {
                bail!("the hub did not start: {}", fs::read_to_string(log)?);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let admin = Credentials::load(&home.login_file())?.context("the hub did not log its home in")?;
        Ok(Self { admin, process, _folder: folder })
    }

    /// User and system time, of all its threads.
    pub(crate) fn cpu_seconds(&self) -> Result<f64> {
        let stat = self.read("stat")?;
        let (_, after_name) = stat.rsplit_once(')').context("the hub's stat is unreadable")?;
        let times = after_name.split_whitespace().skip(11).take(2).map(str::parse::<f64>);
        Ok(times.sum::<Result<f64, _>>()? / TICKS_A_SECOND)
    }

    pub(crate) fn memory_mib(&self, field: &str) -> Result<f64> {
        let status = self.read("status")?;
        let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1));
        Ok(kib.with_context(|| format!("the hub's status has no {field}"))?.parse::<f64>()? / 1024.0)
    }

    fn read(&self, file: &str) -> Result<String> {
        let path = format!("/proc/{}/{file}", self.process.0.id());
        fs::read_to_string(&path).with_context(|| format!("cannot read {path}; this benchmark needs Linux"))
    }
}
