//! Fetching from a forge and pushing to it, with the hub's token.

use super::addresses::NamedAddresses;
use super::clone::{Login, ORIGIN, STALL, git_for};
use super::lfs_client::{Http, MAX_BATCH, is_passing};
use super::remote::{Fetch, Fetched};
use super::{JobObjects, Repositories};
use crate::access::people::Principal;
use crate::repos::forge::{Connection, ProjectPath};
use crate::storage::blobs::Key;
use muster_common::base::ids::{BranchName, CommitId, JobId, LfsId, RepositoryId};
use muster_common::base::text::{plain_lines, quoted, shorten};
use muster_common::git::lfs::Pointer;
use muster_common::{Error, describe};
use std::collections::HashMap;
use std::path::PathBuf;

/// What git says of a forge that is down or busy. GitHub gives some of these as the reason for a rejection.
const TRANSIENT: [&str; 11] = [
    "stale info",
    "cannot lock ref",
    "failed to update ref",
    "error: 408",
    "error: 429",
    "error: 50",
    "Internal Server Error",
    "(failure)",
    "unpacker error",
    "Service Unavailable",
    "timed out",
];

fn fault(forge: &Connection, failed_to: &str, error: &anyhow::Error) -> Error {
    let said = forge.without_token(&describe(error));
    let has = |phrases: &[&str]| phrases.iter().any(|phrase| said.contains(phrase));
    let lines: Vec<_> = said.lines().map(str::trim).filter(|line| !["", "remote:"].contains(line)).collect();
    let why = format!("the hub cannot {failed_to}: {}", plain_lines(&shorten(&lines.join("\n"), 1200)));
    if has(&["could not read Username", "Authentication failed"]) {
        Error::refused(format!(
            "the hub cannot {failed_to}: the token is refused; an admin can give another: muster forge add {}",
            forge.url()
        ))
    } else if has(&TRANSIENT) {
        Error::upstream(why)
    } else if has(&["rejected]", "error: 3", "error: 4", "not found", "certificate", "cannot run `git`"]) {
        Error::refused(why)
    } else {
        Error::upstream(why)
    }
}

impl Repositories {
    /// The branch with all that a job needs. `None` if there is no such branch.
    pub(crate) async fn fetch_source_from(
        &self,
        id: &RepositoryId,
        (forge, project): (&Connection, &ProjectPath),
        branch: &BranchName,
        omit: &[String],
        caller: &Principal,
    ) -> Result<Option<Fetched>, Error> {
        let clone = self.scratch_clone(id, &forge.git_url(project), Login::Forge(forge)).await?;
        let tip = clone
            .fetch_branch(branch, true)
            .await
            .map_err(|error| fault(forge, &format!("fetch {branch} from {project}"), &error))?;
        let Some(tip) = tip else { return Ok(None) };
        let fetch = Fetch {
            id,
            clone,
            http: Http::new(&self.forges, NamedAddresses::read(self).await?),
            omit,
            caller,
        };
        let fetched = self.complete(&fetch, tip.clone(), Some((branch.clone(), tip))).await;
        Ok(Some(fetched.map_err(|error| error.reword(|said| forge.without_token(said)))?))
    }

    /// The submodules and Git LFS objects of a commit that [`Self::fetch_branch`] gave.
    pub(crate) async fn fetch_parts_from(
        &self,
        id: &RepositoryId,
        (forge, project): (&Connection, &ProjectPath),
        commit: &CommitId,
        omit: &[String],
        caller: &Principal,
    ) -> Result<(), Error> {
        let clone = self.scratch_clone(id, &forge.git_url(project), Login::Forge(forge)).await?;
        let fetch = Fetch {
            id,
            clone,
            http: Http::new(&self.forges, NamedAddresses::read(self).await?),
            omit,
            caller,
        };
        self.fetch_parts(&fetch, commit).await.map_err(|error| error.reword(|said| forge.without_token(said)))
    }

