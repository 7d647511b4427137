//! Finds the private packs and the Git LFS objects that nothing needs.

use super::rows::IS_KEPT;
use super::{Repositories, blocking};
use crate::storage::blobs::Key;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::sql;
use crate::storage::freed::discard_blob;
use jiff::Timestamp;
use muster_common::Error;
use muster_common::base::ids::{LfsId, PackId, RepositoryId};
use muster_common::git::lfs::Pointer;
use muster_common::git::objects;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use tokio::io::AsyncReadExt;

/// As its `used_at`, for an object that stays as long as its repository does.
pub(super) const FOR_GOOD: i64 = i64::MAX;

/// One that has not been freed.
pub(crate) struct PrivatePack {
    pub id: PackId,
    pub repository: RepositoryId,
    pub base: Option<PackId>,
    pub is_snapshot: bool,
    pub added_at: i64,
}

fn pointers_in(folder: &Path) -> anyhow::Result<BTreeSet<LfsId>> {
    let (repository, mut ids) = (objects::view(&[folder])?, Vec::new());
    repository.odb()?.foreach(|id| {
        ids.push(*id);
        true
    })?;
    let pointers = ids.into_iter().filter_map(|id| Pointer::in_blob(&repository, id).transpose());
    pointers.map(|pointer| Ok(pointer?.object)).collect()
}

impl Repositories {
    /// Newest first.
    pub(crate) async fn private_packs(&self) -> StoreResult<Vec<PrivatePack>> {
        let query = format!(
            "SELECT id, repository, base, snapshot_commit, added_at FROM private_packs WHERE {IS_KEPT} ORDER BY added_at DESC"
        );
        let pack = |row: &crate::storage::db::engine::Row| {
            let (base, is_snapshot) = (
                row.get::<Option<String>>(2)?.and_then(|base| base.parse().ok()),
                row.get::<Option<String>>(3)?.is_some(),
            );
            Ok(PrivatePack {
                id: row.parsed(0)?,
                repository: row.parsed(1)?,
                base,
                is_snapshot,
                added_at: row.get(4)?,
            })
        };
        self.db.all(sql(query), pack).await
    }

    /// Those that no commit of the repository points to, nor one of these packs, and that nobody has asked for lately.
    pub(crate) async fn unneeded_lfs(
        &self,
        id: &RepositoryId,
        packs: &[&PrivatePack],
        before: Timestamp,
    ) -> Result<Vec<(LfsId, Key)>, Error> {
        let query = sql("SELECT sha256, blob FROM lfs_objects WHERE repository = $1 AND used_at < $2")
            .text(id)
            .integer(before.as_millisecond());
        let mut left = BTreeMap::<LfsId, String>::from_iter(
            self.db.all(query, |row| Ok((row.parsed(0)?, row.get(1)?))).await?,
        );
        let mut for_good = BTreeSet::new();
        for (object, blob) in &left {
            // A list of tags is stored in the same way, and is named by jobs and schedules.
            let mut start = Vec::new();
            self.blobs
                .reader(&Key(blob.clone()))
                .await?
                .take(41)
                .read_to_end(&mut start)
                .await
                .map_err(crate::storage::db::StoreError::from)?;
            for_good.extend(
                start
                    .get(40)
                    .filter(|byte| **byte == b' ' && start[..40].iter().all(u8::is_ascii_hexdigit))
                    .map(|_| object.clone()),
            );
        }
        if left.len() > for_good.len() {
            let shared = self.cache(id).await?.0.objects;
            for_good.extend(blocking(move || pointers_in(&shared)).await?);
        }
        let keep = || {
            sql("UPDATE lfs_objects SET used_at = $1 WHERE repository = $2 AND sha256 = $3")
                .integer(FOR_GOOD)
                .text(id)
        };
        let kept = Vec::from_iter(
            left.extract_if(.., |object, _| for_good.contains(object)).map(|(object, _)| keep().text(object)),
        );
        if !kept.is_empty() {
            self.db.write(kept).await?;
        }
        // A result may have deltas against its job's snapshot.
        let snapshots = Vec::from_iter(packs.iter().filter(|pack| pack.is_snapshot).map(|pack| &pack.id));
        for pack in packs {
            if left.is_empty() {
                break;
            }
            let objects = match self.private_objects(id, &[&pack.id]).await {
                Ok(objects) => objects,
                Err(_) => self.private_objects(id, &[&snapshots[..], &[&pack.id]].concat()).await?,
            };
            let pointed = blocking(move || pointers_in(&objects.alone()?)).await?;
            left.retain(|object, _| !pointed.contains(object));
        }
        Ok(left.into_iter().map(|(object, blob)| (object, Key(blob))).collect())
    }

    /// Returns false if somebody has asked for it since.
    pub(crate) async fn free_lfs(
        &self,
        id: &RepositoryId,
        object: &LfsId,
        blob: &Key,
        before: Timestamp,
    ) -> StoreResult<bool> {
        let delete = sql("DELETE FROM lfs_objects WHERE repository = $1 AND sha256 = $2 AND used_at < $3");
        let delete =
            delete.text(id).text(object).integer(before.as_millisecond()).or_conflict("it is in use");
        match self
            .db
            .write([delete].into_iter().chain(discard_blob(blob, crate::clock::now())).collect())
            .await
        {
            Err(crate::storage::db::StoreError::Conflict(_)) => Ok(false),
            written => written.map(|()| true),
        }
    }
}
