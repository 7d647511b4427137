//! Rows about repositories and their packs.

use super::{Defaults, Repositories};
use crate::access::Resource;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::Statement;
use crate::storage::db::engine::{Row, sql};
use muster_common::base::ids::{CommitId, LfsId, Name, PackId, RepositoryId};
use muster_common::job::spec::Snapshot;

#[derive(Clone)]
pub(crate) struct SharedPack {
    pub id: PackId,
    /// From 1.
    pub position: i64,
    pub shallow: Vec<CommitId>,
}

pub(crate) struct RepositoryRow {
    pub id: RepositoryId,
    pub origin: String,
    /// `None` until an admin has added it.
    pub defaults: Option<Defaults>,
    pub users: Vec<Name>,
}

impl<'a> From<&'a RepositoryRow> for Resource<'a> {
    fn from(row: &'a RepositoryRow) -> Self {
        Self::Repository { id: &row.id, users: &row.users, is_added: row.defaults.is_some() }
    }
}

pub(crate) fn forget_private_pack(id: &PackId) -> Statement {
    sql("DELETE FROM private_packs WHERE id = $1").text(id)
}

const REMOVED: &str = "the repository has been removed";

fn shared_pack(row: &Row) -> StoreResult<SharedPack> {
    Ok(SharedPack { id: row.parsed("id")?, position: row.get("position")?, shallow: row.json("shallow")? })
}

impl Repositories {
    pub(crate) async fn find_repository(
        &self,
        origin: &str,
        person: &Name,
    ) -> StoreResult<Option<RepositoryId>> {
        let query = sql("SELECT id FROM repositories JOIN repository_users ON repository = id
             WHERE origin = $1 AND person = $2 ORDER BY defaults IS NULL, id LIMIT 1");
        self.db.one(query.text(origin).text(person), |row| row.parsed(0)).await
    }

    pub(crate) async fn add_repository(
        &self,
        id: &RepositoryId,
        origin: &str,
        person: &Name,
    ) -> StoreResult<()> {
        let repository = sql("INSERT INTO repositories (id, origin) VALUES ($1, $2)").text(id).text(origin);
        let user =
            sql("INSERT INTO repository_users (repository, person) VALUES ($1, $2)").text(id).text(person);
        self.people.change_rights(Some(person), vec![repository, user]).await
    }

    pub(crate) async fn repository(&self, id: &RepositoryId) -> StoreResult<Option<RepositoryRow>> {
        let query = sql("SELECT origin, defaults FROM repositories WHERE id = $1").text(id);
        let found = self.db.one(query, |row| Ok((row.get(0)?, row.optional_json(1)?))).await?;
        let Some((origin, defaults)) = found else { return Ok(None) };
        let users = sql("SELECT person FROM repository_users WHERE repository = $1 ORDER BY person").text(id);
        let users = self.db.by_key(users, |row| row.parsed(0)).await?;
        Ok(Some(RepositoryRow { id: id.clone(), origin, defaults, users }))
    }

    pub(crate) async fn repository_ids(&self) -> StoreResult<Vec<RepositoryId>> {
        self.db.all(sql("SELECT id FROM repositories ORDER BY origin, id"), |row| row.parsed(0)).await
    }

    pub(super) async fn save_settings(
        &self,
        id: &RepositoryId,
        defaults: &Defaults,
        users: &[Name],
    ) -> StoreResult<()> {
        let mut statements = vec![
            sql("UPDATE repositories SET defaults = $2 WHERE id = $1")
                .text(id)
                .text(serde_json::to_string(defaults)?)
                .or_conflict(REMOVED),
            sql("DELETE FROM repository_users WHERE repository = $1").text(id),
        ];
        let insert =
            "INSERT INTO repository_users (repository, person) VALUES ($1, $2) ON CONFLICT DO NOTHING";
        statements.extend(users.iter().map(|person| sql(insert).text(id).text(person)));
        self.people.change_rights(None, statements).await
    }

    pub(crate) async fn newest_shared_pack(
        &self,
        repository: &RepositoryId,
    ) -> StoreResult<Option<SharedPack>> {
        let query = sql("SELECT * FROM shared_packs WHERE repository = $1 ORDER BY position DESC LIMIT 1");
        self.db.one(query.text(repository), shared_pack).await
    }

    /// The packs that follow `after`, in order. All of them if that pack is unknown.
    pub(crate) async fn shared_packs_after(
        &self,
        repository: &RepositoryId,
        after: Option<&PackId>,
        through: &PackId,
    ) -> StoreResult<Vec<PackId>> {
        let query = sql("SELECT id FROM shared_packs WHERE repository = $1
             AND position > COALESCE((SELECT position FROM shared_packs WHERE repository = $1 AND id = $2), 0)
             AND position <= (SELECT position FROM shared_packs WHERE id = $3) ORDER BY position");
        self.db.all(query.text(repository).optional_text(after).text(through), |row| row.parsed(0)).await
    }

    pub(crate) async fn add_shared_pack(
        &self,
        repository: &RepositoryId,
        pack: &SharedPack,
    ) -> StoreResult<()> {
        let insert = sql("INSERT INTO shared_packs (id, repository, position, shallow)
             SELECT $1, id, $3, $4 FROM repositories WHERE id = $2 ON CONFLICT DO NOTHING")
        .text(&pack.id)
        .text(repository)
        .integer(pack.position)
        .text(serde_json::to_string(&pack.shallow)?);
        self.db.write(vec![insert.or_conflict("another push to this repository came first; try again")]).await
    }

    pub(crate) async fn add_private_pack(
        &self,
        id: &PackId,
        repository: &RepositoryId,
        needs: &PackId,
        snapshot_commit: Option<&CommitId>,
    ) -> StoreResult<()> {
        let insert = sql("INSERT INTO private_packs (id, repository, needs, snapshot_commit)
             SELECT $1, id, $3, $4 FROM repositories WHERE id = $2");
        let insert = insert.text(id).text(repository).text(needs).optional_text(snapshot_commit);
        self.db.write(vec![insert.or_conflict(REMOVED)]).await
    }

    pub(crate) async fn lfs_blob(
        &self,
        repository: &RepositoryId,
        object: &LfsId,
    ) -> StoreResult<Option<String>> {
        let query = sql("SELECT blob FROM lfs_objects WHERE repository = $1 AND sha256 = $2");
        self.db.one(query.text(repository).text(object), |row| row.get(0)).await
    }

    pub(crate) async fn add_lfs_object(
        &self,
        repository: &RepositoryId,
        object: &LfsId,
        blob: &str,
    ) -> StoreResult<()> {
        let insert = sql("INSERT INTO lfs_objects (repository, sha256, blob)
             SELECT id, $2, $3 FROM repositories WHERE id = $1 ON CONFLICT DO NOTHING");
        self.db.write(vec![insert.text(repository).text(object).text(blob)]).await
    }

    pub(crate) async fn has_snapshot(
        &self,
        repository: &RepositoryId,
        snapshot: &Snapshot,
    ) -> StoreResult<bool> {
        let query =
            sql("SELECT 1 FROM private_packs WHERE id = $1 AND repository = $2 AND snapshot_commit = $3");
        let query = query.text(&snapshot.pack).text(repository).text(&snapshot.commit);
        Ok(self.db.one(query, |_| Ok(())).await?.is_some())
    }

    /// Of the repositories that an admin has added.
    pub(crate) async fn added_origins(&self) -> StoreResult<Vec<String>> {
        self.db.all(sql("SELECT origin FROM repositories WHERE defaults IS NOT NULL"), |row| row.get(0)).await
    }
}
