//! Accepts TLS connections and notes, once for each, which key the client proved that it holds.

use crate::access::PeerKey;
use muster_common::base::keys;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_stream::wrappers::ReceiverStream;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// In the extensions of every request.
#[derive(Clone)]
pub(crate) struct Peer {
    /// `None` for a client without a certificate.
    pub key: Option<Arc<PeerKey>>,
    pub address: std::net::IpAddr,
}

pub(crate) struct Connection {
    stream: TlsStream<TcpStream>,
    peer: Peer,
}

pub(crate) type Connections = ReceiverStream<io::Result<Connection>>;

pub(crate) fn accept(listener: TcpListener, hub: Arc<crate::api::Hub>) -> anyhow::Result<Connections> {
    let mut hub_addresses = hub.addresses.watch();
    let mut config = Arc::new(hub.authority.server_config(&hub_addresses.borrow_and_update())?);
    let (sender, receiver) = mpsc::channel(64);
    tokio::spawn(async move {
        while !sender.is_closed() {
            let (stream, address) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    // Most likely out of file descriptors, which trying again at once would not mend.
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(200)).await;
                    continue;
                }
            };
            if hub_addresses.has_changed().is_ok_and(|has_changed| has_changed) {
                config =
                    hub.authority.server_config(&hub_addresses.borrow_and_update()).map_or(config, Arc::new);
            }
            let (acceptor, sender) = (TlsAcceptor::from(config.clone()), sender.clone());
            tokio::spawn(async move {
                match tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake(&acceptor, stream)).await {
                    Ok(Ok(connection)) => drop(sender.send(Ok(connection)).await),
                    Ok(Err(error)) => tracing::debug!(%address, %error, "a TLS handshake failed"),
                    Err(_) => tracing::debug!(%address, "a TLS handshake timed out"),
                }
            });
        }
    });
    Ok(ReceiverStream::new(receiver))
}

async fn handshake(acceptor: &TlsAcceptor, stream: TcpStream) -> io::Result<Connection> {
    stream.set_nodelay(true)?;
    let address = stream.peer_addr()?.ip();
    let stream = acceptor.accept(stream).await?;
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let key = certificate.and_then(|der| {
        let (_, parsed) = x509_parser::parse_x509_certificate(der).ok()?;
        let (public_key, expires) =
            (parsed.public_key().subject_public_key.data.to_vec(), parsed.validity().not_after.timestamp());
        Some(Arc::new(PeerKey {
            sha256: keys::sha256_hex(&public_key),
            public_key,
            certificate: der.to_vec(),
            expires,
            api_token: None,
        }))
    });
    Ok(Connection { peer: Peer { key, address }, stream })
}

impl tonic::transport::server::Connected for Connection {
    type ConnectInfo = Peer;

    fn connect_info(&self) -> Peer {
        self.peer.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
