//! Keeps other sites from using a browser against the hub: the Host and Origin checks, and the headers of every answer.

use super::Origin;
use crate::api::Hub;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use std::net::IpAddr;
use std::sync::Arc;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; media-src 'self'; \
                      connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

const HEADERS: [(HeaderName, &str); 6] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    // With `no-referrer`, browsers would send a form's origin as `null`.
    (header::REFERRER_POLICY, "same-origin"),
    (header::CACHE_CONTROL, "no-store"),
    (HeaderName::from_static("cross-origin-opener-policy"), "same-origin"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
];

pub(in crate::api) fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

fn name_in(authority: &str) -> Option<String> {
    Some(authority.parse::<Authority>().ok()?.host().to_lowercase())
}

/// Whoever owns another name could point it at this machine, and then read the answers.
fn is_own_host(host: &str, declared_url: Option<&str>, reached: Option<IpAddr>) -> bool {
    let Some(name) = name_in(host).filter(|_| !host.contains('@')) else { return false };
    let is_own = |ip: IpAddr| ip.is_loopback() || reached.is_some_and(|reached| reached.to_canonical() == ip);
    name == "localhost"
        || name.trim_matches(['[', ']']).parse().is_ok_and(is_own)
        || declared_url.and_then(|url| name_in(url.strip_prefix("https://")?)) == Some(name)
}

fn is_named_in(url: &str, host: &str) -> bool {
    name_in(host) == url.strip_prefix("https://").and_then(name_in)
}

/// The console's address as this request's browser knows it. A reverse proxy may have replaced the Host header.
pub(in crate::api) fn own_origin(hub: &Hub, headers: &HeaderMap) -> String {
    let host = text(headers, header::HOST).unwrap_or_default();
    let is_proxied =
        ["x-forwarded-proto", "x-forwarded-for", "forwarded"].iter().any(|name| headers.contains_key(*name));
    match &hub.settings.console_url {
        Some(url) if is_proxied || is_named_in(url, host) => url.clone(),
        _ => format!("http://{host}"),
    }
}

/// SameSite is not enough: every port of a host is the same site.
pub(in crate::api) fn is_from_own_page(hub: &Hub, headers: &HeaderMap) -> bool {
    let (origin, host) = (text(headers, header::ORIGIN), text(headers, header::HOST).unwrap_or_default());
    // A proxy may have taken the port out of the Host header, so `console_url` has the last word on its own name.
    let is_declared = hub.settings.console_url.as_ref().is_some_and(|url| is_named_in(url, host));
    let by_host = (!is_declared).then(|| format!("https://{host}"));
    let own = [Some(own_origin(hub, headers)), by_host, hub.settings.console_url.clone()];
    own.iter().flatten().any(|own| origin == Some(own.as_str()))
}

pub(in crate::api) async fn check_host(
    State(hub): State<Arc<Hub>>,
    request: Request,
    next: Next,
) -> Response {
    let reached = request.extensions().get::<Origin>().and_then(|origin| origin.reached);
    let host = text(request.headers(), header::HOST).unwrap_or_default();
    let mut response = if is_own_host(host, hub.settings.console_url.as_deref(), reached) {
        next.run(request).await
    } else {
        let why = "This hub does not answer to that host name. If it should, set its `console_url`.\n";
        (StatusCode::FORBIDDEN, why).into_response()
    };
    for (name, value) in HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hubs_own_names_and_addresses_pass() {
        let passes = |host| is_own_host(host, Some("https://hub.example.com"), "192.0.2.1".parse().ok());
        for host in ["localhost:80", "127.0.0.1:7412", "[::1]:1", "HUB.example.com", "192.0.2.1:7412"] {
            assert!(passes(host), "{host}");
        }
        for host in
            ["", "example.com", "localhost.example.com", "127.0.0.1.example.com", "192.0.2.2", "a@localhost"]
        {
            assert!(!passes(host), "{host}");
        }
    }
}
