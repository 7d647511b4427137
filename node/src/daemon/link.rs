//! The node's one stream to the hub.

use crate::attempt::Attempts;
use crate::base::disk::Disk;
use crate::base::hub_client::HubClient;
use crate::machine::attestation::{Attester, CanaryRun};
use crate::machine::gc::Gc;
use crate::machine::idle::IdleWatch;
use crate::shell::Shells;
use crate::{Identity, NodeSecrets};
use muster_common::base::backoff::Backoff;
use muster_common::base::keys::PrivateKey;
use muster_common::base::wire;
use muster_common::client::{address_book, connect};
use muster_common::config::settings::Settings;
use muster_common::{LINK_PROTOCOL, VERSION};
use muster_proto::v1::node_message::Message;
use muster_proto::v1::{self as proto, NodeMessage, hub_message};
use std::sync::Arc;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

/// The parts of the node that the hub's messages go to.
pub(super) struct Link {
    pub hub: HubClient,
    pub identity: Arc<Identity>,
    pub key: Arc<PrivateKey>,
    pub settings: Arc<Settings>,
    pub secrets: Arc<NodeSecrets>,
    pub disk: Arc<Disk>,
    pub idle: Arc<IdleWatch>,
    pub attester: Arc<Attester>,
    pub gc: Arc<Gc>,
    pub shells: Arc<Shells>,
    pub attempts: Arc<Attempts>,
}

/// Reconnects for ever. It returns only when the hub has revoked the node.
pub(super) async fn stay_connected(link: &Arc<Link>) {
    let mut backoff = Backoff::default();
    let mut last_complaint = String::new();
    loop {
        let status = run_session(link, &mut backoff)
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

async fn run_session(link: &Arc<Link>, backoff: &mut Backoff) -> Result<(), Status> {
    let hello = proto::Hello {
        protocol: LINK_PROTOCOL,
        features: wire::strings(muster_common::fleet::feature::Feature::all()),
        version: VERSION.to_owned(),
        labels: link.settings.labels.clone(),
        warm_repositories: wire::strings(link.gc.caches.repositories()),
        offered: Some(crate::base::resources::offered(&link.settings).into()),
        repositories: wire::strings(link.gc.mirrors.repositories()),
        attempts: link.attempts.report_on_connecting().iter().map(Into::into).collect(),
        kept_jobs: wire::strings(crate::machine::removal::kept_jobs(&link.gc)),
        secrets: link.secrets.list().into_iter().map(Into::into).collect(),
    };
    let (outgoing, queue) = mpsc::channel(64);
    let mut presence = link.idle.presence.subscribe();
    let opening = [Message::Hello(hello), Message::Presence(presence.borrow_and_update().clone())];
    let messages = tokio_stream::iter(opening).chain(ReceiverStream::new(queue));
    let messages = messages.map(|message| NodeMessage { message: Some(message) });
    let mut incoming = link.hub.link().link(messages).await?.into_inner();
    // Dropped with the stream, which ends what is only waiting to send on it.
    let mut timers = JoinSet::new();
    timers.spawn(report_shortages(link.clone(), outgoing.clone()));
    timers.spawn(report_presence(presence, outgoing.clone()));
    let (mut last_verdict, mut unjudged) = (None, None);
    while let Some(proto::HubMessage { message }) = incoming.message().await? {
        match message {
            Some(hub_message::Message::Challenge(challenge)) => {
                let (concluded, canary) = oneshot::channel();
                unjudged = Some(canary);
                // Its own task: a canary that is dropped half way would leave its sandbox behind.
                tokio::spawn(answer_challenge(link.clone(), challenge, concluded, outgoing.clone()));
            }
            Some(hub_message::Message::Verdict(verdict)) => {
                *backoff = Backoff::default();
                if let Some(canary) = unjudged.take().and_then(|mut canary| canary.try_recv().ok()) {
                    let (until_due, outgoing) =
                        (canary.judged(link.attester.clone(), &verdict), outgoing.clone());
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
            Some(hub_message::Message::Desired(desired)) => link.attempts.reconcile(desired, &outgoing),
            Some(hub_message::Message::DiagnosisRequest(_)) => {
                // Its own task, for the same reason as the canary.
                tokio::spawn(send_diagnosis(link.clone(), outgoing.clone()));
            }
            Some(hub_message::Message::Shell(request)) => {
                tokio::spawn(crate::shell::attach(link.shells.clone(), request));
            }
            Some(hub_message::Message::Sweep(order)) => {
                let (link, outgoing) = (link.clone(), outgoing.clone());
                timers.spawn(async move {
                    let ticket = order.ticket.clone();
                    let sweep = Some(crate::machine::gc::sweep(&link.gc, order).await);
                    let _ = outgoing.send(Message::Swept(proto::Swept { ticket, sweep })).await;
                });
            }
            Some(hub_message::Message::Roster(roster)) => {
                address_book::note(&link.identity.credentials.hub.authority_sha256, &roster.addresses);
            }
            // From a newer hub.
            None => {}
        }
    }
    Ok(())
}

async fn answer_challenge(
    link: Arc<Link>,
    challenge: proto::Challenge,
    concluded: oneshot::Sender<CanaryRun>,
    outgoing: mpsc::Sender<Message>,
) {
    let canary = CanaryRun::run(&link.attester, &challenge).await;
    let signed = canary.evidence.sign(&link.key);
    let _ = concluded.send(canary);
    match signed {
        Ok(attestation) => drop(outgoing.send(Message::Attestation(attestation)).await),
        Err(error) => tracing::error!("cannot sign the attestation: {error:#}"),
    }
}

async fn report_shortages(link: Arc<Link>, outgoing: mpsc::Sender<Message>) {
    let mut shortage = link.disk.shortage.subscribe();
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

async fn send_diagnosis(link: Arc<Link>, outgoing: mpsc::Sender<Message>) {
    match serde_json::to_string(
        &crate::machine::doctor::diagnose(&link.settings, &link.attester, &link.gc.sandboxes, &link.idle)
            .await,
    ) {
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
