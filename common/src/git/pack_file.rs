//! The parts of git's pack format that libgit2 gives no way to.

use anyhow::{Result, ensure};
use git2::Oid;
use ring::digest;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

const HEADER: u64 = 12;
const ID: u64 = 20;
pub(super) const BLOB: u8 = 3;
/// A version and a table of 256 counts come before the ids in an index.
const IDS_START: u64 = 8 + 256 * 4;

fn bytes_at<const N: usize>(file: &File, offset: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).map(|()| bytes)
}

fn number_at(file: &File, offset: u64) -> io::Result<u64> {
    Ok(u32::from_be_bytes(bytes_at(file, offset)?).into())
}

/// The index files in an `objects` folder.
pub fn indexes_in(objects: &Path) -> Vec<PathBuf> {
    let files =
        std::fs::read_dir(objects.join("pack")).into_iter().flatten().flatten().map(|entry| entry.path());
    files.filter(|file| file.extension().is_some_and(|extension| extension == "idx")).collect()
}

pub(super) struct PackIndex {
    file: File,
    count: u64,
}

impl PackIndex {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        ensure!(bytes_at(&file, 0)? == *b"\xfftOc\0\0\0\x02", "a pack's index is not of version 2");
        Ok(Self { count: number_at(&file, IDS_START - 4)?, file })
    }

    pub(super) fn ids(&self) -> Result<Vec<Oid>> {
        let mut bytes = vec![0; (self.count * ID) as usize];
        self.file.read_exact_at(&mut bytes, IDS_START)?;
        Ok(bytes.chunks(ID as usize).map(Oid::from_bytes).collect::<Result<_, _>>()?)
    }

    /// Where the object starts in the pack.
    pub(super) fn offset_of(&self, id: Oid) -> io::Result<Option<u64>> {
        let (mut low, mut high, offsets) = (0, self.count, IDS_START + self.count * (ID + 4));
        while low < high {
            let middle = low.midpoint(high);
            match bytes_at::<20>(&self.file, IDS_START + middle * ID)?[..].cmp(id.as_bytes()) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Greater => high = middle,
                // An offset with its top bit set is a place in a further table, of longer ones.
                std::cmp::Ordering::Equal => {
                    return Ok(Some(match number_at(&self.file, offsets + middle * 4)? {
                        short @ ..0x8000_0000 => short,
                        place => u64::from_be_bytes(bytes_at(
                            &self.file,
                            offsets + self.count * 4 + (place & 0x7fff_ffff) * 8,
                        )?),
                    }));
                }
            }
        }
        Ok(None)
    }
}

/// Adds entries to a whole pack. The file must be open for reading too.
pub struct Appender<'a> {
    file: &'a File,
    count: u64,
}

impl<'a> Appender<'a> {
    pub fn to(mut file: &'a File) -> Result<Self> {
        file.set_len(file.metadata()?.len().saturating_sub(ID))?;
        file.seek(SeekFrom::End(0))?;
        Ok(Self { file, count: number_at(file, 8)? })
    }

    pub(super) fn add_blob(&mut self, size: u64, mut content: impl Read) -> Result<()> {
        // The kind and four bits of the size come first, and then seven bits in each byte.
        let (mut header, mut rest) = (vec![BLOB << 4 | (size & 15) as u8], size >> 4);
        while rest > 0 {
            header.last_mut().into_iter().for_each(|byte| *byte |= 0x80);
            header.push((rest & 0x7f) as u8);
            rest >>= 7;
        }
        self.file.write_all(&header)?;
        let mut deflated = flate2::write::ZlibEncoder::new(self.file, flate2::Compression::fast());
        ensure!(io::copy(&mut content, &mut deflated)? == size, "a large file is damaged");
        self.count += 1;
        Ok(deflated.finish().map(drop)?)
    }

    /// A delta names its base by its id or by a distance, so entries can move together.
    pub fn add_pack(&mut self, mut other: File) -> Result<()> {
        self.count += number_at(&other, 8)?;
        let length = other.metadata()?.len().saturating_sub(HEADER + ID);
        other.seek(SeekFrom::Start(HEADER))?;
        Ok(io::copy(&mut other.take(length), &mut self.file).map(drop)?)
    }

    pub fn finish(mut self) -> Result<()> {
        self.file.write_all_at(&u32::try_from(self.count)?.to_be_bytes(), 8)?;
        self.file.rewind()?;
        let (mut sum, mut piece) =
            (digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY), vec![0; super::transfer::PIECE]);
        while let length @ 1.. = self.file.read(&mut piece)? {
            sum.update(&piece[..length]);
        }
        Ok(self.file.write_all(sum.finish().as_ref())?)
    }
}
