//! What a person's teams mean for their rights, and for the names of what they make.

use super::ownership::Scope;
use super::people::Principal;
use crate::storage::db::engine::Row;
use crate::storage::db::{StoreError, StoreResult};
use muster_common::base::ids::Name;
use muster_common::base::wire;
use muster_common::fleet::role::Role;
use muster_common::{Error, Result};
use std::collections::BTreeMap;

/// The values of `team_members.added_by`.
pub(crate) const BY_HUB: &str = "hub";
pub(crate) const BY_TEAM: &str = "team";
pub(crate) const BY_PROVIDER: &str = "provider";

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Memberships {
    pub roles: BTreeMap<Name, Role>,
    /// The team of their work outside any team's repository, if only one could be meant. A team whose own admin has
    /// added them never is, or that admin could read the jobs of whomever they liked.
    home: Option<Name>,
}

impl Memberships {
    /// The column has `TEAM:ROLE:ADDED_BY` for each, with spaces between.
    pub(super) fn read(row: &Row) -> StoreResult<Self> {
        let (mut roles, mut homes) = (BTreeMap::new(), Vec::new());
        for entry in row.get::<Option<String>>("memberships")?.unwrap_or_default().split_whitespace() {
            let [team, role, added_by] = entry.split(':').collect::<Vec<_>>()[..] else {
                return Err(StoreError::failed("a membership is damaged"));
            };
            let team: Name = team.parse().map_err(StoreError::failed)?;
            let role: Role = role.parse().map_err(StoreError::failed)?;
            homes.extend((added_by != BY_TEAM && role >= Role::Submitter).then(|| team.clone()));
            roles.insert(team, role);
        }
        Ok(Self { roles, home: homes.pop().filter(|_| homes.is_empty()) })
    }

    pub(super) fn at_most(&self, most: Role) -> Self {
        let roles = self.roles.iter().map(|(team, role)| (team.clone(), most.min(*role))).collect();
        Self { roles, home: self.home.clone() }
    }
}

pub(crate) fn no_such_team(name: &Name) -> Error {
    Error::not_found(format!("no team is named {name}")).hint("`muster team list` shows yours")
}

/// Each team has names of its own, so that a name which is taken tells nothing of another team.
pub(crate) fn name_in_team(team: Option<&Name>, name: &str) -> String {
    match team {
        Some(team) if !name.starts_with(&format!("{team}.")) => format!("{team}.{name}"),
        _ => name.to_owned(),
    }
}

/// What a person means who may have left out the team. `visible` are the names that they see, each with its team.
pub(crate) fn whole_name<'a>(
    typed: &str,
    visible: impl Iterator<Item = (&'a Name, Option<&'a Name>)>,
) -> Result<Name> {
    let typed: Name = typed.parse()?;
    let fitting = visible.filter(|(name, team)| name.as_str() == name_in_team(*team, typed.as_str()));
    match Vec::from_iter(fitting.map(|(name, _)| name)).as_slice() {
        [only] => Ok((*only).clone()),
        several if several.is_empty() || several.contains(&&typed) => Ok(typed),
        several => Err(Error::refused(format!("{typed} could mean {}", wire::strings(several).join(" or ")))
            .hint("give the whole name")),
    }
}

impl Principal {
    /// The names of the teams that they are in, which is what the column `team` of a table holds.
    pub(crate) fn team_names(&self) -> Vec<Name> {
        self.teams.roles.keys().cloned().collect()
    }

    /// A viewer of the hub is no more than that in any team.
    pub(crate) fn role_in(&self, team: &Name) -> Option<Role> {
        let role = *self.teams.roles.get(team)?;
        Some(if self.role.includes(Role::Submitter) { role } else { Role::Viewer })
    }

    pub(crate) fn submits_for(&self, team: &Name) -> bool {
        self.is_admin() || self.role_in(team) >= Some(Role::Submitter)
    }

    pub(crate) fn home_team(&self) -> Option<&Name> {
        self.teams.home.as_ref()
    }

    pub(crate) fn administered_teams(&self) -> Vec<&Name> {
        self.teams.roles.keys().filter(|team| self.role_in(team) == Some(Role::Admin)).collect()
    }

    /// Of the hub, or of a team.
    pub(crate) fn is_any_admin(&self) -> bool {
        self.is_admin() || !self.administered_teams().is_empty()
    }

    /// Whether they may know of what that team has. What has no team is the whole hub's.
    pub(crate) fn sees_team(&self, team: Option<&Name>) -> bool {
        self.is_admin() || self.all_repositories || team.is_none_or(|team| self.role_in(team).is_some())
    }

    /// Whether figures about the whole fleet would tell them of other teams' work.
    pub(crate) fn sees_only_their_teams(&self) -> bool {
        !self.teams.roles.is_empty() && super::scope(self) != Scope::All
    }
}

impl super::people::People {
    /// The whole name for a new schedule, trigger or campaign of that team.
    pub(crate) async fn new_name(&self, team: Option<&Name>, name: &str) -> Result<Name> {
        let typed = name.parse::<Name>().map_err(|fault| fault.in_field("name"))?;
        if let Some((start, _)) = name.split_once('.').filter(|_| team.is_none())
            && self.has_team(start).await?
        {
            return Err(Error::refused(format!("the names that start with `{start}.` are a team's"))
                .hint("choose another")
                .in_field("name"));
        }
        name_in_team(team, typed.as_str()).parse().map_err(|_| {
            Error::invalid("with its team's name before it, that name has more than 63 characters")
                .hint("choose a shorter one")
                .in_field("name")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_needs_its_team_only_where_two_could_be_meant() {
        let named = |name, team: Option<&str>| (Name::from_hint(name), team.map(Name::from_hint));
        let all = [
            named("web.nightly", Some("web")),
            named("api.nightly", Some("api")),
            named("web.weekly", Some("web")),
            named("web.own", Some("web")),
            named("own", None),
        ];
        let meant = |typed| whole_name(typed, all.iter().map(|(name, team)| (name, team.as_ref())));
        for (typed, whole) in
            [("weekly", "web.weekly"), ("api.nightly", "api.nightly"), ("own", "own"), ("absent", "absent")]
        {
            assert_eq!(meant(typed).unwrap().as_str(), whole);
        }
        assert!(meant("nightly").unwrap_err().to_string().contains("web.nightly or api.nightly"));
    }
}
