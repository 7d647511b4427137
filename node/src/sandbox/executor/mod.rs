//! The ways of starting a sandbox. Jobs and the canary take the same path through them.

mod cgroups;
mod docker;
mod from_host;
mod home_toolchains;
mod host;
mod nvm;
mod runtime;

pub(crate) use docker::container_name;
pub(crate) use home_toolchains::HomeToolchains;
pub(crate) use host::{SYSTEM_FOLDERS, drop_steering_variables};

use crate::base::confine::User;
use crate::base::folders::Folders;
use crate::base::resources::Limits;
use crate::base::sandbox_dir::SandboxDir;
use crate::supervisor::{IdleSupervisor, Running, Spool};
use anyhow::{Result, bail};
use async_trait::async_trait;
use muster_common::base::home::Home;
use muster_common::base::ids::{CommitId, LfsId, RepositoryId};
use muster_common::base::keys::{self, PrivateKey};
use muster_common::config::settings::{ExecutorChoice, Settings};
use muster_common::fleet::attestation::LimitedBy;
use muster_common::fleet::posture::Posture;
use muster_common::job::receipt::ImageBuild;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;

/// What a job will find around it.
#[derive(Default, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct ResolvedImage {
    pub image_digest: Option<String>,
    pub image_build: Option<ImageBuild>,
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Copy)]
pub(crate) struct Launch<'a> {
    pub sandbox: &'a SandboxDir,
    pub platform: &'a ResolvedImage,
    /// For an executor that can enforce them. The hub gives the others no job that asks for a limit.
    pub limits: Limits,
    /// The mirror's objects, to be borrowed read-only.
    pub objects: Option<&'a Path>,
    /// Without one, the sandbox has a network of its own.
    pub network: Option<&'a SharedNetwork>,
    /// Set for a service's own image, which gets none of the job's files: the user that it starts as.
    pub service_user: Option<&'a str>,
}

/// The network of a sandbox that is running, which a job's steps and services share.
#[derive(Clone, PartialEq)]
pub(crate) struct SharedNetwork {
    pub owner: SandboxDir,
    pub spool: Spool,
}

/// What an image says about how to run it.
pub(crate) struct ServiceImage {
    pub platform: ResolvedImage,
    pub user: String,
    pub working_folder: String,
    pub entrypoint: Vec<String>,
    pub command: Vec<String>,
    pub health_check: Vec<String>,
    pub tcp_ports: Vec<String>,
}

pub(crate) type Progress<'a> = &'a (dyn Fn(&str) + Sync);

/// An image to build from a repository.
pub(crate) struct ImageBuildRequest<'a> {
    pub repository: &'a RepositoryId,
    pub commit: &'a CommitId,
    /// A Dockerfile or a devcontainer.json.
    pub file: &'a str,
    pub omit: &'a [String],
    /// A node with an `egress_ceiling` cannot hold a build to it.
    pub may_build: bool,
    /// Gets Git LFS objects into `lfs_objects`.
    pub fetch_lfs: &'a (dyn Fn(Vec<LfsId>) -> Pin<Box<dyn Future<Output = Result<()>> + Send + 'a>> + Sync),
    pub lfs_objects: PathBuf,
    pub objects: PathBuf,
    /// Holds the commit, if that is a snapshot.
    pub snapshot_pack: Option<PathBuf>,
    /// The image is kept for as long as this attempt's folder is there.
    pub attempt_folder: &'a Path,
    /// For lines that every reader of the log gets.
    pub note: Progress<'a>,
    pub progress: Progress<'a>,
}

#[async_trait]
pub(crate) trait Executor: Send + Sync {
    /// Looks afresh at whatever the executor depends on. Returns the container engine's name, if it has one.
    async fn examine(&self) -> Result<Option<String>> {
        Ok(None)
    }

    /// Changes when the engine or the node's image does. Cheap enough to ask every few seconds.
    async fn fingerprint(&self) -> Option<String> {
        None
    }

    /// What in its set-up is a likely cause of a failed canary.
    fn suspects(&self) -> Option<String> {
        None
    }

    /// `None` if it enforces no limits.
    fn limited_by(&self) -> Option<LimitedBy>;

