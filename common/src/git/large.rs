//! Reads a large blob in pieces. libgit2 reads any object whole.

use super::pack_file::{self, PackIndex};
use anyhow::Result;
use flate2::bufread::ZlibDecoder;
use git2::{ObjectType, Odb, Oid, Repository};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

/// No pack that Muster builds has a delta for a larger blob.
pub const MIN_SIZE: u64 = 16 << 20;

pub fn is_large(odb: &Odb<'_>, id: Oid) -> bool {
    odb.read_header(id).is_ok_and(|(size, kind)| kind == ObjectType::Blob && size as u64 > MIN_SIZE)
}

/// Its own `objects` folder, and those that it borrows from. The repository must be Muster's own.
pub fn folders_of(repository: &Repository) -> Vec<PathBuf> {
    let own = repository.path().join("objects");
    let borrowed = std::fs::read_to_string(own.join("info/alternates")).unwrap_or_default();
    borrowed.lines().map(PathBuf::from).chain([own]).collect()
}

/// The blob's content. `folders` are those of `odb`. A delta, which somebody's git may have made, is read whole.
pub fn read(odb: &Odb<'_>, folders: &[PathBuf], id: Oid) -> Result<impl Read + use<>> {
    let streamed = folders.iter().find_map(|folder| loose(folder, id).or_else(|| packed(folder, id)));
    let content = match streamed {
        Some(content) => content,
        None => Box::new(std::io::Cursor::new(odb.read(id)?.data().to_vec())),
    };
    Ok(content.take(odb.read_header(id)?.0 as u64))
}

fn loose(folder: &Path, id: Oid) -> Option<Box<dyn Read>> {
    let name = id.to_string();
    let mut content = BufReader::new(ZlibDecoder::new(BufReader::new(
        File::open(folder.join(&name[..2]).join(&name[2..])).ok()?,
    )));
    content.skip_until(0).ok()?;
    Some(Box::new(content))
}

fn packed(folder: &Path, id: Oid) -> Option<Box<dyn Read>> {
    pack_file::indexes_in(folder).into_iter().find_map(|index| {
        let offset = PackIndex::open(&index).ok()?.offset_of(id).ok()??;
        let (mut pack, mut byte) =
            (BufReader::with_capacity(1 << 16, File::open(index.with_extension("pack")).ok()?), [0]);
        pack.seek(SeekFrom::Start(offset)).and_then(|_| pack.read_exact(&mut byte)).ok()?;
        (byte[0] >> 4 & 7 == pack_file::BLOB).then_some(())?;
        while byte[0] & 0x80 != 0 {
            pack.read_exact(&mut byte).ok()?;
        }
        Some(Box::new(ZlibDecoder::new(pack)) as Box<dyn Read>)
    })
}
