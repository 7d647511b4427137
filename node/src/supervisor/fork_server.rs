//! A process that forks the host's supervisors, since loading this program anew costs more than the rest of a start.
//! It holds nothing of any job, and exits with the daemon.

use super::IdleSupervisor;
use crate::base::confine::NamespacePlan;
use crate::base::ipc;
use anyhow::{Context, Result};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use tokio::process::Command;

/// The daemon's side. The process is started when it is first needed, and again if it has died.
pub(crate) struct ForkServer {
    /// Gives it the environment that its supervisors are to have.
    set_up: fn(&mut Command),
    socket: tokio::sync::Mutex<Option<tokio::net::UnixStream>>,
}

impl ForkServer {
    pub(crate) fn new(set_up: fn(&mut Command)) -> Self {
        Self { set_up, socket: Default::default() }
    }

    /// With a plan, the supervisor is PID 1 of namespaces of its own.
    pub(crate) async fn supervisor(
        &self,
        plan: Option<NamespacePlan>,
        neighbour: Option<OwnedFd>,
    ) -> Result<IdleSupervisor> {
        let (ours, theirs) = ipc::pair()?;
        let (mut slot, descriptors) =
            (self.socket.lock().await, Vec::from_iter(neighbour.iter().chain([&theirs]).map(AsFd::as_fd)));
        if let Some(mut socket) = slot.take() {
            *slot = ipc::send_async(&mut socket, &plan, &descriptors).await.ok().map(|()| socket);
        }
        if slot.is_none() {
            let mut command = crate::base::helper::helper_command("supervise")?;
            (self.set_up)(&mut command);
            let mut socket = ipc::start(command).context("cannot start the supervisor")?;
            ipc::send_async(&mut socket, &plan, &descriptors).await?;
            *slot = Some(socket);
        }
        // The supervisor's end would keep the socket open after its death.
        drop(descriptors);
        drop((slot, theirs));
        IdleSupervisor::greet(ours).await
    }
}

/// The process's side. It returns in each supervisor too, when that is done.
pub(crate) fn serve() -> Result<()> {
    let daemon = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    // So that the kernel reaps them.
    on_child_exit(libc::SIG_IGN);
    while let Some((plan, mut descriptors)) = ipc::receive::<Option<NamespacePlan>>(&daemon)? {
        let socket: OwnedFd = descriptors.pop().context("the supervisor's socket did not arrive")?;
        // SAFETY: the process has one thread, so the child inherits no held lock.
        if unsafe { libc::fork() } == 0 {
            on_child_exit(libc::SIG_DFL);
            rustix::stdio::dup2_stdin(&socket)?;
            drop((daemon, socket));
            return super::serve_standard_input(plan.as_ref(), descriptors.pop());
        }
    }
    Ok(())
}

fn on_child_exit(action: libc::sighandler_t) {
    // SAFETY: neither of the two actions runs any code.
    unsafe { libc::signal(libc::SIGCHLD, action) };
}
