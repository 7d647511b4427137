//! Small files of state: private, written whole or not at all, and versioned.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

const MAX_PATH: usize = 400;

/// Whether a file of this name stays inside the folder that it is written to, and cannot steer git there.
pub fn is_safe_path(path: &str) -> bool {
    path.len() <= MAX_PATH
        && !path.contains(|character: char| character.is_control() || character == '\\')
        && path.split('/').all(|name| !["", ".", "..", ".git"].contains(&&*name.to_lowercase()))
}

pub fn create_private_folder(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot make the folder {}", path.display()))
}

/// An empty private folder, for files that are of no use after a restart.
pub fn create_scratch_folder(path: &Path) -> Result<()> {
    // A program that a killed daemon started may still be writing there. The next start clears what it leaves.
    if path.exists()
        && let Err(error) = fs::remove_dir_all(path)
        && error.kind() != std::io::ErrorKind::DirectoryNotEmpty
    {
        return Err(error).with_context(|| format!("cannot clear {}", path.display()));
    }
    create_private_folder(path)
}

pub fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Replaces the file in one step, readable by its owner alone, and returns once it is on disk.
pub fn write_durably(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(Path::new("."));
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        sync_folder(folder)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn make_private_and_sync(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    file.set_permissions(fs::Permissions::from_mode(0o600))?;
    file.sync_all()
}

/// Copies the entries of a folder whose names are wanted, with all beneath them, readable by their owner alone. It
/// passes over a file that goes meanwhile, and returns once the copy is on disk.
pub fn copy_privately(from: &Path, to: &Path, is_wanted: &dyn Fn(&str) -> bool) -> Result<()> {
    create_private_folder(to)?;
    for entry in fs::read_dir(from).with_context(|| format!("cannot read {}", from.display()))? {
        let name = entry?.file_name();
        let (from, to) = (from.join(&name), to.join(&name));
        if !is_wanted(&name.to_string_lossy()) {
            continue;
        } else if from.is_dir() {
            copy_privately(&from, &to, &|_| true)?;
        } else if let Err(error) = fs::copy(&from, &to).and_then(|_| make_private_and_sync(&to))
            && (error.kind() != io::ErrorKind::NotFound || from.exists())
        {
            return Err(error).with_context(|| format!("cannot copy {} to {}", from.display(), to.display()));
        }
    }
    Ok(sync_folder(to)?)
}

pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// A JSON file that says which version of its format it is in.
pub trait StateFile: Serialize + DeserializeOwned {
    const FORMAT: u32;

    fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec_pretty(&Versioned { format: Self::FORMAT, content: self })?)
    }

    fn save(&self, path: &Path) -> Result<()> {
        write_durably(path, &self.to_bytes()?)
    }

    /// Whole or not at all while the machine runs. It outlasts a power cut only once it and its folder are synced.
    fn save_unsynced(&self, path: &Path) -> Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
            file.write_all(&self.to_bytes()?)?;
            anyhow::Ok(file.persist(path).map(drop)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    fn load(path: &Path) -> Result<Option<Self>> {
        let Some(bytes) = read_if_present(path)? else { return Ok(None) };
        let damaged = || format!("{} is damaged", path.display());
        let file: Versioned<serde_json::Value> = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(file.format <= Self::FORMAT, "a newer Muster wrote {}; upgrade this one", path.display());
        serde_json::from_value(file.content).map(Some).with_context(damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Sample {
        value: u8,
    }

    impl StateFile for Sample {
        const FORMAT: u32 = 1;
    }

    #[test]
    fn a_state_file_is_absent_whole_damaged_or_too_new() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("sample.json");
        assert_eq!(Sample::load(&path).unwrap(), None);
        Sample { value: 7 }.save(&path).unwrap();
        assert_eq!(Sample::load(&path).unwrap(), Some(Sample { value: 7 }));
        fs::write(&path, "").unwrap();
        assert!(Sample::load(&path).unwrap_err().to_string().contains("damaged"));
        fs::write(&path, r#"{"format": 2}"#).unwrap();
        assert!(Sample::load(&path).unwrap_err().to_string().contains("newer Muster"));
    }
}
