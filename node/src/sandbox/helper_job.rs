//! Runs one of this program's helpers as the only step of a job, through the very path that jobs take.

use crate::base::confine::Policy;
use crate::base::helper::INTERNAL;
use crate::base::resources::Limits;
use crate::base::sandbox_dir::SandboxDir;
use crate::network::{IdleProxy, ProxyLaunch, ProxyStateFiles};
use crate::sandbox::Sandboxes;
use crate::sandbox::executor::{Launch, ResolvedImage, SharedNetwork};
use crate::supervisor::{Spool, Timeout};
use anyhow::{Context, Result, bail};
use muster_common::base::ids::{JobId, SandboxId};
use muster_common::fleet::posture::Posture;
use muster_common::job::log::LogStream;
use muster_common::job::report::Exit;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_OUTPUT: usize = 1 << 20;
/// It is set for a helper that has a proxy.
pub(crate) const HAS_PROXY: &str = "MUSTER_HAS_PROXY";

/// A sandbox's folder, which goes when this does.
pub(crate) struct HelperJob<'a> {
    sandboxes: &'a Sandboxes,
    pub sandbox: SandboxDir,
    pub platform: ResolvedImage,
    pub limits: Limits,
    /// Known once the sandbox has started.
    pub policy: Option<Policy>,
    /// If this is set, a confined helper has a proxy that lets it reach this port of the node's loopback.
    pub allowed_port: Option<u16>,
}

/// Returns the helper's standard output. An unconfined posture runs it as a plain child of the daemon.
pub(crate) async fn run(sandboxes: &Sandboxes, posture: Posture, helper: &[&str]) -> Result<String> {
    HelperJob::prepare(sandboxes, posture).await?.run(helper).await
}

/// The tree is there only if the sandbox sees the mount.
pub(super) async fn run_on_overlay(sandboxes: &Sandboxes, posture: Posture) -> Result<String> {
    let mut job = HelperJob::prepare(sandboxes, posture).await?;
    crate::base::overlay::mount(&job.sandbox.folder, &job.sandbox.git_folder())?;
    job.run(&["exit"]).await
}

impl<'a> HelperJob<'a> {
    pub(crate) async fn prepare(sandboxes: &'a Sandboxes, posture: Posture) -> Result<Self> {
        let helper_job = Self {
            sandboxes,
            platform: sandboxes
                .executors
                .of(posture)
                .prepare(None, &|line| tracing::info!(target: crate::base::helper::PROGRESS, "{line}"))
                .await?,
            sandbox: SandboxDir::at(
                &sandboxes.folders,
                SandboxId::random(),
                posture,
                sandboxes.executors.user(posture),
            ),
            // An odd share of a CPU, which no limit that happens to be there will match.
            limits: Limits {
                millicpus: 730,
                memory_bytes: 256 << 20,
                processes: sandboxes.settings.max_processes,
            },
            policy: None,
            allowed_port: None,
        };
        helper_job.sandbox.create().map(|()| helper_job)
    }

    /// Must not be dropped half way, or a container may stay until the next attestation.
    pub(crate) async fn run(&mut self, helper: &[&str]) -> Result<String> {
        let launch = Launch {
            sandbox: &self.sandbox,
            platform: &self.platform,
            limits: self.limits,
            objects: None,
            network: None,
            service_user: None,
        };
        let (output, policy) =
            run_helper(self.sandboxes, launch, helper, &BTreeMap::new(), TIMEOUT, self.allowed_port).await;
        self.policy = policy;
        output
    }
}

/// What it takes to start another sandbox on a job's files, with the job's confinement and no way out.
#[derive(Clone, PartialEq)]
pub(crate) struct SiblingSandbox {
    pub of: SandboxDir,
    pub platform: ResolvedImage,
    pub limits: Limits,
    pub objects: Option<PathBuf>,
    pub env: BTreeMap<String, String>,
    /// The other repositories that the job may read, as it sees them.
    pub companions: Vec<PathBuf>,
    /// That of the job's services.
    pub network: Option<SharedNetwork>,
}

