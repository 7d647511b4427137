//! What the node lays out for the canary to try. Plain permissions would allow all of it.

use crate::base::folders;
use crate::base::resources::Limits;
use crate::base::sandbox_dir::SandboxDir;
use crate::supervisor::bind_socket;
use crate::supervisor::canary::{TARGET_FILE, TARGET_SOCKET, Targets};
use anyhow::Result;
use muster_common::base::ids::random_id;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixListener;

/// They are there for as long as this lives.
pub(crate) struct ProbeTargets {
    pub targets: Targets,
    _listeners: (UnixListener, TcpListener),
    _allowed: TcpListener,
}

impl ProbeTargets {
    pub(crate) fn create(sandbox: &SandboxDir, limits: Limits) -> Result<Self> {
        let name = format!("probe-targets-{}", random_id());
        let folder = sandbox.job_folder().join(&name);
        // An earlier step may have changed the mode of the folder above.
        [sandbox.job_folder(), folder.clone()].iter().try_for_each(|folder| folders::create_open(folder))?;
        std::fs::write(folder.join(TARGET_FILE), "target")?;
        let listeners = (bind_socket(&folder, TARGET_SOCKET)?, TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
        ["", TARGET_FILE, TARGET_SOCKET]
            .iter()
            .try_for_each(|file| folders::set_mode(&folder.join(file), 0o777))?;
        let (view, allowed) = (sandbox.view(), TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
        let targets = Targets {
            own_file: if sandbox.posture.is_confined() { "/tmp".into() } else { view.tree }.join(&name),
            probe_targets: view.job.join(name),
            probe_targets_on_host: folder,
            listener_port: listeners.1.local_addr()?.port(),
            allowed_port: allowed.local_addr()?.port(),
            limits,
        };
        Ok(Self { targets, _listeners: listeners, _allowed: allowed })
    }
}

impl Drop for ProbeTargets {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.targets.probe_targets_on_host);
    }
}
