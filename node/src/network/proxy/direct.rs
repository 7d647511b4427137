//! The connections of programs that know of no proxy. The supervisor asks about each, and then hands it over.

use super::{Proxy, server, tunnel};
use crate::base::ipc;
use crate::supervisor::{ConnectCall, PROXY_ADDRESS, stands_for_a_name};
use anyhow::{Context, Result};
use muster_common::network::{Destination, Host};
use std::net::SocketAddr;
use std::sync::Arc;
use tokio::io::BufReader;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Semaphore;

/// Connections that wait for their turn hold a descriptor each.
const MAX_WAITING: usize = 256;

pub(super) async fn serve(proxy: Arc<Proxy>, mut supervisor: UnixStream, room: Arc<Semaphore>) -> Result<()> {
    let waiting = Arc::new(Semaphore::new(MAX_WAITING));
    while let Some((call, mut descriptors)) = ipc::receive_async(&mut supervisor).await? {
        match call {
            ConnectCall::MayConnect(address) => {
                let answer = waiting.available_permits() > 0 && proxy.may_connect(address);
                ipc::send_async(&mut supervisor, &answer, &[]).await?;
            }
            ConnectCall::Connected(address) => {
                let (proxy, room, in_line) =
                    (proxy.clone(), room.clone(), waiting.clone().acquire_owned().await?);
                tokio::spawn(async move {
                    let client = std::net::TcpStream::from(
                        descriptors.pop().context("the connection did not arrive")?,
                    );
                    client.set_nonblocking(true)?;
                    client.set_nodelay(true)?;
                    let _place = room.acquire().await;
                    drop(in_line);
                    connect(proxy, address, TcpStream::from_std(client)?).await;
                    anyhow::Ok(())
                });
            }
        }
    }
    Ok(())
}

async fn connect(proxy: Arc<Proxy>, address: SocketAddr, client: TcpStream) {
    let Some(destination) = proxy.destination_at(address) else { return server::serve(proxy, client).await };
    let opened = async {
        let route = proxy.route(&destination).await?;
        Ok((tunnel::open(&proxy, &route).await?, route))
    };
    match opened.await {
        Ok((upstream, route)) => tunnel::carry(proxy, route, BufReader::new(client), upstream).await,
        Err(refusal) => {
            proxy.connection_log.refused(&destination, None, &refusal);
            // The program believes that it is connected. A reset is an error to it, and an ordinary end is not.
            let _ = rustix::net::sockopt::set_socket_linger(&client, Some(std::time::Duration::ZERO));
        }
    }
}

impl Proxy {
    /// `None` for the proxy's own address, and for one that no name has been given.
    fn destination_at(&self, address: SocketAddr) -> Option<Destination> {
        let host = match address.ip() {
            _ if address == PROXY_ADDRESS => return None,
            address if stands_for_a_name(address) => server::host(&self.names.name_at(address)?)?,
            address => Host::Address(address),
        };
        Some(Destination { host, port: address.port() })
    }

    /// The program waits for this, so it goes by the rules alone. What takes a lookup or a person is settled afterwards.
    fn may_connect(&self, address: SocketAddr) -> bool {
        let Some(destination) = self.destination_at(address) else {
            // A job without services has a listener there.
            return address == PROXY_ADDRESS && !self.config.services.is_empty();
        };
        let refusal = self.admit(&destination).err().filter(|_| !self.would_ask(&destination));
        refusal.map(|refusal| self.connection_log.refused(&destination, None, &refusal)).is_none()
    }
}
