//! `muster shell`: a person's command or terminal in an attempt's tree, in a sandbox like the job's or on the host.
//!
//! The [`ShellSessions`] says when the tree may be entered. A `helper` process owns all that a shell starts, and ends it
//! even if the daemon dies. The rest moves bytes between the shell and a stream to the hub.

mod forward;
mod process;
mod pump;
mod sessions;

pub(crate) use sessions::{ShellRegistry, ShellSessions};

use crate::base::hub_client::HubClient;
use crate::machine::attestation::Attester;
use crate::sandbox::Sandboxes;
use anyhow::{Context, Result, ensure};
use muster_common::base::ids::{AttemptId, Name};
use muster_common::base::wire;
use muster_common::client::connect;
use muster_common::describe;
use muster_common::fleet::shell::QUEUE;
use muster_common::job::step::Place;
use muster_proto::v1::shell_client::ShellClient;
use muster_proto::v1::shell_output::Message;
use muster_proto::v1::{OpenShell, ShellEnded, ShellOutput, ShellRequest, ShellStarted};
use process::{Process, Streams};
use pump::Person;
use sessions::SessionGuard;
use std::sync::Arc;
use tokio::sync::{mpsc, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

pub(crate) struct Shells {
    pub registry: Arc<ShellRegistry>,
    pub node_name: Name,
    pub hub: HubClient,
    pub attester: Arc<Attester>,
    pub sandboxes: Arc<Sandboxes>,
}

/// Answers the hub's request with a stream of its own, and serves the shell on it.
pub(crate) async fn attach(shells: Arc<Shells>, request: ShellRequest) {
    let (outgoing, queue) = mpsc::channel(QUEUE);
    let messages = tokio_stream::once(Message::Ticket(request.ticket.clone()))
        .chain(ReceiverStream::new(queue))
        .map(|message| ShellOutput { message: Some(message) });
    let mut hub = ShellClient::new(shells.hub.channel());
    let incoming = match hub.attach(messages).await {
        Ok(answer) => answer.into_inner(),
        Err(status) => return tracing::warn!("cannot attach a shell: {}", connect::explain(&status)),
    };
    let person = Person::new(outgoing);
    let serve = async {
        let ended = serve(&shells, request, &person).await;
        let refusal = |error| ShellEnded { exit_code: None, reason: Some(describe(&error)) };
        person.send(Message::Ended(ended.unwrap_or_else(refusal))).await;
    };
    tokio::join!(person.listen(incoming), serve);
}

async fn serve(shells: &Shells, request: ShellRequest, person: &Person) -> Result<ShellEnded> {
    let open = wire::required(request.open, "shell to open")?;
    let attempt = AttemptId { job: open.job.parse()?, number: request.attempt };
    let name: Name = request.person.try_into()?;
    let session = tokio::select! {
        session = admit(shells, &attempt, &name, request.person_is_admin, open.on_host) => session?,
        () = person.gone() => return Ok(ShellEnded::default()),
    };
    let is_confined = !open.on_host && session.sandbox().posture.is_confined();
    let port = open.port.map(u16::try_from).transpose()?;
    session
        .record(&name, is_confined, port)
        .await
        .context("the shell cannot be recorded for the receipt, so it was not started")?;
    tracing::info!(%attempt, by = %name, "a shell begins");
    let sandbox = session.sandbox();
    let started = ShellStarted {
        job: open.job.clone(),
        node: shells.node_name.to_string(),
        user: crate::supervisor::shell::user_name(),
        tree: sandbox.tree().display().to_string(),
        job_place: Place::of(sandbox.posture).to_string(),
        is_confined,
    };
    if let Some(port) = port {
        return forward::connect(port, started, session, person).await;
    }
    person.send(Message::Started(started)).await;
    let own = is_confined.then(|| sandbox.beside());
    own.iter().for_each(|own| shells.sandboxes.container_jobs.add(own, &attempt.job));
    let ended = run(shells, own.as_ref(), open, session, person).await;
    if let Some(own) = own {
        shells.sandboxes.executors.of(own.posture).destroy(&own).await;
    }
    tracing::info!(%attempt, by = %name, "the shell is over");
    ended
}

/// The hub has checked this too, but the node's owner should not have to rely on that.
async fn admit(
    shells: &Shells,
    attempt: &AttemptId,
    person: &Name,
    is_admin: bool,
    on_host: bool,
) -> Result<SessionGuard> {
    let evidence = shells.attester.current().await.map_err(anyhow::Error::msg)?;

    let job = &attempt.job;
    let sessions = shells.registry.of(attempt).with_context(|| {
        format!("the worktree of job {job} is gone from its node; `muster pull {job}` fetches its work")
    })?;
    ensure!(is_admin || sessions.submitter == *person, "job {job} is {}'s", sessions.submitter);
    let is_confined = !on_host && sessions.sandbox.posture.is_confined();
    ensure!(
        is_confined || evidence.allow_host.allows(person, is_admin),
        "the node's `allow_host` does not list {person}"
    );
    sessions.enter().await
}

/// Without a sandbox of its `own`, the shell runs on the host.
async fn run(
    shells: &Shells,
    own: Option<&crate::base::sandbox_dir::SandboxDir>,
    open: OpenShell,
    session: SessionGuard,
    person: &Person,
) -> Result<ShellEnded> {
    let (process, Streams { input, output, errors }) = Process::start(shells, own, open, &session).await?;
    let is_over = watch::Sender::new(false);
    // This never waits for the person, so one who has stopped reading cannot hold up the job.
    let life = async {
        let interruption = async {
            tokio::select! {
                why = session.closing() => format!("the shell was ended, because {why}"),
                () = person.gone() => "the person has gone".to_owned(),
            }
        };
        let ended = process.wait(interruption).await;
        session.leave().await;
        is_over.send_replace(true);
        ended
    };
    let finish = async {
        let drain = |source, wrap| person.show(source, wrap, is_over.subscribe());
        tokio::join!(life, drain(output.clone(), Message::Stdout), drain(errors, Message::Stderr)).0
    };
    tokio::select! {
        ended = finish => ended,
        never = person.feed(input) => match never {},
        never = person.follow_window(output.clone()) => match never {},
    }
}
