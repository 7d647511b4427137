//! Finds out what this node enforces, by running the canary as it would run a job.

mod current;
pub(crate) mod helpers;
mod probe_targets;

pub(crate) use current::{Attester, CanaryRun};
pub(crate) use probe_targets::ProbeTargets;

use crate::base::resources;
use crate::sandbox::helper_job::HelperJob;
use anyhow::{Context, Result, bail};
use muster_common::VERSION;
use muster_common::base::wire;
use muster_common::config::settings::ExecutorChoice;
use muster_common::fleet::attestation::{EVIDENCE_FORMAT, Evidence, LimitedBy, Outcome, Probe, Probes};
use muster_common::fleet::posture::{AllowHost, Posture};
use muster_proto::v1::Challenge;

/// A node that was told to use Docker has that posture or none. The host executor reports a plain host if its
/// sandbox cannot be had, and the hub then gives it no job that asks for one. Once `baseline` has been accepted,
/// though, anything less is drift.
async fn attest(attester: &Attester, challenge: &Challenge, baseline: Option<&Evidence>) -> Evidence {
    let mut evidence = if attester.settings.executor == ExecutorChoice::Docker {
        collect_evidence(attester, Posture::LinuxDockerLandlock, challenge).await
    } else if cfg!(target_os = "linux") {
        let sandboxed = collect_evidence(attester, Posture::LinuxLandlock, challenge).await;
        match sandboxed.failure {
            Some(why) if baseline.is_none() => Evidence {
                no_sandbox: Some(why),
                ..collect_evidence(attester, Posture::LinuxHost, challenge).await
            },
            _ => sandboxed,
        }
    } else {
        let no_sandbox = Some("macOS has none; a Linux node would".to_owned());
        Evidence { no_sandbox, ..collect_evidence(attester, Posture::MacosHost, challenge).await }
    };
    evidence.allow_host = match &attester.settings.allow_host {
        Some(listed) => listed.clone(),
        None if evidence.posture.is_confined() => AllowHost::default(),
        None => AllowHost::only(attester.identity.owner.as_ref()),
    };
    if let Some(lost) = baseline
        .filter(|_| evidence.failure.is_none())
        .and_then(|baseline| shortfall(&baseline.probes, &evidence.probes))
    {
        evidence.failure = Some(format!(
            "it has drifted: {lost}; mend that, or restart the node to have it attest what it now enforces"
        ));
    }
    evidence
}

/// How `found` falls short of `attested`, if it does.
pub(crate) fn shortfall(attested: &Probes, found: &Probes) -> Option<String> {
    // The two that need a proxy are tried only by the canary's own step, and the hub judges them.
    let required =
        attested.iter().filter(|(probe, _)| ![Probe::AllowedHost, Probe::OtherHost].contains(probe));
    let required =
        required.filter(|(probe, outcome)| **outcome == Outcome::Denied || **probe == Probe::OwnFiles);
    let lost = wire::strings(
        required.filter(|(probe, outcome)| found.get(probe) != Some(outcome)).map(|(probe, _)| probe),
    );
    (!lost.is_empty())
        .then(|| format!("the canary's probes no longer come out as attested ({})", lost.join(", ")))
}

async fn collect_evidence(attester: &Attester, posture: Posture, challenge: &Challenge) -> Evidence {
    let mut evidence = Evidence {
        format: EVIDENCE_FORMAT,
        node: attester.identity.credentials.name.clone(),
        nonce: challenge.nonce.clone(),
        posture,
        probes: Default::default(),
        failure: None,
        no_sandbox: None,
        allow_host: AllowHost::default(),
        version: VERSION.to_owned(),
        os: std::env::consts::OS.to_owned(),
        arch: std::env::consts::ARCH.to_owned(),
        kernel: resources::kernel(),
        landlock_abi: None,
        engine: None,
        image: attester.settings.image.clone().filter(|_| posture == Posture::LinuxDockerLandlock),
        image_digest: None,
        policy_digest: None,
        limited_by: None,
        programs: Default::default(),
        host_programs: &crate::machine::doctor::on_path(&challenge.programs)
            | &attester.sandboxes.agents.installed(&challenge.programs),
    };
    if let Err(error) = run_canary(attester, &challenge.programs, &mut evidence).await {
        let suspects =
            attester.sandboxes.executors.of(posture).suspects().map(|suspects| format!("; {suspects}"));
        evidence.failure = Some(format!("{error:#}{}", suspects.unwrap_or_default()));
    }
    evidence
}

/// Fills in the evidence as it goes, so that a failure still shows how far it came.
async fn run_canary(attester: &Attester, programs: &[String], evidence: &mut Evidence) -> Result<()> {
    let posture = evidence.posture;
    evidence.engine = attester.sandboxes.executors.of(posture).examine().await?;
    if posture.is_confined() {
        // The helper that collects a job's work needs it too, and that runs beside the daemon.
        crate::base::confine::landlock_abi()?;
    }
    if posture.is_confined() {
        attester.sandboxes.agents.refresh(programs.to_vec()).await;
    }
    let mut helper_job = HelperJob::prepare(&attester.sandboxes, posture).await?;
    evidence.image_digest = helper_job.platform.image_digest.clone();
    let probe_targets = ProbeTargets::create(&helper_job.sandbox, helper_job.limits)?;
    helper_job.allowed_port = Some(probe_targets.targets.allowed_port);
    let report = helper_job
        .run(&["canary", &serde_json::to_string(&probe_targets.targets)?, &serde_json::to_string(programs)?])
        .await;
    evidence.landlock_abi = helper_job.policy.as_ref().map(|policy| policy.abi);
    evidence.policy_digest = helper_job.policy.as_ref().map(|policy| policy.digest());
    (evidence.probes, evidence.programs) =
        serde_json::from_str(&report?).context("the canary's report is unreadable")?;
    if evidence.probes.get(&Probe::OwnFiles) != Some(&Outcome::Allowed) {
        bail!("the canary could not write in its own folder");
    }
    let limited_by = attester.sandboxes.executors.of(posture).limited_by();
    drop_foreign_limits(limited_by, &mut evidence.probes);
    let limits_memory = match limited_by {
        Some(LimitedBy::Supervisor) => helpers::is_stopped_for_memory(&attester.sandboxes, posture).await?,
        _ => evidence.probes.get(&Probe::ExceedMemory) == Some(&Outcome::Denied),
    };
    evidence.limited_by = limited_by.filter(|_| limits_memory);
    Ok(())
}

/// Outside a container, whatever limit the canary sees is the daemon's own, and not one that a job can be given.
pub(crate) fn drop_foreign_limits(limited_by: Option<LimitedBy>, probes: &mut Probes) {
    let foreign: &[Probe] = match limited_by {
        None => &[Probe::ExceedCpu, Probe::ExceedMemory, Probe::ExceedProcesses],
        Some(LimitedBy::Supervisor) => &[Probe::ExceedCpu, Probe::ExceedMemory],
        Some(_) => &[],
    };
    probes.retain(|probe, _| !foreign.contains(probe));
}
