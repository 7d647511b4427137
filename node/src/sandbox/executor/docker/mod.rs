//! The docker executor: one container for each job, with the supervisor as its only entry point.

mod build;
mod engine;
mod image;
mod login;

pub(super) use engine::Engine;

use super::runtime::Runtime;
use super::{Executor, ImageBuildRequest, Launch, Progress, ResolvedImage};
use crate::base::confine::Mount;
use crate::base::folders::{self, Folders};
use crate::base::sandbox_dir::{HOST_NAME, RUNTIME, SandboxDir};
use crate::sandbox::executor::ServiceImage;
use crate::supervisor::{IdleSupervisor, bind_socket};
use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use bollard::models::{self, ContainerCreateBody, HealthConfig, HostConfig, MountType};
use bollard::query_parameters::{
    CreateContainerOptions, ListContainersOptions, LogsOptions, RemoveContainerOptions,
};
use engine::{DEADLINE, call};
use muster_common::base::keyed_lock::KeyedLock;
use muster_common::config::settings::Settings;
use muster_common::fleet::attestation::LimitedBy;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::UnixListener;
use tokio_stream::StreamExt;

const NODE_LABEL: &str = "muster.node";
const SANDBOX_LABEL: &str = "muster.sandbox";
const SOCKET_FOLDER: &str = "/.muster/socket";
/// What a stock image needs in order to prepare its files as root, and then to become its own user.
const SERVICE_CAPABILITIES: [&str; 8] =
    ["CHOWN", "DAC_OVERRIDE", "FOWNER", "KILL", "NET_BIND_SERVICE", "SETGID", "SETPCAP", "SETUID"];

pub(super) struct DockerExecutor {
    host: Option<String>,
    default_image: Option<String>,
    builder: build::Builder,
    engine: Mutex<Option<Arc<Engine>>>,
    runtime: Arc<Runtime>,
    /// Locked by a container's name while the engine makes it.
    creating: KeyedLock<String>,
    /// In the order in which a sandbox passes through them.
    sandboxes: [PathBuf; 2],
    /// Tells this node's containers from those of other nodes on the same engine.
    node_label: String,
}

pub(crate) fn container_name(sandbox: &SandboxDir) -> String {
    format!("muster-{}", sandbox.id)
}

impl DockerExecutor {
    pub(super) fn new(
        settings: &Settings,
        folders: &Folders,
        runtime: Arc<Runtime>,
        node_label: String,
    ) -> Self {
        let (host, default_image) = (settings.docker_host.clone(), settings.image.clone());
        Self {
            host,
            default_image,
            builder: build::Builder::new(settings, folders, node_label.clone()),
            engine: Mutex::default(),
            creating: KeyedLock::default(),
            runtime,
            sandboxes: [folders.spares.clone(), folders.sandboxes.clone()],
            node_label,
        }
    }

    pub(super) fn own_containers(&self) -> HashMap<String, Vec<String>> {
        labelled(&self.node_label)
    }

    fn known_engine(&self) -> Option<Arc<Engine>> {
        self.engine.lock().clone()
    }

    async fn engine(&self) -> Result<Arc<Engine>> {
        match self.known_engine() {
            Some(engine) => Ok(engine),
            None => self.connect().await,
        }
    }

    async fn connect(&self) -> Result<Arc<Engine>> {
        let engine = Engine::connect(self.host.as_deref()).await.map(Arc::new);
        *self.engine.lock() = engine.as_ref().ok().cloned();
        engine
    }

    /// Removes this node's containers whose sandbox is gone, as a crash or a stopped engine leaves them.
    async fn sweep(&self, engine: &Engine) -> Result<()> {
        let options =
            ListContainersOptions { all: true, filters: Some(self.own_containers()), ..Default::default() };
        for container in
            call("list containers", engine.docker.list_containers(Some(options))).await?.unwrap_or_default()
        {
            let sandbox = container.labels.as_ref().and_then(|labels| labels.get(SANDBOX_LABEL));
            if let (Some(id), Some(sandbox)) = (&container.id, sandbox)
                && !self.sandboxes.iter().any(|folder| folder.join(sandbox).exists())
                && let Err(error) = remove(engine, id).await
            {
                // Its removal may be under way already.
                tracing::debug!("cannot sweep the container {id}: {error:#}");
            }
        }
        Ok(())
    }

