//! The submodules and Git LFS objects that a source needs and the hub lacks.
//!
//! A submodule's commits are among the objects of its superproject's repository, so they travel as all others do.

use super::{Repositories, blocking};
use git2::Repository;
use muster_common::base::ids::{CommitId, LfsId, RepositoryId};
use muster_common::base::text::quoted;
use muster_common::git::contents::{self, Contents};
use muster_common::git::objects;
use muster_common::job::spec::{Snapshot, Source};
use muster_common::{Error, describe, wording};
use muster_proto::v1 as proto;
use parking_lot::{Mutex, MutexGuard};
use std::collections::{HashSet, VecDeque};
use std::path::PathBuf;

/// The superproject or a submodule, of which the hub lacks the commit, or else some Git LFS objects.
pub(crate) struct Missing {
    /// From the top of the tree.
    pub path: PathBuf,
    pub name: Option<String>,
    /// The `url` of each submodule on the way there, as its `.gitmodules` has it.
    pub urls: Vec<Option<String>>,
    pub commit: CommitId,
    /// Each with the path, from the top of the tree, of a file that needs it.
    pub lfs_objects: Vec<(LfsId, PathBuf)>,
}

impl Missing {
    /// What to call it, and its path.
    pub(super) fn first(&self) -> (&'static str, String) {
        let (kind, path) = match self.lfs_objects.first() {
            Some((_, file)) => ("Git LFS file", file),
            None => ("submodule", &self.path),
        };
        (kind, path.to_string_lossy().into_owned())
    }

    pub(crate) fn into_parts(self) -> impl Iterator<Item = proto::Part> {
        let module = proto::Part {
            submodule: self.path.to_string_lossy().into_owned(),
            name: self.name,
            commit: self.commit.into(),
            ..Default::default()
        };
        let whole = self.lfs_objects.is_empty().then(|| module.clone());
        whole.into_iter().chain(self.lfs_objects.into_iter().map(move |(object, file)| proto::Part {
            lfs_object: Some(object.into()),
            file: file.to_string_lossy().into_owned(),
            ..module.clone()
        }))
    }
}

/// The latest shared commits that were found to need nothing. Finding that out means reading all their trees.
#[derive(Default)]
pub(super) struct WholeCommits(Mutex<VecDeque<(RepositoryId, CommitId)>>);

impl WholeCommits {
    const MAX_COMMITS: usize = 256;

    fn list(&self) -> MutexGuard<'_, VecDeque<(RepositoryId, CommitId)>> {
        self.0.lock()
    }

    fn add(&self, commit: (RepositoryId, CommitId)) {
        let mut list = self.list();
        list.push_front(commit);
        list.truncate(Self::MAX_COMMITS);
    }
}

impl Repositories {
    /// What is inside a missing submodule shows only once the hub has that.
    pub(crate) async fn find_missing(
        &self,
        id: &RepositoryId,
        commit: &CommitId,
        snapshot: Option<&Snapshot>,
        omit: &[String],
    ) -> Result<Vec<Missing>, Error> {
        if let Some(snapshot) = snapshot
            && !self.has_snapshot(id, snapshot).await?
        {
            return Err(Error::refused(format!("the hub lacks commit {}", snapshot.commit)));
        }
        let plain = (snapshot.is_none() && omit.is_empty()).then(|| (id.clone(), commit.clone()));
        if plain.as_ref().is_some_and(|plain| self.whole.list().contains(plain)) {
            return Ok(Vec::new());
        }
        let packs: Vec<_> = snapshot.iter().map(|snapshot| &snapshot.pack).collect();
        let (objects, omit) = (self.private_objects(id, &packs).await?, omit.to_vec());
        let base = snapshot.map_or(commit, |snapshot| &snapshot.commit).clone();
        let needed = blocking(move || Ok(needs(&objects.open()?, base, &omit))).await?;
        let needed = needed.map_err(|error| {
            Error::refused(format!("no job can start from the commit: {why}", why = describe(&error)))
        })?;
        plain.into_iter().filter(|_| needed.is_empty()).for_each(|plain| self.whole.add(plain));
        let mut missing = Vec::new();
        for mut module in needed {
            let lacks_commit = module.lfs_objects.is_empty();
            for (object, file) in std::mem::take(&mut module.lfs_objects) {
                if !self.has_lfs(id, &object).await? {
                    module.lfs_objects.push((object, file));
                }
            }
            if lacks_commit || !module.lfs_objects.is_empty() {
                missing.push(module);
            }
        }
        Ok(missing)
    }

    /// Whatever the client has sent, no job starts with an empty submodule or a pointer that was not asked for.
    pub(crate) async fn check_whole(&self, source: &Source) -> Result<(), Error> {
        let Source { repository, commit, snapshot, omit, .. } = source;
        let missing = self.find_missing(repository, commit, snapshot.as_ref(), omit).await?;
        let Some((kind, path)) = missing.first().map(Missing::first) else { return Ok(()) };
        Err(Error::refused(wording!(
            [omit],
            "the hub lacks the {kind} {}; `muster run` in a checkout sends it, and {omit} leaves it out",
            quoted(&path)
        )))
    }
}

/// The submodules that are not there, and all the Git LFS objects of those that are.
fn needs(repository: &Repository, commit: CommitId, omit: &[String]) -> anyhow::Result<Vec<Missing>> {
    let top = Missing { path: PathBuf::new(), name: None, urls: Vec::new(), commit, lfs_objects: Vec::new() };
    let (mut pending, mut needed, mut seen, mut submodules) = (vec![top], Vec::new(), HashSet::new(), 0);
    while let Some(mut module) = pending.pop() {
        let Contents { submodules: inner, lfs_files, .. } = Contents::of(repository, module.commit.oid())?;
        for submodule in inner {
            let path = module.path.join(&submodule.path);
            if contents::is_omitted(omit, &path) {
                continue;
            }
            submodules += 1;
            contents::check_count(submodules)?;
            let is_there = objects::contains(&repository.odb()?, submodule.commit);
            // A clone leaves a folder empty for which `.gitmodules` has no URL.
            if !is_there && submodule.declared.url.is_none() {
                continue;
            }
            (if is_there { &mut pending } else { &mut needed }).push(Missing {
                path,
                name: submodule.declared.name,
                urls: [&module.urls[..], &[submodule.declared.url]].concat(),
                commit: submodule.commit.into(),
                lfs_objects: Vec::new(),
            });
        }
        let files = lfs_files.into_iter().map(|(file, pointer)| (pointer.object, module.path.join(file)));
        module.lfs_objects = files
            .filter(|(object, file)| !contents::is_omitted(omit, file) && seen.insert(object.clone()))
            .collect();
        if !module.lfs_objects.is_empty() {
            needed.push(module);
        }
    }
    Ok(needed)
}
