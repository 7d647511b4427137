//! The files of the commit that a job would start from.

use anyhow::Result;
use muster_common::base::ids::CommitId;
use muster_common::git::program::Git;
use std::collections::BTreeSet;

pub(super) struct Tree<'a> {
    git: &'a Git,
    commit: &'a CommitId,
    pub files: BTreeSet<String>,
}

/// One folder of a tree. The top's path is empty.
#[derive(Clone, Copy)]
pub(super) struct Folder<'a> {
    pub tree: &'a Tree<'a>,
    pub path: &'a str,
}

impl<'a> Tree<'a> {
    pub(super) async fn of(git: &'a Git, commit: &'a CommitId) -> Result<Self> {
        let listed = git.run(&["ls-tree", "-r", "-z", "--name-only", "--full-tree", commit.as_str()]).await?;
        // Such a name could not be written into a command.
        let is_plain =
            |name: &&str| !name.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER);
        Ok(Self {
            git,
            commit,
            files: listed.split_terminator('\0').filter(is_plain).map(str::to_owned).collect(),
        })
    }
}

impl Tree<'_> {
    /// For the readers of files that name each other.
    pub(super) async fn file(&self, path: String) -> muster_common::Result<Option<Vec<u8>>> {
        let top = Folder { tree: self, path: "" };
        Ok(if top.has(&path) { Some(top.read(&path).await.into_bytes()) } else { None })
    }
}

impl Folder<'_> {
    pub(super) fn join(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}/{name}", self.path) }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.tree.files.contains(&self.join(name))
    }

    pub(super) fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.has(name))
    }

    /// The files beneath it, at any depth.
    pub(super) fn files(&self) -> impl Iterator<Item = &str> {
        let start = self.join("");
        self.tree.files.iter().filter_map(move |file| file.strip_prefix(&start))
    }

    /// Empty if there is no such file.
    pub(super) async fn read(&self, name: &str) -> String {
        if !self.has(name) {
            return String::new();
        }
        let object = format!("{}:{}", self.tree.commit, self.join(name));
        let text = self.tree.git.run(&["cat-file", "blob", &object]).await.unwrap_or_default();
        text.trim_start_matches('\u{feff}').to_owned()
    }

    /// The user's own list of patterns does not reach a node.
    pub(super) async fn ignores(&self, folder: &str) -> bool {
        let path = format!("./{}/", self.join(folder));
        let question = ["-c", "core.excludesFile=/dev/null", "check-ignore", "--quiet", "--no-index", &path];
        matches!(self.tree.git.ask(&question).await, Ok(Some(_)))
    }
}
