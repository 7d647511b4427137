//! The daemon's end of a supervisor's socket.

use super::Said;
use super::protocol::{self, Control, Greeting, Handles, Request, Start, Stop};
use super::spool::Spool;
use crate::base::confine::Policy;
use crate::base::ipc;
use crate::supervisor::canary::Targets;
use anyhow::{Context, Result, bail, ensure};
use muster_common::fleet::attestation::Probes;
use muster_common::fleet::lease::Lease;
use muster_proto::v1::Presence;
use serde::de::DeserializeOwned;
use std::os::fd::OwnedFd;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

/// A supervisor that has no step yet. It exits if this is dropped.
pub(crate) struct IdleSupervisor {
    socket: UnixStream,
    pub landlock_abi: Result<u32, String>,
}

/// A supervisor that has its step. It carries on if this is dropped.
pub(crate) struct Running {
    /// The version of its protocol. After re-attaching, it is `None` until the supervisor has greeted this daemon.
    version: Option<u32>,
    socket: UnixStream,
    lease: Option<watch::Receiver<Option<Lease>>>,
    presence: Option<watch::Receiver<Presence>>,
    said: Option<watch::Receiver<Vec<Said>>>,
}

/// A supervisor whose step is over. It exits, and its sandbox with it, when this is dropped.
pub(crate) struct FinishedSupervisor {
    _socket: UnixStream,
}

async fn answer<T: DeserializeOwned>(socket: &mut UnixStream) -> Result<(T, Vec<OwnedFd>)> {
    let answer = tokio::time::timeout(ANSWER_TIMEOUT, ipc::receive_async(socket)).await;
    answer
        .context("the supervisor does not answer")?
        .ok()
        .flatten()
        .context("the supervisor died as it started")
}

impl IdleSupervisor {
    pub(crate) async fn greet(mut socket: UnixStream) -> Result<Self> {
        let (greeting, _): (Greeting, _) = answer(&mut socket).await?;
        ensure!(
            greeting.version == protocol::VERSION,
            "the supervisor is of another version; restart the node"
        );
        if let Some(failure) = greeting.failure {
            bail!(failure);
        }
        Ok(Self { socket, landlock_abi: greeting.landlock_abi })
    }

    pub(crate) async fn probe(&mut self, policy: Policy, targets: Targets) -> Result<Probes> {
        ipc::send_async(&mut self.socket, &Request::Probe(policy, targets), &[]).await?;
        answer::<Result<Probes, String>>(&mut self.socket).await?.0.map_err(anyhow::Error::msg)
    }

    /// Has it bind the sockets that its proxy serves.
    pub(crate) async fn listen(&mut self, at_proxy_address: bool) -> Result<super::Listeners> {
        ipc::send_async(&mut self.socket, &Request::Listen { at_proxy_address }, &[]).await?;
        let (bound, descriptors) = answer::<Result<(), String>>(&mut self.socket).await?;
        bound.map_err(anyhow::Error::msg)?;
        Ok(super::Listeners::from_descriptors(descriptors, at_proxy_address))
    }

    /// Returns the socket, at which the supervisor then acts as the shell's helper.
    pub(crate) async fn keep_shell(
        mut self,
        plan: crate::supervisor::shell::ShellPlan,
        lock: std::os::fd::BorrowedFd<'_>,
    ) -> Result<UnixStream> {
        ipc::send_async(&mut self.socket, &Request::Shell(plan.into()), &[lock]).await?;
        Ok(self.socket)
    }

    pub(crate) fn is_waiting(&self) -> bool {
        ipc::is_waiting(&self.socket)
    }

    pub(crate) async fn start(mut self, start: Start, handles: Handles) -> Result<Running> {
        ipc::send_async(&mut self.socket, &Request::Start(start.into()), &handles.descriptors()).await?;
        Ok(Running {
            socket: self.socket,
            version: Some(protocol::VERSION),
            lease: None,
            presence: None,
            said: None,
        })
    }
}

