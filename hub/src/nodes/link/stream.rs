//! One node's stream: its greeting, its attestations, and what it should be running.

use super::NodeLinks;
use crate::access::{Actor, Items};
use crate::fleet::{AssignmentState, Desired, JobRecord, NodeHello, Session, attestation};
use crate::nodes::Requests;
use crate::storage::db::StoreError;
use muster_common::Error;
use muster_common::base::ids::AttemptId;
use muster_common::fleet::feature::Feature;
use muster_common::job::grant::NodeSecret;
use tokio_stream::StreamExt;

use muster_common::base::wire::{self};
use muster_common::base::{keys, text};
use muster_common::job::spec;
use muster_common::{LINK_PROTOCOL, require};
use muster_proto::v1::{self as proto, HubMessage, NodeMessage, hub_message, node_message};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;

struct Link {
    links: Arc<NodeLinks>,

    node: Actor,
    outgoing: mpsc::Sender<Result<HubMessage, Error>>,
    /// The challenge that has not been answered yet.
    nonce: Option<String>,
    /// The attempts whose assignments have gone out on this stream.
    /// With each, how many of its messages have.
    sent: HashMap<AttemptId, usize>,
}

pub(crate) fn open(
    links: Arc<NodeLinks>,
    node: Actor,
    incoming: Items<NodeMessage>,
) -> ReceiverStream<Result<HubMessage, Error>> {
    let (outgoing, messages) = mpsc::channel(4);
    let mut link = Link { links, node, outgoing, nonce: None, sent: HashMap::new() };
    tokio::spawn(async move {
        if let Err(status) = link.run(incoming).await {
            let _ = link.outgoing.try_send(Err(status));
        }
    });
    ReceiverStream::new(messages)
}

impl Link {
    async fn run(&mut self, mut incoming: Items<NodeMessage>) -> Result<(), Error> {
        let Some(node_message::Message::Hello(hello)) =
            incoming.try_next().await?.and_then(|first| first.message)
        else {
            return Err(Error::invalid("the first message must be a Hello"));
        };
        let name = self.node.name.clone();
        let removed = self.links.retention.removed_among(&hello).await?;
        let greeting = greeting(hello)?;
        for attempt in &greeting.attempts {
            Box::pin(self.adopt_if_restored(attempt)).await?;
        }
        let connected = self.links.fleet.connect(name.clone(), greeting).await?;
        let (session, updates) =
            connected.ok_or_else(|| Error::unauthenticated("this node is not enrolled"))?;
        tracing::info!(node = %name, "connected");
        if removed != proto::SweepOrder::default() {
            self.send(hub_message::Message::Sweep(removed)).await?;
        }
        let ended = self.converse(session, incoming, updates).await;
        tracing::info!(node = %name, "disconnected");
        self.links.fleet.apply(move |fleet, now| fleet.disconnect(&name, session, now)).await?;
        ended
    }

    async fn adopt_if_restored(&self, attempt: &AttemptId) -> Result<(), Error> {
        if let Some(record) = self.links.store.job(&attempt.job).await? {
            self.links.adopt_restored(&self.node.name, attempt, record).await?;
        }
        Ok(())
    }

    async fn converse(
        &mut self,
        session: Session,
        mut incoming: Items<NodeMessage>,
        mut updates: watch::Receiver<Arc<Desired>>,
    ) -> Result<(), Error> {
        let Requests { diagnoses, shells, sweeps } = &*self.links.requests;
        diagnoses.connect(&self.node.name, &self.outgoing);
        shells.connect(&self.node.name, &self.outgoing);
        sweeps.connect(&self.node.name, &self.outgoing);
        self.challenge().await?;
        let mut hub_addresses = self.links.addresses.watch();
        // It may have changed since the node's connection was made.
        if !hub_addresses.borrow().is_empty() {
            hub_addresses.mark_changed();
        }
        loop {
            tokio::select! {
                Ok(()) = hub_addresses.changed() => {
                    let addresses = hub_addresses.borrow_and_update().clone();
                    self.send(hub_message::Message::Roster(proto::Roster { addresses })).await?;
                }
                message = incoming.try_next() => match message? {
                    Some(message) => self.receive(session, message).await?,
                    None => return Ok(()),
                },
                changed = updates.changed() => {
                    changed.map_err(|_| Error::unavailable("the hub closed this stream"))?;
                    let desired = updates.borrow_and_update().clone();
                    self.tell(&desired).await?;
                }
            }
        }
    }

