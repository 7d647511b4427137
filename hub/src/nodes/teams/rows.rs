//! Rows of teams and their members.

use super::Teams;
use crate::fleet::TeamLimits;
use crate::storage::db::engine::{Row, Statement, Value, sql};
use crate::storage::db::{StoreError, StoreResult};
use muster_common::base::ids::Name;
use muster_common::fleet::role::Role;
use muster_proto::v1::TeamMember;
use serde::{Deserialize, Serialize};

const MAX_TEAMS: u32 = 1000;
const MAX_MEMBERS: u32 = 1000;

/// What keeps a team from being removed: its name for a person, and a query that finds one.
const POSSESSIONS: [(&str, &str); 7] = [
    ("a repository", "repositories WHERE team = $1"),
    ("a secret", "secrets WHERE substr(name, 1, length($1) + 1) = $1 || '.'"),
    ("a schedule", "schedules WHERE substr(name, 1, length($1) + 1) = $1 || '.'"),
    ("a trigger or a campaign", "automations WHERE substr(name, 1, length($1) + 1) = $1 || '.'"),
    ("a webhook", r#"webhooks WHERE replace(plan, '"team":"' || $1 || '"', '') <> plan"#),
    ("a node", "principals WHERE team = $1 AND NOT revoked"),
    ("a job that has not ended", "job_summaries WHERE team = $1 AND finished_at IS NULL"),
];

/// The provider's groups that give each role. This is a stored format: add fields, with defaults.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Groups {
    pub viewers: Vec<String>,
    pub submitters: Vec<String>,
    pub admins: Vec<String>,
}

impl Groups {
    /// The highest role of somebody who is in those groups.
    pub(crate) fn role_of(&self, theirs: &[String]) -> Option<Role> {
        let roles =
            [(Role::Admin, &self.admins), (Role::Submitter, &self.submitters), (Role::Viewer, &self.viewers)];
        roles
            .into_iter()
            .find(|(_, groups)| groups.iter().any(|group| theirs.contains(group)))
            .map(|(role, _)| role)
    }
}

#[derive(Clone)]
pub(crate) struct TeamRow {
    pub name: Name,
    pub limits: TeamLimits,
    pub groups: Groups,
    pub created_at: i64,
}

fn team(row: &Row) -> StoreResult<TeamRow> {
    let (name, limits) = crate::fleet::rows::jobs::team(row)?;
    Ok(TeamRow { name, limits, groups: row.json("provider_groups")?, created_at: row.get("created_at")? })
}

impl TeamRow {
    fn with_columns(&self, statement: Statement) -> StoreResult<Statement> {
        let budget = self.limits.daily_budget.map(|budget| i64::try_from(budget.0)).transpose();
        let statement = statement.text(&self.name).integer(self.limits.share);
        Ok(statement
            .value(Value::Integer(budget.map_err(StoreError::failed)?))
            .text(serde_json::to_string(&self.groups)?))
    }

    pub(super) fn insert(&self) -> StoreResult<Vec<Statement>> {
        let name = &self.name;
        let insert = sql("INSERT INTO teams (name, share, daily_budget, provider_groups, created_at)
             VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING");
        let provided = |condition: &str| {
            sql(format!("UPDATE teams SET name = name WHERE name = $1 AND {condition}")).text(name)
        };
        Ok(vec![
            (self.with_columns(insert)?.integer(self.created_at))
                .or_conflict(format!("a team is named {name} already; `muster team set {name}` changes it")),
            provided(&format!("(SELECT COUNT(*) FROM teams) <= {MAX_TEAMS}"))
                .or_conflict(format!("a hub has at most {MAX_TEAMS} teams; `muster team rm` makes room")),
            provided("NOT EXISTS (SELECT 1 FROM job_summaries WHERE team = $1) AND NOT EXISTS (SELECT 1 FROM removed_jobs WHERE team = $1)")
                .or_conflict(format!("an earlier team {name} has had jobs, which a new one would see; choose another name")),
        ])
    }

    pub(super) fn update(&self) -> StoreResult<Statement> {
        self.with_columns(sql(
            "UPDATE teams SET share = $2, daily_budget = $3, provider_groups = $4 WHERE name = $1",
        ))
    }
}

pub(super) fn delete(name: &Name) -> Vec<Statement> {
    let lacks = |(what, rows): &(&str, &str)| {
        sql(format!("UPDATE teams SET name = name WHERE name = $1 AND NOT EXISTS (SELECT 1 FROM {rows})"))
            .text(name)
            .or_conflict(format!("the team {name} still has {what}; remove or end that first"))
    };
    let deletes = ["tokens WHERE team", "team_members WHERE team", "teams WHERE name"];
    let deletes = deletes.map(|rows| sql(format!("DELETE FROM {rows} = $1")).text(name));
    POSSESSIONS.iter().map(lacks).chain(deletes).collect()
}

/// An admin of the team never takes back what one of the hub has done, since that would change the person's home.
pub(super) fn add_members(team: &Name, people: &[Name], role: Role, added_by: &str) -> Vec<Statement> {
    let add = |person: &Name| {
        let insert = sql("INSERT INTO team_members (team, person, role, added_by)
             SELECT $1, name, $3, $4 FROM principals WHERE kind = 'person' AND name = $2 AND NOT revoked
             ON CONFLICT (team, person) DO UPDATE SET role = excluded.role,
                 added_by = CASE WHEN excluded.added_by = 'hub' THEN 'hub' ELSE team_members.added_by END");
        (insert.text(team).text(person).text(role).text(added_by)).or_conflict(format!(
            "nobody is named {person}; an admin of the hub can invite them: muster token create --role submitter --name {person} --team {team}"
        ))
    };
    let within_limit = sql(
        "UPDATE teams SET name = name WHERE name = $1 AND (SELECT COUNT(*) FROM team_members WHERE team = $1) <= $2",
    );
    let within_limit = (within_limit.text(team).integer(MAX_MEMBERS))
        .or_conflict(format!("a team has at most {MAX_MEMBERS} members; remove some first"));
    people.iter().map(add).chain([within_limit]).collect()
}

pub(super) fn remove_member(team: &Name, person: &Name) -> Statement {
    (sql("DELETE FROM team_members WHERE team = $1 AND person = $2").text(team).text(person))
        .or_conflict(format!("{person} is not in the team {team}; `muster team list` shows who is"))
}

impl Teams {
    pub(crate) async fn rows(&self) -> StoreResult<Vec<TeamRow>> {
        self.db.all(sql("SELECT * FROM teams ORDER BY name"), team).await
    }

    pub(super) async fn row(&self, name: &Name) -> StoreResult<Option<TeamRow>> {
        self.db.one(sql("SELECT * FROM teams WHERE name = $1").text(name), team).await
    }

    pub(super) async fn members(&self, team: &Name) -> StoreResult<Vec<TeamMember>> {
        let member =
            |row: &Row| Ok(TeamMember { name: row.get(0)?, role: row.get(1)?, added_by: row.get(2)? });
        let query = sql("SELECT person, role, added_by FROM team_members WHERE team = $1 ORDER BY person");
        self.db.all(query.text(team), member).await
    }
}
