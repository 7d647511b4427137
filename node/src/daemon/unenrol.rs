//! What a machine forgets when it leaves its fleet, or when its node is erased.

use crate::base::folders::{self, Folders};
use crate::base::remove;
use crate::{Identity, attempt};
use anyhow::{Context, Result};
use muster_common::base::home::{Daemon, Home};
use muster_common::base::keys::PrivateKey;
use muster_common::config::settings::Settings;
use std::path::PathBuf;

/// Returns the folders with work that no hub has. Those stay, and with them the mirrors that they borrow from.
pub async fn forget_fleet(home: &Home) -> Result<Vec<PathBuf>> {
    let _no_daemon = home.lock(Daemon::Node)?;
    let (folders, identity) = (Folders::create(home)?, Identity::path(home));
    attempt::abandon_all(&folders).await?;
    let Folders { root, attempts, kept, caches, mirrors, spares, scratch, .. } = folders;
    let has_work = |folder: &PathBuf| folders::entries(folder).is_ok_and(|entries| !entries.is_empty());
    let work: Vec<_> = [attempts, kept].into_iter().filter(has_work).collect();
    // Secrets belong to people by name, and another hub may give those names to others.
    let trashed = [root.join("secrets"), caches, spares, scratch].into_iter();
    for folder in trashed.chain(work.is_empty().then_some(mirrors)).filter(|folder| folder.exists()) {
        remove::untrusted(&folder).with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    std::fs::remove_file(&identity).with_context(|| format!("cannot remove {}", identity.display()))?;
    Ok(work)
}

/// Stops the node's jobs, and deletes its folder, its containers and the images that it has built.
pub async fn erase(home: &Home, settings: &Settings) -> Result<()> {
    let _no_daemon = home.lock(Daemon::Node)?;
    let folders = Folders::create(home)?;
    attempt::abandon_all(&folders).await?;
    folders::entries(&folders.spares)?.iter().for_each(|spare| crate::base::overlay::unmount(spare));
    if let Some(identity) = Identity::load(home)? {
        let key = PrivateKey::from_pem(&identity.credentials.key_pem)?;
        crate::sandbox::executor::remove_traces(settings, &folders, &key).await?;
    }
    remove::untrusted(&folders.root).with_context(|| format!("cannot remove {}", folders.root.display()))
}
