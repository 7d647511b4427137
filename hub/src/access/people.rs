//! Rows about who may call: tokens, people, nodes and their keys.

use super::teams::{BY_HUB, Memberships};
use crate::storage::Db;
use crate::storage::db::engine::{Row, Statement, Value, sql};
use crate::storage::db::{StoreError, StoreResult};
use jiff::Timestamp;
use muster_common::Error;
use muster_common::base::ids::{Name, RepositoryId};
use muster_common::base::wire;
use muster_common::fleet::posture::Posture;
use muster_common::fleet::role::Role;
use std::collections::BTreeSet;
use std::sync::Arc;

/// A person or a node.
#[derive(Debug, Clone)]
pub(crate) struct Principal {
    pub name: Name,
    pub role: Role,
    /// It is also set while their sign-in has lapsed, so that nothing acts for them.
    pub revoked: bool,
    pub created_at: i64,
    /// The only posture that a node may have, if its token demanded one.
    pub posture: Option<Posture>,
    /// Whether they read every job.
    pub all_repositories: bool,
    /// Jobs that were submitted under this name before then are somebody else's.
    pub owns_since: i64,
    /// Those that list them.
    pub repositories: Arc<BTreeSet<RepositoryId>>,
    pub teams: Arc<Memberships>,
    /// Set if they sign in by OpenID Connect. Each renewal moves it on.
    pub valid_until: Option<i64>,
}

impl Principal {
    /// One who has been granted nothing but the role.
    pub(crate) fn new(name: Name, role: Role) -> Self {
        Self {
            name,
            role,
            revoked: false,
            created_at: 0,
            posture: None,
            all_repositories: false,
            owns_since: 0,
            repositories: Arc::default(),
            teams: Arc::default(),
            valid_until: None,
        }
    }

    /// Whether the provider has stopped vouching for them. Unlike a revocation, this ends when they sign in again.
    pub(crate) fn has_lapsed(&self) -> bool {
        self.valid_until.is_some_and(|until| until <= crate::clock::now().as_millisecond())
    }

    /// Refuses once they are revoked or their sign-in has lapsed.
    pub(crate) fn active(self) -> Result<Self, Error> {
        let name = &self.name;
        if self.has_lapsed() {
            return Err(Error::unauthenticated(format!("the sign-in of {name} has lapsed"))
                .hint("it works again once they sign in, in the console or with `muster login URL`"));
        }
        if self.revoked { Err(Error::unauthenticated(format!("{name} was revoked"))) } else { Ok(self) }
    }
}

pub(crate) struct TokenRow {
    pub id: String,
    pub role: Role,
    pub name: Option<Name>,
    pub uses_left: u32,
    pub expires_at: Timestamp,
    pub created_by: Name,
    pub all_repositories: bool,
    pub posture: Option<Posture>,
    pub team: Option<Name>,
}

fn kind(role: Role) -> &'static str {
    if role == Role::Node { "node" } else { "person" }
}

/// Selects rows for [`principal`].
const PRINCIPALS: &str = "SELECT principals.*, (SELECT string_agg(repository, ' ') FROM repository_users
    WHERE person = principals.name AND principals.kind = 'person') AS repositories,
    (SELECT string_agg(team_members.team || ':' || team_members.role || ':' || added_by, ' ') FROM team_members
        WHERE person = principals.name AND principals.kind = 'person') AS memberships,
    (SELECT valid_until FROM identities WHERE person = principals.name AND principals.kind = 'person') AS valid_until
    FROM principals";

