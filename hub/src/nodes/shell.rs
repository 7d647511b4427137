//! Decides who may have a shell, and joins their stream to the one that the job's node opens.

use crate::access::{Action, Actor, Items, Resource, authorize};
use crate::fleet::node_requests::silent;
use crate::fleet::{AssignmentState, Dispatcher, JobStore};
use muster_common::Error;
use muster_common::base::ids::{self, JobId, Name};
use muster_common::fleet::feature::Feature;
use muster_common::fleet::node::NodeState;
use muster_common::fleet::shell::QUEUE;
use muster_common::job::{Job, JobState};
use muster_proto::v1::{ShellInput, ShellOutput, ShellRequest, hub_message, shell_input, shell_output};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tracing::Instrument;

const NODE_DEADLINE: Duration = Duration::from_secs(20);

type Outgoing<T> = mpsc::Sender<Result<T, Error>>;

/// One party to a shell.
pub(crate) struct End<From, To> {
    caller: Actor,
    incoming: Items<From>,
    outgoing: Outgoing<To>,
}

type PersonEnd = End<ShellInput, ShellOutput>;
pub(super) type NodeEnd = End<ShellOutput, ShellInput>;

pub(crate) struct Shells {
    store: JobStore,
    fleet: Dispatcher,
    requests: Arc<super::Requests>,
}

impl Shells {
    pub(crate) fn new(store: JobStore, fleet: Dispatcher, requests: Arc<super::Requests>) -> Self {
        Self { store, fleet, requests }
    }

    pub(crate) async fn open(
        &self,
        caller: &Actor,
        mut incoming: Items<ShellInput>,
    ) -> Result<Items<ShellOutput>, Error> {
        authorize(caller, Action::OpenShell, Resource::Hub)?;
        let Some(shell_input::Message::Open(open)) =
            incoming.try_next().await?.and_then(|first| first.message)
        else {
            return Err(Error::invalid("the first message must say which shell to open"));
        };
        let target = self.store.audit_target(caller, &open.job).await.with("port", open.port);
        caller.audited(Action::OpenShell, target, self.connect_shell(caller.clone(), open, incoming)).await
    }

    pub(crate) async fn attach(
        &self,
        caller: &Actor,
        mut incoming: Items<ShellOutput>,
    ) -> Result<Items<ShellInput>, Error> {
        authorize(caller, Action::RunAttempts, Resource::Hub)?;
        let Some(shell_output::Message::Ticket(ticket)) =
            incoming.try_next().await?.and_then(|first| first.message)
        else {
            return Err(Error::invalid("the first message must be a ticket"));
        };
        let (outgoing, messages) = mpsc::channel(QUEUE);
        if !self.requests.shells.answer(
            caller.name.clone(),
            ticket,
            End { caller: caller.clone(), incoming, outgoing },
        ) {
            return Err(Error::not_found("nobody is waiting for this shell"));
        }
        Ok(Box::pin(ReceiverStream::new(messages)))
    }

    async fn connect_shell(
        &self,
        caller: Actor,
        mut open: muster_proto::v1::OpenShell,
        incoming: Items<ShellInput>,
    ) -> Result<Items<ShellOutput>, Error> {
        let job = self
            .once_accepted(&self.store.job_for(&caller, Action::OpenShell, &open.job).await?.job.id)
            .await?;
        let name = node_with_worktree(&job).map_err(Error::refused)?;
        if open.on_host || !job.posture.is_some_and(|posture| posture.is_confined()) {
            self.check_host_access(&caller, name).await?;
        } else {
            let name = name.clone();
            self.fleet.apply(move |fleet, _| fleet.check_feature(&name, Feature::ConfinedShells)).await??;
        }
        if open.port.is_some() {
            let name = name.clone();
            self.fleet.apply(move |fleet, _| fleet.check_feature(&name, Feature::Forwarding)).await??;
        }
        open.job = job.id.to_string();
        let request = ShellRequest {
            ticket: ids::random_id(),
            open: Some(open),
            attempt: job.attempt,
            person: caller.name.to_string(),
            person_is_admin: caller.is_admin(),
        };
        let (ticket, message) = (request.ticket.clone(), hub_message::Message::Shell(request));
        let node = self
            .requests
            .shells
            .ask(name, ticket, message, NODE_DEADLINE)
            .await
            .ok_or_else(|| silent(name))?;
        tracing::info!(job = %job.id, node = %name, by = %caller.name, "a shell was asked for");
        let (outgoing, messages) = mpsc::channel(QUEUE);
        tokio::spawn(relay(End { caller, incoming, outgoing }, node).in_current_span());
        Ok(Box::pin(ReceiverStream::new(messages)))
    }

