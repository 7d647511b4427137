//! Where a job starts when there is no checkout: at a commit that the hub has, or at one that it fetches.

use crate::api::console::form::Form;
use crate::api::console::job;
use crate::api::console::problem::Problem;
use crate::api::console::session::Session;
use crate::fleet::JobRecord;
use muster_common::base::text::{one_line, shorten};
use muster_common::base::wire::Invalid;
use muster_common::config::job_file::Options;
use muster_common::git::url;
use muster_common::job::spec::{GitIdentity, JobSpec, Source};
use muster_proto::v1::{self as proto, open_request::Identity};
use muster_proto::v1::{
    policy_server::Policy, publishing_server::Publishing, repositories_server::Repositories,
};

const MAX_CHOICES: usize = 50;

/// How a schedule gets a new commit for each run.
pub(in crate::api) enum Refresh {
    Never,
    Remote { url: String, reference: Option<String> },
    Target,
}

/// Values of the field `source`, with their labels.
pub(super) async fn choices(session: &Session) -> Result<Vec<(String, String)>, Problem> {
    let listed =
        Policy::list_repositories(&session.hub, session.ask(proto::ListRepositoriesRequest {})).await?;
    let repositories = listed.into_inner().repositories;
    let mut choices = Vec::new();
    for JobRecord { job, .. } in
        session.hub.store.last_jobs_of_repositories(&session.scope(), MAX_CHOICES).await?
    {
        let Some(source) = &job.spec.source else { continue };
        let Some(usable) = repositories.iter().find(|known| known.id == source.repository.as_str()) else {
            continue;
        };
        let name = usable
            .origin
            .strip_prefix("url:")
            .map_or(format!("Checkout {}", usable.id), |url| one_line(&shorten(url, 80)));
        choices.push((
            format!("job:{}", job.id),
            format!("{name} at {}, like its last job", source.commit.short()),
        ));
    }
    for url in repositories.iter().filter_map(|known| known.origin.strip_prefix("url:")).take(MAX_CHOICES) {
        choices
            .push((format!("url:https://{url}"), format!("{}, fetched afresh", one_line(&shorten(url, 80)))));
    }
    choices.extend(
        [("none", "No repository"), ("url:", "Another repository's URL")]
            .map(|(value, label)| (value.to_owned(), label.to_owned())),
    );
    Ok(choices)
}

/// One spec for each variant.
pub(in crate::api) async fn settle(
    session: &Session,
    form: &Form,
    options: &Options,
) -> Result<(Vec<proto::JobSpec>, Refresh), Problem> {
    let specs = options.specs()?;
    let author = GitIdentity::of(&session.name);
    let (source, refresh) = match form.raw("source").split_once(':') {
        Some(("job", id)) => {
            let source = job::fetch(session, id).await?.source().map_err(Invalid)?.clone();
            (Some(Source { snapshot: None, author, ..source }), Refresh::Never)
        }
        Some(("url", known)) => {
            let (field, url) = match known {
                "" => ("url", form.required("url", |url| url::check_fetchable(url).map(|_| url.to_owned()))?),
                known => ("source", known.to_owned()),
            };
            let fetched = fetch(session, url, form.owned("ref"), options.publish.is_some()).await;
            let (proto::FetchRemoteResponse { repository, commit, refs }, refresh) =
                fetched.map_err(|problem| Problem { field: Some(field), ..problem })?;
            let (repository, commit) = (repository.parse()?, commit.parse()?);
            (
                Some(Source {
                    repository,
                    commit,
                    snapshot: None,
                    author,
                    omit: Vec::new(),
                    refs: muster_common::git::refs::SourceRefs::from_wire(refs)?,
                }),
                refresh,
            )
        }
        _ => (None, Refresh::Never),
    };
    Ok((specs.into_iter().map(|spec| JobSpec { source: source.clone(), ..spec }.into()).collect(), refresh))
}

/// The repository's id, and the commit.
async fn fetch(
    session: &Session,
    url: String,
    reference: Option<String>,
    publishes: bool,
) -> Result<(proto::FetchRemoteResponse, Refresh), Problem> {
    let hub = &session.hub;
    if publishes && reference.is_none() {
        let identity = Some(Identity::RemoteUrl(url));
        let repository = Repositories::open(hub, session.ask(proto::OpenRequest { identity }))
            .await?
            .into_inner()
            .repository;
        let request = proto::FetchTargetRequest { repository: repository.clone(), ..Default::default() };
        let proto::FetchTargetResponse { commit, refs, .. } =
            Publishing::fetch_target(hub, session.ask(request)).await?.into_inner();
        return Ok((proto::FetchRemoteResponse { repository, commit, refs }, Refresh::Target));
    }
    let request = proto::FetchRemoteRequest { url: url.clone(), r#ref: reference.clone(), omit: Vec::new() };
    let fetched = Repositories::fetch_remote(hub, session.ask(request)).await?.into_inner();
    Ok((fetched, Refresh::Remote { url, reference }))
}
