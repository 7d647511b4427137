//! Moves Git LFS objects between the hub and this node.

use super::mirror::{HubLink, Mirrors};
use crate::base::folders;
use anyhow::Result;
use muster_common::base::ids::{AttemptId, LfsId, RepositoryId};
use muster_common::base::wire;
use muster_common::git::lfs::{self, LfsReceiver, MAX_OBJECTS_IN_A_REQUEST};
use muster_proto::v1::{Attempt, LfsRequest, PutLfsRequest};
use std::path::{Path, PathBuf};
use tokio_stream::StreamExt;
use tonic::Status;

impl Mirrors {
    /// Fetches those of the objects that the node lacks and the hub has. Jobs that start together share one transfer.
    /// If the hub is at fault, the error is a [`Status`].
    pub(crate) async fn fetch_lfs(
        &self,
        hub: &HubLink,
        attempt: &AttemptId,
        repository: &RepositoryId,
        objects: &[LfsId],
    ) -> Result<()> {
        let folder = self.lfs_objects(repository);
        let _updating = self.lock(&folder).await;
        let lacking: Vec<_> =
            objects.iter().filter(|object| !folder.join(object.as_str()).exists()).collect();
        for objects in lacking.chunks(MAX_OBJECTS_IN_A_REQUEST) {
            let request = LfsRequest {
                attempt: Some(attempt.into()),
                objects: wire::strings(objects),
                repository: Some(repository.to_string()),
            };
            let mut arrivals = LfsReceiver::new(hub.clone().fetch_lfs(request).await?.into_inner());
            while let Some((object, file)) = arrivals.next(&self.scratch).await? {
                folders::set_mode(&file, 0o444)?;
                tokio::fs::File::open(&file).await?.sync_all().await?;
                file.persist(folder.join(object.as_str()))?;
            }
        }
        Ok(())
    }
}

/// Where a collection leaves the objects that go with its pack.
pub(super) fn beside(pack: &Path) -> PathBuf {
    pack.with_extension("lfs")
}

/// Sends the hub what it lacks of the objects that go with a collection's pack.
pub(crate) async fn send_lfs(hub: &HubLink, attempt: &Attempt, pack: &Path) -> Result<(), Status> {
    // A checkpoint that is passed on unchanged has sent its own already.
    if !beside(pack).exists() {
        return Ok(());
    }
    let files = folders::entries(&beside(pack))
        .map_err(|error| Status::data_loss(format!("its Git LFS objects cannot be read: {error}")))?;
    let named = |file: PathBuf| Some((file.file_name()?.to_str()?.parse::<LfsId>().ok()?, file));
    let files: Vec<_> = files.into_iter().filter_map(named).collect();
    for files in files.chunks(MAX_OBJECTS_IN_A_REQUEST) {
        let objects = wire::strings(files.iter().map(|(object, _)| object));
        let found = hub
            .clone()
            .find_lfs(LfsRequest { attempt: Some(attempt.clone()), objects, repository: None })
            .await?;
        let found = found.into_inner().objects;
        let lacking = files.iter().filter(|(object, _)| !found.iter().any(|found| found == object.as_str()));
        let chunks = lfs::outgoing(lacking.cloned().collect());
        let first = tokio_stream::once(PutLfsRequest { attempt: Some(attempt.clone()), chunk: None });
        let rest = chunks.map(|chunk| PutLfsRequest { attempt: None, chunk: Some(chunk) });
        hub.clone().put_lfs(first.chain(rest)).await?;
    }
    Ok(())
}
