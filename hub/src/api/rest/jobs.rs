//! The routes that read a job or act on one.

use super::call::Call;
use super::kind::{Field, Kind, Kind::*, field, optional};
use super::route::Answer::{self, Feed, Json};
use super::route::{Reply, Route};
use super::{reply, shapes};
use axum::http::Method;
use muster_common::base::ids::Name;
use muster_common::base::wire::{self, Invalid};
use muster_common::config::settings::values;
use muster_common::fleet::role::Role::{Submitter, Viewer};
use muster_common::job::Job;
use muster_common::job::publish::PublishMode;
use muster_common::json::{self, LogEntries};
use muster_proto::v1::jobs_server::Jobs;
use muster_proto::v1::publishing_server::Publishing;
use muster_proto::v1::{self as proto, DiffFormat};
use serde_json::Value;
use strum::VariantNames;
use tokio_stream::{Stream, StreamExt};
use tonic::{Response, Status};

const DEFAULT_PAGE: u32 = 100;
const AMOUNT: Kind = OneOf(&[Number, Text]);
const QUEUE: Field = optional("queue", Flag, "Wait even if no enrolled node could take the job");

const FILTERS: &[Field] = &[
    optional("state", List(&shapes::JOB_STATE), "Only jobs in one of these states"),
    optional("group", Text, "Only the variants of one task"),
    optional("before", Text, "Only jobs older than the one with this id: the last of the page before"),
    optional("limit", Within(1, 1000), "100 by default"),
];
const LOG: &[Field] = &[optional("follow", Flag, "Send an entry on each line, until the job has ended")];
const RULES: &[Field] = &[field("allow", List(&Text)).about("Rules and groups, as for `muster run --allow`")];
const RETRY: &[Field] = &[QUEUE, optional("afresh", Flag, "Do not go on from a lost job's checkpoint")];
const FOLLOW_UP: &[Field] = &[
    optional("prompt", Text, "Needed unless `from_pr` or `update` is set"),
    optional("from_pr", Flag, "Hand the agent the pull request's open comments and failed statuses"),
    optional("update", Flag, "Merge the target branch, and hand the agent the conflicts"),
    optional("model", Text, ""),
    optional("fix", Within(0, u32::MAX as u64), ""),
    optional("max_cost", AMOUNT, "In dollars"),
    optional("max_tokens", AMOUNT, ""),
    optional("timeout", Text, "As in 90s or 2h"),
    optional("node", Text, ""),
    QUEUE,
];
const PUBLISH: &[Field] = &[
    optional("mode", Word(PublishMode::VARIANTS), "`pr` at first, and then what it was last"),
    optional("base", Text, "The target branch"),
    optional("allow_unpushed", Flag, "Also publish what the job started from and the target branch lacks"),
];
const APPROVE: &[Field] =
    &[optional("commit", Text, "The commit that was reviewed, which must be the one held")];

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    let (get, post, job) = (|path| (Method::GET, path), |path| (Method::POST, path), Json(shapes::JOB));
    vec![
        Route::new(get("/jobs"), "list_jobs", Viewer, "List jobs, newest first", Json(List(&shapes::JOB)), list)
            .query(FILTERS),
        Route::new(get("/jobs/{id}"), "get_job", Viewer, "Show a job; any unique start of an id will do", job, show),
        Route::new(get("/jobs/{id}/log"), "get_log", Viewer, "Read its output", Feed(shapes::LOG_ENTRY), log)
            .query(LOG),
        Route::new(get("/jobs/{id}/diff"), "get_diff", Viewer, "List the files that it has changed",
            Json(List(&shapes::CHANGED_FILE)), changed_files),
        Route::new(get("/jobs/{id}/patch"), "get_patch", Viewer, "Read its change as a patch", Answer::Text, patch),
        Route::new(get("/jobs/{id}/why"), "explain_job", Viewer, "Say why it waits", Json(shapes::EXPLANATION), why),
        Route::new(get("/jobs/{id}/receipt"), "get_receipt", Viewer, "Get its receipt, for `muster verify`",
            Json(shapes::RECEIPT), receipt),
        Route::new(get("/jobs/{id}/egress"), "get_egress", Viewer, "Show its rules, and what it has tried to reach",
            Json(shapes::EGRESS), egress),
        Route::new(post("/jobs/{id}/egress"), "allow_egress", Submitter, "Let it reach more", Json(shapes::EGRESS), allow)
            .body(RULES),
        Route::new((Method::DELETE, "/jobs/{id}"), "remove_job", Submitter, "Erase it", Json(shapes::REMOVAL), remove),
        Route::new(post("/jobs/{id}/cancel"), "cancel_job", Submitter, "Cancel it", job, cancel),
        Route::new(post("/jobs/{id}/retry"), "retry_job", Submitter, "Submit a new job like it", job, retry)
            .body(RETRY).with_key(),
        Route::new(post("/jobs/{id}/continue"), "continue_job", Submitter, "Go on with its conversation", job, follow_up)
            .body(FOLLOW_UP).with_key(),
        Route::new(post("/jobs/{id}/publish"), "publish_job", Submitter, "Start to publish its result", job, publish)
            .body(PUBLISH),
        Route::new(post("/jobs/{id}/approve"), "approve_job", Submitter, "Release its held publication", job, approve)
            .body(APPROVE),
    ]
}

fn to_json(job: proto::Job) -> Result<Value, Status> {
    Ok(Job::try_from(job)?.to_json())
}

pub(super) fn job_reply(job: Response<proto::Job>) -> Reply {
    reply::json(to_json(job.into_inner())?)
}