fn principal(row: &Row) -> StoreResult<Principal> {
    let listed =
        wire::strings(row.get::<Option<String>>("repositories")?.unwrap_or_default().split_whitespace());
    let principal = Principal {
        teams: Arc::new(Memberships::read(row)?),
        valid_until: row.get("valid_until")?,
        name: row.parsed("name")?,
        role: row.parsed("role")?,
        revoked: row.get("revoked")?,
        created_at: row.get("created_at")?,
        all_repositories: row.get("all_repositories")?,
        owns_since: row.get("owns_since")?,
        repositories: Arc::new(wire::parse_all(&listed).map_err(StoreError::failed)?.into_iter().collect()),
        posture: row.optional("posture")?,
    };
    Ok(Principal { revoked: principal.revoked || principal.has_lapsed(), ..principal })
}

fn token(row: &Row) -> StoreResult<TokenRow> {
    Ok(TokenRow {
        id: row.get("id")?,
        role: row.parsed("role")?,
        name: row.optional("name")?,
        posture: row.optional("posture")?,
        uses_left: row.number("uses_left")?,
        expires_at: crate::storage::db::timestamp(row.get("expires_at")?)?,
        created_by: row.parsed("created_by")?,
        team: row.optional("team")?,
        all_repositories: row.get("all_repositories")?,
    })
}

fn forget_keys(kind: &str, name: &Name) -> Statement {
    sql("DELETE FROM public_keys WHERE kind = $1 AND name = $2").text(kind).text(name)
}

/// Ends a person's logins and sessions, and every token that they made or that is made out to them.
pub(crate) fn end_logins(name: &Name) -> [Statement; 2] {
    let tokens = sql("DELETE FROM tokens WHERE created_by = $1 OR (name = $1 AND role <> 'node')").text(name);
    [forget_keys("person", name), tokens]
}

/// For a name that was revoked and is given out again.
pub(crate) fn leave_old_jobs(name: &Name, role: Role) -> Statement {
    sql("UPDATE principals SET owns_since = (SELECT COALESCE(MAX(submitted_at), 0) + 1 FROM
             (SELECT submitted_at FROM job_summaries WHERE submitter = $2
              UNION ALL SELECT submitted_at FROM removed_jobs WHERE submitter = $2) AS earlier)
         WHERE kind = $1 AND name = $2 AND revoked")
    .text(kind(role))
    .text(name)
}

#[derive(Clone)]
pub(crate) struct People {
    db: Db,
    key_holders: Arc<super::key_holders::KeyHolders>,
    revocations: tokio::sync::watch::Sender<()>,
    on_revocation: fn(&Name) -> Vec<Statement>,
}

impl People {
    /// `on_revocation` gives what a higher layer writes in the commit that revokes a person.
    pub(crate) fn new(db: Db, on_revocation: fn(&Name) -> Vec<Statement>) -> Self {
        Self { db, key_holders: Arc::default(), revocations: Default::default(), on_revocation }
    }

    pub(super) fn watch_revocations(&self) -> tokio::sync::watch::Receiver<()> {
        self.revocations.subscribe()
    }

    /// Has every open stream check its reader again. It must follow each write that takes a right away.
    pub(crate) fn announce_revocation(&self) {
        self.revocations.send_replace(());
    }

    pub(crate) async fn add_token(&self, token: &TokenRow, secret_sha256: &str) -> StoreResult<()> {
        let insert = sql(
            "INSERT INTO tokens (id, secret_sha256, role, name, uses_left, expires_at, created_by, posture, all_repositories, team)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)",
        )
        .text(&token.id)
        .text(secret_sha256)
        .text(token.role)
        .optional_text(token.name.as_ref())
        .integer(token.uses_left)
        .integer(token.expires_at.as_millisecond())
        .text(&token.created_by)
        .optional_text(token.posture).value(Value::Boolean(token.all_repositories)).optional_text(token.team.as_ref());
        self.db.write(vec![insert]).await
    }

    pub(crate) async fn token(&self, secret_sha256: &str) -> StoreResult<Option<TokenRow>> {
        self.db.one(sql("SELECT * FROM tokens WHERE secret_sha256 = $1").text(secret_sha256), token).await
    }

