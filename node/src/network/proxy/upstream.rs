//! Connections to the world, made directly or through the operator's own proxy.

use super::Proxy;
use super::gate::{Refusal, Route};
use crate::network::trust;
use anyhow::{Context, Result, anyhow, ensure};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper::{Request, Response, Uri, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use muster_common::config::settings::values;
use parking_lot::{Mutex, MutexGuard};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

const DIAL_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an address has to itself before the next one is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T, Refusal> {
    let silent = |_| Err(anyhow!("no answer within {} s", DIAL_TIMEOUT.as_secs()));
    tokio::time::timeout(DIAL_TIMEOUT, work).await.unwrap_or_else(silent).map_err(Refusal::failed)
}

/// A stream of bytes to the destination, which is on record by the time that this returns.
pub(super) async fn tunnel(proxy: &Proxy, route: &Route) -> Result<Box<dyn Stream>, Refusal> {
    if let Some(first) = &route.inside {
        let first = first.lock().take();
        let stream = if first.is_some() { first } else { proxy.connect_inside(&route.destination).await };
        return Ok(Box::new(stream.ok_or_else(|| Refusal::failed("nothing listens there in the sandbox"))?));
    }
    let stream: Box<dyn Stream> = match &proxy.config.upstream_proxy {
        Some(next) => Box::new(in_time(connect_through(next, route)).await?),
        None => Box::new(in_time(dial(route)).await?),
    };
    proxy.connection_log.reached(&route.destination).map(|()| stream)
}

async fn dial(route: &Route) -> Result<TcpStream> {
    let mut dials = JoinSet::new();
    for (place, address) in (0..).zip(&route.addresses) {
        let address = SocketAddr::new(*address, route.destination.port);
        dials.spawn(async move {
            if place > 0 {
                tokio::time::sleep(HEAD_START * place).await;
            }
            TcpStream::connect(address).await
        });
    }
    let mut failure = anyhow!("it has no address");
    while let Some(dialled) = dials.join_next().await {
        match dialled? {
            Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| stream)?),
            Err(error) => failure = error.into(),
        }
    }
    Err(failure)
}

async fn dial_proxy(next: &values::Proxy) -> Result<TcpStream> {
    let stream =
        TcpStream::connect(&next.address).await.context("the node's `upstream_proxy` does not answer")?;
    Ok(stream.set_nodelay(true).map(|()| stream)?)
}

/// By name, since that is what such a proxy's own rules go by.
async fn connect_through(next: &values::Proxy, route: &Route) -> Result<impl Stream + use<>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(dial_proxy(next).await?)).await?;
    tokio::spawn(connection.with_upgrades());
    let target = route.destination.to_string();
    let request =
        next.authorization.iter().fold(Request::connect(&target).header(HOST, &target), |request, login| {
            request.header(PROXY_AUTHORIZATION, login)
        });
    let response = sender.send_request(request.body(String::new())?).await?;
    ensure!(response.status().is_success(), "the node's `upstream_proxy` answered {}", response.status());
    Ok(TokioIo::new(hyper::upgrade::on(response).await?))
}

enum Sender {
    One(http1::SendRequest<Incoming>),
    Two(http2::SendRequest<Incoming>),
}

/// The connections that serve one connection of the job's.
#[derive(Default)]
pub(super) struct Pool(Mutex<Vec<Sender>>);

