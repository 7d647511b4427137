//! The hub's HTTP side: the web console, and the checks that every request passes.

mod admin;
mod assets;
mod changes;
mod compare;
mod form;
mod guard;
mod job;
mod jobs;
mod listener;
mod live;
mod log;
mod nodes;
mod overview;
mod problem;
mod routes;
mod session;
mod submit;
mod view;

pub(crate) use listener::{Listener, Site, bind};
pub(crate) use session::new_link;

use crate::Hub;
use crate::api::grpc::Services;
use axum::Router;
use hyper_util::rt::{TokioIo, TokioTimer};
use std::net::IpAddr;
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncWrite};
use tower::ServiceExt;

/// In the extensions of every request: the connection that it came by.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    /// Behind a reverse proxy, the proxy's.
    pub address: IpAddr,
    /// The hub's own address. A tunnel has none.
    reached: Option<IpAddr>,
}

/// A handler takes `State<Services>`, and calls it with a [`crate::access::http::Visitor`]'s requests.
fn router(hub: Arc<Hub>) -> Router {
    let services = Services(hub);
    Router::new()
        .merge(routes::console(&services))
        .merge(crate::api::rest::routes())
        .layer(axum::middleware::from_fn_with_state(services.clone(), guard::check_host))
        .with_state(services)
}

pub(crate) async fn serve_tunnel(hub: Arc<Hub>, stream: tokio::io::DuplexStream, address: IpAddr) {
    serve_connection(router(hub), stream, Origin { address, reached: None }).await;
}

async fn serve_connection(router: Router, stream: impl AsyncRead + AsyncWrite + Unpin, origin: Origin) {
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
