//! The console's port: where it may listen, and its TLS.

use super::{Origin, serve_connection};
use crate::api::Hub;
use anyhow::{Context, Result, bail, ensure};
use axum::Router;
use axum::http::{StatusCode, header};
use muster_common::base::keys;
use muster_common::client::connect::Refusal;
use muster_common::config::settings::Settings;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

const DEFAULT_ADDRESS: &str = "127.0.0.1:0";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Browsers must not use up the descriptors that nodes need.
const MAX_CONNECTIONS: usize = 2048;

/// The open connections by where they come from, oldest first.
#[derive(Default)]
struct Connections(HashMap<std::net::IpAddr, VecDeque<tokio::task::AbortHandle>>, usize);

impl Connections {
    /// When there are too many, the oldest of the address that has the most is closed, so no caller can keep others out.
    fn add(&mut self, address: std::net::IpAddr, connection: tokio::task::AbortHandle, limit: usize) {
        let Self(by_address, count) = self;
        by_address.entry(address).or_default().push_back(connection);
        *count += 1;
        if *count > limit {
            by_address.retain(|_, open| {
                open.retain(|connection| !connection.is_finished());
                !open.is_empty()
            });
            *count = by_address.values().map(VecDeque::len).sum();
        }
        if *count > limit
            && let Some(oldest) =
                by_address.values_mut().max_by_key(|open| open.len()).and_then(VecDeque::pop_front)
        {
            oldest.abort();
            *count -= 1;
        }
    }
}

/// Where the console is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Site {
    /// As it was given, so perhaps with port 0.
    pub requested: String,
    pub bound: SocketAddr,
    /// With no path.
    pub url: String,
}

pub(crate) struct Listener {
    socket: TcpListener,
    tls: Option<Tls>,
}

pub(crate) async fn bind(settings: &Settings, earlier: Option<&Site>) -> Result<(Listener, Site)> {
    let requested = (settings.console.clone())
        .or_else(|| earlier.map(|earlier| earlier.requested.clone()))
        .unwrap_or_else(|| DEFAULT_ADDRESS.to_owned());
    let address = (tokio::net::lookup_host(&requested).await.ok().and_then(|mut found| found.next()))
        .with_context(|| format!("cannot resolve {requested}; give --console an address of this machine"))?;
    let tls = match (&settings.console_certificate, &settings.console_key) {
        (Some(certificate), Some(key)) => Some(Tls::load(certificate.clone(), key.clone())?),
        (None, None) => None,
        _ => bail!("set both `console_certificate` and `console_key`, or neither"),
    };
    ensure!(
        tls.is_none() || settings.console_url.is_some(),
        "`console_certificate` needs `console_url`: the https address that the certificate is for"
    );
    ensure!(
        address.ip().is_loopback() || settings.console_url.is_some(),
        "the console would be open to other machines at {requested}, without TLS. Set `console_url` to its https \
         address, and either set `console_certificate` and `console_key` or put a reverse proxy there. \
         Or use --console 127.0.0.1:0: `muster console` reaches that from any machine"
    );
    // Only bookmarks hold the last port, so the hub does not stay down for want of it.
    let kept = match earlier.filter(|_| address.port() == 0) {
        Some(earlier) => TcpListener::bind((address.ip(), earlier.bound.port())).await.ok(),
        None => None,
    };
    let socket = match kept {
        Some(socket) => socket,
        None => TcpListener::bind(address).await.map_err(|error| {
            anyhow::anyhow!(
                "the console cannot listen on {address}: {error}; free that port, or choose another with --console"
            )
        })?,
    };
    let bound = socket.local_addr()?;
    let url = settings.console_url.clone().unwrap_or_else(|| format!("http://{bound}"));
    Ok((Listener { socket, tls }, Site { requested, bound, url }))
}

impl Listener {
    pub(crate) async fn serve(&mut self, hub: Arc<Hub>) -> Infallible {
        self.route(crate::api::router(hub)).await
    }

    /// For a hub that does not lead. A load balancer that asks `/healthz` then finds the one that does.
    pub(crate) async fn turn_away(&mut self, state: watch::Receiver<Refusal>) -> Infallible {
        let answer = move || async move {
            let why = format!("This hub does not serve now: {}.\n", *state.borrow());
            (
                StatusCode::SERVICE_UNAVAILABLE,
                [(header::CONNECTION, "close"), (header::RETRY_AFTER, "5")],
                why,
            )
        };
        self.route(Router::new().fallback(answer)).await
    }

    async fn route(&mut self, router: Router) -> Infallible {
        let limit = sysinfo::System::open_files_limit()
            .map_or(MAX_CONNECTIONS, |files| MAX_CONNECTIONS.min(files / 2));
        let mut connections = Connections::default();
        loop {
            let (stream, peer) = match self.socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!(%error, "the console cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(200)).await;
                    continue;
                }
            };
            let _ = stream.set_nodelay(true);
            let origin = Origin { address: peer.ip(), reached: stream.local_addr().ok().map(|own| own.ip()) };
            let (router, acceptor) = (router.clone(), self.tls.as_mut().map(Tls::acceptor));
            let connection = tokio::spawn(async move {
                let Some(acceptor) = acceptor else { return serve_connection(router, stream, origin).await };
                if let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await
                {
                    serve_connection(router, stream, origin).await;
                }
            });
            connections.add(peer.ip(), connection.abort_handle(), limit);
        }
    }
}

/// The operator's certificate, which is read again when it has been renewed.
struct Tls {
    certificate: PathBuf,
    key: PathBuf,
    modified: Option<SystemTime>,
    acceptor: TlsAcceptor,
}

fn modified(path: &std::path::Path) -> Option<SystemTime> {
    path.metadata().and_then(|file| file.modified()).ok()
}

impl Tls {
    fn load(certificate: PathBuf, key: PathBuf) -> Result<Self> {
        let modified = modified(&certificate);
        let chain = keys::read_certificates(&certificate).context("console_certificate")?;
        let private = PrivateKeyDer::from_pem_file(&key)
            .with_context(|| format!("console_key: cannot read a PEM key from {}", key.display()))?;
        let config = rustls::ServerConfig::builder_with_provider(keys::crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, private)
            .context("`console_certificate` must be a PEM certificate for the key in `console_key`")?;
        Ok(Self { certificate, key, modified, acceptor: TlsAcceptor::from(Arc::new(config)) })
    }

    fn acceptor(&mut self) -> TlsAcceptor {
        if modified(&self.certificate) != self.modified {
            match Self::load(self.certificate.clone(), self.key.clone()) {
                Ok(renewed) => *self = renewed,
                Err(error) => tracing::warn!("the console keeps its old certificate: {error:#}"),
            }
        }
        self.acceptor.clone()
    }
}