    /// A job counts as running a moment before its node has heard of it.
    async fn once_accepted(&self, id: &JobId) -> Result<Job, Error> {
        let mut watcher = self.fleet.watchers.watch(id);
        loop {
            let record = self.store.get(id).await?;
            let (AssignmentState::Assigned, JobState::Running, Some(node)) =
                (record.assignment, record.job.state, &record.job.node)
            else {
                return Ok(record.job);
            };
            tokio::time::timeout(NODE_DEADLINE, watcher.changed()).await.map_err(|_| silent(node))?;
        }
    }

    async fn check_host_access(&self, caller: &Actor, node: &Name) -> Result<(), Error> {
        let name = node.clone();
        let (allow_host, described) =
            self.fleet.apply(move |fleet, _| (fleet.allow_host(&name), fleet.describe_node(&name))).await?;
        let person = &caller.name;
        match allow_host {
            Some(listed) if listed.allows(person, caller.is_admin()) => Ok(()),
            Some(_) => Err(Error::denied(format!(
                "this shell would run unconfined on the host, and node {node} does not let {person} do that"
            ))
            .hint(format!(
                "its owner can \
                 add {person} to `allow_host` in its muster.toml, and restart it"
            ))),
            None if described.is_some_and(|it| it.state == NodeState::Quarantined.to_string()) => {
                Err(Error::refused(format!("node {node} is quarantined, and opens no shell"))
                    .hint(format!("`muster node show {node}` says why")))
            }
            None => Err(silent(node)),
        }
    }
}

fn node_with_worktree(job: &Job) -> Result<&Name, String> {
    let id = &job.id;
    match (job.state, &job.node) {
        (JobState::Running | JobState::Paused, Some(node)) => Ok(node),
        (JobState::Lost, _) => Err(format!("job {id} {}, so its worktree is out of reach", job.ending())),
        (state, _) if !state.has_ended() => {
            Err(format!("job {id} is still {state}, and has no worktree yet; `muster why {id}` says why"))
        }
        _ if job.spec.source.is_none() => Err(format!("job {id} has ended, and its folder is gone")),
        _ => {
            Err(format!("job {id} has ended, and its worktree is gone; `muster pull {id}` fetches its work"))
        }
    }
}

/// Runs until one of the two goes or is revoked. The node ends the shell when its stream closes.
async fn relay(mut person: PersonEnd, mut node: NodeEnd) {
    let name = node.caller.name.clone();
    let input = async {
        while let Ok(Some(message)) = person.incoming.try_next().await {
            let _ = node.outgoing.send(Ok(message)).await;
        }
    };
    let output = async {
        while let Ok(Some(message)) = node.incoming.try_next().await {
            // To wait here would hold up all else on the node's connection.
            if person.outgoing.try_send(Ok(message)).is_err() {
                return Error::exhausted("the shell's output is not being read");
            }
        }
        Error::aborted(format!("node {name} has stopped or lost its connection, which ends the shell"))
    };
    let failure = tokio::select! {
        () = input => return,
        () = person.outgoing.closed() => return,
        failure = output => failure,
        failure = person.caller.revoked() => failure,
        _ = node.caller.revoked() => Error::aborted(format!("node {name} was revoked")),
    };
    drop(node);
    let _ = person.outgoing.send(Err(failure)).await;
}
