//! The list of a saved cache's files, and the marks that say which files of a copy are still those.

use crate::base::parallel;
use crate::workspace::copy::{self, Time};
use anyhow::Result;
use prost::Message;
use std::ffi::OsStr;
use std::fs::{self, Metadata};
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const KIND: u32 = 0o170000;
const FOLDER: u32 = 0o040000;
const LINK: u32 = 0o120000;
pub(super) const BATCH: usize = 256;

/// In a cache's folder. It is laid out as a job's folder is, with `tree` and `home`.
pub(super) fn files_in(cache: &Path) -> PathBuf {
    cache.join("files")
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Entry {
    /// From the job's folder.
    #[prost(bytes, tag = 1)]
    pub path: Vec<u8>,
    #[prost(uint32, tag = 2)]
    pub mode: u32,
    #[prost(int64, tag = 3)]
    pub seconds: i64,
    #[prost(int64, tag = 4)]
    pub nanoseconds: i64,
    #[prost(uint64, tag = 5)]
    pub room: u64,
    /// That of the save in which it last changed.
    #[prost(fixed64, tag = 6)]
    pub version: u64,
    /// The same for all the names of one file, and 0 if it has only this one.
    #[prost(fixed64, tag = 7)]
    pub link_group: u64,
    #[prost(uint32, tag = 8)]
    pub descendants: u32,
}

impl Entry {
    pub(super) fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.path))
    }

    pub(super) fn time(&self) -> Time {
        (self.seconds, self.nanoseconds)
    }

    pub(super) fn is_folder(&self) -> bool {
        self.mode & KIND == FOLDER
    }

    pub(super) fn is_link(&self) -> bool {
        self.mode & KIND == LINK
    }

    /// A job can set a file's other times, and not its change time.
    pub(super) fn mark(&self, found: &Metadata) -> u64 {
        digest((&self.path, self.version, found.ino(), copy::changed(found)))
    }
}

pub(super) fn digest(value: impl Hash) -> u64 {
    let mut hasher = std::hash::DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Each folder is followed by all that is in it. This is a stored format.
#[derive(PartialEq, Message)]
pub(super) struct Listing {
    #[prost(message, repeated, tag = 1)]
    pub entries: Vec<Entry>,
}

impl Listing {
    pub(super) fn of(cache: &Path) -> Result<Self> {
        Ok(Self::decode(&*fs::read(cache.join("listing"))?)?)
    }

    pub(super) fn write(&self, cache: &Path) -> Result<()> {
        Ok(fs::write(cache.join("listing"), self.encode_to_vec())?)
    }

    /// The entry with all that is in it.
    pub(super) fn span(&self, index: usize) -> Range<usize> {
        index..index + 1 + self.entries[index].descendants as usize
    }

    /// The entries directly in a folder, or else the cached folders themselves.
    pub(super) fn children(&self, folder: Option<usize>) -> impl Iterator<Item = usize> {
        let Range { start, end } =
            folder.map_or(0..self.entries.len(), |index| index + 1..self.span(index).end);
        let next = move |index: &usize| Some(self.span(*index).end).filter(|next| *next < end);
        std::iter::successors(Some(start).filter(|start| *start < end), next)
    }

    /// The status of each entry in a copy, if it has not changed since its marks were written, and `holds` for it.
    pub(super) fn survey<T: Send>(
        &self,
        job: &Path,
        marks: &Path,
        holds: impl Fn(&Entry, &Metadata) -> Option<T> + Sync,
    ) -> Vec<Option<T>> {
        let marks = fs::read(marks).unwrap_or_default();
        let marks: Vec<_> = marks.as_chunks().0.iter().map(|mark| u64::from_le_bytes(*mark)).collect();
        parallel::map(&self.entries, BATCH, |entry| {
            let found = job.join(entry.path()).symlink_metadata().ok()?;
            marks.binary_search(&entry.mark(&found)).ok().and_then(|_| holds(entry, &found))
        })
    }

    /// For each entry, whether it and all that is in it have been found.
    pub(super) fn wholly_found<T>(&self, found: &[Option<T>]) -> Vec<bool> {
        let (mut whole, mut next_missing) = (vec![false; found.len()], found.len());
        for index in (0..found.len()).rev() {
            next_missing = if found[index].is_none() { index } else { next_missing };
            whole[index] = next_missing >= self.span(index).end;
        }
        whole
    }
}

pub(super) fn write_marks(file: &Path, mut marks: Vec<u64>) -> Result<()> {
    marks.sort_unstable();
    Ok(fs::write(file, Vec::from_iter(marks.into_iter().flat_map(u64::to_le_bytes)))?)
}
