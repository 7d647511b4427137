//! The user's own git repository. Muster only adds to it: `muster pull` objects, branches and commits on them, and
//! `muster run` Git LFS objects.

pub(crate) mod jobs;
pub(crate) mod misplaced;
pub(crate) mod repository;
pub(crate) mod snapshot;
pub(crate) mod source;

use anyhow::{Context, Result, bail, ensure};
use muster_common::base::ids::{CommitId, Name};
use muster_common::base::text::quoted;
use muster_common::git::gitmodules::is_plain_path;
use muster_common::git::program::Git;
use muster_common::git::url;
use muster_common::job::spec::GitIdentity;
use muster_proto::v1::open_request::Identity;
use std::path::{Path, PathBuf};

#[derive(Clone)]
pub(crate) struct Checkout {
    pub git: Git,
    pub path: PathBuf,
    /// Of its top folder.
    pub name: Option<String>,
    is_bare: bool,
    /// Whether the path is somewhere below the top of the working tree.
    pub is_subfolder: bool,
}

impl Checkout {
    /// `next_step` is what to tell somebody who is in no repository.
    pub(crate) async fn open(path: &Path, next_step: &str) -> Result<Self> {
        let path = std::path::absolute(path)?;
        ensure!(path.is_dir(), "{} is not a folder; {next_step}", path.display());
        let found = Self::around(&path).await?;
        found.with_context(|| format!("{} is not in a git repository; {next_step}", path.display()))
    }

    /// `None` if the folder is in no repository.
    pub(crate) async fn around(folder: &Path) -> Result<Option<Self>> {
        let path = std::path::absolute(folder)?;
        let git = Git::in_folder(&path);
        let facts =
            git.run(&["rev-parse", "--show-object-format", "--is-inside-work-tree", "--show-cdup"]).await;
        let facts = match facts {
            Err(error) if error.to_string().contains("not a git repository") => return Ok(None),
            facts => facts?,
        };
        let mut facts = facts.lines();
        if let Some(format) = facts.next().filter(|format| *format != "sha1") {
            bail!(
                "{} is a {} repository, and Muster supports only SHA-1 ones",
                path.display(),
                format.replace("sha256", "SHA-256")
            );
        }
        let (is_bare, way_up) = (facts.next() != Some("true"), facts.next().unwrap_or_default());
        // From a subfolder, some versions of `git index-pack` put their pack in the wrong place.
        Ok(Some(Self {
            git: Git::in_folder(&path.join(way_up)),
            name: path
                .join(way_up)
                .canonicalize()?
                .file_name()
                .map(|name| name.to_string_lossy().into_owned()),
            path,
            is_bare,
            is_subfolder: !way_up.is_empty(),
        }))
    }

    pub(crate) async fn resolve(&self, reference: Option<&str>) -> Result<CommitId> {
        let verify = async |name: &str| {
            self.git.ask(&["rev-parse", "--verify", "--quiet", "--end-of-options", name]).await
        };
        // In two steps, because a suffix would become part of a search such as `:/fix`.
        let object = match reference {
            Some(reference) => verify(reference).await?,
            None => Some("HEAD".to_owned()),
        };
        let commit = match object {
            Some(object) => verify(&format!("{object}^{{commit}}")).await?,
            None => None,
        };
        commit.and_then(|commit| commit.parse().ok()).with_context(|| match reference {
            Some(reference) => {
                format!(
                    "{} has no branch, tag or commit {}; check the name, or `git fetch` it",
                    self.path.display(),
                    quoted(reference)
                )
            }
            None => format!("{} has no commit yet; make one, or use --no-repo", self.path.display()),
        })
    }

    /// What the hub knows this repository by.
    pub(crate) async fn identity(&self, commit: &CommitId) -> Result<Identity> {
        let remote = self.git.ask(&["config", "--get", "remote.origin.url"]).await?;
        // The canonical spelling, so that no password leaves this machine.
        if let Some(canonical) = remote.as_deref().and_then(url::canonical) {
            return Ok(Identity::RemoteUrl(format!("https://{canonical}")));
        }
        Ok(Identity::RootCommit(
            self.git.run(&["rev-list", "--max-parents=0", "--first-parent", commit.as_str(), "--"]).await?,
        ))
    }

    pub(crate) async fn has_changes(&self) -> Result<bool> {
        Ok(!self.is_bare
            && !self.git.run(&["status", "--porcelain", "--untracked-files=normal"]).await?.is_empty())
    }

    /// The top of the working tree.
    pub(crate) fn top(&self) -> Option<&Path> {
        (!self.is_bare).then(|| self.git.folder())
    }

    /// The repositories here that may be a submodule's: the one in its folder, and those kept under its name.
    pub(crate) async fn submodule_repositories(&self, path: &str, name: Option<&str>) -> Result<Vec<Git>> {
        ensure!(
            is_plain_path(path) && name.is_none_or(is_plain_path),
            "{} is not a path for a submodule",
            quoted(path)
        );
        let mut found = Vec::new();
        let mut outer = self.git.clone();
        if let Some(top) = self.top() {
            let mut folders = Path::new(path).ancestors().map(|folder| top.join(folder));
            let is_repository = |folder: &PathBuf| folder.join(".git").exists();
            found.extend(folders.next().filter(is_repository).map(|folder| Git::in_folder(&folder)));
            outer = folders.find(is_repository).map_or(outer, |folder| Git::in_folder(&folder));
        }
        if let Some(name) = name {
            // These differ in a linked worktree.
            let git_dirs =
                outer.run(&["rev-parse", "--path-format=absolute", "--git-dir", "--git-common-dir"]).await?;
            let kept = git_dirs.lines().map(|git_dir| Path::new(git_dir).join("modules").join(name));
            // Its own working tree may be gone, and git would refuse to run.
            found.extend(kept.filter(|git_dir| git_dir.join("HEAD").exists()).map(|git_dir| {
                Git::in_folder(&git_dir).with_env("GIT_DIR", &git_dir).with_env("GIT_WORK_TREE", &git_dir)
            }));
        }
        Ok(found)
    }
}

/// Who git would say made a commit here. If it does not know, the person who is logged in.
pub(crate) async fn author(git: &Git, person: &Name) -> GitIdentity {
    let known = git.ask(&["-c", "user.useConfigOnly=true", "var", "GIT_AUTHOR_IDENT"]).await.ok().flatten();
    let parts = known.as_deref().and_then(|line| line.rsplit_once('>')?.0.split_once(" <"));
    match parts.filter(|(name, email)| !name.is_empty() && !email.is_empty()) {
        Some((name, email)) => GitIdentity { name: name.to_owned(), email: email.to_owned() },
        None => GitIdentity::of(person),
    }
}