async fn list(call: Call) -> Reply {
    let request = proto::ListJobsRequest {
        states: call.list("state").unwrap_or_default(),
        limit: call.number("limit").or(Some(DEFAULT_PAGE)),
        group: call.optional("group"),
        before: call.optional("before"),
    };
    let jobs = Jobs::list(&call.hub, call.request(request)).await?.into_inner();
    reply::long_array(jobs.map(|job| Ok(vec![to_json(job?)?]))).await
}

async fn remove(call: Call) -> Reply {
    reply::json(json::removal(Jobs::remove(&call.hub, call.job()).await?.get_ref()))
}

async fn show(call: Call) -> Reply {
    job_reply(call.hub.get(call.job()).await?)
}

async fn log(call: Call) -> Reply {
    let (job, follow) = (Job::try_from(call.hub.get(call.job()).await?.into_inner())?, call.flag("follow"));
    let request = proto::ReadLogRequest { id: job.id.to_string(), follow, ..Default::default() };
    let (mut chunks, mut entries) =
        (call.hub.read_log(call.request(request)).await?.into_inner(), LogEntries::of(&job));
    let batches = async_stream::try_stream! {
        while let Some(chunk) = chunks.next().await {
            yield entries.read(&chunk?);
        }
        yield entries.rest();
    };
    if follow { reply::lines(batches, call.visitor.expires()) } else { reply::long_array(batches).await }
}

/// Of a job that is still running, as of now.
async fn diff(
    call: &Call,
    format: DiffFormat,
) -> Result<impl Stream<Item = Result<proto::DiffChunk, Status>> + use<>, Status> {
    let job = Job::try_from(call.hub.get(call.job()).await?.into_inner())?;
    if !job.state.has_ended() && job.spec.source.is_some() {
        call.hub.take_checkpoint(call.job()).await?;
    }
    let request = proto::ReadDiffRequest { id: job.id.into(), format: format.into(), unpublished: false };
    Ok(call.hub.read_diff(call.request(request)).await?.into_inner())
}

async fn changed_files(call: Call) -> Reply {
    let chunks = diff(&call, DiffFormat::Files).await?;
    reply::long_array(chunks.map(|chunk| Ok(chunk?.files.iter().map(json::changed_file).collect()))).await
}

async fn patch(call: Call) -> Reply {
    reply::pieces(reply::TEXT, diff(&call, DiffFormat::Unspecified).await?.map(|chunk| Ok(chunk?.text))).await
}

async fn why(call: Call) -> Reply {
    reply::json(json::explanation(call.hub.explain(call.job()).await?.get_ref()))
}

async fn receipt(call: Call) -> Reply {
    let envelope = call.hub.get_receipt(call.job()).await?.into_inner().json;
    Ok(reply::json_text(muster_common::job::receipt::printed(&envelope)?))
}

fn egress_reply(egress: Response<proto::Egress>) -> Reply {
    let proto::Egress { rules, agent_rules, setup_rules, in_effect, contacts, .. } = egress.into_inner();
    let contacts: Vec<muster_common::network::Contact> = wire::convert_all(contacts)?;
    reply::json(serde_json::json!({
        "rules": rules,
        "agent_rules": agent_rules,
        "setup_rules": setup_rules,
        "in_effect": in_effect,
        "contacts": contacts,
    }))
}

async fn egress(call: Call) -> Reply {
    egress_reply(call.hub.get_egress(call.job()).await?)
}

async fn allow(call: Call) -> Reply {
    let allow = call.list("allow").unwrap_or_default();
    let request = proto::AllowEgressRequest { id: call.text("id"), allow, decline: Vec::new() };
    egress_reply(call.hub.allow_egress(call.request(request)).await?)
}

async fn cancel(call: Call) -> Reply {
    job_reply(call.hub.cancel(call.job()).await?)
}

async fn retry(call: Call) -> Reply {
    let request = proto::RetryRequest {
        id: call.text("id"),
        request_key: call.request_key.clone(),
        queue: call.flag("queue"),
        afresh: call.flag("afresh"),
    };
    job_reply(call.hub.retry(call.request(request)).await?)
}

async fn follow_up(call: Call) -> Reply {
    let milliseconds = |text: &str| Ok::<_, Invalid>(values::duration(text)?.as_millis() as u64);
    let request = proto::ContinueRequest {
        id: call.text("id"),
        prompt: call.text("prompt"),
        request_key: call.request_key.clone(),
        queue: call.flag("queue"),
        model: call.optional("model"),
        fix: call.number("fix"),
        max_cost: call.parsed("max_cost", values::cost)?.map(|cost| cost.0),
        max_tokens: call.parsed("max_tokens", values::tokens)?,
        timeout_ms: call.parsed("timeout", milliseconds)?,
        node: call.parsed("node", str::parse::<Name>)?.map(String::from),
        from_pr: call.flag("from_pr"),
        update: call.flag("update"),
    };
    job_reply(call.hub.r#continue(call.request(request)).await?)
}

async fn publish(call: Call) -> Reply {
    let request = proto::PublishRequest {
        id: call.text("id"),
        mode: call.optional("mode"),
        base: call.optional("base"),
        allow_unpushed: call.flag("allow_unpushed"),
    };
    job_reply(call.hub.publish(call.request(request)).await?)
}

async fn approve(call: Call) -> Reply {
    let request = proto::ApproveRequest { id: call.text("id"), commit: call.optional("commit") };
    job_reply(call.hub.approve(call.request(request)).await?)
}
