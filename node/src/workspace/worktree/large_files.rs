//! Checks out files that are too large to be read into memory, which is how libgit2 writes any file.

use super::{files, history};
use anyhow::{Context, Result};
use git2::build::{CheckoutBuilder, TreeUpdateBuilder};
use git2::{AttrCheckFlags, AttrValue, FileMode, Oid, Repository, Tree, TreeWalkMode, TreeWalkResult};
use muster_common::git::large;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

/// Those of the tree, each with its blob and its mode.
pub(super) fn of(repository: &Repository, tree: &Tree<'_>) -> Result<Vec<(PathBuf, Oid, FileMode)>> {
    let (odb, mut found) = (repository.odb()?, Vec::new());
    tree.walk(TreeWalkMode::PreOrder, |folder, entry| {
        let mode = [FileMode::Blob, FileMode::BlobExecutable]
            .into_iter()
            .find(|mode| i32::from(*mode) == entry.filemode());
        if let Some((name, mode)) = entry.name().zip(mode).filter(|_| large::is_large(&odb, entry.id())) {
            found.push((Path::new(folder).join(name), entry.id(), mode));
        }
        TreeWalkResult::Ok
    })?;
    Ok(found)
}

/// Has libgit2 write each as an empty file, with all its checks of the path, and then streams the content into that.
pub(super) fn check_out(
    repository: &Repository,
    tree: &Tree<'_>,
    mut how: CheckoutBuilder<'_>,
) -> Result<()> {
    let (large_files, empty, mut emptied) =
        (of(repository, tree)?, repository.blob(b"")?, TreeUpdateBuilder::new());
    large_files.iter().for_each(|(path, _, mode)| _ = emptied.upsert(path, empty, *mode));
    repository.checkout_tree(
        repository.find_tree(emptied.create_updated(repository, tree)?)?.as_object(),
        Some(&mut how),
    )?;

    let (top, mut index) = (repository.workdir().context("it has no tree")?, repository.index()?);
    for (path, id, _) in &large_files {
        let attribute = |name| {
            repository.get_attr(path, name, AttrCheckFlags::FILE_THEN_INDEX).map(AttrValue::from_string)
        };
        if attribute("eol")? == AttrValue::String("crlf") || attribute("ident")? == AttrValue::True {
            repository.checkout_tree(
                tree.as_object(),
                Some(CheckoutBuilder::new().force().disable_pathspec_match(true).path(path)),
            )?;
            continue;
        }
        let place = history::without_links(top, path).context("a link is in the place of a large file")?;
        std::io::copy(
            &mut large::read(&repository.odb()?, &large::folders_of(repository), *id)?,
            &mut File::create(&place)?,
        )?;
        let mut entry = index.get_path(path, 0).context("a large file is not in the index")?;
        entry.id = *id;
        files::note_status(&mut entry, &place.metadata()?);
        index.add(&entry)?;
    }
    Ok(())
}

/// Whether git would store the file as it is. libgit2 finds that out only once it has read all of it.
pub(super) fn is_left_alone(repository: &Repository, path: &Path, on_disk: &Path) -> Result<bool> {
    let attribute =
        |name| repository.get_attr(path, name, AttrCheckFlags::FILE_THEN_INDEX).map(AttrValue::from_string);
    let mut start = Vec::new();
    File::open(on_disk)?.take(8000).read_to_end(&mut start)?;
    Ok(attribute("text")? == AttrValue::String("auto")
        && attribute("ident")? != AttrValue::True
        && start.contains(&0))
}
