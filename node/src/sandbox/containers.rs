//! Tells the hub how this node's containers fare. It only listens to the engine, so no job waits for it.

use crate::base::hub_client::HubClient;
use crate::base::sandbox_dir::SandboxDir;
use crate::sandbox::Sandboxes;
use crate::sandbox::executor::container_name;
use anyhow::{Context, Result};
use bollard::models::{ContainerSummary, EventMessage};
use bollard::query_parameters::{EventsOptions, ListContainersOptions};
use bollard::{API_DEFAULT_VERSION, Docker};
use jiff::Timestamp;
use muster_common::base::backoff::Backoff;
use muster_common::base::ids::JobId;
use muster_common::config::settings::ExecutorChoice;
use muster_common::json::events::{CONTAINER_VERSION, ContainerState};
use muster_proto::v1::events_client::EventsClient;
use muster_proto::v1::{ContainerStatus, ReportContainersRequest};
use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_stream::StreamExt;

/// What happens within this time goes to the hub in one report.
const GATHER: Duration = Duration::from_millis(250);
const MAX_IN_A_REPORT: usize = 1000;
const DEADLINE: Duration = Duration::from_secs(30);
const ACTIONS: [(&str, ContainerState); 4] = [
    ("create", ContainerState::Created),
    ("start", ContainerState::Running),
    ("die", ContainerState::Exited),
    ("destroy", ContainerState::Removed),
];

/// The job in each container, by the container's name. No label can say it, since a spare starts before its job is known.
#[derive(Default)]
pub(crate) struct ContainerJobs(watch::Sender<HashMap<String, Occupant>>);

struct Occupant {
    job: JobId,
    folder: PathBuf,
}

impl ContainerJobs {
    pub(crate) fn add(&self, sandbox: &SandboxDir, job: &JobId) {
        if sandbox.posture == muster_common::fleet::posture::Posture::LinuxDockerLandlock {
            let occupant = Occupant { job: job.clone(), folder: sandbox.folder.clone() };
            self.0.send_modify(|all| drop(all.insert(container_name(sandbox), occupant)));
        }
    }

    /// Gives each container its job, and returns those that had none before.
    fn name(&self, known: &mut Known) -> Vec<ContainerStatus> {
        let mut named = Vec::new();
        self.0.send_if_modified(|all| {
            for (_, status) in known.0.values_mut().filter(|(_, status)| status.job.is_none()) {
                status.job = all.get(&status.name).map(|occupant| occupant.job.to_string());
                named.extend(status.job.is_some().then(|| status.clone()));
            }
            all.retain(|_, occupant| occupant.folder.exists());
            false
        });
        named
    }
}

/// Never returns. After any failure it lists the containers afresh, so the hub misses at most their passing states.
pub(crate) async fn keep_reporting(hub: &HubClient, sandboxes: &Sandboxes) {
    let mut backoff = Backoff::default();
    loop {
        let ended = match sandboxes.settings.executor {
            ExecutorChoice::Docker => follow(hub, sandboxes, &mut backoff).await,
            // It may have had containers under its earlier settings.
            _ => report(hub, Vec::new(), true).await,
        };
        let Err(error) = ended else { break };

        tracing::debug!("cannot report on containers: {error:#}");
        backoff.pause().await;
    }
    std::future::pending().await
}

async fn report(hub: &HubClient, containers: Vec<ContainerStatus>, complete: bool) -> Result<()> {
    let mut hub = EventsClient::new(hub.channel());
    timeout(DEADLINE, hub.report_containers(ReportContainersRequest { containers, complete })).await??;
    Ok(())
}

