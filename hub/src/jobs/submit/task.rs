//! Starts a job for a caller who has no checkout: the JSON API, the console, and whoever adds a schedule there.

use super::Submitter;
use crate::access::{Action, Actor, Resource, authorize};
use crate::repos::Fetched;
use muster_common::base::ids::{self, CommitId, JobId, RepositoryId};
use muster_common::config::job_file::Options;
use muster_common::git::url;
use muster_common::job::Job;
use muster_common::job::companion::{Companion, MAX_COMPANIONS, WantedCompanion};
use muster_common::job::spec::{GitIdentity, Source};
use muster_common::{Error, Result, require};
use muster_proto::v1::open_request::Identity;
use muster_proto::v1::{self as proto, SubmitRequest};
use std::sync::Arc;

/// One job, or several variants of it.
pub(crate) struct Task {
    pub options: Options,
    pub start: Start,
}

/// Where a job starts.
pub(crate) enum Start {
    Nothing,
    Commit(RepositoryId, CommitId),
    /// At the commit where the job with this id started.
    Like(String),
    Remote {
        url: String,
        reference: Option<String>,
    },
    /// At the target branch, as the forge has it now.
    TargetOf(RepositoryId),
    TargetAt {
        url: String,
    },
}

fn mistake(key: &str, fault: &str) -> Error {
    Error::invalid(fault).about(key).in_field(key)
}

impl Task {
    /// The hub sees no checkout, so it never takes `repo` for a path.
    pub(crate) fn new(options: Options) -> Result<Self> {
        if options.dirty || !options.include.is_empty() {
            return Err(mistake(
                "dirty",
                "the hub cannot see a checkout; push the changes, or use `muster run`",
            ));
        }
        if !options.attach.is_empty() {
            return Err(mistake("attach", "the hub cannot see your files; use `muster run`"));
        }
        options.specs()?;
        let reference = options.r#ref.clone();
        let start = match options.repo.as_deref().map(|given| (given, given.parse::<RepositoryId>())) {
            None if !options.with.is_empty() => {
                return Err(mistake(
                    "repo",
                    "`with` needs a repository for the job's own tree; give its URL or id",
                ));
            }
            None if reference.is_some() || !options.omit.is_empty() => {
                return Err(mistake("repo", "`ref` and `omit` need a repository; give its URL or id"));
            }
            None => Start::Nothing,
            Some((_, Ok(id))) => match reference.map(|commit| commit.parse()) {
                None => Start::TargetOf(id),
                Some(Ok(commit)) => Start::Commit(id, commit),
                Some(Err(_)) => {
                    return Err(mistake(
                        "ref",
                        "with a repository's id, give a full commit id that the hub has",
                    ));
                }
            },
            Some((given, Err(_))) => {
                let fault = "give an https or ssh URL, or the id of one of the hub's repositories";
                let canonical = url::check_fetchable(given).map_err(|_| mistake("repo", fault))?;
                match reference {
                    None if options.publish.is_some() => {
                        Start::TargetAt { url: format!("https://{canonical}") }
                    }
                    reference => Start::Remote { url: given.to_owned(), reference },
                }
            }
        };
        Ok(Self { options, start })
    }

    /// One for each variant.
    pub(crate) fn specs(&self, source: Option<Source>) -> Result<Vec<proto::JobSpec>> {
        let spec = |spec| proto::JobSpec {
            after: self.options.after.clone(),
            ..muster_common::job::spec::JobSpec { source: source.clone(), ..spec }.into()
        };
        Ok(self.options.specs()?.into_iter().map(spec).collect())
    }
}

impl Submitter {
    /// A repeat with the same key gets the same jobs. An empty key repeats nothing.
    pub(crate) async fn submit_task(
        self: &Arc<Self>,
        caller: &Actor,
        task: Task,
        key: &str,
    ) -> Result<Vec<Job>> {
        let key = if key.is_empty() { ids::random_id() } else { key.to_owned() };
        let first = JobId::for_request(&caller.name, &key);
        let source = match self.earlier_source(caller, &task, &first).await? {
            Some(earlier) => Some(earlier),
            None => self.source_of(caller, &task).await?,
        };
        let request = |(number, spec): (usize, proto::JobSpec)| SubmitRequest {
            spec: Some(proto::JobSpec { group: spec.group.as_ref().map(|_| first.to_string()), ..spec }),
            request_key: if number == 0 { key.clone() } else { format!("{key} variant {number}") },
            queue: task.options.queue,
        };
        self.submit_variants(caller, task.specs(source)?.into_iter().enumerate().map(request).collect()).await
    }