    /// May be dropped at any point.
    async fn prepare(&self, image: Option<&str>, progress: Progress<'_>) -> Result<ResolvedImage>;

    /// Takes the place of [`Self::prepare`], and may be dropped at any point too.
    async fn build(&self, _recipe: ImageBuildRequest<'_>) -> Result<ResolvedImage> {
        bail!("this node runs no containers, so it cannot build an image")
    }

    /// May be dropped at any point too.
    async fn service_image(&self, _image: &str, _progress: Progress<'_>) -> Result<ServiceImage> {
        bail!("this node runs no containers, so a service cannot have an image")
    }

    /// Starts a sandbox that knows no job yet. Whether or not this works, [`Self::destroy`] must follow.
    async fn launch(&self, launch: Launch<'_>) -> Result<IdleSupervisor>;

    /// What a sandbox that was launched now would get from the machine, beyond its [`Launch`]. One that was
    /// started ahead is of use only while this stays the same.
    fn surroundings(&self) -> Result<String> {
        Ok(String::new())
    }

    /// Finds the supervisor that an earlier daemon started, if it still runs.
    async fn reattach(&self, spool: &Spool) -> Result<Option<Running>> {
        Running::reattach(spool)
    }

    /// Removes all of a sandbox but its folder. Returns whether it had run out of memory.
    async fn destroy(&self, _sandbox: &SandboxDir) -> bool {
        false
    }
}

pub(crate) struct Executors {
    docker: docker::DockerExecutor,
    host_sandbox: host::HostExecutor,
    plain: host::HostExecutor,
    confined_user: User,
    pub runtime: Arc<runtime::Runtime>,
}

fn node_label(key: &PrivateKey) -> String {
    keys::sha256_hex(key.public_key())[..16].to_owned()
}

/// Removes what a node has made outside its folder. Its jobs must have ended.
pub(crate) async fn remove_traces(settings: &Settings, folders: &Folders, key: &PrivateKey) -> Result<()> {
    let label = node_label(key);
    let has_entries = |folder| crate::base::folders::entries(folder).is_ok_and(|found| !found.is_empty());
    if has_entries(&folders.sandboxes) || has_entries(&folders.spares) {
        cgroups::Cgroups::find(&label).iter().for_each(cgroups::Cgroups::sweep);
    }
    match docker::Engine::connect(settings.docker_host.as_deref()).await {
        Ok(engine) => docker::remove_all(&engine, folders, label).await,
        Err(error) if has_entries(&folders.images) => Err(error.context("the node has built images")),
        // A container of a stopped engine has ended, and most machines that have no engine never had one.
        Err(_) => Ok(()),
    }
}

impl Executors {
    pub(crate) fn new(home: &Home, folders: &Folders, settings: &Settings, key: &PrivateKey) -> Result<Self> {
        let runtime = Arc::new(runtime::Runtime::install(folders)?);
        let node_label = node_label(key);
        let daemon = User::current();
        Ok(Self {
            host_sandbox: host::HostExecutor::confined(home, settings, runtime.clone(), &node_label)?,
            docker: docker::DockerExecutor::new(settings, folders, runtime.clone(), node_label),
            plain: host::HostExecutor::plain(),
            confined_user: if daemon.is_root() {
                User { uid: settings.job_uid, gid: settings.job_uid }
            } else {
                daemon
            },
            runtime,
        })
    }

    pub(crate) fn of(&self, posture: Posture) -> &dyn Executor {
        match posture {
            Posture::LinuxDockerLandlock => &self.docker,
            Posture::LinuxLandlock => &self.host_sandbox,
            Posture::LinuxHost | Posture::MacosHost => &self.plain,
        }
    }

    /// The engine's filter for this node's containers.
    pub(crate) fn own_containers(&self) -> std::collections::HashMap<String, Vec<String>> {
        self.docker.own_containers()
    }

    pub(crate) fn user(&self, posture: Posture) -> User {
        if posture.is_confined() { self.confined_user } else { User::current() }
    }
}

pub struct Choice {
    /// Never `Auto`.
    pub executor: ExecutorChoice,
    pub why: String,
}

pub async fn choose_executor(settings: &Settings) -> Result<Choice> {
    use ExecutorChoice::{Auto, Docker, Host};
    let (executor, why) = match (settings.executor, &settings.image) {
        (Docker, _) if !cfg!(target_os = "linux") => {
            bail!("only Linux nodes run jobs in containers; use --executor host")
        }
        (Docker, None) => bail!("the docker executor needs an image for its jobs; give one with --image"),
        (Auto | Host, _) if !cfg!(target_os = "linux") => {
            (Host, "only Linux nodes have a sandbox".to_owned())
        }
        (asked @ (Docker | Host), _) => (asked, "it was asked for".to_owned()),
        (Auto, None) => (Host, "no image is configured (with --image, Docker is tried first)".to_owned()),
        (Auto, Some(image)) => match docker::Engine::connect(settings.docker_host.as_deref()).await {
            Ok(engine) => (Docker, format!("{} answers and the image {image} is configured", engine.name)),
            Err(error) => (Host, format!("{error:#}")),
        },
    };
    let chosen = match executor {
        Docker => "using the docker executor",
        _ if cfg!(target_os = "linux") => "using the host sandbox",
        _ => "jobs run unconfined",
    };
    Ok(Choice { executor, why: format!("{chosen}, because {why}") })
}
