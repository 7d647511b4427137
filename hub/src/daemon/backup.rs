//! A backup is a folder with all that a hub must keep. It is made from the hub's files, so no key crosses a network.

use crate::access::authority;
use crate::daemon::storage_check::ExternalStorage;
use crate::storage::blobs::Folder;
use crate::storage::db::sqlite_copy;
use crate::{BLOBS, DATABASE, MASTER_KEY};
use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use muster_common::base::disk;
use muster_common::base::files::{self, StateFile};
use muster_common::base::home::{Daemon, Home};
use muster_common::base::sealing::SealingKey;
use serde::{Deserialize, Serialize};
use std::fs;
use std::path::Path;

const LABEL: &str = "backup.json";
const SETTINGS: &str = "muster.toml";
/// What a hub makes anew. Everything else in its folder is copied, whatever it is.
const DISPOSABLE: [&str; 3] = ["cache", "lock", "scratch"];

/// What a backup says of itself. This is a stored format: add fields, with defaults.
#[derive(Serialize, Deserialize)]
pub struct Backup {
    pub made_at: Timestamp,
    pub jobs: u64,
    pub unfinished_jobs: u64,
    /// Of the `hub` folder in it.
    pub bytes: u64,
    pub has_master_key: bool,
}

impl StateFile for Backup {
    const FORMAT: u32 = 1;
}

impl Backup {
    /// The hub may be running. `destination` appears whole or not at all.
    pub fn make(home: &Home, destination: &Path, has_master_key: bool) -> Result<Self> {
        let (hub, destination) = (home.folder(Daemon::Hub), std::path::absolute(destination)?);
        ensure!(
            ExternalStorage::of(&hub)? == ExternalStorage::default(),
            "this hub keeps its data in PostgreSQL or a bucket; back those up with their own tools, as docs/reference/scaling.md says"
        );
        let settings = files::read_if_present(&home.settings_file())?;
        let sets_key = |line: &str| line.split('=').next().is_some_and(|name| name.trim() == "master_key");
        ensure!(
            has_master_key
                || !settings.iter().any(|text| String::from_utf8_lossy(text).lines().any(sets_key)),
            "{SETTINGS} holds the master key, and is part of a backup; move the key to a `master_key_file`"
        );
        let has_master_key = has_master_key && hub.join(MASTER_KEY).exists();
        ensure!(
            hub.join(DATABASE).exists(),
            "{} holds no hub; run this on the hub's machine, with its MUSTER_HOME",
            home.path().display()
        );
        ensure!(
            destination.symlink_metadata().is_err(),
            "{} exists; name a new folder for each backup",
            destination.display()
        );
        let parent = destination.parent().unwrap_or(&destination);
        let cannot_write = || format!("cannot write in {}", parent.display());
        ensure!(
            !parent.canonicalize().with_context(cannot_write)?.starts_with(hub.canonicalize()?),
            "a backup cannot lie in the hub's own folder; name one outside {}",
            hub.display()
        );
        let staging = tempfile::Builder::new().prefix(".partial-backup-").tempdir_in(parent);
        let staging = staging.with_context(cannot_write)?;
        fs::set_permissions(staging.path(), std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
        let copy = staging.path().join("hub");
        files::create_private_folder(&copy)?;

        // A blob is stored before the row that names it, so with none removed, each row in the copy finds its blob.
        let blobs = Folder::at(&hub.join(BLOBS));
        let (_held, made_at) = (blobs.pin()?, crate::clock::now());
        let (jobs, unfinished_jobs) = sqlite_copy::take(&hub.join(DATABASE), &copy.join(DATABASE))?;
        files::make_private_and_sync(&copy.join(DATABASE))?;
        blobs.copy_to(&copy.join(BLOBS))?;
        files::copy_privately(&hub, &copy, &|name| {
            let is_done = name == BLOBS || name.starts_with(DATABASE);
            !is_done && !DISPOSABLE.contains(&name) && (has_master_key || name != MASTER_KEY)
        })?;
        if let Some(settings) = settings {
            files::write_durably(&staging.path().join(SETTINGS), &settings)?;
        }
        let backup = Self { made_at, jobs, unfinished_jobs, bytes: disk::size_of(&copy), has_master_key };
        backup.save(&staging.path().join(LABEL))?;
        fs::rename(staging.path(), &destination).with_context(cannot_write)?;
        let _ = staging.keep();
        files::sync_folder(parent)?;
        Ok(backup)
    }

    /// Gives a home that has no hub the one in `source`. Its settings come too, unless the home has its own.
    pub fn restore(home: &Home, source: &Path, master_key: Option<&Path>) -> Result<Self> {
        let backup = Self::load(&source.join(LABEL))?
            .with_context(|| format!("{} is not a backup, since it has no {LABEL}", source.display()))?;
        let (hub, copy) = (home.folder(Daemon::Hub), source.join("hub"));
        let _lock = home.lock(Daemon::Hub)?;
        ensure!(
            fs::read_dir(&hub)?.flatten().all(|entry| entry.file_name() == "lock"),
            "{0} holds a hub, which this never overwrites; move {0} away, or set another MUSTER_HOME",
            hub.display()
        );
        ensure!(
            disk::size_of(&copy) >= backup.bytes,
            "{} is smaller than when it was made, so files are missing or cut short; copy it again",
            source.display()
        );
        let sealed = sqlite_copy::examine(&copy.join(DATABASE));
        let sealed = sealed.map_err(|error| anyhow!("the backup's database is damaged ({error})"))?;
        let key_file = master_key.map_or_else(|| copy.join(MASTER_KEY), Path::to_owned);
        let key = SealingKey::read(&key_file)?.with_context(|| {
            format!("there is no {}; give --master-key the hub's {MASTER_KEY}", key_file.display())
        })?;
        ensure!(
            key.unseal(authority::KEY_PURPOSE, &sealed).is_some(),
            "{} is not this backup's master key",
            key_file.display()
        );

        if let Some(settings) = files::read_if_present(&source.join(SETTINGS))?
            && !home.settings_file().exists()
        {
            files::write_durably(&home.settings_file(), &settings)?;
        }
        // Whole or not at all: a hub that started on half of this would make itself a new authority.
        let staging = home.path().join("hub.restoring");
        files::create_scratch_folder(&staging)?;
        files::copy_privately(&copy, &staging, &|_| true)?;
        files::write_durably(&staging.join(MASTER_KEY), &fs::read(&key_file)?)?;
        fs::rename(hub.join("lock"), staging.join("lock"))?;
        fs::rename(&staging, &hub).with_context(|| format!("cannot make {}", hub.display()))?;
        files::sync_folder(home.path())?;
        Ok(backup)
    }
}
