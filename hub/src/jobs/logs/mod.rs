//! Jobs' logs: immutable chunks, addressed by attempt and offset.

pub(crate) mod rows;

use crate::fleet::rows::outcomes::LastRows;
use crate::fleet::{JobRecord, Watchers};
use crate::jobs::logs::rows::ChunkContent;
use crate::storage::Db;
use crate::storage::blobs::{Blobs, Key};
use crate::storage::db::{StoreError, StoreResult};
use crate::storage::freed::Freed;
use bytes::Bytes;
use muster_common::Error;
use muster_common::base::ids::AttemptId;
use muster_common::job::log::LogStream;
use muster_common::job::{JobState, log};
use muster_proto::v1::{LogChunk, LogFrame};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

/// Up to this size a row costs less than a blob.
const MAX_INLINE_CHUNK: usize = 64 * 1024;
/// How long frames that were sent ahead wait for those before them.
const TIMEOUT: Duration = Duration::from_secs(5);

/// What all readers together may have in one message each. A reader that has stalled keeps its last one in memory.
const READ_BUDGET: usize = 4 << 20;
const SMALLEST_READ: usize = 32 << 10;
const MAX_READS_AT_ONCE: usize = 4;

/// Counts as a reader for as long as it lives.
pub(crate) struct Reader<'a>(&'a Logs);

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.0.readers.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Reader<'_> {
    /// As [`Logs::read`], from any offset that this has returned, and the less the more readers there are.
    pub(crate) async fn read(&self, attempt: &AttemptId, offset: u64) -> StoreResult<Option<LogChunk>> {
        let Self(logs) = self;
        let readers = logs.readers.load(Ordering::Relaxed).max(1);
        let mut room = (READ_BUDGET / readers / readers).clamp(SMALLEST_READ, 2 * log::MAX_CHUNK);
        let mut position = logs.log_chunk_start(attempt, offset).await?;
        let _turn = logs.reading.acquire().await;
        let span = (offset - position).saturating_add(room.min(log::MAX_CHUNK / 2) as u64);
        let mut piece = LogChunk { attempt: attempt.number, next_offset: offset, frames: Vec::new() };
        for (start, length, content) in
            logs.log_chunks(attempt, position, span.try_into().unwrap_or(u32::MAX)).await?
        {
            if start + length <= offset {
                continue;
            }
            let bytes = logs.bytes_of(content).await?;
            position = start;
            for (stream, data) in log::decode(&bytes) {
                let data_start = position + log::HEADER as u64;
                position = data_start + data.len() as u64;
                if position <= offset {
                    continue;
                } else if room == 0 {
                    return Ok(Some(piece));
                }
                let rest = &data[offset.saturating_sub(data_start) as usize..];
                // A note or a heading is read as a whole.
                let may_split = matches!(stream, log::LogStream::Stdout | log::LogStream::Stderr);
                let taken = if may_split { &rest[..rest.len().min(room)] } else { rest };
                room = room.saturating_sub(taken.len() + size_of::<LogFrame>());
                piece.next_offset = position - (rest.len() - taken.len()) as u64;
                piece.frames.push(LogFrame { stream: stream.into(), data: Bytes::copy_from_slice(taken) });
            }
        }
        Ok((piece.next_offset > offset).then_some(piece))
    }
}

pub(crate) struct Logs {
    readers: AtomicUsize,
    reading: tokio::sync::Semaphore,
    db: Db,
    freed: Freed,
    blobs: Blobs,
    watchers: Watchers,
}

/// The log of one attempt, for somebody whose right to it has been checked.
pub(crate) struct AttemptLog {
    pub(super) logs: Arc<Logs>,
    pub attempt: AttemptId,
}

impl AttemptLog {
    pub(crate) async fn check_kept(&self) -> Result<(), Error> {
        self.logs.check_kept(&self.attempt.job).await
    }

    pub(crate) async fn length(&self) -> StoreResult<u64> {
        self.logs.log_length(&self.attempt).await
    }

    pub(crate) async fn chunk_start(&self, offset: u64) -> StoreResult<u64> {
        self.logs.log_chunk_start(&self.attempt, offset).await
    }

    /// When the hub got the parts of this range, each with the offset from which that holds.
    pub(crate) async fn times(
        &self,
        range: std::ops::Range<u64>,
    ) -> StoreResult<Vec<(u64, jiff::Timestamp)>> {
        self.logs.log_times(&self.attempt, range).await
    }

