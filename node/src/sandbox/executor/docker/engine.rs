//! The connection to Docker Engine, and telling it from its look-alikes.

use anyhow::{Context, Result, anyhow, bail};
use bollard::models::{SystemInfo, SystemVersion};
use bollard::{API_DEFAULT_VERSION, Docker};
use std::time::Duration;

const DEFAULT_SOCKET: &str = "/var/run/docker.sock";
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
/// For any other call. bollard's own timeout ends with the response's headers.
pub(super) const DEADLINE: Duration = Duration::from_secs(120);

pub(in crate::sandbox::executor) struct Engine {
    pub(super) docker: Docker,
    socket: std::path::PathBuf,
    pub name: String,
    /// `None` if the kernel cannot limit CPU time.
    pub(super) most_millicpus: Option<u64>,
    /// Those of its security options that are known to get in a sandbox's way.
    pub(super) suspects: Vec<&'static str>,
}

impl Engine {
    pub(in crate::sandbox::executor) async fn connect(setting: Option<&str>) -> Result<Self> {
        let from_environment = std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        let host = setting.or(from_environment.as_deref()).unwrap_or(DEFAULT_SOCKET);
        let socket = host.strip_prefix("unix://").unwrap_or(host);
        if !socket.starts_with('/') {
            bail!(
                "the Docker Engine at {host} is not on a local unix socket, so it cannot mount this node's folders"
            );
        }
        let handshake = async {
            let docker = Docker::connect_with_unix(socket, DEADLINE.as_secs(), API_DEFAULT_VERSION)?
                .with_request_modifier(super::login::mend_header)
                .negotiate_version()
                .await?;
            Ok::<_, bollard::errors::Error>((docker.version().await?, docker.info().await, docker))
        };
        let unanswered = |cause| {
            anyhow!(
                "no Docker Engine answers at {socket} ({cause}); start it, and let the node's user use that socket"
            )
        };
        let (version, info, docker) = match tokio::time::timeout(HANDSHAKE_DEADLINE, handshake).await {
            Ok(answered) => answered.map_err(|error| unanswered(root_cause(error)))?,
            Err(_) => return Err(unanswered(format!("silent for {} s", HANDSHAKE_DEADLINE.as_secs()))),
        };
        if let Some(name) = look_alike(&version, info.as_ref().ok()) {
            bail!(
                "the engine at {socket} is {name}, which Muster does not support; install Docker Engine, or use --executor host"
            );
        }
        let info = info.map_err(|error| unanswered(root_cause(error)))?;
        let options = info.security_options.unwrap_or_default();
        let suspects = [("rootless", "rootless mode"), ("userns", "user remapping"), ("selinux", "SELinux")];
        let is_on = |option: &str| options.iter().any(|listed| listed.contains(&format!("name={option}")));
        Ok(Self {
            docker,
            socket: socket.into(),
            name: format!("Docker Engine {}", version.version.unwrap_or_default()),
            most_millicpus: info
                .ncpu
                .filter(|_| info.cpu_cfs_quota == Some(true))
                .map(|cpus| cpus.unsigned_abs() * 1000),
            suspects: suspects
                .into_iter()
                .filter_map(|(option, name)| is_on(option).then_some(name))
                .collect(),
        })
    }

    /// `None` if the engine does not answer. An engine that has restarted has made its socket anew.
    pub(super) async fn fingerprint(&self, image: &str) -> Option<String> {
        let asked = async { tokio::join!(self.docker.version(), self.docker.inspect_image(image)) };
        let (version, image) = tokio::time::timeout(HANDSHAKE_DEADLINE, asked).await.ok()?;
        let made_at = self.socket.metadata().and_then(|socket| socket.modified()).ok();
        Some(format!("{:?} {made_at:?} {:?}", version.ok()?.version, image.ok().and_then(|image| image.id)))
    }
}

fn look_alike(version: &SystemVersion, info: Option<&SystemInfo>) -> Option<&'static str> {
    let components = version.components.iter().flatten().map(|component| &component.name);
    let platform = version.platform.iter().map(|platform| &platform.name);
    let names: Vec<_> =
        components.chain(platform).chain(info.and_then(|info| info.operating_system.as_ref())).collect();
    ["Podman", "Docker Desktop"].into_iter().find(|product| names.iter().any(|name| name.contains(product)))
}

pub(super) fn root_cause(error: bollard::errors::Error) -> String {
    match error {
        bollard::errors::Error::DockerResponseServerError { message, .. } => message,
        bollard::errors::Error::DockerStreamError { error } => error,
        other => anyhow::Error::from(other).root_cause().to_string(),
    }
}

/// One call to the engine, with a deadline. `None` if the engine has no such thing.
pub(super) async fn call<T>(
    what: &str,
    request: impl Future<Output = Result<T, bollard::errors::Error>>,
) -> Result<Option<T>> {
    let cannot = || format!("Docker cannot {what}");
    match tokio::time::timeout(DEADLINE, request).await.context("it does not answer").with_context(cannot)? {
        Ok(answer) => Ok(Some(answer)),
        Err(bollard::errors::Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
        Err(error) => Err(anyhow!(root_cause(error)).context(cannot())),
    }
}
