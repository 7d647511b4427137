//! Where a run's sandbox comes from, and when it goes.

use crate::attempt::folder::AttemptFolder;
use crate::base::sandbox_dir::SandboxDir;
use crate::machine::attestation::{self, ProbeTargets};
use crate::sandbox::Sandboxes;
use crate::sandbox::executor::{Launch, ResolvedImage, SharedNetwork};
use crate::sandbox::spares::{SandboxProcesses, Started};
use crate::supervisor::{FinishedSupervisor, RunPosition, Start};
use crate::workspace::worktree::Mirrors;
use anyhow::{Result, bail};
use muster_common::fleet::attestation::{Evidence, Probes};
use parking_lot::{Mutex, MutexGuard};
use std::sync::Arc;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

/// A sandbox that has shown that it enforces what its node attested.
pub(super) struct Ready {
    pub processes: SandboxProcesses,
    pub start: Start,
    pub enforcement: Option<Probes>,
}

#[derive(Default)]
struct Slots {
    /// Started ahead, in the attempt's own folder.
    spare: Option<Started>,
    /// The removal of the last run's, which starts when the sender is dropped, or soon by itself.
    removal: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

pub(super) struct Launcher<'a> {
    folder: &'a AttemptFolder,
    sandboxes: &'a Arc<Sandboxes>,
    mirrors: &'a Mirrors,
    slots: Mutex<Slots>,
    /// Its receivers learn that the attempt is over when it is dropped.
    while_running: watch::Sender<()>,
}

impl<'a> Launcher<'a> {
    pub(super) fn new(
        folder: &'a AttemptFolder,
        sandboxes: &'a Arc<Sandboxes>,
        mirrors: &'a Mirrors,
        spare: Option<Started>,
    ) -> Self {
        let slots = Mutex::new(Slots { spare, removal: None });
        Self { folder, sandboxes, mirrors, slots, while_running: watch::Sender::default() }
    }
}

impl Launcher<'_> {
    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.slots.lock()
    }

    fn is_own(&self, sandbox: &SandboxDir) -> bool {
        (&sandbox.id, sandbox.posture) == (&self.folder.sandbox.id, self.folder.sandbox.posture)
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
        network: Option<&SharedNetwork>,
    ) -> Result<Ready> {
        // The next container may have the same name.
        let removal = self.slots().removal.take().map(|(_, removal)| removal);
        if let Some(removal) = removal {
            removal.await?;
        }
        let (sandboxes, sandbox) = (self.sandboxes, &self.folder.place_of(mark));
        let kind = self.folder.kind.clone();
        let platform = if sandbox.posture.is_confined() { platform } else { &ResolvedImage::default() };
        let objects = kind.repository.map(|repository| self.mirrors.objects(&repository));
        let launch = Launch {
            sandbox,
            platform,
            limits: kind.limits,
            objects: objects.as_deref(),
            network: network.filter(|_| sandbox.posture.is_confined()),
            service_user: None,
        };

        let spare = self.slots().spare.take_if(|_| self.is_own(sandbox));
        if let Some(spare) = spare {
            if let Some(processes) = spare.in_place_of(sandboxes, launch)
                && let Ok(ready) = self.probe_sandbox(processes, mark, launch, evidence).await
            {
                return Ok(ready);
            }
            sandboxes.executors.of(sandbox.posture).destroy(sandbox).await;
        }
        self.probe_sandbox(sandboxes.launch(launch).await?, mark, launch, evidence).await
    }

    async fn probe_sandbox(
        &self,
        mut processes: SandboxProcesses,
        mark: &RunPosition,
        launch: Launch<'_>,
        evidence: &Evidence,
    ) -> Result<Ready> {
        let (Launch { sandbox, platform, limits, .. }, step) =
            (launch, &self.folder.record.spec.steps[mark.step]);
        let start = self.sandboxes.plan(sandbox, &processes.supervisor, platform, step.command_to_run())?;
        let mut enforcement = None;
        if let Some(policy) = start.policy.clone() {
            let probe_targets = ProbeTargets::create(sandbox, limits)?;
            let probes =
                enforcement.insert(processes.supervisor.probe(policy, probe_targets.targets.clone()).await?);
            attestation::drop_foreign_limits(
                self.sandboxes.executors.of(sandbox.posture).limited_by(),
                probes,
            );
            if let Some(shortfall) = attestation::shortfall(&evidence.probes, probes) {
                bail!("in this job's sandbox, {shortfall}");
            }
        }
        Ok(Ready { processes, start, enforcement })
    }

    /// Has one more sandbox started for a job like this one, whose first run is in that place.
    pub(super) fn order_spare(&self, mark: &RunPosition, platform: ResolvedImage) {
        // A container would keep a built image from being removed, and one that is running cannot join another network
        // or see a new mount.
        if self.is_own(&self.folder.place_of(mark))
            && platform.image_build.is_none()
            && self.folder.record.spec.services.is_empty()
            && !crate::base::overlay::is_in_use(&self.folder.sandbox.folder)
        {
            let (sandboxes, kind) = (self.sandboxes.clone(), self.folder.kind.clone());
            let mut while_running = self.while_running.subscribe();
            let is_over = async move { _ = while_running.changed().await };
            self.sandboxes.later(is_over, async move { sandboxes.refill(kind, platform) });
        }
    }

    /// For a sandbox in which no process of the job is left. It goes once the attempt is over, or has no haste.
    pub(super) fn destroy_later(&self, sandbox: SandboxDir, supervisor: Option<FinishedSupervisor>) {
        let (sandboxes, (delay, release)) = (self.sandboxes.clone(), oneshot::channel());
        let removal = self.sandboxes.later(async { _ = release.await }, async move {
            drop(supervisor);
            sandboxes.executors.of(sandbox.posture).destroy(&sandbox).await;
        });
        self.slots().removal = Some((delay, removal));
    }

    pub(super) fn dismiss_spare(&self) {
        if self.slots().spare.take().is_some() {
            self.destroy_later(self.folder.sandbox.clone(), None);
        }
    }

    pub(super) fn create(&self, sandbox: &SandboxDir) -> Result<()> {
        if !self.is_spare(sandbox) {
            sandbox.create()?;
        }
        let mut sources = self.folder.record.spec.source.iter();
        sources.try_for_each(|source| sandbox.link_objects(&self.mirrors.objects(&source.repository)))
    }
}
