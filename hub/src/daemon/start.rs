//! From a hub's settings to a hub that serves, and its end.

use super::listen::{self, Listening};
use super::wiring::{self, Parts, Wired};
use super::{bootstrap_admin, standby, storage_check};
use crate::access::authority::Authority;
use crate::api::{grpc, http};
use crate::storage::db::{Db, Postgres, StoreError};
use crate::storage::master_key::MasterKey;
use crate::storage::{Storage, blobs};
use crate::{BLOBS, DATABASE, MASTER_KEY};
use anyhow::{Result, bail};
use muster_common::base::files::StateFile;
use muster_common::base::home::{Daemon, Home};
use muster_common::client::connect::Refusal;
use muster_common::config::settings::Settings;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::watch;

/// For what a hub can do without: resigning, and hearing from its bucket at the start.
const BRIEFLY: Duration = Duration::from_secs(2);

/// Either way the process must not go on as it is: it still holds the hub's lock, and tasks of the hub may be running.
pub enum Ending {
    Stopped,
    /// It should start afresh, and will then stand by.
    Deposed,
}

/// Runs a hub. Whatever it has acknowledged is on disk, so it can be killed at any moment.
pub async fn serve(home: &Home, settings: &Settings, stop: impl Future<Output = ()>) -> Result<Ending> {
    let lock = home.lock(Daemon::Hub)?;
    let ending = serve_locked(home, settings, stop).await?;
    // So that the port is free by the time that the lock is.
    std::mem::forget(lock);
    Ok(ending)
}

async fn serve_locked(home: &Home, settings: &Settings, stop: impl Future<Output = ()>) -> Result<Ending> {
    let (folder, mut stop) = (home.folder(Daemon::Hub), std::pin::pin!(stop));
    muster_common::base::disk::Reserve::in_folder(&folder).release_if_full();
    storage_check::check(&folder, settings)?;
    let master_key = MasterKey::of(settings, &folder.join(MASTER_KEY))?;
    let blobs = blobs::Blobs::open(&folder.join(BLOBS), settings.blobs.as_deref())?;
    // Before the database is migrated, after which an earlier version could not take this one's place.
    let (listener, listening) = listen::bind(home, settings).await?;
    let (mut web_listener, console) = http::bind(settings, listening.console.as_ref()).await?;
    let mut start = Start { home, settings, master_key, blobs, listening, console, has_started: false };

    let Some(url) = &settings.database else {
        let db = Db::open(&folder.join(DATABASE)).await?;
        return tokio::select! {
            ended = start.lead(db, listener, web_listener) => ended.map(|()| Ending::Stopped),
            () = stop => Ok(Ending::Stopped),
        };
    };
    let (database, state) =
        (Postgres::at(&url.0, &settings.extra_ca)?, watch::Sender::new(Refusal::StandsBy));
    let (db, leader_lease) = tokio::select! {
        led = standby::await_turn(&mut start, &database, &state) => led?,
        never = standby::turn_away(&listener, &state) => match never {},
        never = web_listener.turn_away(state.subscribe()) => match never {},
        () = &mut stop => return Ok(Ending::Stopped),
    };
    tracing::info!("this hub leads now");
    let ending = tokio::select! {
        why = leader_lease.ended() => {
            tracing::warn!("this hub no longer leads: {why}");
            return Ok(Ending::Deposed);
        }
        ended = start.lead(db, listener, web_listener) => match ended {
            Err(error) if matches!(error.downcast_ref(), Some(StoreError::Failed(_))) => {
                tracing::warn!("this hub cannot lead: {error}");
                tokio::time::sleep(BRIEFLY).await;
                Ok(Ending::Deposed)
            }
            ended => ended.map(|()| Ending::Stopped),
        },
        () = stop => Ok(Ending::Stopped),
    };
    let _ = tokio::time::timeout(BRIEFLY, leader_lease.resign()).await;
    ending
}

/// What a hub has before it has its database.
pub(crate) struct Start<'a> {
    home: &'a Home,
    pub settings: &'a Settings,
    pub master_key: MasterKey,
    blobs: blobs::Blobs,
    pub listening: Listening,
    console: http::Site,
    has_started: bool,
}

