//! A job's change, worked out once and kept for a while, so that a person can page through it.

use super::diff::{compare, path_of, status_of};
use super::{JobObjects, blocking};
use git2::Patch;
use muster_common::Error;
use muster_common::base::ids::{CommitId, JobId};
use muster_common::job::summary::DiffSize;
use parking_lot::{Mutex, MutexGuard};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{OnceCell, Semaphore};

const MAX_KEPT: usize = 32;
/// A small pack can name one large file any number of times.
const MAX_SPOOLED: u64 = 256 << 20;
const KEPT_FOR: Duration = Duration::from_secs(600);
/// Of one file's hunks.
const MAX_BYTES: usize = 4 << 20;

pub(crate) struct Review {
    pub files: Vec<FileChange>,
    pub size: DiffSize,
    hunks: File,
}

pub(crate) struct FileChange {
    pub path: String,
    pub renamed_from: Option<String>,
    pub status: &'static str,
    /// In git's octal numbers, and 0 where there is no file.
    pub modes: (u32, u32),
    pub additions: u64,
    pub deletions: u64,
    pub is_binary: bool,
    /// Whether [`Review::hunks`] lacks its end.
    pub is_cut_short: bool,
    start: u64,
    /// These two are of its hunks.
    pub bytes: usize,
    pub lines: usize,
}

impl Review {
    /// As in a patch, from the first `@@` on, as far as `most_bytes` goes.
    pub(crate) fn hunks(&self, file: &FileChange, most_bytes: usize) -> std::io::Result<String> {
        let mut bytes = vec![0; file.bytes.min(most_bytes)];
        self.hunks.read_exact_at(&mut bytes, file.start)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// A job's end waits for its change to be measured.
const MAX_FILES_MEASURED: usize = 1000;

impl JobObjects {
    /// `None` for a change to very many files.
    pub(crate) async fn size_of_change(
        self,
        from: CommitId,
        to: CommitId,
    ) -> Result<Option<DiffSize>, Error> {
        blocking(move || {
            let repository = self.open()?;
            let mut diff = super::diff::compare_paths(&repository, &from, &to)?;
            if diff.deltas().len() > MAX_FILES_MEASURED {
                return Ok(None);
            }
            diff.find_similar(Some(git2::DiffFindOptions::new().renames(true).exact_match_only(true)))?;
            let counts = diff.stats()?;
            let (additions, deletions) = (counts.insertions() as u64, counts.deletions() as u64);
            Ok(Some(DiffSize { files: counts.files_changed(), additions, deletions }))
        })
        .await
    }

    pub(crate) async fn review(self, from: CommitId, to: CommitId) -> Result<Review, Error> {
        blocking(move || {
            let repository = self.open()?;
            let diff = compare(&repository, &from, &to)?;
            let modes = modes_in(&diff)?;
            let mut spool = BufWriter::new(tempfile::tempfile_in(self.folder())?);
            let (mut files, mut size, mut start) = (Vec::new(), DiffSize::default(), 0);
            for (index, delta) in diff.deltas().enumerate() {
                let patch = Patch::from_diff(&diff, index)?;
                let (_, additions, deletions) =
                    patch.as_ref().map(Patch::line_stats).transpose()?.unwrap_or_default();
                let (text, is_cut_short) = match &patch {
                    Some(patch) if start >= MAX_SPOOLED => (Vec::new(), patch.num_hunks() > 0),
                    Some(patch) => hunks_of(patch)?,
                    None => Default::default(),
                };
                spool.write_all(&text)?;
                size.add_file(additions as u64, deletions as u64);
                files.push(FileChange {
                    path: path_of(delta.new_file()),
                    renamed_from: (delta.status() == git2::Delta::Renamed).then(|| path_of(delta.old_file())),
                    status: status_of(delta.status()),
                    modes: modes.get(index).copied().unwrap_or_default(),
                    additions: additions as u64,
                    deletions: deletions as u64,
                    is_binary: patch.as_ref().is_none_or(|patch| patch.delta().flags().is_binary()),
                    is_cut_short,
                    start,
                    bytes: text.len(),
                    lines: memchr::memchr_iter(b'\n', &text).count(),
                });
                start += text.len() as u64;
            }
            Ok(Review { files, size, hunks: spool.into_inner()? })
        })
        .await
    }
}

/// From lines like `:100644 100755 ...`, since git2's own way panics at a mode that a job has made up.
fn modes_in(diff: &git2::Diff<'_>) -> Result<Vec<(u32, u32)>, git2::Error> {
    let mut modes = Vec::new();
    diff.print(git2::DiffFormat::Raw, |_, _, line| {
        let text = String::from_utf8_lossy(line.content());
        let mut words = text.trim_start_matches(':').split(' ');
        let mut mode = || words.next().and_then(|word| u32::from_str_radix(word, 8).ok()).unwrap_or(0);
        modes.push((mode(), mode()));
        true
    })?;
    Ok(modes)
}

fn hunks_of(patch: &Patch<'_>) -> Result<(Vec<u8>, bool), git2::Error> {
    let mut text = Vec::new();
    for index in 0..patch.num_hunks() {
        let (hunk, lines) = patch.hunk(index)?;
        text.extend(hunk.header().trim_ascii_end());
        text.push(b'\n');
        for number in 0..lines {
            let line = patch.line_in_hunk(index, number)?;
            let content = line.content();
            if text.len() + content.len() > MAX_BYTES {
                return Ok((text, true));
            }
            match line.origin() {
                origin @ ('+' | '-' | ' ') => {
                    text.push(origin as u8);
                    text.extend(content.strip_suffix(b"\n").unwrap_or(content));
                }
                _ => text.extend(b"\\"),
            }
            text.push(b'\n');
        }
    }
    Ok((text, false))
}

type Key = (JobId, CommitId);
type Slot = Arc<OnceCell<Arc<Review>>>;

/// The reviews that were asked for last.
pub(crate) struct Reviews {
    kept: Arc<Mutex<VecDeque<(Key, Slot)>>>,
    at_work: Semaphore,
}

impl Default for Reviews {
    fn default() -> Self {
        Self { kept: Arc::default(), at_work: Semaphore::new(2) }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock()
}

impl Reviews {
    /// However many ask at once, `make` runs for only one of them.
    pub(crate) async fn get_or_make(
        &self,
        key: Key,
        make: impl Future<Output = Result<Review, Error>>,
    ) -> Result<Arc<Review>, Error> {
        let in_turn = || async {
            let _turn = self.at_work.acquire().await;
            make.await.map(Arc::new)
        };
        self.slot(key).get_or_try_init(in_turn).await.cloned()
    }

    fn slot(&self, key: Key) -> Slot {
        let mut kept = lock(&self.kept);
        if let Some((_, slot)) = kept.iter().find(|(known, _)| *known == key) {
            return slot.clone();
        }
        let (slot, all) = (Slot::default(), self.kept.clone());
        kept.truncate(MAX_KEPT - 1);
        kept.push_front((key.clone(), slot.clone()));
        tokio::spawn(async move {
            tokio::time::sleep(KEPT_FOR).await;
            lock(&all).retain(|(known, _)| *known != key);
        });
        slot
    }
}
