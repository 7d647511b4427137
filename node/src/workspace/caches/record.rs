//! Saves a cache. Only what differs from the cache that the tree started with is copied, while the job waits. The rest
//! is linked from that one afterwards.

use super::listing::{self, BATCH, Entry, Listing};
use crate::base::parallel;
use crate::workspace::copy;
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use muster_common::base::text::quoted;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

#[derive(Serialize, Deserialize)]
pub(crate) struct Recording {
    /// The cache that the tree started with.
    pub earlier: Option<PathBuf>,
    /// Those of the tree's copy of it. An overlay has none.
    pub marks: Option<PathBuf>,
    pub to: PathBuf,
    pub most_bytes: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Recorded {
    pub bytes: u64,
    pub entries: u32,
    /// Whether it equals the earlier one, in which case nothing was written.
    pub is_same: bool,
}

enum Visit {
    /// With its place in the earlier listing.
    Enter(PathBuf, Option<usize>),
    /// A folder's places in the new listing and in the earlier one.
    Leave(usize, Option<usize>),
}

/// In an overlay, what a step has not touched is the saved file itself, and a folder is touched if anything in it is.
fn is_untouched_in_overlay(earlier: &Listing, index: usize, saved: &Path, found: &Metadata) -> bool {
    let status = |file: &Metadata| (file.ino(), file.len(), copy::modified(file), copy::changed(file));
    // A file with several names may have been written through one that lies in another folder.
    earlier.entries[earlier.span(index)][1..].iter().all(|inner| inner.link_group == 0)
        && saved
            .join(earlier.entries[index].path())
            .symlink_metadata()
            .is_ok_and(|saved| status(&saved) == status(found))
}

impl Recording {
    /// `roots` are the cached folders, from `job`. `admit` sees each file that is copied.
    pub(crate) fn run(
        &self,
        job: &Path,
        roots: &[PathBuf],
        admit: impl Fn(&Path) -> Result<()> + Sync,
    ) -> Result<Recorded> {
        let earlier = self.earlier.as_deref().map(Listing::of).transpose()?.unwrap_or_default();
        let (saved, files) =
            (listing::files_in(self.earlier.as_ref().unwrap_or(&self.to)), listing::files_in(&self.to));
        let whole = self
            .marks
            .as_ref()
            .map(|marks| earlier.wholly_found(&earlier.survey(job, marks, |_, _| Some(()))));
        let children = |folder| {
            HashMap::<_, _>::from_iter(
                earlier.children(folder).map(|index| (earlier.entries[index].path(), index)),
            )
        };
        let (version, mut new, mut changed) = (listing::digest(&self.to), Listing::default(), Vec::new());

        let (known, is_folder) = (children(None), |root: &&PathBuf| {
            job.join(root).symlink_metadata().is_ok_and(|found| found.is_dir())
        });
        let mut pending = Vec::from_iter(
            roots
                .iter()
                .filter(is_folder)
                .map(|root| Visit::Enter(root.clone(), known.get(&**root).copied())),
        );
        while let Some(visit) = pending.pop() {
            let (path, listed) = match visit {
                Visit::Enter(path, listed) => (path, listed),
                Visit::Leave(index, listed) => {
                    new.entries[index].descendants = (new.entries.len() - index - 1) as u32;
                    let before =
                        &earlier.entries[listed.map(|listed| earlier.span(listed)).unwrap_or_default()];
                    if let Some((folder, inner)) = before.split_first()
                        && *folder == (Entry { version: folder.version, ..new.entries[index].clone() })
                        && *inner == new.entries[index + 1..]
                    {
                        new.entries[index].version = folder.version;
                    }
                    continue;
                }
            };
            let shown = || quoted(&path.to_string_lossy());
            let found = job.join(&path).symlink_metadata().with_context(shown)?;
            let is_untouched = |index: &usize| match &whole {
                Some(whole) => whole[*index],
                None => is_untouched_in_overlay(&earlier, *index, &saved, &found),
            };
            if let Some(index) = listed.filter(is_untouched) {
                new.entries.extend_from_slice(&earlier.entries[earlier.span(index)]);
                continue;
            } else if found.is_dir() {
                let inner = fs::read_dir(job.join(&path))
                    .and_then(|inner| inner.map(|entry| Ok(path.join(entry?.file_name()))).collect());
                let (mut inner, known): (Vec<_>, _) = (
                    inner.with_context(shown)?,
                    listed.map(|index| children(Some(index))).unwrap_or_default(),
                );
                inner.sort_unstable();
                pending.push(Visit::Leave(new.entries.len(), listed));
                pending.extend(
                    inner.into_iter().map(|path| Visit::Enter(path.clone(), known.get(&*path).copied())),
                );
            } else if found.is_file() || found.is_symlink() {
                changed.push(new.entries.len());
            } else {
                continue;
            }
            let has_other_names = found.is_file() && found.nlink() > 1;
            new.entries.push(Entry {
                path: path.as_os_str().as_bytes().to_vec(),
                mode: found.mode(),
                seconds: found.mtime(),
                nanoseconds: found.mtime_nsec(),
                room: copy::room(&found),
                version,
                link_group: if has_other_names { listing::digest((version, found.ino())) } else { 0 },
                descendants: 0,
            });
        }

        // A file that has lost a name may have it elsewhere now, in a folder that was renamed, so all its names are copied.
        let mut lost = HashMap::<_, i64>::new();
        for (entry, count) in earlier
            .entries
            .iter()
            .zip(std::iter::repeat(1))
            .chain(new.entries.iter().zip(std::iter::repeat(-1)))
        {
            if entry.link_group != 0 {
                *lost.entry(entry.link_group).or_default() += count;
            }
        }
        for (index, entry) in
            new.entries.iter_mut().enumerate().filter(|(_, entry)| lost.get(&entry.link_group) > Some(&0))
        {
            (entry.version, entry.link_group) =
                (version, listing::digest((version, job.join(entry.path()).symlink_metadata()?.ino())));
            changed.push(index);
        }

        let mut groups = HashSet::new();
        let first_names =
            new.entries.iter().filter(|entry| entry.link_group == 0 || groups.insert(entry.link_group));
        let bytes = first_names.map(|entry| entry.room).sum();
        ensure!(
            bytes <= self.most_bytes,
            "with it they exceed the node's `cache_size` of {}",
            ByteSize(self.most_bytes)
        );
        let is_same = self.earlier.is_some() && new == earlier;
        if !is_same {
            copy_entries(changed.into_iter().map(|index| &new.entries[index]), job, &files, admit)?;
            new.write(&self.to)?;
        }
        Ok(Recorded { bytes, entries: new.entries.len() as u32, is_same })
    }
}

fn copy_entries<'a>(
    entries: impl Iterator<Item = &'a Entry>,
    job: &Path,
    to: &Path,
    admit: impl Fn(&Path) -> Result<()> + Sync,
) -> Result<()> {
    let (mut first_names, mut to_copy, mut to_link, mut folder) =
        (HashMap::new(), Vec::new(), Vec::new(), None);
    for entry in entries {
        if std::mem::replace(&mut folder, entry.path().parent()) != folder {
            folder.iter().try_for_each(|folder| fs::create_dir_all(to.join(folder)))?;
        }
        match *first_names.entry(entry.link_group).or_insert(entry.path()) {
            first if entry.link_group != 0 && first != entry.path() => {
                to_link.push((to.join(first), to.join(entry.path())))
            }
            _ => to_copy.push(entry),
        }
    }
    let copy_one = |entry: &&Entry| {
        let from = job.join(entry.path());
        let admitted = if entry.is_link() { Ok(()) } else { admit(&from) };
        let copied = admitted
            .and_then(|()| Ok(copy::file(&from, &to.join(entry.path()), entry.is_link(), entry.time())?));
        copied.with_context(|| quoted(&from.file_name().unwrap_or_default().to_string_lossy()))
    };
    parallel::map(&to_copy, BATCH, copy_one).into_iter().collect::<Result<()>>()?;
    Ok(to_link.iter().try_for_each(|(first, other)| fs::hard_link(first, other))?)
}

/// Gives a cache that has been recorded all that it has in common with the earlier one.
pub(super) fn complete(cache: &Path, earlier: Option<&Path>) -> Result<()> {
    let (listing, files, version) = (Listing::of(cache)?, listing::files_in(cache), listing::digest(cache));
    let (folders, others): (Vec<_>, Vec<_>) = listing.entries.iter().partition(|entry| entry.is_folder());
    fs::create_dir_all(&files)?;
    folders.iter().try_for_each(|folder| fs::create_dir_all(files.join(folder.path())))?;
    if let Some(saved) = earlier.map(listing::files_in) {
        let unchanged = Vec::from_iter(others.into_iter().filter(|entry| entry.version != version));
        // Unlike the standard library on a Mac, this never follows a symbolic link.
        let link = |entry: &&Entry| {
            use rustix::fs::{AtFlags, CWD, linkat};
            linkat(CWD, saved.join(entry.path()), CWD, files.join(entry.path()), AtFlags::empty())
        };
        parallel::map(&unchanged, BATCH, link).into_iter().collect::<Result<(), _>>()?;
    }
    Ok(folders
        .iter()
        .rev()
        .try_for_each(|folder| copy::close_folder(&files.join(folder.path()), folder.mode, folder.time()))?)
}
