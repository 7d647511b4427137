//! How this node's sandbox differs from its host: for `muster doctor`, and for a job that fails because of it.

mod compare;
mod explain;
pub(crate) mod survey;
mod tools;

pub(crate) use explain::explain;
pub(crate) use tools::on_path;

use crate::machine::attestation::Attester;
use crate::machine::idle::IdleWatch;
use crate::sandbox::{Sandboxes, helper_job};
use anyhow::{Context, Result};
use compare::Comparison;
use muster_common::base::text::shorten;
use muster_common::config::settings::Settings;
use muster_common::describe;
use muster_common::fleet::attestation::{Outcome, Probe};
use muster_common::fleet::doctor::Diagnosis;
use muster_common::fleet::posture::Posture;
use survey::Survey;

/// Must not be dropped half way, or a container may stay behind.
pub(crate) async fn diagnose(
    settings: &Settings,
    attester: &Attester,
    sandboxes: &Sandboxes,
    idle: &IdleWatch,
) -> Diagnosis {
    let unconfined = if cfg!(target_os = "linux") { Posture::LinuxHost } else { Posture::MacosHost };
    // Until its first canary has been judged, a node does not know whether it has a sandbox.
    let attestation = attester.current().await;
    let confined = attester.sandbox_posture();
    let inside = async { Some(survey(sandboxes, confined?).await) };
    let (host, inside) = tokio::join!(survey(sandboxes, unconfined), inside);

    let needs_variables = attestation
        .as_ref()
        .is_ok_and(|evidence| evidence.probes.get(&Probe::AllowedHost) == Some(&Outcome::Denied));
    let no_sandbox = attestation.ok().and_then(|evidence| evidence.no_sandbox.clone());
    let mut problems = Vec::from_iter(no_sandbox.filter(|_| cfg!(target_os = "linux")).map(|why| {
        format!(
            "it has no sandbox, so it takes only jobs that run unconfined, with --isolation host: {}",
            shorten(&why, 1200)
        )
    }));
    problems.extend(needs_variables.then(|| {
    "its jobs reach a host only with programs that follow HTTP_PROXY; plain DNS and TCP need `kernel.yama.ptrace_scope` of 0 or 1, \
     a writable /proc/sys, and no other seccomp listener above the node".to_owned()
}));
    let mut or_note = |place: &str, survey: Result<Survey>| {
        let note = |error| format!("its {place} could not be surveyed: {}", shorten(&describe(&error), 1200));
        survey.map_err(|error| problems.push(note(error))).ok()
    };
    let (host, inside) = (or_note("host", host), inside.and_then(|inside| or_note("sandbox", inside)));
    let rows = match (&host, confined, &inside) {
        (Some(host), Some(posture), Some(sandbox)) => Comparison { host, sandbox, posture, settings }.rows(),
        (Some(host), ..) => compare::host_alone(host),
        (None, ..) => Vec::new(),
    };
    let sandbox = confined.filter(|_| inside.is_some()).map(|posture| match (posture, &settings.image) {
        (Posture::LinuxDockerLandlock, Some(image)) => format!("{posture}, with the image {image}"),
        _ => posture.to_string(),
    });
    let mut diagnosis = Diagnosis { sandbox, rows, problems };
    let way = match sandboxes.can_mount(confined.unwrap_or(unconfined)).await {
        true => "mounted as an overlay, with no copy",
        false => "copied ahead, and recycled",
    };
    let (topic, name) = (muster_common::fleet::doctor::Topic::Cache, "a job's `caches`".to_owned());
    let [host, sandbox] =
        [confined.is_none(), confined.is_some()].map(|is_there| is_there.then(|| way.to_owned()));
    diagnosis.rows.push(muster_common::fleet::doctor::Row { topic, name, host, sandbox, next_step: None });
    crate::machine::idle::diagnose(idle, &mut diagnosis).await;
    diagnosis
}

async fn survey(sandboxes: &Sandboxes, posture: Posture) -> Result<Survey> {
    serde_json::from_str(&helper_job::run(sandboxes, posture, &["survey"]).await?)
        .context("its report is unreadable")
}
