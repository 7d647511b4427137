//! The daemon's hold on one shell's helper.

use super::Shells;
use super::sessions::SessionGuard;
use crate::base::ipc;
use crate::supervisor::shell::{Greeting, Outcome, ShellPlan};
use anyhow::{Context, Result, anyhow};
use muster_proto::v1::{OpenShell, ShellEnded};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use tokio::io::AsyncWriteExt;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

const HELPER_DIED: &str = "the process that kept the shell was killed, so some of the shell's may still run";

pub(super) type Stream = Option<Arc<AsyncFd<OwnedFd>>>;

/// A terminal is both `input` and `output`, and has no `errors`.
pub(super) struct Streams {
    pub input: Stream,
    pub output: Stream,
    pub errors: Stream,
}

/// Dropping this ends the shell.
pub(super) struct Process {
    helper: UnixStream,
}

impl Process {
    pub(super) async fn start(
        shells: &Shells,
        own: Option<&crate::base::sandbox_dir::SandboxDir>,
        open: OpenShell,
        session: &SessionGuard,
    ) -> Result<(Self, Streams)> {
        let mut plan = ShellPlan {
            command: open.command,
            tree: session.sandbox().tree(),
            env: if own.is_some() { session.sibling.env.clone() } else { session.sandbox().host_env() },
            policy: None,
            terminal: open.terminal.as_ref().map(|terminal| terminal.size.unwrap_or_default().into()),
        };
        plan.env.insert("MUSTER_JOB_ID".to_owned(), open.job);
        plan.env.extend(open.terminal.map(|terminal| ("TERM".to_owned(), terminal.kind)));

        let mut helper = match own {
            Some(sandbox) => {
                let launch = session.sibling.launch(sandbox);
                let supervisor = shells
                    .sandboxes
                    .executors
                    .of(sandbox.posture)
                    .launch(launch)
                    .await
                    .context("cannot start the shell's sandbox")?;
                let mut step = shells.sandboxes.plan(sandbox, &supervisor, launch.platform, Vec::new())?;
                step.env.extend(plan.env);
                step.policy
                    .iter_mut()
                    .for_each(|policy| policy.read.extend(session.sibling.companions.clone()));
                supervisor
                    .keep_shell(
                        ShellPlan { tree: step.tree, env: step.env, policy: step.policy, ..plan },
                        session.lock(),
                    )
                    .await?
            }
            None => {
                let mut helper = spawn_helper().context("cannot start the shell")?;
                ipc::send_async(&mut helper, &plan, &[session.lock()]).await?;
                helper
            }
        };
        let (greeting, descriptors): (Greeting, _) =
            ipc::receive_async(&mut helper).await?.context(HELPER_DIED)?;
        greeting.map_err(|why| anyhow!("cannot start the shell: {why}"))?;
        let mut streams = descriptors.into_iter().map(|descriptor| {
            rustix::io::ioctl_fionbio(&descriptor, true)?;
            // SAFETY: the descriptor is owned, and nothing replaces it.
            anyhow::Ok(Arc::new(unsafe { AsyncFd::register(descriptor) }.map_err(std::io::Error::from)?))
        });
        let mut next = || streams.next().transpose();
        let (input, output, errors) = (next()?, next()?, next()?);
        Ok((Self { helper }, Streams { output: output.or_else(|| input.clone()), input, errors }))
    }

    /// Returns once all the shell's processes are gone. `interruption` ends them early, and gives the reason.
    pub(super) async fn wait(mut self, interruption: impl Future<Output = String>) -> Result<ShellEnded> {
        let reason = tokio::select! {
            _ = has_message(&self.helper) => None,
            why = interruption => Some(why),
        };
        let _ = self.helper.shutdown().await;
        let (outcome, _) = ipc::receive_async(&mut self.helper).await.ok().flatten().context(HELPER_DIED)?;
        Ok(match outcome {
            Outcome::Exited(code) => ShellEnded { exit_code: Some(code), reason: None },
            Outcome::CannotRun(code, why) => ShellEnded { exit_code: Some(code), reason: Some(why) },
            Outcome::HungUp => ShellEnded { exit_code: None, reason },
        })
    }
}

/// Takes nothing from the socket, so it may be dropped at any point.
async fn has_message(socket: &UnixStream) -> std::io::Result<()> {
    let peek = || Ok(rustix::net::recv(socket, &mut [0], rustix::net::RecvFlags::PEEK).map(drop)?);
    socket.async_io(tokio::io::Interest::READABLE, peek).await
}

fn spawn_helper() -> Result<UnixStream> {
    let mut command = crate::base::helper::helper_command("shell")?;
    crate::sandbox::executor::drop_steering_variables(&mut command);
    Ok(ipc::start(command)?)
}