impl Running {
    /// `None` if the supervisor is gone. No process id is involved, so a recycled one cannot be mistaken for it.
    pub(crate) fn reattach(spool: &Spool) -> Result<Option<Self>> {
        use std::io::ErrorKind::{ConnectionRefused, NotFound};
        match spool.connect() {
            Ok(socket) => {
                socket.set_nonblocking(true)?;
                Ok(Some(Self {
                    socket: UnixStream::from_std(socket)?,
                    version: None,
                    lease: None,
                    presence: None,
                    said: None,
                }))
            }
            Err(error) if matches!(error.kind(), ConnectionRefused | NotFound) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// [`Self::wait`] passes on each renewal.
    pub(crate) fn renewed_by(self, mut lease: watch::Receiver<Option<Lease>>) -> Self {
        lease.mark_changed();
        Self { lease: Some(lease), ..self }
    }

    /// [`Self::wait`] has the step paused while the machine is in use.
    pub(crate) fn paused_by(self, mut presence: watch::Receiver<Presence>) -> Self {
        presence.mark_changed();
        Self { presence: Some(presence), ..self }
    }

    /// [`Self::wait`] passes on each message.
    pub(crate) fn steered_by(self, said: watch::Receiver<Vec<Said>>) -> Self {
        Self { said: Some(said), ..self }
    }

    /// Returns when the step is over, or the supervisor has died. It is asked to stop the job once `stop` completes.
    pub(crate) async fn wait(
        mut self,
        stop: impl Future<Output = Stop>,
        on_output: impl Fn(),
    ) -> FinishedSupervisor {
        let version = match self.version {
            Some(version) => version,
            None => match ipc::receive_async::<Greeting>(&mut self.socket).await {
                Ok(Some((greeting, _))) => greeting.version,
                // The step ended before its supervisor had accepted the connection.
                _ => return FinishedSupervisor { _socket: self.socket },
            },
        };
        let (mut reader, mut writer) = self.socket.split();
        let ask_to_stop = async {
            let (mut stop, mut has_asked, mut told) = (std::pin::pin!(stop), false, 0);
            loop {
                let message = tokio::select! {
                    stop = &mut stop, if !has_asked => {
                        has_asked = true;
                        Control::Stop(stop)
                    }
                    Some(lease) = next_renewal(self.lease.as_mut()) => Control::Renew(lease.asked_at),
                    Some(message) = next_pause(self.presence.as_mut()) => message,
                    Some(said) = next_message(self.said.as_mut(), told) => {
                        told += 1;
                        Control::Say(said)
                    }
                    else => break,
                };
                let _ = writer.write_all(&message.encode(version).unwrap_or_default()).await;
            }
            std::future::pending().await
        };
        let follow = async {
            while let Ok(1..) = reader.read(&mut [0; 1024]).await {
                on_output();
            }
        };
        tokio::select! {
                    () = ask_to_stop => {}
                    () = follow => {}
        }
        FinishedSupervisor { _socket: self.socket }
    }
}

async fn next_message(said: Option<&mut watch::Receiver<Vec<Said>>>, told: usize) -> Option<Said> {
    said?.wait_for(|all| all.len() > told).await.ok()?.get(told).cloned()
}

async fn next_pause(presence: Option<&mut watch::Receiver<Presence>>) -> Option<Control> {
    let presence = presence?;
    presence.changed().await.ok()?;
    Some(if presence.borrow_and_update().in_use.is_some() { Control::Pause } else { Control::Resume })
}

/// `None` if there will be none.
async fn next_renewal(lease: Option<&mut watch::Receiver<Option<Lease>>>) -> Option<Lease> {
    let lease = lease?;
    loop {
        lease.changed().await.ok()?;
        if let Some(renewed) = *lease.borrow_and_update() {
            return Some(renewed);
        }
    }
}
