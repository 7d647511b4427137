//! What jobs may reach: the host groups and the ceiling.

use super::audit::AuditTarget;
use super::{Action, Actor, Resource, authorize};
use crate::access::audit::valid_list;
use crate::storage::db::engine::sql;
use crate::storage::db::{Db, StoreResult};
use muster_common::base::ids::Name;
use muster_common::base::wire;
use muster_common::network::{Rule, Selector};
use muster_common::{Error, require};
use muster_proto::v1::{self as proto, Words};
use std::collections::BTreeMap;
use std::str::FromStr;

const MAX_LIST: usize = 1000;

pub(crate) struct EgressPolicy {
    pub groups: BTreeMap<Name, Vec<Rule>>,
    pub ceiling: Option<Vec<Selector>>,
}

impl EgressPolicy {
    pub(crate) fn expand(&self, selector: &Selector) -> Result<Vec<Rule>, String> {
        match selector {
            Selector::Rule(rule) => Ok(vec![rule.clone()]),
            Selector::Group(name) => self
                .groups
                .get(name)
                .cloned()
                .ok_or_else(|| format!("there is no host group @{name}; `muster policy show` lists them")),
        }
    }

    pub(crate) fn ceiling_rules(&self) -> Option<Vec<Rule>> {
        Some(self.ceiling.as_ref()?.iter().flat_map(|part| self.expand(part)).flatten().collect())
    }

    /// The selector's rules, if all are within the ceiling. With no ceiling, only an admin can open the way to a
    /// private address, such as a node's own loopback.
    pub(crate) fn pick(&self, selector: &Selector, by_admin: bool) -> Result<Vec<Rule>, String> {
        let rules = self.expand(selector)?;
        let by_admin = by_admin || matches!(selector, Selector::Group(_));
        let ceiling = self.ceiling_rules();
        for rule in &rules {
            match &ceiling {
                Some(ceiling) if !ceiling.iter().any(|upper| upper.covers(rule)) => {
                    return Err(format!(
                        "the rule `{rule}` is outside the ceiling; `muster policy show` shows that, and an admin can raise it"
                    ));
                }
                None if rule.names_private_address() && !by_admin => {
                    return Err(format!(
                        "the rule `{rule}` names a private address; an admin must put it in a host group or the ceiling"
                    ));
                }
                _ => {}
            }
        }
        Ok(rules)
    }

    pub(crate) fn pick_all(&self, selectors: &[Selector], by_admin: bool) -> Result<Vec<Rule>, Error> {
        let picked: Result<Vec<_>, _> =
            selectors.iter().map(|selector| self.pick(selector, by_admin)).collect();
        Ok(picked.map_err(|why| Error::refused(why).in_field("allow"))?.concat())
    }
}

pub(crate) fn list<T: FromStr<Err = Error>>(words: &[String]) -> Result<Vec<T>, Error> {
    require!(words.len() <= MAX_LIST, "a list holds at most {MAX_LIST} entries");
    wire::parse_all(words)
}

/// The new list if one is given, and else the old.
pub(crate) fn replaced<T: FromStr<Err = Error>>(old: Vec<T>, new: Option<Words>) -> Result<Vec<T>, Error> {
    new.map_or(Ok(old), |new| list(&new.words))
}

#[derive(Clone)]
pub(crate) struct Policy {
    db: Db,
}

impl Policy {
    pub(crate) fn new(db: Db) -> Self {
        Self { db }
    }

    pub(crate) async fn get(&self, caller: &Actor) -> Result<proto::EgressPolicy, Error> {
        authorize(caller, Action::ReadFleet, Resource::Hub)?;
        let EgressPolicy { groups, ceiling } = self.current().await?;
        let groups =
            groups.into_iter().map(|(name, rules)| (name.into(), Words { words: wire::strings(rules) }));
        let ceiling = ceiling.map(|ceiling| Words { words: wire::strings(ceiling) });
        Ok(proto::EgressPolicy { groups: groups.collect(), ceiling })
    }

    /// With no rules, this removes the group.
    pub(crate) async fn set_group(
        &self,
        caller: &Actor,
        name: &str,
        rules: &[String],
    ) -> Result<proto::EgressPolicy, Error> {
        let listed = valid_list::<Selector>(rules).unwrap_or_default();
        caller
            .audited(Action::SetGroup, AuditTarget::valid::<Name>(name).with("rules", Some(listed)), async {
                let (name, rules): (Name, Vec<_>) = (name.parse()?, list(rules)?);
                if rules.is_empty() {
                    self.current().await?.expand(&Selector::Group(name.clone())).map_err(Error::not_found)?;
                }
                self.save_group(&name, &rules).await?;
                self.get(caller).await
            })
            .await
    }

    pub(crate) async fn set_ceiling(
        &self,
        caller: &Actor,
        ceiling: Option<Words>,
    ) -> Result<proto::EgressPolicy, Error> {
        caller
            .audited(
                Action::SetCeiling,
                AuditTarget::default().with_new::<Selector>("ceiling", &ceiling),
                async {
                    let ceiling: Option<Vec<Selector>> =
                        ceiling.map(|ceiling| list(&ceiling.words)).transpose()?;
                    let policy = self.current().await?;
                    for selector in ceiling.iter().flatten() {
                        policy.expand(selector).map_err(Error::not_found)?;
                    }
                    self.save_ceiling(ceiling.as_deref()).await?;
                    self.get(caller).await
                },
            )
            .await
    }

    pub(crate) async fn current(&self) -> StoreResult<EgressPolicy> {
        let groups = sql("SELECT name, rules FROM host_groups");
        let groups = self.db.by_key(groups, |row| Ok((row.parsed(0)?, row.json(1)?))).await?;
        let ceiling = self.db.one(sql("SELECT rules FROM ceiling"), |row| row.json(0)).await?;
        Ok(EgressPolicy { groups: groups.into_iter().collect(), ceiling })
    }

    async fn save_group(&self, name: &Name, rules: &[Rule]) -> StoreResult<()> {
        let mut statements = vec![sql("DELETE FROM host_groups WHERE name = $1").text(name)];
        if !rules.is_empty() {
            statements.push(
                sql("INSERT INTO host_groups (name, rules) VALUES ($1, $2)")
                    .text(name)
                    .text(serde_json::to_string(rules)?),
            );
        }
        self.db.write(statements).await
    }

    pub(crate) async fn save_ceiling(&self, ceiling: Option<&[Selector]>) -> StoreResult<()> {
        let mut statements = vec![sql("DELETE FROM ceiling")];
        if let Some(ceiling) = ceiling {
            statements
                .push(sql("INSERT INTO ceiling (rules) VALUES ($1)").text(serde_json::to_string(ceiling)?));
        }
        self.db.write(statements).await
    }
}
