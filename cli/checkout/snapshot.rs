//! A checkout's uncommitted changes as commits, whose objects are in a folder of their own.

use crate::checkout::Checkout;
use crate::ui::output;
use anyhow::{Context, Result};
use muster_common::base::ids::{CommitId, random_id};
use muster_common::base::sensitive;
use muster_common::base::text::{count, quoted};
use muster_common::git::contents::{self, SUBMODULE_MODE};
use muster_common::git::export::git_path;
use muster_common::git::program::Git;
use muster_common::job::spec::GitIdentity;
use std::io::Write;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// What is uncommitted in the superproject, or in one submodule.
pub(crate) struct Layer {
    pub commit: CommitId,
    pub parent: CommitId,
    /// That repository as it is, without the snapshot's objects.
    pub git: Git,
}

pub(crate) struct Snapshot<'a> {
    /// Each submodule's comes before that of its superproject.
    pub layers: Vec<Layer>,
    author: &'a GitIdentity,
    omit: &'a [String],
    /// The paths of `--include`, from the top of the tree.
    include: Vec<PathBuf>,
    untracked: Vec<String>,
    left_out: Vec<String>,
    folder: TempDir,
}

impl<'a> Snapshot<'a> {
    /// Commits everything that `git add --all` would take, here and in each submodule, through copies of the indexes.
    pub(crate) async fn take(
        checkout: &Checkout,
        head: &CommitId,
        author: &'a GitIdentity,
        omit: &'a [String],
        include: &[String],
    ) -> Result<Self> {
        let path = checkout.path.display();
        let top = checkout
            .top()
            .with_context(|| format!("{path} has no working tree, so --dirty has nothing to take"))?;
        let include =
            include.iter().map(|given| path_from_top(checkout, top, given)).collect::<Result<_>>()?;
        let mut snapshot = Self {
            layers: Vec::new(),
            author,
            omit,
            include,
            untracked: Vec::new(),
            left_out: Vec::new(),
            folder: tempfile::tempdir()?,
        };
        std::fs::create_dir_all(snapshot.folder.path().join("objects/info"))?;
        snapshot.add(top, PathBuf::new(), head.clone()).await?;
        if !snapshot.untracked.is_empty() {
            output::say(&format!(
                "--dirty takes {}: {}",
                count(snapshot.untracked.len(), "untracked file"),
                some_of(&snapshot.untracked)
            ));
        }
        if !snapshot.left_out.is_empty() {
            output::say(&format!(
                "--dirty leaves out what looks like credentials: {}; --include PATH takes one",
                some_of(&snapshot.left_out)
            ));
        }
        Ok(snapshot)
    }

    /// Returns the module's new files that look like credentials and that `--include` does not name.
    async fn sort_new_files(&mut self, git: &Git, module: &Path) -> Result<Vec<String>> {
        let untracked = git.run(&["ls-files", "-z", "--others", "--exclude-standard"]).await?;
        let mut left_out = Vec::new();
        for name in untracked.split_terminator('\0') {
            let (path, file) = (module.join(name), git.folder().join(name));
            let has_credential = || {
                file.symlink_metadata().is_ok_and(|found| found.is_file())
                    && std::fs::File::open(&file)
                        .and_then(sensitive::find_in_file)
                        .is_ok_and(|found| found.is_some())
            };
            let shown = quoted(&path.to_string_lossy());
            if !self.include.iter().any(|included| path.starts_with(included))
                && (sensitive::is_credential_path(name) || has_credential())
            {
                self.left_out.push(shown);
                left_out.push(name.to_owned());
            } else {
                self.untracked.push(shown);
            }
        }
        Ok(left_out)
    }

    /// Has `git` see the objects of all the layers, and of their repositories.
    pub(crate) fn seen_by(&self, git: &Git) -> Git {
        git.clone().with_env("GIT_OBJECT_DIRECTORY", self.folder.path().join("objects"))
    }

