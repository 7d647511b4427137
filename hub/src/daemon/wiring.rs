//! Builds each capability from those below it, and starts their background work.

use crate::access::Access;
use crate::access::audit::{AuditLog, Flusher};
use crate::access::authority::Authority;
use crate::access::people::People;
use crate::access::policy::Policy;
use crate::access::secrets::Secrets;
use crate::api::Hub;
use crate::api::http::Site;
use crate::automation::{self, Automations, Schedules, Webhooks, pull_requests, runs, schedules, webhooks};
use crate::background::Background;
use crate::fleet::{Dispatcher, JobStore, SaveHook};
use crate::jobs::{AgentContext, Jobs, LateMessages, Logs, Messages, Retention, Submitter};
use crate::nodes::{Events, Membership, NodeLinks, Nodes, Requests, Shells, SignIn, Teams, sign_in};
use crate::publishing::{self, Publisher};
use crate::repos::Repositories;
use crate::repos::forge::Forges;
use crate::storage::db::StoreResult;
use crate::storage::hub_addresses::HubAddresses;
use crate::storage::{Db, Storage};
use jiff::Timestamp;
use muster_common::base::disk::Reserve;
use muster_common::base::sealing::SealingKey;
use muster_common::config::settings::Settings;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;

const MAX_PAUSE_IN_PRUNING: Duration = Duration::from_secs(600);
const PAUSE_FOR_THE_RESERVE: Duration = Duration::from_secs(10);

pub(crate) struct Parts {
    pub storage: Storage,
    pub settings: Arc<Settings>,
    pub authority: Arc<Authority>,
    pub master_key: Arc<SealingKey>,
    pub advertised: Vec<String>,
    pub console: Site,
    pub folder: PathBuf,
}

pub(crate) struct Wired {
    pub hub: Arc<Hub>,
    pub fleet: Dispatcher,
    pub background: Background,
}

/// Revoking a person stops their schedules, triggers and campaigns, in the same commit.
pub(crate) fn people(db: &Db) -> People {
    People::new(db.clone(), automation::stop_all_of)
}

#[rustfmt::skip]
pub(crate) async fn wire(parts: Parts) -> anyhow::Result<Wired> {
    let Parts { storage, settings, authority, master_key, advertised, console, folder } = parts;
    let Storage { db, blobs, events: event_log, .. } = storage.clone();
    let addresses = Arc::new(HubAddresses::new(db.clone(), advertised, authority.sha256()));

    let (people, policy, audit) = (people(&db), Policy::new(db.clone()), AuditLog::open(db.clone()).await?);
    let access = Arc::new(Access::new(db.clone(), people.clone(), audit, settings.max_request_rate));
    let secrets = Arc::new(Secrets::new(db.clone(), people.clone(), master_key.clone(), settings.clone()));

    let forges = Arc::new(Forges::new(&folder, db.clone(), master_key.clone(), &settings.extra_ca)?);
    let repositories = Arc::new(Repositories::new(
        &folder, db.clone(), blobs.clone(), people.clone(), forges.clone(), settings.clone(),
    )?);

    // The commit that ends a job also asks for its publication.
    let publication_written = Arc::new(Notify::new());
    let hook = SaveHook { statement: publishing::first_publication, written: publication_written.clone() };
    let store = JobStore::new(db.clone(), event_log.clone(), hook);
    let had_plain_variables = upgrade_jobs(&store, &secrets, &repositories).await?;
    Reserve::in_folder(&folder).take_back();
    let fleet = Dispatcher::start(store.clone(), blobs.clone(), settings.clone()).await?;

    let publisher = Arc::new(Publisher::new(
        storage.clone(), store.clone(), people.clone(), repositories.clone(), settings.clone(), fleet.watchers.clone(),
        publication_written, console.url.clone(),
    ));

    let requests = Arc::new(Requests::default());
    let logs = Arc::new(Logs::new(db.clone(), blobs.clone(), fleet.watchers.clone()));
    let artifacts = crate::jobs::Artifacts { store: store.clone(), blobs: storage.blobs.clone(), freed: storage.freed.clone() };
    let jobs = Arc::new(Jobs::new(
        store.clone(), fleet.clone(), logs.clone(), policy.clone(), repositories.clone(), settings.clone(),
    ));
    let retention = Arc::new(Retention::new(
        storage.clone(), store.clone(), fleet.clone(), logs.clone(), repositories.clone(), requests.sweeps.clone(),
        settings.clone(), automation::check_unused,
    ));
    let context = Arc::new(AgentContext { storage: storage.clone(), policy: policy.clone(), repositories: repositories.clone() });
    let submitter = Arc::new(Submitter::new(
        store.clone(), fleet.clone(), policy.clone(), secrets.clone(), repositories.clone(), publisher.clone(),
        retention.clone(), context.clone(), settings.clone(),
    ));
    let messages = Arc::new(Messages {
        db: db.clone(), store: store.clone(), fleet: fleet.clone(), access: access.clone(), people: people.clone(),
        policy: policy.clone(), submitter: submitter.clone(), retention: retention.clone(),
    });

    let events = Arc::new(Events::new(db.clone(), event_log.clone(), store.clone()));
    let shells = Shells::new(store.clone(), fleet.clone(), requests.clone());
    let membership = Arc::new(Membership::new(
        access.clone(), people.clone(), authority.clone(), fleet.clone(), addresses.clone(),
    ));
    let teams = Arc::new(Teams {
        db: db.clone(), events: event_log.clone(), people: people.clone(), fleet: fleet.clone(), changing: Default::default(),
    });
    let sign_in = Arc::new(SignIn::new(
        membership.clone(), teams.clone(), forges.clone(), master_key.clone(), settings.clone(), &console.url,
    )?);
    let nodes = Arc::new(Nodes::new(
        access.clone(), people.clone(), fleet.clone(), store.clone(), logs.clone(), repositories.clone(), events.clone(),
        requests.clone(),
    ));
    let links = Arc::new(NodeLinks::new(
        fleet.clone(), store.clone(), blobs, logs, repositories.clone(), retention.clone(), secrets.clone(),
        authority.clone(), addresses.clone(), requests, settings.clone(),
    ));

    let automations = Arc::new(Automations {
        db: db.clone(), events: event_log.clone(), access: access.clone(), people: people.clone(), secrets: secrets.clone(),
        repositories: repositories.clone(), store: store.clone(), fleet: fleet.clone(), publisher: publisher.clone(),
        submitter: submitter.clone(), messages: messages.clone(), settings: settings.clone(), changed: Default::default(),
        starting: Default::default(),
    });
    let webhooks = Arc::new(Webhooks {
        db: db.clone(), events: event_log, forges: forges.clone(), master_key, people: people.clone(), store: store.clone(),
        console_url: console.url.clone(), owners: events.clone(), changed: Notify::new(),
    });
    let schedules = Arc::new(Schedules::new(
        db.clone(), access.clone(), people, secrets.clone(), repositories.clone(), store.clone(), fleet.clone(), submitter.clone(),
    ));
    let inbox = crate::inbox::Inbox {
        db: db.clone(), store, fleet: fleet.clone(), jobs: jobs.clone(), nodes: nodes.clone(), publisher: publisher.clone(),
        automations: automations.clone(), schedules: schedules.clone(),
    };
    if schedules.seal_outdated().await? || had_plain_variables {
        db.purge(u64::MAX).await?;
    }

    let hub = Arc::new(Hub {
        access, addresses, artifacts, authority, automations, console, context, events, folder, forges, inbox, jobs, links, membership,
        messages, nodes, policy, publisher, repositories, retention, schedules, secrets, settings, shells, submitter, webhooks,
        sign_in, teams,
    });
    Ok(Wired { background: start_background(&hub, storage), hub, fleet })
}

