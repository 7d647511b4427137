//! Has an attempt's work collected: with the job's own git where that matters, and under a message that says what it is.

use crate::attempt::control::Control;
use crate::attempt::folder::AttemptFolder;
use crate::attempt::low_disk::DiskGuard;
use crate::base::folders::Folders;
use crate::base::hub_client::HubClient;
use crate::sandbox::Sandboxes;
use crate::workspace::worktree::job_git::Staging;
use crate::workspace::worktree::{Collected, JobGit, Request, Worktree};
use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use muster_common::base::ids::CommitId;
use muster_common::base::text::{one_line, shorten};
use muster_common::describe;
use muster_common::job::report::{Ending, Exit};
use muster_common::job::spec::StepKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// A filter of the job's may never end.
pub(super) const GIT_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_SUBJECT_CHARACTERS: usize = 72;
const MAX_BODY_CHARACTERS: usize = 4000;
/// A file's time comes from a clock that lags by up to this much.
pub(super) const CLOCK_TICK: SignedDuration = SignedDuration::from_millis(10);

pub(super) struct Collector<'a> {
    pub folder: &'a AttemptFolder,
    pub control: &'a Control<'a>,
    pub disk_guard: &'a DiskGuard<'a>,
    pub hub: &'a HubClient,
    pub sandboxes: &'a Arc<Sandboxes>,
    pub folders: &'a Folders,
}

