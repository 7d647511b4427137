//! The routes for triggers and campaigns.

use super::call::Call;
use super::fields::Nothing;
use super::reply::{self, Reply};
use super::route::Route;
use super::submit::JobFile;
use crate::automation::Change;
use muster_common::agent::usage::Money;
use muster_common::fleet::role::Role::{Submitter, Viewer};
use muster_common::{Result, json};
use muster_proto::v1 as proto;
use schemars::JsonSchema;
use serde::Deserialize;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::new(
            "GET /triggers",
            "list_triggers",
            Viewer,
            "List the triggers",
            async |call: Call, _: Nothing| {
                reply::array(&call.hub.automations.triggers(&call.caller).await?, json::Trigger::of)
            },
        ),
        Route::new(
            "POST /triggers",
            "add_trigger",
            Submitter,
            "Run a job for what happens on a forge",
            add_trigger,
        ),
        Route::new(
            "POST /triggers/{name}/pause",
            "pause_trigger",
            Submitter,
            "Have a trigger start no job",
            |call, _: Nothing| change_trigger(call, Change::Pause),
        ),
        Route::new(
            "POST /triggers/{name}/resume",
            "resume_trigger",
            Submitter,
            "Let a trigger go on",
            |call, given: Resume| change_trigger(call, Change::Resume(millionths(given.budget_usd))),
        ),
        Route::new(
            "DELETE /triggers/{name}",
            "remove_trigger",
            Submitter,
            "Remove a trigger",
            async |call: Call, _: Nothing| reply::done(change_trigger(call, Change::Remove).await.map(drop)?),
        ),
        Route::new(
            "GET /campaigns",
            "list_campaigns",
            Viewer,
            "List the campaigns",
            async |call: Call, _: Nothing| {
                reply::array(&call.hub.automations.campaigns(&call.caller).await?, json::Campaign::of)
            },
        ),
        Route::new(
            "POST /campaigns",
            "start_campaign",
            Submitter,
            "Run a job over many repositories",
            start_campaign,
        ),
        Route::new(
            "GET /campaigns/{name}",
            "get_campaign",
            Viewer,
            "Show each repository of a campaign",
            async |call: Call, _: Nothing| {
                reply::json(json::Campaign::of(&call.hub.automations.campaign(&call.caller, &call.id).await?))
            },
        ),
        Route::new(
            "POST /campaigns/{name}/pause",
            "pause_campaign",
            Submitter,
            "Have a campaign start no job",
            |call, _: Nothing| change_campaign(call, Change::Pause),
        ),
        Route::new(
            "POST /campaigns/{name}/resume",
            "resume_campaign",
            Submitter,
            "Let a campaign go on",
            |call, given: Resume| change_campaign(call, Change::Resume(millionths(given.budget_usd))),
        ),
        Route::new(
            "POST /campaigns/{name}/cancel",
            "cancel_campaign",
            Submitter,
            "Cancel a campaign and its jobs",
            |call, _: Nothing| change_campaign(call, Change::Cancel),
        ),
        Route::new(
            "DELETE /campaigns/{name}",
            "remove_campaign",
            Submitter,
            "Remove a campaign that has ended",
            async |call: Call, _: Nothing| {
                reply::done(change_campaign(call, Change::Remove).await.map(drop)?)
            },
        ),
    ]
}

/// An amount that is out of range becomes one that the operation refuses.
fn millionths(dollars: Option<f64>) -> Option<u64> {
    dollars.map(|dollars| Money::from_dollars(dollars).map_or(0, |money| money.0))
}

#[derive(Deserialize, JsonSchema)]
struct Resume {
    /// A new budget
    budget_usd: Option<f64>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[schemars(rename = "NewCaps")]
struct Caps {
    at_once: Option<u32>,
    rounds: Option<u32>,
    ci_rounds: Option<u32>,
    budget_usd: Option<f64>,
}

impl From<Caps> for proto::Caps {
    fn from(Caps { at_once, rounds, ci_rounds, budget_usd }: Caps) -> Self {
        Self { at_once, rounds, ci_rounds, budget: millionths(budget_usd) }
    }
}

#[derive(Deserialize, JsonSchema)]
struct NewTrigger {
    name: String,
    /// label:LABEL, mention or red:BRANCH
    on: String,
    /// Its `repo` is the repository to watch
    job: JobFile,
    caps: Option<Caps>,
}

async fn add_trigger(
    call: Call,
    NewTrigger { name, on, job, caps }: NewTrigger,
) -> Result<Reply<json::Trigger>> {
    let options = job.options();
    let repository = options.as_ref().ok().and_then(|options| options.repo.clone()).unwrap_or_default();
    let request = proto::AddTriggerRequest { name, on, repository, file: None, caps: caps.map(Into::into) };
    reply::json(json::Trigger::of(&call.hub.automations.add_trigger(&call.caller, request, options).await?))
}

#[derive(Deserialize, JsonSchema)]
struct NewCampaign {
    name: String,
    /// URLs or ids
    repositories: Vec<String>,
    job: JobFile,
    caps: Option<Caps>,
    /// How many repositories are tried before the rest
    first: Option<u32>,
    /// How many may start in an hour
    pace: Option<u32>,
    /// In percent
    max_failures: Option<u32>,
}

async fn start_campaign(call: Call, new: NewCampaign) -> Result<Reply<json::Campaign>> {
    let NewCampaign { name, repositories, job, caps, first, pace, max_failures } = new;
    let request = proto::StartCampaignRequest {
        name,
        repositories,
        file: None,
        caps: caps.map(Into::into),
        first,
        pace,
        max_failures,
    };
    reply::json(json::Campaign::of(
        &call.hub.automations.start_campaign(&call.caller, request, job.options()).await?,
    ))
}

async fn change_trigger(call: Call, change: Change) -> Result<Reply<json::Trigger>> {
    reply::json(json::Trigger::of(
        &call.hub.automations.change_trigger(&call.caller, &call.id, change).await?,
    ))
}

async fn change_campaign(call: Call, change: Change) -> Result<Reply<json::Campaign>> {
    reply::json(json::Campaign::of(
        &call.hub.automations.change_campaign(&call.caller, &call.id, change).await?,
    ))
}
