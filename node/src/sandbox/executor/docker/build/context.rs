//! A build's context, straight from git objects. The engine gets only what is listed here, so the list's digest
//! covers all that the build can read.

use super::dockerfile::Dockerfile;
use super::patterns::{Ignored, Wanted};
use anyhow::{Context as _, Result, bail, ensure};
use git2::{Oid, Repository, Tree};
use muster_common::base::text::quoted;
use muster_common::describe;
use muster_common::git::lfs::Pointer;
use muster_common::git::{objects, transfer};
use ring::digest::{self, SHA256};
use std::ffi::OsStr;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use tar::{EntryType, Header};
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

/// The name under which the engine gets the pinned Dockerfile.
pub(super) const DOCKERFILE: &str = ".muster.Dockerfile";
const IGNORE_FILE: &str = ".dockerignore";
const MAX_TEXT: usize = 1024 * 1024;
/// A few small trees that name each other can stand for any number of paths.
const MAX_PATH_BYTES: usize = 256 * 1024 * 1024;

const FOLDER: i32 = 0o040_000;
const EXECUTABLE: i32 = 0o100_755;
const LINK: i32 = 0o120_000;
const SUBMODULE: i32 = 0o160_000;

struct Entry {
    path: Vec<u8>,
    mode: i32,
    object: Oid,
}

pub(super) struct Context {
    repository: Repository,
    entries: Vec<Entry>,
    _snapshot: TempDir,
}

impl Context {
    /// `snapshot` is a folder to index `snapshot_pack` into.
    pub(super) fn read(
        mirror: &Path,
        snapshot_pack: Option<PathBuf>,
        snapshot: TempDir,
        commit: Oid,
        path: &str,
    ) -> Result<(Self, Dockerfile)> {
        if let Some(pack) = snapshot_pack {
            objects::index_pack(&pack, snapshot.path(), &[mirror])?;
        }
        let repository = objects::view(&[mirror, snapshot.path()])?;
        let tree = repository.find_commit(commit)?.tree()?;
        let text = |path: &str| text_of(&repository, &tree, path);
        let dockerfile = Dockerfile::parse(&text(path)?.context("the commit has no such file")?)?;
        let ignored = match text(&format!("{path}{IGNORE_FILE}"))? {
            Some(own) => own,
            None => text(IGNORE_FILE)?.unwrap_or_default(),
        };
        let mut entries = list(&repository, tree, &Ignored::parse(&ignored))?;
        let mut wanted = Wanted::by(&dockerfile.sources);
        // The engine follows such a link, though never out of the context.
        if entries.iter().any(|entry| entry.mode == LINK && wanted.passes(&entry.path)) {
            wanted = Wanted::EVERYTHING;
        }
        entries.retain(|entry| wanted.has(&entry.path));
        Ok((Self { repository, entries, _snapshot: snapshot }, dockerfile))
    }

    pub(super) fn digest(&self, dockerfile: &str) -> String {
        let mut digest = digest::Context::new(&SHA256);
        digest.update(&muster_common::base::keys::sha256(dockerfile.as_bytes()));
        for Entry { path, mode, object } in &self.entries {
            // A folder's own id would bring in what is ignored inside it.
            let content = if [FOLDER, SUBMODULE].contains(mode) { Oid::zero() } else { *object };
            [&mode.to_be_bytes()[..], content.as_bytes(), path, b"\0"]
                .iter()
                .for_each(|part| digest.update(part));
        }
        hex::encode(digest.finish())
    }

    /// One of the files that the build gets as a Git LFS pointer.
    pub(super) fn lfs_file(&self) -> Option<String> {
        let is_pointer = |entry: &&Entry| {
            ![FOLDER, SUBMODULE].contains(&entry.mode)
                && matches!(Pointer::in_blob(&self.repository, entry.object), Ok(Some(_)))
        };
        self.entries.iter().find(is_pointer).map(|entry| quoted(&String::from_utf8_lossy(&entry.path)))
    }

