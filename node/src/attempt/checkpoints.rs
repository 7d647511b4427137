//! Sends the hub a running job's tree and conversation, from time to time and when it asks.

use crate::attempt::collector::Collector;
use crate::workspace::worktree::Worktree;
use anyhow::{Context, Result};
use muster_common::client::connect;
use muster_common::describe;
use muster_common::git::transfer;
use muster_common::job::checkpoint::{Position, ResumePoint};
use muster_common::job::report::Work;
use muster_proto::v1::{CheckpointHeader, PutCheckpointRequest};
use std::convert::Infallible;
use std::hash::{DefaultHasher, Hasher};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::time::Instant;
use tokio_stream::StreamExt;

/// The longest wait before a checkpoint that did not reach the hub is tried again.
const RETRY: Duration = Duration::from_secs(10);

/// What tells one checkpoint from another.
#[derive(PartialEq)]
struct CheckpointFingerprint {
    work: Work,
    position: Position,
    conversation: Option<u64>,
}

struct Taken {
    fingerprint: CheckpointFingerprint,
    resume_point: ResumePoint,
    pack: PathBuf,
    conversation: Option<PathBuf>,
}

impl Collector<'_> {
    /// It may be dropped at any point.
    pub(super) async fn keep_checkpointing(&self, every: Duration) -> Infallible {
        let Some(worktree) = self.folder.worktree() else { return std::future::pending().await };
        let mut desired = self.control.desired.clone();
        // What the hub is known to have.
        let (mut sent, mut answered, mut failure) = (None::<CheckpointFingerprint>, 0, None);
        let mut pause = every;
        loop {
            let is_asked = desired.wait_for(|desired| desired.checkpoints_asked > answered);
            drop(tokio::time::timeout(pause, is_asked).await);
            let (asked, began) = (desired.borrow().checkpoints_asked, Instant::now());
            // The hub asks for one when a pause begins, and nothing changes after that.
            if self.control.is_machine_in_use() && sent.is_some() && asked <= answered {
                continue;
            }
            let taken = self.take_checkpoint(&worktree).await;
            // A tree that is slow to read gets at most a tenth of the time.
            pause = every.max(began.elapsed() * 9);
            let fault = taken.as_ref().err().map(|error| self.folder.masked(&describe(error)));
            let news = taken.ok().flatten().filter(|taken| sent.as_ref() != Some(&taken.fingerprint));
            if news.is_none() && asked <= answered && fault == failure {
                continue;
            }
            let has_pack =
                |taken: &Taken| sent.as_ref().is_some_and(|sent| sent.work == taken.fingerprint.work);
            let needs_pack =
                news.as_ref().is_some_and(|taken| !taken.fingerprint.work.is_empty() && !has_pack(taken));
            (answered, failure) = (asked, fault);
            match self.send_checkpoint(news.as_ref(), needs_pack, asked, failure.clone()).await {
                Ok(()) => sent = news.map(|taken| taken.fingerprint).or(sent),
                Err(error) => {
                    sent = None;
                    if error.downcast_ref().is_some_and(connect::is_transient) {
                        pause = pause.min(RETRY.max(began.elapsed()));
                        continue;
                    }
                    let why = error.downcast_ref().map(connect::explain).unwrap_or(error);
                    failure = Some(format!("the checkpoint was not taken in: {why:#}"));
                    let _ = self.send_checkpoint(None, false, asked, failure.clone()).await;
                }
            }
            if let Some(why) = &failure {
                tracing::warn!("no checkpoint: {why}");
            }
        }
    }

    /// `None` while the tree holds no work of this attempt's.
    async fn take_checkpoint(&self, worktree: &Worktree) -> Result<Option<Taken>> {
        // With one date, an unchanged tree gives the same commit.
        let Some(at) = self.folder.work_runs().next().map(|(_, journal)| journal.started_at) else {
            return Ok(None);
        };
        let folder = self.folder.sandbox.folder.join("checkpoint");
        loop {
            // The tree comes last, so it has all that the position and the conversation speak of.
            let position = self.folder.position();
            let conversation = self.pack_conversation(true).await.ok().flatten();
            let collected = self.collect_from(worktree, Some(folder.clone()), at).await;
            let (collected, live) = collected.context("its work cannot be collected")?;
            if self.folder.position() != position {
                continue;
            }
            let mut work = self.search_for_secrets(&live, collected.work).await?;
            work.secret_found = work.secret_found.or(self.folder.record.secret_found.clone());
            work.warnings.clear();
            let (conversation_of, conversation) = conversation.unzip();
            let file = conversation.clone();
            let digest = crate::base::blocking(move || file.as_deref().map(digest).transpose()).await?;
            return Ok(Some(Taken {
                fingerprint: CheckpointFingerprint { work, position, conversation: digest },
                resume_point: self.folder.resume_point(position, conversation_of)?,
                pack: live.result_pack(),
                conversation,
            }));
        }
    }

    async fn send_checkpoint(
        &self,
        news: Option<&Taken>,
        with_pack: bool,
        answers: u32,
        failure: Option<String>,
    ) -> Result<()> {
        let (commit, side_branches, held) =
            news.map(|taken| taken.fingerprint.work.clone()).unwrap_or_default().into_wire();
        let standing = news.map(|taken| serde_json::to_string(&taken.resume_point)).transpose()?;
        let attempt = Some((&self.folder.record.attempt).into());
        let conversation = news.and_then(|taken| taken.conversation.as_deref());
        let conversation_bytes = conversation.map(Path::metadata).transpose()?.map_or(0, |file| file.len());
        let header = CheckpointHeader {
            attempt,
            answers,
            standing,
            commit,
            side_branches,
            held,
            failure,
            conversation_bytes,
        };
        let pack = news.filter(|_| with_pack).map(|taken| taken.pack.as_path());
        if let Some(pack) = pack {
            crate::workspace::worktree::send_lfs(
                &self.hub.link(),
                &(&self.folder.record.attempt).into(),
                pack,
            )
            .await?;
        }
        let (conversation, pack) = (open_or_empty(conversation).await?, open_or_empty(pack).await?);
        let (conversation, pack) = (transfer::outgoing(conversation), transfer::outgoing(pack));
        let messages =
            tokio_stream::once(PutCheckpointRequest { header: Some(header), ..Default::default() })
                .chain(
                    conversation
                        .map(|conversation| PutCheckpointRequest { conversation, ..Default::default() }),
                )
                .chain(pack.map(|pack| PutCheckpointRequest { pack, ..Default::default() }));
        self.hub.link().put_checkpoint(messages).await?;
        Ok(())
    }
}

async fn open_or_empty(file: Option<&Path>) -> std::io::Result<tokio::fs::File> {
    tokio::fs::File::open(file.unwrap_or(Path::new("/dev/null"))).await
}

fn digest(file: &Path) -> Result<u64> {
    let (mut reader, mut hasher) = (BufReader::new(std::fs::File::open(file)?), DefaultHasher::new());
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hasher.write(bytes);
        let length = bytes.len();
        reader.consume(length);
    }
    Ok(hasher.finish())
}
