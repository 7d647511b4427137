//! Forges, and publishing finished jobs.

use crate::access::Action;
use crate::api::grpc::{Answer, Caller, Services};
use crate::fleet::JobRecord;
use crate::publishing::PublishOptions;
use crate::publishing::rows::ForgeRow;
use crate::repos::forge::{ForgeUrl, Token};
use crate::repos::rows::RepositoryRow;
use muster_common::base::wire;
use muster_proto::v1::{self as proto, publishing_server::Publishing};
use tonic::{Request, Response, Status};

impl From<ForgeRow> for proto::Forge {
    fn from(ForgeRow { url, kind, account, added_by, added_at, .. }: ForgeRow) -> Self {
        Self { url: url.to_string(), kind: kind.to_string(), account, added_by: added_by.into(), added_at }
    }
}

impl Services {
    /// A finished job of the caller's, in a repository that they may still use.
    pub(crate) async fn result_for(
        &self,
        caller: &Caller,
        action: Action,
        prefix: &str,
    ) -> Result<(JobRecord, RepositoryRow), Status> {
        let record = self.job_for(caller, action, prefix).await?;
        let source = record.job.finished_source().map_err(Status::failed_precondition)?;
        let repository = self.usable_repository(caller, source.repository.as_str()).await?;
        Ok((record, repository))
    }
}

#[tonic::async_trait]
impl Publishing for Services {
    async fn add_forge(&self, request: Request<proto::AddForgeRequest>) -> Answer<proto::AddForgeResponse> {
        self.audited(Action::AddForge, request, |caller, request| async move {
            let url: ForgeUrl = request.url.parse()?;
            let (kind, token) = (wire::word(&request.kind, "kind of forge")?, Token::new(request.token)?);
            let (row, warnings) = self.forges.add(url, kind, token, &caller.name).await?;
            tracing::info!(forge = %row.url, by = %caller.name, "added");
            Ok(Response::new(proto::AddForgeResponse { forge: Some(row.into()), warnings }))
        })
        .await
    }

    async fn list_forges(
        &self,
        request: Request<proto::ListForgesRequest>,
    ) -> Answer<proto::ListForgesResponse> {
        self.admit(request, Action::ReadAdministration).await?;
        let forges = self.store.forges().await?.into_iter().map(Into::into).collect();
        Ok(Response::new(proto::ListForgesResponse { forges }))
    }

    async fn remove_forge(
        &self,
        request: Request<proto::RemoveForgeRequest>,
    ) -> Answer<proto::RemoveForgeResponse> {
        self.audited(Action::RemoveForge, request, |caller, request| async move {
            let url = request.url.parse()?;
            self.store.remove_forge(&url).await?;
            tracing::info!(forge = %url, by = %caller.name, "removed");
            Ok(Response::new(proto::RemoveForgeResponse {}))
        })
        .await
    }

    async fn fetch_target(
        &self,
        request: Request<proto::FetchTargetRequest>,
    ) -> Answer<proto::FetchTargetResponse> {
        let (caller, request) = self.admit(request, Action::UseRepository).await?;
        let repository = self.usable_repository(&caller, &request.repository).await?;
        self.check_room_for_new_work()?;
        let asked = wire::parse_optional(request.branch)?;
        let (destination, omit) =
            (self.destination(&repository).await?, muster_common::job::spec::omitted_paths(&request.omit)?);
        let (branch, crate::repos::Fetched { commit, refs, .. }) =
            destination.fetch_start(self, asked.as_ref(), &omit, &caller).await?;
        Ok(Response::new(proto::FetchTargetResponse {
            branch: branch.into(),
            commit: commit.into(),
            refs: refs.into_wire(),
        }))
    }

    async fn publish(&self, request: Request<proto::PublishRequest>) -> Answer<proto::Job> {
        self.audited(Action::PublishJob, request, |caller, request| async move {
            let (record, repository) = self.result_for(&caller, Action::PublishJob, &request.id).await?;
            let wish = PublishOptions {
                mode: request.mode.map(|mode| wire::word(&mode, "way to publish")).transpose()?,
                base: wire::parse_optional(request.base)?,
                allow_unpushed: request.allow_unpushed,
            };
            self.request_publication(&repository, &record, wish, &caller.name).await?;
            Ok(Response::new(self.stored_job(&record.job.id).await?.job.into()))
        })
        .await
    }

    async fn approve(&self, request: Request<proto::ApproveRequest>) -> Answer<proto::Job> {
        self.audited(Action::ApproveJob, request, |caller, request| async move {
            let (record, _) = self.result_for(&caller, Action::ApproveJob, &request.id).await?;
            self.approve_publication(&record.job, request.commit.as_deref(), &caller).await?;
            Ok(Response::new(self.stored_job(&record.job.id).await?.job.into()))
        })
        .await
    }
}
