//! `muster pull`

mod parts;

use crate::Context;
use crate::checkout::Checkout;
use crate::client::Client;
use crate::commands::JobArg;
use crate::ui::output;
use crate::ui::output::Spinner;
use anyhow::{Context as _, Result, bail};
use bytesize::ByteSize;
use muster_common::base::ids::CommitId;
use muster_common::base::wire;
use muster_common::git::export;
use muster_common::git::program::Git;
use muster_common::job::Job;
use muster_proto::v1::{MarkPulledRequest, ReadResultRequest};
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};

/// Fetch a job's work into the local branch muster/ID
///
/// Your working tree, index and other branches are not touched. Work that the job left on other branches, on tags or
/// in a stash arrives as muster/ID-NAME. A job from `muster continue` moves the branch of its first job forward.
/// Work in a submodule arrives in that submodule, on a branch of the same name, and Git LFS objects in your store.
/// The last checkpoint of a job whose result did not come back arrives as muster/ID-checkpoint.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  muster pull 7f3k")]
pub(crate) struct Args {
    #[command(flatten)]
    job: JobArg,
    /// The checkout to fetch into [default: the one you are in]
    #[arg(long, value_name = "PATH", default_value = ".", hide_default_value = true)]
    repo: PathBuf,
}

impl Args {
    pub(crate) async fn run(self, context: Context) -> Result<u8> {
        let client = context.hub().await?;
        let job = client.job(&self.job.name.id_in(&client, &self.repo).await?).await?;
        job.finished_source().map_err(anyhow::Error::msg)?;
        let branches = job.branches();
        job.result_warnings().iter().for_each(|warning| output::say(warning));
        if job.new_tip().is_none() {
            output::say(&job.why_no_commit());
            if let Some(earlier) = job.spec.after.as_ref().filter(|_| job.inherited.is_some()) {
                output::say(&format!("`muster pull {earlier}` fetches the work that it started from"));
            }
        }
        if !branches.is_empty() {
            let checkout = Checkout::open(&self.repo, "run this in a checkout, or give --repo").await?;
            let git = &checkout.git;
            fetch(&client, git, &job, &branches).await?;
            let mut outcome = parts::fetch(&client, &checkout, &job).await;
            for (branch, commit) in &branches {
                let is_shared = job.branch_of != job.id && *branch == job.branch();
                match make_branch(git, branch, commit, is_shared).await {
                    Ok(()) if context.json => {}
                    Ok(()) => output::line(branch)?,
                    // The other branches still arrive.
                    Err(error) => outcome = outcome.and(Err(error)),
                }
            }
            outcome?;
            let pulled =
                MarkPulledRequest { id: job.id.to_string(), commits: wire::strings(job.work.tips()) };
            // Without this the hub merely keeps the result.
            let _ = client.upkeep().mark_pulled(pulled).await;
            if !context.json && checkout.top().is_some() {
                output::say(&next_steps(git, &self.repo, &branches[0].0).await?);
            }
        }
        if context.json {
            output::json(&job.to_json())?;
        }
        Ok(0)
    }
}

async fn next_steps(git: &Git, place: &Path, branch: &str) -> Result<String> {
    let reference = format!("refs/heads/{branch}");
    if git.ask(&["merge-base", "--is-ancestor", &reference, "HEAD"]).await?.is_some() {
        return Ok(format!("what you have checked out has all of {branch} already"));
    }
    let git = match place.to_string_lossy().into_owned() {
        here if here == "." => "git".to_owned(),
        other => output::command_line(&["git".into(), "-C".into(), other]),
    };
    Ok(format!(
        "the work is on a branch of its own, and your files are as they were\n  \
         read it:  {git} diff HEAD...{branch}\n  try it:   {git} switch {branch}\n  take it:  {git} merge {branch}"
    ))
}

async fn is_whole(git: &Git, commits: &[&CommitId]) -> Result<bool> {
    let arguments =
        ["rev-list", "--objects", "--quiet"].into_iter().chain(commits.iter().map(|commit| commit.as_str()));
    Ok(git.ask(&arguments.chain(["--not", "--all", "--"]).collect::<Vec<_>>()).await?.is_some())
}

async fn fetch(client: &Client, git: &Git, job: &Job, branches: &[(String, &CommitId)]) -> Result<()> {
    let tips: Vec<_> = branches.iter().map(|(_, commit)| *commit).collect();
    let source = job.finished_source().map_err(anyhow::Error::msg)?;
    let mut have = export::present(git, std::slice::from_ref(&source.commit)).await?;
    if have.is_empty() || !is_whole(git, &[&source.commit]).await? {
        have = recent_commits(git).await?;
    }
    fetch_pack(client, git, job, None, have).await?;
    if !is_whole(git, &tips).await? {
        bail!(
            "neither this checkout nor the hub has all the history beneath {}; `git fetch` that commit, and pull again",
            source.commit
        );
    }
    Ok(())
}

async fn recent_commits(git: &Git) -> Result<Vec<CommitId>> {
    export::commits(&git.run(&["rev-list", "--max-count=2000", "--all"]).await?)
}

async fn fetch_pack(
    client: &Client,
    git: &Git,
    job: &Job,
    submodule: Option<String>,
    have: Vec<CommitId>,
) -> Result<()> {
    let spinner = Spinner::new("the hub is packing the result");
    let request = ReadResultRequest { id: job.id.to_string(), have: wire::strings(have), submodule };
    let mut chunks = client.jobs().read_result(request).await?.into_inner();
    let (mut pack, mut received) = (tempfile::tempfile()?, ByteSize(0));
    while let Some(chunk) = chunks.message().await? {
        pack.write_all(&chunk.data)?;
        received += ByteSize(chunk.data.len() as u64);
        spinner.set(&format!("received {received}"));
    }
    pack.rewind()?;
    git.run_from_file(&["index-pack", "--stdin"], pack).await
}

/// Moves only a branch that follow-ups share, and only forward: somebody may have committed on it since.
async fn make_branch(git: &Git, branch: &str, commit: &CommitId, is_shared: bool) -> Result<()> {
    let reference = format!("refs/heads/{branch}");
    let is_ancestor = async |old: &str, new: &str| {
        anyhow::Ok(git.ask(&["merge-base", "--is-ancestor", old, new]).await?.is_some())
    };
    if git.ask(&["rev-parse", "--verify", "--quiet", &reference]).await?.is_none() {
        let created = git.run(&["update-ref", "-m", "muster pull", &reference, commit.as_str(), ""]).await;
        if created.is_err()
            && git.ask(&["rev-parse", "--verify", "--quiet", "refs/heads/muster"]).await?.is_some()
        {
            bail!(
                "git cannot make {branch} beside your branch named `muster`; rename that with \
                 `git branch -m muster NAME` and pull again, or take the work with `git branch NAME {commit}`"
            );
        }
        created.with_context(|| {
            format!("the job's work is commit {commit}, but the branch {branch} cannot be made")
        })?;
    } else if is_ancestor(commit.as_str(), &reference).await? {
        return Ok(());
    } else if is_shared && is_ancestor(&reference, commit.as_str()).await? {
        // Unlike `update-ref`, this refuses a branch that any worktree has checked out or is rebasing.
        git.run(&["branch", "--force", "--no-track", branch, commit.as_str()]).await.with_context(|| {
            format!("the branch {branch} stays as it is; where it is checked out, run `git merge --ff-only {commit}`")
        })?;
    } else {
        bail!(
            "the branch {branch} exists and holds something else; the job's work is commit {commit}, \
             for `git merge` or `git branch NAME`"
        );
    }
    Ok(())
}