    fn container(&self, engine: &Engine, launch: &Launch<'_>, socket_folder: PathBuf) -> ContainerCreateBody {
        let Launch { sandbox, platform, limits, objects, network, service_user } = launch;
        let mut mounts = sandbox.mounts(&self.runtime.folder, &self.runtime.agents, *objects);
        if service_user.is_some() {
            mounts.retain(|mount| {
                [RUNTIME, "/etc/hosts", "/etc/resolv.conf"].map(Path::new).contains(&&*mount.target)
            });
        }
        // The supervisor runs before Landlock does, so nothing of the image may be loaded into it.
        let no_preload = Mount {
            source: socket_folder.join("empty"),
            target: "/etc/ld.so.preload".into(),
            writable: false,
        };
        mounts.extend([
            no_preload,
            Mount { source: socket_folder, target: SOCKET_FOLDER.into(), writable: false },
        ]);
        let bind = |mount: Mount| models::Mount {
            typ: Some(MountType::BIND),
            source: Some(mount.source.display().to_string()),
            target: Some(mount.target.display().to_string()),
            read_only: Some(!mount.writable),
            ..Default::default()
        };
        let memory = i64::try_from(limits.memory_bytes).ok();
        let host_config = HostConfig {
            mounts: Some(mounts.into_iter().map(bind).collect()),
            network_mode: Some(network.map_or("none".to_owned(), |network| {
                format!("container:{}", container_name(&network.owner))
            })),
            readonly_rootfs: Some(service_user.is_none()),
            cap_add: service_user.map(|_| SERVICE_CAPABILITIES.map(str::to_owned).into()),
            cap_drop: Some(vec!["ALL".to_owned()]),
            security_opt: Some(vec!["no-new-privileges".to_owned()]),
            ipc_mode: Some("private".to_owned()),
            init: Some(false),
            nano_cpus: engine.most_millicpus.map(|most| limits.millicpus.min(most) as i64 * 1_000_000),
            memory,
            memory_swap: memory,
            pids_limit: Some(limits.processes.into()),
            shm_size: Some(limits.shared_memory_bytes() as i64),
            ..Default::default()
        };
        let folder_name = sandbox.folder.file_name().unwrap_or_default().to_string_lossy();
        let labels = [(NODE_LABEL, self.node_label.as_str()), (SANDBOX_LABEL, &folder_name)];
        ContainerCreateBody {
            image: platform.image_digest.clone(),
            entrypoint: Some(self.runtime.helper_command(&[
                "supervise",
                "--socket",
                &format!("{SOCKET_FOLDER}/socket"),
            ])),
            // A name without a value unsets the image's variable. The job gets them from the supervisor.
            env: Some(platform.env.keys().cloned().collect()),
            // A health check would be a command of the image's, run outside Landlock.
            healthcheck: Some(HealthConfig { test: Some(vec!["NONE".to_owned()]), ..Default::default() }),
            user: Some(
                service_user
                    .map_or_else(|| format!("{}:{}", sandbox.user.uid, sandbox.user.gid), str::to_owned),
            ),
            // The container still gets a namespace with loopback, and the engine starts two programs fewer to make it.
            network_disabled: Some(network.is_none()),
            // A shared network comes with its name.
            hostname: network.is_none().then(|| HOST_NAME.to_owned()),
            working_dir: Some("/".to_owned()),
            stop_signal: Some("SIGTERM".to_owned()),
            labels: Some(labels.map(|(name, value)| (name.to_owned(), value.to_owned())).into()),
            host_config: Some(host_config),
            ..Default::default()
        }
    }
}

#[async_trait]
impl Executor for DockerExecutor {
    async fn examine(&self) -> Result<Option<String>> {
        let engine = self.connect().await?;
        if let Err(error) = self.sweep(&engine).await {
            tracing::warn!("{error:#}");
        }
        Ok(Some(engine.name.clone()))
    }

    fn limited_by(&self) -> Option<LimitedBy> {
        Some(LimitedBy::Engine)
    }

    async fn fingerprint(&self) -> Option<String> {
        self.known_engine()?.fingerprint(self.default_image.as_deref()?).await
    }

    fn suspects(&self) -> Option<String> {
        let suspects = self.known_engine()?.suspects.join(" and ");
        if suspects.is_empty() && std::path::Path::new("/.dockerenv").exists() {
            return Some(
                "a node in a container needs MUSTER_HOME at the same path as its engine sees it".to_owned(),
            );
        }
        (!suspects.is_empty())
            .then(|| format!("the engine uses {suspects}, which may keep a container from its folders"))
    }

    async fn prepare(&self, image: Option<&str>, progress: Progress<'_>) -> Result<ResolvedImage> {
        let reference = image
            .or(self.default_image.as_deref())
            .context("this node has no image; give one with --image")?;
        image::platform(image::resolve(&*self.engine().await?, reference, progress).await?)
    }

