//! Erasing the rows of jobs and repositories.

use crate::access::ownership::Ownership;
use crate::repos::retention_rows::{discard_blob, discard_log, note_freed};
use crate::storage::blobs::Key;
use crate::storage::store::engine::{Readers, sql};
use crate::storage::store::{Store, StoreError, StoreResult, events};
use jiff::Timestamp;
use muster_common::base::ids::{JobId, PackId, RepositoryId};
use muster_proto::v1::{JobRemoved, event::Status};

/// The tables whose rows name their job in the column `job`, and say something of what it did.
const TABLES_BY_JOB: [&str; 4] = ["egress", "receipts", "publications", "collected"];

fn repository_named(id: &RepositoryId) -> String {
    format!("repository {id}")
}

impl Store {
    /// What the jobs spent stays, since it counts towards the day's budget.
    pub(crate) async fn remove_jobs(&self, jobs: &[(JobId, Ownership)], blobs: &[Key]) -> StoreResult<()> {
        let (mut statements, mut news, now) =
            (self.blank_events_of(jobs).await?, Vec::new(), Timestamp::now());
        for (id, Ownership { owner, repository, since }) in jobs {
            statements.extend([
                sql("DELETE FROM job_summaries WHERE sequence = (SELECT sequence FROM jobs WHERE id = $1)").text(id),
                sql("DELETE FROM jobs WHERE id = $1 AND NOT active").text(id).or_conflict(format!("job {id} has just changed; try again")),
                sql("INSERT INTO removed_jobs (id, submitter, repository, submitted_at) VALUES ($1, $2, $3, $4)")
                    .text(id).text(owner).optional_text(repository.as_ref()).integer(*since),
            ]);
            statements.extend(discard_log(id));
            statements.extend(
                TABLES_BY_JOB.map(|table| sql(format!("DELETE FROM {table} WHERE job = $1")).text(id)),
            );
            news.push(Status::JobRemoved(JobRemoved { id: id.to_string(), submitter: owner.to_string() }));
        }
        statements.extend(blobs.iter().flat_map(|key| discard_blob(key, now)));
        statements.extend(events::insert(news));
        self.write_with_audit(statements).await?;
        self.events_written.send_replace(());
        Ok(())
    }

    pub(crate) async fn is_job_removed(&self, id: &JobId) -> StoreResult<bool> {
        Ok(self
            .readers
            .one(sql("SELECT 1 FROM removed_jobs WHERE id = $1").text(id), |_| Ok(()))
            .await?
            .is_some())
    }

    /// Its jobs must have been removed.
    pub(crate) async fn remove_repository(&self, id: &RepositoryId) -> StoreResult<()> {
        let packs = "SELECT id FROM shared_packs WHERE repository = $1 UNION ALL SELECT id FROM private_packs WHERE repository = $1";
        let packs: Vec<PackId> = self.readers.all(sql(packs).text(id), |row| row.parsed(0)).await?;
        let now = Timestamp::now();
        let mut statements: Vec<_> =
            packs.iter().flat_map(|pack| discard_blob(&Key::pack(pack), now)).collect();
        statements.push(sql("INSERT INTO discarded_blobs (blob) SELECT blob FROM lfs_objects WHERE repository = $1 ON CONFLICT DO NOTHING").text(id));
        for table in ["lfs_objects", "private_packs", "shared_packs", "repository_users"] {
            statements.push(sql(format!("DELETE FROM {table} WHERE repository = $1")).text(id));
        }
        let delete = sql(
            "DELETE FROM repositories WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM job_summaries WHERE repository = $1)",
        );
        statements.push(delete.text(id).or_conflict("the repository has just got another job; try again"));
        statements.push(note_freed(&repository_named(id), now));
        self.change_rights(None, statements).await
    }

    pub(crate) async fn is_repository_removed(&self, id: &RepositoryId) -> StoreResult<bool> {
        Ok(self.freed_at(&repository_named(id)).await?.is_some())
    }

    /// Takes what was deleted out of SQLite's files. The database is rewritten only up to that size.
    pub(crate) async fn purge(&self, max_bytes: u64) -> StoreResult<()> {
        let Readers::Sqlite(database) = self.readers.clone() else { return Ok(()) };
        tokio::task::spawn_blocking(move || database.purge(max_bytes)).await.map_err(StoreError::failed)?
    }
}
