//! A build's context, straight from git objects. The engine gets only what is listed here, so the list's digest
//! covers all that the build can read.

use super::patterns::{Ignored, Wanted};
use anyhow::{Context as _, Result, bail, ensure};
use git2::{Oid, Repository};
use muster_common::base::ids::LfsId;
use muster_common::base::text::quoted;
use muster_common::describe;
use muster_common::git::contents::{self, Contents};
use muster_common::git::{objects, transfer};
use parking_lot::Mutex;
use ring::digest::{self, SHA256};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tar::{EntryType, Header};
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

/// The name under which the engine gets the pinned Dockerfile.
pub(super) const DOCKERFILE: &str = ".muster.Dockerfile";
const MAX_TEXT: usize = 1024 * 1024;
/// A few small trees that name each other can stand for any number of paths.
const MAX_PATH_BYTES: usize = 256 * 1024 * 1024;

pub(super) const FOLDER: i32 = 0o040_000;
pub(super) const FILE: i32 = 0o100_644;
pub(super) const EXECUTABLE: i32 = 0o100_755;
pub(super) const LINK: i32 = 0o120_000;
const SUBMODULE: i32 = 0o160_000;

pub(super) struct Entry {
    pub path: Vec<u8>,
    pub mode: i32,
    pub content: Content,
}

pub(super) enum Content {
    Blob(Oid),
    Lfs(LfsId),
    Bytes(Vec<u8>),
}

/// The commit that an image is built from.
pub(super) struct Commit {
    repository: Mutex<Repository>,
    id: Oid,
    omit: Vec<String>,
    _folder: TempDir,
}

impl Commit {
    /// `folder` is an empty one, for the snapshot's objects.
    pub(super) fn open(
        mirror: &Path,
        snapshot_pack: Option<PathBuf>,
        folder: TempDir,
        id: Oid,
        omit: Vec<String>,
    ) -> Result<Self> {
        objects::create_borrowing_repository(folder.path(), &[mirror], &[])?;
        if let Some(pack) = snapshot_pack {
            objects::index_pack(&pack, &folder.path().join("objects"), &[mirror])?;
        }
        Ok(Self {
            repository: Mutex::new(objects::open_repository(folder.path())?),
            id,
            omit,
            _folder: folder,
        })
    }

    pub(super) fn file(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let repository = self.repository.lock();
        let entry = match repository.find_commit(self.id)?.tree()?.get_path(path.as_ref()) {
            Err(error) if error.code() == git2::ErrorCode::NotFound => return Ok(None),
            entry => entry?,
        };
        if [FOLDER, LINK, SUBMODULE].contains(&entry.filemode()) {
            bail!("{path} is a symbolic link or a folder; commit the file itself");
        }
        ensure!(repository.odb()?.read_header(entry.id())?.0 <= MAX_TEXT, "{path} is larger than 1 MiB");
        Ok(Some(repository.find_blob(entry.id())?.content().to_vec()))
    }

    pub(super) fn text(&self, path: &str) -> Result<Option<String>> {
        Ok(self.file(path)?.map(|bytes| muster_common::base::user_text::decode(path, &bytes)).transpose()?)
    }

    /// What a build can read of that folder, by paths from it.
    pub(super) fn context(&self, folder: &str, ignored: &Ignored, sources: &[String]) -> Result<Vec<Entry>> {
        let mut entries = self.list(folder)?;
        entries.retain(|entry| !ignored.has(&entry.path));
        let mut wanted = Wanted::by(sources);
        // The engine follows such a link, though never out of the context.
        if entries.iter().any(|entry| entry.mode == LINK && wanted.passes(&entry.path)) {
            wanted = Wanted::EVERYTHING;
        }
        entries.retain(|entry| wanted.has(&entry.path));
        Ok(entries)
    }

    /// All that is in that folder, with the files of submodules and of Git LFS as a checkout has them.
    pub(super) fn list(&self, top: &str) -> Result<Vec<Entry>> {
        let (repository, top) = (
            self.repository.lock(),
            if top.is_empty() { Vec::new() } else { format!("{top}/").into_bytes() },
        );
        let (mut entries, mut lfs_files, mut path_bytes) = (Vec::new(), HashMap::new(), 0);
        let is_omitted = |path: &[u8]| contents::is_omitted(&self.omit, Path::new(OsStr::from_bytes(path)));
        let mut pending = vec![(Vec::new(), self.id, true)];
        while let Some((folder, id, is_commit)) = pending.pop() {
            if is_commit {
                let files = Contents::of(&repository, id)?.lfs_files.into_iter();
                lfs_files.extend(files.map(|(path, pointer)| {
                    ([&folder, path.as_os_str().as_bytes()].concat(), pointer.object)
                }));
            }
            for entry in &repository.find_object(id, None)?.peel_to_tree()? {
                let (name, mode) = (entry.name_bytes(), entry.filemode());
                let path = [&folder, name].concat();
                ensure!(
                    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/'),
                    "the commit holds the path {}",
                    quoted(&String::from_utf8_lossy(&path))
                );
                path_bytes += path.len() + size_of::<Entry>();
                ensure!(path_bytes <= MAX_PATH_BYTES, "the commit has too many files");
                let inner = [&path[..], b"/"].concat();
                let has_files = mode == FOLDER
                    || (mode == SUBMODULE
                        && !is_omitted(&path)
                        && repository.find_commit(entry.id()).is_ok());
                if has_files && (inner.starts_with(&top) || top.starts_with(&inner)) {
                    pending.push((inner, entry.id(), mode == SUBMODULE));
                }
                let (mode, content) = match lfs_files.remove(&path).filter(|_| !is_omitted(&path)) {
                    // A folder's own id would bring into the digest what is ignored inside it.
                    _ if [FOLDER, SUBMODULE].contains(&mode) => (FOLDER, Content::Bytes(Vec::new())),
                    Some(object) => (mode, Content::Lfs(object)),
                    None => (mode, Content::Blob(entry.id())),
                };
                entries.extend(path.strip_prefix(&top[..]).map(|path| Entry {
                    path: path.to_vec(),
                    mode,
                    content,
                }));
            }
        }
        Ok(entries)
    }

