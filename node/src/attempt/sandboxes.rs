//! Where a run's sandbox comes from, and when it goes.

use super::record::Record;
use super::run::Attempt;
use crate::Node;
use crate::machine::attestation::{self, ProbeTargets};
use crate::sandbox::executor::{Launch, Limits, ResolvedImage, SandboxDir};
use crate::sandbox::helper_job::SiblingSandbox;
use crate::sandbox::spares::{Kind, SandboxProcesses, SpareSandbox, Started};
use crate::supervisor::{FinishedSupervisor, RunPosition, Start};
use anyhow::{Result, bail};
use muster_common::fleet::attestation::{Evidence, Probes};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

/// A sandbox that has shown that it enforces what its node attested.
pub(super) struct Ready {
    pub processes: SandboxProcesses,
    pub start: Start,
    pub enforcement: Option<Probes>,
}

/// An attempt's sandboxes in which no step runs.
#[derive(Default)]
pub(super) struct SandboxSlots {
    slots: Mutex<Slots>,
    /// Never sent on. It goes with the attempt.
    is_held: watch::Sender<()>,
}

#[derive(Default)]
struct Slots {
    /// Started ahead, in the attempt's own folder.
    spare: Option<Started>,
    /// The removal of the last run's, which starts when the sender is dropped, or soon by itself.
    removal: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

pub(super) fn kind(node: &Node, Record { spec, posture, .. }: &Record) -> Kind {
    let limits = Limits {
        millicpus: spec.millicpus.unwrap_or(node.offered.millicpus),
        memory_bytes: spec.memory_bytes.unwrap_or(node.offered.memory_bytes / 4 * 3),
        processes: node.settings.max_processes,
    };
    let repository = spec.source.as_ref().map(|source| source.repository.clone());
    Kind { posture: *posture, image: spec.image.clone(), limits, repository }
}

impl Attempt {
    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.standby.slots.lock()
    }

    pub(super) fn with(self, spare: Option<SpareSandbox>) -> Self {
        self.slots().spare = spare.map(|spare| spare.started);
        self
    }

    fn is_own(&self, sandbox: &SandboxDir) -> bool {
        (&sandbox.id, sandbox.posture) == (&self.sandbox.id, self.sandbox.posture)
    }

    pub(super) fn is_spare(&self, sandbox: &SandboxDir) -> bool {
        self.is_own(sandbox) && self.slots().spare.is_some()
    }

    /// Not given up on a stop: a container whose creation is dropped half way may appear later.
    pub(super) async fn launch(
        &self,
        mark: &RunPosition,
        platform: &ResolvedImage,
        evidence: &Evidence,
    ) -> Result<Ready> {
        // The next container may have the same name.
        let removal = self.slots().removal.take().map(|(_, removal)| removal);
        if let Some(removal) = removal {
            removal.await?;
        }
        let (node, sandbox) = (&self.node, &self.place_of(mark));
        let kind = kind(node, &self.record);
        let platform = if sandbox.posture.is_confined() { platform } else { &ResolvedImage::default() };
        let objects = kind.repository.map(|repository| node.mirrors.objects(&repository));
        let launch = Launch { sandbox, platform, limits: kind.limits, objects: objects.as_deref() };

        let spare = self.slots().spare.take_if(|_| self.is_own(sandbox));
        if let Some(spare) = spare {
            if let Some(processes) = spare.in_place_of(node, launch)
                && let Ok(ready) = self.probe_sandbox(processes, mark, launch, evidence).await
            {
                return Ok(ready);
            }
            node.executors.of(sandbox.posture).destroy(sandbox).await;
        }
        self.probe_sandbox(node.launch(launch).await?, mark, launch, evidence).await
    }

    async fn probe_sandbox(
        &self,
        mut processes: SandboxProcesses,
        mark: &RunPosition,
        launch: Launch<'_>,
        evidence: &Evidence,
    ) -> Result<Ready> {
        let (Launch { sandbox, platform, limits, .. }, step) = (launch, &self.record.spec.steps[mark.step]);
        let start =
            sandbox.plan(&processes.supervisor, platform, &self.node.settings, step.command_to_run())?;
        let mut enforcement = None;
        if let Some(policy) = start.policy.clone() {
            let probe_targets = ProbeTargets::create(sandbox, limits)?;
            let probes =
                enforcement.insert(processes.supervisor.probe(policy, probe_targets.targets.clone()).await?);
            attestation::drop_foreign_limits(self.node.executors.of(sandbox.posture).limited_by(), probes);
            if let Some(shortfall) = attestation::shortfall(&evidence.probes, probes) {
                bail!("in this job's sandbox, {shortfall}");
            }
        }
        Ok(Ready { processes, start, enforcement })
    }

    /// Has one more sandbox started for a job like this one, whose first run is in that place.
    pub(super) fn order_spare(&self, mark: &RunPosition, platform: ResolvedImage) {
        // A container would keep a built image from being removed.
        if self.is_own(&self.place_of(mark)) && platform.image_build.is_none() {
            let (node, kind) = (self.node.clone(), kind(&self.node, &self.record));
            let mut is_held = self.standby.is_held.subscribe();
            let is_over = async move { _ = is_held.changed().await };
            self.node.spares.later(is_over, async move { node.refill(kind, platform) });
        }
    }

    /// For a sandbox in which no process of the job is left. It goes once the attempt is over, or has no haste.
    pub(super) fn destroy_later(&self, sandbox: SandboxDir, supervisor: Option<FinishedSupervisor>) {
        let (node, (hold, release)) = (self.node.clone(), oneshot::channel());
        let removal = self.node.spares.later(async { _ = release.await }, async move {
            drop(supervisor);
            node.executors.of(sandbox.posture).destroy(&sandbox).await;
        });
        self.slots().removal = Some((hold, removal));
    }

    /// How to start a sandbox beside the job's, for a shell or for the job's git.
    pub(super) fn sibling(&self, of: &SandboxDir, platform: &ResolvedImage) -> SiblingSandbox {
        let Kind { limits, repository, .. } = kind(&self.node, &self.record);
        let mut platform = platform.clone();
        platform.env.insert("MUSTER_JOB_ID".to_owned(), self.record.attempt.job.to_string());
        let objects = repository.map(|repository| self.node.mirrors.objects(&repository));
        SiblingSandbox { of: of.clone(), platform, limits, objects, env: self.record.spec.env.clone() }
    }

    pub(super) fn dismiss_spare(&self) {
        if self.slots().spare.take().is_some() {
            self.destroy_later(self.sandbox.clone(), None);
        }
    }
}