    pub(crate) async fn usable_tokens(&self, now: Timestamp) -> StoreResult<Vec<TokenRow>> {
        let query = sql("SELECT * FROM tokens WHERE uses_left > 0 AND expires_at > $1 ORDER BY expires_at");
        self.db.all(query.integer(now.as_millisecond()), token).await
    }

    pub(crate) async fn remove_token(&self, id: &str) -> StoreResult<()> {
        let delete = sql("DELETE FROM tokens WHERE id = $1").text(id);
        self.db.write(vec![delete.or_conflict("the token is gone already")]).await
    }

    /// Spends one use of the token and records the key, or does neither.
    pub(crate) async fn enrol(
        &self,
        token: Option<&TokenRow>,
        name: &Name,
        role: Role,
        key_sha256: &str,
        now: Timestamp,
    ) -> StoreResult<()> {
        let spend = token.map(|TokenRow { id, .. }| {
            sql("UPDATE tokens SET uses_left = uses_left - 1 WHERE id = $1 AND uses_left > 0")
                .text(id)
                .or_conflict("the token has been used already; ask an admin for a new one")
        });
        let forget_account = sql("DELETE FROM identities WHERE person = $2
             AND EXISTS (SELECT 1 FROM principals WHERE kind = $1 AND kind = 'person' AND name = $2 AND revoked)");
        let forget_account = forget_account.text(kind(role)).text(name);
        // A person may log in from several machines. A node has one key.
        let register = sql(
            "INSERT INTO principals (kind, name, role, revoked, created_at, posture, all_repositories)
             VALUES ($1, $2, $3, FALSE, $4, $5, $6)
             ON CONFLICT (kind, name) DO UPDATE SET role = excluded.role, revoked = FALSE, posture = excluded.posture,
                 all_repositories = principals.all_repositories OR excluded.all_repositories
             WHERE principals.revoked OR (principals.kind = 'person' AND principals.role = excluded.role)",
        )
        .text(kind(role))
        .text(name)
        .text(role)
        .integer(now.as_millisecond())
        .optional_text(token.and_then(|token| token.posture)).value(Value::Boolean(token.is_some_and(|token| token.all_repositories)))
        .or_conflict(match role {
            Role::Node => format!(
                "a node is named {name} already; choose another --name, or `muster node revoke {name}`"
            ),
            _ => format!("{name} has another role already; an admin must first `muster user revoke {name}`"),
        });
        let add_key =
            sql("INSERT INTO public_keys (sha256, kind, name) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING")
                .text(key_sha256)
                .text(kind(role))
                .text(name)
                .or_conflict("that key is enrolled already");
        let forget_namesake =
            (role == Role::Node).then(|| sql("DELETE FROM nodes WHERE name = $1").text(name));
        let team = token.and_then(|token| token.team.as_ref());
        let join_team = if role == Role::Node {
            Some(
                sql("UPDATE principals SET team = $2 WHERE kind = 'node' AND name = $1")
                    .text(name)
                    .optional_text(team),
            )
        } else {
            let insert = "INSERT INTO team_members (team, person, role, added_by) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING";
            team.map(|team| sql(insert).text(team).text(name).text(role).text(BY_HUB))
        };
        let statements =
            spend.into_iter().chain([leave_old_jobs(name, role), forget_account, register, add_key]);
        let statements = statements.chain(join_team).chain(forget_namesake);
        self.change_rights(Some(name), statements.collect()).await
    }

    pub(crate) async fn key_holder(&self, key_sha256: &str) -> StoreResult<Option<Principal>> {
        let query =
            || sql(PRINCIPALS).then("JOIN public_keys USING (kind, name) WHERE sha256 = ?").text(key_sha256);
        let read = async { self.db.one(query(), principal).await };
        self.key_holders.get_or_read(key_sha256, read).await
    }

    pub(crate) async fn person(&self, name: &Name) -> StoreResult<Option<Principal>> {
        self.db.one(sql(PRINCIPALS).then("WHERE kind = 'person' AND name = ?").text(name), principal).await
    }

    pub(crate) async fn people(&self) -> StoreResult<Vec<Principal>> {
        self.db.all(sql(PRINCIPALS).then("WHERE kind = 'person' ORDER BY name"), principal).await
    }

    pub(crate) async fn has_team(&self, name: &str) -> StoreResult<bool> {
        Ok(self.db.one(sql("SELECT 1 FROM teams WHERE name = $1").text(name), |_| Ok(())).await?.is_some())
    }

    pub(crate) async fn check_team(&self, name: &Name) -> Result<(), Error> {
        self.has_team(name.as_str()).await?.then_some(()).ok_or_else(|| super::teams::no_such_team(name))
    }

    /// Its members, and the admins of the hub.
    pub(crate) async fn readers_of(&self, team: &Name) -> StoreResult<BTreeSet<Name>> {
        let query = sql("SELECT person FROM team_members WHERE team = $1
             UNION SELECT name FROM principals WHERE kind = 'person' AND role = 'admin' AND NOT revoked");
        Ok(self.db.all(query.text(team), |row| row.parsed(0)).await?.into_iter().collect())
    }

    /// Ends one login, and the console sessions that came from it.
    pub(crate) async fn remove_key(&self, name: &Name, key_sha256: &str) -> StoreResult<()> {
        self.change_rights(
            Some(name),
            vec![sql("DELETE FROM public_keys WHERE sha256 = $1").text(key_sha256)],
        )
        .await
    }

    /// Ends every login, grant and schedule of the person, and every token that they made or that is made out to them.
    pub(crate) async fn revoke_person(&self, name: &Name) -> StoreResult<()> {
        let revoke = sql("UPDATE principals SET revoked = TRUE, all_repositories = FALSE WHERE kind = 'person' AND name = $1
             AND EXISTS (SELECT 1 FROM principals WHERE role = 'admin' AND NOT revoked AND name <> $1)")
        .text(name)
        .or_conflict(format!("{name} is the only admin; log in another admin first"));
        let mut statements = vec![
            revoke,
            super::api_token_rows::forget_api_tokens(name),
            sql("DELETE FROM repository_users WHERE person = $1").text(name),
            sql("DELETE FROM team_members WHERE person = $1").text(name),
            sql("DELETE FROM identities WHERE person = $1 AND subject IS NULL").text(name),
            // The row stays, so that the same account cannot simply sign in again.
            sql("UPDATE identities SET sealed_token = NULL, renew_at = NULL, valid_until = NULL WHERE person = $1").text(name),
        ];
        statements.extend(end_logins(name));
        statements.extend((self.on_revocation)(name));
        statements.extend(super::secret_rows::take_off_secrets(&self.db, name).await?);
        self.change_rights(Some(name), statements).await
    }

    pub(crate) async fn revoke_node(&self, name: &Name) -> StoreResult<()> {
        let revoke = sql("UPDATE principals SET revoked = TRUE WHERE kind = 'node' AND name = $1").text(name);
        let tokens = sql("DELETE FROM tokens WHERE name = $1 AND role = 'node'").text(name);
        self.change_rights(Some(name), vec![revoke, forget_keys("node", name), tokens]).await
    }

    /// Writes a change to what somebody may do, or with `None` to what any person may.
    pub(crate) async fn change_rights(
        &self,
        of: Option<&Name>,
        statements: Vec<Statement>,
    ) -> StoreResult<()> {
        let (store, of) = (self.clone(), of.cloned());
        // In a task of its own, since a caller that hangs up would otherwise leave the old rights in the cache.
        let changed = tokio::spawn(async move {
            let written = store.db.write(statements).await;
            store
                .key_holders
                .forget(|holder| of.as_ref().map_or(holder.role != Role::Node, |name| holder.name == *name));
            written
        });
        changed.await.map_err(StoreError::failed)?
    }
}