impl Pool {
    fn senders(&self) -> MutexGuard<'_, Vec<Sender>> {
        self.0.lock()
    }

    fn take_idle(&self) -> Option<Sender> {
        let mut senders = self.senders();
        senders.retain(|sender| match sender {
            Sender::One(sender) => !sender.is_closed(),
            Sender::Two(sender) => !sender.is_closed(),
        });
        let place =
            senders.iter().position(|sender| !matches!(sender, Sender::One(sender) if !sender.is_ready()))?;
        Some(match &senders[place] {
            Sender::One(_) => senders.swap_remove(place),
            Sender::Two(sender) => Sender::Two(sender.clone()),
        })
    }

    /// `request` has a whole URL, and no `Host` header.
    pub(super) async fn send(
        &self,
        proxy: &Proxy,
        route: &Route,
        mut request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Refusal> {
        let is_tls = request.uri().scheme_str() == Some("https");
        // Many proxies let CONNECT go only to port 443.
        let via = proxy.config.upstream_proxy.as_ref().filter(|_| !is_tls && route.inside.is_none());
        let sender = match self.take_idle() {
            Some(sender) => sender,
            None => self.connect(proxy, route, via, is_tls, request.version() == Version::HTTP_2).await?,
        };
        let sent = async {
            anyhow::Ok(match sender {
                Sender::Two(mut sender) => sender.send_request(request).await?,
                Sender::One(mut sender) => {
                    speak_http1(&mut request, via)?;
                    let response = sender.send_request(request).await?;
                    self.senders().push(Sender::One(sender));
                    response
                }
            })
        };
        sent.await.map_err(Refusal::failed)
    }

    async fn connect(
        &self,
        proxy: &Proxy,
        route: &Route,
        via: Option<&values::Proxy>,
        is_tls: bool,
        wants_http2: bool,
    ) -> Result<Sender, Refusal> {
        let mut stream: Box<dyn Stream> = match via {
            Some(next) => {
                let stream = in_time(dial_proxy(next)).await?;
                proxy.connection_log.reached(&route.destination)?;
                Box::new(stream)
            }
            None => tunnel(proxy, route).await?,
        };
        in_time(async {
            let mut is_http2 = wants_http2 && via.is_none();
            if is_tls {
                let secured = start_tls(proxy, route, stream, wants_http2).await?;
                is_http2 = secured.get_ref().1.alpn_protocol() == Some(b"h2");
                stream = Box::new(secured);
            }
            if is_http2 {
                let (sender, connection) =
                    http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
                tokio::spawn(connection);
                self.senders().push(Sender::Two(sender.clone()));
                return Ok(Sender::Two(sender));
            }
            let (sender, connection) =
                http1::Builder::new().preserve_header_case(true).handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection.with_upgrades());
            Ok(Sender::One(sender))
        })
        .await
    }
}

async fn start_tls(
    proxy: &Proxy,
    route: &Route,
    stream: Box<dyn Stream>,
    offer_http2: bool,
) -> Result<tokio_rustls::client::TlsStream<Box<dyn Stream>>> {
    let config = proxy
        .upstream_tls
        .get_or_init(|| trust::client_config(&proxy.config.bundle).map_err(|error| format!("{error:#}")));
    let mut config = config.clone().map_err(anyhow::Error::msg)?;
    config.alpn_protocols =
        offer_http2.then(|| b"h2".to_vec()).into_iter().chain([b"http/1.1".to_vec()]).collect();
    let secured = tokio_rustls::TlsConnector::from(Arc::new(config))
        .connect(route.destination.host.bare().try_into()?, stream)
        .await;
    secured.map_err(|error| match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            anyhow!("{error}; if it has an authority of its own, add that to the node's `extra_ca`")
        }
        _ => error.into(),
    })
}

fn speak_http1(request: &mut Request<Incoming>, via: Option<&values::Proxy>) -> Result<()> {
    *request.version_mut() = Version::HTTP_11;
    let host = request.uri().authority().context("the request names no host")?.as_str().parse()?;
    let headers = request.headers_mut();
    headers.insert(HOST, host);
    // HTTP/2 may split this header, and HTTP/1.1 may not.
    let cookies: Vec<_> =
        headers.get_all(hyper::header::COOKIE).iter().map(|cookie| cookie.as_bytes()).collect();
    if cookies.len() > 1 {
        let joined = cookies.join(&b"; "[..]).try_into()?;
        headers.insert(hyper::header::COOKIE, joined);
    }
    match via {
        Some(next) => headers.extend(
            next.authorization
                .as_ref()
                .map(|login| login.parse())
                .transpose()?
                .map(|login| (PROXY_AUTHORIZATION, login)),
        ),
        None => {
            *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default()
        }
    }
    Ok(())
}