async fn follow(hub: &HubClient, sandboxes: &Sandboxes, backoff: &mut Backoff) -> Result<()> {
    let socket = sandboxes.settings.docker_socket();
    let engine = Docker::connect_with_unix(&socket, DEADLINE.as_secs(), API_DEFAULT_VERSION)?;
    let engine = engine.negotiate_version().await?;
    let mut filters = sandboxes.executors.own_containers();
    let mut arrivals = sandboxes.container_jobs.0.subscribe();

    // The engine replays what has happened since then, so nothing falls between the list and the stream.
    let since = Timestamp::now();
    let options = ListContainersOptions { all: true, filters: Some(filters.clone()), ..Default::default() };
    let mut known = Known::default();
    for container in timeout(DEADLINE, engine.list_containers(Some(options))).await?? {
        known.add(&engine, container).await;
    }
    sandboxes.container_jobs.name(&mut known);
    report(hub, known.0.values().map(|(_, status)| status.clone()).collect(), true).await?;

    filters.insert("type".to_owned(), vec!["container".to_owned()]);
    filters.insert("event".to_owned(), ACTIONS.map(|(action, _)| action.to_owned()).into());
    let since = Some(format!("{}.{:09}", since.as_second(), since.subsec_nanosecond()));
    let mut events =
        Box::pin(engine.events(Some(EventsOptions { since, until: None, filters: Some(filters) })));
    loop {
        let mut changes = tokio::select! {
            first = events.next() => Vec::from_iter(known.apply(first.context("the engine has stopped")??)),
            _ = arrivals.changed() => sandboxes.container_jobs.name(&mut known),
        };
        let due = Instant::now() + GATHER;
        while changes.len() < MAX_IN_A_REPORT
            && let Ok(event) = timeout_at(due, events.next()).await
        {
            changes.extend(sandboxes.container_jobs.name(&mut known));
            changes.extend(known.apply(event.context("the engine has stopped")??));
        }
        changes.extend(sandboxes.container_jobs.name(&mut known));
        report(hub, changes, false).await?;
        *backoff = Backoff::default();
    }
}

/// By id. A job's container has no network, and so no ports.
#[derive(Default)]
struct Known(HashMap<String, (ContainerState, ContainerStatus)>);

fn status(id: &str, name: &str, image: &str) -> ContainerStatus {
    let (id, name, image) = (id.to_owned(), name.trim_start_matches('/').to_owned(), image.to_owned());
    ContainerStatus { version: CONTAINER_VERSION, id, name, image, ..Default::default() }
}

impl Known {
    async fn add(
        &mut self,
        engine: &Docker,
        ContainerSummary { id, names, image, state, .. }: ContainerSummary,
    ) {
        let (Some(id), Some(name)) = (id, names.and_then(|names| names.into_iter().next())) else { return };
        let state = state.and_then(|state| state.to_string().parse().ok()).unwrap_or(ContainerState::Exited);
        let inspected =
            timeout(DEADLINE, engine.inspect_container(&id, None)).await.ok().and_then(Result::ok);
        let started_at = inspected.and_then(|it| it.state?.started_at?.parse::<Timestamp>().ok());
        let status = ContainerStatus {
            state: state.to_string(),
            // One that has not started has the year 1.
            started_at: started_at.map(Timestamp::as_millisecond).filter(|at| *at > 0),
            ..status(&id, &name, &image.unwrap_or_default())
        };
        self.0.insert(id, (state, status));
    }

    /// The container's new status, unless the event is one that the list has overtaken.
    fn apply(
        &mut self,
        EventMessage { action, actor, time_nano, .. }: EventMessage,
    ) -> Option<ContainerStatus> {
        let (_, state) = ACTIONS.into_iter().find(|(word, _)| action.as_deref() == Some(*word))?;
        let (id, attributes) = actor.and_then(|actor| actor.id.zip(actor.attributes))?;
        let mut status = match self.0.get(&id) {
            Some((before, _)) if *before >= state => return None,
            Some((_, status)) => status.clone(),
            None => status(&id, attributes.get("name")?, attributes.get("image")?),
        };
        status.state = state.to_string();
        match state {
            ContainerState::Running => status.started_at = time_nano.map(|at| at / 1_000_000),
            ContainerState::Removed => return self.0.remove(&id).map(|_| status),
            _ => {}
        }
        self.0.insert(id, (state, status.clone()));
        Some(status)
    }
}
