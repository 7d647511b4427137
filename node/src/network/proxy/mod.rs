//! The proxy's own process. It lives until the step's supervisor has gone.
//!
//! A connection goes from `server` or `direct`, through `gate`, to `tunnel` if nothing in it needs reading, and else to `forward`.

mod approval;
mod connection_log;
mod direct;
mod forward;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod gate;
mod keys;
mod metering;
mod names;
mod server;
mod tunnel;
mod upstream;

pub(crate) use approval::Asking;
pub(crate) use gate::Downloads;
pub(crate) use metering::{MeteredUsage, Metering};
pub(crate) use names::ask_name_server;

use super::ProxyStateFiles;
use super::trust::Authority;
use crate::base::{confine, ipc};
use crate::supervisor::Listeners;
use anyhow::{Context, Result};
use muster_common::base::ids::JobId;
use muster_common::config::settings::values;
use muster_common::job::grant::Secret;
use muster_common::network::{Destination, Rule};
use serde::{Deserialize, Serialize};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use tokio::io::AsyncReadExt;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

/// More wait their turn. The proxy's memory is not the job's to spend.
const MAX_CONNECTIONS: usize = 512;
const COUNT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(super) struct Config {
    pub job: JobId,
    pub rules: Vec<Rule>,
    /// The node's own, which narrows the job's.
    pub ceiling: Option<Vec<Rule>>,
    pub upstream_proxy: Option<values::Proxy>,
    pub secrets: Vec<Secret>,
    /// Of all the job's secrets, for masking: an earlier step may have left one in a file.
    pub values: Vec<String>,
    pub authority: Authority,
    pub bundle: PathBuf,
    pub state_files: ProxyStateFiles,
    pub metering: Option<Metering>,
    pub asking: Option<Asking>,
    pub downloads: Option<Downloads>,
    pub services: Vec<String>,
}

struct Proxy {
    config: Config,
    connection_log: connection_log::ConnectionLog,
    deadlines: approval::Deadlines,
    names: names::Names,
    usage_meter: Option<Arc<metering::UsageMeter>>,
    /// Most jobs never need it.
    upstream_tls: OnceLock<Result<rustls::ClientConfig, String>>,
}

pub(crate) fn serve() -> Result<()> {
    rustix::process::setsid()?;
    confine::hide_memory()?;
    let daemon = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let (config, mut descriptors): (Config, _) = ipc::receive(&daemon)?.context("the daemon hung up")?;
    let listeners = Listeners::from_descriptors(
        descriptors.split_off(descriptors.len().min(3)),
        config.services.is_empty(),
    );
    let [supervisor_socket, calls, lock]: [OwnedFd; 3] =
        descriptors.try_into().ok().context("the sockets did not arrive")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let inside = runtime.enter();
    let set_up = || {
        listeners
            .descriptors()
            .chain([supervisor_socket.as_fd(), calls.as_fd()])
            .try_for_each(|socket| rustix::io::ioctl_fionbio(socket, true))?;
        let connection_log = connection_log::ConnectionLog::open(&config, supervisor_socket.try_clone()?)?;
        let (state_files, alarm) = (config.state_files.clone(), supervisor_socket.try_clone()?);
        let usage_meter = config
            .metering
            .clone()
            .map(|metering| Arc::new(metering::UsageMeter::new(metering, state_files, alarm)));
        let proxy = Arc::new(Proxy {
            config,
            connection_log,
            deadlines: Default::default(),
            names: Default::default(),
            usage_meter,
            upstream_tls: OnceLock::new(),
        });
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        if let Some(listener) = listeners.proxy {
            runtime.spawn(accept(proxy.clone(), TcpListener::from_std(listener.into())?, room.clone()));
        }
        match listeners.name_server {
    Some(socket) => drop(runtime.spawn(names::serve(proxy.clone(), tokio::net::UdpSocket::from_std(socket.into())?))),
    None => proxy.connection_log.note("warning: the sandbox's name server could not get its port, so only programs that follow HTTP_PROXY can look up a host"),
}
        runtime.spawn(direct::serve(proxy.clone(), tokio::net::UnixStream::from_std(calls.into())?, room));
        anyhow::Ok((proxy, tokio::net::UnixStream::from_std(supervisor_socket.into())?))
    };
    let ready = set_up();
    ipc::send(
        &daemon,
        &ready.as_ref().map(drop).map_err(|error| format!("the egress proxy cannot start: {error:#}")),
        &[],
    )?;
    let (proxy, mut supervisor_socket) = ready?;
    runtime.block_on(async {
        while tokio::time::timeout(COUNT_INTERVAL, supervisor_socket.read_u8()).await.is_err() {
            let _ = proxy.connection_log.save();
        }
    });
    // This drops the answers that are still open, and so counts them. It waits for no name that is being looked up.
    drop(inside);
    runtime.shutdown_background();
    let closed = proxy.connection_log.close();
    let _ = std::fs::File::from(lock).unlock();
    closed
}

impl Proxy {
    fn meter_for(&self, destination: &Destination) -> Option<&Arc<metering::UsageMeter>> {
        self.usage_meter.as_ref().filter(|usage_meter| usage_meter.serves(destination))
    }
}

async fn accept(proxy: Arc<Proxy>, listener: TcpListener, room: Arc<Semaphore>) {
    while let Ok(place) = room.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let proxy = proxy.clone();
        tokio::spawn(async move {
            server::serve(proxy, stream).await;
            drop(place);
        });
    }
}