    /// Returns the commit that has the module's files as they are.
    async fn add(&mut self, top: &Path, path: PathBuf, head: CommitId) -> Result<CommitId> {
        let plain = Git::in_folder(&top.join(&path));
        let alternates = self.folder.path().join("objects/info/alternates");
        let mut alternates = std::fs::File::options().create(true).append(true).open(alternates)?;
        alternates.write_all(
            &[git_path(&plain, "objects").await?.as_os_str().as_encoded_bytes(), b"\n"].concat(),
        )?;
        let (index, own_index) = (self.folder.path().join(random_id()), git_path(&plain, "index").await?);
        if own_index.exists() {
            std::fs::copy(&own_index, &index)?;
            // Git tells from the index's own time which of its entries it cannot trust.
            std::fs::File::open(&index)?.set_modified(own_index.metadata()?.modified()?)?;
        }
        let mut git = self.seen_by(&plain).with_env("GIT_INDEX_FILE", &index);
        for role in ["AUTHOR", "COMMITTER"] {
            git = git
                .with_env(&format!("GIT_{role}_NAME"), &self.author.name)
                .with_env(&format!("GIT_{role}_EMAIL"), &self.author.email);
        }
        let left_out = self.sort_new_files(&git, &path).await?;
        let paths: String = left_out
            .iter()
            .fold(".\0".to_owned(), |paths, name| paths + &format!(":(exclude,literal){name}\0"));
        let add =
            ["-c", "core.splitIndex=false", "add", "--all", "--pathspec-from-file=-", "--pathspec-file-nul"];
        git.run_with_input(&add, &paths).await?;
        // A file that is named is taken even if git ignores it.
        for included in self
            .include
            .iter()
            .filter_map(|included| included.strip_prefix(&path).ok())
            .filter(|inner| git.folder().join(inner).is_file())
        {
            if !included
                .ancestors()
                .skip(1)
                .any(|folder| folder != Path::new("") && git.folder().join(folder).join(".git").exists())
            {
                git.run_with_input(
                    &[&add[..], &["--force"]].concat(),
                    &format!(":(literal){}\0", included.display()),
                )
                .await?;
            }
        }
        let listed = git.run(&["ls-files", "--stage", "-z"]).await?;
        let links = listed.split('\0').filter(|entry| entry.starts_with(&format!("{SUBMODULE_MODE:o} ")));
        let mut moved = String::new();
        for (_, inside) in links.filter_map(|entry| entry.split_once('\t')) {
            let (inner, folder) = (path.join(inside), top.join(&path).join(inside));
            if contents::is_omitted(self.omit, &inner) || folder.is_symlink() || !folder.join(".git").exists()
            {
                continue;
            }
            let commit = async {
                let head = Git::in_folder(&folder).run(&["rev-parse", "--verify", "HEAD"]).await?.parse()?;
                Box::pin(self.add(top, inner, head)).await
            };
            let commit = commit.await.with_context(|| format!("in the submodule {}", quoted(inside)))?;
            moved += &format!("{SUBMODULE_MODE:o} {commit}\t{inside}\0");
        }
        if !moved.is_empty() {
            git.run_with_input(
                &["-c", "core.splitIndex=false", "update-index", "-z", "--index-info"],
                &moved,
            )
            .await?;
        }
        let tree = git.run(&["-c", "core.splitIndex=false", "write-tree"]).await?;
        if tree == git.run(&["rev-parse", &format!("{head}^{{tree}}")]).await? {
            return Ok(head);
        }
        let commit: CommitId = git
            .run(&["commit-tree", "--no-gpg-sign", "-p", head.as_str(), "-m", "Uncommitted changes", &tree])
            .await?
            .parse()?;
        self.layers.push(Layer { commit: commit.clone(), parent: head, git: plain });
        Ok(commit)
    }
}

const MAX_NAMED: usize = 50;

fn some_of(names: &[String]) -> String {
    let more =
        names.len().checked_sub(MAX_NAMED).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
    names[..names.len().min(MAX_NAMED)].join(", ") + &more.unwrap_or_default()
}

/// A path counts from the folder that the job is run in, or else from the top of the tree.
fn path_from_top(checkout: &Checkout, top: &Path, given: &str) -> Result<PathBuf> {
    let found =
        [checkout.path.join(given), top.join(given)].into_iter().find(|path| path.symlink_metadata().is_ok());
    let found = found.with_context(|| format!("--include: there is no file {}", quoted(given)))?;
    let real = match found.parent().zip(found.file_name()) {
        Some((folder, name)) => folder.canonicalize()?.join(name),
        None => found.canonicalize()?,
    };
    Ok(real
        .strip_prefix(top.canonicalize()?)
        .with_context(|| format!("--include: {} is outside the checkout", quoted(given)))?
        .to_owned())
}