    /// The head of a pull request, which the target has even if its branch is in a fork.
    pub(crate) async fn fetch_head(
        &self,
        id: &RepositoryId,
        (forge, project): (&Connection, &ProjectPath),
        commit: &CommitId,
    ) -> Result<(), Error> {
        let clone = self.scratch_clone(id, &forge.git_url(project), Login::Forge(forge)).await?;
        let fetched = clone.fetch(commit.as_str()).await;
        fetched.map_err(|error| fault(forge, &format!("fetch {commit} from {project}"), &error))?;
        self.import(id, &clone.git, commit).await
    }

    /// Sends those of the objects that the forge lacks. It must come before the push of the commits that point to them.
    pub(crate) async fn push_lfs_objects(
        &self,
        id: &RepositoryId,
        (forge, project): (&Connection, &ProjectPath),
        objects: &[(LfsId, PathBuf)],
    ) -> Result<(), Error> {
        let clone = self.scratch_clone(id, &forge.git_url(project), Login::Forge(forge)).await?;
        let http = Http::new(&self.forges, NamedAddresses::read(self).await?);
        let failed = |error: anyhow::Error| {
            let why = format!(
                "the hub cannot send Git LFS files to {project}: {}",
                forge.without_token(&describe(&error))
            );
            if is_passing(&error) { Error::upstream(why) } else { Error::refused(why) }
        };
        for batch in objects.chunks(MAX_BATCH) {
            let (mut pointers, mut blobs) = (Vec::new(), HashMap::new());
            for (object, file) in batch {
                let blob = Key(self.lfs_blob(id, object).await?.ok_or_else(|| {
                    Error::refused(format!(
                        "the hub lacks the content of the Git LFS file {}",
                        quoted(&file.to_string_lossy())
                    ))
                })?);
                pointers.push(Pointer { object: object.clone(), size: self.blobs.size(&blob).await? });
                blobs.insert(object, blob);
            }
            let mut wanted = http.batch(&clone, "upload", &pointers).await.map_err(failed)?;
            for pointer in &pointers {
                if let Some(links) = wanted.remove(&pointer.object) {
                    http.upload(&links, pointer, self.blobs.reader(&blobs[&pointer.object]).await?)
                        .await
                        .map_err(failed)?;
                }
            }
        }
        Ok(())
    }

    /// Where the branch is now, at a commit that the hub then has. `None` if there is no such branch.
    pub(crate) async fn fetch_branch(
        &self,
        id: &RepositoryId,
        forge: &Connection,
        project: &ProjectPath,
        branch: &BranchName,
    ) -> Result<Option<CommitId>, Error> {
        let clone = self.scratch_clone(id, &forge.git_url(project), Login::Forge(forge)).await?;
        let tip = clone
            .fetch_branch(branch, false)
            .await
            .map_err(|error| fault(forge, &format!("fetch {branch} from {project}"), &error))?;
        if let Some(tip) = &tip {
            self.import(id, &clone.git, tip).await?;
        }
        Ok(tip)
    }
}

impl JobObjects {
    /// The only push that the hub makes. It names the branch by a job, so that it is under `muster/`, and changes it
    /// only if it is still at `expected`, or still absent.
    pub(crate) async fn push(
        &self,
        forge: &Connection,
        project: &ProjectPath,
        branch_of: &JobId,
        commit: &CommitId,
        expected: Option<&CommitId>,
    ) -> Result<(), Error> {
        let branch = branch_of.branch();
        let lease =
            format!("--force-with-lease=refs/heads/{branch}:{}", expected.map_or("", CommitId::as_str));
        let push =
            ["push", "--quiet", "--no-verify", &lease, "origin", &format!("{commit}:refs/heads/{branch}")];
        let pushed = git_for(self.folder(), &forge.git_url(project), Login::Forge(forge))
            .run(&[&[ORIGIN][..], &STALL, &push].concat())
            .await;
        pushed.map(drop).map_err(|error| fault(forge, &format!("push {branch} to {project}"), &error))
    }
}
