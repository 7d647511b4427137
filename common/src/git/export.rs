//! Packs a commit for a receiver, leaving out every object that the receiver already has.

use super::program::Git;
use crate::base::ids::CommitId;
use anyhow::{Context, Result};
use std::collections::HashSet;
use std::fs::File;
use std::path::PathBuf;

pub const MAX_COMMITS_IN_A_QUESTION: usize = 16_384;
const FIRST_QUESTION: usize = 64;

/// What the sender learns about the receiver before it starts.
pub struct Receiver {
    pub is_empty: bool,
    /// Commits whose parents it lacks.
    pub shallow: Vec<CommitId>,
}

/// What to put in a pack, in the words of `git pack-objects --revs`.
pub struct Missing {
    revisions: String,
}

impl Missing {
    /// What each commit adds to its parent.
    pub fn added_by<'a>(commits: impl Iterator<Item = (&'a CommitId, &'a CommitId)>) -> Self {
        Self { revisions: commits.map(|(commit, parent)| format!("{commit}\n^{parent}\n")).collect() }
    }

    /// What `tips` add to `known`.
    pub fn between(tips: &[git2::Oid], known: &[git2::Oid]) -> Self {
        let known = known.iter().map(|commit| format!("^{commit}\n"));
        Self { revisions: tips.iter().map(|commit| format!("{commit}\n")).chain(known).collect() }
    }

    /// Works out what the receiver lacks of `commit`, if anything. `find` says which of some commits it has.
    pub async fn negotiate<F: Future<Output = Result<Vec<CommitId>>>>(
        git: &Git,
        commit: &CommitId,
        receiver: &Receiver,
        find: impl Fn(Vec<CommitId>) -> F,
    ) -> Result<Option<Self>> {
        let common = if receiver.is_empty { Vec::new() } else { common_commits(git, commit, find).await? };
        let mut revisions = String::new();
        let mut deepens = false;
        for boundary in present(git, &receiver.shallow).await? {
            // Having this commit must not be taken for having its ancestors.
            revisions += &format!("--shallow {boundary}\n");
            if git.ask(&["merge-base", "--is-ancestor", boundary.as_str(), commit.as_str()]).await?.is_some()
            {
                for parent in git.run(&["rev-parse", &format!("{boundary}^@")]).await?.lines() {
                    revisions += &format!("{parent}\n");
                    deepens = true;
                }
            }
        }
        if common.contains(commit) && !deepens {
            return Ok(None);
        }
        Ok(Some(Self { revisions: revisions + &excluding(commit, &common) }))
    }

    /// Writes a thin pack.
    pub async fn write_pack(&self, git: &Git, file: File) -> Result<()> {
        let arguments = ["pack-objects", "--revs", "--thin", "--delta-base-offset", "--stdout", "--quiet"];
        let memory = [
            "-c",
            "pack.windowMemory=32m",
            "-c",
            "pack.deltaCacheSize=32m",
            "-c",
            "core.bigFileThreshold=16m",
        ];
        git.run_into_file(&[&memory[..], &arguments].concat(), &self.revisions, file).await
    }
}

fn excluding(commit: &CommitId, common: &[CommitId]) -> String {
    common.iter().fold(format!("{commit}\n"), |text, known| text + &format!("^{known}\n"))
}

/// Asks about ever longer stretches of history, until each line of it ends in a commit that both sides have.
async fn common_commits<F: Future<Output = Result<Vec<CommitId>>>>(
    git: &Git,
    commit: &CommitId,
    find: impl Fn(Vec<CommitId>) -> F,
) -> Result<Vec<CommitId>> {
    let mut common = Vec::new();
    let mut asked = HashSet::new();
    let mut question = vec![commit.clone()];
    let mut size = FIRST_QUESTION;
    while !question.is_empty() {
        asked.extend(question.iter().cloned());
        common.extend(find(question).await?);
        if common.contains(commit) {
            break;
        }
        let limit = format!("--max-count={}", asked.len() + size);
        let listed =
            git.run_with_input(&["rev-list", &limit, "--stdin"], &excluding(commit, &common)).await?;
        question =
            commits(&listed)?.into_iter().filter(|commit| !asked.contains(commit)).take(size).collect();
        size = (size * 8).min(MAX_COMMITS_IN_A_QUESTION);
    }
    Ok(common)
}

/// Those of the commits that this repository has.
pub async fn present(git: &Git, candidates: &[CommitId]) -> Result<Vec<CommitId>> {
    if candidates.is_empty() {
        return Ok(Vec::new());
    }
    let input: String = candidates.iter().map(|commit| format!("{commit}\n")).collect();
    let answer = git
        .clone()
        .with_env("GIT_NO_LAZY_FETCH", "1")
        .run_with_input(&["cat-file", "--batch-check=%(objectname) %(objecttype)"], &input)
        .await?;
    Ok(answer.lines().filter_map(|line| line.strip_suffix(" commit")?.parse().ok()).collect())
}

/// The commits at which a shallow clone's history stops.
pub async fn shallow_boundaries(git: &Git) -> Result<Vec<CommitId>> {
    let path = git_path(git, "shallow").await?;
    commits(&String::from_utf8_lossy(&crate::base::files::read_if_present(&path)?.unwrap_or_default()))
}

/// Where a file of the git directory is, also in a linked worktree.
pub async fn git_path(git: &Git, name: &str) -> Result<PathBuf> {
    Ok(git.run(&["rev-parse", "--path-format=absolute", "--git-path", name]).await?.into())
}

pub fn commits(lines: &str) -> Result<Vec<CommitId>> {
    lines
        .lines()
        .map(str::parse)
        .collect::<Result<_, _>>()
        .context("git listed something that is not a commit")
}
