//! Rows about repositories and their packs.

use super::{Defaults, Repositories};
use crate::access::Resource;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::{MAX_LIST, Row, Statement, sql};
use muster_common::base::ids::{CommitId, LfsId, Name, PackId, RepositoryId};
use muster_common::job::spec::Snapshot;
use std::collections::HashMap;

#[derive(Clone)]
pub(crate) struct SharedPack {
    pub id: PackId,
    /// From 1.
    pub position: i64,
    pub shallow: Vec<CommitId>,
}

/// A shared pack that has a blob, which may hold some of those before it too.
#[derive(Debug, PartialEq)]
pub(crate) struct StoredPack {
    pub id: PackId,
    pub blob: PackId,
}

/// A condition on a row of `private_packs`.
pub(super) const IS_KEPT: &str =
    "NOT EXISTS (SELECT 1 FROM freed WHERE name = 'packs/' || SUBSTR(id, 1, 2) || '/' || id)";
/// A Git LFS object's `used_at` is written again only once it is older than this, in milliseconds.
const USE_PRECISION: i64 = 600_000;

pub(crate) struct RepositoryRow {
    pub id: RepositoryId,
    pub origin: String,
    /// That of its first checkout, if it has no address.
    pub folder: Option<String>,
    /// `None` until an admin has added it.
    pub defaults: Option<Defaults>,
    /// Beside the members of its team.
    pub users: Vec<Name>,
    pub team: Option<Name>,
}

impl RepositoryRow {
    /// As in `team/app`.
    pub(crate) fn name(&self) -> String {
        let address = self.forge_address().or(self.origin.strip_prefix("url:"));
        address
            .and_then(|address| address.split_once('/'))
            .map_or(self.folder.as_deref().unwrap_or(self.id.as_str()), |(_, path)| path)
            .to_owned()
    }
}

impl<'a> From<&'a RepositoryRow> for Resource<'a> {
    fn from(row: &'a RepositoryRow) -> Self {
        Self::Repository {
            id: &row.id,
            users: &row.users,
            is_added: row.defaults.is_some(),
            team: row.team.as_ref(),
        }
    }
}

pub(crate) fn forget_private_pack(id: &PackId) -> Statement {
    sql("DELETE FROM private_packs WHERE id = $1").text(id)
}

pub(super) const REMOVED: &str = "the repository has been removed";

/// It has no users yet.
fn repository(row: &Row) -> StoreResult<RepositoryRow> {
    Ok(RepositoryRow {
        id: row.parsed("id")?,
        origin: row.get("origin")?,
        folder: row.get("folder")?,
        defaults: row.optional_json("defaults")?,
        users: Vec::new(),
        team: row.optional("team")?,
    })
}

fn shared_pack(row: &Row) -> StoreResult<SharedPack> {
    Ok(SharedPack { id: row.parsed("id")?, position: row.get("position")?, shallow: row.json("shallow")? })
}

