//! Sign-in links for the web console, and the tunnel that reaches it from other machines.

use super::{Outgoing, outgoing, service};
use crate::access::{Action, Actor, Items, Resource, authorize};
use crate::api::Hub;
use crate::api::http::{self, Origin};
use muster_common::git::transfer;
use muster_common::{Error, Result};
use muster_proto::v1::{CreateLinkRequest, SignInLink, TunnelBytes, console_server};
use std::sync::Arc;
use tokio::io::AsyncWriteExt;
use tokio_stream::StreamExt;
use tonic::Streaming;

const TUNNEL_BUFFER: usize = 64 * 1024;

service!(console_server::Console, |hub, caller| {
    type TunnelStream = TunnelBytes;
    fn create_link(request: CreateLinkRequest) -> SignInLink = create_link(hub, caller, request.job).await?;
    fn tunnel(bytes: Streaming<TunnelBytes>) -> Outgoing<TunnelBytes> = outgoing(tunnel(hub, caller, bytes)?);
});

async fn create_link(hub: &Hub, caller: &Actor, job: Option<String>) -> Result<SignInLink> {
    let page = async {
        let Some(prefix) = job else { return Ok("/".to_owned()) };
        Ok(format!("/jobs/{}", hub.jobs.get(caller, &prefix).await?.id))
    };
    let (secret, expires_at) = hub.access.create_link(caller, page).await?;
    Ok(SignInLink {
        url: hub.console.url.clone(),
        path: format!("/sign-in/{secret}"),
        expires_at: expires_at.as_millisecond(),
        loopback: hub.settings.console_url.is_none().then(|| hub.console.bound.to_string()),
        caller_is_local: caller.request.address.to_canonical().is_loopback(),
    })
}

fn tunnel(
    hub: &Arc<Hub>,
    caller: &Actor,
    mut incoming: Streaming<TunnelBytes>,
) -> Result<Items<TunnelBytes>> {
    authorize(caller, Action::OpenConsole, Resource::Hub)?;
    let (ours, theirs) = tokio::io::duplex(TUNNEL_BUFFER);
    let (reader, mut writer) = tokio::io::split(ours);
    let origin = Origin { address: caller.request.address, reached: None };
    tokio::spawn(http::serve_connection(crate::api::router(hub.clone()), theirs, origin));
    tokio::spawn(async move {
        while let Some(Ok(bytes)) = incoming.next().await
            && writer.write_all(&bytes.data).await.is_ok()
        {}
        let _ = writer.shutdown().await;
    });
    let broken = |error: std::io::Error| Error::aborted(error.to_string());
    caller.stream(transfer::pieces(reader).map(move |data| Ok(TunnelBytes { data: data.map_err(broken)? })))
}