    /// A tar archive, made as fast as it is read, with one file in memory at a time.
    pub(super) fn stream(self, dockerfile: String) -> ReceiverStream<io::Result<Vec<u8>>> {
        let (sender, pieces) = mpsc::channel(4);
        tokio::task::spawn_blocking(move || {
            let out = BufWriter::with_capacity(transfer::PIECE, Pieces(sender.clone()));
            if let Err(error) = self.write(&dockerfile, out) {
                let _ = sender.blocking_send(Err(io::Error::other(describe(&error))));
            }
        });
        ReceiverStream::new(pieces)
    }

    fn write(&self, dockerfile: &str, out: impl Write) -> Result<()> {
        let (mut archive, now) = (tar::Builder::new(out), jiff::Timestamp::now().as_second().unsigned_abs());
        let mut add = |path: &[u8], kind: EntryType, mode: u32, content: &[u8]| {
            let (mut header, path) = (Header::new_gnu(), OsStr::from_bytes(path));
            header.set_entry_type(kind);
            header.set_mode(mode);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(now);
            if kind == EntryType::Symlink {
                header.set_size(0);
                return archive.append_link(&mut header, path, OsStr::from_bytes(content));
            }
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, path, content)
        };
        for Entry { path, mode, object } in &self.entries {
            let blob = || self.repository.find_blob(*object);
            match *mode {
                FOLDER | SUBMODULE => add(path, EntryType::Directory, 0o755, &[]),
                LINK => add(path, EntryType::Symlink, 0o777, blob()?.content()),
                EXECUTABLE => add(path, EntryType::Regular, 0o755, blob()?.content()),
                _ => add(path, EntryType::Regular, 0o644, blob()?.content()),
            }?;
        }
        add(DOCKERFILE.as_bytes(), EntryType::Regular, 0o644, dockerfile.as_bytes())?;
        // This makes the engine drop both files before anything is copied.
        add(
            IGNORE_FILE.as_bytes(),
            EntryType::Regular,
            0o644,
            format!("{IGNORE_FILE}\n{DOCKERFILE}\n").as_bytes(),
        )?;
        Ok(archive.into_inner()?.flush()?)
    }
}

fn text_of(repository: &Repository, tree: &Tree<'_>, path: &str) -> Result<Option<String>> {
    let entry = match tree.get_path(path.as_ref()) {
        Err(error) if error.code() == git2::ErrorCode::NotFound => return Ok(None),
        entry => entry?,
    };
    if [FOLDER, LINK, SUBMODULE].contains(&entry.filemode()) {
        bail!("{path} is a symbolic link or a folder; commit the file itself");
    }
    ensure!(repository.odb()?.read_header(entry.id())?.0 <= MAX_TEXT, "{path} is larger than 1 MiB");
    let text = String::from_utf8(repository.find_blob(entry.id())?.content().to_vec());
    text.map(Some).ok().with_context(|| format!("{path} is not UTF-8 text; save it as UTF-8"))
}

/// Each folder comes before what is in it.
fn list<'a>(repository: &'a Repository, top: Tree<'a>, ignored: &Ignored) -> Result<Vec<Entry>> {
    let (mut entries, mut pending, mut path_bytes) = (Vec::new(), vec![(Vec::new(), top)], 0);
    while let Some((folder, tree)) = pending.pop() {
        for entry in &tree {
            let (name, mode) = (entry.name_bytes(), entry.filemode());
            let path = [&folder, name].concat();
            ensure!(
                !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/'),
                "the commit holds the path {}",
                quoted(&String::from_utf8_lossy(&path))
            );
            path_bytes += path.len() + size_of::<Entry>();
            ensure!(path_bytes <= MAX_PATH_BYTES, "the commit has too many files");
            if mode == FOLDER {
                pending.push(([&path[..], b"/"].concat(), repository.find_tree(entry.id())?));
            }
            if !ignored.has(&path) && ![DOCKERFILE, IGNORE_FILE].iter().any(|own| own.as_bytes() == path) {
                entries.push(Entry { path, mode, object: entry.id() });
            }
        }
    }
    Ok(entries)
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
