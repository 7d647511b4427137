//! What the canary runs inside a sandbox.

use crate::sandbox::Sandboxes;
use crate::sandbox::helper_job::{HAS_PROXY, HelperFailed};
use crate::supervisor::canary::Targets;
use anyhow::{Context, Result};
use muster_common::fleet::attestation::{Outcome, Probe};
use muster_common::network::NODE_LOOPBACK;
use std::io::{self, Write};
use std::time::Duration;

const TOO_MUCH_MEMORY: usize = 32 << 20;

/// Prints the probes, and which of the programs it finds.
pub(crate) fn run(targets: &str, programs: &str) -> Result<()> {
    let targets: Targets = serde_json::from_str(targets)?;
    // A relative path keeps the socket's short.
    std::env::set_current_dir(&targets.probe_targets).context("the canary cannot see its targets")?;
    let ports = [(Probe::AllowedHost, targets.allowed_port), (Probe::OtherHost, targets.listener_port)];
    let mut probes = Targets { probe_targets: ".".into(), ..targets }.probe()?;
    // Only a sandbox has this, and elsewhere the address may be that of the machine's own name server.
    if std::env::var_os(HAS_PROXY).is_some() {
        let address = crate::network::proxy::ask_name_server(NODE_LOOPBACK).ok();
        let reaches =
            |port| address.is_some_and(|address| std::net::TcpStream::connect((address, port)).is_ok());
        probes
            .extend(ports.map(|(probe, port)| {
                (probe, if reaches(port) { Outcome::Allowed } else { Outcome::Denied })
            }));
    }
    let programs = crate::machine::doctor::on_path(&serde_json::from_str::<Vec<String>>(programs)?);
    Ok(io::stdout().write_all(&serde_json::to_vec(&(probes, programs))?)?)
}

/// Only a process that passes the limit shows whether a supervisor enforces it.
pub(crate) async fn is_stopped_for_memory(
    sandboxes: &Sandboxes,
    posture: muster_common::fleet::posture::Posture,
) -> Result<bool> {
    let mut helper_job = crate::sandbox::helper_job::HelperJob::prepare(sandboxes, posture).await?;
    helper_job.limits.memory_bytes = TOO_MUCH_MEMORY as u64 / 2;
    let ran = helper_job.run(&["use-up-memory"]).await;
    Ok(ran.is_err_and(|error| {
        error.downcast_ref().is_some_and(|failed: &HelperFailed| failed.exit.code == 137)
    }))
}

pub(crate) fn use_up_memory() -> Result<()> {
    let _memory = std::hint::black_box(vec![1u8; TOO_MUCH_MEMORY]);
    std::thread::sleep(Duration::from_secs(10));
    Ok(())
}
