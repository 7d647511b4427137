//! From a hub's settings to a hub that serves, and its end.

use crate::access::authority::Authority;
use crate::access::{secrets, throttle, tls};
use crate::api::{console, grpc};
use crate::automation::webhooks;
use crate::daemon::standby;
use crate::daemon::{bootstrap_admin, listen, storage_check};
use crate::jobs::{logs, retention};
use crate::nodes::hub_addresses;
use crate::repos::{self, forge};
use crate::storage::master_key::MasterKey;
use crate::storage::store::{Postgres, Store, StoreError};
use crate::storage::{blobs, events};
use crate::{BLOBS, DATABASE, Hub, Listening, MASTER_KEY};
use crate::{fleet, publishing};
use anyhow::Result;
use muster_common::base::files::StateFile;
use muster_common::base::home::{Daemon, Home};
use muster_common::base::keyed_lock;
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
    let (mut web_listener, console) = console::bind(settings, listening.console.as_ref()).await?;
    let mut start = Start { home, settings, master_key, blobs, listening, console, has_settled: false };

    let Some(url) = &settings.database else {
        let store = Store::open(&folder.join(DATABASE)).await?;
        return tokio::select! {
            ended = start.lead(store, listener, web_listener) => ended.map(|()| Ending::Stopped),
            () = stop => Ok(Ending::Stopped),
        };
    };
    let (database, state) =
        (Postgres::at(&url.0, &settings.extra_ca)?, watch::Sender::new(Refusal::StandsBy));
    let (store, leader_lease) = tokio::select! {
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
        ended = start.lead(store, listener, web_listener) => match ended {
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
    console: console::Site,
    has_settled: bool,
}

impl Start<'_> {
    /// Checks the blobs' place, logs the home in, and notes there that the hub is up. It does so once.
    pub(crate) async fn finish_startup(&mut self, store: &Store, authority: &Authority) -> Result<()> {
        if self.has_settled {
            return Ok(());
        }
        self.claim_blobs(store, authority).await?;
        storage_check::ExternalStorage::note(&self.home.folder(Daemon::Hub), self.settings)?;
        self.listening.local.authority_sha256 = authority.sha256();
        self.listening.console = Some(self.console.clone());
        let admin = bootstrap_admin::ensure(self.home, store, authority, &self.listening.local).await?;
        self.listening.save(&Listening::path(self.home))?;
        let Listening { bound, advertised, .. } = &self.listening;
        tracing::info!(address = %bound, ?advertised, console = %self.console.url, %admin, "the hub is listening");
        self.has_settled = true;
        Ok(())
    }

    /// A hub that has used its bucket can start while that is away, since jobs go on without it.
    async fn claim_blobs(&self, store: &Store, authority: &Authority) -> Result<()> {
        if self.settings.database.is_none() && self.settings.blobs.is_none() {
            return Ok(());
        }
        let (owner, earlier) =
            (authority.sha256(), storage_check::ExternalStorage::of(&self.home.folder(Daemon::Hub))?);
        let has_place = match self.settings.database {
            Some(_) => store.cluster_settings().await?.has_place_for_blobs,
            None => store.has_work().await?,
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

    async fn lead(
        self,
        store: Store,
        listener: TcpListener,
        mut web_listener: console::Listener,
    ) -> Result<()> {
        let hub = Arc::new(self.assemble(store).await?);
        tokio::spawn(retention::keep_sweeping(hub.clone()));
        tokio::select! {
            ended = grpc::serve(hub.clone(), tls::accept(listener, hub.clone())?) => ended,
            // Exiting gives up the lease, so that another hub or the service manager takes over.
            () = hub.fleet.stopped() => anyhow::bail!("the scheduler has failed, so the hub stops; its log has the cause"),
            () = hub.store.stopped() => anyhow::bail!("the database's writer has failed, so the hub stops; its log has the cause"),
            never = events::flush_and_prune(&hub) => match never {},
            never = webhooks::run(hub.clone()) => match never {},
            never = publishing::run(hub.clone()) => match never {},
            never = hub_addresses::keep_current(&hub) => match never {},
            never = web_listener.serve(hub.clone()) => match never {},
        }
    }

    async fn assemble(mut self, store: Store) -> Result<Hub> {
        let (mut settings, folder, blobs) =
            (self.settings.clone(), self.home.folder(Daemon::Hub), self.blobs.clone());
        if settings.database.is_some() {
            settings.inherit(&store.cluster_settings().await?.settings)?;
        }
        let settings = &settings;
        let (authority, master_key) = Authority::open(&store, &self.master_key, settings).await?;
        let (master_key, shared_settings) = (Arc::new(master_key), Arc::new(settings.clone()));
        let forges = forge::Forges::new(&folder, store.clone(), master_key.clone(), &settings.extra_ca)?;
        let repositories =
            repos::Repositories::open(&folder, store.clone(), blobs.clone(), settings.max_repository_size)?;
        let secrets = secrets::Secrets::new(store.clone(), master_key.clone());
        secrets.seal_old_variables().await?;
        muster_common::base::disk::Reserve::in_folder(&folder).take_back();
        let fleet = fleet::Dispatcher::start(store.clone(), blobs.clone(), shared_settings.clone()).await?;
        let logs = logs::Logs::new(store.clone(), blobs.clone(), fleet.watchers.clone());
        if settings.database.is_some() {
            if !self.has_settled {
                self.claim_blobs(&store, &authority).await?;
            }
            store.set_accord(settings).await?;
        }
        self.finish_startup(&store, &authority).await?;
        let hub_addresses = match settings.database {
            Some(_) => {
                hub_addresses::announce(&store, &self.listening.advertised, &authority.sha256()).await?
            }
            None => Vec::new(),
        };
        Ok(Hub {
            advertised: self.listening.advertised,
            authority,
            blobs,
            branches: keyed_lock::KeyedLock::default(),
            container_reports: keyed_lock::KeyedLock::default(),
            console: Arc::new(self.console),
            deliveries: keyed_lock::KeyedLock::default(),
            doctors: crate::nodes::doctors::Doctors::default(),
            fleet,
            folder,
            forges,
            logs,
            repositories,
            retention: retention::Retention::default(),
            reviews: repos::Reviews::default(),
            revocations: watch::Sender::default(),
            hub_addresses: watch::Sender::new(hub_addresses),
            schedules: crate::automation::schedules::runner::ScheduleRunner::default(),
            secrets,
            shells: crate::nodes::shell::Shells::default(),
            settings: shared_settings,
            store,
            submits: keyed_lock::KeyedLock::default(),
            sweepers: crate::nodes::gc::Sweepers::default(),
            throttles: throttle::Throttles::new(settings.max_request_rate),
            webhooks: webhooks::Webhooks::new(master_key),
        })
    }
}