    /// Fetches whatever the hub lacks of the task's start.
    pub(crate) async fn source_of(
        &self,
        caller: &Actor,
        Task { options, start }: &Task,
    ) -> Result<Option<Source>> {
        let (author, omit) = (GitIdentity::of(&caller.name), options.omit.clone());
        let target = async |id: &str| {
            let (_, fetched) =
                self.repositories.fetch_target(caller, id, options.base.as_ref(), &omit).await?;
            Ok::<_, Error>(fetched)
        };
        let fetched = match start {
            Start::Nothing => return Ok(None),
            Start::Like(id) => {
                let earlier = self.store.job_for(caller, Action::ReadJob, id).await?;
                return Ok(Some(Source { snapshot: None, author, ..earlier.job.source()?.clone() }));
            }
            Start::Commit(id, commit) => {
                Ok(Fetched { repository: id.clone(), commit: commit.clone(), refs: Default::default() })
            }
            Start::Remote { url, reference } => {
                self.repositories.fetch(caller, url, reference.as_deref(), &omit).await
            }
            Start::TargetOf(id) => target(id.as_str()).await,
            Start::TargetAt { url } => {
                target(
                    &self.repositories.open(caller, Some(Identity::RemoteUrl(url.clone()))).await?.repository,
                )
                .await
            }
        };
        let in_repo = |fault: Error| if fault.field().is_none() { fault.in_field("repo") } else { fault };
        let Fetched { repository, commit, refs } = fetched.map_err(in_repo)?;
        let companions =
            Box::pin(self.companions(caller, &options.with)).await.map_err(|fault| fault.in_field("with"))?;
        Ok(Some(Source { repository, commit, snapshot: None, author, omit, refs, companions }))
    }

    pub(crate) async fn companions(
        &self,
        caller: &Actor,
        wanted: &[WantedCompanion],
    ) -> Result<Vec<Companion>> {
        require!(
            wanted.len() <= MAX_COMPANIONS,
            "a job has at most {MAX_COMPANIONS} repositories beside its tree"
        );
        let mut companions = Vec::new();
        for one in wanted {
            let commit = one.reference.as_ref().and_then(|commit| commit.parse().ok());
            let (repository, commit) = match one.repo.parse::<RepositoryId>().ok().zip(commit) {
                Some(known) => known,
                None => {
                    let fault =
                        "give an https or ssh URL, or a repository's id with `#` and a full commit id";
                    url::check_fetchable(&one.repo).map_err(|_| mistake("with", fault))?;
                    let fetched =
                        self.repositories.fetch(caller, &one.repo, one.reference.as_deref(), &[]).await?;
                    (fetched.repository, fetched.commit)
                }
            };
            companions.push(one.at(&one.repo, repository, commit));
        }
        Ok(companions)
    }

    /// Where the job that was made with this key started. The branch may have moved since, and a repeat must not.
    async fn earlier_source(&self, caller: &Actor, task: &Task, id: &JobId) -> Result<Option<Source>> {
        authorize(caller, Action::ReadJob, Resource::Hub)?;
        let earlier = self.store.job(id).await?.filter(|earlier| caller.may(Action::ReadJob, &earlier.job));
        let Some(source) = earlier.and_then(|earlier| earlier.job.spec.source.clone()) else {
            return Ok(None);
        };
        let is_same_repository = match &task.start {
            Start::Nothing | Start::Commit(..) | Start::Like(_) => false,
            Start::TargetOf(id) => *id == source.repository,
            Start::Remote { url, .. } | Start::TargetAt { url } => {
                let repository = self.repositories.repository(&source.repository).await?;
                repository
                    .is_some_and(|row| row.origin.strip_prefix("url:") == url::canonical(url).as_deref())
            }
        };
        Ok(is_same_repository.then(|| Source { omit: task.options.omit.clone(), ..source }))
    }
}