    async fn receive(&mut self, session: Session, message: NodeMessage) -> Result<(), Error> {
        let name = self.node.name.clone();
        match message.message {
            Some(node_message::Message::ChallengeRequest(_)) => self.challenge().await,
            Some(node_message::Message::Attestation(attestation)) => {
                let nonce = self.nonce.take();
                let verdict = attestation::verify(
                    &attestation,
                    &name,
                    &self.node.key.public_key,
                    nonce.as_deref(),
                    self.node.posture,
                );
                let answer = proto::Verdict {
                    posture: verdict.as_ref().ok().map(|attested| attested.posture.to_string()),
                    reason: verdict.as_ref().err().cloned(),
                };
                tracing::debug!(node = %name, posture = ?answer.posture, quarantine = ?answer.reason, "attested");
                self.links.fleet.apply(move |fleet, now| fleet.attest(&name, session, verdict, now)).await?;
                self.send(hub_message::Message::Verdict(answer)).await
            }
            Some(node_message::Message::Accepted(attempt)) => {
                let attempt = attempt.try_into()?;
                Ok(self.links.fleet.post(move |fleet| fleet.accept(&name, &attempt)).await?)
            }
            Some(node_message::Message::Diagnosis(diagnosis)) => {
                self.links.requests.diagnoses.answer_all(&name, &diagnosis.json);
                Ok(())
            }
            Some(node_message::Message::Swept(swept)) => {
                self.links.requests.sweeps.answer(name, swept.ticket, swept.sweep.unwrap_or_default());
                Ok(())
            }
            Some(node_message::Message::Shortage(proto::Shortage { reason })) => {
                let reason = reason.map(|reason| text::shorten(&reason, 500));
                Ok(self.links.fleet.apply(move |fleet, _| fleet.set_shortage(&name, session, reason)).await?)
            }
            Some(node_message::Message::Presence(mut presence)) => {
                presence.in_use = presence.in_use.map(|why| text::shorten(&why, 500));
                Ok(self
                    .links
                    .fleet
                    .apply(move |fleet, _| fleet.set_presence(&name, session, presence))
                    .await?)
            }
            Some(node_message::Message::Hello(_)) => Err(Error::invalid("a second Hello")),
            // From a newer node.
            None => Ok(()),
        }
    }

    async fn challenge(&mut self) -> Result<(), Error> {
        let nonce = hex::encode(keys::random_secret::<16>().map_err(StoreError::failed)?);
        self.nonce = Some(nonce.clone());
        let programs = wire::strings(
            self.links
                .settings
                .agents
                .all()
                .map(|agent| agent.program.as_str())
                .chain(muster_common::job::tools::TOOLS)
                .collect::<BTreeSet<_>>(),
        );
        self.send(hub_message::Message::Challenge(proto::Challenge { nonce, programs })).await
    }

    async fn tell(&mut self, desired: &Desired) -> Result<(), Error> {
        let attempts = desired.jobs.iter().map(|record| {
            let is_new =
                record.assignment == AssignmentState::Assigned && !self.sent.contains_key(&record.attempt());
            let has_news = self.sent.get(&record.attempt()) != Some(&record.job.messages.len());
            Ok(proto::DesiredAttempt {
                attempt: Some((&record.attempt()).into()),
                cancel: record.cancelled_by.is_some(),
                parks_over: record.parks_over(),
                leave: record.checkpoints.is_leaving,
                checkpoints_asked: record.checkpoints.asked,
                halt: record.spending.halt.clone(),
                messages: record.job.messages.iter().filter(|_| has_news).cloned().map(Into::into).collect(),
                declined_rules: wire::strings(&record.declined_rules),
                added_rules: wire::strings(&record.added_rules),
                assignment: is_new.then(|| assignment(record, &self.links)).transpose()?,
            })
        });
        let message = proto::Desired {
            generation: desired.generation,
            attempts: attempts.collect::<Result<_, Error>>()?,
        };
        self.sent = desired.jobs.iter().map(|record| (record.attempt(), record.job.messages.len())).collect();
        self.send(hub_message::Message::Desired(message)).await
    }

