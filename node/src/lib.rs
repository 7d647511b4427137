//! The node daemon, and the helper processes that it starts. Internal to Muster: not an API for other programs.
#![doc(hidden)]

mod agent;
mod attempt;
mod base;
mod daemon;
mod machine;
mod network;
mod sandbox;
mod shell;
mod supervisor;
mod workspace;

pub use base::identity::Identity;
pub use base::secrets::NodeSecrets;
pub use daemon::unenrol::forget_fleet;
#[cfg(fuzzing)]
pub use network::proxy::fuzz::proxy_request;
pub use sandbox::executor::{Choice, choose_executor};

use anyhow::{Context, Result, anyhow, bail};
use muster_common::base::home::{Daemon, Home};
use muster_common::base::keys::PrivateKey;
use muster_common::config::settings::Settings;
use muster_common::fleet::node::Resources;
use muster_proto::v1::node_link_client::NodeLinkClient;
use std::sync::Arc;
use tokio::sync::watch;
use tonic::transport::Channel;

/// The target of the log lines that say what a starting node is busy with.
pub const PROGRESS: &str = "muster::progress";
/// The first argument with which the daemon starts its own binary as a helper.
pub const INTERNAL: &str = "internal";

const CLOSING_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(5);

/// What every part of the daemon works with.
struct Node {
    identity: Identity,
    key: PrivateKey,
    settings: Settings,
    offered: Resources,
    folders: base::folders::Folders,
    /// Replaced whenever the certificate is.
    hub: watch::Sender<Channel>,
    executors: sandbox::executor::Executors,
    mirrors: workspace::worktree::Mirrors,
    caches: workspace::caches::Caches,
    attester: machine::attestation::Attester,
    secrets: NodeSecrets,
    roots: network::Roots,
    shell_registry: shell::ShellRegistry,
    spares: sandbox::spares::Spares,
    container_jobs: sandbox::containers::ContainerJobs,
    /// Why it takes no new work, while it is low on disk.
    shortage: watch::Sender<Option<String>>,
    presence: watch::Sender<muster_proto::v1::Presence>,
    idle_detector: tokio::sync::Mutex<machine::idle::IdleDetector>,
    disk_use: machine::disk_use::DiskUse,
}

impl Node {
    fn hub(&self) -> NodeLinkClient<Channel> {
        // One message carries a new assignment for each free slot.
        NodeLinkClient::new(self.hub.borrow().clone()).max_decoding_message_size(usize::MAX)
    }
}

/// Runs a node until `stop` completes or the hub revokes it. Running jobs outlive it, and the next daemon
/// picks them up.
pub async fn serve(home: &Home, mut settings: Settings, stop: impl Future<Output = ()>) -> Result<()> {
    let identity = Identity::load(home)?.with_context(|| {
        format!("{} holds no node; run `muster node join TOKEN` first", home.path().display())
    })?;
    // Held until the process has gone, since the attempts' tasks go on until then.
    std::mem::forget(home.lock(Daemon::Node)?);
    let folders = base::folders::Folders::open(home)?;
    let key = PrivateKey::from_pem(&identity.credentials.key_pem)?;
    let choice = choose_executor(&settings).await?;
    tracing::info!(node = %identity.credentials.name, "{}", choice.why);
    settings.executor = choice.executor;
    let node = Arc::new(Node {
        hub: watch::Sender::new(muster_common::client::connect::authenticated(&identity.credentials)?),
        executors: sandbox::executor::Executors::new(home, &folders, &settings, &key)?,
        mirrors: workspace::worktree::Mirrors::new(&folders),
        caches: workspace::caches::Caches::open(&folders, settings.cache_size)?,
        offered: base::resources::offered(&settings),
        attester: machine::attestation::Attester::default(),
        secrets: NodeSecrets::open(home)?,
        roots: network::Roots::new(&settings.extra_ca)?,
        shell_registry: shell::ShellRegistry::default(),
        spares: sandbox::spares::Spares::new(&settings),
        container_jobs: sandbox::containers::ContainerJobs::default(),
        shortage: watch::Sender::default(),
        presence: watch::Sender::default(),
        idle_detector: Default::default(),
        disk_use: Default::default(),
        identity,
        key,
        settings,
        folders,
    });
    node.look_for_owner().await;
    let attempts = attempt::Attempts::recover(node.clone())?;
    let until_revoked = async {
        tokio::select! {
            () = machine::gc::keep_watch(&node) => {}
            () = machine::idle::keep_watch(&node) => {}
            () = machine::idle::keep_awake(&node, &attempts) => {}
            () = sandbox::containers::keep_reporting(&node) => {}
            () = daemon::link::stay_connected(&node, &attempts) => {}
            () = daemon::certificate::keep_fresh(&node, home) => {}
        }
        attempts.stop_all().await;
    };
    let ended = tokio::select! {
        () = until_revoked => Err(anyhow!("the hub has revoked this node; enrol it again with `muster node join TOKEN`")),
        () = stop => Ok(()),
    };
    // Whatever is left, the next daemon sweeps.
    let _ = tokio::time::timeout(CLOSING_TIMEOUT, node.close_spares()).await;
    ended
}

/// How many jobs this home's node has taken and not yet delivered.
pub fn unsettled_attempts(home: &Home) -> usize {
    base::folders::entries(&home.folder(Daemon::Node).join(base::folders::ATTEMPTS))
        .map_or(0, |attempts| attempts.len())
}

/// Runs the helper that the arguments after [`INTERNAL`] name. The process must have one thread.
pub fn run_helper(arguments: &[String]) -> Result<()> {
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["supervise"] => supervisor::fork_server::serve(),
        ["supervise", "--socket", socket] => supervisor::serve_socket(socket.as_ref()),
        ["survey"] => machine::doctor::survey::print(),
        ["canary", targets, programs] => supervisor::canary::run(targets, programs),
        ["free-space"] => machine::disk_use::serve(),
        ["use-up-memory"] => supervisor::canary::use_up_memory(),
        ["git", "stage"] => workspace::worktree::job_git::print_staging(),
        ["git", "convert"] => workspace::worktree::job_git::convert_files(),
        ["conversation"] => agent::conversation::serve(),
        ["proxy"] => network::proxy::serve(),
        ["shell"] => shell::helper::serve(),
        ["worktree"] => workspace::worktree::helper::serve(),
        _ => bail!("`muster {INTERNAL}` is for the node daemon's own use"),
    }
}

/// This very program, even if an upgrade has replaced its file.
fn own_program() -> Result<std::path::PathBuf> {
    Ok(if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? })
}

/// Starts as `muster internal NAME`, in no folder that it could keep busy.
fn helper_command(name: &str) -> Result<tokio::process::Command> {
    let mut command = tokio::process::Command::new(own_program()?);
    command.arg0("muster").args([INTERNAL, name]).current_dir("/").stderr(std::process::Stdio::null());
    Ok(command)
}

/// Runs file work that may take long off the runtime's threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
