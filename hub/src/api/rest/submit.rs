//! The routes that take a job file as JSON: submitting it now, or by the clock.

use super::call::Call;
use super::jobs::job_reply;
use super::kind::{Field, Kind, Kind::*, field, optional};
use super::route::{Answer::Json, Reply, Route};
use super::{reply, shapes};
use axum::http::Method;
use muster_common::base::ids::{CommitId, JobId, Name, RepositoryId};
use muster_common::base::wire::Invalid;
use muster_common::config::job_file::Options;
use muster_common::fleet::role::Role::{Submitter, Viewer};
use muster_common::git::url;
use muster_common::{json, require};
use muster_proto::v1::jobs_server::Jobs;
use muster_proto::v1::publishing_server::Publishing;
use muster_proto::v1::repositories_server::Repositories;
use muster_proto::v1::schedules_server::Schedules;
use muster_proto::v1::{self as proto, open_request::Identity};
use serde_json::{Map, Value};
use tonic::Status;

const JOB_FILE: Kind = Named("JobFile", &JobFile);
const SCHEDULE: &[Field] = &[
    field("name", Text),
    field("cron", Text),
    optional("time_zone", Text, "As in Europe/Berlin. UTC by default"),
    field("job", JOB_FILE),
];

#[rustfmt::skip]
pub(super) fn routes() -> Vec<Route> {
    vec![
        Route::new((Method::POST, "/jobs"), "submit_job", Submitter, "Submit a job", Json(shapes::JOB), submit)
            .whole_body(JOB_FILE).with_key(),
        Route::new((Method::GET, "/schedules"), "list_schedules", Viewer, "List the schedules",
            Json(List(&shapes::SCHEDULE)), list_schedules),
        Route::new((Method::POST, "/schedules"), "add_schedule", Submitter, "Run a job by the clock",
            Json(shapes::SCHEDULE), add_schedule).body(SCHEDULE),
        Route::new((Method::DELETE, "/schedules/{name}"), "remove_schedule", Submitter, "Remove a schedule",
            Json(shapes::DONE), remove_schedule),
    ]
}

/// Where a job starts. The hub sees no checkout, so it never takes `repo` for a path.
enum Start {
    Nothing,
    Remote {
        url: String,
        reference: Option<String>,
    },
    Commit(RepositoryId, CommitId),
    /// The target branch, as the forge has it now.
    Target(Place),
}

enum Place {
    Id(RepositoryId),
    Url(String),
}

/// The one job that the keys ask for, without its source.
fn read(keys: &Map<String, Value>) -> Result<(Options, proto::JobSpec, Start), Invalid> {
    let options = Options::from_json(keys)?;
    require!(
        !options.dirty && options.include.is_empty(),
        "dirty: the hub cannot see a checkout; use `muster run --dirty`"
    );
    require!(
        !options.steps.is_empty() || !options.command.is_empty() || !options.agent.is_empty(),
        "there is nothing to run; give `command`, `agent` and `prompt`, or `steps`"
    );
    let [spec] = <[_; 1]>::try_from(options.specs().map_err(Options::without_place)?)
        .map_err(|_| Invalid("a request makes one job; send one for each agent and variant".to_owned()))?;
    let reference = options.r#ref.clone();
    let start = match options.repo.as_deref().map(|given| (given, given.parse::<RepositoryId>())) {
        None => {
            let needs_one = reference.is_some() || !options.omit.is_empty();
            require!(!needs_one, "repo: `ref` and `omit` need a repository; give its URL or id");
            Start::Nothing
        }
        Some((_, Ok(id))) => match reference {
            None => Start::Target(Place::Id(id)),
            Some(commit) => {
                let fault = "ref: with a repository's id, give a full commit id that the hub has";
                Start::Commit(id, commit.parse().map_err(|_| Invalid(fault.to_owned()))?)
            }
        },
        Some((given, Err(_))) => {
            let fault = "repo: give an https or ssh URL, or the id of one of the hub's repositories";
            let canonical = url::check_fetchable(given).map_err(|_| Invalid(fault.to_owned()))?;
            match reference {
                None if options.publish.is_some() => {
                    Start::Target(Place::Url(format!("https://{canonical}")))
                }
                reference => Start::Remote { url: given.to_owned(), reference },
            }
        }
    };
    let spec = proto::JobSpec { after: options.after.clone(), ..spec.into() };
    Ok((options, spec, start))
}

