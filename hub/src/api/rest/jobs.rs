//! The routes that read a job or act on one.

use super::call::Call;
use super::fields::Nothing;
use super::reply::{self, Reply};
use super::route::{Media, Route};
use crate::access::Items;
use muster_common::base::wire;
use muster_common::config::job_file::Changes;
use muster_common::fleet::role::Role::{Submitter, Viewer};
use muster_common::job::artifact::{Artifact, ArtifactKind};
use muster_common::job::publish::PublishMode;
use muster_common::job::{Job, JobState, receipt};
use muster_common::{Result, json};
use muster_proto::v1::{self as proto, DiffFormat};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_stream::StreamExt;

const DEFAULT_PAGE: u32 = 100;

pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::new("GET /jobs", "list_jobs", Viewer, "List jobs, newest first", list),
        Route::new(
            "GET /jobs/{id}",
            "get_job",
            Viewer,
            "Show a job; any unique start of an id will do",
            async |call: Call, _: Nothing| job(call.hub.jobs.get(&call.caller, &call.id).await?),
        ),
        Route::new("GET /jobs/{id}/log", "get_log", Viewer, "Read its output", log).media(Media::Feed),
        Route::new(
            "GET /jobs/{id}/diff",
            "get_diff",
            Viewer,
            "List the files that it has changed",
            changed_files,
        ),
        Route::new("GET /jobs/{id}/patch", "get_patch", Viewer, "Read its change as a patch", patch)
            .media(Media::Text),
        Route::new("GET /jobs/{id}/artifact", "get_artifact", Viewer, "Read one of its artifacts", artifact)
            .media(Media::Bytes),
        Route::new(
            "GET /jobs/{id}/service-log",
            "get_service_log",
            Viewer,
            "Read a service's output",
            service_log,
        )
        .media(Media::Text),
        Route::new(
            "GET /jobs/{id}/why",
            "explain_job",
            Viewer,
            "Say why it waits",
            async |call: Call, _: Nothing| {
                reply::json(json::Explanation::of(&call.hub.jobs.explain(&call.caller, &call.id).await?))
            },
        ),
        Route::new(
            "GET /jobs/{id}/receipt",
            "get_receipt",
            Viewer,
            "Get its receipt, for `muster verify`",
            receipt,
        ),
        Route::new(
            "GET /jobs/{id}/egress",
            "get_egress",
            Viewer,
            "Show its rules, and what it has tried to reach",
            async |call: Call, _: Nothing| egress(call.hub.jobs.egress(&call.caller, &call.id).await?),
        ),
        Route::new("POST /jobs/{id}/egress", "allow_egress", Submitter, "Let it reach more", allow),
        Route::new(
            "DELETE /jobs/{id}",
            "remove_job",
            Submitter,
            "Erase it",
            async |call: Call, _: Nothing| {
                reply::json(json::Removal::of(&call.hub.retention.remove_job(&call.caller, &call.id).await?))
            },
        ),
        Route::new(
            "POST /jobs/{id}/cancel",
            "cancel_job",
            Submitter,
            "Cancel it",
            async |call: Call, _: Nothing| job(call.hub.jobs.cancel(&call.caller, &call.id).await?),
        ),
        Route::new(
            "POST /jobs/{id}/say",
            "say_to_job",
            Submitter,
            "Give its agent a message; the answer is the job that has it",
            async |call: Call, Said { text, now }| {
                let request = proto::SayRequest { id: call.id, text, now, request_key: call.request_key };
                job(wire::required(call.hub.messages.say(&call.caller, request).await?.job, "job")?
                    .try_into()?)
            },
        )
        .with_key(),
        Route::new(
            "POST /jobs/{id}/answer",
            "answer_job",
            Submitter,
            "Answer its question",
            async |call: Call, Answered { text }| {
                let request =
                    proto::SayRequest { id: call.id, text, now: false, request_key: call.request_key };
                job(wire::required(call.hub.messages.answer(&call.caller, request).await?.job, "job")?
                    .try_into()?)
            },
        )
        .with_key(),
        Route::new("POST /jobs/{id}/retry", "retry_job", Submitter, "Submit a new job like it", retry)
            .with_key(),
        Route::new(
            "POST /jobs/{id}/continue",
            "continue_job",
            Submitter,
            "Go on with its conversation",
            follow_up,
        )
        .with_key(),
        Route::new(
            "POST /jobs/{id}/publish",
            "publish_job",
            Submitter,
            "Start to publish its result",
            publish,
        ),
        Route::new(
            "POST /jobs/{id}/approve",
            "approve_job",
            Submitter,
            "Release its held publication",
            approve,
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct Said {
    text: String,
    /// Interrupt what the agent is doing
    #[serde(default)]
    now: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Answered {
    /// Any words, a choice, or the number of one. `allow` grants a host that was asked for
    text: String,
}

fn job(job: Job) -> Result<Reply<json::Job>> {
    reply::json(json::Job::of(&job))
}

#[derive(Deserialize, JsonSchema)]
struct Filter {
    /// Only jobs in one of these states
    #[serde(default)]
    state: Vec<JobState>,
    /// Only the variants of one task
    group: Option<String>,
    /// Only the jobs of one of these repositories, each by its id, its name or its URL
    #[serde(default)]
    repository: Vec<String>,
    /// Only this person's
    submitter: Option<String>,
    /// Only this agent's
    agent: Option<String>,
    /// Only those with a cause of this kind or name, or `person` for those with none
    cause: Option<String>,
    /// Only jobs older than the one with this id: the last of the page before
    before: Option<String>,
    /// 100 by default
    #[schemars(range(min = 1, max = 1000))]
    limit: Option<u32>,
}

async fn list(call: Call, filter: Filter) -> Result<Reply<Vec<json::Job>>> {
    let Filter { state, group, repository, submitter, agent, cause, before, limit } = filter;
    let request = proto::ListJobsRequest {
        repositories: repository,
        submitter,
        agent,
        cause,
        states: wire::strings(state),
        limit: limit.or(Some(DEFAULT_PAGE)),
        group,
        before,
    };
    let jobs = call.hub.jobs.list(&call.caller, request).await?;
    reply::long_array(jobs.map(|job| Ok(vec![json::Job::of(&job?)]))).await
}

#[derive(Deserialize, JsonSchema)]
struct Follow {
    /// Send an entry on each line, until the job has ended
    #[serde(default)]
    follow: bool,
}

async fn log(
    Call { hub, caller, id, .. }: Call,
    Follow { follow }: Follow,
) -> Result<Reply<Vec<json::LogEntry>>> {
    let job = hub.jobs.get(&caller, &id).await?;
    let request = proto::ReadLogRequest { id: job.id.to_string(), follow, ..Default::default() };
    let (mut chunks, mut entries) = (hub.jobs.read_log(&caller, request).await?, json::LogEntries::of(&job));
    let batches = async_stream::try_stream! {
        while let Some(chunk) = chunks.next().await {
            yield entries.read(&chunk?);
        }
        yield entries.rest();
    };
    if follow { reply::lines(batches, &caller) } else { reply::long_array(batches).await }
}

/// For a job that is still running, this is its change as of now.
async fn diff(Call { hub, caller, id, .. }: Call, format: DiffFormat) -> Result<Items<proto::DiffChunk>> {
    let job = hub.jobs.get(&caller, &id).await?;
    if !job.state.has_ended() && job.spec.source.is_some() {
        hub.jobs.take_checkpoint(&caller, job.id.as_str()).await?;
    }
    hub.jobs
        .read_diff(
            &caller,
            proto::ReadDiffRequest { id: job.id.into(), format: format.into(), unpublished: false },
        )
        .await
}

async fn changed_files(call: Call, _: Nothing) -> Result<Reply<Vec<json::ChangedFile>>> {
    let chunks = diff(call, DiffFormat::Files).await?;
    reply::long_array(chunks.map(|chunk| Ok(chunk?.files.iter().map(json::ChangedFile::of).collect()))).await
}

async fn patch(call: Call, _: Nothing) -> Result<Reply<String>> {
    reply::pieces(reply::TEXT, diff(call, DiffFormat::Unspecified).await?.map(|chunk| Ok(chunk?.text))).await
}

#[derive(Deserialize, JsonSchema)]
struct ArtifactPath {
    /// As in the job's `artifacts`.
    path: String,
}

async fn artifact(call: Call, ArtifactPath { path }: ArtifactPath) -> Result<Reply<String>> {
    let is_wanted = |artifact: &Artifact| artifact.kind == ArtifactKind::File && artifact.path == path;
    reply::pieces(
        reply::BYTES,
        call.hub.artifacts.read(&call.caller, &call.id, is_wanted, 0..u64::MAX).await?.1,
    )
    .await
}

#[derive(Deserialize, JsonSchema)]
struct ServiceName {
    name: String,
    /// Read that of the service which ran for the latest round of checks.
    #[serde(default)]
    checks: bool,
}

async fn service_log(call: Call, ServiceName { name, checks }: ServiceName) -> Result<Reply<String>> {
    let kind = if checks { ArtifactKind::ServiceLogOfChecks } else { ArtifactKind::ServiceLog };
    let is_wanted = |artifact: &Artifact| artifact.kind == kind && artifact.path == name;
    reply::pieces(
        reply::TEXT,
        call.hub.artifacts.read(&call.caller, &call.id, is_wanted, 0..u64::MAX).await?.1,
    )
    .await
}

async fn receipt(call: Call, _: Nothing) -> Result<Reply<receipt::Envelope>> {
    Reply::from(reply::json_text(receipt::printed(&call.hub.jobs.receipt(&call.caller, &call.id).await?)?))
}

fn egress(egress: proto::Egress) -> Result<Reply<json::Egress>> {
    reply::json(json::Egress::of(&egress, wire::convert_all(egress.contacts.clone())?))
}

#[derive(Deserialize, JsonSchema)]
struct Rules {
    /// Rules and groups, as for a job's `allow`
    allow: Vec<String>,
}

async fn allow(call: Call, Rules { allow }: Rules) -> Result<Reply<json::Egress>> {
    let request = proto::AllowEgressRequest { id: call.id, allow, decline: Vec::new() };
    egress(call.hub.jobs.allow_egress(&call.caller, request).await?)
}

#[derive(Deserialize, JsonSchema)]
struct Retry {
    /// Wait even if no enrolled node could take the job
    #[serde(default)]
    queue: bool,
    /// Do not go on from a lost job's checkpoint
    #[serde(default)]
    afresh: bool,
    #[serde(flatten)]
    changes: Changes,
}

async fn retry(
    Call { hub, caller, id, request_key }: Call,
    Retry { queue, afresh, changes }: Retry,
) -> Result<Reply<json::Job>> {
    job(hub
        .submitter
        .retry(&caller, proto::RetryRequest { id, request_key, queue, afresh, changes: changes.to_json() })
        .await?)
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct FollowUp {
    /// Needed unless `from_pr` or `update` is set
    prompt: Option<String>,
    /// Hand the agent the pull request's open comments and failed statuses
    from_pr: bool,
    /// Merge the target branch, and hand the agent the conflicts
    update: bool,
    /// Wait even if no enrolled node could take the job.
    queue: bool,
    #[serde(flatten)]
    changes: Changes,
}

async fn follow_up(call: Call, asked: FollowUp) -> Result<Reply<json::Job>> {
    let request = proto::ContinueRequest {
        id: call.id,
        prompt: asked.prompt.unwrap_or_default(),
        request_key: call.request_key,
        queue: asked.queue,
        from_pr: asked.from_pr,
        update: asked.update,
        changes: asked.changes.to_json(),
        ..Default::default()
    };
    job(call.hub.submitter.continue_job(&call.caller, request).await?)
}

#[derive(Deserialize, JsonSchema)]
struct Publish {
    /// `pr` at first, and then what it was last
    mode: Option<PublishMode>,
    /// The target branch
    base: Option<String>,
    /// Also publish what the job started from and the target branch lacks
    #[serde(default)]
    allow_unpushed: bool,
}

async fn publish(call: Call, Publish { mode, base, allow_unpushed }: Publish) -> Result<Reply<json::Job>> {
    let request =
        proto::PublishRequest { id: call.id, mode: mode.map(|mode| mode.to_string()), base, allow_unpushed };
    job(call.hub.publisher.publish(&call.caller, request).await?)
}

#[derive(Deserialize, JsonSchema)]
struct Approve {
    /// The commit that was reviewed, which must be the one held
    commit: Option<String>,
}

async fn approve(call: Call, Approve { commit }: Approve) -> Result<Reply<json::Job>> {
    job(call.hub.publisher.approve(&call.caller, &call.id, commit.as_deref()).await?)
}
