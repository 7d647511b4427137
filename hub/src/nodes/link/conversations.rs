//! Agents' conversations on their way from one job to the next. The hub does not read them.

use super::NodeLinks;
use crate::access::Items;
use crate::storage::blobs::Key;
use crate::storage::db::StoreError;
use muster_common::base::ids::{AttemptId, Name};
use muster_common::base::wire;
use muster_common::git::transfer;
use muster_common::{Error, require};
use muster_proto::v1::ConversationChunk;
use tokio_stream::{Stream, StreamExt};

pub(crate) const MAX_CONVERSATION: usize = 400 << 20;

impl NodeLinks {
    pub(crate) async fn keep_conversation(
        &self,
        node: &Name,
        mut chunks: Items<ConversationChunk>,
    ) -> Result<(), Error> {
        let first = chunks.try_next().await?.unwrap_or_default();
        let attempt: AttemptId = wire::required(first.attempt, "attempt")?.try_into()?;
        self.assigned(node, &attempt).await?;
        let mut size = first.data.len();
        let rest = chunks.map(move |chunk| {
            let data = chunk?.data;
            size += data.len();
            require!(size <= MAX_CONVERSATION, "a conversation holds at most 400 MiB");
            Ok(data)
        });
        let key = Key::new_conversation();
        self.blobs.put_file(&key, self.repositories.receive_file(first.data, rest).await?).await?;
        let (name, sent_for) = (node.clone(), attempt.clone());
        if !self.fleet.apply(move |fleet, _| fleet.set_conversation(&name, &sent_for, key.0)).await? {
            return Err(self.not_assigned(node, &attempt).await?);
        }
        Ok(())
    }

    pub(crate) async fn continued_conversation(
        &self,
        node: &Name,
        attempt: &AttemptId,
    ) -> Result<impl Stream<Item = Result<ConversationChunk, Error>> + use<>, Error> {
        let record = self.assigned(node, attempt).await?;
        let blob = record.checkpoints.conversation.clone().or(record.continued.clone());
        let blob = blob.ok_or_else(|| Error::refused("the job continues no conversation"))?;
        Ok(transfer::pieces(self.blobs.reader(&Key(blob)).await?)
            .map(|data| Ok(ConversationChunk { attempt: None, data: data.map_err(StoreError::from)? })))
    }
}
