//! Watches the node's disk, and frees what can be fetched or made again. Nothing here touches a job's work.

use crate::Node;
use crate::base::folders;
use crate::sandbox::spares;
use anyhow::Result;
use muster_common::base::disk::{self, pile_up};
use muster_common::base::ids::RepositoryId;
use muster_common::describe;
use muster_proto::v1::SweepOrder;
use muster_proto::v1::{Sweep, SweepRequest};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

const DISK_POLL: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(3600);
/// How often a node that stays low on disk looks for more to free.
const PAUSE_WHEN_LOW: Duration = Duration::from_secs(10);

impl Node {
    /// Looks at the disk, and returns whether it is too low for new work. The hub hears of any change.
    pub(crate) fn is_low_on_disk(&self) -> bool {
        let now = disk::shortage(&self.folders.root, self.settings.min_free_disk);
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
}

/// Runs for as long as the node does.
pub(crate) async fn keep_watch(node: &Arc<Node>) {
    let (mut swept_at, mut was_low) = (None::<Instant>, false);
    loop {
        let is_low = node.is_low_on_disk();
        disk::Reserve::in_folder(&node.folders.root).take_back();
        node.drop_spares(if is_low {
            Duration::ZERO
        } else {
            node.settings.keep_unused.min(spares::LIFETIME)
        });
        let pause = node.settings.keep_unused.min(if is_low { PAUSE_WHEN_LOW } else { MAX_PAUSE });
        if std::mem::replace(&mut was_low, is_low) != is_low
            || swept_at.is_none_or(|at| at.elapsed() >= pause)
        {
            let request = SweepRequest { dry_run: false, older_than_ms: is_low.then_some(0) };
            let Sweep { freed, failure, .. } = in_background(node, move |node| free(node, request)).await;
            freed
                .iter()
                .for_each(|pile| tracing::info!(pile.count, pile.bytes, "freed unused {}", pile.kind));
            failure.iter().for_each(|failure| tracing::warn!("cannot free what is unused: {failure}"));
            swept_at = Some(Instant::now());
        }
        tokio::time::sleep(DISK_POLL).await;
    }
}

/// For `muster gc`, which also tells of the work that stays.
pub(crate) async fn sweep(node: &Arc<Node>, order: SweepOrder) -> Sweep {
    let request = order.request.unwrap_or_default();
    if !request.dry_run {
        node.drop_spares(Duration::ZERO);
    }
    if !order.removed_jobs.is_empty() || !order.removed_repositories.is_empty() {
        return in_background(node, move |node| {
            crate::machine::removal::erase(node, &order).map(|()| Sweep::default())
        })
        .await;
    }
    in_background(node, move |node| {
        let mut sweep = free(node, request)?;
        for folder in folders::entries(&node.folders.kept)? {
            pile_up(&mut sweep.kept, "undelivered_work", disk::size_of(&folder));
        }
        Ok(sweep)
    })
    .await
}

async fn in_background(
    node: &Arc<Node>,
    work: impl FnOnce(&Node) -> Result<Sweep> + Send + 'static,
) -> Sweep {
    let node = node.clone();
    let swept = crate::blocking(move || work(&node)).await;
    swept.unwrap_or_else(|error| Sweep { failure: Some(describe(&error)), ..Sweep::default() })
}

fn free(node: &Node, SweepRequest { dry_run, older_than_ms }: SweepRequest) -> Result<Sweep> {
    let age = older_than_ms.map_or(node.settings.keep_unused, Duration::from_millis);
    let is_old = |folder: &Path| {
        let used_at = folder.metadata().and_then(|folder| folder.modified());
        used_at.is_ok_and(|at| SystemTime::now().duration_since(at).unwrap_or_default() >= age)
    };
    let mut freed = Vec::new();
    let mut discard = |kind, folder: &Path| {
        pile_up(&mut freed, kind, disk::size_of(folder));
        if !dry_run {
            node.folders.discard(folder);
        }
    };
    for runtime in node.executors.runtime.outdated(&node.folders)? {
        discard("runtimes", &runtime);
    }
    for repository in node.mirrors.repositories() {
        // A job is on record before it looks at a mirror, and looks only under this lock.
        if let Some((_lock, mirror)) = node.mirrors.try_lock(&repository)
            && is_old(&mirror)
            && !may_be_borrowed(node, &repository)?
        {
            discard("mirrors", &mirror);
        }
    }
    for bytes in node.caches.retire(is_old, dry_run) {
        pile_up(&mut freed, "caches", bytes);
    }
    Ok(Sweep { freed, ..Sweep::default() })
}

/// Whether any job's record names the repository, wherever in it. A kept tree with no record may borrow from any.
pub(crate) fn may_be_borrowed(node: &Node, repository: &RepositoryId) -> Result<bool> {
    let names_it = |folder: &Path| {
        let record = std::fs::read_to_string(folder.join(crate::attempt::RECORD)).ok()?;
        serde_json::from_str::<serde::de::IgnoredAny>(&record).ok()?;
        Some(record.contains(repository.as_str()))
    };
    // In this order, because an attempt may move from the first to the second meanwhile.
    Ok(folders::entries(&node.folders.attempts)?.iter().any(|attempt| names_it(attempt) == Some(true))
        || folders::entries(&node.folders.kept)?.iter().any(|kept| names_it(kept) != Some(false)))
}
