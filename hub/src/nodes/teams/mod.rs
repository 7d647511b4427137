//! Making, changing and removing teams, and who is in them.

mod rows;

pub(super) use rows::Groups;

use crate::access::audit::{AuditTarget, valid_list, valid_word};
use crate::access::people::People;
use crate::access::teams::{BY_HUB, BY_PROVIDER, BY_TEAM, no_such_team};
use crate::access::{Action, Actor, Resource, authorize};
use crate::background::to_completion;
use crate::fleet::{Dispatcher, TeamLimits};
use crate::storage::Db;
use crate::storage::db::engine::{Statement, sql};
use crate::storage::events::{self, EventLog};
use muster_common::agent::usage::Money;
use muster_common::base::ids::Name;
use muster_common::base::text::quoted;
use muster_common::base::wire;
use muster_common::fleet::role::Role;
use muster_common::json::events::TeamState;
use muster_common::{Result, refuse_unless, require};
use muster_proto::v1::event::Status;
use muster_proto::v1::{self as proto, MembersRequest, SetTeamRequest, TeamStatus};
use rows::TeamRow;
use std::sync::Arc;

/// It leaves room for the names that start with it.
const MAX_NAME: usize = 30;
const MAX_SHARE: u32 = 1000;
const MAX_BUDGET: u64 = 1_000_000_000_000_000;
const MAX_GROUPS: usize = 100;
const MAX_PEOPLE_AT_ONCE: usize = 1000;

pub(crate) struct Teams {
    pub db: Db,
    pub events: EventLog,
    pub people: People,
    pub fleet: Dispatcher,
    /// Changes take turns, so that the scheduler learns of them in the order in which they were stored.
    pub changing: tokio::sync::Mutex<()>,
}

/// The row with what the request sets.
fn changed(mut row: TeamRow, request: SetTeamRequest) -> Result<TeamRow> {
    row.limits.share = request.share.unwrap_or(row.limits.share);
    require!(
        (1..=MAX_SHARE).contains(&row.limits.share),
        [share],
        "{share} must be between 1 and {MAX_SHARE}"
    );
    if let Some(budget) = request.daily_budget {
        require!(budget <= MAX_BUDGET, "a daily budget is at most a billion dollars");
        row.limits.daily_budget = (budget > 0).then_some(Money(budget));
    }
    let Groups { viewers, submitters, admins } = &mut row.groups;
    for (groups, given) in [
        (viewers, request.viewer_groups),
        (submitters, request.submitter_groups),
        (admins, request.admin_groups),
    ] {
        let Some(given) = given else { continue };
        let is_group = |group: &String| (1..=255).contains(&group.len()) && !group.contains(char::is_control);
        require!(
            given.words.len() <= MAX_GROUPS && given.words.iter().all(is_group),
            "a role has at most {MAX_GROUPS} groups, and each is one line of 1 to 255 bytes"
        );
        *groups = given.words;
    }
    Ok(row)
}

fn target_of(request: &SetTeamRequest) -> AuditTarget {
    AuditTarget::valid::<Name>(&request.name)
        .with("share", request.share)
        .with("daily_budget", request.daily_budget.map(Money))
        .with_new::<String>("viewer_groups", &request.viewer_groups)
        .with_new::<String>("submitter_groups", &request.submitter_groups)
        .with_new::<String>("admin_groups", &request.admin_groups)
}

/// Has the provider asked about everybody at once, since its groups now mean something else.
fn renew_everybody() -> Statement {
    sql("UPDATE identities SET renew_at = 0 WHERE renew_at IS NOT NULL")
}

pub(super) fn news<'a>(teams: impl IntoIterator<Item = &'a Name>, state: TeamState) -> Option<Statement> {
    let event = |name: &Name| Status::Team(TeamStatus { name: name.to_string(), state: state.to_string() });
    events::insert(teams.into_iter().map(event).collect())
}

impl Teams {
    pub(crate) async fn list(&self, caller: &Actor) -> Result<Vec<proto::Team>> {
        authorize(caller, Action::ReadTeam, Resource::Hub)?;
        let mut teams = Vec::new();
        for row in self.rows().await?.into_iter().filter(|row| caller.sees_team(Some(&row.name))) {
            teams.push(self.describe(row).await?);
        }
        Ok(teams)
    }

    pub(crate) async fn create(
        self: &Arc<Self>,
        caller: &Actor,
        request: SetTeamRequest,
    ) -> Result<proto::Team> {
        let (teams, target) = (self.clone(), target_of(&request));
        let work = to_completion(async move {
            let is_plain = |letter: char| {
                letter.is_ascii_lowercase() || letter.is_ascii_digit() || "-_".contains(letter)
            };
            require!(
                request.name.len() <= MAX_NAME && request.name.chars().all(is_plain),
                "{} is not a team's name: use up to {MAX_NAME} small letters, digits, `_` and `-`",
                quoted(&request.name)
            );
            let (name, limits) = (request.name.parse()?, TeamLimits { share: 1, daily_budget: None });
            let created_at = crate::clock::now().as_millisecond();
            let row = changed(TeamRow { name, limits, groups: Groups::default(), created_at }, request)?;
            let _changing = teams.changing.lock().await;
            let mut statements = row.insert()?;
            statements.extend((row.groups != Groups::default()).then(renew_everybody));
            teams.write(&row.name, TeamState::Created, statements).await?;
            teams.describe(row).await
        });
        caller.audited(Action::CreateTeam, target, work).await
    }

