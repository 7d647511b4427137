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
        Ok(self.room_beside(&cache.objects))
    }

    pub(super) fn room_beside(&self, objects: &std::path::Path) -> u64 {
        self.settings.max_repository_size.saturating_sub(disk::size_of(objects))
    }

    pub(crate) fn too_large(&self, more: ByteSize) -> Error {
        Error::refused(format!(
            "{more} more would take the repository past the hub's `max_repository_size` of {}",
            ByteSize(self.settings.max_repository_size)
        ))
        .hint("run the job from a shallow clone, or have an admin raise that")
    }
}
