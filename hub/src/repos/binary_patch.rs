//! A binary file's part of a patch, as `git apply` takes it. libgit2 would hold five copies of the file to write it.

use flate2::Compression;
use flate2::read::ZlibEncoder;
use git2::{DiffDelta, Repository};
use std::io::Read;

const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line's first character is its number of bytes, counted from 1.
const LINE_LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// Writes the new content, and then the old one for `git apply --reverse`.
pub(super) fn write(
    repository: &Repository,
    delta: &DiffDelta<'_>,
    mut out: impl FnMut(&[u8]) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    out(b"GIT binary patch\n")?;
    for file in [delta.new_file(), delta.old_file()] {
        let blob = if file.exists() { Some(repository.find_blob(file.id())?) } else { None };
        let content = blob.as_ref().map_or(&[][..], |blob| blob.content());
        out(format!("literal {}\n", content.len()).as_bytes())?;
        let (mut deflated, mut piece) = (ZlibEncoder::new(content, Compression::fast()), Vec::new());
        while deflated.by_ref().take(LINE_LENGTHS.len() as u64 * 1000).read_to_end(&mut piece)? > 0 {
            out(&encode(&piece))?;
            piece.clear();
        }
        out(b"\n")?;
    }
    Ok(())
}

fn encode(bytes: &[u8]) -> Vec<u8> {
    let mut text = Vec::new();
    for line in bytes.chunks(LINE_LENGTHS.len()) {
        text.push(LINE_LENGTHS[line.len() - 1]);
        for group in line.chunks(4) {
            let mut padded = [0; 4];
            padded[..group.len()].copy_from_slice(group);
            let number = u32::from_be_bytes(padded);
            text.extend([4, 3, 2, 1, 0].map(|place| BASE85[(number / 85_u32.pow(place) % 85) as usize]));
        }
        text.push(b'\n');
    }
    text
}