impl Collector<'_> {
    /// With `live_folder` the job may be running. Returns the worktree to ask for the pack.
    pub(super) async fn collect_from(
        &self,
        worktree: &Worktree,
        live_folder: Option<PathBuf>,
        at: Timestamp,
    ) -> Result<(Collected, Worktree)> {
        let spec = &self.folder.record.spec;
        let had_ignored_files = spec.has(StepKind::Setup) || !spec.caches.is_empty();
        let work_began_at = self
            .folder
            .work_runs()
            .next()
            .filter(|_| had_ignored_files)
            .map(|(_, run)| run.started_at - CLOCK_TICK);
        let mut request = Request {
            at,
            message: self.commit_message(),
            work_began_at,
            artifacts: spec.artifacts.clone(),
            caches: spec.caches.clone(),
            job_git: JobGit::NotAsked,
        };
        if self.has_own_git_settings() {
            request.job_git = self.ask_job_git().await;
        }
        loop {
            let worktree = match &live_folder {
                Some(folder) => {
                    self.folders.discard(folder);
                    worktree.live(folder.clone())?
                }
                None => worktree.clone(),
            };
            match worktree.collect(request.clone()).await? {
                Some(collected) => return Ok((collected, worktree)),
                None => request.job_git = self.ask_job_git().await,
            }
        }
    }

    /// Whether git has settings from outside the tree that Muster did not give it.
    fn has_own_git_settings(&self) -> bool {
        let steers_git =
            |name: &String| name.starts_with("GIT_") || ["HOME", "XDG_CONFIG_HOME"].contains(&name.as_str());
        !self.folder.record.posture.is_confined()
            || self.folder.record.spec.env.keys().any(steers_git)
            || [".gitconfig", ".config/git"]
                .iter()
                .any(|name| self.folder.sandbox.home().0.join(name).symlink_metadata().is_ok())
    }

    async fn ask_job_git(&self) -> JobGit {
        let asked = async {
            let git = self.folder.for_job_git(&self.folder.sandbox, &self.folder.prepared()?.platform)?;
            let answer = git.run(self.sandboxes.clone(), &["git", "stage"], GIT_TIMEOUT).await?;
            serde_json::from_str::<Staging>(&answer).context("its answer cannot be read")
        };
        asked.await.map(JobGit::Staged).unwrap_or_else(|error| {
            tracing::debug!("its git staged nothing: {}", self.folder.masked(&describe(&error)));
            JobGit::Failed
        })
    }

    fn commit_message(&self) -> String {
        let spec = &self.folder.record.spec;
        let (task, summary) = match spec.tasks().next() {
            Some((_, task)) => (task.prompt.clone(), self.folder.progress().summary),
            None => {
                let commands: Vec<_> = spec
                    .steps
                    .iter()
                    .filter(|step| step.kind == StepKind::Command)
                    .map(|step| step.name())
                    .collect();
                (format!("Run {}", commands.join("; ")), None)
            }
        };
        let plain = |text: &str| {
            self.folder
                .masked(text)
                .replace(|c: char| c.is_control() && !"\n\t".contains(c), "")
                .trim()
                .to_owned()
        };
        let task = plain(&task);
        let first_line = task.lines().next().unwrap_or_default();
        let subject =
            shorten(one_line(first_line).trim_start_matches(['#', ' ']), MAX_SUBJECT_CHARACTERS - 1);
        let whole_task = Some(task.clone()).filter(|task| *task != subject);
        let body = summary
            .map(|summary| without_references(&plain(&summary)))
            .filter(|summary| !summary.is_empty())
            .or(whole_task);
        let body =
            body.map(|body| format!("{}\n\n", shorten(&body, MAX_BODY_CHARACTERS))).unwrap_or_default();
        let agents: std::collections::BTreeSet<_> =
            spec.tasks().map(|(_, task)| format!("Muster-Agent: {}\n", task.name)).collect();
        format!(
            "{subject}\n\n{body}{}Muster-Job: {}\n",
            String::from_iter(agents),
            self.folder.record.attempt.job
        )
    }

    /// Tries a second time, once there is room, if a want of it may have spoilt the first.
    pub(super) async fn collect_with_room(&self, worktree: &Worktree, at: Timestamp) -> Result<Collected> {
        let was_low = self.disk_guard.disk.is_low();
        let collected = self.collect_from(worktree, None, at).await.map(|(collected, _)| collected);
        let is_whole = collected.as_ref().is_ok_and(|collected| collected.left_out.is_empty());
        if !is_whole && (was_low || self.disk_guard.disk.is_low()) && self.disk_guard.await_room().await {
            return self.collect_from(worktree, None, at).await.map(|(collected, _)| collected);
        }
        collected
    }

    /// The commit that the round of checks which begins with this run is about.
    pub(super) async fn commit_to_check(
        &self,
        run: usize,
        worked_until: Option<Timestamp>,
    ) -> Result<CommitId, Exit> {
        let (folder, not_run) = (self.folder, |why: String| Exit::because(Ending::NotRun, why));
        if let Ok(Some(journal)) = folder.spool.journal(run)
            && let Some(commit) = journal.mark.checked_commit
        {
            return Ok(commit);
        }
        let (Some(worktree), Some(base)) =
            (folder.worktree(), folder.record.resumed_commit().or(folder.record.base()))
        else {
            return Err(not_run("checks need a repository".to_owned()));
        };
        let Some(at) = worked_until else { return Ok(base.clone()) };
        match self.collect_with_room(&worktree, at).await {
            Ok(collected) => Ok(collected.work.commit.unwrap_or_else(|| base.clone())),
            Err(error) => Err(not_run(format!("its work cannot be checked: {}", describe(&error)))),
        }
    }
}

/// An agent's words must mention nobody and close no issue, so a character of no width goes into each reference.
fn without_references(summary: &str) -> String {
    let mut text = String::new();
    for character in summary.chars() {
        let ends_with = |end: &&str| {
            text.len()
                .checked_sub(end.len())
                .and_then(|start| text.get(start..))
                .is_some_and(|found| found.eq_ignore_ascii_case(end))
        };
        let is_number = character.is_ascii_digit()
            && ["#", "!", "gh-", "/issues/", "/work_items/", "/pull/", "/pulls/"].iter().any(ends_with);
        if is_number || text.ends_with('@') {
            text.push('\u{2060}');
        }
        text.push(character);
    }
    text
}