/// Brings the rows of an earlier release up to date. Returns whether any had its variables in plain text.
async fn upgrade_jobs(store: &JobStore, secrets: &Secrets, repositories: &Repositories) -> StoreResult<bool> {
    let (mut had_plain_variables, mut names) = (false, std::collections::HashMap::new());
    for id in repositories.repository_ids().await? {
        names.extend(repositories.repository(&id).await?.map(|row| (id, row.name())));
    }
    let seal = store.rewrite_outdated(|record| {
        if let (None, Some(source)) = (&record.job.repository_name, &record.job.spec.source) {
            record.job.repository_name = names.get(&source.repository).cloned();
        }
        if record.sealed_env.is_none() {
            record.sealed_env = secrets.seal_variables(&record.job.spec)?;
            Arc::make_mut(&mut record.job.spec).env.values_mut().for_each(String::clear);
            had_plain_variables |= record.sealed_env.is_some();
        }
        Ok(())
    });
    seal.await?;
    Ok(had_plain_variables)
}

fn start_background(hub: &Arc<Hub>, Storage { db, events, .. }: Storage) -> Background {
    let mut background = Background::default();
    background.start("writing the audit log", Flusher(db));
    background.start("publishing", publishing::Queue::new(hub.publisher.clone()));
    background.start("following up late messages", LateMessages(hub.messages.clone()));
    background.start("running schedules", schedules::Runner::new(hub.schedules.clone()));
    background.start("running triggers and campaigns", runs::Runner::new(hub.automations.clone()));
    background.start("watching pull requests", pull_requests::Watcher::new(hub.automations.clone()));
    background.start("sending to webhooks", webhooks::Senders::new(hub.webhooks.clone()));
    background.start("renewing sign-ins", sign_in::Renewals(hub.sign_in.clone()));
    hub.retention.keep_sweeping(&mut background);
    background.start("merging packs", crate::repos::Compactor(hub.repositories.clone()));
    hub.schedules.keep_preparing(hub.settings.clone(), &mut background);
    if hub.settings.database.is_some() {
        hub.addresses.keep_current(&mut background);
    }

    let (access, keep_events, keep_audit) =
        (hub.access.clone(), hub.settings.keep_events, hub.settings.keep_audit);
    let pause = keep_events.min(keep_audit).clamp(Duration::from_secs(1), MAX_PAUSE_IN_PRUNING);
    background.repeat("freeing old events and audit entries", pause, pause, move || {
        let (events, access) = (events.clone(), access.clone());
        let before = |age: Duration| crate::clock::now().checked_sub(age).unwrap_or(Timestamp::MIN);
        async move {
            tokio::try_join!(events.free(before(keep_events)), access.audit.free(before(keep_audit)))?;
            Ok(())
        }
    });

    let folder = hub.folder.clone();
    background.repeat("keeping room in reserve", PAUSE_FOR_THE_RESERVE, PAUSE_FOR_THE_RESERVE, move || {
        Reserve::in_folder(&folder).take_back();
        std::future::ready(Ok(()))
    });
    background
}
