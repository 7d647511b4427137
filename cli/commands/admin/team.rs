//! `muster team`

use crate::Context;
use crate::client::{words, words_if_any};
use crate::ui::output;
use anyhow::Result;
use muster_common::agent::usage::Money;
use muster_common::base::ids::Name;
use muster_common::base::wire;
use muster_common::config::settings::values;
use muster_common::fleet::role::Role;
use muster_common::{json, require};
use muster_proto::v1::{ListTeamsRequest, MembersRequest, RemoveTeamRequest, SetTeamRequest, Team};

/// Keep the work of teams apart on one hub
#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make a team (admins only)
    #[command(after_help = "Examples:
  muster team create web
  muster team create web --daily-budget 200 --submitter-group web --admin-group web:owners")]
    Create(Settings),
    /// List your teams, or as an admin all
    #[command(after_help = "Examples:
  muster team list")]
    List,
    /// Change a team's share, budget or groups (admins only)
    ///
    /// Each list that is given replaces the old one, and the rest stays as it is.
    #[command(after_help = "Examples:
  muster team set web --share 3
  muster team set web --clear daily-budget")]
    Set {
        #[command(flatten)]
        settings: Settings,
        /// Take the budget away, or empty one of the lists
        #[arg(long, value_name = "WHAT")]
        clear: Vec<Part>,
    },
    /// Add people to a team, or change their role in it (admins of the hub or the team)
    #[command(after_help = "Examples:
  muster team add web dev ci
  muster team add web lead --role admin")]
    Add {
        name: Name,
        #[arg(value_name = "PERSON", required = true)]
        people: Vec<Name>,
        /// viewer, submitter or admin
        #[arg(long, default_value = "submitter", value_parser = |text: &str| wire::word::<Role>(text, "role"))]
        role: Role,
    },
    /// Take people out of a team, which keeps their jobs (admins of the hub or the team)
    #[command(after_help = "Examples:
  muster team remove web ci")]
    Remove {
        name: Name,
        #[arg(value_name = "PERSON", required = true)]
        people: Vec<Name>,
    },
    /// Remove a team that owns nothing any more (admins only)
    #[command(after_help = "Examples:
  muster team rm web")]
    Rm { name: Name },
}

#[derive(clap::Args)]
pub(crate) struct Settings {
    name: Name,
    /// Its weight when teams wait for the same nodes, from 1 to 1000. A new team has 1
    #[arg(long, value_name = "N", value_parser = |text: &str| values::whole_number(text, 1..=1000))]
    share: Option<u32>,
    /// What its agents may cost on one day in UTC
    #[arg(long, value_name = "DOLLARS", value_parser = values::cost)]
    daily_budget: Option<Money>,
    /// A group of the sign-in provider whose people read the team's work
    #[arg(long, value_name = "GROUP")]
    viewer_group: Vec<String>,
    /// One whose people run jobs too
    #[arg(long, value_name = "GROUP")]
    submitter_group: Vec<String>,
    /// One whose people are the team's admins
    #[arg(long, value_name = "GROUP")]
    admin_group: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Part {
    DailyBudget,
    ViewerGroup,
    SubmitterGroup,
    AdminGroup,
}

/// What was given, or `nothing` if --clear names that part.
fn or_cleared<T>(clear: &[Part], part: Part, given: Option<T>, nothing: T) -> Result<Option<T>> {
    require!(
        !clear.contains(&part) || given.is_none(),
        "something is both given and named by --clear; leave one out"
    );
    Ok(given.or(clear.contains(&part).then_some(nothing)))
}

impl Settings {
    fn request(self, clear: &[Part]) -> Result<SetTeamRequest> {
        let groups =
            |part, given: &[String]| or_cleared(clear, part, words_if_any(given), words::<String>(&[]));
        Ok(SetTeamRequest {
            name: self.name.into(),
            share: self.share,
            daily_budget: or_cleared(clear, Part::DailyBudget, self.daily_budget.map(|budget| budget.0), 0)?,
            viewer_groups: groups(Part::ViewerGroup, &self.viewer_group)?,
            submitter_groups: groups(Part::SubmitterGroup, &self.submitter_group)?,
            admin_groups: groups(Part::AdminGroup, &self.admin_group)?,
        })
    }
}

fn today(team: &Team) -> String {
    let budget = team.daily_budget.map(|budget| format!(" of {}", Money(budget))).unwrap_or_default();
    format!("{}{budget}", Money(team.spent_today))
}

fn members(team: &Team, role: Role, if_empty: &str) -> String {
    let with_role = team.members.iter().filter(|member| member.role == role.to_string());
    output::list_or(&Vec::from_iter(with_role.map(|member| &member.name)), if_empty)
}

fn row(team: &Team) -> Vec<String> {
    let people = [Role::Admin, Role::Submitter, Role::Viewer].map(|role| members(team, role, "-"));
    [
        &[team.name.clone(), team.share.to_string(), today(team), output::list_or(&team.nodes, "-")][..],
        &people,
    ]
    .concat()
}

fn show(team: &Team) -> Result<()> {
    let fields = [
        ("team", team.name.clone()),
        ("share", team.share.to_string()),
        ("today", today(team)),
        ("admins", members(team, Role::Admin, "")),
        ("submitters", members(team, Role::Submitter, "")),
        ("viewers", members(team, Role::Viewer, "")),
        ("admin groups", team.admin_groups.join(", ")),
        ("submitter groups", team.submitter_groups.join(", ")),
        ("viewer groups", team.viewer_groups.join(", ")),
        ("nodes", team.nodes.join(", ")),
    ];
    output::fields(fields.map(|(name, text)| (name, Some(text))))
}

impl Command {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let mut access = context.hub().await?.access();
        let of = |name: Name, people: Vec<Name>, role| MembersRequest {
            team: name.into(),
            people: wire::strings(people),
            role,
        };
        let team = match self {
            Self::Create(settings) => access.create_team(settings.request(&[])?).await?,
            Self::Set { settings, clear } => {
                let request = settings.request(&clear)?;
                require!(
                    request != SetTeamRequest { name: request.name.clone(), ..Default::default() },
                    "nothing to set; `muster team set --help` lists what can be"
                );
                access.set_team(request).await?
            }
            Self::Add { name, people, role } => {
                access.add_members(of(name, people, Some(role.to_string()))).await?
            }
            Self::Remove { name, people } => access.remove_members(of(name, people, None)).await?,
            Self::Rm { name } => {
                access.remove_team(RemoveTeamRequest { name: name.to_string() }).await?;
                let json = serde_json::json!({"name": name, "removed": true});
                return output::either(context.json, &json, &format!("removed the team {name}"));
            }
            Self::List => {
                let teams = access.list_teams(ListTeamsRequest {}).await?.into_inner().teams;
                if context.json {
                    return output::json(&teams.iter().map(json::Team::value).collect()).map(|()| 0);
                }
                let (rows, hint) = (
                    teams.iter().map(row).collect(),
                    "you are in no team; an admin makes one with `muster team create NAME`",
                );
                return output::listing("NAME SHARE TODAY NODES ADMINS SUBMITTERS VIEWERS", rows, hint)
                    .map(|()| 0);
            }
        };
        if context.json { output::json(&json::Team::value(team.get_ref())) } else { show(team.get_ref()) }
            .map(|()| 0)
    }
}
