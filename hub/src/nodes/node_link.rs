//! The calls that a node makes about its attempts.

use crate::access::Action;
use crate::api::grpc::{Answer, Items, Services, pack_chunks, to_completion};
use crate::fleet::{AssignmentState, JobRecord, Late};
use crate::jobs::submodules_and_lfs;
use crate::nodes::{link, reports};
use muster_common::base::ids::{AttemptId, Name};
use muster_common::base::wire;
use muster_proto::v1::{self as proto, node_link_server::NodeLink};
use std::sync::Arc;
use tokio_stream::StreamExt;
use tonic::{Request, Response, Status, Streaming};

impl Services {
    /// The job, if this attempt is its latest and is this node's.
    pub(crate) async fn held(&self, node: &Name, attempt: &AttemptId) -> Result<Arc<JobRecord>, Status> {
        match self.fleet.held(node, attempt).await? {
            Some(record) => Ok(record),
            None => Err(Box::pin(self.not_held(node, attempt)).await?),
        }
    }

    /// A hub that was restored from a backup learns from its nodes of the attempts that it made after that. Returns
    /// whether this is such an attempt, and is now the node's.
    pub(crate) async fn adopt_restored(
        &self,
        node: &Name,
        attempt: &AttemptId,
        record: JobRecord,
    ) -> Result<bool, Status> {
        if !record.is_restored {
            return Ok(false);
        }
        let (node, attempt) = (node.clone(), attempt.clone());
        let adopted = self.fleet.apply(move |fleet, now| {
            fleet.adopt(&node, &attempt, record, now);
            fleet.held(&node, &attempt).is_some()
        });
        Ok(adopted.await?)
    }

    pub(crate) async fn not_held(&self, node: &Name, attempt: &AttemptId) -> Result<Status, Status> {
        let Some(record) = self.store.job(&attempt.job).await? else {
            return Ok(Status::not_found(format!("the hub has no job {}", attempt.job)));
        };
        let is_settled = record.assignment == AssignmentState::Settled
            && record.attempt() == *attempt
            && record.job.node.as_ref() == Some(node);
        // A node's other calls may get here before its greeting does.
        Ok(if self.adopt_restored(node, attempt, record).await? {
            Status::unavailable(format!("the hub has only now learnt of attempt {attempt}; ask again"))
        } else if is_settled {
            Status::already_exists(format!("attempt {attempt} has been reported already"))
        } else {
            Status::permission_denied(format!("attempt {attempt} is stale, or is not {node}'s"))
        })
    }
}

#[tonic::async_trait]
impl NodeLink for Services {
    type LinkStream = Items<proto::HubMessage>;
    type FetchLfsStream = Items<proto::LfsChunk>;
    type FetchSourceStream = Items<proto::PackChunk>;
    type FetchConversationStream = Items<proto::ConversationChunk>;

    async fn report_progress(
        &self,
        request: Request<proto::ReportProgressRequest>,
    ) -> Answer<proto::ReportProgressResponse> {
        let (node, mut request) = self.admit(request, Action::RunAttempts).await?;
        let attempt: AttemptId = wire::required(request.attempt.take(), "attempt")?.try_into()?;
        let progress = reports::progress(request)?;
        let (name, reported, usage) = (node.name.clone(), attempt.clone(), progress.usage());
        if !self.fleet.apply(move |fleet, now| fleet.report_progress(&name, &reported, progress, now)).await?
        {
            self.take_late(&node.name, &attempt, Late::Usage(usage)).await?;
        }
        Ok(Response::new(proto::ReportProgressResponse {}))
    }

    async fn renew_lease(&self, request: Request<proto::Attempt>) -> Answer<proto::RenewLeaseResponse> {
        let (node, attempt) = self.admit(request, Action::RunAttempts).await?;
        let attempt: AttemptId = attempt.try_into()?;
        let (name, renewed) = (node.name.clone(), attempt.clone());
        if !self.fleet.apply(move |fleet, now| fleet.renew_lease(&name, &renewed, now)).await? {
            return Err(self.not_held(&node.name, &attempt).await?);
        }
        Ok(Response::new(proto::RenewLeaseResponse {}))
    }

    async fn put_checkpoint(
        &self,
        request: Request<Streaming<proto::PutCheckpointRequest>>,
    ) -> Answer<proto::PutCheckpointResponse> {
        let (node, messages) = self.admit(request, Action::RunAttempts).await?;
        self.keep_checkpoint(node.name.clone(), messages).await?;
        Ok(Response::new(proto::PutCheckpointResponse {}))
    }

    async fn put_conversation(
        &self,
        request: Request<Streaming<proto::ConversationChunk>>,
    ) -> Answer<proto::PutConversationResponse> {
        let (node, chunks) = self.admit(request, Action::RunAttempts).await?;
        self.keep_conversation(&node.name, chunks).await?;
        Ok(Response::new(proto::PutConversationResponse {}))
    }

    async fn fetch_conversation(
        &self,
        request: Request<proto::Attempt>,
    ) -> Answer<Items<proto::ConversationChunk>> {
        let (node, attempt) = self.admit(request, Action::RunAttempts).await?;
        let chunks = self.continued_conversation(&node.name, &attempt.try_into()?).await?;
        self.streamed(node, chunks)
    }

    async fn link(
        &self,
        request: Request<Streaming<proto::NodeMessage>>,
    ) -> Answer<Items<proto::HubMessage>> {
        let (node, incoming) = self.admit(request, Action::RunAttempts).await?;
        Ok(Response::new(Box::pin(link::open(self.clone(), node, incoming))))
    }

