//! Erases a repository.

use super::Repositories;
use crate::storage::blobs::Key;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::sql;
use crate::storage::freed::{discard_blob, note_freed};
use muster_common::base::ids::{PackId, RepositoryId};

fn repository_named(id: &RepositoryId) -> String {
    format!("repository {id}")
}

impl Repositories {
    /// Its jobs must have been removed.
    pub(crate) async fn erase(&self, id: &RepositoryId) -> StoreResult<()> {
        let packs = "SELECT COALESCE(stored_as, id) FROM shared_packs WHERE repository = $1 AND COALESCE(stored_as, id) <> '' UNION ALL SELECT id FROM private_packs WHERE repository = $1";
        let packs: Vec<PackId> = self.db.all(sql(packs).text(id), |row| row.parsed(0)).await?;
        let now = crate::clock::now();
        let mut statements: Vec<_> =
            packs.iter().flat_map(|pack| discard_blob(&Key::pack(pack), now)).collect();
        statements.push(sql("INSERT INTO discarded_blobs (blob) SELECT blob FROM lfs_objects WHERE repository = $1 ON CONFLICT DO NOTHING").text(id));
        for table in [
            "agent_context",
            "automation_runs",
            "lfs_objects",
            "private_packs",
            "shared_packs",
            "repository_users",
        ] {
            statements.push(sql(format!("DELETE FROM {table} WHERE repository = $1")).text(id));
        }
        let delete = sql(
            "DELETE FROM repositories WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM job_summaries WHERE repository = $1)",
        );
        statements.push(delete.text(id).or_conflict("the repository has just got another job; try again"));
        statements.push(note_freed(&repository_named(id), now));
        self.people.change_rights(None, statements).await?;
        self.people.announce_revocation();
        let (_updating, folder) = (self.updating.lock(id).await, self.cache.join(id.as_str()));
        if folder.exists() {
            tokio::fs::remove_dir_all(folder).await?;
        }
        Ok(())
    }

    pub(crate) async fn is_removed(&self, id: &RepositoryId) -> StoreResult<bool> {
        Ok(self.freed.freed_at(&repository_named(id)).await?.is_some())
    }
}
