//! Whether the node is low on disk, and which sandbox fills it.

use crate::base::file_worker::{self, Reach};
use crate::base::folders;
use crate::base::folders::Folders;
use crate::base::sandbox_dir::SandboxDir;
use muster_common::base::disk;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Below this, the node could not even record that it has stopped a job.
const MIN_FLOOR: u64 = 4 << 20;
/// Measuring reads every folder, so all jobs share one measurement for at least this long.
const MIN_LIFETIME: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(crate) struct Measurement {
    pub largest_sandbox: PathBuf,
    pub largest_bytes: u64,
    pub total_bytes: u64,
    valid_until: Instant,
}

pub(crate) struct Disk {
    folders: Folders,
    min_free: u64,
    /// Why the node takes no new work, while it is low on disk.
    pub shortage: tokio::sync::watch::Sender<Option<String>>,
    /// All attempts share one measurement, since it walks every sandbox.
    latest: tokio::sync::Mutex<Option<Measurement>>,
}

impl Disk {
    pub(crate) fn new(folders: Folders, min_free: u64) -> Self {
        Self { folders, min_free, shortage: Default::default(), latest: Default::default() }
    }

    /// Looks at the disk, and returns whether it is too low for new work. The hub hears of any change.
    pub(crate) fn is_low(&self) -> bool {
        let now = disk::shortage(&self.folders.root, self.min_free);
        self.shortage.send_if_modified(|known| {
            match (&*known, &now) {
                (None, Some(shortage)) => {
                    tracing::warn!("this node takes no new work, because it is {shortage}")
                }
                (Some(_), None) => tracing::info!("the disk has room again"),
                _ => return false,
            }
            known.clone_from(&now);
            true
        });
        now.is_some()
    }

    /// `None` while more than half of `min_free_disk` is free, which is the room that all jobs must leave.
    pub(crate) async fn measure_if_full(&self) -> Option<Measurement> {
        if disk::free_bytes(&self.folders.root) >= (self.min_free / 2).max(MIN_FLOOR) {
            return None;
        }
        let mut latest = self.latest.lock().await;
        if latest.as_ref().is_none_or(|latest| latest.valid_until < Instant::now()) {
            let sandboxes = self.folders.sandboxes.clone();
            *latest = crate::base::blocking(move || measure(&sandboxes)).await.ok();
        }
        latest.clone()
    }
}

fn measure(sandboxes: &Path) -> anyhow::Result<Measurement> {
    let began = Instant::now();
    let sizes: Vec<_> =
        folders::entries(sandboxes)?.into_iter().map(|folder| (bytes_on_disk(&folder), folder)).collect();
    let total_bytes = sizes.iter().map(|(bytes, _)| bytes).sum();
    let (largest_bytes, largest_sandbox) = sizes.into_iter().max().unwrap_or_default();
    Ok(Measurement {
        largest_sandbox,
        largest_bytes,
        total_bytes,
        valid_until: Instant::now() + MIN_LIFETIME.max(began.elapsed() * 4),
    })
}

fn bytes_on_disk(folder: &Path) -> u64 {
    let mut total = 0;
    walk(folder, |_, bytes| total += bytes);
    total
}

/// A sparse file counts for what it takes, and not for its length.
fn walk(folder: &Path, mut visit: impl FnMut(PathBuf, u64)) {
    let mut pending = vec![folder.to_owned()];
    while let Some(folder) = pending.pop() {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(found) = entry.metadata() else { continue };
            pending.extend(found.is_dir().then(|| entry.path()));
            visit(entry.path(), found.blocks() * 512);
        }
    }
}

impl SandboxDir {
    /// Deletes the largest files in its `/tmp` and its home until that much is free.
    pub(crate) async fn free_scratch_space(&self, wanted: u64) -> anyhow::Result<()> {
        let places = vec![self.folder.join("tmp"), self.home().0];
        let reach = Reach { user: self.user, is_confined: true, read: Vec::new(), write: places.clone() };
        file_worker::run("free-space", reach, &(places, wanted)).await
    }
}

/// The helper's side of [`SandboxDir::free_scratch_space`].
pub(crate) fn serve() -> anyhow::Result<()> {
    file_worker::serve(|(places, wanted): (Vec<PathBuf>, u64)| {
        let mut files = Vec::new();
        places.iter().for_each(|place| walk(place, |path, bytes| files.push((bytes, path))));
        files.sort_unstable();
        while let Some((_, file)) = files.pop().filter(|_| disk::free_bytes(&places[0]) < wanted) {
            let _ = std::fs::remove_file(file);
        }
        Ok(serde_json::Value::Null)
    })
}
