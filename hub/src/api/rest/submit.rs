//! The routes that take a job file as JSON: submitting it now, or by the clock.

use super::call::Call;
use super::fields::Nothing;
use super::reply::{self, Reply};
use super::route::Route;
use crate::jobs::Task;
use muster_common::config::job_file::Options;
use muster_common::fleet::role::Role::{Submitter, Viewer};
use muster_common::{Result, json};
use muster_proto::v1::AddScheduleRequest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::new("POST /jobs", "submit_job", Submitter, "Submit a job, or its variants", submit)
            .with_job_file()
            .with_key(),
        Route::new(
            "GET /schedules",
            "list_schedules",
            Viewer,
            "List the schedules",
            async |call: Call, _: Nothing| {
                reply::array(&call.hub.schedules.list(&call.caller).await?, json::Schedule::of)
            },
        ),
        Route::new("POST /schedules", "add_schedule", Submitter, "Run a job by the clock", add_schedule),
        Route::new(
            "DELETE /schedules/{name}",
            "remove_schedule",
            Submitter,
            "Remove a schedule",
            async |call: Call, _: Nothing| {
                reply::done(call.hub.schedules.remove(&call.caller, &call.id).await?)
            },
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
pub(super) struct JobFile(#[schemars(with = "Options")] Map<String, Value>);

impl JobFile {
    pub(super) fn options(&self) -> Result<Options> {
        Options::from_json(&self.0)
    }

    fn task(&self) -> Result<Task> {
        Task::new(self.options()?)
    }
}

/// An array if the request asks for several agents or variants.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Submitted {
    One(Box<json::Job>),
    Variants(Vec<json::Job>),
}

async fn submit(call: Call, file: JobFile) -> Result<Reply<Submitted>> {
    let jobs = call.hub.submitter.submit_task(&call.caller, file.task()?, &call.request_key).await?;
    reply::json(match &jobs[..] {
        [only] => Submitted::One(json::Job::of(only).into()),
        variants => Submitted::Variants(variants.iter().map(json::Job::of).collect()),
    })
}

#[derive(Deserialize, JsonSchema)]
struct NewSchedule {
    name: String,
    cron: String,
    /// As in Europe/Berlin. UTC by default
    time_zone: Option<String>,
    job: JobFile,
}

async fn add_schedule(
    call: Call,
    NewSchedule { name, cron, time_zone, job }: NewSchedule,
) -> Result<Reply<json::Schedule>> {
    let request = AddScheduleRequest {
        name,
        cron,
        time_zone: time_zone.unwrap_or("UTC".to_owned()),
        ..Default::default()
    };
    reply::json(json::Schedule::of(&call.hub.schedules.add_task(&call.caller, request, job.task()?).await?))
}