    pub(crate) async fn read(&self, offset: u64) -> StoreResult<Option<LogChunk>> {
        self.logs.read(&self.attempt, offset).await
    }
}

impl Logs {
    pub(crate) fn new(db: Db, blobs: Blobs, watchers: Watchers) -> Self {
        Self {
            readers: AtomicUsize::new(0),
            reading: tokio::sync::Semaphore::new(MAX_READS_AT_ONCE),
            freed: Freed::new(db.clone(), blobs.clone()),
            db,
            blobs,
            watchers,
        }
    }

    pub(crate) fn reader(&self) -> Reader<'_> {
        self.readers.fetch_add(1, Ordering::Relaxed);
        Reader(self)
    }

    async fn bytes_of(&self, content: ChunkContent) -> StoreResult<Bytes> {
        Ok(Bytes::from(match content {
            ChunkContent::Inline(bytes) => bytes,
            ChunkContent::Blob(key) => self.blobs.read(&Key(key)).await?,
        }))
    }

    /// Adds frames if they start where the log ends, and returns the log's length either way. With `is_ahead` the log
    /// has a while to get there.
    pub(crate) async fn append(
        &self,
        attempt: &AttemptId,
        offset: u64,
        frames: Bytes,
        is_ahead: bool,
    ) -> StoreResult<u64> {
        let length = self.log_length(attempt).await?;
        if offset < length || (offset > length && !is_ahead) || frames.is_empty() {
            return Ok(length);
        }
        let added = frames.len() as u64;
        let (content, blob) = if frames.len() <= MAX_INLINE_CHUNK {
            (ChunkContent::Inline(frames.into()), None)
        } else {
            let key = Key::new_log_chunk(&attempt.job);
            self.blobs.put(&key, frames).await?;
            (ChunkContent::Blob(key.0.clone()), Some(key))
        };
        let length = if offset == length { length } else { self.await_length(attempt, offset).await? };
        if length != offset {
            self.discard(blob).await?;
            return Ok(length);
        }
        match self.add_log_chunk(attempt, offset, added, content).await {
            Ok(()) => {
                self.watchers.wake(&attempt.job);
                Ok(offset + added)
            }
            Err(StoreError::Conflict(_)) => {
                self.discard(blob).await?;
                self.log_length(attempt).await
            }
            Err(error) => {
                // On a full disk each try would otherwise leave a blob in whatever room had been made.
                // A commit that went unanswered may yet take effect, and ends the hub's lead.
                if self.db.check_leading().is_ok() && self.log_length(attempt).await? == offset {
                    self.discard(blob).await?;
                }
                Err(error)
            }
        }
    }

    /// Takes a log's last frames, of which the hub may have some, and returns the length that it has once `rows` are
    /// saved. That is less than `offset` if there would be a gap.
    pub(crate) async fn end(
        &self,
        attempt: &AttemptId,
        offset: u64,
        frames: Bytes,
        rows: &mut LastRows,
    ) -> StoreResult<u64> {
        let (mut length, end) = (self.log_length(attempt).await?, offset.saturating_add(frames.len() as u64));
        while (offset..end).contains(&length) {
            let rest = frames.slice((length - offset) as usize..);
            if rest.len() <= MAX_INLINE_CHUNK {
                rows.end_log(attempt, length, rest.into());
                return Ok(end);
            }
            length = self.append(attempt, length, rest, false).await?;
        }
        Ok(length)
    }

    /// The frames from `offset` on, as many as suit one message. `None` at the end of the log.
    pub(crate) async fn read(&self, attempt: &AttemptId, offset: u64) -> StoreResult<Option<LogChunk>> {
        let mut chunk = LogChunk { attempt: attempt.number, next_offset: offset, frames: Vec::new() };
        for (start, _, content) in self.log_chunks(attempt, offset, log::MAX_CHUNK as u32 / 2).await? {
            let bytes = self.bytes_of(content).await?;
            let frame = |(stream, data): (log::LogStream, &[u8])| LogFrame {
                stream: stream.into(),
                data: bytes.slice_ref(data),
            };
            chunk.frames.extend(log::decode(&bytes).map(frame));
            chunk.next_offset = start + bytes.len() as u64;
        }
        Ok((chunk.next_offset > offset).then_some(chunk))
    }

    /// Returns the log's length once that is at least `wanted`, or patience has run out.
    async fn await_length(&self, attempt: &AttemptId, wanted: u64) -> StoreResult<u64> {
        let (mut watcher, deadline) =
            (self.watchers.watch(&attempt.job), tokio::time::Instant::now() + TIMEOUT);
        loop {
            let length = self.log_length(attempt).await?;
            if length >= wanted || tokio::time::timeout_at(deadline, watcher.changed()).await.is_err() {
                return Ok(length);
            }
        }
    }

    async fn discard(&self, blob: Option<Key>) -> StoreResult<()> {
        let Some(key) = blob else { return Ok(()) };
        self.blobs.remove_unless_pinned(&[key]).await.map(drop)
    }
}

