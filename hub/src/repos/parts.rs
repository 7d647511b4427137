//! What a result has beside its own commits: commits in submodules, and Git LFS objects.

use super::{Caller, JobObjects, blocking_while_wanted};
use anyhow::Context;
use git2::{FileMode, Oid, Repository, Tree};
use muster_common::Error;
use muster_common::base::ids::{CommitId, LfsId};
use muster_common::git::contents::{self, Contents};
use muster_common::git::lfs::Pointer;
use muster_common::git::{changes, gitmodules, objects};
use muster_proto::v1 as proto;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// By the path from the top of the tree, which is empty for the superproject. Each comes before those inside it.
pub(crate) type Parts = BTreeMap<PathBuf, Changed>;

/// What new commits do in one repository.
#[derive(Default)]
pub(crate) struct Changed {
    pub name: Option<String>,
    /// The commit that the source has here, if the hub has it.
    pub base: Option<Oid>,
    /// Every other commit that a new one points to here.
    pub commits: BTreeSet<Oid>,
    /// Where each of the result's tips points to here.
    pub tips: Vec<Option<Oid>>,
    /// Each with the path of a file, from the top of the tree.
    pub lfs_objects: BTreeMap<LfsId, PathBuf>,
}

impl JobObjects {
    /// Of the commits that `tips` add to `base`.
    pub(crate) async fn parts(self, base: Oid, tips: Vec<Oid>) -> Result<(Self, Parts), Error> {
        blocking_while_wanted(move |caller| {
            let parts = find(&self.open()?, base, &tips, &[], &caller)?;
            Ok((self, parts))
        })
        .await
    }
}

/// Leaves out the commits of the superproject that `hidden` reach, as it does those of `base`.
fn find(
    repository: &Repository,
    base: Oid,
    tips: &[Oid],
    hidden: &[Oid],
    caller: &Caller,
) -> anyhow::Result<Parts> {
    let top = Changed {
        base: Some(base),
        commits: tips.iter().copied().collect(),
        tips: tips.iter().copied().map(Some).collect(),
        ..Changed::default()
    };
    let (mut pending, mut parts) = (vec![(PathBuf::new(), top)], Parts::new());
    while let Some((path, mut changed)) = pending.pop() {
        contents::check_count(parts.len())?;
        let inner =
            changed.read_commits(repository, &path, if parts.is_empty() { hidden } else { &[] }, caller)?;
        pending.extend(inner.into_iter().map(|(inside, changed)| (path.join(inside), changed)));
        parts.insert(path, changed);
    }
    Ok(parts)
}

impl Changed {
    /// Returns the submodules that the commits move, by their paths in this repository.
    fn read_commits(
        &mut self,
        repository: &Repository,
        path: &Path,
        hidden: &[Oid],
        caller: &Caller,
    ) -> anyhow::Result<Parts> {
        let (odb, mut inner) = (repository.odb()?, Parts::new());
        let hidden_commits: Vec<_> = self.base.iter().chain(hidden).copied().collect();
        let tips: Vec<_> = self.commits.iter().copied().collect();
        for commit in muster_common::git::objects::commits_between(repository, &hidden_commits, &tips)? {
            changes::walk(repository, commit, |inside, mode, id| {
                if mode == contents::SUBMODULE_MODE && objects::contains(&odb, id) {
                    let submodule = inner.entry(inside.to_owned()).or_insert_with(|| {
                        let pinned = |commit: &Option<Oid>| pinned(repository, (*commit)?, inside);
                        let tree = repository.find_commit(commit).and_then(|commit| commit.tree()).ok();
                        Changed {
                            name: tree
                                .and_then(|tree| gitmodules::in_tree(repository, &tree).remove(inside)?.name),
                            base: pinned(&self.base),
                            tips: self.tips.iter().map(pinned).collect(),
                            ..Changed::default()
                        }
                    });
                    submodule.commits.extend(Some(id).filter(|commit| Some(*commit) != submodule.base));
                } else if ![contents::SUBMODULE_MODE, contents::FOLDER_MODE].contains(&mode) {
                    self.lfs_objects.extend(
                        Pointer::in_blob(repository, id)?.map(|pointer| (pointer.object, path.join(inside))),
                    );
                }
                caller.check_waits()
            })?;
        }
        inner.retain(|_, submodule| !submodule.commits.is_empty());
        Ok(inner)
    }

