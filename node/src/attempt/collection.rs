//! Has an attempt's work collected: with the job's own git where that matters, and under a message that says what it is.

use super::run::Attempt;
use crate::sandbox::executor::{ResolvedImage, SandboxDir};
use crate::sandbox::helper_job::SiblingSandbox;
use crate::workspace::worktree::job_git::Staging;
use crate::workspace::worktree::{Collected, JobGit, Request, Worktree};
use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use muster_common::base::text::{one_line, shorten};
use muster_common::describe;
use muster_common::job::spec::StepKind;
use std::path::PathBuf;
use std::time::Duration;

/// A filter of the job's may never end.
const GIT_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_SUBJECT_CHARACTERS: usize = 72;
const MAX_BODY_CHARACTERS: usize = 4000;
/// A file's time comes from a clock that lags by up to this much.
const CLOCK_TICK: SignedDuration = SignedDuration::from_millis(10);

impl Attempt {
    /// With `live_folder` the job may be running. Returns the worktree to ask for the pack.
    pub(super) async fn collect_from(
        &self,
        worktree: &Worktree,
        live_folder: Option<PathBuf>,
        at: Timestamp,
    ) -> Result<(Collected, Worktree)> {
        let spec = &self.record.spec;
        let had_ignored_files = spec.has(StepKind::Setup) || !spec.caches.is_empty();
        let work_began_at =
            self.work_runs().next().filter(|_| had_ignored_files).map(|(_, run)| run.started_at - CLOCK_TICK);
        let mut request =
            Request { at, message: self.commit_message(), work_began_at, job_git: JobGit::NotAsked };
        if self.has_own_git_settings() {
            request.job_git = self.ask_job_git().await;
        }
        loop {
            let worktree = match &live_folder {
                Some(folder) => {
                    self.node.folders.discard(folder);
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
        !self.record.posture.is_confined()
            || self.record.spec.env.keys().any(steers_git)
            || [".gitconfig", ".config/git"]
                .iter()
                .any(|name| self.sandbox.home().0.join(name).symlink_metadata().is_ok())
    }

    async fn ask_job_git(&self) -> JobGit {
        let asked = async {
            let git = self.for_job_git(&self.sandbox, &self.prepared()?.platform)?;
            let answer = git.run(self.node.clone(), &["git", "stage"], GIT_TIMEOUT).await?;
            serde_json::from_str::<Staging>(&answer).context("its answer cannot be read")
        };
        asked.await.map(JobGit::Staged).unwrap_or_else(|error| {
            tracing::debug!(attempt = %self.record.attempt, "its git staged nothing: {}", self.masked(&describe(&error)));
            JobGit::Failed
        })
    }

    /// Has the job's git rewrite the files that have an encoding or a filter, as its own checkout would.
    pub(super) async fn convert_files(&self, sandbox: &SandboxDir, platform: &ResolvedImage) {
        let converted = async {
            self.for_job_git(sandbox, platform)?
                .run(self.node.clone(), &["git", "convert"], GIT_TIMEOUT)
                .await
        };
        if let Some(Err(error)) = self.unless_stopped(converted).await {
            self.note(&format!(
                "warning: files with an encoding or a filter are as the repository stores them: {why}",
                why = describe(&error)
            ));
        }
    }

    /// A filter may need a secret that the job has in the clear.
    fn for_job_git(&self, sandbox: &SandboxDir, platform: &ResolvedImage) -> Result<SiblingSandbox> {
        let mut sibling = self.sibling(sandbox, platform);
        let granted =
            self.record.grant.secrets.iter().filter(|granted| {
                !granted.setup_only && !granted.agent_only && granted.maker_hosts.is_empty()
            });
        let names: Vec<_> = granted.map(|granted| &granted.name).collect();
        let plain =
            self.secrets()?.iter().filter(|secret| secret.hosts.is_empty() && names.contains(&&secret.name));
        sibling.env.extend(plain.map(|secret| (secret.name.to_string(), secret.value.clone())));
        Ok(sibling)
    }

    fn commit_message(&self) -> String {
        let spec = &self.record.spec;
        let (task, summary) = match spec.tasks().next() {
            Some((_, task)) => (task.prompt.clone(), self.progress().summary),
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
            self.masked(text).replace(|c: char| c.is_control() && !"\n\t".contains(c), "").trim().to_owned()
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
        format!("{subject}\n\n{body}{}Muster-Job: {}\n", String::from_iter(agents), self.record.attempt.job)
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
