//! Sandboxes that are started before their job is known. Each serves one job.

use crate::base::resources::Limits;
use crate::base::sandbox_dir::SandboxDir;
use crate::network::IdleProxy;
use crate::sandbox::Sandboxes;
use crate::sandbox::executor::{Launch, ResolvedImage};
use crate::supervisor::IdleSupervisor;
use crate::workspace::pool::Pending;
use anyhow::Result;
use muster_common::base::ids::{RepositoryId, SandboxId};
use muster_common::fleet::posture::Posture;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

/// One for the next job, and one that starts while that job runs.
const MAX_OF_A_KIND: usize = 2;

/// What a job asks of its sandbox.
#[derive(Clone, PartialEq)]
pub(crate) struct Kind {
    pub posture: Posture,
    pub image: Option<String>,
    pub limits: Limits,
    pub repository: Option<RepositoryId>,
}

pub(crate) struct SpareSandbox {
    pub sandbox: SandboxDir,
    pub started: Started,
}

/// The processes of one run, before they know it.
pub(crate) struct SandboxProcesses {
    pub supervisor: IdleSupervisor,
    pub proxy: Option<IdleProxy>,
}

pub(crate) struct Started {
    processes: SandboxProcesses,
    conditions: Conditions,
}

/// What may have changed between a spare's start and its job's.
#[derive(PartialEq)]
struct Conditions {
    platform: ResolvedImage,
    /// The mirror may have been freed and fetched again.
    objects_inode: Option<u64>,
    surroundings: String,
}

impl Conditions {
    fn now(sandboxes: &Sandboxes, Launch { sandbox, platform, objects, .. }: Launch<'_>) -> Result<Self> {
        Ok(Self {
            platform: platform.clone(),
            objects_inode: objects.map(|objects| objects.metadata()).transpose()?.map(|folder| folder.ino()),
            surroundings: sandboxes.executors.of(sandbox.posture).surroundings()?,
        })
    }
}

impl Started {
    /// `None` unless it is all that a launch would give now.
    pub(crate) fn in_place_of(self, sandboxes: &Sandboxes, launch: Launch<'_>) -> Option<SandboxProcesses> {
        let is_current = launch.network.is_none()
            && !crate::base::overlay::is_in_use(&launch.sandbox.folder)
            && Conditions::now(sandboxes, launch).is_ok_and(|now| now == self.conditions);
        let SandboxProcesses { supervisor, proxy } = &self.processes;
        (is_current && supervisor.is_waiting() && proxy.iter().all(IdleProxy::is_waiting))
            .then_some(self.processes)
    }
}

impl Sandboxes {
    /// Whether or not this works, the sandbox must be destroyed.
    pub(crate) async fn launch(&self, launch: Launch<'_>) -> Result<SandboxProcesses> {
        let (posture, proxy) = (launch.sandbox.posture, IdleProxy::start_for(launch.sandbox.posture)?);
        Ok(SandboxProcesses { supervisor: self.executors.of(posture).launch(launch).await?, proxy })
    }

    /// Its folder is then among those of jobs' sandboxes.
    pub(crate) async fn take_sandbox(self: &Arc<Self>, kind: &Kind) -> Option<SpareSandbox> {
        let spare = self.spares.sandboxes.take_finished(kind)?.await.ok()??;
        let sandbox =
            SandboxDir::at(&self.folders, spare.sandbox.id.clone(), kind.posture, spare.sandbox.user);
        if std::fs::rename(&spare.sandbox.folder, &sandbox.folder).is_err() {
            self.take_down(&spare.sandbox).await;
            return None;
        }
        Some(SpareSandbox { sandbox, ..spare })
    }

    /// Starts one more sandbox like one that a job has just had.
    pub(crate) fn refill(self: &Arc<Self>, kind: Kind, platform: ResolvedImage) {
        if self.wants_spares() {
            let start = || self.spares.spawn_background(self.clone().start_spare(kind.clone(), platform));
            self.dismantle(self.spares.sandboxes.add(kind.clone(), MAX_OF_A_KIND, start));
        }
    }

    async fn start_spare(self: Arc<Self>, kind: Kind, platform: ResolvedImage) -> Option<SpareSandbox> {
        let (id, posture) = (SandboxId::random(), kind.posture);
        let folder = self.folders.spares.join(id.as_str());
        let sandbox = SandboxDir { folder, id, posture, user: self.executors.user(posture) };
        let objects = kind.repository.map(|repository| self.mirrors.objects(&repository));
        let launch = Launch {
            sandbox: &sandbox,
            platform: &platform,
            limits: kind.limits,
            objects: objects.as_deref(),
            network: None,
            service_user: None,
        };
        let started = async {
            sandbox.create()?;
            let conditions = Conditions::now(&self, launch)?;
            anyhow::Ok(Started { processes: self.launch(launch).await?, conditions })
        };
        match started.await {
            Ok(started) => return Some(SpareSandbox { sandbox, started }),
            Err(error) => tracing::warn!("cannot start a sandbox ahead: {error:#}"),
        }
        self.take_down(&sandbox).await;
        None
    }

    pub(super) fn dismantle(self: &Arc<Self>, spares: Vec<Pending<SpareSandbox>>) {
        for making in spares {
            let sandboxes = self.clone();
            self.spares.spawn_background(async move {
                if let Ok(Some(SpareSandbox { sandbox, started })) = making.await {
                    drop(started);
                    sandboxes.take_down(&sandbox).await;
                }
            });
        }
    }

    /// For a sandbox in which no job has run.
    pub(crate) async fn take_down(&self, sandbox: &SandboxDir) {
        self.executors.of(sandbox.posture).destroy(sandbox).await;
        self.folders.discard(&sandbox.folder);
    }
}
