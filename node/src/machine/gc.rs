//! Watches the node's disk, and frees what can be fetched or made again. Nothing here touches a job's work.

use crate::base::disk::Disk;
use crate::base::folders;
use crate::machine::gc::folders::Folders;
use crate::sandbox::{Sandboxes, spares};
use crate::workspace::caches::Caches;
use crate::workspace::spare_trees::SpareTrees;
use crate::workspace::worktree::Mirrors;
use anyhow::Result;
use muster_common::base::disk::{self, add_freed};
use muster_common::base::ids::RepositoryId;
use muster_common::config::settings::Settings;
use muster_common::describe;
use muster_proto::v1::{Sweep, SweepOrder, SweepRequest};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

const DISK_POLL: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(3600);
/// How often a node that stays low on disk looks for more to free.
const PAUSE_WHEN_LOW: Duration = Duration::from_secs(10);

/// What the node may free.
pub(crate) struct Gc {
    pub folders: Folders,
    pub settings: Arc<Settings>,
    pub disk: Arc<Disk>,
    pub sandboxes: Arc<Sandboxes>,
    pub trees: Arc<SpareTrees>,
    pub mirrors: Arc<Mirrors>,
    pub caches: Arc<Caches>,
}

impl Gc {
    fn drop_spares(&self, age: Duration) {
        self.sandboxes.drop_spares(age);
        self.trees.drop_older_than(age);
        self.caches.spares.drop_older_than(age);
    }
}

/// Runs for as long as the node does.
pub(crate) async fn keep_watch(gc: &Arc<Gc>) {
    let (mut swept_at, mut was_low) = (None::<Instant>, false);
    loop {
        let is_low = gc.disk.is_low();
        disk::Reserve::in_folder(&gc.folders.root).take_back();
        gc.drop_spares(if is_low { Duration::ZERO } else { gc.settings.keep_unused.min(spares::LIFETIME) });
        let pause = gc.settings.keep_unused.min(if is_low { PAUSE_WHEN_LOW } else { MAX_PAUSE });
        if std::mem::replace(&mut was_low, is_low) != is_low
            || swept_at.is_none_or(|at| at.elapsed() >= pause)
        {
            let request = SweepRequest { dry_run: false, older_than_ms: is_low.then_some(0) };
            let Sweep { freed, failure, .. } = in_background(gc, move |gc| free(gc, request)).await;
            freed
                .iter()
                .for_each(|total| tracing::info!(total.count, total.bytes, "freed unused {}", total.kind));
            failure.iter().for_each(|failure| tracing::warn!("cannot free what is unused: {failure}"));
            swept_at = Some(Instant::now());
        }
        tokio::time::sleep(DISK_POLL).await;
    }
}

/// For `muster gc`, which also tells of the work that stays.
pub(crate) async fn sweep(gc: &Arc<Gc>, order: SweepOrder) -> Sweep {
    let request = order.request.unwrap_or_default();
    if !request.dry_run {
        gc.drop_spares(Duration::ZERO);
    }
    if !order.removed_jobs.is_empty() || !order.removed_repositories.is_empty() {
        return in_background(gc, move |gc| {
            crate::machine::removal::erase(gc, &order).map(|()| Sweep::default())
        })
        .await;
    }
    in_background(gc, move |gc| {
        let mut sweep = free(gc, request)?;
        for folder in folders::entries(&gc.folders.kept)? {
            add_freed(&mut sweep.kept, "undelivered_work", disk::size_of(&folder));
        }
        Ok(sweep)
    })
    .await
}

async fn in_background(gc: &Arc<Gc>, work: impl FnOnce(&Gc) -> Result<Sweep> + Send + 'static) -> Sweep {
    let gc = gc.clone();
    let swept = crate::base::blocking(move || work(&gc)).await;
    swept.unwrap_or_else(|error| Sweep { failure: Some(describe(&error)), ..Sweep::default() })
}

fn free(gc: &Gc, SweepRequest { dry_run, older_than_ms }: SweepRequest) -> Result<Sweep> {
    let age = older_than_ms.map_or(gc.settings.keep_unused, Duration::from_millis);
    let is_old = |folder: &Path| {
        let used_at = folder.metadata().and_then(|folder| folder.modified());
        used_at.is_ok_and(|at| SystemTime::now().duration_since(at).unwrap_or_default() >= age)
    };
    let mut freed = Vec::new();
    let mut discard = |kind, folder: &Path| {
        add_freed(&mut freed, kind, disk::size_of(folder));
        if !dry_run {
            gc.folders.discard(folder);
        }
    };
    for runtime in gc.sandboxes.executors.runtime.outdated(&gc.folders)? {
        discard("runtimes", &runtime);
    }
    for repository in gc.mirrors.repositories() {
        // A job is on record before it looks at a mirror, and looks only under this lock.
        if let Some((_lock, mirror)) = gc.mirrors.try_lock(&repository)
            && is_old(&mirror)
            && !may_be_borrowed(gc, &repository)?
        {
            discard("mirrors", &mirror);
        }
    }
    for bytes in gc.caches.retire(is_old, dry_run) {
        add_freed(&mut freed, "caches", bytes);
    }
    Ok(Sweep { freed, ..Sweep::default() })
}

/// Whether any job's record names the repository, wherever in it. A kept tree with no record may borrow from any.
pub(crate) fn may_be_borrowed(gc: &Gc, repository: &RepositoryId) -> Result<bool> {
    let names_it = |folder: &Path| {
        let record = std::fs::read_to_string(folder.join(crate::base::folders::RECORD)).ok()?;
        serde_json::from_str::<serde::de::IgnoredAny>(&record).ok()?;
        Some(record.contains(repository.as_str()))
    };
    // In this order, because an attempt may move from the first to the second meanwhile.
    Ok(folders::entries(&gc.folders.attempts)?.iter().any(|attempt| names_it(attempt) == Some(true))
        || folders::entries(&gc.folders.kept)?.iter().any(|kept| names_it(kept) != Some(false)))
}
