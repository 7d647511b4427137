//! Rows of secrets.

use crate::access::secrets::Secrets;
use crate::access::teams::name_in_team;
use crate::storage::Db;
use crate::storage::db::engine::{Row, Statement, Value, sql};
use crate::storage::db::{StoreError, StoreResult};
use muster_common::base::ids::{Name, SecretName};
use muster_common::network::Rule;

pub(crate) struct SecretRow {
    pub name: SecretName,
    /// Such a secret is for all of its submitters, so it has no `users`.
    pub team: Option<Name>,
    pub sealed_value: Vec<u8>,
    pub hosts: Vec<Rule>,
    /// Beside the admins.
    pub users: Vec<Name>,
    pub updated_at: i64,
}

fn secret(row: &Row) -> StoreResult<SecretRow> {
    let whole: String = row.get("name")?;
    let (team, name) = whole.split_once('.').map_or((None, &*whole), |(team, name)| (Some(team), name));
    Ok(SecretRow {
        name: name.parse().map_err(StoreError::failed)?,
        team: team.map(str::parse).transpose().map_err(StoreError::failed)?,
        sealed_value: row.get("sealed_value")?,
        hosts: row.json("hosts")?,
        users: row.json("users")?,
        updated_at: row.get("updated_at")?,
    })
}

impl Secrets {
    /// That team's own, or with `None` the hub's.
    pub(crate) async fn secret(
        &self,
        team: Option<&Name>,
        name: &SecretName,
    ) -> StoreResult<Option<SecretRow>> {
        self.db
            .one(sql("SELECT * FROM secrets WHERE name = $1").text(name_in_team(team, name.as_str())), secret)
            .await
    }

    /// What the name means in a job of that team: the team's own secret, or else the hub's.
    pub(crate) async fn secret_for(
        &self,
        team: Option<&Name>,
        name: &SecretName,
    ) -> StoreResult<Option<SecretRow>> {
        match self.secret(team, name).await? {
            None if team.is_some() => self.secret(None, name).await,
            found => Ok(found),
        }
    }

    pub(crate) async fn secrets(&self) -> StoreResult<Vec<SecretRow>> {
        self.db.all(sql("SELECT * FROM secrets ORDER BY name"), secret).await
    }

    pub(super) async fn save(&self, secret: &SecretRow) -> StoreResult<()> {
        let name = name_in_team(secret.team.as_ref(), secret.name.as_str());
        let insert = sql(
            "INSERT INTO secrets (name, sealed_value, hosts, users, updated_at) VALUES ($1, $2, $3, $4, $5)",
        )
        .text(&name)
        .value(Value::Bytes(Some(secret.sealed_value.clone())))
        .text(serde_json::to_string(&secret.hosts)?)
        .text(serde_json::to_string(&secret.users)?)
        .integer(secret.updated_at);
        self.db.write(vec![sql("DELETE FROM secrets WHERE name = $1").text(&name), insert]).await
    }

    pub(super) async fn delete(&self, team: Option<&Name>, name: &SecretName) -> StoreResult<()> {
        let keeper = team.map_or("the hub".to_owned(), |team| format!("the team {team}"));
        let absent = format!("{keeper} has no secret {name}; `muster secret list` shows what there is");
        let name = name_in_team(team, name.as_str());
        self.db.write(vec![sql("DELETE FROM secrets WHERE name = $1").text(name).or_conflict(absent)]).await
    }
}

/// The statements that take a person off the list of every secret.
pub(super) async fn take_off_secrets(db: &Db, person: &Name) -> StoreResult<Vec<Statement>> {
    let mut statements = Vec::new();
    for mut secret in db
        .all(sql("SELECT * FROM secrets"), secret)
        .await?
        .into_iter()
        .filter(|secret| secret.users.contains(person))
    {
        secret.users.retain(|user| user != person);
        let update = sql("UPDATE secrets SET users = $1 WHERE name = $2 AND updated_at = $3");
        let update =
            update.text(serde_json::to_string(&secret.users)?).text(&secret.name).integer(secret.updated_at);
        statements
            .push(update.or_conflict(format!("the secret {} has just changed; try again", secret.name)));
    }
    Ok(statements)
}
