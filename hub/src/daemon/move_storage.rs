//! Moves a stopped hub from SQLite to PostgreSQL, from its folder to a bucket, or both.

use crate::access::authority::Authority;
use crate::daemon::storage_check;
use crate::daemon::storage_check::ExternalStorage;
use crate::storage::blobs::Blobs;
use crate::storage::db::{Candidate, Db, Postgres, Transfer};
use crate::storage::master_key::MasterKey;
use crate::{BLOBS, DATABASE, MASTER_KEY};
use anyhow::{Context, Result, ensure};
use muster_common::base::home::{Daemon, Home};
use muster_common::config::settings::Settings;

#[derive(serde::Serialize)]
pub struct Migration {
    pub rows: u64,
    pub blobs: u64,
    pub blob_bytes: u64,
}

impl Migration {
    /// It deletes nothing, and can be stopped and run again.
    pub async fn run(home: &Home, settings: &Settings) -> Result<Self> {
        let folder = home.folder(Daemon::Hub);
        let (earlier, file) = (ExternalStorage::of(&folder)?, folder.join(DATABASE));
        let moves_blobs = settings.blobs.is_some() && !earlier.blobs;
        ensure!(!earlier.database || moves_blobs, "this hub is on PostgreSQL already");
        ensure!(
            earlier.database || file.exists(),
            "{} holds no hub; run this on the hub's machine, with its MUSTER_HOME",
            home.path().display()
        );
        earlier.check_kept(settings)?;
        ensure!(
            settings.database.is_some() || !earlier.is_moving,
            "give --database as before, to finish the move"
        );
        ensure!(settings.database.is_some() || moves_blobs, "say where to, with --database, --blobs or both");
        ensure!(
            home.running(Daemon::Hub).is_none(),
            "the hub is running; stop it first, with `muster down` or its service manager. Jobs go on meanwhile"
        );
        let _lock = home.lock(Daemon::Hub)?;
        let database =
            settings.database.as_ref().map(|url| Postgres::at(&url.0, &settings.extra_ca)).transpose()?;
        let shared = match &database {
            Some(database) => Some(Candidate::connect(database).await?.db()),
            None => None,
        };
        let db = match shared.clone().filter(|_| earlier.database) {
            Some(shared) => shared,
            None => Db::open(&file).await?,
        };
        let key = MasterKey::of(settings, &folder.join(MASTER_KEY))?;
        let (authority, _) =
            Authority::load(&db, &key, settings).await?.context("this hub has never started")?;

        let has_arrived = match shared.filter(|_| earlier.database || earlier.is_moving) {
            Some(shared) => {
                crate::access::authority::stored(&shared).await?
                    == crate::access::authority::stored(&db).await?
            }
            None => false,
        };
        let transfer = match database.filter(|_| !has_arrived) {
            Some(database) => Some(Transfer::begin(&database).await?),
            None => None,
        };
        let target = Blobs::open(&folder.join(BLOBS), settings.blobs.as_deref())?;
        target.check_owner(&authority.sha256()).await?;
        let (blobs, blob_bytes) = if moves_blobs { target.upload_folder().await? } else { (0, 0) };
        target.claim(&authority.sha256(), earlier.blobs && storage_check::has_work(&db).await?).await?;
        let mut rows = 0;
        if let Some(transfer) = transfer {
            rows = transfer.copy(&file).await?;
            ExternalStorage::note_moving(&folder)?;
            transfer.commit(settings).await?;
        }
        ExternalStorage::note(&folder, settings)?;
        Ok(Self { rows, blobs, blob_bytes })
    }
}
