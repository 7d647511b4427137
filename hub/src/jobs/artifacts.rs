//! Reading a job's artifacts and the logs of its services. Whoever may read its log may read these.

use crate::access::{Action, Actor, Items};
use crate::fleet::JobStore;
use crate::storage::blobs::{Blobs, Key};
use crate::storage::db::StoreError;
use crate::storage::freed::Freed;
use muster_common::Error;
use muster_common::git::transfer;
use muster_common::job::artifact::Artifact;
use std::ops::Range;
use tokio::io::AsyncReadExt;
use tokio_stream::StreamExt;

pub(crate) struct Artifacts {
    pub store: JobStore,
    pub blobs: Blobs,
    pub freed: Freed,
}

impl Artifacts {
    /// The first one that is wanted, with those of its bytes that are in the range.
    pub(crate) async fn read(
        &self,
        caller: &Actor,
        id: &str,
        is_wanted: impl Fn(&Artifact) -> bool,
        range: Range<u64>,
    ) -> Result<(Artifact, Items<Vec<u8>>), Error> {
        let record = self.store.job_for(caller, Action::ReadJob, id).await?;
        let found = record.job.artifacts.iter().find(|artifact| is_wanted(artifact));
        let found = found.and_then(|artifact| {
            Some((artifact.clone(), Key(record.artifact_blobs.get(&artifact.sha256)?.clone())))
        });
        let (artifact, key) =
            found.ok_or_else(|| Error::not_found(format!("job {} has no such artifact", record.job.id)))?;
        self.freed.check_kept(&key, "this artifact").await?;
        let mut reader = self.blobs.reader(&key).await?;
        tokio::io::copy(&mut (&mut reader).take(range.start), &mut tokio::io::sink())
            .await
            .map_err(StoreError::from)?;
        let pieces = transfer::pieces(reader.take(range.end.saturating_sub(range.start)));
        Ok((artifact, caller.stream(pieces.map(|piece| Ok(piece.map_err(StoreError::from)?)))?))
    }
}
