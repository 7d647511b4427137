//! Rows of policy: host groups, the ceiling and secrets.

use crate::jobs::policy::EgressPolicy;
use crate::storage::store::engine::{Row, Statement, Value, sql};
use crate::storage::store::{Store, StoreResult};
use muster_common::base::ids::{Name, SecretName};
use muster_common::network::{Rule, Selector};

pub(crate) struct SecretRow {
    pub name: SecretName,
    pub sealed_value: Vec<u8>,
    pub hosts: Vec<Rule>,
    /// Beside the admins.
    pub users: Vec<Name>,
    pub updated_at: i64,
}

fn secret(row: &Row) -> StoreResult<SecretRow> {
    Ok(SecretRow {
        name: row.parsed("name")?,
        sealed_value: row.get("sealed_value")?,
        hosts: row.json("hosts")?,
        users: row.json("users")?,
        updated_at: row.get("updated_at")?,
    })
}

impl Store {
    pub(crate) async fn egress_policy(&self) -> StoreResult<EgressPolicy> {
        let groups = sql("SELECT name, rules FROM host_groups");
        let groups = self.readers.by_key(groups, |row| Ok((row.parsed(0)?, row.json(1)?))).await?;
        let ceiling = self.readers.one(sql("SELECT rules FROM ceiling"), |row| row.json(0)).await?;
        Ok(EgressPolicy { groups: groups.into_iter().collect(), ceiling })
    }

    pub(crate) async fn set_group(&self, name: &Name, rules: &[Rule]) -> StoreResult<()> {
        let mut statements = vec![sql("DELETE FROM host_groups WHERE name = $1").text(name)];
        if !rules.is_empty() {
            statements.push(
                sql("INSERT INTO host_groups (name, rules) VALUES ($1, $2)")
                    .text(name)
                    .text(serde_json::to_string(rules)?),
            );
        }
        self.writer.write(statements).await
    }

    pub(crate) async fn set_ceiling(&self, ceiling: Option<&[Selector]>) -> StoreResult<()> {
        let mut statements = vec![sql("DELETE FROM ceiling")];
        if let Some(ceiling) = ceiling {
            statements
                .push(sql("INSERT INTO ceiling (rules) VALUES ($1)").text(serde_json::to_string(ceiling)?));
        }
        self.writer.write(statements).await
    }

    pub(crate) async fn secret(&self, name: &SecretName) -> StoreResult<Option<SecretRow>> {
        self.readers.one(sql("SELECT * FROM secrets WHERE name = $1").text(name), secret).await
    }

    pub(crate) async fn secrets(&self) -> StoreResult<Vec<SecretRow>> {
        self.readers.all(sql("SELECT * FROM secrets ORDER BY name"), secret).await
    }

    pub(crate) async fn set_secret(&self, secret: &SecretRow) -> StoreResult<()> {
        let insert = sql(
            "INSERT INTO secrets (name, sealed_value, hosts, users, updated_at) VALUES ($1, $2, $3, $4, $5)",
        )
        .text(&secret.name)
        .value(Value::Bytes(Some(secret.sealed_value.clone())))
        .text(serde_json::to_string(&secret.hosts)?)
        .text(serde_json::to_string(&secret.users)?)
        .integer(secret.updated_at);
        self.writer.write(vec![sql("DELETE FROM secrets WHERE name = $1").text(&secret.name), insert]).await
    }

    /// The statements that take a person off the list of every secret.
    pub(crate) async fn take_off_secrets(&self, person: &Name) -> StoreResult<Vec<Statement>> {
        let mut statements = Vec::new();
        for mut secret in self.secrets().await?.into_iter().filter(|secret| secret.users.contains(person)) {
            secret.users.retain(|user| user != person);
            let update = sql("UPDATE secrets SET users = $1 WHERE name = $2 AND updated_at = $3");
            let update = update
                .text(serde_json::to_string(&secret.users)?)
                .text(&secret.name)
                .integer(secret.updated_at);
            statements
                .push(update.or_conflict(format!("the secret {} has just changed; try again", secret.name)));
        }
        Ok(statements)
    }

    pub(crate) async fn remove_secret(&self, name: &SecretName) -> StoreResult<()> {
        let absent = format!("the hub has no secret {name}; `muster secret list` shows what there is");
        self.writer
            .write(vec![sql("DELETE FROM secrets WHERE name = $1").text(name).or_conflict(absent)])
            .await
    }
}
