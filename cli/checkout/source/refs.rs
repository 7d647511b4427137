//! Sends the tags and the target branch that a clone of the checkout's repository would have.

use super::Sender;
use crate::ui::output;
use anyhow::Result;
use muster_common::base::ids::{BranchName, CommitId};
use muster_common::describe;
use muster_common::git::lfs;
use muster_common::git::program::Git;
use muster_common::git::refs::{self, SourceRefs};
use muster_proto::v1::PushLfsRequest;
use tempfile::TempPath;
use tokio_stream::StreamExt;

/// What the checkout has. Looking takes a while, so it goes on beside other work.
pub(super) struct Found {
    target: Option<(BranchName, CommitId)>,
    tags: Option<(muster_common::base::ids::LfsId, TempPath)>,
}

pub(super) async fn find(git: &Git, commit: &CommitId, base: Option<&BranchName>) -> Result<Found> {
    let folder = std::env::temp_dir();
    let (target, tags) = tokio::try_join!(target_branch(git, base), refs::list_tags(git, commit, &folder))?;
    Ok(Found { target, tags })
}

/// `base`, or the default branch of `origin`, or the usual names, or the branch that is checked out.
async fn target_branch(git: &Git, base: Option<&BranchName>) -> Result<Option<(BranchName, CommitId)>> {
    const PLACES: [&str; 2] = ["refs/remotes/origin/", "refs/heads/"];
    let names = base.map_or(vec!["HEAD", "main", "master"], |base| vec![base.as_str()]);
    let wanted: Vec<_> =
        PLACES.iter().flat_map(|place| names.iter().map(move |name| format!("{place}{name}"))).collect();
    let command = ["for-each-ref", "--format=%(refname) %(objectname) %(symref)"];
    let listed =
        git.run(&command.into_iter().chain(wanted.iter().map(String::as_str)).collect::<Vec<_>>()).await?;
    let found = wanted.iter().find_map(|name| {
        let (commit, link) =
            listed.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?.split_once(' ')?;
        let name = if link.is_empty() { name } else { link };
        Some((PLACES.iter().find_map(|place| name.strip_prefix(place))?.parse().ok()?, commit.parse().ok()?))
    });
    if found.is_some() {
        return Ok(found);
    }
    let head = git.ask(&["rev-parse", "HEAD", "--symbolic-full-name", "HEAD"]).await?.unwrap_or_default();
    Ok(head
        .split_once("\nrefs/heads/")
        .and_then(|(commit, branch)| branch.parse().ok().zip(commit.parse().ok())))
}

impl Sender<'_> {
    /// The hub has `commit` already.
    pub(super) async fn send_refs(
        &self,
        git: &Git,
        commit: &CommitId,
        Found { mut target, tags }: Found,
        url: Option<String>,
    ) -> Result<SourceRefs> {
        if let Some((branch, tip)) = target.as_ref().filter(|(_, tip)| tip != commit)
            && let Err(error) = self.send_commit(git, tip).await
        {
            output::say(&format!(
                "warning: the job will have no origin/{branch}: {why}",
                why = describe(&error)
            ));
            target = None;
        }
        if let Some((object, file)) = &tags {
            let first =
                tokio_stream::once(PushLfsRequest { repository: self.repository.clone(), chunk: None });
            let chunks = lfs::outgoing(vec![(object.clone(), file.to_path_buf())]);
            let rest = chunks.map(|chunk| PushLfsRequest { repository: String::new(), chunk: Some(chunk) });
            self.client.repositories().push_lfs(first.chain(rest)).await?;
        }
        Ok(SourceRefs { target, tags: tags.map(|(object, _)| object), url })
    }
}
