//! Git LFS objects. A repository has each once, and only somebody who knows an object's hash can ask for it.

use super::Repositories;
use crate::storage::blobs::Key;
use crate::storage::db::StoreError;
use bytesize::ByteSize;
use muster_common::base::ids::{LfsId, RepositoryId};
use muster_common::git::lfs::{self, LfsReceiver};
use muster_common::{Error, require};
use muster_proto::v1::LfsChunk;
use std::sync::Arc;
use tempfile::TempPath;
use tokio_stream::{Stream, StreamExt};

impl Repositories {
    pub(crate) async fn has_lfs(&self, id: &RepositoryId, object: &LfsId) -> Result<bool, Error> {
        Ok(self.lfs_blob(id, object).await?.is_some())
    }

    /// Each object is on disk before the next is read, so a transfer that breaks off keeps what has arrived.
    pub(crate) async fn receive_lfs(
        &self,
        id: &RepositoryId,
        chunks: impl Stream<Item = Result<LfsChunk, Error>> + Unpin,
    ) -> Result<(), Error> {
        let blame = |error: anyhow::Error| match error.downcast::<Error>() {
            Ok(error) => error,
            Err(error) if error.is::<std::io::Error>() => StoreError::failed(error).into(),
            Err(error) => Error::invalid(error.to_string()),
        };
        let mut size = 0;
        let chunks = chunks.map(|chunk| {
            let chunk = chunk?;
            size += chunk.data.len() as u64;
            require!(
                size <= self.settings.max_repository_size,
                "its Git LFS objects exceed the hub's `max_repository_size` of {}",
                ByteSize(self.settings.max_repository_size)
            );
            Ok::<_, Error>(chunk)
        });
        let (mut arrivals, folder) = (LfsReceiver::new(chunks), self.blobs.incoming());
        while let Some((object, file)) = arrivals.next(&folder).await.map_err(blame)? {
            self.add_lfs(id, &object, file).await?;
        }
        Ok(())
    }

    /// The caller has checked the file's hash.
    pub(super) async fn add_lfs(
        &self,
        id: &RepositoryId,
        object: &LfsId,
        file: TempPath,
    ) -> Result<(), Error> {
        let _adding = self.opening.lock(&format!("lfs:{id}/{object}")).await;
        if !self.has_lfs(id, object).await? {
            let key = Key::new_lfs_object();
            self.blobs.put_file(&key, file).await?;
            self.add_lfs_object(id, object, &key.0).await?;
        }
        Ok(())
    }

    /// Those of the objects that the repository has.
    pub(crate) fn lfs_chunks(
        self: &Arc<Self>,
        id: RepositoryId,
        objects: Vec<LfsId>,
    ) -> impl Stream<Item = Result<LfsChunk, Error>> + use<> {
        let repositories = self.clone();
        async_stream::try_stream! {
            for object in objects {
                let Some(blob) = repositories.lfs_blob(&id, &object).await? else { continue };
                for await chunk in lfs::chunks(object, repositories.blobs.reader(&Key(blob)).await?) {
                    yield chunk.map_err(StoreError::from)?;
                }
            }
        }
    }
}