    async fn send(&self, message: hub_message::Message) -> Result<(), Error> {
        let sent = self.outgoing.send(Ok(HubMessage { message: Some(message) })).await;
        sent.map_err(|_| Error::aborted("the node hung up"))
    }
}

fn assignment(record: &JobRecord, links: &NodeLinks) -> Result<proto::Assignment, Error> {
    let (mut grant, settings) = (record.grant.clone(), &links.settings);
    let has_team_budget = record.spending.has_team_budget;
    let limits_are_defaults =
        record.default_limits.spending && settings.daily_budget.is_none() && !has_team_budget;
    if let Some(left) = record.spending.max_cost.filter(|left| Some(*left) != record.job.spec.max_cost) {
        let why = match (record.spending.is_capped_by_daily_budget, has_team_budget) {
            (true, true) => "the daily budget",
            (true, false) => "the hub's daily budget",
            (false, _) => "--max-cost",
        };
        grant.warnings.push(format!("{left} is left of {why}, and the job stops if it spends that"));
    }
    Ok(proto::Assignment {
        request_id: record.request_id.clone(),

        brief: record.job.brief.clone(),
        spec: Some(links.secrets.with_variables(&record.job.spec, record.sealed_env.as_ref())?.into()),
        posture: record.job.posture.map(|posture| posture.to_string()).unwrap_or_default(),
        submitter: record.job.submitter.to_string(),
        submitter_is_admin: record.submitter_is_admin,
        manifest: record.manifest.clone().map(Into::into),
        grant: Some(grant.into()),
        inherited: record.job.inherited.clone().map(Into::into),
        held: record.job.secret_found().cloned(),
        lease_ms: record.leases.length.map(|length| length.as_millis() as u64),
        resumption: record.checkpoints.resumption.as_ref().map(|from| serde_json::json!(from).to_string()),
        branch_of: record.job.branch_of.to_string(),
        max_cost: record.spending.max_cost.map(|cost| cost.0),
        max_tokens: record.spending.max_tokens,
        prices: record.spending.max_cost.map(|_| serde_json::json!(settings.prices).to_string()),
        max_log_size: Some(settings.max_log_size),
        limits_are_defaults,
        max_unpriced_tokens: limits_are_defaults.then(|| settings.agent_max_tokens.unwrap_or(u64::MAX)),
    })
}

fn greeting(hello: proto::Hello) -> Result<NodeHello, Error> {
    require!(
        hello.protocol == LINK_PROTOCOL,
        "this node speaks protocol {} and the hub {LINK_PROTOCOL}; upgrade the {} first",
        hello.protocol,
        if hello.protocol > LINK_PROTOCOL { "hub" } else { "node" }
    );
    spec::check_labels(&hello.labels)?;
    Ok(NodeHello {
        version: text::shorten(&hello.version, 64),
        labels: hello.labels,
        features: Feature::known(&hello.features),
        offered: wire::required(hello.offered, "resources")?.into(),
        repositories: wire::parse_all(&hello.repositories)?.into_iter().collect(),
        warm_repositories: wire::parse_all(&hello.warm_repositories)?.into_iter().collect(),
        attempts: wire::convert_all(hello.attempts)?,
        secrets: node_secrets(hello.secrets)?,
    })
}

pub(crate) fn node_secrets(secrets: Vec<proto::NodeSecret>) -> Result<BTreeSet<NodeSecret>, Error> {
    require!(secrets.len() <= 256, "a node keeps at most 256 secrets");
    Ok(wire::convert_all(secrets)?.into_iter().collect())
}
