//! Sends a task's jobs to the hub.

use crate::client::Client;
use crate::ui::failure;
use anyhow::Result;
use muster_common::base::ids::{self, JobId};
use muster_common::client::connect;
use muster_common::config::job_file::Options;
use muster_common::job::Job;
use muster_common::job::spec::JobSpec;
use muster_proto::v1::{self as proto, SubmitRequest};
use std::sync::atomic::{AtomicBool, Ordering};
use tokio_stream::StreamExt;
use tonic::Status;

/// If the hub refuses a variant, it cancels those before it.
pub(crate) async fn all(client: &Client, specs: Vec<JobSpec>, options: &Options) -> Result<Vec<Job>> {
    let request = |spec: JobSpec| SubmitRequest {
        spec: Some(spec.into()),
        request_key: ids::random_id(),
        queue: options.queue,
    };
    let requests: Vec<_> = specs.into_iter().map(request).collect();
    let may_have_arrived = AtomicBool::new(false);
    let submit = || async {
        let answer = send(client, &requests).await;
        if answer.as_ref().is_err_and(|status| {
            connect::is_transient(status) && !connect::explain(status).is::<connect::Unreachable>()
        }) {
            may_have_arrived.store(true, Ordering::Relaxed);
        }
        Ok(muster_common::base::wire::convert_all(answer?)?)
    };
    client.patiently(submit).await.map_err(|error| match (error.downcast_ref::<Status>(), requests.first()) {
        (Some(status), Some(first))
            if connect::is_transient(status) && may_have_arrived.load(Ordering::Relaxed) =>
        {
            let id = JobId::for_request(&client.login.name, &first.request_key);
            error.context(format!("the hub may or may not have the job; `muster show {id}` will tell"))
        }
        _ => failure::with_file_location(options, error),
    })
}

async fn send(client: &Client, requests: &[SubmitRequest]) -> Result<Vec<proto::Job>, Status> {
    match requests {
        [only] => Ok(vec![client.jobs().submit(only.clone()).await?.into_inner()]),
        _ => {
            client
                .jobs()
                .submit_variants(tokio_stream::iter(requests.to_vec()))
                .await?
                .into_inner()
                .collect()
                .await
        }
    }
}
