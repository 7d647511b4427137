//! The way to a hub through the proxy in `HTTPS_PROXY`. TLS goes through it unopened.

use crate::config::settings::values::{self, Proxy};
use anyhow::{Context, Result};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use tokio::net::TcpStream;
use tower::ServiceExt;

fn variable(name: &str) -> Option<String> {
    [name.to_lowercase(), name.to_owned()]
        .iter()
        .filter_map(|name| std::env::var(name).ok())
        .find(|value| !value.is_empty())
}

/// The proxy's URL, if there is one for that `HOST:PORT`.
pub(crate) fn for_address(address: &str) -> Option<String> {
    variable("HTTPS_PROXY").filter(|_| !is_exempt(address, &variable("NO_PROXY").unwrap_or_default()))
}

fn is_exempt(address: &str, no_proxy: &str) -> bool {
    let Ok(uri) = format!("https://{address}").parse::<tonic::transport::Uri>() else { return false };
    let port = format!(":{}", uri.port_u16().unwrap_or_default());
    // The library knows neither `*.example.com` nor an entry with a port, and people write both.
    let entries =
        no_proxy.split(',').map(|entry| entry.trim().trim_start_matches("*.").trim_end_matches(&port));
    let matcher = Matcher::builder().https("http://proxy.invalid").no(entries.collect::<Vec<_>>().join(","));
    crate::network::is_loopback(uri.host().unwrap_or_default().trim_matches(['[', ']']))
        || matcher.build().intercept(&uri).is_none()
}

pub(crate) async fn tunnel(url: &str, address: &str) -> Result<TcpStream> {
    let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let Proxy { address: proxy, authorization } = values::proxy(&url)?;
    let mut tunnel = Tunnel::new(format!("http://{proxy}").parse()?, HttpConnector::new());
    if let Some(login) = authorization {
        tunnel = tunnel.with_auth(login.parse()?);
    }
    let opened = tunnel.oneshot(format!("https://{address}").parse()?).await;
    Ok(opened.with_context(|| format!("the proxy at {proxy} made no tunnel"))?.into_inner())
}

#[cfg(test)]
mod tests {
    #[test]
    fn loopback_and_what_no_proxy_lists_are_dialled_directly() {
        for (address, no_proxy, is_exempt) in [
            ("hub.example.com:7411", "", false),
            ("hub.example.com:7411", "other, .Example.com", true),
            ("hub.example.com:7411", "ample.com", false),
            ("hub.example.com:7411", "*", true),
            ("10.0.0.1:7411", "10.0.0.1:7411", true),
            ("[::1]:7411", "", true),
            ("10.0.0.1:7411", "10.0.0.0/8", true),
            ("hub.example.com:7411", "*.example.com", true),
        ] {
            assert_eq!(super::is_exempt(address, no_proxy), is_exempt, "{address} with {no_proxy}");
        }
    }
}
