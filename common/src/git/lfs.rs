//! Git LFS: the pointers that commits hold, and the objects that they stand for. An object is only ever streamed.

use super::program::Git;
use super::transfer::{self, Incoming, PIECE};
use crate::base::ids::{CommitId, LfsId};
use anyhow::{Result, ensure};
use git2::{AttrCheckFlags, Oid, Repository};
use muster_proto::v1::LfsChunk;
use ring::digest;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use tempfile::TempPath;
use tokio::io::AsyncRead;
use tokio_stream::{Stream, StreamExt};

const MAX_POINTER: usize = 1024;
pub const MAX_OBJECTS_IN_A_REQUEST: usize = 1000;
const VERSION: &str = "version https://git-lfs.github.com/spec/v1";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pointer {
    pub object: LfsId,
    pub size: u64,
}

impl Pointer {
    /// `None` also for one with extensions, whose object only that extension's program can read.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let text = str::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_POINTER)?;
        let [VERSION, object, size] = text.trim().lines().collect::<Vec<_>>()[..] else { return None };
        Some(Self {
            object: object.strip_prefix("oid sha256:")?.parse().ok()?,
            size: size.strip_prefix("size ")?.parse::<u64>().ok().filter(|size| *size > 0)?,
        })
    }

    pub fn in_blob(repository: &Repository, id: Oid) -> Result<Option<Self>> {
        let (size, kind) = repository.odb()?.read_header(id)?;
        if kind != git2::ObjectType::Blob || size > MAX_POINTER {
            return Ok(None);
        }
        Ok(Self::parse(repository.find_blob(id)?.content()))
    }

    pub fn in_file(path: &Path) -> io::Result<Option<Self>> {
        let mut start = Vec::new();
        std::fs::File::open(path)?.take(MAX_POINTER as u64 + 1).read_to_end(&mut start)?;
        Ok(Self::parse(&start))
    }

    /// The pointer for what is copied.
    pub fn copying(mut from: impl Read, mut to: impl Write) -> Result<Self> {
        let (mut hash, mut size, mut piece) = (digest::Context::new(&digest::SHA256), 0, vec![0; PIECE]);
        loop {
            let length = from.read(&mut piece)?;
            if length == 0 {
                return Ok(Self { object: hex::encode(hash.finish()).try_into()?, size });
            }
            hash.update(&piece[..length]);
            to.write_all(&piece[..length])?;
            size += length as u64;
        }
    }

    pub fn text(&self) -> String {
        format!("{VERSION}\noid sha256:{}\nsize {}\n", self.object, self.size)
    }
}

pub fn is_tracked(repository: &Repository, path: &Path, flags: AttrCheckFlags) -> Result<bool> {
    Ok(repository.get_attr_bytes(path, "filter", flags | AttrCheckFlags::NO_SYSTEM)? == Some(&b"lfs"[..]))
}

/// Where git-lfs keeps an object, from the top of its store.
pub fn place(object: &LfsId) -> PathBuf {
    let name = object.as_str();
    ["objects", &name[..2], &name[2..4], name].iter().collect()
}

/// The store of a person's repository.
pub async fn store_of(git: &Git) -> Result<PathBuf> {
    let git_dir = git.run(&["rev-parse", "--path-format=absolute", "--git-common-dir"]).await?;
    let storage = git.ask(&["config", "--get", "lfs.storage"]).await?.filter(|path| !path.is_empty());
    Ok(Path::new(&git_dir).join(storage.as_deref().unwrap_or("lfs")))
}

/// Has git-lfs fetch a commit's objects, but for those beneath the paths in `except`. `options` are git's own.
pub async fn fetch(
    git: &Git,
    options: &[&str],
    remote: &str,
    commit: &CommitId,
    except: &[String],
) -> Result<()> {
    ensure!(git.ask(&["lfs", "version"]).await?.is_some(), "git-lfs is not installed");
    let except: Vec<_> = except.iter().map(|path| format!("/{path}")).collect();
    let exclude = format!("--exclude={}", except.join(","));
    let no_others = ["-c", "lfs.fetchrecentalways=false"];
    let command = ["lfs", "fetch", "--include=", &exclude, "--", remote, commit.as_str()];
    git.run(&[options, &no_others, &command].concat()).await.map(drop)
}

pub fn chunks(object: LfsId, reader: impl AsyncRead + Unpin) -> impl Stream<Item = io::Result<LfsChunk>> {
    transfer::pieces(reader).map(move |data| Ok(LfsChunk { object: object.to_string(), data: data? }))
}

/// Files for a client's stream, which cannot carry an error. Of a file that cannot be read the receiver gets too
/// little, and refuses that by its hash.
pub fn outgoing(files: Vec<(LfsId, PathBuf)>) -> impl Stream<Item = LfsChunk> {
    async_stream::stream! {
        for (object, path) in files {
            yield LfsChunk { object: object.to_string(), data: Vec::new() };
            let Ok(file) = tokio::fs::File::open(path).await else { return };
            for await chunk in chunks(object, file).map_while(Result::ok) {
                yield chunk;
            }
        }
    }
}

/// Turns chunks into files, each with the content that its name is the hash of.
pub struct LfsReceiver<S> {
    chunks: S,
    next: Option<LfsChunk>,
}

impl<S: Stream<Item = Result<LfsChunk, E>> + Unpin, E: std::error::Error + Send + Sync + 'static>
    LfsReceiver<S>
{
    pub fn new(chunks: S) -> Self {
        Self { chunks, next: None }
    }

    /// The error is an [`io::Error`] if this machine is at fault, and a [`Status`] if the connection is.
    pub async fn next(&mut self, folder: &Path) -> Result<Option<(LfsId, TempPath)>> {
        if self.next.is_none() {
            self.next = self.chunks.try_next().await?;
        }
        let Some(first) = &self.next else { return Ok(None) };
        let object: LfsId = first.object.parse()?;
        let (mut file, mut hash) = (Incoming::new(folder)?, digest::Context::new(&digest::SHA256));
        while let Some(chunk) = self.next.take_if(|chunk| chunk.object == object.as_str()) {
            hash.update(&chunk.data);
            file.append(&chunk.data).await?;
            self.next = self.chunks.try_next().await?;
        }
        ensure!(hex::encode(hash.finish()) == object.as_str(), "the Git LFS object {object} is damaged");
        Ok(Some((object, file.finish().await?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pointer_is_read_as_it_is_written_and_names_no_other_file() {
        let pointer = Pointer::copying(&b"abc"[..], io::sink()).unwrap();
        assert_eq!(
            (pointer.object.as_str(), pointer.size),
            (crate::base::keys::sha256_hex(b"abc").as_str(), 3)
        );
        let text = pointer.text();
        for spelling in [text.clone(), text.replace('\n', "\r\n")] {
            assert_eq!(Pointer::parse(spelling.as_bytes()), Some(pointer.clone()));
        }
        let elsewhere = text.replace(pointer.object.as_str(), "../../../../etc/passwd");
        for other in [elsewhere, text.replace("size 3", "size -3"), format!("{text}more"), String::new()] {
            assert_eq!(Pointer::parse(other.as_bytes()), None, "{other}");
        }
    }
}
