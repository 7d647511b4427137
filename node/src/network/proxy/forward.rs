//! Passes on one request that has been read: checked against the rules, with the real keys, and streamed both ways.

use super::gate::{Refusal, Route};
use super::upstream::Pool;
use super::{Proxy, keys, server};
use crate::base::mask::Patterns;
use hyper::body::{Bytes, Incoming};
use hyper::header::{ACCEPT_ENCODING, CONNECTION, CONTENT_ENCODING, HOST, HeaderValue, TE, UPGRADE};
use hyper::http::uri::Authority;
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Method, Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use muster_common::job::grant::Secret;
use muster_common::network::{Destination, is_public};
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::io::AsyncWriteExt;

pub(super) type Body = http_body_util::combinators::UnsyncBoxBody<Bytes, hyper::Error>;

const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "proxy-authenticate",
    "te",
    "upgrade",
    "http2-settings",
];
/// Some servers take a request's method, host or path from these, where no rule would see them.
const OVERRIDES: [&str; 6] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-forwarded-host",
    "x-original-url",
    "x-rewrite-url",
];

/// Where the requests of one of the job's connections go.
pub(super) struct Target {
    pub proxy: Arc<Proxy>,
    pub route: Route,
    pub is_tls: bool,
    pool: Pool,
}

/// The WebSocket that a connection has turned into, if it has.
#[derive(Default)]
pub(super) struct Upgrades(Mutex<Option<(OnUpgrade, OnUpgrade, Arc<Patterns>)>>);

impl Upgrades {
    pub(super) async fn relay(&self) {
        let Some((client, upstream, echoes)) = self.0.lock().take() else {
            return;
        };
        let Ok((client, upstream)) = tokio::try_join!(client, upstream) else { return };
        let (mut from_client, to_client) = tokio::io::split(TokioIo::new(client));
        let (from_upstream, mut to_upstream) = tokio::io::split(TokioIo::new(upstream));
        let up = async {
            tokio::io::copy(&mut from_client, &mut to_upstream).await?;
            to_upstream.shutdown().await
        };
        let _ = tokio::try_join!(up, keys::mask_stream(from_upstream, to_client, echoes));
    }
}

impl Target {
    pub(super) fn new(proxy: Arc<Proxy>, route: Route, is_tls: bool) -> Self {
        Self { proxy, route, is_tls, pool: Pool::default() }
    }

    pub(super) async fn forward(&self, request: Request<Incoming>, upgrades: &Upgrades) -> Response<Body> {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let refuse = |refusal| {
            self.proxy.refuse(&self.route.destination, Some((method.as_str(), uri.path())), &refusal)
        };
        self.exchange(request, upgrades).await.unwrap_or_else(refuse)
    }

    async fn exchange(
        &self,
        mut request: Request<Incoming>,
        upgrades: &Upgrades,
    ) -> Result<Response<Body>, Refusal> {
        let (proxy, route) = (&self.proxy, &self.route);
        *request.uri_mut() = whole_url(&request, &route.destination, self.is_tls)?;
        let gate = proxy.gate();
        let is_git_fetch = is_git_fetch(&request);
        let for_fetch = is_git_fetch.then(|| proxy.gate_for_git_fetch());
        for_fetch.as_ref().unwrap_or(&gate).permit(route, request.method().as_str(), request.uri().path())?;
        let only_reads = is_git_fetch
            || ([Method::GET, Method::HEAD].contains(request.method()) && !is_websocket(request.headers()));
        let is_for_downloads = |secret: &Secret| {
            proxy.config.downloads.iter().any(|downloads| downloads.secrets.contains(&secret.name))
        };
        let secrets =
            || proxy.secrets_for(&route.destination).filter(|secret| only_reads || !is_for_downloads(secret));
        let upgrade = is_websocket(request.headers()).then(|| hyper::upgrade::on(&mut request));
        let (usage_meter, method) = (proxy.meter_for(&route.destination), request.method().clone());
        usage_meter.map(|usage_meter| usage_meter.admit(&method, upgrade.is_some())).transpose()?;
        let query = request.uri().query().unwrap_or_default().to_owned();
        let headers = request.headers_mut();
        strip_hop_by_hop(headers, upgrade.is_some());
        headers.remove(HOST);
        if !gate.is_wide_open(route) || secrets().any(is_for_downloads) {
            OVERRIDES.iter().for_each(|name| drop(headers.remove(*name)));
        }
        let keys::Swap { has_swapped, echoes } = keys::swap(headers, &query, secrets())?;
        if has_swapped && !self.is_tls && !may_go_in_the_clear(route, secrets()) {
            return Err(Refusal::denied("a secret would cross the internet without TLS"));
        }
        if !echoes.is_empty() || usage_meter.is_some() {
            // What is compressed cannot be masked or counted.
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            headers.remove("sec-websocket-extensions");
        }

        let mut response = self.pool.send(proxy, route, request).await?;
        if has_swapped
            && response.headers().get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity")
        {
            return Err(Refusal::failed(
                "it compressed its answer unasked, and a key in that could not be masked",
            ));
        }
        let has_switched = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        if has_switched {
            let client = upgrade.ok_or_else(|| Refusal::failed("it switched protocols unasked"))?;
            *upgrades.0.lock() = Some((client, hyper::upgrade::on(&mut response), echoes.clone()));
        }
        strip_hop_by_hop(response.headers_mut(), has_switched);
        keys::mask_headers(response.headers_mut(), &echoes);
        response.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        let response = response.map(|body| keys::mask_body(body, echoes));
        Ok(match usage_meter {
            Some(usage_meter) => usage_meter.count(&method, response),
            None => response,
        })
    }
}

