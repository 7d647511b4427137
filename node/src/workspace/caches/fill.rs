//! Makes a copy of a saved cache, out of a used copy as far as that goes.
//!
//! Nothing is cleaned. The new copy starts empty, and a file or a whole folder moves over only once it has proved to be
//! what the cache holds. So whatever a job may have left, none of it comes along.

use super::listing::{self, BATCH, Entry, Listing};
use crate::base::parallel;
use crate::workspace::copy::{self, Time};
use anyhow::{Context, Result};
use muster_common::base::text::quoted;
use serde::{Deserialize, Serialize};
use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

#[cfg(target_os = "linux")]
const KEEPS_ACCESS_TIME: i32 = libc::O_NOATIME;
#[cfg(not(target_os = "linux"))]
const KEEPS_ACCESS_TIME: i32 = 0;

/// Where a copy of a cache is, or is to be.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CopyPlace {
    pub job: PathBuf,
    pub marks: PathBuf,
}

/// What is known of an entry of a used copy that may move over.
#[derive(Clone, Copy)]
struct Pristine {
    mark: u64,
    /// Its access time would tell the next job what this one has read.
    was_read: bool,
}

/// Some calls change a file's content and none of its times, so the content is compared too.
fn has_same_content(one: &Path, other: &Path, found: &Metadata) -> std::io::Result<bool> {
    let open =
        |path| File::options().read(true).custom_flags(KEEPS_ACCESS_TIME | libc::O_NOFOLLOW).open(path);
    let (mut one, mut other, mut left) = (open(one)?, open(other)?, found.len() as usize);
    let mut pieces = [(); 2].map(|()| vec![0; left.min(256 << 10)]);
    while left > 0 {
        let [ours, theirs] = pieces.each_mut().map(|piece| &mut piece[..left.min(256 << 10)]);
        one.read_exact(ours).and_then(|()| other.read_exact(theirs))?;
        if ours != theirs {
            return Ok(false);
        }
        left -= ours.len();
    }
    Ok(other.read(&mut [0])? == 0)
}

fn pristine_entries(listing: &Listing, saved: &Path, used: &CopyPlace) -> Vec<Option<Pristine>> {
    let mut found = listing.survey(&used.job, &used.marks, |entry, found| {
        let is_same = || {
            has_same_content(&used.job.join(entry.path()), &saved.join(entry.path()), found).unwrap_or(false)
        };
        let was_read = KEEPS_ACCESS_TIME == 0 || (found.atime(), found.atime_nsec()) != entry.time();
        (!found.is_file() || is_same()).then(|| Pristine { mark: entry.mark(found), was_read })
    });
    // The names of one file move together or not at all.
    let lacking =
        listing.entries.iter().zip(&found).filter(|(entry, found)| found.is_none() && entry.link_group != 0);
    let broken: HashSet<_> = lacking.map(|(entry, _)| entry.link_group).collect();
    for (entry, found) in listing.entries.iter().zip(&mut found) {
        found.take_if(|_| broken.contains(&entry.link_group));
    }
    found
}

/// `roots` are the cached folders that the copy is to have.
pub(crate) fn fill(
    cache: &Path,
    roots: Option<&[PathBuf]>,
    new: &CopyPlace,
    used: Option<&CopyPlace>,
) -> Result<()> {
    let (listing, saved) = (Listing::of(cache)?, listing::files_in(cache));
    let mut kept = used
        .map_or_else(|| vec![None; listing.entries.len()], |used| pristine_entries(&listing, &saved, used));
    let (whole, mut wanted, mut to_copy) = (listing.wholly_found(&kept), Vec::new(), Vec::new());
    for root in listing.children(None) {
        let path = listing.entries[root].path();
        if roots.is_none_or(|roots| roots.iter().any(|wanted| wanted == path)) {
            new.job.join(path).parent().into_iter().try_for_each(fs::create_dir_all)?;
            wanted.extend(listing.span(root));
        }
    }
    let (mut moved_until, mut moved_names, mut first_names, mut to_link) =
        (0, HashMap::new(), HashMap::new(), Vec::new());
    for &index in &wanted {
        if index < moved_until {
            continue;
        }
        let (entry, place) = (&listing.entries[index], new.job.join(listing.entries[index].path()));
        // Once one name of a file has been copied, the others must be names of that copy.
        let may_move = whole[index]
            && listing.entries[listing.span(index)]
                .iter()
                .all(|inner| inner.link_group == 0 || !first_names.contains_key(&inner.link_group));
        kept[index] = None;
        if used.is_some_and(|used| may_move && fs::rename(used.job.join(entry.path()), &place).is_ok()) {
            moved_until = listing.span(index).end;
            let linked = listing.entries[listing.span(index)].iter().filter(|inner| inner.link_group != 0);
            moved_names.extend(linked.map(|inner| (inner.link_group, inner.path())));
        } else if entry.is_folder() {
            fs::create_dir(&place)?;
        } else if let Some(first) = first_names.get(&entry.link_group).or(moved_names.get(&entry.link_group))
        {
            to_link.push((new.job.join(first), place));
        } else {
            first_names.extend((entry.link_group != 0).then_some((entry.link_group, entry.path())));
            to_copy.push(entry);
        }
    }
    let copy_one = |entry: &&Entry| {
        copy::file(&saved.join(entry.path()), &new.job.join(entry.path()), entry.is_link(), entry.time())
            .with_context(|| quoted(&entry.path().to_string_lossy()))
    };
    parallel::map(&to_copy, BATCH, copy_one).into_iter().collect::<Result<()>>()?;
    to_link.iter().try_for_each(|(first, other)| fs::hard_link(first, other))?;

    for (entry, kept) in listing.entries.iter().zip(&mut kept) {
        kept.take_if(|kept| kept.was_read || entry.link_group != 0);
    }
    let date = |index: &usize| match (&listing.entries[*index], kept[*index]) {
        (_, Some(_)) => Ok(()),
        (entry, None) if entry.is_folder() => {
            copy::close_folder(&new.job.join(entry.path()), entry.mode, entry.time())
        }
        (entry, None) => copy::set_modified(&new.job.join(entry.path()), entry.time()),
    };
    parallel::map(&wanted, BATCH, date).into_iter().collect::<std::io::Result<()>>()?;
    let mark = |index: &usize| match (&listing.entries[*index], kept[*index]) {
        (_, Some(kept)) => Ok((kept.mark, Time::default())),
        (entry, None) => new
            .job
            .join(entry.path())
            .symlink_metadata()
            .map(|found| (entry.mark(&found), copy::changed(&found))),
    };
    let (marks, times): (Vec<_>, Vec<_>) =
        parallel::map(&wanted, BATCH, mark).into_iter().collect::<std::io::Result<_>>()?;
    listing::write_marks(&new.marks, marks)?;
    copy::date_after(&new.marks, times.into_iter().max())
}

/// Moves a copy that is up to date, and that no job has had, into a job's folder.
pub(crate) fn move_in(spare: &CopyPlace, roots: &[PathBuf], new: &CopyPlace) -> Result<()> {
    for root in roots.iter().filter(|root| spare.job.join(root).exists()) {
        let (from, to) = (spare.job.join(root), new.job.join(root));
        let found = from.symlink_metadata()?;
        to.parent().into_iter().try_for_each(fs::create_dir_all)?;
        // Only a folder that may be written to can move.
        copy::close_folder(&from, 0o700, copy::modified(&found))?;
        fs::rename(from, &to)?;
        copy::close_folder(&to, found.mode(), copy::modified(&found))?;
    }
    Ok(fs::rename(&spare.marks, &new.marks)?)
}
