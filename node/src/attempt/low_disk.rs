//! What an attempt does when its node's disk is full.

use super::run::Attempt;
use crate::workspace::worktree::{Collected, Worktree};
use anyhow::Result;
use jiff::Timestamp;
use muster_common::base::disk;
use muster_common::job::report::{Ending, Exit};
use std::convert::Infallible;
use std::time::Duration;

/// It may be the job's own files that fill the disk, and then no room ever comes.
const MAX_WAIT: Duration = Duration::from_secs(6 * 3600);
/// A repository that fits on no node would otherwise go round for ever.
const LAST_ATTEMPT_TO_GIVE_BACK: u32 = 5;
const ROOM_FOR_A_STEP: u64 = 16 << 20;
const DISK_POLL: Duration = Duration::from_millis(50);

impl Attempt {
    pub(super) async fn watch_disk(&self) -> Infallible {
        while !self.has_filled_disk().await {
            tokio::time::sleep(DISK_POLL).await;
        }
        // Its supervisor needs room to record the end, and killing takes a moment.
        loop {
            tokio::time::sleep(DISK_POLL * 2).await;
            self.clear_temporary_files().await;
        }
    }

    /// It has if it is the largest job, and the jobs hold most of the room that has gone since it began.
    pub(super) async fn has_filled_disk(&self) -> bool {
        if self.filled_disk.borrow().is_none()
            && let Some(used) = self.node.measure_if_disk_is_full().await
        {
            let gone = self
                .record
                .free_disk_at_start
                .map(|before| before.saturating_sub(disk::free_bytes(&self.folder)));
            let is_largest =
                [&self.sandbox, &self.check_sandbox].iter().any(|own| own.folder == used.largest_sandbox);
            if is_largest && gone.is_some_and(|gone| gone > 0 && used.total_bytes >= gone / 2) {
                let why = format!(
                    "stopped, because it filled its node's disk with {}",
                    bytesize::ByteSize(used.largest_bytes)
                );
                self.filled_disk.send_replace(Some(Exit { code: 137, ..Exit::because(Ending::Exited, why) }));
            }
        }
        self.filled_disk.borrow().is_some()
    }

    /// The job's `/tmp` is no part of its work, unless its git has a worktree there. So the largest files go first, and
    /// only until there is room.
    pub(super) async fn clear_temporary_files(&self) {
        for sandbox in
            [&self.sandbox, &self.check_sandbox].into_iter().filter(|sandbox| sandbox.posture.is_confined())
        {
            if disk::free_bytes(&self.folder) < ROOM_FOR_A_STEP {
                let _ = sandbox.free_scratch_space(ROOM_FOR_A_STEP).await;
            }
        }
        disk::Reserve::in_folder(&self.node.folders.root).release_if_full();
    }

    /// Tries a second time, once there is room, if a want of it may have spoilt the first.
    pub(super) async fn collect_with_room(&self, worktree: &Worktree, at: Timestamp) -> Result<Collected> {
        let was_low = self.node.is_low_on_disk();
        let collected = self.collect_from(worktree, None, at).await.map(|(collected, _)| collected);
        let is_whole = collected.as_ref().is_ok_and(|collected| collected.left_out.is_empty());
        if !is_whole && (was_low || self.node.is_low_on_disk()) && self.await_room().await {
            return self.collect_from(worktree, None, at).await.map(|(collected, _)| collected);
        }
        collected
    }

    pub(super) async fn await_room_for_a_step(&self) {
        if disk::free_bytes(&self.folder) < ROOM_FOR_A_STEP && self.node.is_low_on_disk() {
            self.await_room().await;
        }
    }

    /// Returns false if the attempt was stopped first, or has waited too long.
    async fn await_room(&self) -> bool {
        // The room that it would wait for is what it holds itself.
        if self.has_filled_disk().await {
            return false;
        }
        self.note("the node is low on disk, so the job waits for room there");
        let mut shortage = self.node.shortage.subscribe();
        let room = async { shortage.wait_for(Option::is_none).await.is_ok() };
        self.unless_stopped(tokio::time::timeout(MAX_WAIT, room)).await == Some(Ok(true))
    }

    /// Gives back a job that could not be started, if the disk is the likely cause.
    pub(super) fn blame_disk(&self) -> Option<Exit> {
        declined_for_disk(&self.node).filter(|_| self.record.attempt.number <= LAST_ATTEMPT_TO_GIVE_BACK)
    }
}

pub(super) fn declined_for_disk(node: &crate::Node) -> Option<Exit> {
    node.is_low_on_disk().then(|| Exit::because(Ending::Declined, "it is low on disk"))
}
