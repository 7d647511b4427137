//! Puts an attempt's trees at the commit that a run needs.

use super::collector::GIT_TIMEOUT;
use crate::attempt::caches::JobCaches;
use crate::attempt::control::Control;
use crate::attempt::folder::AttemptFolder;
use crate::attempt::sequence::RunPlan;
use crate::base::hub_client::{HubClient, retry_while_unavailable};
use crate::base::sandbox_dir::SandboxDir;
use crate::sandbox::Sandboxes;
use crate::sandbox::executor::ResolvedImage;
use crate::workspace::spare_trees::SpareTrees;
use crate::workspace::worktree::{CheckedOut, Mirrors, Worktree};
use anyhow::{Context, Result, ensure};
use muster_common::base::ids::CommitId;
use muster_common::base::text::shorten;
use muster_common::describe;
use muster_common::job::log::LogStream;
use std::collections::BTreeSet;
use std::sync::Arc;

pub(super) struct Trees<'a> {
    pub folder: &'a AttemptFolder,
    pub control: &'a Control<'a>,
    pub hub: &'a HubClient,
    pub mirrors: &'a Mirrors,
    pub spare_trees: &'a SpareTrees,
    pub sandboxes: &'a Arc<Sandboxes>,
    pub job_caches: &'a JobCaches<'a>,
}

impl Trees<'_> {
    pub(super) async fn arrange_tree(&self, plan: &RunPlan, platform: &ResolvedImage) -> Result<()> {
        let source_base = self.folder.record.spec.source.as_ref().map(|source| source.base());
        // What setup left belongs to the base, so the tree is there first, as it would be if setup ran.
        let skips_setup = plan.is_first_in_tree && self.job_caches.in_place_of_setup.lock().is_some();
        if skips_setup && plan.move_to.is_some() && plan.move_to.as_ref() != source_base {
            let at = |is_first_in_tree, move_to| RunPlan {
                run: plan.run,
                mark: plan.mark.clone(),
                is_first_in_tree,
                move_to,
                ..RunPlan::default()
            };
            Box::pin(self.arrange_tree(&at(true, None), platform)).await?;
            return Box::pin(self.arrange_tree(&at(false, plan.move_to.clone()), platform)).await;
        }
        let commit = plan.move_to.as_ref().or(source_base.filter(|_| plan.is_first_in_tree));
        let trees = self.folder.worktree_in(self.folder.tree_of(&plan.mark)).zip(self.folder.worktree());
        let (Some(commit), Some((tree, own))) = (commit, trees) else { return Ok(()) };
        let spare = match plan.is_first_in_tree {
            true => {
                self.spare_trees.take_tree(&tree.source().repository, self.folder.tree_of(&plan.mark)).await?
            }
            false => self.folder.tree_of(&plan.mark).bar_from_recycling().map(|()| None)?,
        };
        let done = self.check_out(&tree, &own, commit, spare, plan.run == 0).await?;
        // A new tree has no filter yet, since only its setup could have given it one.
        if done.has_encodings || (done.has_filters && !plan.is_first_in_tree) {
            self.convert_files(self.folder.tree_of(&plan.mark), platform).await;
        }
        if plan.is_first_in_tree {
            for companion in self.folder.companions_in(self.folder.tree_of(&plan.mark)) {
                companion.create()?;
                self.check_out(&companion, &companion, companion.source().base(), None, false).await?;
                companion.remove_git()?;
            }
            self.job_caches.restore_caches(self.folder.tree_of(&plan.mark), platform).await?;
        }
        Ok(())
    }

    /// As [`Worktree::check_out`], with the Git LFS objects that the node lacks, and a word on whatever is not there.
    async fn check_out(
        &self,
        tree: &Worktree,
        from: &Worktree,
        commit: &CommitId,
        spare: Option<CommitId>,
        is_first: bool,
    ) -> Result<CheckedOut> {
        let source = tree.source();
        let mut done = tree.check_out(from, commit, spare).await?;
        if !done.lacking_lfs.is_empty() {
            let objects: BTreeSet<_> = done.lacking_lfs.into_iter().map(|(_, object)| object).collect();
            let objects = Vec::from_iter(objects);
            self.folder.write_log(LogStream::Progress, "fetching Git LFS objects");
            let fetch = || async {
                self.mirrors
                    .fetch_lfs(&self.hub.link(), &self.folder.record.attempt, &source.repository, &objects)
                    .await
            };
            // No step starts in a job that has been told to stop.
            let Some(fetched) = self.control.unless_stopped(retry_while_unavailable(fetch)).await else {
                return Ok(CheckedOut::default());
            };
            fetched.context("cannot fetch the Git LFS objects")?;
            done = tree.check_out(from, commit, None).await?;
        }
        let files = done.lacking_lfs.drain(..).map(|(path, _)| path).collect();
        for (paths, what) in [
            (
                std::mem::take(&mut done.lacking_submodules),
                "these submodules are empty, because the hub lacks their commits",
            ),
            (files, "these Git LFS files hold only their pointers, because the hub lacks their objects"),
        ] {
            if !paths.is_empty() {
                // The hub has vouched for all that the source needs. A job may have pointed to anything.
                ensure!(commit != source.base(), "{what}: {}", shorten(&paths.join(", "), 500));
                self.folder.note(&format!("warning: {what}: {}", shorten(&paths.join(", "), 500)));
            }
        }
        if is_first && !source.omit.is_empty() {
            let paths = shorten(&source.omit.join(", "), 500);
            self.folder.note(&format!(
                "as --omit asks, submodules are empty and Git LFS files are pointers in: {paths}"
            ));
        }
        Ok(done)
    }

    /// Has the job's git rewrite the files that have an encoding or a filter, as its own checkout would.
    async fn convert_files(&self, sandbox: &SandboxDir, platform: &ResolvedImage) {
        let converted = async {
            self.folder
                .for_job_git(sandbox, platform)?
                .run(self.sandboxes.clone(), &["git", "convert"], GIT_TIMEOUT)
                .await
        };
        if let Some(Err(error)) = self.control.unless_stopped(converted).await {
            self.folder.note(&format!(
                "warning: files with an encoding or a filter are as the repository stores them: {why}",
                why = describe(&error)
            ));
        }
    }
}
