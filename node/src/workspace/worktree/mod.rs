//! A job's worktree: making it, and turning what the job left in it into commits.
//!
//! Whatever a job has touched is untrusted, so both happen in a file worker.
//! It uses libgit2, which runs no hook or filter, and never reads the job's git configuration. A job that has
//! used its git has that stage the tree, inside its sandbox, and the worker checks the answer as it does a job's commits.

mod checkout;
mod clone_refs;
mod collect;

mod files;
mod git_dir;
pub(crate) mod helper;
mod history;
mod ignore;
pub(crate) mod job_git;
mod large_files;
mod leaks;
mod leftovers;
mod lfs;
mod lfs_transfer;
mod live;
mod mirror;
mod module;
mod recycle;
mod review;
mod rights;
mod setup_files;
#[cfg(test)]
mod tests;
mod warm;

pub(crate) use lfs_transfer::send_lfs;
pub(crate) use mirror::Mirrors;
pub(crate) use warm::{Restoring, SaveOutcome, Saving, Warm, Way};

use crate::base::confine::User;
use crate::base::file_worker::{self, Reach};
use crate::base::sandbox_dir::SandboxDir;

use anyhow::{Context, Result};
use jiff::Timestamp;
use muster_common::base::ids::{CommitId, JobId, LfsId, SecretName};
use muster_common::job::grant::Secret;
use muster_common::job::report::Work;
use muster_common::job::spec::{Source, SourceManifest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Worktree {
    job: JobId,
    branch: String,
    source: Source,
    /// Where the job's work starts: the source's base, an earlier job's result, or a checkpoint.
    base: CommitId,
    /// Whether it is a checkpoint, and so a part of the result even if nothing is added to it.
    base_is_work: bool,
    manifest: SourceManifest,
    tree: PathBuf,
    /// The node's own git directory for the tree.
    git_folder: PathBuf,
    /// While the job runs: the directory that the tree was checked out from, for which `git_folder` stands in.
    borrows_from: Option<PathBuf>,
    mirror_objects: PathBuf,
    lfs_objects: PathBuf,
    objects_in_sandbox: Option<PathBuf>,
    user: User,
    is_confined: bool,
}

/// What a job's trees are made from.
pub(crate) struct Origin<'a> {
    pub job: &'a JobId,
    pub branch_of: &'a JobId,
    pub source: &'a Source,
    pub manifest: &'a SourceManifest,
    pub inherited: Option<&'a CommitId>,
    pub checkpoint: Option<&'a CommitId>,
}

