//! Takes in jobs' sources.

use super::Repositories;
use crate::access::audit::AuditTarget;
use crate::access::people::Principal;
use crate::access::{Action, Actor, Items, Resource, authorize, no_such_repository};
use crate::background::to_completion;
use crate::repos::rows::RepositoryRow;
use crate::repos::upload_limits::Limit;
use crate::repos::{Fetched, Missing};
use muster_common::base::ids::{BranchName, CommitId, PackId, RepositoryId};
use muster_common::base::wire;
use muster_common::git::export::MAX_COMMITS_IN_A_QUESTION;
use muster_common::git::url;
use muster_common::job::spec::{self, Snapshot};
use muster_common::{Error, require};
use muster_proto::v1::open_request::Identity;
use muster_proto::v1::{self as proto};
use std::sync::Arc;
use tokio_stream::StreamExt;

impl Repositories {
    pub(crate) async fn may_use(&self, caller: &Principal, repository: &RepositoryId) -> Result<bool, Error> {
        Ok(self.repository(repository).await?.is_some_and(|row| caller.may(Action::ReadRepository, &row)))
    }

    pub(crate) async fn usable_repository(
        &self,
        caller: &Principal,
        id: &str,
    ) -> Result<RepositoryRow, Error> {
        self.repository_for(caller, Action::UseRepository, id).await
    }

    pub(crate) async fn repository_for(
        &self,
        caller: &Principal,
        action: Action,
        id: &str,
    ) -> Result<RepositoryRow, Error> {
        authorize(caller, action, Resource::Hub)?;
        let row = self.repository(&id.parse()?).await?.ok_or_else(|| no_such_repository(caller, id))?;
        authorize(caller, action, &row).map(|()| row)
    }

    pub(crate) async fn open(
        &self,
        caller: &Actor,
        identity: Option<Identity>,
    ) -> Result<proto::OpenResponse, Error> {
        authorize(caller, Action::UseRepository, Resource::Hub)?;
        let origin = match wire::required(identity, "identity")? {
            Identity::RootCommit(commit) => format!("root:{}", CommitId::try_from(commit)?),
            Identity::RemoteUrl(url) => {
                format!(
                    "url:{}",
                    wire::required(url::canonical(&url).filter(|url| url.len() <= 2048), "usable URL")?
                )
            }
        };
        let repository = self.find_or_add(origin, &caller.name).await?;
        let newest = self.newest_shared_pack(&repository).await?;
        Ok(proto::OpenResponse {
            repository: repository.into(),
            empty: newest.is_none(),
            shallow: wire::strings(newest.into_iter().flat_map(|pack| pack.shallow)),
        })
    }

    pub(crate) async fn open_checkout(
        &self,
        caller: &Actor,
        request: proto::OpenRequest,
    ) -> Result<proto::OpenResponse, Error> {
        let opened = self.open(caller, request.identity).await?;
        if let Some(folder) = request.folder.filter(|folder| !folder.is_empty())
            && let Some(row) = self.repository(&opened.repository.parse()?).await?
            && row.folder.is_none()
            && row.origin.starts_with("root:")
            && caller.may(Action::UseRepository, &row)
        {
            let name = muster_common::base::text::one_line(&muster_common::base::text::shorten(&folder, 100));
            let update = crate::storage::db::engine::sql("UPDATE repositories SET folder = $2 WHERE id = $1");
            self.db.write(vec![update.text(&row.id).text(name)]).await?;
        }
        Ok(opened)
    }

    pub(crate) async fn known_commits(
        &self,
        caller: &Actor,
        request: proto::FindCommitsRequest,
    ) -> Result<proto::FindCommitsResponse, Error> {
        authorize(caller, Action::UseRepository, Resource::Hub)?;
        let repository = self.usable_repository(caller, &request.repository).await?.id;
        require!(request.commits.len() <= MAX_COMMITS_IN_A_QUESTION, "too many commits in one question");
        let found = self.find_commits(&repository, wire::parse_all(&request.commits)?).await?;
        Ok(proto::FindCommitsResponse { commits: wire::strings(found) })
    }

