//! Decides who may have a shell, and joins their stream to the one that the job's node opens.

use crate::access::Action;
use crate::access::audit::AuditTarget;
use crate::api::grpc::{Answer, Caller, Items, Services};
use crate::fleet::AssignmentState;
use crate::nodes::node_requests::{NodeRequests, silent};
use muster_common::base::ids::{self, JobId, Name};
use muster_common::fleet::node::NodeState;
use muster_common::fleet::shell::QUEUE;
use muster_common::job::{Job, JobState};
use muster_proto::v1::{
    ShellInput, ShellOutput, ShellRequest, hub_message, shell_input, shell_output, shell_server::Shell,
};
use std::time::Duration;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

const NODE_DEADLINE: Duration = Duration::from_secs(20);

type Outgoing<T> = mpsc::Sender<Result<T, Status>>;

/// One party to a shell.
pub(crate) struct End<From, To> {
    caller: Caller,
    incoming: Streaming<From>,
    outgoing: Outgoing<To>,
}

type PersonEnd = End<ShellInput, ShellOutput>;
type NodeEnd = End<ShellOutput, ShellInput>;

pub(crate) type Shells = NodeRequests<NodeEnd>;

#[tonic::async_trait]
impl Shell for Services {
    type OpenStream = Items<ShellOutput>;
    type AttachStream = Items<ShellInput>;

    async fn open(&self, request: Request<Streaming<ShellInput>>) -> Answer<Items<ShellOutput>> {
        let (caller, mut incoming) = self.admit(request, Action::OpenShell).await?;
        let Some(shell_input::Message::Open(open)) =
            incoming.message().await?.and_then(|first| first.message)
        else {
            return Err(Status::invalid_argument("the first message must say which shell to open"));
        };
        let entry = self
            .entry(&caller, caller.via.into(), Action::OpenShell.name(), AuditTarget::job(&open.job))
            .await;
        self.recorded(entry, self.connect_shell(caller, open, incoming)).await
    }

    async fn attach(&self, request: Request<Streaming<ShellOutput>>) -> Answer<Items<ShellInput>> {
        let (caller, mut incoming) = self.admit(request, Action::RunAttempts).await?;
        let Some(shell_output::Message::Ticket(ticket)) =
            incoming.message().await?.and_then(|first| first.message)
        else {
            return Err(Status::invalid_argument("the first message must be a ticket"));
        };
        let (outgoing, messages) = mpsc::channel(QUEUE);
        if !self.shells.answer(caller.name.clone(), ticket, End { caller, incoming, outgoing }) {
            return Err(Status::not_found("nobody is waiting for this shell"));
        }
        Ok(Response::new(Box::pin(ReceiverStream::new(messages))))
    }
}

impl Services {
    async fn connect_shell(
        &self,
        caller: Caller,
        mut open: muster_proto::v1::OpenShell,
        incoming: Streaming<ShellInput>,
    ) -> Answer<Items<ShellOutput>> {
        let job =
            self.once_accepted(&self.job_for(&caller, Action::OpenShell, &open.job).await?.job.id).await?;
        let name = node_with_worktree(&job).map_err(Status::failed_precondition)?;
        if open.on_host || !job.posture.is_some_and(|posture| posture.is_confined()) {
            self.check_host_access(&caller, name).await?;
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
        let node = self.shells.ask(name, ticket, message, NODE_DEADLINE).await.ok_or_else(|| silent(name))?;
        tracing::info!(job = %job.id, node = %name, by = %caller.name, "a shell was asked for");
        let (outgoing, messages) = mpsc::channel(QUEUE);
        tokio::spawn(self.clone().relay(End { caller, incoming, outgoing }, node));
        Ok(Response::new(Box::pin(ReceiverStream::new(messages))))
    }

    /// A job counts as running a moment before its node has heard of it.
    async fn once_accepted(&self, id: &JobId) -> Result<Job, Status> {
        let mut watcher = self.fleet.watchers.watch(id);
        loop {
            let record = self.stored_job(id).await?;
            let (AssignmentState::Assigned, JobState::Running, Some(node)) =
                (record.assignment, record.job.state, &record.job.node)
            else {
                return Ok(record.job);
            };
            tokio::time::timeout(NODE_DEADLINE, watcher.changed()).await.map_err(|_| silent(node))?;
        }
    }

    async fn check_host_access(&self, caller: &Caller, node: &Name) -> Result<(), Status> {
        let name = node.clone();
        let (allow_host, described) =
            self.fleet.apply(move |fleet, _| (fleet.allow_host(&name), fleet.describe_node(&name))).await?;
        let person = &caller.name;
        match allow_host {
            Some(listed) if listed.allows(person, caller.is_admin()) => Ok(()),
            Some(_) => Err(Status::permission_denied(format!(
                "this shell would run unconfined on the host, and node {node} does not let {person} do that; its owner can \
                 add {person} to `allow_host` in its muster.toml, and restart it"
            ))),
            None if described.is_some_and(|it| it.state == NodeState::Quarantined.to_string()) => {
                Err(Status::failed_precondition(format!(
                    "node {node} is quarantined, and opens no shell; `muster node show {node}` says why"
                )))
            }
            None => Err(silent(node)),
        }
    }

    /// Runs until one of the two goes or is revoked. The node ends the shell when its stream closes.
    async fn relay(self, mut person: PersonEnd, mut node: NodeEnd) {
        let name = node.caller.name.clone();
        let input = async {
            while let Ok(Some(message)) = person.incoming.message().await {
                let _ = node.outgoing.send(Ok(message)).await;
            }
        };
        let output = async {
            while let Ok(Some(message)) = node.incoming.message().await {
                // To wait here would hold up all else on the node's connection.
                if person.outgoing.try_send(Ok(message)).is_err() {
                    return Status::resource_exhausted("the shell's output is not being read");
                }
            }
            Status::aborted(format!("node {name} has stopped or lost its connection, which ends the shell"))
        };
        let failure = tokio::select! {
            () = input => return,
            () = person.outgoing.closed() => return,
            failure = output => failure,
            failure = self.revocation_of(&mut person.caller) => failure,
            _ = self.revocation_of(&mut node.caller) => Status::aborted(format!("node {name} was revoked")),
        };
        drop(node);
        let _ = person.outgoing.send(Err(failure)).await;
    }

    async fn revocation_of(&self, caller: &mut Caller) -> Status {
        loop {
            // The sender lives as long as the hub.
            let _ = caller.revocations.changed().await;
            if let Err(refusal) = self.holder_of(&caller.key).await {
                return refusal;
            }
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
