//! Keeps the machine from falling asleep while it has jobs that are not paused.

use super::{IdleWatch, program};
use anyhow::{Context, Result, bail};
use std::process::Stdio;
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

const POLL: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(60);
const ONLY_IDLE: &str = "a desktop's own timer can still suspend it; have polkit grant the node's user \
                         org.freedesktop.login1.inhibit-block-sleep";

/// The system's tool, which holds its lock around a `cat` that reads from this process. So the lock goes when this is
/// dropped, and however the daemon dies.
pub(super) struct SleepInhibitor {
    tool: Child,
    pub means: &'static str,
    pub shortfall: Option<&'static str>,
}

impl SleepInhibitor {
    pub(super) async fn take() -> Result<Self> {
        if cfg!(target_os = "macos") {
            let tool = start("/usr/bin/caffeinate", &["-i"]).await?;
            return Ok(Self { tool, means: "caffeinate", shortfall: None });
        }
        // Any user may take the second lock, which only logind's own timer is sure to heed.
        Ok(match inhibit("--what=sleep").await {
            Ok(tool) => Self { tool, means: "logind's sleep lock", shortfall: None },
            Err(_) => {
                let tool = inhibit("--what=idle").await?;
                Self { tool, means: "logind's idle lock", shortfall: Some(ONLY_IDLE) }
            }
        })
    }
}

async fn inhibit(what: &str) -> Result<Child> {
    start("systemd-inhibit", &[what, "--who=Muster", "--why=It runs jobs"]).await
}

/// Returns once the lock is held, which the echo shows.
async fn start(tool: &str, arguments: &[&str]) -> Result<Child> {
    let mut command = Command::new(tool);
    command.args(arguments).arg("cat").current_dir("/");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot start `{tool}`"))?;
    let taken = async {
        if let (Some(input), Some(output)) = (&mut child.stdin, &mut child.stdout)
            && input.write_all(b"\n").await.is_ok()
            && output.read_u8().await.is_ok()
        {
            return Ok(child);
        }
        bail!("`{tool}` {}", program::complaint(&child.wait_with_output().await?))
    };
    tokio::time::timeout(program::DEADLINE, taken)
        .await
        .with_context(|| format!("`{tool}` does not answer"))?
}

/// Runs for as long as the node does.
pub(crate) async fn keep_awake(watch: &IdleWatch, has_jobs: impl Fn() -> bool) {
    let (mut inhibitor, mut failed_at) = (None::<SleepInhibitor>, None::<Instant>);
    while watch.settings.keeps_awake() {
        let is_working = watch.presence.borrow().in_use.is_none() && has_jobs();
        inhibitor.take_if(|inhibitor| !is_working || !matches!(inhibitor.tool.try_wait(), Ok(None)));
        if is_working && inhibitor.is_none() && failed_at.is_none_or(|at| at.elapsed() >= RETRY) {
            match SleepInhibitor::take().await {
                Ok(taken) => (inhibitor, failed_at) = (Some(taken), None),
                Err(error) if failed_at.replace(Instant::now()).is_none() => {
                    tracing::warn!("this machine may fall asleep while it works: {error:#}");
                }
                Err(_) => {}
            }
        }
        tokio::time::sleep(POLL).await;
    }
    std::future::pending().await
}