    /// `branches` names the result's tips. A side branch is named only where it differs from those before it.
    pub(crate) fn to_wire(&self, path: &Path, branches: &[String]) -> Vec<proto::Part> {
        let module = proto::Part {
            submodule: path.to_string_lossy().into_owned(),
            name: self.name.clone(),
            ..Default::default()
        };
        let commits =
            self.commits.iter().filter(|_| !module.submodule.is_empty()).map(|commit| proto::Part {
                commit: commit.to_string(),
                branch: self
                    .tips
                    .iter()
                    .zip(branches)
                    .find(|(tip, _)| **tip == Some(*commit))
                    .map(|(_, name)| name.clone()),
                ..module.clone()
            });
        let objects = self.lfs_objects.iter().map(|(object, file)| proto::Part {
            lfs_object: Some(object.to_string()),
            file: file.to_string_lossy().into_owned(),
            ..module.clone()
        });
        commits.chain(objects).collect()
    }
}

/// The commit that a submodule is at, if the hub has it.
fn pinned(repository: &Repository, commit: Oid, path: &Path) -> Option<Oid> {
    let entry = repository.find_commit(commit).ok()?.tree().ok()?.get_path(path).ok()?;
    repository.find_commit(entry.id()).ok().map(|commit| commit.id())
}

/// Both trees with the files of each submodule that differs between them in its place, so that a diff shows those.
pub(super) fn with_submodules_inline<'a>(
    repository: &'a Repository,
    mut trees: [Tree<'a>; 2],
) -> anyhow::Result<[Tree<'a>; 2]> {
    let (odb, mut inlined) = (repository.odb()?, 0);
    // Looking a file up as a commit would read all of it.
    let tree_of = |id| match odb.read_header(id) {
        Ok((_, git2::ObjectType::Commit)) => repository.find_commit(id).ok().map(|commit| commit.tree_id()),
        _ => None,
    };
    loop {
        let mut moved = Vec::new();
        for delta in repository.diff_tree_to_tree(Some(&trees[0]), Some(&trees[1]), None)?.deltas() {
            let [old, new] = [delta.old_file(), delta.new_file()].map(|file| tree_of(file.id()));
            if let (Some(path), Some(old), Some(new)) = (delta.new_file().path(), old, new) {
                // A move that changes no file stays as it is, or the diff would hide it.
                moved.extend((old != new).then(|| (path.to_owned(), [old, new])));
            }
        }
        inlined += moved.len();
        if moved.is_empty() || inlined > contents::MAX_SUBMODULES {
            return Ok(trees);
        }
        for (side, tree) in trees.iter_mut().enumerate() {
            let (mut removals, mut additions) =
                (git2::build::TreeUpdateBuilder::new(), git2::build::TreeUpdateBuilder::new());
            for (path, inner) in &moved {
                removals.remove(path);
                additions.upsert(path, inner[side], FileMode::Tree);
            }
            let without = repository.find_tree(removals.create_updated(repository, tree)?)?;
            *tree = repository.find_tree(additions.create_updated(repository, &without)?)?;
        }
    }
}

impl JobObjects {
    /// The Git LFS objects that `result` adds to the forge, each with a file. The error is a submodule that it moves.
    pub(crate) async fn beside_commits(
        &self,
        result: &CommitId,
        on_forge: &[&CommitId],
    ) -> Result<Result<Vec<(LfsId, PathBuf)>, PathBuf>, Error> {
        let (objects, result) = (self.clone(), result.oid());
        let tips: Vec<_> = on_forge.iter().map(|tip| tip.oid()).collect();
        blocking_while_wanted(move |caller| {
            let repository = objects.open()?;
            let forks: Vec<_> =
                tips.iter().map(|tip| repository.merge_base(result, *tip).unwrap_or(*tip)).collect();
            let parts = find(
                &repository,
                *forks.first().context("the forge has no branch")?,
                &[result],
                &tips,
                &caller,
            )?;

            if let Some(path) = parts.keys().nth(1) {
                return Ok(Err(path.clone()));
            }
            let mut new = parts.into_values().next().map(|top| top.lfs_objects).unwrap_or_default();
            if new.is_empty() {
                return Ok(Ok(Vec::new()));
            }
            let mut uses_lfs = Contents::of(&repository, result)?.uses_lfs;
            for fork in forks {
                let known = Contents::of(&repository, fork)?;
                uses_lfs |= known.uses_lfs;
                for (_, pointer) in known.lfs_files {
                    new.remove(&pointer.object);
                }
            }
            Ok(Ok(new.into_iter().filter(|_| uses_lfs).collect()))
        })
        .await
    }
}
