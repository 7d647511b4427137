//! Takes in jobs' sources.

use crate::access::Action;
use crate::access::people::Principal;
use crate::access::{authorize, no_such_repository};
use crate::api::grpc::{Answer, Items, Services, to_completion};
use crate::repos::Missing;
use crate::repos::rows::RepositoryRow;
use crate::repos::upload_limits::Limit;
use muster_common::base::ids::{CommitId, PackId, RepositoryId};
use muster_common::base::wire;
use muster_common::git::export::MAX_COMMITS_IN_A_QUESTION;
use muster_common::git::url;
use muster_common::job::spec::{self, Snapshot};
use muster_common::require;
use muster_proto::v1::{self as proto, open_request::Identity, repositories_server::Repositories};
use tokio_stream::StreamExt;
use tonic::{Request, Response, Status, Streaming};

impl Services {
    pub(crate) async fn may_use(
        &self,
        caller: &Principal,
        repository: &RepositoryId,
    ) -> Result<bool, Status> {
        Ok(self
            .store
            .repository(repository)
            .await?
            .is_some_and(|row| caller.may(Action::ReadRepository, &row)))
    }

    pub(crate) async fn usable_repository(
        &self,
        caller: &Principal,
        id: &str,
    ) -> Result<RepositoryRow, Status> {
        self.repository_for(caller, Action::UseRepository, id).await
    }

    pub(crate) async fn repository_for(
        &self,
        caller: &Principal,
        action: Action,
        id: &str,
    ) -> Result<RepositoryRow, Status> {
        let row = self.store.repository(&id.parse()?).await?.ok_or_else(|| no_such_repository(caller, id))?;
        authorize(caller, action, &row).map(|()| row)
    }
}

#[tonic::async_trait]
impl Repositories for Services {
    type FindMissingStream = Items<proto::Part>;

    async fn open(&self, request: Request<proto::OpenRequest>) -> Answer<proto::OpenResponse> {
        let (caller, request) = self.admit(request, Action::UseRepository).await?;
        let origin = match wire::required(request.identity, "identity")? {
            Identity::RootCommit(commit) => format!("root:{}", CommitId::try_from(commit)?),
            Identity::RemoteUrl(url) => {
                format!(
                    "url:{}",
                    wire::required(url::canonical(&url).filter(|url| url.len() <= 2048), "usable URL")?
                )
            }
        };
        let repository = self.repositories.find_or_add(origin, &caller.name).await?;
        let newest = self.store.newest_shared_pack(&repository).await?;
        Ok(Response::new(proto::OpenResponse {
            repository: repository.into(),
            empty: newest.is_none(),
            shallow: wire::strings(newest.into_iter().flat_map(|pack| pack.shallow)),
        }))
    }

    async fn find_commits(
        &self,
        request: Request<proto::FindCommitsRequest>,
    ) -> Answer<proto::FindCommitsResponse> {
        let (caller, request) = self.admit(request, Action::UseRepository).await?;
        let repository = self.usable_repository(&caller, &request.repository).await?.id;
        require!(request.commits.len() <= MAX_COMMITS_IN_A_QUESTION, "too many commits in one question");
        let found = self.repositories.find_commits(&repository, wire::parse_all(&request.commits)?).await?;
        Ok(Response::new(proto::FindCommitsResponse { commits: wire::strings(found) }))
    }

    async fn push_pack(
        &self,
        request: Request<Streaming<proto::PushPackRequest>>,
    ) -> Answer<proto::PushPackResponse> {
        let (caller, mut messages) = self.admit(request, Action::UseRepository).await?;
        let first = messages.message().await?.unwrap_or_default();
        let header = wire::required(first.header, "header")?;
        let repository = self.usable_repository(&caller, &header.repository).await?.id;
        let (commit, shallow) = (header.commit.try_into()?, wire::parse_all(&header.shallow)?);
        self.check_room_for_new_work()?;
        let limit = Limit {
            bytes: self.repositories.room(&repository).await?,
            refusal: |size| self.repositories.too_large(size),
        };
        let rest = messages.map(|message| Ok(message?.data));
        let file = self.receive_within(limit, header.size, first.data, rest).await?;
        let services = self.clone();
        let pack = to_completion(async move {
            if header.snapshot {
                services.repositories.add_snapshot(&repository, file, &commit).await
            } else {
                services.repositories.add_shared(&repository, file, commit, shallow).await
            }
        });
        Ok(Response::new(proto::PushPackResponse { pack: pack.await?.into() }))
    }

    async fn find_missing(&self, request: Request<proto::FindMissingRequest>) -> Answer<Items<proto::Part>> {
        let (caller, request) = self.admit(request, Action::UseRepository).await?;
        self.check_room_for_new_work()?;
        let repository = self.usable_repository(&caller, &request.repository).await?.id;
        let (commit, omit): (CommitId, _) = (request.commit.try_into()?, spec::omitted_paths(&request.omit)?);
        let snapshot = wire::parse_optional::<PackId>(request.snapshot_pack)?
            .map(|pack| Snapshot { pack, commit: commit.clone() });
        let missing = self.repositories.find_missing(&repository, &commit, snapshot.as_ref(), &omit).await?;
        self.streamed(caller, tokio_stream::iter(missing.into_iter().flat_map(Missing::into_parts).map(Ok)))
    }

    async fn push_lfs(
        &self,
        request: Request<Streaming<proto::PushLfsRequest>>,
    ) -> Answer<proto::PushLfsResponse> {
        let (caller, mut messages) = self.admit(request, Action::UseRepository).await?;
        let first = messages.message().await?.unwrap_or_default();
        let repository = self.usable_repository(&caller, &first.repository).await?.id;
        let chunks = messages.map(|message| Ok(message?.chunk.unwrap_or_default()));
        self.check_room_for_new_work()?;
        self.repositories.receive_lfs(&repository, chunks).await?;
        Ok(Response::new(proto::PushLfsResponse {}))
    }

    async fn fetch_remote(
        &self,
        request: Request<proto::FetchRemoteRequest>,
    ) -> Answer<proto::FetchRemoteResponse> {
        self.audited(Action::FetchRepository, request, |caller, request| async move {
            self.check_room_for_new_work()?;
            let crate::repos::Fetched { repository, commit, refs } = self
                .repositories
                .fetch_remote(
                    &request.url,
                    request.r#ref.as_deref(),
                    &spec::omitted_paths(&request.omit)?,
                    &caller,
                    &self.forges,
                )
                .await?;
            Ok(Response::new(proto::FetchRemoteResponse {
                repository: repository.into(),
                commit: commit.into(),
                refs: refs.into_wire(),
            }))
        })
        .await
    }
}
