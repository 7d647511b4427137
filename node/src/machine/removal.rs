//! Erases what the node has of the jobs and repositories that the hub has removed.

use crate::Node;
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
    let mark = std::fs::read_to_string(kept.join(crate::attempt::USED_MARK)).ok();
    let attempt = mark.or_else(|| Some(kept.file_name()?.to_str()?.to_owned()))?;
    attempt.split(|character: char| !character.is_ascii_alphanumeric()).next()?.parse().ok()
}

fn kept_work(node: &Node) -> impl Iterator<Item = (JobId, PathBuf)> {
    let folders = folders::entries(&node.folders.kept).unwrap_or_default();
    folders.into_iter().filter_map(|folder| Some((job_of(&folder)?, folder)))
}

pub(crate) fn kept_jobs(node: &Node) -> BTreeSet<JobId> {
    kept_work(node).map(|(job, _)| job).collect()
}

pub(crate) fn erase(node: &Node, order: &SweepOrder) -> Result<()> {
    let jobs: BTreeSet<JobId> = wire::parse_all(&order.removed_jobs)?.into_iter().collect();
    for (_, folder) in kept_work(node).filter(|(job, _)| jobs.contains(job)) {
        remove::untrusted(&folder)?;
    }
    let repositories: Vec<RepositoryId> = wire::parse_all(&order.removed_repositories)?;
    for repository in
        node.mirrors.repositories().iter().filter(|repository| repositories.contains(repository))
    {
        node.caches.forget(repository);
        let mirror = node.mirrors.try_lock(repository);
        ensure!(
            mirror.is_some() && !gc::may_be_borrowed(node, repository)?,
            "repository {repository} is still in use there"
        );
        mirror.iter().try_for_each(|(_, folder)| remove::untrusted(folder))?;
    }
    Ok(())
}
