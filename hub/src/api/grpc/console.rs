//! Sign-in links for the web console, and the tunnel that reaches it from other machines.

use super::{Answer, Items, Services, address_of};
use crate::access::Action;
use crate::api::console;
use crate::storage::store::StoreError;
use muster_common::git::transfer;
use muster_proto::v1::{CreateLinkRequest, SignInLink, TunnelBytes, console_server::Console};
use tokio::io::AsyncWriteExt;
use tokio_stream::StreamExt;
use tonic::{Request, Response, Streaming};

const TUNNEL_BUFFER: usize = 64 * 1024;

#[tonic::async_trait]
impl Console for Services {
    type TunnelStream = Items<TunnelBytes>;

    async fn create_link(&self, request: Request<CreateLinkRequest>) -> Answer<SignInLink> {
        let caller_is_local = address_of(&request)?.to_canonical().is_loopback();
        self.audited(Action::OpenConsole, request, |caller, request| async move {
            let page = match request.job {
                Some(prefix) => {
                    format!("/jobs/{}", self.job_for(&caller, Action::ReadJob, &prefix).await?.job.id)
                }
                None => "/".to_owned(),
            };
            let (path, expires_at) = console::new_link(self, &caller.key.sha256, &page).await?;
            Ok(Response::new(SignInLink {
                url: self.console.url.clone(),
                path,
                expires_at: expires_at.as_millisecond(),
                loopback: self.settings.console_url.is_none().then(|| self.console.bound.to_string()),
                caller_is_local,
            }))
        })
        .await
    }

    async fn tunnel(&self, request: Request<Streaming<TunnelBytes>>) -> Answer<Items<TunnelBytes>> {
        let address = address_of(&request)?;
        let (caller, mut incoming) = self.admit(request, Action::OpenConsole).await?;
        let (ours, theirs) = tokio::io::duplex(TUNNEL_BUFFER);
        let (reader, mut writer) = tokio::io::split(ours);
        tokio::spawn(console::serve_tunnel(self.0.clone(), theirs, address));
        tokio::spawn(async move {
            while let Some(Ok(bytes)) = incoming.next().await
                && writer.write_all(&bytes.data).await.is_ok()
            {}
            let _ = writer.shutdown().await;
        });
        let outgoing =
            transfer::pieces(reader).map(|data| Ok(TunnelBytes { data: data.map_err(StoreError::from)? }));
        self.streamed(caller, outgoing)
    }
}
