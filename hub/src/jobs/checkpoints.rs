//! Taking in a running job's checkpoints, and asking for one.

use crate::api::grpc::{Services, to_completion};
use crate::fleet::{JobRecord, Upload};
use crate::jobs::conversations::MAX_CONVERSATION;
use crate::jobs::receipts::steps_agree;
use crate::storage::blobs::Key;
use crate::storage::store::StoreError;
use muster_common::base::ids::{AttemptId, JobId, Name};
use muster_common::base::text;
use muster_common::base::wire::{self, Invalid};
use muster_common::job::checkpoint::ResumePoint;
use muster_common::job::report::{MAX_SIDE_BRANCHES, Work};
use muster_common::require;
use muster_proto::v1::{PutCheckpointRequest, TakeCheckpointResponse};
use std::time::Duration;
use tempfile::TempPath;
use tokio_stream::StreamExt;
use tonic::{Status, Streaming};

/// How long somebody who asks for a checkpoint waits for it.
const TIMEOUT: Duration = Duration::from_secs(10);

/// What a node says of its tree, if that can be true of this job.
pub(crate) fn standing(record: &JobRecord, json: &str) -> Result<ResumePoint, Invalid> {
    let (job, standing): (_, ResumePoint) = (&record.job, wire::json(json, "standing")?);
    require!(
        job.posture.is_some_and(|posture| steps_agree(&job.spec, posture, &standing.account.steps)),
        "the checkpoint's steps are not the job's"
    );
    Ok(standing)
}

impl Services {
    pub(crate) async fn keep_checkpoint(
        &self,
        node: Name,
        mut messages: Streaming<PutCheckpointRequest>,
    ) -> Result<(), Status> {
        let header = wire::required(messages.message().await?.and_then(|first| first.header), "header")?;
        let attempt: AttemptId = wire::required(header.attempt, "attempt")?.try_into()?;
        let record = self.held(&node, &attempt).await?;
        require!(
            header.side_branches.len() <= MAX_SIDE_BRANCHES,
            "the checkpoint has too many side branches"
        );
        let work = Work::from_wire(header.commit, header.side_branches, header.held)?;
        let standing = header.standing.map(|json| standing(&record, &json)).transpose()?;
        let (conversation, pack) = self.receive_checkpoint(messages, header.conversation_bytes).await?;
        let services = self.clone();
        to_completion(async move {
            let news = match (standing, header.failure) {
                (Some(standing), _) => {
                    Ok(Some(services.store_checkpoint(&record, standing, work, conversation, pack).await?))
                }
                (None, Some(why)) => Err(text::shorten(&why, 2000)),
                (None, None) => Ok(None),
            };
            let (name, sent_for) = (node.clone(), attempt.clone());
            let put = services
                .fleet
                .apply(move |fleet, now| fleet.put_checkpoint(&name, &sent_for, header.answers, news, now));
            if !put.await? {
                services.held(&node, &attempt).await?;
                return Err(Status::failed_precondition("the checkpoint came without its pack"));
            }
            Ok(())
        })
        .await
    }

    /// The conversation and the pack.
    async fn receive_checkpoint(
        &self,
        mut messages: Streaming<PutCheckpointRequest>,
        conversation_bytes: u64,
    ) -> Result<(Option<TempPath>, Option<TempPath>), Status> {
        let (mut conversation, mut size, mut pack) = (self.repositories.incoming()?, 0, None);
        while let Some(message) = messages.message().await? {
            size += message.conversation.len();
            require!(size <= MAX_CONVERSATION, "a conversation holds at most 400 MiB");
            conversation.append(&message.conversation).await.map_err(StoreError::from)?;
            if !message.pack.is_empty() {
                pack = Some(
                    self.receive_within(
                        self.result_limit(),
                        0,
                        message.pack,
                        messages.map(|message| Ok(message?.pack)),
                    )
                    .await?,
                );
                break;
            }
        }
        require!(size as u64 == conversation_bytes, "the conversation is cut short");
        let conversation = conversation.finish().await.map_err(StoreError::from)?;
        Ok(((size > 0).then_some(conversation), pack))
    }

    async fn store_checkpoint(
        &self,
        record: &JobRecord,
        standing: ResumePoint,
        work: Work,
        conversation: Option<TempPath>,
        pack: Option<TempPath>,
    ) -> Result<Upload, Status> {
        let source = wire::required(record.job.spec.source.as_ref(), "repository for its checkpoint")?;
        let mut upload = Upload { standing, work, pack: None, conversation: None };
        if let Some(file) = pack {
            let pack = self.repositories.add_result(source, file, &upload.work).await?;
            upload.pack = Some((pack, self.repositories.manifest(source).await?));
        }
        if let Some(file) = conversation.filter(|_| upload.standing.conversation_of.is_some()) {
            let key = Key::new_conversation();
            self.blobs.put_file(&key, file).await?;
            upload.conversation = Some(key.0);
        }
        Ok(upload)
    }

    pub(crate) async fn fresh_checkpoint(&self, id: JobId) -> Result<TakeCheckpointResponse, Status> {
        let (mut watcher, wanted) = (self.fleet.watchers.watch(&id), id.clone());
        let asked = self.fleet.apply(move |fleet, _| fleet.ask_for_checkpoint(&wanted)).await?;
        let deadline = tokio::time::Instant::now() + TIMEOUT;
        loop {
            let record = self.stored_job(&id).await?;
            let warning = match (record.holder(), asked) {
                (None, _) => None,
                (Some(node), None) => Some(format!("node {node} is offline")),
                (Some(_), Some(asked)) if record.checkpoints.answered >= asked => {
                    record.checkpoints.failure.clone()
                }
                _ if tokio::time::timeout_at(deadline, watcher.changed()).await.is_ok() => continue,
                (Some(node), _) => Some(format!("node {node} has not sent a new checkpoint yet")),
            };
            return Ok(TakeCheckpointResponse { job: Some(record.job.into()), warning });
        }
    }
}
