//! Erases what the node has of the jobs and repositories that the hub has removed.

use super::gc::Gc;
use crate::base::{folders, remove};
use crate::machine::gc;
use anyhow::{Result, ensure};
use muster_common::base::ids::{JobId, RepositoryId};
use muster_common::base::wire;
use muster_proto::v1::SweepOrder;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// A kept folder is named after its attempt, or is a sandbox with a file that names that.
fn job_of(kept: &Path) -> Option<JobId> {
    let mark = std::fs::read_to_string(kept.join(crate::base::folders::USED_MARK)).ok();
    let attempt = mark.or_else(|| Some(kept.file_name()?.to_str()?.to_owned()))?;
    attempt.split(|character: char| !character.is_ascii_alphanumeric()).next()?.parse().ok()
}

fn kept_work(gc: &Gc) -> impl Iterator<Item = (JobId, PathBuf)> {
    let folders = folders::entries(&gc.folders.kept).unwrap_or_default();
    folders.into_iter().filter_map(|folder| Some((job_of(&folder)?, folder)))
}

pub(crate) fn kept_jobs(gc: &Gc) -> BTreeSet<JobId> {
    kept_work(gc).map(|(job, _)| job).collect()
}

pub(crate) fn erase(gc: &Gc, order: &SweepOrder) -> Result<()> {
    let jobs: BTreeSet<JobId> = wire::parse_all(&order.removed_jobs)?.into_iter().collect();
    for (_, folder) in kept_work(gc).filter(|(job, _)| jobs.contains(job)) {
        remove::untrusted(&folder)?;
    }
    let repositories: Vec<RepositoryId> = wire::parse_all(&order.removed_repositories)?;
    for repository in gc.mirrors.repositories().iter().filter(|repository| repositories.contains(repository))
    {
        gc.caches.forget(repository);
        let mirror = gc.mirrors.try_lock(repository);
        ensure!(
            mirror.is_some() && !gc::may_be_borrowed(gc, repository)?,
            "repository {repository} is still in use there"
        );
        mirror.iter().try_for_each(|(_, folder)| remove::untrusted(folder))?;
    }
    Ok(())
}