impl SiblingSandbox {
    pub(crate) fn launch<'a>(&'a self, sandbox: &'a SandboxDir) -> Launch<'a> {
        Launch {
            sandbox,
            platform: &self.platform,
            limits: self.limits,
            objects: self.objects.as_deref(),
            network: self.network.as_ref(),
            service_user: None,
        }
    }

    /// Returns the helper's standard output. The helper runs to its end even if this is dropped.
    pub(crate) async fn run(
        self,
        sandboxes: Arc<Sandboxes>,
        helper: &'static [&str],
        timeout: Duration,
    ) -> Result<String> {
        tokio::spawn(async move {
            run_helper(&sandboxes, self.launch(&self.of.beside()), helper, &self.env, timeout, None).await.0
        })
        .await?
    }
}

async fn run_helper(
    sandboxes: &Sandboxes,
    launch: Launch<'_>,
    helper: &[&str],
    env: &BTreeMap<String, String>,
    timeout: Duration,
    allowed_port: Option<u16>,
) -> (Result<String>, Option<Policy>) {
    let (sandbox, name, mut policy) = (launch.sandbox, helper.first().unwrap_or(&"helper"), None);
    let executor = sandboxes.executors.of(sandbox.posture);
    let output = async {
        let folder = tempfile::tempdir_in(&sandboxes.folders.scratch)?;
        let spool = Spool::in_folder(folder.path());
        let command = if sandbox.posture.is_confined() {
            sandboxes.executors.runtime.helper_command(helper)
        } else {
            let program = crate::base::helper::own_program()?.display().to_string();
            [&program, INTERNAL].iter().chain(helper).map(|word| (*word).to_owned()).collect()
        };
        let mut supervisor = executor.launch(launch).await?;
        let mut start = sandboxes.plan(sandbox, &supervisor, launch.platform, command)?;
        start.env.extend(env.clone());
        (start.timeout, policy) = (Some(Timeout { left: timeout, total: timeout }), start.policy.clone());
        let mut handles = spool.handles(0, sandbox.posture.is_confined())?;
        if let Some(port) = allowed_port
            && let Some(proxy) = IdleProxy::start_for(sandbox.posture)?
        {
            let to_the_node = ProxyLaunch {
                job: JobId::for_request(&"canary".parse()?, sandbox.id.as_str()),
                rules: vec![format!("127.0.0.1:{port}").parse()?],
                secrets: Vec::new(),
                values: Vec::new(),
                metering: None,
                asking: None,
                downloads: None,
                services: Vec::new(),
            };
            let state_files = ProxyStateFiles::in_folder(folder.path());
            handles.proxy =
                Some(to_the_node.open(None, &state_files, sandbox, proxy, &mut supervisor).await?);
            start.env.insert(HAS_PROXY.to_owned(), String::new());
        }
        let running = supervisor.start(start, handles).await?;
        tokio::time::timeout(timeout + TIMEOUT, running.wait(std::future::pending(), || ()))
            .await
            .context("the supervisor never ended")?;
        match spool.journal(0)?.and_then(|journal| journal.end) {
            Some((exit, _)) if exit.is_success() => Ok(spool.tail(0, &[LogStream::Stdout], MAX_OUTPUT)?),
            Some((exit, _)) => {
                let words = spool.tail(0, &[LogStream::Stderr], 1000)?;
                Err(HelperFailed { name: name.to_string(), exit, words }.into())
            }
            None => bail!("the supervisor died before the {name} had ended"),
        }
    }
    .await;
    executor.destroy(sandbox).await;
    (output, policy)
}

impl Drop for HelperJob<'_> {
    fn drop(&mut self) {
        self.sandboxes.folders.discard(&self.sandbox.folder);
    }
}

#[derive(Debug)]
pub(crate) struct HelperFailed {
    name: String,
    pub exit: Exit,
    /// The end of its standard error.
    words: String,
}

impl std::fmt::Display for HelperFailed {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let why = format!("{} {}", self.exit.reason.as_deref().unwrap_or_default(), self.words);
        write!(out, "the {} failed: {}", self.name, why.trim())
    }
}

impl std::error::Error for HelperFailed {}
