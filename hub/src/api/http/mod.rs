//! What the JSON API and the console share: the port, the checks of every request, and its place in logs and metrics.

pub(super) mod guard;
mod listener;
pub(super) mod observe;

pub(crate) use listener::{Listener, Site, bind};

use crate::access::RequestInfo;
use axum::Router;
use axum::http::Extensions;
use hyper_util::rt::{TokioIo, TokioTimer};
use muster_common::fleet::audit::Via;
use muster_common::{Error, Result};
use std::net::IpAddr;
use tokio::io::{AsyncRead, AsyncWrite};
use tower::ServiceExt;

/// The connection that a request came by. It is in the extensions of every request.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    /// Behind a reverse proxy, this is the proxy's.
    pub address: IpAddr,
    /// The hub's own address. A tunnel has none.
    pub reached: Option<IpAddr>,
}

pub(super) fn request_info(extensions: &Extensions, via: Via) -> Result<RequestInfo> {
    let origin = extensions.get::<Origin>().ok_or_else(|| Error::internal("the call has no origin"))?;
    Ok(RequestInfo { id: observe::request_id(extensions), via, address: origin.address })
}

pub(crate) async fn serve_connection(
    router: Router,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    origin: Origin,
) {
    let service = hyper::service::service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(origin);
        router.clone().oneshot(request)
    });
    // With a timer, hyper closes a connection that sends no request for 30 seconds.
    let mut http = hyper::server::conn::http1::Builder::new();
    if let Err(error) = http.timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service).await {
        tracing::debug!(address = %origin.address, %error, "an HTTP connection broke off");
    }
}
