//! Makes a job's tree, with its submodules and the content of its Git LFS files.

use super::module::{self, Module};
use super::{CheckedOut, Worktree, git_dir, history, lfs, lfs_transfer, recycle};
use anyhow::{Context, Result};
use git2::{Oid, Repository};
use muster_common::base::ids::CommitId;
use muster_common::base::text::quoted;
use muster_common::git::contents::{self, Contents, SUBMODULE_MODE, Submodule};
use muster_common::git::objects;

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use std::path::{Path, PathBuf};

/// A module, its commit, and the place of the job's git directory for it, from the top of the tree.
type Pending = (Module, Oid, PathBuf);

#[derive(PartialEq)]
enum Files {
    /// A spare tree has them.
    InPlace,
    /// A spare tree has all but these.
    Nearly(Vec<PathBuf>),
    OfBase,
    OfWork,
}

/// See [`Worktree::check_out`].
pub(super) fn run(
    worktree: &Worktree,
    from: &Worktree,
    commit: &CommitId,
    spare: Option<&CommitId>,
) -> Result<CheckedOut> {
    let Worktree { source, manifest, git_folder, mirror_objects, .. } = worktree;
    let (snapshot, results) = (worktree.snapshot_objects(), git_folder.join("objects"));
    if !git_folder.join("HEAD").exists() {
        fs::create_dir_all(snapshot.join("pack"))?;
        if source.snapshot.is_some() {
            objects::index_pack(&from.snapshot_pack(), &snapshot, &[mirror_objects])?;
        }
        objects::create_borrowing_repository(git_folder, &[mirror_objects, &snapshot], &manifest.shallow)?;
    }
    if commit != source.base() {
        let pack = if *commit == from.base { from.inherited_pack() } else { from.result_pack() };
        objects::index_pack(&pack, &results, &[mirror_objects, &snapshot])
            .context("cannot read the result")?;
    }

    let is_in_place = spare == Some(commit);
    let moved = spare
        .filter(|_| !is_in_place)
        .map(|spare| recycle::prepare_move(worktree, spare.oid(), commit.oid()));
    let mut moved = moved.transpose()?.flatten();
    let mut done = CheckedOut::default();
    let (mut pending, mut submodules) =
        (vec![(Module::top(worktree), commit.oid(), PathBuf::from(".git"))], 0);
    while let Some(next) = pending.pop() {
        let files = match commit == source.base() {
            _ if is_in_place && next.0.is_top() => Files::InPlace,
            _ if let Some(changed) = moved.take() => Files::Nearly(changed),
            true => Files::OfBase,
            false => Files::OfWork,
        };
        let inner =
            check_out(worktree, from, &next, files, &mut done).map_err(|error| match next.0.is_top() {
                true => error,
                false => error.context(format!("the submodule {}", quoted(&next.0.path.to_string_lossy()))),
            })?;
        submodules += inner.len();
        contents::check_count(submodules)?;
        pending.extend(inner);
    }
    Ok(done)
}

/// Returns the module's own submodules, whose folders are there and have yet to be filled.
fn check_out(
    worktree: &Worktree,
    from: &Worktree,
    (module, commit, place): &Pending,
    files: Files,
    done: &mut CheckedOut,
) -> Result<Vec<Pending>> {
    history::without_links(&worktree.tree, &module.path).context("a link is in its place")?;
    let repository = module.open(worktree)?;
    let Contents { mut submodules, uses_lfs, mut lfs_files } = Contents::of(&repository, *commit)?;
    let is_wanted = |path: &Path| !contents::is_omitted(&worktree.source.omit, &module.path.join(path));
    lfs_files.retain(|(path, _)| is_wanted(path));
    submodules.retain(|submodule| is_wanted(&submodule.path));
    let (submodules, lacking): (Vec<_>, Vec<_>) =
        submodules.into_iter().partition(|submodule| repository.find_commit(submodule.commit).is_ok());
    let declared = lacking.iter().filter(|lacking| lacking.declared.url.is_some());
    done.lacking_submodules.extend(declared.map(|lacking| shown(&module.path.join(&lacking.path))));
    if files != Files::InPlace {
        remove_other_submodules(module, &repository, &submodules)?;
        // What setup makes and git does not ignore is part of a result, unless the work has deleted it.
        let only = if let Files::Nearly(changed) = &files { Some(&changed[..]) } else { None };
        write_files(&repository, *commit, files == Files::OfWork, only)?;
        only.iter()
            .try_for_each(|changed| recycle::date_like_neighbours(&repository, &module.tree, changed))?;
        repository.index()?.write()?;
    }
    // The next checkout removes the files that only this commit has.
    fs::write(module.git_folder.join("HEAD"), format!("{commit}\n"))?;
    let (own, of_result) = (worktree.tree.join(place), lfs_transfer::beside(&from.result_pack()));
    let lacking = lfs::fill_in(module, &repository, &own, lfs_files, &[&worktree.lfs_objects, &of_result])?;
    done.lacking_lfs.extend(lacking.into_iter().map(|(path, object)| (shown(&path), object)));
    date_after_files(&module.git_folder.join("index"), &repository.index()?)?;
    note_conversions(&repository, done)?;
    let has_given_config =
        git_dir::has_given_config(&module.git_folder, &own) || !own.join("config").exists();

    let mut config = git_dir::write(worktree, module, place, *commit)?;
    if uses_lfs {
        git_dir::add_lfs_filter(&own, &mut config)?;
    }
    let pending = |Submodule { path, commit, declared }| {
        declared
            .name
            .iter()
            .try_for_each(|name| config.set_bool(&format!("submodule.{name}.active"), true))?;
        let name = declared.name.unwrap_or_else(|| module::folder_name(&path));
        Ok((module.inner(&path), commit, place.join("modules").join(name)))
    };
    let inner = submodules.into_iter().map(pending).collect();
    if has_given_config {
        git_dir::note_given_config(&module.git_folder, &own)?;
    }
    inner
}

