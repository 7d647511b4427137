//! What an attempt does when its node's disk is full.

use crate::attempt::control::Control;
use crate::attempt::folder::AttemptFolder;
use crate::base::disk::Disk;
use crate::base::folders::Folders;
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

pub(super) struct DiskGuard<'a> {
    pub folder: &'a AttemptFolder,
    pub control: &'a Control<'a>,
    pub disk: &'a Disk,
    pub folders: &'a Folders,
}

impl DiskGuard<'_> {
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
        if self.control.filled_disk.borrow().is_none()
            && let Some(used) = self.disk.measure_if_full().await
        {
            let gone = self
                .folder
                .record
                .free_disk_at_start
                .map(|before| before.saturating_sub(disk::free_bytes(&self.folder.path)));
            let is_largest = [&self.folder.sandbox, &self.folder.check_sandbox]
                .iter()
                .any(|own| own.folder == used.largest_sandbox);
            if is_largest && gone.is_some_and(|gone| gone > 0 && used.total_bytes >= gone / 2) {
                let why = format!(
                    "stopped, because it filled its node's disk with {}",
                    bytesize::ByteSize(used.largest_bytes)
                );
                self.control
                    .filled_disk
                    .send_replace(Some(Exit { code: 137, ..Exit::because(Ending::Exited, why) }));
            }
        }
        self.control.filled_disk.borrow().is_some()
    }

    /// The job's `/tmp` is no part of its work, unless its git has a worktree there. So the largest files go first, and
    /// only until there is room.
    pub(super) async fn clear_temporary_files(&self) {
        for sandbox in [&self.folder.sandbox, &self.folder.check_sandbox]
            .into_iter()
            .filter(|sandbox| sandbox.posture.is_confined())
        {
            if disk::free_bytes(&self.folder.path) < ROOM_FOR_A_STEP {
                let _ = sandbox.free_scratch_space(ROOM_FOR_A_STEP).await;
            }
        }
        disk::Reserve::in_folder(&self.folders.root).release_if_full();
    }

    pub(super) async fn await_room_for_a_step(&self) {
        if disk::free_bytes(&self.folder.path) < ROOM_FOR_A_STEP && self.disk.is_low() {
            self.await_room().await;
        }
    }

    /// Returns false if the attempt was stopped first, or has waited too long.
    pub(super) async fn await_room(&self) -> bool {
        // The room that it would wait for is what it holds itself.
        if self.has_filled_disk().await {
            return false;
        }
        self.folder.note("the node is low on disk, so the job waits for room there");
        let mut shortage = self.disk.shortage.subscribe();
        let room = async { shortage.wait_for(Option::is_none).await.is_ok() };
        self.control.unless_stopped(tokio::time::timeout(MAX_WAIT, room)).await == Some(Ok(true))
    }

    /// Gives back a job that could not be started, if the disk is the likely cause.
    pub(super) fn decline_if_low(&self) -> Option<Exit> {
        declined_for_disk(self.disk)
            .filter(|_| self.folder.record.attempt.number <= LAST_ATTEMPT_TO_GIVE_BACK)
    }
}

pub(super) fn declined_for_disk(disk: &Disk) -> Option<Exit> {
    disk.is_low().then(|| Exit::because(Ending::Declined, "it is low on disk"))
}
