//! What a job's programs talk to: CONNECT, and plain HTTP with whole URLs.

use super::forward::{self, Body, Target};
use super::gate::{Refusal, Route};
use super::upstream::Stream;
use super::{Proxy, tunnel};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::ext::ReasonPhrase;
use hyper::http::uri::Authority;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use muster_common::network::{Destination, Host, NODE_LOOPBACK};
use std::convert::Infallible;
use std::sync::Arc;
use tokio::io::BufReader;

use tokio::sync::Mutex;

#[derive(Default)]
struct Connection {
    /// Where the last plain request went, so that the next can use the same connection.
    last: Option<Arc<Target>>,
    connected: Option<Connected>,

    upgrades: forward::Upgrades,
}

/// What a CONNECT has set up.
struct Connected {
    upgrade: OnUpgrade,
    route: Route,
    /// `None` if its requests must be read.
    upstream: Option<Box<dyn Stream>>,
}

/// Returns when the connection is over, whatever it has been turned into.
pub(super) async fn serve(proxy: Arc<Proxy>, stream: impl Stream) {
    let connection = Mutex::new(Connection::default());
    let service = hyper::service::service_fn(|request| async {
        Ok::<_, Infallible>(connection.lock().await.answer(&proxy, request).await)
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    let _ = server
        .preserve_header_case(true)
        .auto_date_header(false)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await;
    let Connection { connected, upgrades, .. } = connection.into_inner();
    upgrades.relay().await;
    if let Some(Connected { upgrade, route, upstream }) = connected
        && let Ok(client) = upgrade.await
    {
        tunnel::carry(proxy, route, BufReader::new(TokioIo::new(client)), upstream).await;
    }
}

pub(super) fn destination(authority: &Authority, default_port: Option<u16>) -> Option<Destination> {
    let has_port = authority.as_str().len() > authority.host().len();
    let port = if has_port { authority.port_u16() } else { default_port };
    Some(Destination { host: host(authority.host())?, port: port? })
        .filter(|_| !authority.as_str().contains('@'))
}

pub(super) fn host(name: &str) -> Option<Host> {
    Host::parse(if name.eq_ignore_ascii_case(NODE_LOOPBACK) { "127.0.0.1" } else { name })
}

impl Connection {
    async fn answer(&mut self, proxy: &Arc<Proxy>, request: Request<Incoming>) -> Response<Body> {
        let is_connect = request.method() == Method::CONNECT;
        let (default_port, is_tls) = match request.uri().scheme_str() {
            Some("http") => (Some(80), false),
            Some("https") => (Some(443), true),
            _ => (None, false),
        };
        let authority = request.uri().authority().filter(|_| is_connect || default_port.is_some());
        let Some(destination) = authority.and_then(|authority| destination(authority, default_port)) else {
            return text(
                StatusCode::BAD_REQUEST,
                "this is the job's egress proxy; send CONNECT HOST:PORT, or a whole http URL",
            );
        };
        let last = self
            .last
            .take()
            .filter(|last| !is_connect && last.route.destination == destination && last.is_tls == is_tls);
        let is_for_the_node =
            authority.is_some_and(|authority| authority.host().eq_ignore_ascii_case(NODE_LOOPBACK));
        let route = async {
            let inside = if is_for_the_node { None } else { proxy.route_inside(&destination).await };
            match inside {
                Some(inside) => Ok(inside),
                None => proxy.route(&destination).await,
            }
        };
        let target = match last {
            Some(last) => last,
            None => match route.await {
                Ok(route) if is_connect => return self.connect(proxy, route, request).await,
                Ok(route) => Arc::new(Target::new(proxy.clone(), route, is_tls)),
                Err(refusal) => return proxy.refuse(&destination, None, &refusal),
            },
        };
        self.last.insert(target).forward(request, &self.upgrades).await
    }

    async fn connect(&mut self, proxy: &Proxy, route: Route, request: Request<Incoming>) -> Response<Body> {
        let upstream = match tunnel::open(proxy, &route).await {
            Ok(upstream) => upstream,
            Err(refusal) => return proxy.refuse(&route.destination, None, &refusal),
        };
        self.connected = Some(Connected { upgrade: hyper::upgrade::on(request), route, upstream });
        Response::default()
    }
}

impl Proxy {
    pub(super) fn refuse(
        &self,
        destination: &Destination,
        request: Option<(&str, &str)>,
        refusal: &Refusal,
    ) -> Response<Body> {
        let words = self.connection_log.refused(destination, request, refusal);
        let mut response = text(refusal.status, &words);
        // Of a refused CONNECT, most programs show only the status line.
        let phrase = format!("{} ({words})", refusal.status.canonical_reason().unwrap_or_default());
        if let Ok(phrase) = ReasonPhrase::try_from(phrase) {
            response.extensions_mut().insert(phrase);
        }
        response
    }
}

fn text(status: StatusCode, words: &str) -> Response<Body> {
    let mut response = Response::new(
        Full::from(format!("muster: {words}\n")).map_err(|never| match never {}).boxed_unsync(),
    );
    *response.status_mut() = status;
    response.headers_mut().insert(
        hyper::header::CONTENT_TYPE,
        hyper::header::HeaderValue::from_static("text/plain; charset=utf-8"),
    );
    response
}
