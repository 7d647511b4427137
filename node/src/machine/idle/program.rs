//! Asks a program something, with a deadline.

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use std::process::{Output, Stdio};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt};

pub(super) const DEADLINE: Duration = Duration::from_secs(5);
const MAX_OUTPUT: u64 = 4 << 20;

async fn read(pipe: Option<impl AsyncRead + Unpin>) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(MAX_OUTPUT).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}

pub(super) async fn run(program: &str, arguments: &[&str]) -> Result<Output> {
    let mut command = tokio::process::Command::new(program);
    command.args(arguments).current_dir("/").process_group(0).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot start `{program}`"))?;
    let answer = async {
        let (stdout, stderr) = tokio::try_join!(read(child.stdout.take()), read(child.stderr.take()))?;
        Ok(Output { status: child.wait().await?, stdout, stderr })
    };
    if let Ok(answer) = tokio::time::timeout(DEADLINE, answer).await {
        return answer;
    }
    // It has not been reaped, so the id is still its own.
    if let Some(group) = child.id().and_then(|id| Pid::from_raw(id as i32)) {
        let _ = kill_process_group(group, Signal::KILL);
    }
    bail!("`{program}` did not answer within {}", humantime::format_duration(DEADLINE))
}

/// The standard output of a program that must succeed.
pub(super) async fn output(program: &str, arguments: &[&str]) -> Result<String> {
    let answer = run(program, arguments).await?;
    ensure!(answer.status.success(), "`{program}` {}", complaint(&answer));
    Ok(String::from_utf8_lossy(&answer.stdout).into_owned())
}

pub(super) fn first_line(bytes: &[u8]) -> Option<String> {
    String::from_utf8_lossy(bytes).lines().map(str::trim).find(|line| !line.is_empty()).map(str::to_owned)
}

/// How a program failed, in words that follow its name.
pub(super) fn complaint(Output { status, stderr, .. }: &Output) -> String {
    let how = status.code().map_or("was killed".to_owned(), |code| format!("exited with {code}"));
    first_line(stderr).map_or(how.clone(), |words| format!("{how}: {words}"))
}