/// The last words of a log whose end is still on its node. `length` is how much the hub has.
pub(crate) fn cut_short(record: &JobRecord, attempt: u32, length: u64) -> Option<LogChunk> {
    let node = match record.given_up(attempt) {
        Some(given_up) => (!given_up.has_reported).then_some(&given_up.node),
        None => record
            .assigned_node()
            .filter(|_| record.job.state == JobState::Lost && record.job.attempt == attempt),
    }?;
    let note = format!("the log of attempt {attempt} is cut short: node {node} has not sent its end");
    let frames = vec![LogFrame { stream: LogStream::Note.into(), data: note.into() }];
    Some(LogChunk { attempt, next_offset: length, frames })
}

#[cfg(test)]
mod tests {
    use super::*;
    use muster_common::base::ids::{JobId, Name};

    async fn logs() -> (tempfile::TempDir, Logs, AttemptId) {
        let folder = tempfile::tempdir().unwrap();
        let store = Db::open(&folder.path().join("hub.db")).await.unwrap();
        let logs =
            Logs::new(store, Blobs::open(&folder.path().join("blobs"), None).unwrap(), Watchers::default());
        (folder, logs, AttemptId { job: JobId::for_request(&Name::from_hint("ops"), "key"), number: 1 })
    }

    /// One frame for each letter, of `size` bytes with its header.
    fn frames(letters: &str, size: usize) -> Bytes {
        let frame = |letter| log::encode(log::LogStream::Stdout, &vec![letter; size - log::HEADER]);
        letters.bytes().flat_map(frame).collect()
    }

    async fn letters(logs: &Logs, attempt: &AttemptId) -> String {
        let (mut letters, mut offset) = (String::new(), 0);
        while let Some(chunk) = logs.read(attempt, offset).await.unwrap() {
            letters.extend(chunk.frames.iter().map(|frame| char::from(frame.data[0])));
            offset = chunk.next_offset;
        }
        letters
    }

    #[tokio::test]
    async fn the_end_of_a_log_repeats_nothing_and_leaves_no_gap() {
        for size in [10, 200_000] {
            let ((_folder, logs, attempt), mut rows) = (logs().await, LastRows::default());
            let at = |frames: u64| frames * size as u64;
            assert_eq!(logs.end(&attempt, at(1), frames("bcd", size), &mut rows).await.unwrap(), 0);
            logs.append(&attempt, 0, frames("ab", size), false).await.unwrap();
            assert_eq!(logs.end(&attempt, at(1), frames("bcd", size), &mut rows).await.unwrap(), at(4));
            // A call that the node had given up gets in first.
            logs.append(&attempt, at(2), frames("c", size), false).await.unwrap();
            logs.db.write(rows.0).await.unwrap();
            assert_eq!(letters(&logs, &attempt).await, "abcd");
            let times = logs.log_times(&attempt, at(1)..at(4)).await.unwrap();
            assert!(times[0].0 == 0 && times.len() > 1, "{times:?}");
            assert!(times.is_sorted_by_key(|(start, _)| *start));
        }
    }

    #[tokio::test]
    async fn only_frames_that_were_sent_ahead_wait_for_their_turn() {
        let (_folder, logs, attempt) = logs().await;
        let append = |letter, number: u64, is_ahead| {
            logs.append(&attempt, number * 100_000, frames(letter, 100_000), is_ahead)
        };
        assert_eq!(append("x", 1, false).await.unwrap(), 0);
        let lengths = tokio::try_join!(append("c", 2, true), append("b", 1, true), append("a", 0, false));
        assert_eq!(lengths.unwrap(), (300_000, 200_000, 100_000));
        assert_eq!(letters(&logs, &attempt).await, "abc");
    }
}