#[derive(Serialize, Deserialize)]
enum Task {
    CheckOut { from: Box<Worktree>, commit: CommitId, spare: Option<CommitId> },
    Salvage { remains: Box<Worktree> },
    Collect(Request),
    PrepareReview,
    FindSecrets { work: Work, secrets: Vec<Secret> },
    Restore { warm: Warm, from: Option<Restoring> },
    Save { warm: Warm, saving: Saving },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Request {
    /// The commit gets this time, so that collecting twice gives the same commit.
    pub at: Timestamp,
    pub message: String,
    /// Ignored files from before then are those of the setup.
    pub work_began_at: Option<Timestamp>,
    /// Ignored files that match these do come back.
    pub artifacts: Vec<String>,
    pub caches: Vec<muster_common::job::cache::CachePath>,
    pub job_git: JobGit,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum JobGit {
    /// Asking takes a sandbox, so it is left out where the answer is known to be the worker's own.
    NotAsked,
    Staged(job_git::Staging),
    /// The job has no git, or has wrecked it.
    Failed,
}

/// Paths are quoted, for messages.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct CheckedOut {
    /// The files that hold a pointer, since the node lacks the object. Checking out again fills in what has arrived.
    pub lacking_lfs: Vec<(String, LfsId)>,
    pub lacking_submodules: Vec<String>,
    /// Whether any attribute asks for a `working-tree-encoding`.
    pub has_encodings: bool,
    /// Whether any names a filter other than that of Git LFS.
    pub has_filters: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Collected {
    pub work: Work,
    /// What could not be collected. If there is any, the tree must be kept.
    pub left_out: Vec<String>,
}

impl Worktree {
    pub(crate) fn new(origin: Origin<'_>, sandbox: &SandboxDir, mirrors: &Mirrors) -> Self {
        let Origin { job, branch_of, source, manifest, inherited, checkpoint } = origin;
        Self {
            job: job.clone(),
            branch: branch_of.branch(),
            source: source.clone(),
            base: checkpoint.or(inherited).unwrap_or(source.base()).clone(),
            base_is_work: checkpoint.is_some(),
            borrows_from: None,
            manifest: manifest.clone(),
            tree: sandbox.tree(),
            git_folder: sandbox.git_folder(),
            mirror_objects: mirrors.objects(&source.repository),
            lfs_objects: mirrors.lfs_objects(&source.repository),
            objects_in_sandbox: sandbox.view().objects,
            user: sandbox.user,
            is_confined: sandbox.posture.is_confined(),
        }
    }

    /// The trees of the source's companions, beside this one. `manifests` has one for each.
    pub(crate) fn companions(&self, manifests: &[SourceManifest], mirrors: &Mirrors) -> Vec<Self> {
        let names = self.source.companions.iter().map(|companion| &companion.name);
        let beside = |((name, source), manifest): ((&String, Source), &SourceManifest)| Self {
            base: source.commit.clone(),
            base_is_work: false,
            manifest: manifest.clone(),
            tree: self.tree.with_file_name(name),
            git_folder: self.git_folder.with_file_name(format!("git-of-{name}")),
            mirror_objects: mirrors.objects(&source.repository),
            lfs_objects: mirrors.lfs_objects(&source.repository),
            source,
            ..self.clone()
        };
        names.zip(self.source.of_companions()).zip(manifests).map(beside).collect()
    }

    /// Makes the folders of a tree from [`Self::companions`].
    pub(crate) fn create(&self) -> Result<()> {
        [&self.tree, &self.git_folder]
            .into_iter()
            .try_for_each(|folder| crate::base::folders::create_for(folder, self.user))
    }

    /// For a tree whose history the sandbox does not have. No job may have run in it.
    pub(crate) fn remove_git(&self) -> Result<()> {
        Ok(crate::base::remove::untrusted(&self.tree.join(".git"))?)
    }

    /// Where the pack of an inherited result or a checkpoint must be before that is checked out.
    pub(crate) fn inherited_pack(&self) -> PathBuf {
        self.git_folder.join("inherited.pack")
    }

    /// Where the snapshot's pack must be before [`Self::check_out`].
    pub(crate) fn snapshot_pack(&self) -> PathBuf {
        self.git_folder.join("snapshot.pack")
    }

    /// Where [`Self::collect`] leaves the work's objects.
    pub(crate) fn result_pack(&self) -> PathBuf {
        self.git_folder.join("result.pack")
    }

    /// Makes this tree a checkout of `commit`: the source's base, the inherited result, or a commit of the latest
    /// collection of `from`, which has the packs. In a tree that is a checkout already, ignored files stay.
    /// `spare` is the commit of a spare tree that has just been put here.
    pub(crate) async fn check_out(
        &self,
        from: &Worktree,
        commit: &CommitId,
        spare: Option<CommitId>,
    ) -> Result<CheckedOut> {
        let task = Task::CheckOut { from: Box::new(from.clone()), commit: commit.clone(), spare };
        self.run(task).await.context("cannot check out the commit")
    }

    /// Makes this empty tree a spare one, at the source's shared commit. It takes files out of `remains`.
    pub(crate) async fn recycle_from(&self, remains: Worktree) -> Result<()> {
        self.run(Task::Salvage { remains: remains.into() }).await
    }

    pub(crate) fn source(&self) -> &Source {
        &self.source
    }

    /// All the work since the base. It may be repeated whenever no process of the job runs, and the job may go on
    /// afterwards. Each collection replaces the one before. `None` means that the job's git must be asked first.
    pub(crate) async fn collect(&self, request: Request) -> Result<Option<Collected>> {
        // The job can change the mode of this folder, though not what is in it.
        self.tree
            .parent()
            .into_iter()
            .try_for_each(|folder| crate::base::folders::set_mode(folder, 0o755))?;
        self.run(Task::Collect(request)).await
    }

    /// The secrets that occur in what `work` adds to the repository. `work` is that of the latest collection.
    pub(crate) async fn find_secrets(&self, work: &Work, secrets: &[Secret]) -> Result<Vec<SecretName>> {
        if work.is_empty() || secrets.is_empty() {
            return Ok(Vec::new());
        }
        let task = Task::FindSecrets { work: work.clone(), secrets: secrets.to_vec() };
        self.run(task).await.context("cannot search the result for secrets")
    }

    /// See [`review::prepare`].
    pub(crate) async fn prepare_review(&self) -> Result<String> {
        self.run(Task::PrepareReview).await.context("cannot prepare the review")
    }

    /// Gives a saved cache, if there is one, to a tree that has just been checked out. See [`warm::restore`].
    pub(crate) async fn restore(&self, warm: Warm, from: Option<Restoring>) -> Result<Option<Vec<String>>> {
        self.run(Task::Restore { warm, from }).await
    }

    /// Records the caches of a tree that [`Self::restore`] prepared.
    pub(crate) async fn save(&self, warm: Warm, saving: Saving) -> Result<SaveOutcome> {
        self.run(Task::Save { warm, saving }).await
    }

    async fn run<T: DeserializeOwned>(&self, task: Task) -> Result<T> {
        let mut read = vec![self.mirror_objects.clone()];
        let mut write = vec![self.git_folder.clone()];
        match &self.borrows_from {
            Some(lender) => read.extend([self.tree.clone(), lender.clone()]),
            None => write.push(self.tree.clone()),
        }
        match &task {
            Task::CheckOut { from, .. } => read.extend([from.git_folder.clone(), self.lfs_objects.clone()]),
            Task::Salvage { remains } => {
                read.push(remains.git_folder.clone());
                write.push(remains.tree.clone());
            }
            Task::Restore { warm, from } => {
                write.extend(warm.other_folders());
                read.extend(from.iter().flat_map(|from| [from.of_commit.clone(), from.files.clone()]));
                if let Some(Way::Spare(spare) | Way::Copy(Some(spare))) = from.as_ref().map(|from| &from.way)
                {
                    write.extend(spare.job.parent().map(Path::to_owned));
                }
            }
            Task::Save { warm, saving } => {
                read.extend(warm.other_folders().chain(saving.files.earlier.clone()));
                write.extend([saving.of_commit.clone(), saving.files.to.clone()]);
            }
            Task::Collect(_) | Task::FindSecrets { .. } | Task::PrepareReview => {}
        }
        let reach = Reach { user: self.user, is_confined: self.is_confined, read, write };
        file_worker::run("worktree", reach, &(self, task)).await
    }

    fn snapshot_objects(&self) -> PathBuf {
        self.git_folder.join("snapshot")
    }

    /// The job's own object files, as of the latest collection.
    fn staged_objects(&self) -> PathBuf {
        self.git_folder.join("job-objects")
    }

    /// Every folder that the objects of the job's work may be in.
    fn object_folders(&self, repository: &git2::Repository) -> Vec<PathBuf> {
        [muster_common::git::large::folders_of(repository), vec![self.staged_objects()]].concat()
    }

    fn borrow_staged_objects(&self, repository: &git2::Repository) -> Result<()> {
        Ok(repository.odb()?.add_disk_alternate(&self.staged_objects().to_string_lossy())?)
    }

    /// The node's own repository for the tree.
    fn open(&self) -> Result<git2::Repository> {
        module::Module::top(self).open(self)
    }
}

fn empty_folder(folder: &Path) -> Result<()> {
    if folder.exists() {
        std::fs::remove_dir_all(folder)?;
    }
    Ok(std::fs::create_dir(folder)?)
}
