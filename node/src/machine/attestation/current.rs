//! Keeps the attestation true: what the hub last accepted, and when to attest again.

use crate::Identity;
use crate::sandbox::Sandboxes;
use muster_common::config::settings::Settings;
use muster_common::fleet::attestation::Evidence;
use muster_common::fleet::posture::Posture;
use muster_proto::v1::{Challenge, Verdict};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use tokio::sync::{Notify, watch};

/// How soon a quarantined node tries its canary again.
const QUARANTINE_RETRY: Duration = Duration::from_secs(10);
const ENGINE_POLL: Duration = Duration::from_secs(4);

/// The evidence that the hub accepted, or why the node is quarantined.
pub(crate) type Attestation = Result<Arc<Evidence>, String>;

pub(crate) struct Attester {
    pub(super) identity: Arc<Identity>,
    pub(super) settings: Arc<Settings>,
    pub(super) sandboxes: Arc<Sandboxes>,
    /// With the moment at which its canary began.
    latest: watch::Sender<Option<(Attestation, Instant)>>,
    /// The first sandbox that the hub accepted from this daemon.
    baseline: OnceLock<Arc<Evidence>>,
    wanted: Notify,
}

/// One run of the canary.
pub(crate) struct CanaryRun {
    pub evidence: Evidence,
    began: Instant,
    fingerprint: Option<String>,
}

impl CanaryRun {
    pub(crate) async fn run(attester: &Attester, challenge: &Challenge) -> Self {
        let began = Instant::now();
        let evidence = super::attest(attester, challenge, attester.baseline.get().map(Arc::as_ref)).await;
        let mut fingerprint = None;
        if evidence.failure.is_none() {
            // If the image has changed even while the canary ran, this stays unset, and so differs at the next look.
            let digest = evidence.image_digest.as_deref().unwrap_or_default();
            fingerprint = attester
                .sandboxes
                .executors
                .of(evidence.posture)
                .fingerprint()
                .await
                .filter(|found| found.contains(digest));
        }
        Self { evidence, began, fingerprint }
    }

    /// Records the hub's verdict. The future completes when it is time to attest again.
    pub(crate) fn judged(
        self,
        attester: Arc<Attester>,
        verdict: &Verdict,
    ) -> impl Future<Output = ()> + use<> {
        let (posture, is_accepted) = (self.evidence.posture, verdict.posture.is_some());
        let current =
            if is_accepted { Ok(Arc::new(self.evidence)) } else { Err(verdict.reason().to_owned()) };
        if let (Ok(evidence), true) = (&current, posture.is_confined()) {
            let _ = attester.baseline.set(evidence.clone());
        }
        attester.latest.send_replace(Some((current, self.began)));
        let every = attester.settings.attest_every;
        async move {
            let change = async {
                loop {
                    tokio::time::sleep(ENGINE_POLL).await;
                    if attester.sandboxes.executors.of(posture).fingerprint().await != self.fingerprint {
                        break;
                    }
                }
            };
            tokio::select! {
                () = tokio::time::sleep(if is_accepted { every } else { every.min(QUARANTINE_RETRY) }) => {}
                () = change, if is_accepted && posture == Posture::LinuxDockerLandlock => {}
                () = attester.wanted.notified() => {}
            }
        }
    }
}

impl Attester {
    pub(crate) fn new(identity: Arc<Identity>, settings: Arc<Settings>, sandboxes: Arc<Sandboxes>) -> Self {
        Self {
            identity,
            settings,
            sandboxes,
            latest: Default::default(),
            baseline: OnceLock::new(),
            wanted: Notify::new(),
        }
    }

    /// After a start, this waits for the first verdict.
    pub(crate) async fn current(&self) -> Attestation {
        self.since(None).await
    }

    /// The verdict on a canary that has not begun yet.
    pub(crate) async fn attest_again(&self) -> Attestation {
        let asked = Instant::now();
        self.wanted.notify_one();
        self.since(Some(asked)).await
    }

    async fn since(&self, moment: Option<Instant>) -> Attestation {
        let mut verdicts = self.latest.subscribe();
        let latest = verdicts
            .wait_for(|latest| latest.as_ref().is_some_and(|(_, began)| Some(*began) >= moment))
            .await;
        latest
            .ok()
            .and_then(|latest| Some(latest.as_ref()?.0.clone()))
            .unwrap_or_else(|| Err("the node is stopping".to_owned()))
    }

    /// The posture of this node's sandbox, even while it is quarantined.
    pub(crate) fn sandbox_posture(&self) -> Option<Posture> {
        let uses_docker = self.settings.executor == muster_common::config::settings::ExecutorChoice::Docker;
        uses_docker
            .then_some(Posture::LinuxDockerLandlock)
            .or(self.baseline.get().map(|evidence| evidence.posture))
    }
}
