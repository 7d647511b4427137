//! Handing jobs to the hub: all of them, or none.

use crate::client::Client;
use crate::ui::{failure, output};
use crate::views::follow;
use anyhow::{Result, anyhow};
use muster_common::base::ids::{self, JobId};
use muster_common::base::text::count;
use muster_common::client::connect;
use muster_common::config::job_file::Options;
use muster_common::job::Job;
use muster_common::job::spec::JobSpec;
use muster_proto::v1::SubmitRequest;

pub(crate) async fn all(client: &Client, specs: Vec<JobSpec>, options: &Options) -> Result<Vec<Job>> {
    let mut jobs: Vec<Job> = Vec::new();
    for spec in specs {
        let request =
            SubmitRequest { spec: Some(spec.into()), request_key: ids::random_id(), queue: options.queue };
        match one(client, request, &options.command).await {
            Ok(job) => jobs.push(job),
            Err(refusal) => {
                let ids: Vec<_> = jobs.into_iter().map(|job| job.id).collect();
                if !ids.is_empty() && follow::cancel(client, &ids).await {
                    output::say(&format!("cancelled the {} already submitted", count(ids.len(), "variant")));
                }
                return Err(failure::with_file_location(options, refusal));
            }
        }
    }
    Ok(jobs)
}

/// If the connection breaks, the hub may or may not have the job. The request's key makes asking again safe.
async fn one(client: &Client, request: SubmitRequest, command: &[String]) -> Result<Job> {
    let may_have_arrived = std::cell::Cell::new(false);
    let submit = || async {
        let answer = client.jobs().submit(request.clone()).await;
        if answer.as_ref().is_err_and(|status| {
            connect::is_transient(status) && !connect::explain(status).is::<connect::Unreachable>()
        }) {
            may_have_arrived.set(true);
        }
        Ok(answer?.into_inner().try_into()?)
    };
    client.patiently(submit).await.map_err(|error| match error.downcast_ref::<tonic::Status>() {
        Some(status) if status.code() == tonic::Code::FailedPrecondition => {
            let work = if command.is_empty() {
                "...".to_owned()
            } else {
                format!("-- {}", output::command_line(command))
            };
            anyhow!(status.message().replace("-- COMMAND", &work))
        }
        Some(status) if connect::is_transient(status) && may_have_arrived.get() => {
            let id = JobId::for_request(&client.login.name, &request.request_key);
            error.context(format!("the hub may or may not have the job; `muster show {id}` will tell"))
        }
        _ => error,
    })
}
