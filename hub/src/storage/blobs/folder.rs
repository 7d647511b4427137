//! Blobs as files in a folder.

use super::Key;
use crate::storage::db::{StoreError, StoreResult};
use muster_common::base::files;
use parking_lot::{Mutex, RwLock};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tempfile::{NamedTempFile, TempPath};

const INCOMING: &str = "incoming";

#[derive(Clone)]
pub(crate) struct Folder {
    folder: PathBuf,
    /// The folders whose own names are known to be on disk.
    lasting_folders: Arc<Mutex<HashSet<PathBuf>>>,
    /// Whoever moves a blob in shares it, so that its folder is not removed meanwhile.
    folders_in_use: Arc<RwLock<()>>,
}

impl Folder {
    pub(super) fn open(folder: &Path) -> anyhow::Result<Self> {
        let blobs = Self::at(folder);
        files::create_scratch_folder(&blobs.incoming())?;
        Ok(blobs)
    }

    /// For a process other than the hub, which may be running.
    pub(crate) fn at(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), lasting_folders: Arc::default(), folders_in_use: Arc::default() }
    }

    pub(super) fn incoming(&self) -> PathBuf {
        self.folder.join(INCOMING)
    }

    /// Returns once the blob is on disk.
    pub(super) async fn put(&self, key: &Key, bytes: impl AsRef<[u8]> + Send + 'static) -> StoreResult<()> {
        let (blobs, path) = (self.clone(), self.folder.join(&key.0));
        blocking(move || {
            let mut file = NamedTempFile::new_in(blobs.incoming())?;
            file.write_all(bytes.as_ref())?;
            file.as_file().sync_all()?;
            blobs.move_in(file.into_temp_path(), &path)
        })
        .await
    }

    pub(super) async fn put_file(&self, key: &Key, file: TempPath) -> StoreResult<()> {
        let (blobs, path) = (self.clone(), self.folder.join(&key.0));
        blocking(move || {
            File::open(&file)?.sync_all()?;
            blobs.move_in(file, &path)
        })
        .await
    }

    fn move_in(&self, file: TempPath, path: &Path) -> io::Result<()> {
        let folder = path.parent().unwrap_or(&self.folder);
        let (lasting, _in_use) = (|| self.lasting_folders.lock(), self.folders_in_use.read());
        if !(folder.is_dir() && lasting().contains(folder)) {
            fs::create_dir_all(folder)?;
            let above = folder.ancestors().skip(1);
            above.take_while(|above| above.starts_with(&self.folder)).try_for_each(files::sync_folder)?;
            lasting().insert(folder.to_owned());
        }
        file.persist(path)?;
        files::sync_folder(folder)
    }

    pub(super) fn path_of(&self, key: &Key) -> PathBuf {
        self.folder.join(&key.0)
    }

    /// Every blob, of whatever kind, with its size.
    pub(super) fn list(&self) -> io::Result<Vec<(Key, u64)>> {
        let (mut found, mut unread) = (Vec::new(), vec![String::new()]);
        while let Some(prefix) = unread.pop() {
            for entry in fs::read_dir(self.folder.join(&prefix))? {
                let entry = entry?;
                let (name, status) =
                    (format!("{prefix}{}", entry.file_name().display()), entry.path().metadata()?);
                match status.is_dir() {
                    true => unread.extend((name != INCOMING).then(|| format!("{name}/"))),
                    false => found.push((Key(name), status.len())),
                }
            }
        }
        Ok(found)
    }

    /// No process removes a blob while the returned value lives.
    pub(crate) fn pin(&self) -> io::Result<File> {
        let folder = File::open(&self.folder)?;
        folder.lock_shared().map(|()| folder)
    }

    /// Returns false, and removes nothing, while a backup has a [`Self::pin`].
    pub(super) async fn remove_unless_pinned(&self, keys: &[Key]) -> StoreResult<bool> {
        let (blobs, paths) = (self.clone(), Vec::from_iter(keys.iter().map(|key| self.path_of(key))));
        blocking(move || {
            let root = File::open(&blobs.folder)?;
            match root.try_lock() {
                Err(fs::TryLockError::WouldBlock) => return Ok(false),
                locked => locked?,
            }
            for path in &paths {
                match fs::remove_file(path) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    removed => removed?,
                }
            }
            blobs.remove_empty_folders_of(&paths);
            // A child that is being started has the descriptor too, for a moment.
            root.unlock().map(|()| true)
        })
        .await
    }

    fn remove_empty_folders_of(&self, paths: &[PathBuf]) {
        let folders: HashSet<_> = paths.iter().filter_map(|path| path.parent()).collect();
        let _unused = self.folders_in_use.write();
        for folder in folders.into_iter().filter(|folder| *folder != self.folder) {
            if fs::remove_dir(folder).is_ok() {
                self.lasting_folders.lock().remove(folder);
            }
        }
    }

    /// Every blob, of whatever kind.
    pub(crate) fn copy_to(&self, folder: &Path) -> anyhow::Result<()> {
        files::copy_privately(&self.folder, folder, &|name| name != INCOMING)
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> StoreResult<T> {
    muster_common::base::blocking::run(work).await?.map_err(StoreError::from)
}
