//! The supervisor: PID 1 of a sandbox. It starts knowing no job, runs the one step that it is given, and spools the
//! output and the exit status to disk. It needs nothing from the daemon after the start, so it outlives it.
//!
//! `client` and `spool` are the daemon's side. The rest runs in the supervisor's own process, on one thread.

pub(crate) mod canary;
mod client;
#[cfg(target_os = "linux")]
mod connects;
pub(crate) mod fork_server;
mod memory;
mod output;
mod overflow;
mod pause;
mod processes;
mod protocol;
mod readiness;
mod run;
pub(crate) mod shell;
mod sockets;
mod spool;
mod steering;
pub(crate) mod terminal;
mod watch;

pub(crate) use client::{FinishedSupervisor, IdleSupervisor, Running};
pub(crate) use memory::{MemoryWatch, OUT_OF_MEMORY};
pub(crate) use processes::ProcessTree;
pub(crate) use protocol::{ConnectCall, OVER_BUDGET, ProxyEnds, RunPosition, Start, Stop, Timeout};
pub(crate) use readiness::await_ports;
pub(crate) use sockets::Listeners;
pub(crate) use spool::{Journal, Spool, bind_socket};
pub(crate) use steering::{Interruption, Said, Steering};
pub(crate) use watch::{AgentState, Watch};

use crate::base::confine::{self, NamespacePlan, Policy, Ruleset};
use crate::base::ipc;
use crate::supervisor::canary::Targets;
use anyhow::{Context, Result, anyhow};
use muster_common::fleet::attestation::Probes;
use protocol::{Greeting, Handles, Request};
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

/// Inside every sandbox. The port is below those that the kernel hands out.
pub(crate) const PROXY_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 23128);

/// Whether it is in 127.64.0.0/10, where the proxy's name server gives each name an address.
pub(crate) fn stands_for_a_name(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if matches!(address.octets(), [127, 64..128, ..]))
}

/// Whether a connection to it stays inside the sandbox.
pub(crate) fn is_own_address(address: IpAddr) -> bool {
    (address.is_loopback() || address.is_unspecified()) && !stands_for_a_name(address)
}

/// For the host executor, whose supervisors have the daemon's socket as standard input.
fn serve_standard_input(namespace_plan: Option<&NamespacePlan>, neighbour: Option<OwnedFd>) -> Result<()> {
    rustix::process::setsid()?;
    let enter = |plan| {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        confine::enter_namespaces(plan, neighbour)
    };
    let set_up = namespace_plan.map_or(Ok(()), enter);
    let memory = namespace_plan
        .filter(|plan| plan.cgroups.is_empty())
        .map(|plan| MemoryWatch::new(plan.limits.memory_bytes));
    serve(std::io::stdin().as_fd().try_clone_to_owned()?.into(), set_up, memory)
}

/// For a container, where the daemon waits at a socket that it removes as soon as this has connected.
pub(crate) fn serve_socket(socket: &Path) -> Result<()> {
    serve(UnixStream::connect(socket)?, Ok(()), None)
}

fn serve(daemon: UnixStream, set_up: Result<()>, memory: Option<MemoryWatch>) -> Result<()> {
    let set_up = set_up.and_then(|()| confine::become_supervisor());
    let greeting = Greeting {
        version: protocol::VERSION,
        failure: set_up.as_ref().err().map(|error| format!("{error:#}")),
        landlock_abi: confine::landlock_abi().map_err(|error| error.to_string()),
    };
    ipc::send(&daemon, &greeting, &[])?;
    while greeting.failure.is_none()
        && let Some((request, descriptors)) = ipc::receive(&daemon)?
    {
        match request {
            Request::Probe(policy, targets) => {
                ipc::send(&daemon, &probe(&policy, &targets).map_err(|error| format!("{error:#}")), &[])?
            }
            Request::Listen { at_proxy_address } => sockets::send_listeners(&daemon, at_proxy_address)?,
            Request::Shell(plan) => return crate::supervisor::shell::keep(&plan, &daemon, memory),
            Request::Start(start) => {
                let daemon =
                    run::step(&start, Handles::from_descriptors(descriptors)?, daemon, &greeting, memory)?;
                return daemon.map_or(Ok(()), await_dismissal);
            }
        }
    }
    Ok(())
}

/// Taking a sandbox down is heavy work for the machine, so the daemon picks the moment by hanging up.
fn await_dismissal(mut daemon: UnixStream) -> Result<()> {
    daemon.shutdown(Shutdown::Write)?;
    daemon.set_nonblocking(false)?;
    Ok(std::io::copy(&mut daemon, &mut std::io::sink()).map(drop)?)
}

/// Landlock binds one thread, and this one is gone before anything forks.
fn probe(policy: &Policy, targets: &Targets) -> Result<Probes> {
    let ruleset = Ruleset::new(policy)?;
    let confined = || {
        ruleset.enforce().context("Landlock cannot be enforced")?;
        targets.probe()
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .spawn_scoped(scope, confined)?
            .join()
            .map_err(|_| anyhow!("the probes crashed"))?
    })
}