    pub(crate) async fn set(
        self: &Arc<Self>,
        caller: &Actor,
        request: SetTeamRequest,
    ) -> Result<proto::Team> {
        let (teams, target) = (self.clone(), target_of(&request));
        let work = to_completion(async move {
            let _changing = teams.changing.lock().await;
            let before = teams.find(&request.name).await?;
            let row = changed(before.clone(), request)?;
            let statements =
                [row.update()?].into_iter().chain((row.groups != before.groups).then(renew_everybody));
            teams.write(&row.name, TeamState::Changed, statements.collect()).await?;
            teams.describe(row).await
        });
        caller.audited(Action::SetTeam, target, work).await
    }

    pub(crate) async fn remove(self: &Arc<Self>, caller: &Actor, name: String) -> Result<()> {
        let (teams, target) = (self.clone(), AuditTarget::valid::<Name>(&name));
        let work = to_completion(async move {
            let _changing = teams.changing.lock().await;
            let name = teams.find(&name).await?.name;
            let statements = rows::delete(&name).into_iter().chain([renew_everybody()]);
            teams.write(&name, TeamState::Removed, statements.collect()).await
        });
        caller.audited(Action::RemoveTeam, target, work).await
    }

    pub(crate) async fn add_members(
        self: &Arc<Self>,
        caller: &Actor,
        request: MembersRequest,
    ) -> Result<proto::Team> {
        self.change_members(caller, Action::AddMembers, request).await
    }

    pub(crate) async fn remove_members(
        self: &Arc<Self>,
        caller: &Actor,
        request: MembersRequest,
    ) -> Result<proto::Team> {
        self.change_members(caller, Action::RemoveMembers, request).await
    }

    async fn change_members(
        self: &Arc<Self>,
        caller: &Actor,
        action: Action,
        request: MembersRequest,
    ) -> Result<proto::Team> {
        let target = AuditTarget::valid::<Name>(&request.team)
            .with("people", valid_list::<Name>(&request.people))
            .with("role", valid_word(request.role()));
        let (teams, asker) = (self.clone(), caller.clone());
        let work = to_completion(async move {
            authorize(&asker, action, Resource::Team(Some(&request.team.parse()?)))?;
            let _changing = teams.changing.lock().await;
            let (row, people) = (teams.find(&request.team).await?, wire::parse_all::<Name>(&request.people)?);
            require!(
                (1..=MAX_PEOPLE_AT_ONCE).contains(&people.len()),
                "name 1 to {MAX_PEOPLE_AT_ONCE} people"
            );
            for member in teams.members(&row.name).await? {
                refuse_unless!(
                    member.added_by != BY_PROVIDER || !request.people.contains(&member.name),
                    "{} is in the team by the provider's groups; change those, at the provider",
                    member.name
                );
            }
            let statements = if action == Action::AddMembers {
                let role = request.role.map_or(Ok(Role::Submitter), |role| wire::word(&role, "role"))?;
                require!(
                    role != Role::Node,
                    "a member is a viewer, a submitter or an admin; a node joins a team with its token"
                );
                rows::add_members(&row.name, &people, role, if asker.is_admin() { BY_HUB } else { BY_TEAM })
            } else {
                let people = std::collections::BTreeSet::from_iter(&people);
                people.into_iter().map(|person| rows::remove_member(&row.name, person)).collect()
            };
            teams.write(&row.name, TeamState::Changed, statements).await?;
            teams.describe(row).await
        });
        caller.audited(action, target, work).await
    }

    async fn find(&self, name: &str) -> Result<TeamRow> {
        let name = name.parse()?;
        self.row(&name).await?.ok_or_else(|| no_such_team(&name))
    }

    /// Stores a change with its event, and tells the open streams and the scheduler.
    async fn write(&self, name: &Name, state: TeamState, mut statements: Vec<Statement>) -> Result<()> {
        statements.extend(news([name], state));
        self.people.change_rights(None, statements).await?;
        self.people.announce_revocation();
        self.events.wake_readers();
        let (name, limits) = (name.clone(), self.row(name).await?.map(|row| row.limits));
        Ok(self.fleet.apply(move |fleet, _| fleet.set_team(&name, limits)).await?)
    }

    async fn describe(&self, TeamRow { name, limits, groups, created_at }: TeamRow) -> Result<proto::Team> {
        let team = name.clone();
        let (spent, nodes) = self
            .fleet
            .apply(move |fleet, now| (fleet.spent_today(Some(&team), now), fleet.nodes_of_team(&team)))
            .await?;
        Ok(proto::Team {
            members: self.members(&name).await?,
            name: name.into(),
            share: limits.share,
            daily_budget: limits.daily_budget.map(|budget| budget.0),
            spent_today: spent.0,
            viewer_groups: groups.viewers,
            submitter_groups: groups.submitters,
            admin_groups: groups.admins,
            nodes: wire::strings(nodes),
            created_at,
        })
    }
}
