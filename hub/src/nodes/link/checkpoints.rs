//! Taking in a running job's checkpoints.

use super::NodeLinks;
use crate::access::Items;
use crate::background::to_completion;
use crate::fleet::{JobRecord, Upload};
use crate::nodes::link::conversations::MAX_CONVERSATION;
use crate::nodes::link::receipts::steps_agree;
use crate::storage::blobs::Key;
use crate::storage::db::StoreError;
use muster_common::base::ids::{AttemptId, Name};
use muster_common::base::text;
use muster_common::base::wire::{self};
use muster_common::job::checkpoint::ResumePoint;
use muster_common::job::report::{MAX_SIDE_BRANCHES, Work};
use muster_common::{Error, require};
use muster_proto::v1::PutCheckpointRequest;
use std::sync::Arc;
use tempfile::TempPath;
use tokio_stream::StreamExt;

/// What a node says of its tree, if that can be true of this job.
pub(crate) fn resume_point(record: &JobRecord, json: &str) -> Result<ResumePoint, Error> {
    let (job, resume_point): (_, ResumePoint) = (&record.job, wire::json(json, "standing")?);
    require!(
        job.posture.is_some_and(|posture| steps_agree(&job.spec, posture, &resume_point.account.steps)),
        "the checkpoint's steps are not the job's"
    );
    Ok(resume_point)
}

impl NodeLinks {
    pub(crate) async fn keep_checkpoint(
        self: &Arc<Self>,
        node: Name,
        mut messages: Items<PutCheckpointRequest>,
    ) -> Result<(), Error> {
        let header = wire::required(messages.try_next().await?.and_then(|first| first.header), "header")?;
        let attempt: AttemptId = wire::required(header.attempt, "attempt")?.try_into()?;
        let record = self.assigned(&node, &attempt).await?;
        require!(
            header.side_branches.len() <= MAX_SIDE_BRANCHES,
            "the checkpoint has too many side branches"
        );
        let work = Work::from_wire(header.commit, header.side_branches, header.held)?;
        let resume_point = header.standing.map(|json| resume_point(&record, &json)).transpose()?;
        let (conversation, pack) = self.receive_checkpoint(messages, header.conversation_bytes).await?;
        let links = self.clone();
        to_completion(async move {
            let news = match (resume_point, header.failure) {
                (Some(resume_point), _) => {
                    Ok(Some(links.store_checkpoint(&record, resume_point, work, conversation, pack).await?))
                }
                (None, Some(why)) => Err(text::shorten(&why, 2000)),
                (None, None) => Ok(None),
            };
            let (name, sent_for) = (node.clone(), attempt.clone());
            let put = links
                .fleet
                .apply(move |fleet, now| fleet.put_checkpoint(&name, &sent_for, header.answers, news, now));
            if !put.await? {
                links.assigned(&node, &attempt).await?;
                return Err(Error::refused("the checkpoint came without its pack"));
            }
            Ok(())
        })
        .await
    }

    /// The conversation and the pack.
    async fn receive_checkpoint(
        &self,
        mut messages: Items<PutCheckpointRequest>,
        conversation_bytes: u64,
    ) -> Result<(Option<TempPath>, Option<TempPath>), Error> {
        let (mut conversation, mut size, mut pack) = (self.repositories.incoming()?, 0, None);
        while let Some(message) = messages.try_next().await? {
            size += message.conversation.len();
            require!(size <= MAX_CONVERSATION, "a conversation holds at most 400 MiB");
            conversation.append(&message.conversation).await.map_err(StoreError::from)?;
            if !message.pack.is_empty() {
                pack = Some(
                    self.repositories
                        .receive_within(
                            self.repositories.result_limit(),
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
        resume_point: ResumePoint,
        work: Work,
        conversation: Option<TempPath>,
        pack: Option<TempPath>,
    ) -> Result<Upload, Error> {
        let source = wire::required(record.job.spec.source.as_ref(), "repository for its checkpoint")?;
        let mut upload = Upload { resume_point, work, pack: None, conversation: None };
        if let Some(file) = pack {
            let (pack, _) = self.repositories.add_result(source, file, &upload.work, None).await?;
            upload.pack = Some((pack, self.repositories.manifest(source).await?));
        }
        if let Some(file) = conversation.filter(|_| upload.resume_point.conversation_of.is_some()) {
            let key = Key::new_conversation();
            self.blobs.put_file(&key, file).await?;
            upload.conversation = Some(key.0);
        }
        Ok(upload)
    }
}
