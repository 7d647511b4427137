//! Keeps a repository's packs few, in the blob store and in the hub's cache, however many commits are sent one by one.
//!
//! A merged pack takes the place of the last of those that it holds. The rows of the others stay, since jobs and nodes
//! name them.

use super::{Repositories, blocking};
use crate::background::Task;
use crate::storage::blobs::Key;
use crate::storage::db::engine::sql;
use crate::storage::freed::discard_blob;
use muster_common::Error;
use muster_common::base::ids::{PackId, RepositoryId};
use muster_common::git::{compact, objects, pack_file};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;
use tempfile::NamedTempFile;

/// The repositories that have gained a pack.
#[derive(Default)]
pub(super) struct Grown {
    repositories: parking_lot::Mutex<BTreeSet<RepositoryId>>,
    changed: tokio::sync::Notify,
}

impl Grown {
    pub(super) fn add(&self, id: &RepositoryId) {
        self.repositories.lock().insert(id.clone());
        self.changed.notify_one();
    }
}

pub(crate) struct Compactor(pub Arc<Repositories>);

impl Task for Compactor {
    async fn run_once(&mut self) -> Result<Duration, Error> {
        let grown = std::mem::take(&mut *self.0.grown.repositories.lock());
        for id in grown {
            if let Err(error) = self.0.compact(&id).await {
                tracing::warn!(repository = %id, "cannot merge its packs: {error}");
            }
        }
        Ok(Duration::MAX)
    }

    async fn woken(&mut self) {
        self.0.grown.changed.notified().await;
    }
}

impl Repositories {
    pub(crate) async fn compact(&self, id: &RepositoryId) -> Result<(), Error> {
        let _alone = self.opening.lock(&format!("compacting:{id}")).await;
        let Some(newest) = self.newest_shared_pack(id).await? else { return Ok(()) };
        let (mut stored, mut sizes) = (self.shared_packs_after(id, None, &newest.id).await?, Vec::new());
        if stored.len() <= compact::MAX_PACKS
            && !compact::is_due(&self.cache.join(id.as_str()).join("objects"))
        {
            return Ok(());
        }
        let cache = self.cache(id).await?.0.objects;
        let (objects, scratch) = (cache.clone(), self.scratch.clone());
        blocking(move || compact::folder(&objects, &scratch)).await?;

        for pack in stored.iter().rev() {
            sizes.push(self.blobs.size(&Key::pack(&pack.blob)).await?);
        }
        let (merged, mut ids) =
            (stored.split_off(stored.len() - compact::how_many_to_merge(&sizes)), BTreeSet::new());
        let Some(last) = merged.last() else { return Ok(()) };
        for pack in &merged {
            let (file, work, cache) =
                (self.blobs.local_file(&Key::pack(&pack.blob)).await?, self.scratch()?, cache.clone());
            let list = move || {
                objects::index_pack(file.as_ref(), work.path(), &[&cache])
                    .and_then(|()| compact::ids_in(&pack_file::indexes_in(work.path())))
            };
            ids.extend(blocking(list).await?);
        }
        let (work, incoming) = (self.scratch()?, self.blobs.incoming());
        let file = blocking(move || {
            let (file, path) = NamedTempFile::new_in(incoming)?.into_parts();
            compact::write_pack(&cache, ids.clone(), &work.path().join("git"), &file)?;
            // The packs that it replaces are the only lasting copy, so it is read back first.
            objects::index_pack(&path, work.path(), &[])?;
            anyhow::ensure!(
                compact::ids_in(&pack_file::indexes_in(work.path()))? == ids,
                "the merged pack holds other objects"
            );
            Ok(path)
        });
        let (file, blob, now) = (file.await?, PackId::random(), crate::clock::now());
        self.blobs.put_file(&Key::pack(&blob), file).await?;
        let mut statements = Vec::new();
        for pack in &merged {
            let update = sql("UPDATE shared_packs SET stored_as = $2 WHERE id = $1").text(&pack.id);
            statements.push(
                update
                    .text(if pack.id == last.id { blob.as_str() } else { "" })
                    .or_conflict(super::rows::REMOVED),
            );
            statements.extend(discard_blob(&Key::pack(&pack.blob), now));
        }
        if let Err(error) = self.db.write(statements).await {
            // After any other failure the rows may name it.
            if matches!(error, crate::storage::db::StoreError::Conflict(_)) {
                self.blobs.remove_unless_pinned(&[Key::pack(&blob)]).await?;
            }
            return Err(error.into());
        }
        Ok(self.freed.remove_discarded().await.map(drop)?)
    }
}
