//! How large a repository may grow.

use super::Repositories;
use bytesize::ByteSize;
use muster_common::Error;
use muster_common::base::disk;
use muster_common::base::ids::RepositoryId;

impl Repositories {
    /// How many more bytes of packs the repository may take.
    pub(crate) async fn room(&self, id: &RepositoryId) -> Result<u64, Error> {
        let (cache, _) = self.cache(id).await?;
        self.room_beside(id, &cache.objects).await
    }

    /// Snapshots count too, until they are freed.
    pub(super) async fn room_beside(
        &self,
        id: &RepositoryId,
        objects: &std::path::Path,
    ) -> Result<u64, Error> {
        let query = "SELECT CAST(COALESCE(SUM(bytes), 0) AS BIGINT) FROM private_packs WHERE repository = $1 AND snapshot_commit IS NOT NULL AND";
        let snapshots = self
            .db
            .total(crate::storage::db::engine::sql(query).text(id).then(super::rows::IS_KEPT), |row| {
                row.number::<u64>(0)
            })
            .await?;
        Ok(self.settings.max_repository_size.saturating_sub(disk::size_of(objects) + snapshots))
    }

    pub(crate) fn too_large(&self, more: ByteSize) -> Error {
        Error::refused(format!(
            "{more} more would take the repository past the hub's `max_repository_size` of {}",
            ByteSize(self.settings.max_repository_size)
        ))
        .hint("run the job from a shallow clone, or have an admin free old snapshots with `muster gc` or raise that")
    }
}
