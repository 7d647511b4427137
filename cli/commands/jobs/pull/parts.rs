//! Brings a result's submodule commits and Git LFS objects into the repositories that they belong to.

use super::{fetch_pack, is_whole, make_branch};
use crate::checkout::Checkout;
use crate::client::Client;
use crate::ui::output::{self, Spinner};
use anyhow::{Context, Result, ensure};
use muster_common::base::ids::{CommitId, LfsId};
use muster_common::base::text::{count, quoted};
use muster_common::base::wire;
use muster_common::git::lfs::{self, LfsReceiver, MAX_OBJECTS_IN_A_REQUEST};
use muster_common::git::program::Git;
use muster_common::job::Job;
use muster_proto::v1::{JobRequest, Part, ReadResultLfsRequest};
use std::os::unix::fs::PermissionsExt;
use tokio_stream::StreamExt;

/// One repository that fails keeps nothing from the others.
pub(super) async fn fetch(client: &Client, checkout: &Checkout, job: &Job) -> Result<()> {
    let listed = client.jobs().list_result_parts(JobRequest { id: job.id.to_string() }).await?.into_inner();
    let (listed, mut outcome): (Vec<Part>, _) = (listed.collect::<Result<_, _>>().await?, Ok(()));
    for parts in listed.chunk_by(|one, next| one.submodule == next.submodule) {
        let Part { submodule, name, .. } = &parts[0];
        if submodule.is_empty() {
            outcome = outcome.and(fetch_lfs(client, &checkout.git, job, parts).await);
            continue;
        }
        let fetched = async {
            let found = checkout.submodule_repositories(submodule, name.as_deref()).await?;
            let git = found.first().with_context(|| {
                format!(
                    "this checkout has no repository for it; run `git submodule update --init --recursive` (on the \
                     job's branch, if the job added it), and then `muster pull {}` again",
                    job.id
                )
            })?;
            fetch_lfs(client, git, job, parts).await?;
            fetch_commits(client, git, job, parts).await
        };
        let what = || format!("the job's work in the submodule {} is still on the hub", quoted(submodule));
        outcome = outcome.and(fetched.await.with_context(what));
    }
    outcome
}

async fn fetch_commits(client: &Client, git: &Git, job: &Job, parts: &[Part]) -> Result<()> {
    let commits = parts.iter().filter(|part| part.lfs_object.is_none());
    let commits: Vec<(CommitId, _)> =
        commits.map(|part| Ok((part.commit.parse()?, part.branch.as_deref()))).collect::<Result<_>>()?;
    let (path, tips): (_, Vec<_>) = (&parts[0].submodule, commits.iter().map(|(commit, _)| commit).collect());
    fetch_pack(client, git, job, Some(path.clone()), super::recent_commits(git).await?).await?;
    ensure!(
        is_whole(git, &tips).await?,
        "it lacks the history beneath that work; `git fetch` there, and pull again"
    );
    for (commit, branch) in commits.iter().filter_map(|(commit, branch)| Some((commit, (*branch)?))) {
        ensure!(
            branch == job.branch() || job.side_branches().any(|(side, _)| side == branch),
            "the job has no such branch"
        );
        make_branch(git, branch, commit, job.branch_of != job.id && branch == job.branch()).await?;
        output::say(&format!("the submodule {} has its part on its own branch {branch}", quoted(path)));
    }
    // The job's earlier commits may point to ones that it has since rewritten, which `git gc` would remove.
    for commit in tips {
        if !git.run(&["rev-list", "--max-count=1", commit.as_str(), "--not", "--all", "--"]).await?.is_empty()
        {
            git.run(&["update-ref", &format!("refs/muster/{}/{commit}", job.id), commit.as_str()]).await?;
        }
    }
    Ok(())
}

async fn fetch_lfs(client: &Client, git: &Git, job: &Job, parts: &[Part]) -> Result<()> {
    let objects = parts.iter().filter_map(|part| part.lfs_object.as_deref());
    let mut objects = objects.map(str::parse).collect::<Result<Vec<LfsId>, _>>()?;
    let store = lfs::store_of(git).await?;
    objects.retain(|object| !store.join(lfs::place(object)).exists());
    if objects.is_empty() {
        return Ok(());
    }
    let (_spinner, scratch) =
        (Spinner::new(&format!("receiving {}", count(objects.len(), "Git LFS object"))), store.join("tmp"));
    std::fs::create_dir_all(&scratch)?;
    // As open as the store itself, which a group may share.
    let permissions = std::fs::Permissions::from_mode(store.metadata()?.permissions().mode() & 0o666);
    for objects in objects.chunks(MAX_OBJECTS_IN_A_REQUEST) {
        let request = ReadResultLfsRequest { id: job.id.to_string(), objects: wire::strings(objects) };
        let mut arrivals = LfsReceiver::new(client.jobs().read_result_lfs(request).await?.into_inner());
        while let Some((object, file)) = arrivals.next(&scratch).await? {
            let place = store.join(lfs::place(&object));
            place.parent().into_iter().try_for_each(std::fs::create_dir_all)?;
            std::fs::set_permissions(&file, permissions.clone())?;
            std::fs::File::open(&file)?.sync_all()?;
            file.persist(place)?;
        }
    }
    Ok(())
}
