//! Saves an agent's conversation, so that a follow-up or another attempt can go on with it.

use crate::agent::conversation::StateFolder;
use crate::attempt::collector::Collector;
use crate::base::hub_client::retry_while_unavailable;
use crate::base::mask::Patterns;
use anyhow::Result;
use muster_common::describe;
use muster_common::git::transfer::{self};
use muster_proto::v1::ConversationChunk;
use std::path::{Path, PathBuf};
use tokio_stream::StreamExt;

impl Collector<'_> {
    /// Returns the step whose conversation the hub now has. One that cannot be saved costs the job its follow-ups,
    /// and not its result. A follow-up takes only the last agent's, and a checkpoint any agent's.
    pub(super) async fn save_conversation(&self, for_checkpoint: bool) -> Option<usize> {
        let last_agent = self.folder.record.spec.tasks().next_back().map(|(step, _)| step);
        if !for_checkpoint
            && !self.folder.work_runs().any(|(_, journal)| Some(journal.mark.step) == last_agent)
        {
            return None;
        }
        let saved = async {
            let packed = self.pack_conversation(false).await?;
            let Some((step, file)) = packed.filter(|(step, _)| for_checkpoint || Some(*step) == last_agent)
            else {
                return Ok(None);
            };
            self.send_conversation(&file).await.map(|()| Some(step))
        };
        saved.await.unwrap_or_else(|error| {
            self.folder.note(&format!(
                "warning: the conversation is not saved, so it cannot be continued: {why}",
                why = describe(&error)
            ));
            None
        })
    }

    /// The latest conversation that can be moved: its step, and the file that holds it.
    pub(super) async fn pack_conversation(&self, is_live: bool) -> Result<Option<(usize, PathBuf)>> {
        let latest = self
            .folder
            .work_runs()
            .rev()
            .find_map(|(_, journal)| Some((journal.agent.thread()?, journal.mark)));
        let Some((thread, mark)) = latest else { return Ok(None) };
        let (agent, place) =
            (&self.folder.record.granted(mark.step)?.definition, self.folder.place_of(&mark));
        let has_endpoint = self.folder.record.spec.steps[mark.step]
            .agent
            .as_ref()
            .is_some_and(|task| task.endpoint.is_some());
        let folder = StateFolder::of(agent, &place, &self.folder.record.spec.env, has_endpoint);
        let Some(folder) = folder.filter(|_| agent.can_move_conversation()) else { return Ok(None) };
        folder
            .started_in(self.folder.record.spec.steps[mark.step].workdir.as_deref())
            .pack(&place, thread, Patterns::for_log(self.folder.secrets()?), is_live)
            .await?;
        Ok(Some((mark.step, place.packed_conversation(is_live))))
    }

    async fn send_conversation(&self, file: &Path) -> Result<()> {
        let send = || async {
            let first =
                ConversationChunk { attempt: Some((&self.folder.record.attempt).into()), data: Vec::new() };
            let pieces = transfer::outgoing(tokio::fs::File::open(file).await?);
            let chunks =
                tokio_stream::once(first).chain(pieces.map(|data| ConversationChunk { attempt: None, data }));
            Ok(self.hub.link().put_conversation(chunks).await?)
        };
        retry_while_unavailable(send).await.map(drop)
    }
}
