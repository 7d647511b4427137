//! The routes for teams.

use super::call::Call;
use super::fields::Nothing;
use super::reply::{self, Reply};
use super::route::Route;
use muster_common::agent::usage::Money;
use muster_common::fleet::role::Role::{self, Admin, Viewer};
use muster_common::{Error, Result, json};
use muster_proto::v1::{MembersRequest, SetTeamRequest, Words};
use schemars::JsonSchema;
use serde::Deserialize;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::new(
            "GET /teams",
            "list_teams",
            Viewer,
            "List your teams, or as an admin all",
            async |call: Call, _: Nothing| {
                reply::array(&call.hub.teams.list(&call.caller).await?, json::Team::of)
            },
        ),
        Route::new(
            "POST /teams/{name}",
            "create_team",
            Admin,
            "Make a team",
            async |call: Call, given: Settings| {
                reply::json(json::Team::of(
                    &call.hub.teams.create(&call.caller, given.request(call.id)?).await?,
                ))
            },
        ),
        Route::new(
            "PUT /teams/{name}",
            "set_team",
            Admin,
            "Change a team's share, budget or groups",
            async |call: Call, given: Settings| {
                reply::json(json::Team::of(&call.hub.teams.set(&call.caller, given.request(call.id)?).await?))
            },
        ),
        Route::new(
            "DELETE /teams/{name}",
            "remove_team",
            Admin,
            "Remove a team that owns nothing",
            async |call: Call, _: Nothing| reply::done(call.hub.teams.remove(&call.caller, call.id).await?),
        ),
        Route::new(
            "POST /teams/{name}/add",
            "add_members",
            Admin,
            "Add people to a team, or change their role",
            add,
        ),
        Route::new(
            "POST /teams/{name}/remove",
            "remove_members",
            Admin,
            "Take people out of a team",
            async |call: Call, Leavers { people }| {
                let request = MembersRequest { team: call.id, people, role: None };
                reply::json(json::Team::of(&call.hub.teams.remove_members(&call.caller, request).await?))
            },
        ),
    ]
}

/// What is left out stays as it is.
#[derive(Deserialize, JsonSchema)]
struct Settings {
    /// Its weight when teams wait for the same nodes. A new team has 1
    #[schemars(range(min = 1, max = 1000))]
    share: Option<u32>,
    /// 0 takes the budget away
    daily_budget_usd: Option<f64>,
    /// The provider's groups whose people are its viewers
    viewer_groups: Option<Vec<String>>,
    /// The same for its submitters
    submitter_groups: Option<Vec<String>>,
    /// The same for its admins
    admin_groups: Option<Vec<String>>,
}

impl Settings {
    fn request(self, name: String) -> Result<SetTeamRequest> {
        // An amount that rounds to nothing must not take the budget away.
        let budget = |dollars: f64| {
            let money = Money::from_dollars(dollars).filter(|money| money.0 > 0 || dollars == 0.0);
            let fault = || {
                Error::invalid("give a daily budget in dollars, or 0 for none").in_field("daily_budget_usd")
            };
            money.map(|money| money.0).ok_or_else(fault)
        };
        let [viewer_groups, submitter_groups, admin_groups] =
            [self.viewer_groups, self.submitter_groups, self.admin_groups]
                .map(|list| list.map(|words| Words { words }));
        let daily_budget = self.daily_budget_usd.map(budget).transpose()?;
        Ok(SetTeamRequest {
            name,
            share: self.share,
            daily_budget,
            viewer_groups,
            submitter_groups,
            admin_groups,
        })
    }
}

#[derive(Deserialize, JsonSchema)]
struct Newcomers {
    people: Vec<String>,
    /// `submitter` by default
    role: Option<Role>,
}

#[derive(Deserialize, JsonSchema)]
struct Leavers {
    people: Vec<String>,
}

async fn add(call: Call, Newcomers { people, role }: Newcomers) -> Result<Reply<json::Team>> {
    let request = MembersRequest { team: call.id, people, role: role.map(|role| role.to_string()) };
    reply::json(json::Team::of(&call.hub.teams.add_members(&call.caller, request).await?))
}
