//! The calls that a node makes about its attempts.

use super::{NodeLinks, reports, stream};
use crate::access::{Action, Actor, Items, Resource, authorize};
use crate::background::to_completion;
use crate::fleet::Late;
use crate::jobs::submodules_and_lfs;
use crate::repos::pack_chunks;
use muster_common::Error;
use muster_common::base::ids::AttemptId;
use muster_common::base::wire;
use muster_proto::v1::{self as proto};
use std::sync::Arc;
use tokio_stream::StreamExt;

impl NodeLinks {
    pub(crate) async fn report_progress(
        &self,
        caller: &Actor,
        mut request: proto::ReportProgressRequest,
    ) -> Result<(), Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let attempt: AttemptId = wire::required(request.attempt.take(), "attempt")?.try_into()?;
        let progress = reports::progress(request)?;
        let (name, reported, usage) = (caller.name.clone(), attempt.clone(), progress.usage());
        if !self.fleet.apply(move |fleet, now| fleet.report_progress(&name, &reported, progress, now)).await?
        {
            self.take_late(&caller.name, &attempt, Late::Usage(usage)).await?;
        }
        Ok(())
    }

    pub(crate) async fn renew_lease(&self, caller: &Actor, attempt: proto::Attempt) -> Result<(), Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let attempt: AttemptId = attempt.try_into()?;
        let (name, renewed) = (caller.name.clone(), attempt.clone());
        if !self.fleet.apply(move |fleet, now| fleet.renew_lease(&name, &renewed, now)).await? {
            return Err(self.not_assigned(&caller.name, &attempt).await?);
        }
        Ok(())
    }

    pub(crate) async fn put_checkpoint(
        self: &Arc<Self>,
        caller: &Actor,
        messages: Items<proto::PutCheckpointRequest>,
    ) -> Result<(), Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        self.keep_checkpoint(caller.name.clone(), messages).await?;
        Ok(())
    }

    pub(crate) async fn put_conversation(
        &self,
        caller: &Actor,
        chunks: Items<proto::ConversationChunk>,
    ) -> Result<(), Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        self.keep_conversation(&caller.name, chunks).await?;
        Ok(())
    }

    pub(crate) async fn fetch_conversation(
        &self,
        caller: &Actor,
        attempt: proto::Attempt,
    ) -> Result<Items<proto::ConversationChunk>, Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let chunks = self.continued_conversation(&caller.name, &attempt.try_into()?).await?;
        caller.stream(chunks)
    }

    pub(crate) async fn fetch_attachment(
        &self,
        caller: &Actor,
        request: proto::FetchAttachmentRequest,
    ) -> Result<Items<proto::AttachmentChunk>, Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let record =
            self.assigned(&caller.name, &wire::required(request.attempt, "attempt")?.try_into()?).await?;
        let mut files = record
            .job
            .spec
            .attachments
            .iter()
            .chain(record.grant.context.iter().flat_map(|item| item.files()));
        muster_common::refuse_unless!(
            files.any(|file| file.blob == request.blob),
            "the job has no such file"
        );
        let pieces = muster_common::git::transfer::pieces(
            self.blobs.reader(&crate::storage::blobs::Key(request.blob)).await?,
        );
        caller.stream(pieces.map(|data| {
            Ok(proto::AttachmentChunk { data: data.map_err(crate::storage::db::StoreError::from)? })
        }))
    }

    pub(crate) async fn link(
        self: &Arc<Self>,
        caller: &Actor,
        incoming: Items<proto::NodeMessage>,
    ) -> Result<Items<proto::HubMessage>, Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        Ok(Box::pin(stream::open(self.clone(), caller.clone(), incoming)))
    }

    pub(crate) async fn fetch_source(
        self: &Arc<Self>,
        caller: &Actor,
        request: proto::FetchSourceRequest,
    ) -> Result<Items<proto::PackChunk>, Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let record =
            self.assigned(&caller.name, &wire::required(request.attempt, "attempt")?.try_into()?).await?;
        let (repository, manifest) = record.source_of(request.repository.as_deref())?;
        let private = match request.inherited {
            true => record.starting_point().map(|start| start.pack),
            false => record
                .job
                .spec
                .source
                .iter()
                .flat_map(|source| &source.snapshot)
                .next()
                .map(|snapshot| snapshot.pack.clone()),
        };
        if request.inherited || request.snapshot {
            let Some(pack) = private else { return caller.stream(tokio_stream::empty()) };
            let file = tokio::fs::File::open(self.repositories.private_pack(&pack).await?).await;
            return caller
                .stream(pack_chunks(pack.into(), file.map_err(crate::storage::db::StoreError::from)?));
        }
        let after = wire::parse_optional(request.after)?;
        let (packs, links) = (
            self.repositories.shared_packs_after(repository, after.as_ref(), &manifest.pack).await?,
            self.clone(),
        );
        caller.stream(async_stream::try_stream! {
            for pack in packs {
                // One that has just been merged is gone, and the node then asks again.
                let reader = links.repositories.pack_reader(&pack.blob).await?;
                for await chunk in pack_chunks(pack.id.into(), reader) {
                    yield chunk?;
                }
            }
        })
    }

    pub(crate) async fn fetch_lfs(
        &self,
        caller: &Actor,
        request: proto::LfsRequest,
    ) -> Result<Items<proto::LfsChunk>, Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let repository = self.repository_of(&caller.name, request.attempt, request.repository).await?;
        caller
            .stream(self.repositories.lfs_chunks(repository, submodules_and_lfs::lfs_ids(&request.objects)?))
    }

    pub(crate) async fn find_lfs(
        &self,
        caller: &Actor,
        request: proto::LfsRequest,
    ) -> Result<proto::FindLfsResponse, Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let (repository, mut objects) =
            (self.repository_of(&caller.name, request.attempt, request.repository).await?, Vec::new());
        for object in submodules_and_lfs::lfs_ids(&request.objects)? {
            if self.repositories.has_lfs(&repository, &object).await? {
                objects.push(object.into());
            }
        }
        Ok(proto::FindLfsResponse { objects })
    }

    pub(crate) async fn put_lfs(
        &self,
        caller: &Actor,
        mut messages: Items<proto::PutLfsRequest>,
    ) -> Result<(), Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let first = messages.try_next().await?.unwrap_or_default();
        let repository = self.repository_of(&caller.name, first.attempt, None).await?;
        let chunks = messages.map(|message| Ok(message?.chunk.unwrap_or_default()));
        self.repositories.receive_lfs(&repository, chunks).await?;
        Ok(())
    }

    pub(crate) async fn append_log(
        self: &Arc<Self>,
        caller: &Actor,
        request: proto::AppendLogRequest,
    ) -> Result<proto::AppendLogResponse, Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let attempt = wire::required(request.attempt, "attempt")?.try_into()?;
        self.attempt_awaiting_report(&caller.name, &attempt).await?;
        let (links, frames) = (self.clone(), reports::frames(request.frames)?);
        // A blob must not be left without its row, nor a row without word to its followers.
        let length = to_completion(async move {
            Ok(links.logs.append(&attempt, request.offset, frames, request.is_ahead).await?)
        })
        .await?;
        Ok(proto::AppendLogResponse { length })
    }

    pub(crate) async fn fetch_secrets(
        &self,
        caller: &Actor,
        attempt: proto::Attempt,
    ) -> Result<proto::FetchSecretsResponse, Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let record = self.assigned(&caller.name, &attempt.try_into()?).await?;
        let name = caller.name.clone();
        let allow_host = self.fleet.apply(move |fleet, _| fleet.allow_host(&name)).await?;
        let allow_host = allow_host.ok_or_else(|| Error::refused("a quarantined node gets no secrets"))?;
        Ok(proto::FetchSecretsResponse { secrets: self.release_secrets(&record, &allow_host).await? })
    }

    pub(crate) async fn report_egress(
        &self,
        caller: &Actor,
        mut request: proto::ReportEgressRequest,
    ) -> Result<(), Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let attempt = wire::required(request.attempt.take(), "attempt")?.try_into()?;
        self.attempt_awaiting_report(&caller.name, &attempt).await?;
        self.store.set_egress(&attempt, &reports::egress(request)?).await?;
        self.fleet.watchers.wake(&attempt.job);
        Ok(())
    }

    pub(crate) async fn announce_secrets(
        &self,
        caller: &Actor,
        request: proto::AnnounceSecretsRequest,
    ) -> Result<(), Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let secrets = stream::node_secrets(request.secrets)?;
        let name = caller.name.clone();
        self.fleet.apply(move |fleet, _| fleet.set_secrets(&name, secrets)).await?;
        Ok(())
    }

    pub(crate) async fn finish(
        &self,
        caller: &Actor,
        messages: Items<proto::FinishRequest>,
    ) -> Result<(), Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        self.take_report(caller, messages).await?;
        Ok(())
    }
}