    async fn build(&self, recipe: ImageBuildRequest<'_>) -> Result<ResolvedImage> {
        self.builder.build(&*self.engine().await?, &recipe).await
    }

    async fn service_image(&self, image: &str, progress: Progress<'_>) -> Result<ServiceImage> {
        image::for_service(image::resolve(&*self.engine().await?, image, progress).await?)
    }

    async fn launch(&self, launch: Launch<'_>) -> Result<IdleSupervisor> {
        let (engine, name, socket_folder) = (
            self.engine().await?,
            container_name(launch.sandbox),
            launch.sandbox.folder.join(format!("socket-{}", launch.sandbox.id)),
        );
        folders::create_open(&socket_folder)?;
        std::fs::write(socket_folder.join("empty"), "")?;
        let listener = bind_socket(&socket_folder, "socket")?;
        listener.set_nonblocking(true)?;
        let listener = UnixListener::from_std(listener)?;
        ["socket", "empty"]
            .iter()
            .try_for_each(|file| folders::set_mode(&socket_folder.join(file), 0o666))?;

        let options = CreateContainerOptions { name: Some(name.clone()), ..Default::default() };
        let body = self.container(&engine, &launch, socket_folder.clone());
        // The engine goes on making a container whose caller has gone, so `destroy` must be able to wait for it.
        let (creating, creator) = (self.creating.lock(&name).await, engine.clone());
        let create = tokio::spawn(async move {
            let _creating = creating;
            call("create the container", creator.docker.create_container(Some(options), body)).await
        });
        create.await??.context("the image was removed a moment ago")?;
        call("start the container", engine.docker.start_container(&name, None)).await?;
        let socket = tokio::select! {
            accepted = listener.accept() => accepted?.0,
            error = early_death(&engine, &name) => bail!("the supervisor did not start in the container: {error}"),
        };
        std::fs::remove_file(socket_folder.join("socket"))?;
        IdleSupervisor::greet(socket).await
    }

    async fn destroy(&self, sandbox: &SandboxDir) -> bool {
        let name = container_name(sandbox);
        let _made = self.creating.lock(&name).await;
        let destroyed = async {
            let engine = self.engine().await?;
            let container =
                call("look at the container", engine.docker.inspect_container(&name, None)).await?;
            remove(&engine, &name).await?;
            anyhow::Ok(container.and_then(|container| container.state?.oom_killed) == Some(true))
        };
        destroyed.await.unwrap_or_else(|error| {
            tracing::warn!(container = name, "{error:#}; it will be removed at the next attestation");
            false
        })
    }
}

fn labelled(node_label: &str) -> HashMap<String, Vec<String>> {
    [("label".to_owned(), vec![format!("{NODE_LABEL}={node_label}")])].into()
}

/// Removes a node's containers, and the images that it has built. Images that it has pulled may be in others' use.
pub(super) async fn remove_all(engine: &Engine, folders: &Folders, node_label: String) -> Result<()> {
    let options =
        ListContainersOptions { all: true, filters: Some(labelled(&node_label)), ..Default::default() };
    let containers = call("list containers", engine.docker.list_containers(Some(options))).await?;
    for id in containers.into_iter().flatten().filter_map(|container| container.id) {
        // Its removal may be under way already.
        if let Err(error) = remove(engine, &id).await
            && call("inspect a container", engine.docker.inspect_container(&id, None)).await?.is_some_and(
                |found| {
                    found
                        .state
                        .and_then(|state| state.status)
                        .is_none_or(|status| status.to_string() != "removing")
                },
            )
        {
            return Err(error);
        }
    }
    build::remove_images(engine, folders, node_label).await
}

async fn remove(engine: &Engine, container: &str) -> Result<()> {
    let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
    call("remove the container", engine.docker.remove_container(container, Some(options))).await.map(drop)
}

/// Completes, with the container's last words, if it stops or takes too long to call in.
async fn early_death(engine: &Engine, name: &str) -> String {
    let death = async {
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let container = engine.docker.inspect_container(name, None).await.ok();
            if container.and_then(|container| container.state?.running) != Some(true) {
                break;
            }
        }
        let options = LogsOptions { stdout: true, stderr: true, tail: "5".to_owned(), ..Default::default() };
        let lines =
            engine.docker.logs(name, Some(options)).map_while(Result::ok).map(|line| line.to_string());
        lines.collect::<Vec<_>>().await.concat().trim().to_owned()
    };
    tokio::time::timeout(DEADLINE, death).await.unwrap_or_else(|_| "it never called in".to_owned())
}