    pub(crate) async fn push_pack(
        self: &Arc<Self>,
        caller: &Actor,
        mut messages: Items<proto::PushPackRequest>,
    ) -> Result<proto::PushPackResponse, Error> {
        authorize(caller, Action::UseRepository, Resource::Hub)?;
        let first = messages.try_next().await?.unwrap_or_default();
        let header = wire::required(first.header, "header")?;
        let repository = self.usable_repository(caller, &header.repository).await?.id;
        let (commit, shallow) = (header.commit.try_into()?, wire::parse_all(&header.shallow)?);
        self.check_room_for_new_work()?;
        let limit = Limit { bytes: self.room(&repository).await?, refusal: |size| self.too_large(size) };
        let rest = messages.map(|message| Ok(message?.data));
        let file = self.receive_within(limit, header.size, first.data, rest).await?;
        let services = self.clone();
        let pack = to_completion(async move {
            if header.snapshot {
                services.add_snapshot(&repository, file, &commit).await
            } else {
                services.add_shared(&repository, file, commit, shallow).await
            }
        });
        Ok(proto::PushPackResponse { pack: pack.await?.into() })
    }

    pub(crate) async fn missing_parts(
        &self,
        caller: &Actor,
        request: proto::FindMissingRequest,
    ) -> Result<Items<proto::Part>, Error> {
        authorize(caller, Action::UseRepository, Resource::Hub)?;
        self.check_room_for_new_work()?;
        let repository = self.usable_repository(caller, &request.repository).await?.id;
        let (commit, omit): (CommitId, _) = (request.commit.try_into()?, spec::omitted_paths(&request.omit)?);
        let snapshot = wire::parse_optional::<PackId>(request.snapshot_pack)?
            .map(|pack| Snapshot { pack, commit: commit.clone() });
        let missing = self.find_missing(&repository, &commit, snapshot.as_ref(), &omit).await?;
        caller.stream(tokio_stream::iter(missing.into_iter().flat_map(Missing::into_parts).map(Ok)))
    }

    pub(crate) async fn push_lfs(
        &self,
        caller: &Actor,
        mut messages: Items<proto::PushLfsRequest>,
    ) -> Result<(), Error> {
        authorize(caller, Action::UseRepository, Resource::Hub)?;
        let first = messages.try_next().await?.unwrap_or_default();
        let repository = self.usable_repository(caller, &first.repository).await?.id;
        let chunks = messages.map(|message| Ok(message?.chunk.unwrap_or_default()));
        self.check_room_for_new_work()?;
        self.receive_lfs(&repository, chunks).await?;
        Ok(())
    }

    /// Fetches a branch, a tag or a commit from a URL, or else the remote's default branch.
    pub(crate) async fn fetch(
        &self,
        caller: &Actor,
        url: &str,
        reference: Option<&str>,
        omit: &[String],
    ) -> Result<Fetched, Error> {
        caller
            .audited(
                Action::FetchRepository,
                AuditTarget::named(url::canonical(url).unwrap_or_default()),
                async {
                    self.check_room_for_new_work()?;
                    self.fetch_remote(url, reference, &spec::omitted_paths(omit)?, caller).await
                },
            )
            .await
    }

    /// Fetches the branch that was asked for, or else the default target, as the repository's forge has it now.
    pub(crate) async fn fetch_target(
        &self,
        caller: &Principal,
        id: &str,
        branch: Option<&BranchName>,
        omit: &[String],
    ) -> Result<(BranchName, Fetched), Error> {
        let repository = self.usable_repository(caller, id).await?;
        self.check_room_for_new_work()?;
        self.destination(&repository)
            .await?
            .fetch_start(self, branch, &spec::omitted_paths(omit)?, caller)
            .await
    }
}
