//! What follows a CONNECT, or a direct connection: bytes passed on unread, or TLS ended here so that each request can be looked at.

use super::Proxy;
use super::forward::{Target, Upgrades};
use super::gate::{Refusal, Route};
use super::upstream::Stream;
use hyper_util::rt::{TokioExecutor, TokioIo};
use muster_common::network::{Destination, Host};
use rustls::server::Acceptor;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
};

const TLS_HANDSHAKE: u8 = 22;
const MAX_HELLO: usize = 64 * 1024;
const UPLOAD_BUFFER: usize = 64 * 1024;
const DOWNLOAD_BUFFER: usize = 256 * 1024;
const MAX_STREAMS: u32 = 64;

/// One address often serves many names, so the name in the handshake must be the one that was allowed.
fn check_server_name(proxy: &Proxy, destination: &Destination, name: Option<&str>) -> io::Result<()> {
    let Some(name) = name.filter(|name| super::server::host(name).as_ref() != Some(&destination.host)) else {
        return Ok(());
    };
    Err(deny(proxy, destination, format!("its TLS handshake asks for another host, {name}")))
}

fn deny(proxy: &Proxy, destination: &Destination, reason: String) -> io::Error {
    proxy.connection_log.refused(destination, None, &Refusal::denied(reason));
    io::ErrorKind::PermissionDenied.into()
}

async fn starts_tls(client: &mut (impl AsyncBufRead + Unpin)) -> io::Result<bool> {
    Ok(client.fill_buf().await?.first() == Some(&TLS_HANDSHAKE))
}

/// The connection to the destination, or `None` if the requests to it must be read.
pub(super) async fn open(proxy: &Proxy, route: &Route) -> Result<Option<Box<dyn Stream>>, Refusal> {
    let is_read = proxy.secrets_for(&route.destination).next().is_some()
        || proxy.meter_for(&route.destination).is_some();
    if is_read || !proxy.gate().is_wide_open(route) {
        return Ok(None);
    }
    super::upstream::tunnel(proxy, route).await.map(Some)
}

pub(super) async fn carry(
    proxy: Arc<Proxy>,
    route: Route,
    mut client: impl Stream + AsyncBufRead,
    upstream: Option<Box<dyn Stream>>,
) {
    match upstream {
        Some(mut upstream) if route.inside.is_some() => {
            drop(tokio::io::copy_bidirectional(&mut client, &mut upstream).await)
        }
        Some(upstream) => relay(&proxy, &route.destination, client, upstream).await,
        None => inspect(proxy, route, client).await,
    }
}

async fn relay(proxy: &Proxy, destination: &Destination, client: impl Stream, upstream: impl Stream) {
    let ((from_client, mut to_client), (from_upstream, mut to_upstream)) =
        (tokio::io::split(client), tokio::io::split(upstream));
    let up = async {
        let mut from_client = BufReader::with_capacity(UPLOAD_BUFFER, from_client);
        // A rule for an address allows whatever is served there.
        if matches!(destination.host, Host::Name(_)) && starts_tls(&mut from_client).await? {
            let (hello, name) = read_hello(&mut from_client).await.map_err(|error| {
                deny(proxy, destination, format!("its TLS handshake is unreadable: {error}"))
            })?;
            check_server_name(proxy, destination, name.as_deref())?;
            to_upstream.write_all(&hello).await?;
        }
        copy_until_eof(from_client, &mut to_upstream).await
    };
    // At once, since in some protocols the server speaks first.
    let _ = tokio::try_join!(
        up,
        copy_until_eof(BufReader::with_capacity(DOWNLOAD_BUFFER, from_upstream), &mut to_client)
    );
}

async fn copy_until_eof(
    mut from: impl AsyncBufRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    tokio::io::copy_buf(&mut from, to).await?;
    to.shutdown().await
}

/// Returns the bytes that were read, and the server name in them.
async fn read_hello(client: &mut (impl AsyncRead + Unpin)) -> io::Result<(Vec<u8>, Option<String>)> {
    let (mut acceptor, mut bytes) = (Acceptor::default(), Vec::with_capacity(4096));
    while bytes.len() < MAX_HELLO {
        let before = bytes.len();
        if client.read_buf(&mut bytes).await? == 0 {
            break;
        }
        let mut fresh = &bytes[before..];
        while !fresh.is_empty() && acceptor.read_tls(&mut fresh)? > 0 {
            if let Some(accepted) = acceptor.accept().map_err(|(error, _)| io::Error::other(error))? {
                let name = accepted.client_hello().server_name().map(str::to_owned);
                return Ok((bytes, name));
            }
        }
    }
    Err(io::ErrorKind::UnexpectedEof.into())
}

async fn inspect(proxy: Arc<Proxy>, route: Route, mut client: impl Stream + AsyncBufRead) {
    match starts_tls(&mut client).await {
        Ok(true) => {
            if let Ok(client) = end_tls(&proxy, &route.destination, client).await {
                serve_requests(Target::new(proxy, route, true), client).await;
            }
        }
        // Some programs send plain HTTP through CONNECT too.
        Ok(false) => serve_requests(Target::new(proxy, route, false), client).await,
        Err(_) => {}
    }
}

async fn end_tls<S: Stream>(
    proxy: &Proxy,
    destination: &Destination,
    client: S,
) -> io::Result<impl Stream + use<S>> {
    let handshake = tokio_rustls::LazyConfigAcceptor::new(Acceptor::default(), client).await?;
    check_server_name(proxy, destination, handshake.client_hello().server_name())?;
    // The node's loopback has a name of its own here.
    let asked_for = handshake.client_hello().server_name().and_then(Host::parse);
    let config = proxy
        .config
        .authority
        .server_config(asked_for.as_ref().unwrap_or(&destination.host))
        .map_err(io::Error::other)?;
    handshake.into_stream(Arc::new(config)).await.inspect_err(|error| {
        if let Some(rustls::Error::AlertReceived(alert)) = error.get_ref().and_then(|cause| cause.downcast_ref()) {
            let reason = format!("the program does not trust the job's certificate authority ({alert:?}); point it at $SSL_CERT_FILE");
            proxy.connection_log.refused(destination, None, &Refusal::failed(reason));
        }
    })
}

async fn serve_requests(target: Target, client: impl Stream) {
    let shared = Arc::new((target, Upgrades::default()));
    let service = hyper::service::service_fn(|request| {
        let shared = shared.clone();
        async move { Ok::<_, Infallible>(shared.0.forward(request, &shared.1).await) }
    });
    let mut server = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
    server.http1().preserve_header_case(true).auto_date_header(false);
    server.http2().max_concurrent_streams(MAX_STREAMS);
    let served = server.serve_connection_with_upgrades(TokioIo::new(client), service).await;
    let (target, upgrades) = &*shared;
    if served.is_err_and(|error| error.downcast_ref().is_some_and(hyper::Error::is_parse)) {
        deny(
            &target.proxy,
            &target.route.destination,
            "only HTTP may go to a host that has a secret, or a rule with methods or a path".to_owned(),
        );
    }
    upgrades.relay().await;
}
