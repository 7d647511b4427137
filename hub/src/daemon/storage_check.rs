//! Keeps a hub from starting on the wrong data: a setting that is forgotten must not give it an old or an empty store.

use crate::storage::Db;
use crate::storage::db::StoreResult;
use crate::storage::db::engine::sql;
use crate::{DATABASE, MASTER_KEY};
use anyhow::{Result, ensure};
use muster_common::base::files::StateFile;
use muster_common::config::settings::Settings;
use serde::{Deserialize, Serialize};
use std::path::Path;

const FILE: &str = "elsewhere.json";

/// What a hub keeps outside its folder. This is a stored format.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ExternalStorage {
    pub database: bool,
    pub blobs: bool,
    /// PostgreSQL may have the hub by now, so SQLite must not serve it too.
    pub is_moving: bool,
}

impl StateFile for ExternalStorage {
    const FORMAT: u32 = 1;
}

impl ExternalStorage {
    pub(crate) fn of(folder: &Path) -> Result<Self> {
        Ok(Self::load(&folder.join(FILE))?.unwrap_or_default())
    }

    pub(crate) fn note(folder: &Path, settings: &Settings) -> Result<()> {
        let now =
            Self { database: settings.database.is_some(), blobs: settings.blobs.is_some(), is_moving: false };
        if now == Self::of(folder)? { Ok(()) } else { now.save(&folder.join(FILE)) }
    }

    pub(crate) fn note_moving(folder: &Path) -> Result<()> {
        Self { is_moving: true, ..Self::of(folder)? }.save(&folder.join(FILE))
    }

    pub(crate) fn check_kept(&self, settings: &Settings) -> Result<()> {
        for (name, is_forgotten) in [
            ("database", self.database && settings.database.is_none()),
            ("blobs", self.blobs && settings.blobs.is_none()),
        ] {
            ensure!(
                !is_forgotten,
                "this hub keeps its {name} outside its folder; give --{name}, or set `{name}` in muster.toml"
            );
        }
        Ok(())
    }
}

pub(crate) fn check(folder: &Path, settings: &Settings) -> Result<()> {
    let (earlier, file) = (ExternalStorage::of(folder)?, folder.join(DATABASE));
    ensure!(!earlier.is_moving, "`muster hub migrate` was interrupted; run it again, with the same options");
    earlier.check_kept(settings)?;
    if settings.database.is_some() {
        ensure!(
            earlier.database || !file.exists(),
            "{} holds a hub on SQLite; move it with `muster hub migrate`, or set another MUSTER_HOME",
            folder.display()
        );
        return Ok(());
    }
    // It would pass for a new one, and the hub would make itself a new authority.
    let is_emptied = file.metadata().is_ok_and(|database| database.len() == 0);
    ensure!(
        !is_emptied || !folder.join(MASTER_KEY).exists(),
        "{} is empty; move {} away, and then run `muster hub restore` or start afresh",
        file.display(),
        folder.display()
    );
    Ok(())
}

/// Whether any row may name a blob.
pub(crate) async fn has_work(db: &Db) -> StoreResult<bool> {
    db.total(sql("SELECT EXISTS (SELECT 1 FROM jobs) OR EXISTS (SELECT 1 FROM shared_packs)"), |row| {
        row.get(0)
    })
    .await
}