/// With `only`, no other path is looked at. The caller writes the index.
pub(super) fn write_files(
    repository: &Repository,
    commit: Oid,
    removes_untracked: bool,
    only: Option<&[PathBuf]>,
) -> Result<()> {
    let (tree, mut index, odb) =
        (repository.find_commit(commit)?.tree()?, repository.index()?, repository.odb()?);
    if index.is_empty() {
        // Or the files that are written before a `.gitattributes` would be written without it.
        index.read_tree(&tree)?;
        index.write()?;
    }
    let how = |only: Option<&[PathBuf]>| {
        let mut how = git2::build::CheckoutBuilder::new();
        how.force().remove_untracked(removes_untracked).disable_pathspec_match(true);
        only.into_iter().flatten().for_each(|path| _ = how.path(path));
        how
    };
    // libgit2 tells of every file before it writes the first.
    let (has_large_file, mut unless_large) = (std::cell::Cell::new(false), how(only));
    unless_large.notify_on(git2::CheckoutNotificationType::UPDATED).notify(|_, _, _, target, _| {
        has_large_file.set(target.is_some_and(|file| muster_common::git::large::is_large(&odb, file.id())));
        !has_large_file.get()
    });
    match only
        .is_none_or(|only| !only.is_empty())
        .then(|| repository.checkout_tree(tree.as_object(), Some(&mut unless_large)))
    {
        _ if has_large_file.get() => super::large_files::check_out(repository, &tree, how(None))?,
        written => written.transpose().map(drop)?,
    }
    if only.is_none() {
        // Otherwise the next write would compare the newest files with their blobs.
        date_after_files(&repository.path().join("index"), &index)?;
        index.read(true)?;
    }
    // The index then knows the commit's trees, so that a collection writes only those that change.
    if index.write_tree_to(repository) != Ok(tree.id()) {
        index.read_tree(&tree)?;
    }
    Ok(())
}

fn shown(path: &Path) -> String {
    quoted(&path.to_string_lossy())
}

/// Those that an earlier checkout made in this tree, and that are not among `kept`.
fn remove_other_submodules(module: &Module, repository: &Repository, kept: &[Submodule]) -> Result<()> {
    for entry in repository.index()?.iter().filter(|entry| entry.mode == SUBMODULE_MODE) {
        let path = Path::new(OsStr::from_bytes(&entry.path));
        let gone = module.inner(path);
        if gone.git_folder.exists() && !kept.iter().any(|submodule| submodule.path == path) {
            if let Some(tree) = history::without_links(&module.tree, path) {
                crate::base::remove::untrusted(&tree)?;
                // libgit2 cannot turn a submodule whose folder is gone into plain files.
                fs::create_dir(tree)?;
            }
            fs::remove_dir_all(gone.git_folder)?;
        }
    }
    Ok(())
}

/// A file that is as new as the index has to be read again, and one whose line endings are not as its attributes
/// say then looks changed.
pub(super) fn date_after_files(file: &Path, index: &git2::Index) -> Result<()> {
    let newest =
        index.iter().map(|entry| (entry.ctime.seconds().into(), entry.ctime.nanoseconds().into())).max();
    crate::workspace::copy::date_after(file, newest)
}

fn note_conversions(repository: &Repository, done: &mut CheckedOut) -> Result<()> {
    for entry in repository.index()?.iter() {
        if entry.mode != SUBMODULE_MODE && entry.path.ends_with(b".gitattributes") {
            let attributes = String::from_utf8_lossy(repository.find_blob(entry.id)?.content()).into_owned();
            for word in attributes
                .lines()
                .filter(|line| !line.trim_start().starts_with('#'))
                .flat_map(str::split_whitespace)
            {
                done.has_encodings |= word.starts_with("working-tree-encoding=");
                done.has_filters |= word.starts_with("filter=") && word != "filter=lfs";
            }
        }
    }
    Ok(())
}
