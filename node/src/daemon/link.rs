//! The node's one stream to the hub.

use crate::Node;
use crate::attempt::Attempts;
use crate::machine::attestation::CanaryRun;
use muster_common::base::backoff::Backoff;
use muster_common::base::wire;
use muster_common::client::{address_book, connect};
use muster_common::{LINK_PROTOCOL, VERSION};
use muster_proto::v1::{self as proto, NodeMessage, hub_message, node_message::Message};
use std::sync::Arc;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

/// Reconnects for ever. It returns only when the hub has revoked the node.
pub(crate) async fn stay_connected(node: &Arc<Node>, attempts: &Arc<Attempts>) {
    let mut backoff = Backoff::default();
    let mut last_complaint = String::new();
    loop {
        let status = run_session(node, attempts, &mut backoff)
            .await
            .err()
            .unwrap_or_else(|| Status::unavailable("the hub hung up"));
        if status.code() == Code::Unauthenticated {
            return;
        }
        let complaint = connect::explain(&status).to_string();
        if backoff.is_fresh() || complaint != last_complaint {
            tracing::warn!("{complaint}; trying again");
        }
        last_complaint = complaint;
        backoff.pause().await;
    }
}

async fn run_session(
    node: &Arc<Node>,
    attempts: &Arc<Attempts>,
    backoff: &mut Backoff,
) -> Result<(), Status> {
    let hello = proto::Hello {
        protocol: LINK_PROTOCOL,
        version: VERSION.to_owned(),
        labels: node.settings.labels.clone(),
        offered: Some(node.offered.into()),
        repositories: wire::strings(node.mirrors.repositories()),
        attempts: attempts.held().iter().map(Into::into).collect(),
        kept_jobs: wire::strings(crate::machine::removal::kept_jobs(node)),
        secrets: node.secrets.list().into_iter().map(Into::into).collect(),
    };
    let (outgoing, queue) = mpsc::channel(64);
    let mut presence = node.presence.subscribe();
    let opening = [Message::Hello(hello), Message::Presence(presence.borrow_and_update().clone())];
    let messages = tokio_stream::iter(opening).chain(ReceiverStream::new(queue));
    let messages = messages.map(|message| NodeMessage { message: Some(message) });
    let mut incoming = node.hub().link(messages).await?.into_inner();
    // Dropped with the stream, which ends what is only waiting to send on it.
    let mut timers = JoinSet::new();
    timers.spawn(report_shortages(node.clone(), outgoing.clone()));
    timers.spawn(report_presence(presence, outgoing.clone()));
    let (mut last_verdict, mut on_trial) = (None, None);
    while let Some(proto::HubMessage { message }) = incoming.message().await? {
        match message {
            Some(hub_message::Message::Challenge(challenge)) => {
                let (concluded, trial) = oneshot::channel();
                on_trial = Some(trial);
                // Its own task: a canary that is dropped half way would leave its sandbox behind.
                tokio::spawn(answer_challenge(node.clone(), challenge, concluded, outgoing.clone()));
            }
            Some(hub_message::Message::Verdict(verdict)) => {
                *backoff = Backoff::default();
                if let Some(trial) = on_trial.take().and_then(|mut trial| trial.try_recv().ok()) {
                    let (until_due, outgoing) = (trial.judged(node.clone(), &verdict), outgoing.clone());
                    while timers.try_join_next().is_some() {}
                    timers.spawn(async move {
                        until_due.await;
                        let _ = outgoing.send(Message::ChallengeRequest(proto::ChallengeRequest {})).await;
                    });
                }
                if last_verdict.as_ref() != Some(&verdict) {
                    announce(last_verdict.insert(verdict));
                }
            }
            Some(hub_message::Message::Desired(desired)) => attempts.reconcile(desired, &outgoing),
            Some(hub_message::Message::DiagnosisRequest(_)) => {
                // Its own task, for the same reason as the canary.
                tokio::spawn(send_diagnosis(node.clone(), outgoing.clone()));
            }
            Some(hub_message::Message::Shell(request)) => {
                tokio::spawn(crate::shell::attach(node.clone(), request));
            }
            Some(hub_message::Message::Sweep(order)) => {
                let (node, outgoing) = (node.clone(), outgoing.clone());
                timers.spawn(async move {
                    let ticket = order.ticket.clone();
                    let sweep = Some(crate::machine::gc::sweep(&node, order).await);
                    let _ = outgoing.send(Message::Swept(proto::Swept { ticket, sweep })).await;
                });
            }
            Some(hub_message::Message::Roster(roster)) => {
                address_book::note(&node.identity.credentials.hub.authority_sha256, &roster.addresses);
            }
            // From a newer hub.
            None => {}
        }
    }
    Ok(())
}

async fn answer_challenge(
    node: Arc<Node>,
    challenge: proto::Challenge,
    concluded: oneshot::Sender<CanaryRun>,
    outgoing: mpsc::Sender<Message>,
) {
    let trial = CanaryRun::run(&node, &challenge).await;
    let signed = trial.evidence.sign(&node.key);
    let _ = concluded.send(trial);
    match signed {
        Ok(attestation) => drop(outgoing.send(Message::Attestation(attestation)).await),
        Err(error) => tracing::error!("cannot sign the attestation: {error:#}"),
    }
}

async fn report_shortages(node: Arc<Node>, outgoing: mpsc::Sender<Message>) {
    let mut shortage = node.shortage.subscribe();
    loop {
        let reason = shortage.borrow_and_update().clone();
        let sent = outgoing.send(Message::Shortage(proto::Shortage { reason })).await;
        if sent.is_err() || shortage.changed().await.is_err() {
            return;
        }
    }
}

async fn report_presence(
    mut presence: tokio::sync::watch::Receiver<proto::Presence>,
    outgoing: mpsc::Sender<Message>,
) {
    while presence.changed().await.is_ok() {
        let message = Message::Presence(presence.borrow_and_update().clone());
        let _ = outgoing.send(message).await;
    }
}

async fn send_diagnosis(node: Arc<Node>, outgoing: mpsc::Sender<Message>) {
    match serde_json::to_string(&crate::machine::doctor::diagnose(&node).await) {
        Ok(json) => drop(outgoing.send(Message::Diagnosis(proto::Diagnosis { json })).await),
        Err(error) => tracing::error!("cannot write the diagnosis: {error}"),
    }
}

fn announce(verdict: &proto::Verdict) {
    match &verdict.posture {
        Some(posture) => tracing::info!(%posture, "the hub accepted this node's attestation"),
        None => tracing::error!("this node is quarantined and takes no work: {}", verdict.reason()),
    }
}