/// Every name that the request gives its host must be the one that was allowed.
pub(super) fn whole_url<B>(
    request: &Request<B>,
    destination: &Destination,
    is_tls: bool,
) -> Result<Uri, Refusal> {
    let in_headers =
        request.headers().get_all(HOST).iter().map(|host| Authority::try_from(host.as_bytes()).ok());
    let names: Vec<_> = request.uri().authority().cloned().map(Some).into_iter().chain(in_headers).collect();
    let agrees = |name: &Option<Authority>| {
        name.as_ref().and_then(|name| server::destination(name, Some(destination.port))).as_ref()
            == Some(destination)
    };
    if request.method() == Method::CONNECT || !names.iter().all(agrees) {
        return Err(Refusal::denied("the request is for another host than its connection"));
    }
    // As the program spelt it, since a signature may cover that.
    let authority = names
        .into_iter()
        .flatten()
        .next_back()
        .map_or_else(|| destination.to_string(), |name| name.to_string());
    let url = Uri::builder().scheme(if is_tls { "https" } else { "http" }).authority(authority);
    url.path_and_query(request.uri().path_and_query().map_or("/", |path| path.as_str()))
        .build()
        .map_err(|_| Refusal::denied("its URL is malformed"))
}

/// Only on a private network, or where whoever stored each secret named port 80.
fn may_go_in_the_clear<'a>(
    Route { destination, addresses, .. }: &Route,
    mut secrets: impl Iterator<Item = &'a Secret>,
) -> bool {
    let is_private = !addresses.is_empty() && !addresses.iter().copied().any(is_public);
    is_private
        || secrets.all(|secret| {
            secret.hosts.iter().any(|host| host.reaches(destination) && host.port() == Some(80))
        })
}

fn is_git_fetch<B>(request: &Request<B>) -> bool {
    request.method() == Method::POST
        && request.uri().path().ends_with("/git-upload-pack")
        && request
            .headers()
            .get(hyper::header::CONTENT_TYPE)
            .is_some_and(|kind| kind == "application/x-git-upload-pack-request")
}

fn is_websocket(headers: &HeaderMap) -> bool {
    headers.get(UPGRADE).is_some_and(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

/// No other upgrade is passed on, since requests inside it would go unread.
fn strip_hop_by_hop(headers: &mut HeaderMap, keep_websocket: bool) {
    let wants_trailers = headers.get(TE).is_some_and(|codings| codings == "trailers");
    let listed = headers
        .get_all(CONNECTION)
        .iter()
        .filter_map(|names| names.to_str().ok())
        .flat_map(|names| names.split(','));
    let listed: Vec<String> = listed.map(|name| name.trim().to_owned()).collect();
    listed.iter().map(String::as_str).chain(HOP_BY_HOP).for_each(|name| drop(headers.remove(name)));
    if wants_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if keep_websocket {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
        headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use muster_common::network::Host;

    #[test]
    fn a_key_goes_without_tls_only_to_private_addresses_or_a_named_port_80() {
        let may = |bound_to: &str, addresses: &[&str]| {
            let secret =
                Secret::new("KEY".parse().unwrap(), "value".to_owned(), &[bound_to.to_owned()]).unwrap();
            let destination = Destination { host: Host::parse("example.com").unwrap(), port: 80 };
            let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
            may_go_in_the_clear(&Route { destination, addresses, inside: None }, [&secret].into_iter())
        };
        assert!(may("example.com:*", &["10.0.0.1"]) && may("example.com:80", &["8.8.8.8"]));
        assert!(!may("example.com:*", &["8.8.8.8"]) && !may("example.com:*", &["10.0.0.1", "8.8.8.8"]));
        assert!(!may("example.com:*", &[]));
    }
}
