//! The only way out of a sandbox. Each step has a proxy of its own, in a process outside the sandbox that outlives
//! the daemon. It accepts connections on a socket that the supervisor made inside, so if it dies there is no network.
//!
//! This module and `trust` are the daemon's side. The two sides share nothing but an attempt's [`ProxyStateFiles`].

pub(crate) mod proxy;
mod state_files;
mod trust;

pub(crate) use state_files::ProxyStateFiles;
pub(crate) use trust::Roots;

use crate::base::sandbox_dir::SandboxDir;
use crate::base::{folders, ipc};
use crate::supervisor::{IdleSupervisor, PROXY_ADDRESS, ProxyEnds};
use anyhow::{Context, Result};
use muster_common::base::ids::JobId;
use muster_common::base::keys;
use muster_common::config::settings::Settings;
use muster_common::fleet::posture::Posture;
use muster_common::job::grant::Secret;
use muster_common::network::Rule;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"];
const TRUST_VARIABLES: [&str; 8] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
];

/// What a job finds in the variable of a secret that is bound to a host. None is the start of another.
pub(crate) fn placeholder(Secret { name, value, .. }: &Secret) -> String {
    // copilot and codex tell the kind of a token by how it starts, and refuse one of no kind.
    let kind = ["github_pat_", "gho_", "ghu_", "at-"]
        .into_iter()
        .find(|start| value.starts_with(start))
        .unwrap_or_default();
    format!("{kind}muster-placeholder-{}", &keys::sha256_hex(name.as_str().as_bytes())[..24])
}

/// Points a sandbox's programs at its proxy, whatever the image says.
pub(crate) fn direct_to_proxy(env: &mut BTreeMap<String, String>, sandbox: &SandboxDir) {
    env.retain(|name, _| !name.eq_ignore_ascii_case("all_proxy"));
    let mut set = |names: &[&str], value: &str| {
        env.extend(names.iter().map(|name| ((*name).to_owned(), value.to_owned())))
    };
    set(&PROXY_VARIABLES, &format!("http://{PROXY_ADDRESS}"));
    set(&["NO_PROXY", "no_proxy"], "localhost,127.0.0.1,::1");
    set(&["NODE_USE_ENV_PROXY"], "1");
    set(&TRUST_VARIABLES, &sandbox.trust_bundle().1.display().to_string());
}

/// Has every JVM trust what the step's other programs do. It prints a line about that as it starts.
pub(crate) fn make_java_trust(env: &mut BTreeMap<String, String>, sandbox: &SandboxDir) {
    let store = sandbox.trust_bundle().1.with_extension("jks");
    // The last of two such options counts, so the job's own come after.
    let own = env.get("JAVA_TOOL_OPTIONS").map(|own| format!(" {own}")).unwrap_or_default();
    env.insert(
        "JAVA_TOOL_OPTIONS".to_owned(),
        format!("-Djavax.net.ssl.trustStore={}{own}", store.display()),
    );
}

/// A proxy's process that knows no job yet. It exits if this is dropped.
pub(crate) struct IdleProxy(tokio::net::UnixStream);

impl IdleProxy {
    /// `None` for a posture that has no proxy.
    pub(crate) fn start_for(posture: Posture) -> Result<Option<Self>> {
        let start = || {
            let mut command = crate::base::helper::helper_command("proxy")?;
            command.env_clear();
            ipc::start(command).map(Self).context("cannot start the egress proxy")
        };
        posture.is_confined().then(start).transpose()
    }

    pub(crate) fn is_waiting(&self) -> bool {
        ipc::is_waiting(&self.0)
    }
}

/// What one step may do.
pub(crate) struct ProxyLaunch {
    pub job: JobId,
    pub rules: Vec<Rule>,
    pub secrets: Vec<Secret>,
    /// Of all the job's secrets, those of other steps too.
    pub values: Vec<String>,
    pub metering: Option<proxy::Metering>,
    pub asking: Option<proxy::Asking>,
    pub downloads: Option<proxy::Downloads>,
    /// The names of the job's services.
    pub services: Vec<String>,
}

impl ProxyLaunch {
    /// Whether it could reach anything from the start.
    pub(crate) fn has_network(&self) -> bool {
        !self.rules.is_empty() || self.asking.is_some() || self.downloads.is_some()
    }

    /// Gives the proxy its job, and returns its sockets for the supervisor to hold. The canary has no `node`, since it
    /// goes only to a listener of the node's own.
    pub(crate) async fn open(
        self,
        node: Option<(&Settings, &Roots)>,
        state_files: &ProxyStateFiles,
        sandbox: &SandboxDir,
        IdleProxy(mut ours): IdleProxy,
        supervisor: &mut IdleSupervisor,
    ) -> Result<ProxyEnds> {
        let (settings, roots) = node.unzip();
        let listeners = supervisor.listen(self.services.is_empty()).await?;
        let (authority, bundle) = (trust::Authority::generate(&self.job)?, sandbox.trust_bundle().0);
        let write = |file: &Path, content: &[u8]| {
            folders::set_mode(file, std::fs::write(file, content).map(|()| 0o644)?)
        };
        write(&bundle, [&*authority.certificate_pem, roots.map_or("", Roots::pem)].concat().as_bytes())?;
        if self.has_network() {
            write(&bundle.with_extension("jks"), &trust::java_store(&bundle)?)?;
        }
        let config = proxy::Config {
            job: self.job,
            rules: self.rules,
            ceiling: settings.and_then(|settings| settings.egress_ceiling.clone()),
            upstream_proxy: settings.and_then(|settings| settings.upstream_proxy.clone()),
            secrets: self.secrets,
            values: self.values,
            authority,
            bundle,
            state_files: state_files.clone(),
            metering: self.metering,
            asking: self.asking,
            downloads: self.downloads,
            services: self.services,
        };
        let ((notes, its_notes), (calls, its_calls)) =
            (supervisor_socket()?, std::os::unix::net::UnixStream::pair()?);
        let lock = state_files.lock()?;
        let descriptors =
            [its_notes.as_fd(), its_calls.as_fd(), lock.as_fd()].into_iter().chain(listeners.descriptors());
        ipc::send_async(&mut ours, &config, &Vec::from_iter(descriptors)).await?;
        let answer = ipc::receive_async::<Result<(), String>>(&mut ours).await?;
        answer.context("the egress proxy died as it started")?.0.map_err(anyhow::Error::msg)?;
        Ok(ProxyEnds { notes, calls: calls.into() })
    }
}

#[cfg(target_os = "linux")]
fn supervisor_socket() -> Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

#[cfg(not(target_os = "linux"))]
fn supervisor_socket() -> Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::empty(), None)?)
}