impl Repositories {
    pub(crate) async fn find_repository(
        &self,
        origin: &str,
        person: &Name,
    ) -> StoreResult<Option<RepositoryId>> {
        let query = sql("SELECT id FROM repositories WHERE origin = $1
             AND (id IN (SELECT repository FROM repository_users WHERE person = $2)
                 OR team IN (SELECT team FROM team_members WHERE person = $2))
             ORDER BY team IS NULL, defaults IS NULL, id LIMIT 1");
        self.db.one(query.text(origin).text(person), |row| row.parsed(0)).await
    }

    pub(super) async fn team_has_origin(&self, team: &Name, origin: &str) -> StoreResult<bool> {
        let query = sql("SELECT 1 FROM repositories WHERE origin = $1 AND team = $2 LIMIT 1");
        Ok(self.db.one(query.text(origin).text(team), |_| Ok(())).await?.is_some())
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
        let query = sql("SELECT * FROM repositories WHERE id = $1").text(id);
        let Some(found) = self.db.one(query, repository).await? else { return Ok(None) };
        let users = sql("SELECT person FROM repository_users WHERE repository = $1 ORDER BY person").text(id);
        Ok(Some(RepositoryRow { users: self.db.by_key(users, |row| row.parsed(0)).await?, ..found }))
    }

    /// In the order of their origins.
    pub(super) async fn all(&self) -> StoreResult<Vec<RepositoryRow>> {
        let mut users = HashMap::<RepositoryId, Vec<Name>>::new();
        let query = sql("SELECT repository, person FROM repository_users ORDER BY person");
        for (id, person) in self.db.all(query, |row| Ok((row.parsed(0)?, row.parsed(1)?))).await? {
            users.entry(id).or_default().push(person);
        }
        let rows = self.db.all(sql("SELECT * FROM repositories ORDER BY origin, id"), repository).await?;
        let with_users =
            |row: RepositoryRow| RepositoryRow { users: users.remove(&row.id).unwrap_or_default(), ..row };
        Ok(rows.into_iter().map(with_users).collect())
    }

    /// One that has been removed has none.
    pub(crate) async fn names(&self, ids: &[&RepositoryId]) -> StoreResult<HashMap<RepositoryId, String>> {
        let mut names = HashMap::new();
        for some in ids.chunks(MAX_LIST) {
            let rows = self
                .db
                .all(sql("SELECT * FROM repositories WHERE id IN").then_list(some), repository)
                .await?;
            names.extend(rows.into_iter().map(|row| (row.id.clone(), row.name())));
        }
        Ok(names)
    }

    pub(crate) async fn repository_ids(&self) -> StoreResult<Vec<RepositoryId>> {
        self.db.all(sql("SELECT id FROM repositories ORDER BY origin, id"), |row| row.parsed(0)).await
    }

    pub(super) async fn save_settings(
        &self,
        id: &RepositoryId,
        defaults: &Defaults,
        users: &[Name],
        team: Option<&Name>,
    ) -> StoreResult<()> {
        let mut statements = vec![
            sql("UPDATE repositories SET defaults = $2, team = $3 WHERE id = $1")
                .text(id)
                .text(serde_json::to_string(defaults)?)
                .optional_text(team)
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

    /// In order, those that hold the packs after `after`, up to `through`. They start at the first if `after` is unknown.
    pub(crate) async fn shared_packs_after(
        &self,
        repository: &RepositoryId,
        after: Option<&PackId>,
        through: &PackId,
    ) -> StoreResult<Vec<StoredPack>> {
        let query = sql("SELECT id, COALESCE(stored_as, id) FROM shared_packs WHERE repository = $1 AND COALESCE(stored_as, id) <> ''
            AND position > COALESCE((SELECT position FROM shared_packs WHERE repository = $1 AND id = $2), 0)
            AND position <= (SELECT MIN(position) FROM shared_packs WHERE repository = $1 AND COALESCE(stored_as, id) <> ''
                AND position >= (SELECT position FROM shared_packs WHERE id = $3))
            ORDER BY position");
        let query = query.text(repository).optional_text(after).text(through);
        self.db.all(query, |row| Ok(StoredPack { id: row.parsed(0)?, blob: row.parsed(1)? })).await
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

    pub(super) async fn add_private_pack(
        &self,
        id: &PackId,
        repository: &RepositoryId,
        needs: &PackId,
        snapshot_commit: Option<&CommitId>,
        base: Option<&PackId>,
        bytes: u64,
    ) -> StoreResult<()> {
        let insert =
            sql("INSERT INTO private_packs (id, repository, needs, snapshot_commit, base, bytes, added_at)
            SELECT $1, id, $3, $4, $5, $6, $7 FROM repositories WHERE id = $2");
        let insert =
            insert.text(id).text(repository).text(needs).optional_text(snapshot_commit).optional_text(base);
        self.db
            .write(vec![
                insert
                    .integer(bytes as i64)
                    .integer(crate::clock::now().as_millisecond())
                    .or_conflict(REMOVED),
            ])
            .await
    }

    /// Whoever asks may build on the answer, so the object is not freed for a while.
    pub(crate) async fn lfs_blob(
        &self,
        repository: &RepositoryId,
        object: &LfsId,
    ) -> StoreResult<Option<String>> {
        let query = sql("SELECT blob, used_at FROM lfs_objects WHERE repository = $1 AND sha256 = $2")
            .text(repository)
            .text(object);
        let (found, now) = (
            self.db.one(query, |row| Ok((row.get(0)?, row.get::<i64>(1)?))).await?,
            crate::clock::now().as_millisecond(),
        );
        if found.as_ref().is_some_and(|(_, used_at)| *used_at < now - USE_PRECISION) {
            // Those of an earlier release have no time, and all get one in the same write.
            let update = sql(
                "UPDATE lfs_objects SET used_at = $2 WHERE repository = $1 AND used_at < $2 AND (sha256 = $3 OR used_at = 0)",
            );
            self.db.write(vec![update.text(repository).integer(now).text(object)]).await?;
        }
        Ok(found.map(|(blob, _)| blob))
    }

    pub(crate) async fn add_lfs_object(
        &self,
        repository: &RepositoryId,
        object: &LfsId,
        blob: &str,
    ) -> StoreResult<()> {
        let insert = sql(
            "INSERT INTO lfs_objects (repository, sha256, blob, used_at) SELECT id, $2, $3, $4 FROM repositories WHERE id = $1 ON CONFLICT DO NOTHING",
        );
        self.db
            .write(vec![
                insert.text(repository).text(object).text(blob).integer(crate::clock::now().as_millisecond()),
            ])
            .await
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