    /// A tar archive, made as fast as it is read, with at most one file of git's in memory at a time.
    pub(super) fn stream(
        self: Arc<Self>,
        entries: Vec<Entry>,
        lfs_objects: PathBuf,
    ) -> ReceiverStream<io::Result<Vec<u8>>> {
        let (sender, pieces) = mpsc::channel(4);
        tokio::task::spawn_blocking(move || {
            let out = BufWriter::with_capacity(transfer::PIECE, Pieces(sender.clone()));
            if let Err(error) = self.write(&entries, &lfs_objects, out) {
                let _ = sender.blocking_send(Err(io::Error::other(describe(&error))));
            }
        });
        ReceiverStream::new(pieces)
    }

    fn write(&self, entries: &[Entry], lfs_objects: &Path, out: impl Write) -> Result<()> {
        let (mut archive, now) = (tar::Builder::new(out), jiff::Timestamp::now().as_second().unsigned_abs());
        let repository = self.repository.lock();
        for Entry { path, mode, content } in entries {
            let (mut header, path, blob) = (
                Header::new_gnu(),
                OsStr::from_bytes(path),
                match content {
                    Content::Blob(id) => Some(repository.find_blob(*id)?),
                    _ => None,
                },
            );
            let bytes = match content {
                Content::Bytes(bytes) => bytes,
                _ => blob.as_ref().map_or(&[][..], git2::Blob::content),
            };
            let (size, reader): (u64, Box<dyn Read>) = match content {
                Content::Lfs(object) => {
                    let file = std::fs::File::open(lfs_objects.join(object.as_str()));
                    let file = file.with_context(|| {
                        format!("the Git LFS object of {} is missing", quoted(&path.to_string_lossy()))
                    })?;
                    (file.metadata()?.len(), Box::new(file))
                }
                _ => (bytes.len() as u64, Box::new(bytes)),
            };
            let (kind, permissions) = match *mode {
                FOLDER => (EntryType::Directory, 0o755),
                LINK => (EntryType::Symlink, 0o777),
                EXECUTABLE => (EntryType::Regular, 0o755),
                _ => (EntryType::Regular, 0o644),
            };
            header.set_entry_type(kind);
            header.set_mode(permissions);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(now);
            header.set_size(if *mode == LINK { 0 } else { size });
            match *mode {
                LINK => archive.append_link(&mut header, path, OsStr::from_bytes(bytes))?,
                _ => archive.append_data(&mut header, path, reader)?,
            }
        }
        Ok(archive.into_inner()?.flush()?)
    }
}

impl Entry {
    pub(super) fn of_text(path: &str, mode: i32, text: String) -> Self {
        Self { path: path.into(), mode, content: Content::Bytes(text.into_bytes()) }
    }

    /// `folder` has its slash.
    pub(super) fn beneath(self, folder: &str) -> Self {
        Self { path: [folder.as_bytes(), &self.path].concat(), ..self }
    }
}

/// `recipe` is all else that decides what the build makes.
pub(super) fn digest<'a>(recipe: &str, entries: impl Iterator<Item = &'a Entry>) -> String {
    let mut digest = digest::Context::new(&SHA256);
    digest.update(&muster_common::base::keys::sha256(recipe.as_bytes()));
    for Entry { path, mode, content } in entries {
        let content = match content {
            Content::Blob(id) => id.as_bytes(),
            Content::Lfs(object) => object.as_str().as_bytes(),
            Content::Bytes(bytes) => bytes,
        };
        [&mode.to_be_bytes()[..], &content.len().to_be_bytes(), content, path, b"\0"]
            .iter()
            .for_each(|part| digest.update(part));
    }
    hex::encode(digest.finish())
}

struct Pieces(mpsc::Sender<io::Result<Vec<u8>>>);

impl Write for Pieces {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(transfer::PIECE)];
        self.0.blocking_send(Ok(piece.to_vec())).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
