//! Rows about the people who sign in by OpenID Connect.

use super::{Rights, SignIn};
use crate::access::people::leave_old_jobs;
use crate::access::teams::BY_PROVIDER;
use crate::storage::db::engine::{Row, Statement, Value, sql};
use crate::storage::db::{StoreError, StoreResult};
use muster_common::base::ids::Name;
use muster_common::fleet::role::Role;
use std::collections::BTreeMap;

pub(super) struct Identity {
    pub person: Name,
    pub issuer: String,
    pub subject: String,
    pub sealed_token: Option<Vec<u8>>,
    pub renew_at: i64,
    pub valid_until: i64,
}

fn identity(row: &Row) -> StoreResult<Identity> {
    Ok(Identity {
        person: row.parsed("person")?,
        issuer: row.get("issuer")?,
        subject: row.get::<Option<String>>("subject")?.unwrap_or_default(),
        sealed_token: row.get("sealed_token")?,
        renew_at: row.get("renew_at")?,
        valid_until: row.get("valid_until")?,
    })
}

fn purpose(person: &Name) -> String {
    format!("refresh token of {person}")
}

/// A sign-in that they have goes on to its end, and is no longer renewed.
pub(super) fn offer_name(person: &Name) -> Statement {
    sql("INSERT INTO identities (person) VALUES ($1) ON CONFLICT (person) DO UPDATE SET subject = NULL, sealed_token = NULL").text(person)
}

/// People can often choose their name at a provider, so one that the hub knows passes only by [`offer_name`].
pub(super) fn claim_name(person: &Name, issuer: &str, subject: &str, role: Role) -> Vec<Statement> {
    let register = sql(
        "INSERT INTO principals (kind, name, role, revoked, created_at) VALUES ('person', $1, $2, FALSE, $3)
         ON CONFLICT (kind, name) DO UPDATE SET revoked = FALSE
         WHERE EXISTS (SELECT 1 FROM identities WHERE person = $1 AND subject IS NULL)",
    );
    let link = sql("INSERT INTO identities (person, issuer, subject) VALUES ($1, $2, $3)
         ON CONFLICT (person) DO UPDATE SET issuer = excluded.issuer, subject = excluded.subject");
    vec![
        leave_old_jobs(person, role),
        register.text(person).text(role).integer(crate::clock::now().as_millisecond()).or_conflict(format!(
            "the hub knows somebody named {person} already; if that is you, an admin can run `muster user allow {person}`"
        )),
        link.text(person).text(issuer).text(subject),
    ]
}

pub(super) fn leave_teams(person: &Name) -> Statement {
    sql("DELETE FROM team_members WHERE person = $1 AND added_by = $2").text(person).text(BY_PROVIDER)
}

pub(super) fn set_rights(person: &Name, Rights { role, teams }: &Rights) -> Vec<Statement> {
    let set_role = sql("UPDATE principals SET role = $2 WHERE kind = 'person' AND name = $1 AND NOT revoked");
    let set_role = (set_role.text(person).text(role)).or_conflict(format!(
        "{person} was revoked; an admin can undo that with `muster user allow {person}`"
    ));
    let join = |(team, role): (&Name, &Role)| {
        let insert = sql("INSERT INTO team_members (team, person, role, added_by) SELECT name, $2, $3, $4 FROM teams WHERE name = $1
             ON CONFLICT (team, person) DO UPDATE SET role = excluded.role, added_by = excluded.added_by");
        insert.text(team).text(person).text(role).text(BY_PROVIDER)
    };
    [set_role, leave_teams(person)].into_iter().chain(teams.iter().map(join)).collect()
}

impl SignIn {
    pub(super) async fn person_of(&self, issuer: &str, subject: &str) -> StoreResult<Option<Name>> {
        let query = sql("SELECT person FROM identities WHERE issuer = $1 AND subject = $2");
        self.db.one(query.text(issuer).text(subject), |row| row.parsed(0)).await
    }

    /// Those whose renewal comes first.
    pub(super) async fn next_to_renew(&self, most: u32) -> StoreResult<Vec<Identity>> {
        let query = sql("SELECT * FROM identities WHERE renew_at IS NOT NULL ORDER BY renew_at LIMIT $1");
        self.db.all(query.integer(most), identity).await
    }

    /// `None` once they are no longer renewed.
    pub(super) async fn identity(&self, person: &Name) -> StoreResult<Option<Identity>> {
        self.db
            .one(
                sql("SELECT * FROM identities WHERE person = $1 AND renew_at IS NOT NULL").text(person),
                identity,
            )
            .await
    }

    pub(super) async fn teams_by_provider(&self, person: &Name) -> StoreResult<BTreeMap<Name, Role>> {
        let query = sql("SELECT team, role FROM team_members WHERE person = $1 AND added_by = $2");
        let teams =
            self.db.all(query.text(person).text(BY_PROVIDER), |row| Ok((row.parsed(0)?, row.parsed(1)?)));
        Ok(teams.await?.into_iter().collect())
    }

    pub(super) fn save_token(&self, person: &Name, token: Option<&str>) -> StoreResult<Statement> {
        let sealed = token.map(|token| self.master_key.seal(&purpose(person), token.as_bytes())).transpose();
        let update = sql("UPDATE identities SET sealed_token = $2 WHERE person = $1 AND subject IS NOT NULL");
        Ok(update.text(person).value(Value::Bytes(sealed.map_err(StoreError::failed)?)))
    }

    pub(super) fn token_of(&self, identity: &Identity) -> Option<String> {
        String::from_utf8(
            self.master_key.unseal(&purpose(&identity.person), identity.sealed_token.as_ref()?)?,
        )
        .ok()
    }
}
