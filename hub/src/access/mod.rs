//! Who may do what. Every read and every change asks [`authorize`], and every list is limited by [`scope`].

mod action;
mod actor;
mod api_token_rows;
pub(crate) mod api_tokens;
pub(crate) mod audit;
pub(crate) mod authority;
mod key_holders;
pub(crate) mod ownership;
pub(crate) mod people;
pub(crate) mod policy;
pub(crate) mod secret_rows;
pub(crate) mod secrets;
pub(crate) mod sessions;
pub(crate) mod teams;
mod throttle;

pub(crate) use action::Action;
pub(crate) use actor::{Access, Actor, Items, PeerKey, RequestInfo};

use crate::access::ownership::{Ownership, Scope};
use crate::access::people::Principal;
use action::Circle;
use muster_common::Error;
use muster_common::base::ids::{JobId, Name, RepositoryId};
use muster_common::base::text::quoted;
use muster_common::fleet::role::Role;
use muster_common::job::Job;

pub(crate) enum Resource<'a> {
    /// Nothing in particular, so only the role counts.
    Hub,
    Job(&'a JobId, Ownership),
    Schedule(&'a Name, Ownership),
    /// A trigger or a campaign.
    Automation(&'a Name, Ownership),
    Repository {
        id: &'a RepositoryId,
        users: &'a [Name],
        is_added: bool,
        team: Option<&'a Name>,
    },
    /// What belongs to that team, or with `None` to the whole hub.
    Team(Option<&'a Name>),
    Node(&'a str),
    /// A role that the actor hands on.
    Role(Role),
}

impl<'a> From<&'a Job> for Resource<'a> {
    fn from(job: &'a Job) -> Self {
        Self::Job(&job.id, job.into())
    }
}

pub(crate) fn authorize<'a>(
    actor: &Principal,
    action: Action,
    resource: impl Into<Resource<'a>>,
) -> Result<(), Error> {
    let (resource, name) = (resource.into(), &actor.name);
    let is_about_itself =
        actor.role == Role::Node && matches!(resource, Resource::Node(node) if node == name.as_str());
    if is_about_itself && matches!(action, Action::ReadFleet | Action::DiagnoseNode | Action::CollectGarbage)
    {
        return Ok(());
    }
    let least_role = action.least_role();
    if !(action.circle() == Circle::Admins && actor.is_any_admin()) {
        require_role(actor, least_role)?;
    }
    if actor.is_admin() {
        return Ok(());
    }
    match resource {
        Resource::Hub | Resource::Node(_) => Ok(()),
        Resource::Team(None) => require_role(actor, least_role),
        Resource::Team(Some(team)) => require_role_in(actor, team, least_role),
        // Such a token is an admin only within its owner's teams.
        Resource::Role(Role::Admin) if actor.is_any_admin() => Ok(()),
        Resource::Role(role) => require_role(actor, role),
        Resource::Job(id, ownership) => {
            require_circle(actor, action, &ownership, &format!("job {id}"), || no_such_job(id.as_str()))
        }
        Resource::Schedule(name, ownership) => {
            require_circle(actor, action, &ownership, name.as_str(), || no_such_schedule(name.as_str()))
        }
        Resource::Automation(name, ownership) => {
            require_circle(actor, action, &ownership, name.as_str(), || no_such_automation(name.as_str()))
        }
        Resource::Repository { team: Some(team), .. }
            if action.circle() >= Circle::Admins && actor.role_in(team).is_some() =>
        {
            require_role_in(actor, team, Role::Admin)
        }
        Resource::Repository { team: Some(team), users, .. }
            if !users.contains(name) && actor.role_in(team).is_some() =>
        {
            require_role_in(actor, team, least_role)
        }
        Resource::Repository { id, users, .. } if !users.contains(name) => {
            Err(no_such_repository(actor, id.as_str()))
        }
        Resource::Repository { id, users, is_added, .. }
            if action.circle() >= Circle::Admins && (is_added || users.len() > 1) =>
        {
            Err(Error::denied(format!("an admin has added repository {id}"))
                .hint("only an admin may do this"))
        }
        Resource::Repository { .. } => require_role(actor, least_role),
    }
}

/// The jobs for which [`authorize`] allows [`Action::ReadJob`], as a condition on a query.
pub(crate) fn scope(actor: &Principal) -> Scope {
    if actor.is_admin() || actor.all_repositories {
        Scope::All
    } else {
        Scope::Of { person: actor.name.clone(), owns_since: actor.owns_since, teams: actor.team_names() }
    }
}

impl Principal {
    pub(crate) fn may<'a>(&self, action: Action, resource: impl Into<Resource<'a>>) -> bool {
        authorize(self, action, resource).is_ok()
    }

    pub(crate) fn is_admin(&self) -> bool {
        self.role == Role::Admin
    }

    /// Whether this still has every right that it had then.
    pub(crate) fn has_rights_of(&self, earlier: &Self) -> bool {
        self.role.includes(earlier.role)
            && (self.is_admin()
                || (self.all_repositories >= earlier.all_repositories
                    && self.repositories.is_superset(&earlier.repositories)
                    && earlier.teams.roles.keys().all(|team| self.role_in(team) >= earlier.role_in(team))))
    }
}

fn require_role(Principal { name, role, .. }: &Principal, needed: Role) -> Result<(), Error> {
    if role.includes(needed) {
        return Ok(());
    }
    Err(Error::denied(format!("this needs the {needed} role, and {name} has the {role} role"))
        .hint("an admin can make a token for another"))
}

fn require_role_in(actor: &Principal, team: &Name, needed: Role) -> Result<(), Error> {
    let role = actor.role_in(team).ok_or_else(|| teams::no_such_team(team))?;
    if role.includes(needed) {
        return Ok(());
    }
    let name = &actor.name;
    Err(Error::denied(format!(
        "this needs the {needed} role in the team {team}, where {name} has the {role} role"
    ))
    .hint("`muster team list` shows its admins"))
}

fn require_circle(
    actor: &Principal,
    action: Action,
    Ownership { owner, repository, since, team }: &Ownership,
    what: &str,
    absent: impl FnOnce() -> Error,
) -> Result<(), Error> {
    let is_listed = repository.as_ref().is_some_and(|id| actor.repositories.contains(id));
    let role = team.as_ref().and_then(|team| actor.role_in(team));
    // Whoever leaves a team leaves their work to it.
    let has_left = team.is_some() && role.is_none() && !is_listed;
    let circle = if *owner == actor.name && *since >= actor.owns_since && !has_left {
        Circle::Owner
    } else if role == Some(Role::Admin) {
        Circle::Admins
    } else if is_listed || role == Some(Role::Submitter) {
        Circle::Team
    } else if actor.all_repositories || role.is_some() {
        Circle::Readers
    } else {
        // The same answer as for something that does not exist, so that asking reveals nothing.
        return Err(absent());
    };
    if circle >= action.circle() {
        return Ok(());
    }
    let others = if action.circle() == Circle::Team { ", the people on its repository" } else { "" };
    Err(Error::denied(format!("{what} is {owner}'s"))
        .hint(format!("only they{others} or an admin may do this")))
}

pub(crate) fn no_such_job(prefix: &str) -> Error {
    Error::not_found(format!("no job has the id {}", quoted(prefix))).hint("`muster jobs` lists them")
}

pub(crate) fn no_such_schedule(name: &str) -> Error {
    Error::not_found(format!("no schedule is named {name}")).hint("`muster schedule list` shows them")
}

pub(crate) fn no_such_automation(name: &str) -> Error {
    Error::not_found(format!("no trigger or campaign is named {name}"))
        .hint("`muster trigger list` and `muster campaign list` show them")
}

pub(crate) fn no_such_repository(actor: &Principal, id: &str) -> Error {
    Error::denied(format!("{} may use no repository {id}", actor.name)).hint("see `muster repo list`")
}

#[cfg(test)]
mod tests {
    use super::*;
    use muster_common::Kind;

    #[test]
    fn a_job_is_open_to_its_owner_its_team_and_readers_in_that_order() {
        let (repository, id) = (RepositoryId::random(), "000000000000".parse().unwrap());
        let person = |name: &str, role| Principal::new(name.parse().unwrap(), role);
        let on_it = std::sync::Arc::new([repository.clone()].into());
        let job =
            Ownership { owner: "owner".parse().unwrap(), repository: Some(repository), since: 5, team: None };
        let (ok, denied, absent) = (None, Some(Kind::Denied), Some(Kind::NotFound));
        for (actor, expected) in [
            (person("owner", Role::Submitter), [ok; 3]),
            (person("admin", Role::Admin), [ok; 3]),
            (Principal { repositories: on_it, ..person("team", Role::Submitter) }, [ok, ok, denied]),
            (Principal { all_repositories: true, ..person("reader", Role::Submitter) }, [ok, denied, denied]),
            (person("owner", Role::Viewer), [ok, denied, denied]),
            (person("stranger", Role::Submitter), [absent; 3]),
            (Principal { owns_since: 6, ..person("owner", Role::Submitter) }, [absent; 3]),
            (person("owner", Role::Node), [denied; 3]),
        ] {
            let answers = [Action::ReadJob, Action::RetryJob, Action::CancelJob].map(|action| {
                authorize(&actor, action, Resource::Job(&id, job.clone())).err().map(|refusal| refusal.kind())
            });
            assert_eq!(answers, expected, "{actor:?}");
        }
    }
}
