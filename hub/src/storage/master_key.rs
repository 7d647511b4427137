//! Where the key comes from under which the authority and the secrets are stored.

use anyhow::{Context, Result};
use muster_common::base::sealing::SealingKey;
use muster_common::config::settings::Settings;
use std::path::{Path, PathBuf};

pub(crate) enum MasterKey {
    Given(String),
    File(PathBuf),
    /// The hub makes it with its authority.
    Own(PathBuf),
}

impl MasterKey {
    pub(crate) fn of(settings: &Settings, own_file: &Path) -> Result<Self> {
        Ok(match (&settings.master_key, &settings.master_key_file) {
            (Some(_), Some(_)) => anyhow::bail!("set `master_key` or `master_key_file`, and not both"),
            (Some(key), None) => Self::Given(key.0.clone()),
            (None, Some(file)) => Self::File(file.clone()),
            (None, None) if settings.database.is_none() => Self::Own(own_file.to_owned()),
            (None, None) if own_file.exists() => Self::File(own_file.to_owned()),
            (None, None) => anyhow::bail!(
                "hubs that share a database need the same master key; give it in MUSTER_MASTER_KEY or \
                 `master_key_file`. `openssl rand -hex 32` makes one for a new fleet"
            ),
        })
    }

    fn read(&self) -> Result<Option<SealingKey>> {
        match self {
            Self::Given(key) => SealingKey::from_hex(key.as_bytes()).map(Some),
            Self::File(file) | Self::Own(file) => SealingKey::read(file),
        }
    }

    pub(crate) fn for_a_new_database(&self) -> Result<SealingKey> {
        match self {
            Self::Own(file) => SealingKey::read_or_create(file),
            _ => {
                self.read()?.with_context(|| format!("{self} is missing; `openssl rand -hex 32` makes a key"))
            }
        }
    }

    /// Returns the key, and what it has opened.
    pub(crate) fn open(&self, purpose: &str, sealed: &[u8]) -> Result<(SealingKey, Vec<u8>)> {
        let opened = self.read()?.and_then(|key| key.unseal(purpose, sealed).map(|plain| (key, plain)));
        opened.with_context(|| match self {
            Self::Given(_) => {
                format!("{self} is not this database's key; give the one that its first hub had")
            }
            _ => format!("{self} is missing or is not this database's key; put the original back"),
        })
    }
}

impl std::fmt::Display for MasterKey {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Given(_) => formatter.write_str("the master key"),
            Self::File(file) | Self::Own(file) => file.display().fmt(formatter),
        }
    }
}