    async fn fetch_source(
        &self,
        request: Request<proto::FetchSourceRequest>,
    ) -> Answer<Items<proto::PackChunk>> {
        let (node, request) = self.admit(request, Action::RunAttempts).await?;
        let record = self.held(&node.name, &wire::required(request.attempt, "attempt")?.try_into()?).await?;
        let (Some(source), Some(manifest)) = (&record.job.spec.source, &record.manifest) else {
            return Err(Status::failed_precondition("the job has no repository"));
        };
        let packs = if request.inherited {
            record.starting_point().into_iter().map(|start| start.pack).collect()
        } else if request.snapshot {
            source.snapshot.iter().map(|snapshot| snapshot.pack.clone()).collect()
        } else {
            let after = wire::parse_optional(request.after)?;
            self.store.shared_packs_after(&source.repository, after.as_ref(), &manifest.pack).await?
        };
        let services = self.clone();
        self.streamed(
            node,
            async_stream::try_stream! {
                for pack in packs {
                    let reader = services.repositories.pack_reader(&pack).await?;
                    for await chunk in pack_chunks(pack.into(), reader) {
                        yield chunk?;
                    }
                }
            },
        )
    }

    async fn fetch_lfs(&self, request: Request<proto::LfsRequest>) -> Answer<Items<proto::LfsChunk>> {
        let (node, request) = self.admit(request, Action::RunAttempts).await?;
        let repository = self.held_repository(&node.name, request.attempt).await?;
        self.streamed(
            node,
            self.repositories.lfs_chunks(repository, submodules_and_lfs::lfs_ids(&request.objects)?),
        )
    }

    async fn find_lfs(&self, request: Request<proto::LfsRequest>) -> Answer<proto::FindLfsResponse> {
        let (node, request) = self.admit(request, Action::RunAttempts).await?;
        let (repository, mut objects) =
            (self.held_repository(&node.name, request.attempt).await?, Vec::new());
        for object in submodules_and_lfs::lfs_ids(&request.objects)? {
            if self.repositories.has_lfs(&repository, &object).await? {
                objects.push(object.into());
            }
        }
        Ok(Response::new(proto::FindLfsResponse { objects }))
    }

    async fn put_lfs(
        &self,
        request: Request<Streaming<proto::PutLfsRequest>>,
    ) -> Answer<proto::PushLfsResponse> {
        let (node, mut messages) = self.admit(request, Action::RunAttempts).await?;
        let first = messages.message().await?.unwrap_or_default();
        let repository = self.held_repository(&node.name, first.attempt).await?;
        let chunks = messages.map(|message| Ok(message?.chunk.unwrap_or_default()));
        self.repositories.receive_lfs(&repository, chunks).await?;
        Ok(Response::new(proto::PushLfsResponse {}))
    }

    async fn append_log(
        &self,
        request: Request<proto::AppendLogRequest>,
    ) -> Answer<proto::AppendLogResponse> {
        let (node, request) = self.admit(request, Action::RunAttempts).await?;
        let attempt = wire::required(request.attempt, "attempt")?.try_into()?;
        self.attempt_awaiting_report(&node.name, &attempt).await?;
        let (services, frames) = (self.clone(), reports::frames(request.frames)?);
        // A blob must not be left without its row, nor a row without word to its followers.
        let length = to_completion(async move {
            Ok(services.logs.append(&attempt, request.offset, frames, request.is_ahead).await?)
        })
        .await?;
        Ok(Response::new(proto::AppendLogResponse { length }))
    }

    async fn fetch_secrets(&self, request: Request<proto::Attempt>) -> Answer<proto::FetchSecretsResponse> {
        let (node, attempt) = self.admit(request, Action::RunAttempts).await?;
        let record = self.held(&node.name, &attempt.try_into()?).await?;
        let allow_host = self.fleet.apply(move |fleet, _| fleet.allow_host(&node.name)).await?;
        let allow_host =
            allow_host.ok_or_else(|| Status::failed_precondition("a quarantined node gets no secrets"))?;
        Ok(Response::new(proto::FetchSecretsResponse {
            secrets: self.secrets.release(&record, &allow_host).await?,
        }))
    }

    async fn report_egress(
        &self,
        request: Request<proto::ReportEgressRequest>,
    ) -> Answer<proto::ReportEgressResponse> {
        let (node, mut request) = self.admit(request, Action::RunAttempts).await?;
        let attempt = wire::required(request.attempt.take(), "attempt")?.try_into()?;
        self.attempt_awaiting_report(&node.name, &attempt).await?;
        self.store.set_egress(&attempt, &reports::egress(request)?).await?;
        self.fleet.watchers.wake(&attempt.job);
        Ok(Response::new(proto::ReportEgressResponse {}))
    }

    async fn announce_secrets(
        &self,
        request: Request<proto::AnnounceSecretsRequest>,
    ) -> Answer<proto::AnnounceSecretsResponse> {
        let (node, request) = self.admit(request, Action::RunAttempts).await?;
        let secrets = link::node_secrets(request.secrets)?;
        self.fleet.apply(move |fleet, _| fleet.set_secrets(&node.name, secrets)).await?;
        Ok(Response::new(proto::AnnounceSecretsResponse {}))
    }

    async fn finish(
        &self,
        request: Request<Streaming<proto::FinishRequest>>,
    ) -> Answer<proto::FinishResponse> {
        let (node, messages) = self.admit(request, Action::RunAttempts).await?;
        self.take_report(&node, messages).await?;
        Ok(Response::new(proto::FinishResponse {}))
    }
}
