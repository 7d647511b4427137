//! Gets an attempt's report to the hub, however long the hub is away.

use super::uploader::Uploader;
use crate::base::hub_client::HubClient;
use muster_common::base::backoff::Backoff;
use muster_common::client::connect;
use muster_common::git::transfer;
use muster_proto::v1::{FinishRequest, Report};
use std::path::Path;
use tokio_stream::StreamExt;
use tonic::Code;

pub(super) enum Refusal {
    BadResult(String),
    /// The attempt is stale, or the node is revoked.
    NotOurs(String),
    /// The hub has no such job, as when it was restored from an earlier backup.
    Unknown,
}

/// Whatever the uploader has not sent goes along.
pub(super) async fn report(
    hub: &HubClient,
    report: &Report,
    pack: Option<&Path>,
    mut uploader: Option<&mut Uploader<'_>>,
) -> Result<(), Refusal> {
    let attempt = &report.attempt.clone().unwrap_or_default();
    let mut backoff = Backoff::default();
    loop {
        let size = pack.and_then(|pack| pack.metadata().ok()).map_or(0, |pack| pack.len());
        let rest = match uploader.as_deref().map(Uploader::rest).transpose() {
            Ok(rest) => rest.unwrap_or_default(),
            Err(error) => {
                tracing::warn!(%error, "cannot read the end of a log");
                backoff.pause().await;
                continue;
            }
        };
        let first = tokio_stream::once(FinishRequest { report: Some(report.clone()), size, ..rest });
        let mut hub = hub.link();
        let answer = match pack {
            Some(pack) => {
                let file = tokio::fs::File::open(pack)
                    .await
                    .map_err(|error| Refusal::BadResult(error.to_string()))?;
                let data = transfer::outgoing(file).map(|data| FinishRequest { data, ..Default::default() });
                match crate::workspace::worktree::send_lfs(&hub, attempt, pack).await {
                    Ok(()) => hub.finish(first.chain(data)).await,
                    Err(status) => Err(status),
                }
            }
            None => hub.finish(first).await,
        };
        let Err(status) = answer else { return Ok(()) };
        match status.code() {
            _ if connect::is_transient(&status) => backoff.pause().await,
            Code::OutOfRange if let Some(uploader) = &mut uploader => {
                backoff.pause().await;
                uploader.start_over().await;
            }
            Code::AlreadyExists => return Ok(()),
            Code::NotFound => return Err(Refusal::Unknown),
            Code::PermissionDenied | Code::Unauthenticated => {
                return Err(Refusal::NotOurs(status.message().to_owned()));
            }
            _ => return Err(Refusal::BadResult(status.message().to_owned())),
        }
    }
}