impl Start<'_> {
    /// Checks the blobs' place, logs the home in, and notes there that the hub is up. It does so once.
    pub(crate) async fn finish_startup(&mut self, db: &Db, authority: &Authority) -> Result<()> {
        if self.has_started {
            return Ok(());
        }
        self.claim_blobs(db, authority).await?;
        storage_check::ExternalStorage::note(&self.home.folder(Daemon::Hub), self.settings)?;
        self.listening.local.authority_sha256 = authority.sha256();
        self.listening.console = Some(self.console.clone());
        // Commands tell by this file that a login is to the home's own hub, so it must be there before the login is.
        if Listening::of(self.home).is_none() {
            Listening { pid: None, ..self.listening.clone() }.save(&Listening::path(self.home))?;
        }
        let admin =
            bootstrap_admin::ensure(self.home, &wiring::people(db), authority, &self.listening.local).await?;
        self.listening.save(&Listening::path(self.home))?;
        let Listening { bound, advertised, .. } = &self.listening;
        tracing::info!(address = %bound, ?advertised, console = %self.console.url, %admin, "the hub is listening");
        self.has_started = true;
        Ok(())
    }

    /// A hub that has used its bucket can start while that is away, since jobs go on without it.
    async fn claim_blobs(&self, db: &Db, authority: &Authority) -> Result<()> {
        if self.settings.database.is_none() && self.settings.blobs.is_none() {
            return Ok(());
        }
        let (owner, earlier) =
            (authority.sha256(), storage_check::ExternalStorage::of(&self.home.folder(Daemon::Hub))?);
        let has_place = match self.settings.database {
            Some(_) => db.cluster_settings().await?.has_place_for_blobs,
            None => storage_check::has_work(db).await?,
        };
        if !has_place || !earlier.blobs {
            return Ok(self.blobs.claim(&owner, has_place).await?);
        }
        match tokio::time::timeout(BRIEFLY, self.blobs.claim(&owner, true)).await {
            Ok(Err(StoreError::Failed(why))) => tracing::warn!("{why}"),
            Ok(claimed) => claimed?,
            Err(_) => tracing::warn!("the bucket does not answer"),
        }
        Ok(())
    }

    async fn lead(self, db: Db, listener: TcpListener, mut web_listener: http::Listener) -> Result<()> {
        let mut wired = self.wire(db.clone()).await?;
        let hub = wired.hub;
        tokio::select! {
            ended = grpc::serve(hub.clone(), listener) => ended,
            never = web_listener.serve(hub.clone()) => match never {},
            // Exiting gives up the lease, so that another hub or the service manager takes over.
            () = wired.fleet.stopped() => bail!("the scheduler has failed, so the hub stops; its log has the cause"),
            () = db.stopped() => bail!("the database's writer has failed, so the hub stops; its log has the cause"),
            task = wired.background.failed() => bail!("{task} has failed, so the hub stops; its log has the cause"),
        }
    }

    async fn wire(mut self, db: Db) -> Result<Wired> {
        let (mut settings, folder) = (self.settings.clone(), self.home.folder(Daemon::Hub));
        if settings.database.is_some() {
            settings.inherit(&db.cluster_settings().await?.settings)?;
        }
        let (authority, master_key) = Authority::open(&db, &self.master_key, &settings).await?;
        let (authority, settings) = (Arc::new(authority), Arc::new(settings));
        let wired = wiring::wire(Parts {
            storage: Storage::new(db.clone(), self.blobs.clone()),
            settings: settings.clone(),
            authority: authority.clone(),
            master_key: Arc::new(master_key),
            advertised: self.listening.advertised.clone(),
            console: self.console.clone(),
            folder,
        })
        .await?;
        if settings.database.is_some() {
            if !self.has_started {
                self.claim_blobs(&db, &authority).await?;
            }
            db.set_cluster_settings(&settings).await?;
            wired.hub.addresses.announce().await?;
        }
        self.finish_startup(&db, &authority).await?;
        Ok(wired)
    }
}
