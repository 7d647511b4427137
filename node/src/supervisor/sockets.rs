//! Hands out sockets in a sandbox's network. A socket stays in the network that it was made in, whoever holds it.

use super::PROXY_ADDRESS;
use super::spool::Spool;
use crate::base::ipc;
use crate::base::sandbox_dir::NAME_SERVER;
use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketType};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use tokio::net::{TcpSocket, TcpStream};

/// The sockets that a step's proxy serves.
pub(crate) struct Listeners {
    /// There is none in a network that services share, since they could use it too.
    pub proxy: Option<OwnedFd>,
    pub name_server: Option<OwnedFd>,
}

impl Listeners {
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.proxy.iter().chain(&self.name_server).map(AsFd::as_fd)
    }

    pub(crate) fn from_descriptors(descriptors: impl IntoIterator<Item = OwnedFd>, has_proxy: bool) -> Self {
        let mut descriptors = descriptors.into_iter();
        Self { proxy: has_proxy.then(|| descriptors.next()).flatten(), name_server: descriptors.next() }
    }
}

/// The supervisor keeps no copy, or a job whose proxy has died would hang, and not be refused.
pub(super) fn send_listeners(daemon: &UnixStream, at_proxy_address: bool) -> Result<()> {
    match at_proxy_address.then(|| TcpListener::bind(PROXY_ADDRESS)).transpose() {
        Err(error) => ipc::send(
            daemon,
            &Err::<(), _>(format!("the sandbox has no loopback interface of its own: {error}")),
            &[],
        ),
        Ok(proxy) => {
            let listeners = Listeners {
                proxy: proxy.map(Into::into),
                name_server: bind_name_server().ok().map(Into::into),
            };
            ipc::send(daemon, &Ok::<(), String>(()), &Vec::from_iter(listeners.descriptors()))
        }
    }
}

/// A job's own name server may listen on every address beside it.
fn bind_name_server() -> Result<UdpSocket> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &SocketAddr::new(NAME_SERVER.parse()?, 53))?;
    Ok(socket.into())
}

/// Gives one caller a new TCP socket of each address family that the kernel has.
#[cfg(target_os = "linux")]
pub(super) fn answer(listener: &std::os::unix::net::UnixListener) -> Result<()> {
    let (caller, _) = listener.accept()?;
    let new = |family| rustix::net::socket(family, SocketType::STREAM, None).ok();
    let sockets: Vec<_> = [AddressFamily::INET, AddressFamily::INET6].into_iter().map_while(new).collect();
    ipc::send(&caller, &(), &Vec::from_iter(sockets.iter().map(AsFd::as_fd)))
}

impl Spool {
    /// An unconnected socket in the network of the sandbox that runs now.
    pub(crate) async fn sandbox_socket(&self, is_ipv6: bool) -> Result<OwnedFd> {
        let supervisor = self.connect_for_sockets().context("no step of the job is running")?;
        supervisor.set_nonblocking(true)?;
        let answer = ipc::receive_async::<()>(&mut tokio::net::UnixStream::from_std(supervisor)?).await?;
        answer
            .and_then(|((), sockets)| sockets.into_iter().nth(is_ipv6.into()))
            .context("the sandbox gave no socket")
    }

    pub(crate) async fn connect_inside(&self, address: SocketAddr) -> Result<TcpStream> {
        let socket = std::net::TcpStream::from(self.sandbox_socket(address.is_ipv6()).await?);
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        Ok(TcpSocket::from_std_stream(socket).connect(address).await?)
    }

    /// Some servers take `localhost` to mean `::1` alone.
    pub(crate) async fn connect_to_localhost(&self, port: u16) -> Result<TcpStream> {
        match self.connect_inside((Ipv4Addr::LOCALHOST, port).into()).await {
            Err(error) => self.connect_inside((Ipv6Addr::LOCALHOST, port).into()).await.map_err(|_| error),
            connected => connected,
        }
    }
}