async fn source(call: &Call, options: &Options, start: &Start) -> Result<Option<proto::Source>, Status> {
    let (hub, omit) = (&call.hub, options.omit.clone());
    let (repository, commit, refs) = match start {
        Start::Nothing => return Ok(None),
        Start::Commit(repository, commit) => (repository.to_string(), commit.to_string(), None),
        Start::Remote { url, reference } => {
            let request =
                proto::FetchRemoteRequest { url: url.clone(), r#ref: reference.clone(), omit: omit.clone() };
            let fetched = hub.fetch_remote(call.request(request)).await?.into_inner();
            (fetched.repository, fetched.commit, fetched.refs)
        }
        Start::Target(place) => {
            let repository = match place {
                Place::Id(id) => id.to_string(),
                Place::Url(url) => {
                    let request = proto::OpenRequest { identity: Some(Identity::RemoteUrl(url.clone())) };
                    hub.open(call.request(request)).await?.into_inner().repository
                }
            };
            let branch = options.base.clone().map(String::from);
            let request =
                proto::FetchTargetRequest { repository: repository.clone(), branch, omit: omit.clone() };
            let fetched = hub.fetch_target(call.request(request)).await?.into_inner();
            (repository, fetched.commit, fetched.refs)
        }
    };
    let author = muster_common::job::spec::GitIdentity::of(&owner(call).await?);
    let author = Some(proto::GitIdentity { name: author.name, email: author.email });
    Ok(Some(proto::Source { repository, commit, snapshot: None, author, omit, refs }))
}

async fn owner(call: &Call) -> Result<Name, Status> {
    Ok(call.hub.person_behind(&call.visitor).await?.name)
}

/// Where the job that was made with this key started. The branch may have moved since, and a repeat must not.
async fn earlier_source(
    call: &Call,
    options: &Options,
    start: &Start,
) -> Result<Option<proto::Source>, Status> {
    if call.request_key.is_empty() {
        return Ok(None);
    }
    let id = JobId::for_request(&owner(call).await?, &call.request_key).into();
    let earlier = call.hub.get(call.request(proto::JobRequest { id })).await.ok();
    let Some(source) = earlier.and_then(|job| job.into_inner().spec?.source) else { return Ok(None) };
    let is_same_repository = match start {
        Start::Nothing | Start::Commit(..) => false,
        Start::Target(Place::Id(id)) => id.as_str() == source.repository,
        Start::Remote { url, .. } | Start::Target(Place::Url(url)) => {
            let repository = call.hub.store.repository(&source.repository.parse()?).await?;
            repository.is_some_and(|row| row.origin.strip_prefix("url:") == url::canonical(url).as_deref())
        }
    };
    Ok(is_same_repository.then(|| proto::Source { omit: options.omit.clone(), ..source }))
}

async fn submit(call: Call) -> Reply {
    let (options, mut spec, start) = read(&call.fields)?;
    spec.source = match earlier_source(&call, &options, &start).await? {
        Some(earlier) => Some(earlier),
        None => source(&call, &options, &start).await?,
    };
    let request = proto::SubmitRequest {
        spec: Some(spec),
        request_key: call.request_key.clone(),
        queue: options.queue,
    };
    job_reply(call.hub.submit(call.request(request)).await?)
}

async fn list_schedules(call: Call) -> Reply {
    let listed = Schedules::list(&call.hub, call.request(proto::ListSchedulesRequest {})).await?;
    reply::array(&listed.get_ref().schedules, json::schedule)
}

async fn add_schedule(call: Call) -> Reply {
    let keys = call.fields.get("job").and_then(Value::as_object).cloned().unwrap_or_default();
    let (options, mut spec, start) = read(&keys)?;
    spec.source = source(&call, &options, &start).await?;
    let from_target = matches!(start, Start::Target(_));
    let (remote_url, remote_ref) = match start {
        Start::Remote { url, reference } => (Some(url), reference),
        _ => (None, None),
    };
    let request = proto::AddScheduleRequest {
        name: call.text("name"),
        cron: call.text("cron"),
        time_zone: call.optional("time_zone").unwrap_or_else(|| "UTC".to_owned()),
        specs: vec![spec],
        queue: options.queue,
        remote_url,
        remote_ref,
        from_target,
    };
    reply::json(json::schedule(call.hub.add(call.request(request)).await?.get_ref()))
}

async fn remove_schedule(call: Call) -> Reply {
    Schedules::remove(&call.hub, call.request(proto::RemoveScheduleRequest { name: call.text("name") }))
        .await?;
    reply::done()
}
