//! Builds the node's parts, gives each the handles that it uses, and runs them.

use super::certificate;
use super::link::{self, Link};
use crate::attempt::{Attempts, Handles};
use crate::base::disk::Disk;
use crate::base::folders::{self, Folders};
use crate::base::hub_client::HubClient;
use crate::base::identity::Identity;
use crate::base::secrets::NodeSecrets;
use crate::machine::attestation::Attester;
use crate::machine::gc::{self, Gc};
use crate::machine::idle::{self, IdleWatch};
use crate::network::Roots;
use crate::sandbox::executor::{Executors, choose_executor};
use crate::sandbox::{Sandboxes, containers};
use crate::shell::{ShellRegistry, Shells};
use crate::workspace::caches::Caches;
use crate::workspace::spare_trees::SpareTrees;
use crate::workspace::worktree::Mirrors;
use anyhow::{Context, Result, anyhow};
use muster_common::base::home::{Daemon, Home};
use muster_common::base::keys::PrivateKey;
use muster_common::config::settings::Settings;
use std::sync::Arc;
use std::time::Duration;

const CLOSING_TIMEOUT: Duration = Duration::from_secs(5);

/// Runs a node until `stop` completes or the hub revokes it. Running jobs outlive it, and the next daemon
/// picks them up.
pub async fn serve(home: &Home, mut settings: Settings, stop: impl Future<Output = ()>) -> Result<()> {
    let identity = Identity::load(home)?.with_context(|| {
        format!("{} holds no node; run `muster node join TOKEN` first", home.path().display())
    })?;
    // The lock lasts until the process has gone, since the attempts' tasks go on until then.
    std::mem::forget(home.lock(Daemon::Node)?);
    let choice = choose_executor(&settings).await?;
    tracing::info!(node = %identity.credentials.name, "{}", choice.why);
    settings.executor = choice.executor;
    let node = Arc::new(wire(home, Arc::new(identity), Arc::new(settings)).await?);
    let until_revoked = async {
        tokio::select! {
            () = gc::keep_watch(&node.gc) => {}
            () = idle::keep_watch(&node.idle) => {}
            () = idle::keep_awake(&node.idle, || !node.attempts.is_empty()) => {}
            () = containers::keep_reporting(&node.hub, &node.gc.sandboxes) => {}
            () = link::stay_connected(&node) => {}
            () = certificate::keep_fresh(&node.hub, &node.identity, home) => {}
        }
        node.attempts.stop_all().await;
    };
    let ended = tokio::select! {
        () = until_revoked => Err(anyhow!("the hub has revoked this node; enrol it again with `muster node join TOKEN`")),
        () = stop => Ok(()),
    };
    // The next daemon removes whatever is left.
    node.gc.trees.drop_older_than(Duration::ZERO);
    node.gc.caches.spares.drop_older_than(Duration::ZERO);
    let _ = tokio::time::timeout(CLOSING_TIMEOUT, node.gc.sandboxes.close_spares()).await;
    ended
}

#[rustfmt::skip]
async fn wire(home: &Home, identity: Arc<Identity>, settings: Arc<Settings>) -> Result<Link> {
    let folders = Folders::open(home)?;
    let key = Arc::new(PrivateKey::from_pem(&identity.credentials.key_pem)?);
    let hub = HubClient::new(&identity.credentials)?;
    let secrets = Arc::new(NodeSecrets::open(home)?);
    let disk = Arc::new(Disk::new(folders.clone(), settings.min_free_disk));

    let mirrors = Arc::new(Mirrors::new(&folders));
    let spare_copies = crate::workspace::caches::SpareCopies::new(settings.spares as usize, folders.clone(), disk.clone());
    let caches = Arc::new(Caches::open(&folders, settings.cache_size, spare_copies)?);
    let trees = Arc::new(SpareTrees::new(settings.spares as usize, folders.clone(), disk.clone()));
    let executors = Executors::new(home, &folders, &settings, &key)?;
    let sandboxes = Arc::new(Sandboxes::new(executors, folders.clone(), settings.clone(), mirrors.clone(), disk.clone()));

    let attester = Arc::new(Attester::new(identity.clone(), settings.clone(), sandboxes.clone()));
    let idle = Arc::new(IdleWatch::new(settings.clone()));
    let gc = Arc::new(Gc {
        folders: folders.clone(), settings: settings.clone(), disk: disk.clone(), sandboxes: sandboxes.clone(),
        trees: trees.clone(), mirrors: mirrors.clone(), caches: caches.clone(),
    });
    let (node_name, shell_registry) = (identity.credentials.name.clone(), Arc::new(ShellRegistry::default()));
    let shells = Arc::new(Shells {
        registry: shell_registry.clone(), node_name: node_name.clone(), hub: hub.clone(),
        attester: attester.clone(), sandboxes: sandboxes.clone(),
    });

    // An attempt that is picked up must know at once whether to stay paused.
    idle.look_for_owner().await;
    let attempts = Attempts::recover(Handles {
        node_name, folders, mirrors, caches, trees, sandboxes, shell_registry,
        roots: Roots::new(&settings.extra_ca)?, presence: idle.presence.subscribe(), key: key.clone(),
        settings: settings.clone(), hub: hub.clone(), secrets: secrets.clone(), disk: disk.clone(), attester: attester.clone(),
    })?;
    Ok(Link { hub, identity, key, settings, secrets, disk, idle, attester, gc, shells, attempts })
}

/// How many jobs this home's node has taken and not yet delivered.
pub fn undelivered_attempts(home: &Home) -> usize {
    folders::entries(&home.folder(Daemon::Node).join(folders::ATTEMPTS)).map_or(0, |attempts| attempts.len())
}
