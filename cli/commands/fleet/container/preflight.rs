//! What must hold before an image of many gigabytes is pulled, or a running workbench is touched. Each error names
//! its step.

use super::engine::Engine;
use super::state::State;
use super::workbench::{CODEX_PORT, IMAGE, Plan, Workbench};
use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use muster_common::base::disk;
use muster_common::config::settings::Settings;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

/// Unpacked, the image takes some 10 GB.
const ROOM_FOR_THE_IMAGE: u64 = 12 << 30;
const PROBE_LABEL: &str = "muster.workbench=probe";

pub(super) struct Findings {
    pub has_image: bool,
    /// The ids that this user has inside a container.
    pub user: (u32, u32),
}

pub(super) async fn check(
    engine: &Engine,
    settings: &Settings,
    workbench: &Workbench,
    plan: &Plan,
    state: &State,
) -> Result<Findings> {
    for (port, inside) in plan.ports.iter().filter(|(port, _)| !state.publishes(*port)) {
        TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).map_err(|error| {
            let mend = match *inside {
                CODEX_PORT => "Codex takes no other, so stop what has it",
                _ => "give another with --port, where 0 takes a free one",
            };
            anyhow!("port: 127.0.0.1:{port} cannot be had ({error}); {mend}")
        })?;
    }

    let info = engine.json(&["info", "--format", "{{json .}}"]).await.context("engine")?;
    let has_image = engine.ask(&["image", "inspect", "--format", "{{.Id}}", &plan.image]).await.is_ok();
    let for_image = if !has_image && plan.image == IMAGE { ROOM_FOR_THE_IMAGE } else { 0 };
    let engine_folder = Path::new(info["DockerRootDir"].as_str().unwrap_or_default());
    for (folder, more) in [(engine_folder, for_image), (workbench.folder.as_path(), 0)] {
        let (free, needed) = (disk::free_bytes(folder), settings.min_free_disk.saturating_add(more));
        ensure!(
            free >= needed,
            "disk: {} has {} free, and the workbench needs {} with `min_free_disk`; make room there",
            folder.display(),
            ByteSize(free),
            ByteSize(needed)
        );
    }

    let has_option = |name: &str| info["SecurityOptions"].to_string().contains(&format!("name={name}"));
    ensure!(
        !has_option("userns"),
        "privileges: the engine remaps users, so a workbench could not use your folders; turn `userns-remap` off"
    );
    if !state.is_running() {
        try_privileges(engine, workbench).await.map_err(|why| {
            anyhow!(
                "privileges: the engine does not start a container with SYS_ADMIN, SYS_PTRACE and \
                 seccomp=unconfined, which the workbench's browser needs ({why:#}); use an engine that allows them"
            )
        })?;
    }
    let own = (rustix::process::getuid().as_raw(), rustix::process::getgid().as_raw());
    Ok(Findings { has_image, user: if has_option("rootless") { (0, 0) } else { own } })
}

/// Starts a container of an empty image. The runtime looks for its program last, after it has set all else up.
async fn try_privileges(engine: &Engine, workbench: &Workbench) -> Result<()> {
    let archive = tempfile::NamedTempFile::new_in(&workbench.folder)?;
    archive.as_file().set_len(1024)?;
    let label = format!("LABEL {PROBE_LABEL}");
    let image = engine.ask(&["import", "--change", &label, &archive.path().to_string_lossy()]).await?;
    let tried = async {
        let privileges = ["--cap-add=SYS_ADMIN", "--cap-add=SYS_PTRACE", "--security-opt=seccomp=unconfined"];
        let create = [&["create", "--network=none"][..], &privileges, &[image.as_str(), "absent"]].concat();
        let container = engine.ask(&create).await?;
        let started = engine.ask(&["start", &container]).await;
        let _ = engine.ask(&["rm", "--force", &container]).await;
        match started {
            Err(error) if !error.to_string().contains("executable file") => Err(error),
            _ => Ok(()),
        }
    };
    let tried = tried.await;
    let _ = engine.ask(&["image", "rm", &image]).await;
    tried
}
