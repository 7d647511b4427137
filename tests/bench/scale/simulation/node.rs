//! A node that runs nothing, and tells the hub all that a real one would.
//!
//! A job's command says what to pretend: `sleep` takes a moment, `print N` has a log of N MiB, and any other ends at once.

use super::statements;
use anyhow::{Context, Result, bail, ensure};
use muster_common::base::ids::{AttemptId, Name};
use muster_common::base::keys::PrivateKey;
use muster_common::client::connect;
use muster_common::client::credentials::Credentials;
use muster_common::fleet::attestation::Evidence;
use muster_common::job::log::{self, LogStream};
use muster_common::{LINK_PROTOCOL, VERSION};
use muster_proto::v1::node_link_client::NodeLinkClient;
use muster_proto::v1::node_message::Message;
use muster_proto::v1::{self as proto, hub_message};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Channel;

const SLOTS: u32 = 2;
const SLEEP: Duration = Duration::from_millis(30);
const APPENDS_AT_ONCE: usize = 4;
pub(super) const FRAMES_A_MIB: u32 = 16;

pub(super) enum News {
    Attested,
    Ran(Ran),
}

/// A job whose end the hub has acknowledged.
pub(super) struct Ran {
    pub job: String,
    pub assigned_at: Instant,
    pub finishing_at: Instant,
}

#[derive(Clone)]
pub(super) struct Node {
    name: Name,
    key: Arc<PrivateKey>,
    hub: NodeLinkClient<Channel>,
    has_long_jobs: bool,
    news: mpsc::UnboundedSender<News>,
}

impl Node {
    pub(super) fn new(
        identity: &Credentials,
        has_long_jobs: bool,
        news: mpsc::UnboundedSender<News>,
    ) -> Result<Self> {
        let (name, key) = (identity.name.clone(), PrivateKey::from_pem(&identity.key_pem)?.into());
        Ok(Self {
            name,
            key,
            hub: NodeLinkClient::new(connect::authenticated(identity)?),
            has_long_jobs,
            news,
        })
    }

    /// Returns only if something fails.
    pub(super) async fn serve(mut self, pool: u32, mut is_open: watch::Receiver<bool>) -> Result<()> {
        let (say, said) = mpsc::unbounded_channel();
        say.send(Message::Hello(proto::Hello {
            protocol: LINK_PROTOCOL,
            features: muster_common::base::wire::strings(muster_common::fleet::feature::Feature::all()),
            version: VERSION.to_owned(),
            labels: [("pool".into(), pool.to_string()), ("host".into(), self.name.to_string())].into(),
            offered: Some(proto::Resources { slots: SLOTS, millicpus: 8000, memory_bytes: 32 << 30 }),
            ..Default::default()
        }))?;
        say.send(Message::Shortage(proto::Shortage { reason: Some("waiting for the start".to_owned()) }))?;
        let said =
            UnboundedReceiverStream::new(said).map(|message| proto::NodeMessage { message: Some(message) });
        let mut heard = self.hub.link(said).await?.into_inner();
        let (mut evidence, mut attempts) = (None, JoinSet::new());
        loop {
            let message = tokio::select! {
                message = heard.message() => message?.and_then(|heard| heard.message).context("the hub hung up")?,
                Ok(()) = is_open.changed() => {
                    say.send(Message::Shortage(proto::Shortage { reason: None }))?;
                    continue;
                }
                Some(ended) = attempts.join_next() => {
                    ended??;
                    continue;
                }
            };
            match message {
                hub_message::Message::Challenge(challenge) => {
                    let evidence = evidence.insert(statements::evidence(&self.name, challenge));
                    say.send(Message::Attestation(evidence.sign(&self.key)?))?;
                }
                hub_message::Message::Verdict(verdict) => {
                    ensure!(verdict.posture.is_some(), "it is quarantined: {}", verdict.reason());
                    self.tell(News::Attested);
                }
                hub_message::Message::Desired(desired) => {
                    ensure!(desired.attempts.len() <= SLOTS as usize, "it is overbooked");
                    let new = desired.attempts.into_iter().filter_map(|one| one.attempt.zip(one.assignment));
                    for (attempt, assignment) in new {
                        let evidence = evidence.clone().context("it got a job before it had attested")?;
                        say.send(Message::Accepted(attempt.clone()))?;
                        attempts.spawn(self.clone().run(
                            attempt.try_into()?,
                            assignment,
                            evidence,
                            Instant::now(),
                        ));
                    }
                }
                // There is only one hub to dial.
                hub_message::Message::Roster(_) => {}
                other => bail!("the hub has sent {other:?}"),
            }
        }
    }

    async fn run(
        mut self,
        id: AttemptId,
        assignment: proto::Assignment,
        evidence: Evidence,
        assigned_at: Instant,
    ) -> Result<()> {
        let run = statements::Run::new(id.clone(), assignment)?;
        let (mut log, mut report) = (appending(&id, 0, run.log()), run.signed_report(evidence, &self.key)?);
        match run.command() {
            [program] if program == "sleep" => tokio::time::sleep(SLEEP).await,
            [program, mib] if program == "print" => {
                log = self.print(&id, mib.parse()?).await?;
                // Hashing so much would measure the node.
                report.statement.clear();
            }
            _ if self.has_long_jobs => {
                self.hub.report_progress(run.progress(false)).await?;
                let length = self.hub.append_log(log).await?.into_inner().length;
                log = appending(&id, length, Vec::new());
            }
            _ => {}
        }
        let (report, log, progress) = (Some(report), Some(log), Some(run.progress(true)));
        let finishing_at = Instant::now();
        self.hub
            .finish(tokio_stream::once(proto::FinishRequest { report, log, progress, ..Default::default() }))
            .await?;
        self.tell(News::Ran(Ran { job: id.job.into(), assigned_at, finishing_at }));
        Ok(())
    }

    /// Sends all but the last frame, and returns that. Each frame is filled with the number of its MiB.
    async fn print(&self, id: &AttemptId, mib: u32) -> Result<proto::AppendLogRequest> {
        let (mut under_way, mut offset, mut last) = (VecDeque::new(), 0, Vec::new());
        for number in 0..mib {
            last = log::encode(
                LogStream::Stdout,
                &vec![number as u8; (1 << 20) / FRAMES_A_MIB as usize - log::HEADER],
            );
            let frames = last.repeat(FRAMES_A_MIB as usize - usize::from(number + 1 == mib));
            let (mut hub, request) = (self.hub.clone(), appending(id, offset, frames));
            offset += request.frames.len() as u64;
            let request = proto::AppendLogRequest { is_ahead: true, ..request };
            under_way.push_back(tokio::spawn(async move { hub.append_log(request).await }));
            let room = if number + 1 == mib { 0 } else { APPENDS_AT_ONCE - 1 };
            for append in under_way.drain(..under_way.len().saturating_sub(room)) {
                append.await??;
            }
        }
        Ok(appending(id, offset, last))
    }

    fn tell(&self, news: News) {
        // The fleet is going away, if this fails.
        let _ = self.news.send(news);
    }
}

fn appending(id: &AttemptId, offset: u64, frames: Vec<u8>) -> proto::AppendLogRequest {
    proto::AppendLogRequest { attempt: Some(id.into()), offset, frames: frames.into(), is_ahead: false }
}
