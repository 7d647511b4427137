//! Where a step runs: in a container, in the host sandbox or unconfined.

pub(crate) mod agents;
pub(crate) mod containers;
pub(crate) mod executor;
pub(crate) mod helper_job;
pub(crate) mod spares;

use crate::base::confine::Policy;
use crate::base::disk::Disk;
use crate::base::folders::Folders;
use crate::base::sandbox_dir::{
    AGENTS, HOME, JOB, MUSTER, NVM_SHIMS, OBJECTS, RUNTIME, SCRATCH_FOLDERS, STANDARD_PATH, SandboxDir,
    TRUST, USER_NAME,
};
use crate::supervisor::{IdleSupervisor, Start};
use crate::workspace::worktree::Mirrors;
use anyhow::Result;
use executor::{Executors, ResolvedImage};
use muster_common::config::settings::Settings;
use std::sync::Arc;

/// Starts and removes the node's sandboxes, and keeps some started ahead.
pub(crate) struct Sandboxes {
    pub executors: Executors,
    pub agents: agents::NodeAgents,
    pub container_jobs: containers::ContainerJobs,
    /// Whether confined and unconfined steps work on an overlay, once that has been tried.
    can_mount: [tokio::sync::OnceCell<bool>; 2],
    spares: spares::Spares,
    folders: Folders,
    settings: Arc<Settings>,
    mirrors: Arc<Mirrors>,
    disk: Arc<Disk>,
}

impl Sandboxes {
    pub(crate) fn new(
        executors: Executors,
        folders: Folders,
        settings: Arc<Settings>,
        mirrors: Arc<Mirrors>,
        disk: Arc<Disk>,
    ) -> Self {
        let spares = spares::Spares::new(&settings);
        Self {
            agents: agents::NodeAgents::new(&folders, &settings),
            executors,
            container_jobs: Default::default(),
            can_mount: Default::default(),
            spares,
            folders,
            settings,
            mirrors,
            disk,
        }
    }

    /// Whether a cache can be mounted for a step. Only a try shows that, since an engine may not see the node's mounts.
    pub(crate) async fn can_mount(&self, posture: muster_common::fleet::posture::Posture) -> bool {
        let try_it = || async {
            let tried = helper_job::run_on_overlay(self, posture).await;
            tried
                .inspect_err(|error| {
                    tracing::info!("caches are copied, since they cannot be mounted: {error:#}")
                })
                .is_ok()
        };
        crate::base::confine::User::current().is_root()
            && *self.can_mount[usize::from(posture.is_confined())].get_or_init(try_it).await
    }

    /// Whether a step must pause when the daemon goes, since nothing then watches for the machine's owner.
    pub(crate) fn pauses_unwatched(&self) -> bool {
        self.settings.when == muster_common::config::settings::When::Idle
    }

    /// How to start this command here. Fails if the sandbox should have Landlock and cannot.
    pub(crate) fn plan(
        &self,
        sandbox: &SandboxDir,
        supervisor: &IdleSupervisor,
        platform: &ResolvedImage,

        command: Vec<String>,
    ) -> Result<Start> {
        let tree = sandbox.view().tree;
        let mut start = Start {
            tree,
            env: platform.env.clone(),
            command,
            grace: self.settings.grace,
            ..Start::default()
        };
        start.env.insert("PWD".to_owned(), start.tree.display().to_string());
        if sandbox.posture.is_confined() {
            let own = [("HOME", HOME), ("USER", USER_NAME), ("LOGNAME", USER_NAME), ("TMPDIR", "/tmp")];
            start.env.extend(own.map(|(name, value)| (name.to_owned(), value.to_owned())));
            agents::add_to_path(
                start.env.entry("PATH".to_owned()).or_insert_with(|| STANDARD_PATH.to_owned()),
            );
            let abi = supervisor.landlock_abi.clone().map_err(anyhow::Error::msg)?;
            start.policy = Some(Policy {
                abi: abi.min(self.settings.max_landlock_abi.unwrap_or(abi)),
                read_root_except: Some(vec![JOB.into(), MUSTER.into()]),
                read: [RUNTIME, AGENTS, OBJECTS, TRUST, NVM_SHIMS].map(Into::into).into(),
                write: [HOME, "/dev/shm"]
                    .into_iter()
                    .chain(SCRATCH_FOLDERS.map(|(_, place)| place))
                    .map(Into::into)
                    .chain([start.tree.clone()])
                    .collect(),
                write_existing: vec!["/dev".into(), "/proc".into()],
            });
        }
        Ok(start)
    }
}
